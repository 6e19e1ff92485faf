//! The part of PyTorch's stable C interface that is used here, found in the running process.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock, PoisonError};

use batchnorm::Executor;
use libloading::Library;
use pyo3::exceptions::{PyImportError, PyRuntimeError};
use pyo3::ffi::PyObject;
use pyo3::prelude::*;

/// An owning reference to a tensor.
pub(crate) type Handle = *mut c_void;

/// Zero, or else the function has caught an exception.
#[repr(transparent)]
#[must_use]
pub(crate) struct Status(i32);

type Task = unsafe extern "C" fn(begin: i64, end: i64, context: *mut c_void);

macro_rules! interface {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        /// The functions, as declared in PyTorch's two `shim.h` headers.
        pub(crate) struct Libtorch {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) -> $result,)*
            _library: Library,
        }

        impl Libtorch {
            fn find(library: Library) -> Result<Self, libloading::Error> {
                // SAFETY: the interface is stable, so a symbol has the type that the headers give it.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?,)* _library: library }) }
            }
        }
    };
}

interface! {
    torch_tensor_from_pyobject(*mut PyObject, *mut Handle) -> Status;
    torch_tensor_to_pyobject(Handle, *mut PyObject, *mut *mut PyObject) -> Status;
    torch_get_const_data_ptr(Handle, *mut *mut u8) -> Status;
    torch_get_mutable_data_ptr(Handle, *mut *mut u8) -> Status;
    torch_get_num_threads(*mut u32) -> Status;
    torch_parallel_for(i64, i64, i64, Task, *mut c_void) -> Status;
    torch_exception_get_what_without_backtrace() -> *const c_char;
    aoti_torch_get_device_type(Handle, *mut i32) -> Status;
    aoti_torch_get_dtype(Handle, *mut i32) -> Status;
    aoti_torch_get_dim(Handle, *mut i64) -> Status;
    aoti_torch_get_sizes(Handle, *mut *const i64) -> Status;
    aoti_torch_get_strides(Handle, *mut *const i64) -> Status;
    aoti_torch_get_storage_offset(Handle, *mut i64) -> Status;
    aoti_torch_get_storage_size(Handle, *mut i64) -> Status;
    aoti_torch_empty_strided(i64, *const i64, *const i64, i32, i32, i32, *mut Handle) -> Status;
    aoti_torch_copy_(Handle, Handle, i32) -> Status;
    aoti_torch_delete_tensor_object(Handle) -> Status;
    aoti_torch_device_type_cpu() -> i32;
    aoti_torch_dtype_float32() -> i32;
    aoti_torch_dtype_float64() -> i32;
    aoti_torch_dtype_float16() -> i32;
    aoti_torch_dtype_bfloat16() -> i32;
    aoti_torch_dtype_uint8() -> i32;
    aoti_torch_dtype_bool() -> i32;
    aoti_torch_dtype_int64() -> i32;
}

static LIBTORCH: OnceLock<Libtorch> = OnceLock::new();

/// Imports PyTorch and finds its functions.
pub(crate) fn load(py: Python) -> PyResult<()> {
    let init: PathBuf = py.import("torch")?.getattr("__file__")?.extract()?;
    let path = init.with_file_name("lib").join(libloading::library_filename("torch_cpu"));
    // SAFETY: importing PyTorch has loaded this library, so opening it again runs no code.
    let found = unsafe { Library::new(&path) }.and_then(Libtorch::find).map_err(|cause| {
        let path = path.display();
        PyImportError::new_err(format!("batchnorm needs PyTorch 2.14 or later: {path}: {cause:?}"))
    })?;
    LIBTORCH.get_or_init(|| found);
    Ok(())
}

pub(crate) fn libtorch() -> &'static Libtorch {
    LIBTORCH.get().expect("importing the module loads it")
}

impl Status {
    /// Raises what the function caught.
    pub(crate) fn check(self) -> PyResult<()> {
        if self.0 == 0 {
            return Ok(());
        }
        // SAFETY: the string lives until this thread's next failure.
        let message =
            unsafe { CStr::from_ptr((libtorch().torch_exception_get_what_without_backtrace)()) };
        Err(PyRuntimeError::new_err(message.to_string_lossy().into_owned()))
    }
}

/// The value that a function returns through its last argument.
///
/// # Safety
///
/// `call` must write the value if it succeeds.
pub(crate) unsafe fn returned<T>(call: impl FnOnce(*mut T) -> Status) -> PyResult<T> {
    let mut value = MaybeUninit::uninit();
    call(value.as_mut_ptr()).check()?;
    // SAFETY: the caller's.
    Ok(unsafe { value.assume_init() })
}

/// PyTorch's own threads. They spin after each operator, so a second pool would get no core.
#[derive(Debug)]
pub(crate) struct TorchThreads;

type Work<'a> = &'a (dyn Fn(usize) + Sync);

impl Executor for TorchThreads {
    fn workers(&self) -> usize {
        let mut threads = 1;
        // SAFETY: it writes a `u32`, or fails and leaves the default.
        let _ = unsafe { (libtorch().torch_get_num_threads)(&mut threads) };
        threads as usize
    }

    fn run(&self, workers: usize, work: Work) {
        unsafe extern "C" fn task(begin: i64, end: i64, work: *mut c_void) {
            // SAFETY: this is the pointer below, and `run` has not returned.
            (begin as usize..end as usize).for_each(unsafe { *work.cast::<Work>() });
        }
        // A panic that reached `task` would abort the interpreter.
        let panic = Mutex::new(None);
        let caught: Work = &|worker| {
            if let Err(cause) = catch_unwind(AssertUnwindSafe(|| work(worker))) {
                *panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(cause);
            }
        };
        let context = (&raw const caught).cast_mut().cast();
        // SAFETY: it calls `task` only before it returns.
        if unsafe { (libtorch().torch_parallel_for)(0, workers as i64, 1, task, context) }.0 != 0 {
            // No threads could be had. One worker takes over the shares of all the others.
            work(0);
        }
        if let Ok(Some(cause)) = panic.into_inner() {
            resume_unwind(cause);
        }
    }
}
