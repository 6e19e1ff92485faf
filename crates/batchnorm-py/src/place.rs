//! Where a tensor's elements are, from the table of C functions that DLPack has PyTorch publish.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use arrayvec::ArrayVec;
use batchnorm::memory::MAX_RANK;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use pyo3::{ffi, intern, sync::PyOnceLock};

use crate::error::error;

pub(crate) type Axes = ArrayVec<usize, MAX_RANK>;

/// DLPack's `DLTensor`.
#[repr(C)]
struct Described {
    data: *mut c_void,
    _device: [i32; 2],
    rank: i32,
    _dtype: u32,
    dims: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut Described) -> i32;

/// The start of DLPack's `DLPackExchangeAPI`, in every version 1.x.
#[repr(C)]
struct Exchange {
    major: u32,
    _minor: u32,
    _others: [*const c_void; 4],
    describe: Option<Describe>,
}

fn describer(py: Python) -> PyResult<Describe> {
    static FOUND: PyOnceLock<Describe> = PyOnceLock::new();
    let find = || {
        let table = py.import("torch")?.getattr("Tensor")?.getattr("__dlpack_c_exchange_api__")?;
        let table = table.cast::<PyCapsule>()?.pointer_checked(Some(c"dlpack_exchange_api"))?;
        let table = table.cast::<Exchange>().as_ptr();
        // SAFETY: the table lives as long as the process, and every version starts with its number.
        let describe = unsafe { if (*table).major == 1 { (*table).describe } else { None } };
        describe.ok_or_else(|| error("this PyTorch lacks version 1 of DLPack's C interface"))
    };
    FOUND.get_or_try_init(py, find).copied()
}

pub(crate) struct Place {
    pub(crate) dims: Axes,
    pub(crate) strides: Axes,
    /// The elements in the storage before the first.
    pub(crate) offset: usize,
    /// The storage's bytes.
    pub(crate) stored: usize,
    /// The address of the first element.
    pub(crate) first: usize,
}

impl Place {
    /// It fails, or gives `None`, for a tensor that is not a plain array of its values.
    ///
    /// # Safety
    ///
    /// The object is a `torch.Tensor`.
    pub(crate) unsafe fn of(tensor: &Bound<PyAny>) -> PyResult<Option<Self>> {
        let py = tensor.py();
        let ask = |method| tensor.call_method0(method);
        if ask(intern!(py, "is_neg"))?.is_truthy()? {
            return Ok(None);
        }
        let storage = ask(intern!(py, "untyped_storage"))?;
        let stored = count(storage.call_method0(intern!(py, "nbytes"))?)?;
        let offset = count(ask(intern!(py, "storage_offset"))?)?;

        let (describe, mut described) = (describer(py)?, MaybeUninit::uninit());
        // SAFETY: it takes a tensor, and fills the description or sets an exception.
        let described = unsafe {
            if describe(tensor.as_ptr(), described.as_mut_ptr()) != 0 {
                return Err(PyErr::fetch(py));
            }
            described.assume_init()
        };
        let rank @ ..=MAX_RANK = described.rank as usize else { return Ok(None) };
        // SAFETY: there is a value for each axis, until Python runs again.
        let axes = |all: *const i64| (0..rank).map(|it| unsafe { *all.add(it) } as usize).collect();
        let (dims, strides) = (axes(described.dims), axes(described.strides));
        let first = described.data.expose_provenance() + described.byte_offset as usize;
        Ok(Some(Self { dims, strides, offset, stored, first }))
    }
}

/// A size or an address. Python converts signed integers faster than unsigned ones.
pub(crate) fn count(object: Bound<PyAny>) -> PyResult<usize> {
    object.extract::<i64>().map(|it| it as usize).or_else(|_| object.extract())
}
