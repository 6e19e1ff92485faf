//! PyTorch's own threads, through the two functions of its stable C interface that are used here.

use std::ffi::c_void;
use std::path::PathBuf;
use std::sync::OnceLock;

use batchnorm::Executor;
use libloading::Library;
use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;

type Task = unsafe extern "C" fn(begin: i64, end: i64, context: *mut c_void);

/// The functions, as PyTorch's `shim.h` declares them. They return zero unless they fail.
struct Libtorch {
    get_num_threads: unsafe extern "C" fn(*mut u32) -> i32,
    parallel_for: unsafe extern "C" fn(i64, i64, i64, Task, *mut c_void) -> i32,
    _library: Library,
}

static LIBTORCH: OnceLock<Libtorch> = OnceLock::new();

/// Imports PyTorch and finds its functions.
pub(crate) fn load(py: Python) -> PyResult<()> {
    // In an editable install, the package's Python files are somewhere else.
    let extension: PathBuf = py.import("torch._C")?.getattr("__file__")?.extract()?;
    let path = extension.with_file_name("lib").join(libloading::library_filename("torch_cpu"));
    // SAFETY: importing PyTorch has loaded this library, so opening it again runs no code. The
    // interface is stable, so a symbol has the type that the header gives it.
    let find = || unsafe {
        let library = Library::new(&path)?;
        Ok(Libtorch {
            get_num_threads: *library.get("torch_get_num_threads")?,
            parallel_for: *library.get("torch_parallel_for")?,
            _library: library,
        })
    };
    let found = find().map_err(|cause: libloading::Error| {
        let path = path.display();
        PyImportError::new_err(format!("batchnorm needs PyTorch 2.10 or later: {path}: {cause:?}"))
    })?;
    LIBTORCH.get_or_init(|| found);
    Ok(())
}

fn libtorch() -> &'static Libtorch {
    LIBTORCH.get().expect("importing the module loads it")
}

/// PyTorch's own threads. They spin after each operator, so a second pool would get no core.
#[derive(Debug)]
pub(crate) struct TorchThreads;

type Work<'a> = &'a (dyn Fn(usize) + Sync);

impl Executor for TorchThreads {
    fn workers(&self) -> usize {
        let mut threads = 1;
        // SAFETY: it writes a `u32`, or fails and leaves the default.
        let _ = unsafe { (libtorch().get_num_threads)(&mut threads) };
        threads as usize
    }

    fn run(&self, workers: usize, work: Work) {
        unsafe extern "C" fn task(begin: i64, end: i64, work: *mut c_void) {
            // SAFETY: this is the pointer below, and `run` has not returned.
            (begin as usize..end as usize).for_each(unsafe { *work.cast::<Work>() });
        }
        let context = (&raw const work).cast_mut().cast();
        // SAFETY: it calls `task` only before it returns, and `work` never unwinds. If it fails to
        // get threads, the caller does their work.
        let _ = unsafe { (libtorch().parallel_for)(0, workers as i64, 1, task, context) };
    }
}
