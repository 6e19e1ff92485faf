//! PyTorch's tensors as the facade's buffers. Every address and length comes from libtorch itself,
//! so no Python object can misreport one.

use std::ops::{Deref, Range};
use std::ptr::{NonNull, null_mut};

use arrayvec::ArrayVec;
use batchnorm::{Buffer, BufferMut, DType, Device, Layout, MAX_RANK, Scalar, View, ViewMut};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::{intern, sync::PyOnceLock, types::PyType};

use crate::error::{Opaque, OrRaise, error};
use crate::libtorch::{Handle, Status, libtorch, returned};

type Axes = ArrayVec<usize, MAX_RANK>;

/// PyTorch's code for each type that a call can take.
fn codes() -> [(Scalar, unsafe extern "C" fn() -> i32); 7] {
    let torch = libtorch();
    [
        (DType::F32.into(), torch.aoti_torch_dtype_float32),
        (DType::BF16.into(), torch.aoti_torch_dtype_bfloat16),
        (DType::F16.into(), torch.aoti_torch_dtype_float16),
        (DType::F64.into(), torch.aoti_torch_dtype_float64),
        // New tensors take the first that fits, and a copy of `bool`s would not keep their bits.
        (Scalar::U8, torch.aoti_torch_dtype_uint8),
        (Scalar::U8, torch.aoti_torch_dtype_bool),
        (Scalar::U64, torch.aoti_torch_dtype_int64),
    ]
}

/// Keeps a tensor alive.
struct Reference(Handle);

impl Reference {
    fn to(object: &Bound<PyAny>, name: &str) -> PyResult<Self> {
        static TENSOR: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let kind = object.get_type();
        if !kind.is_subclass(TENSOR.import(object.py(), "torch._C", "TensorBase")?)? {
            let kind = kind.name()?;
            return Err(PyTypeError::new_err(format!("{name} must be a tensor, got {kind}")));
        }
        let convert = libtorch().torch_tensor_from_pyobject;
        // SAFETY: the object is a tensor, and this thread holds the GIL.
        unsafe { returned(|handle| convert(object.as_ptr(), handle)) }.map(Self)
    }

    /// Calls one of libtorch's getters.
    fn get<T>(&self, getter: unsafe extern "C" fn(Handle, *mut T) -> Status) -> PyResult<T> {
        // SAFETY: the handle is alive, and a getter writes its result unless it fails.
        unsafe { returned(|value| getter(self.0, value)) }
    }

    /// The sizes and the strides, unless there are too many.
    fn axes(&self) -> Option<[Axes; 2]> {
        let torch = libtorch();
        let rank = self.get(torch.aoti_torch_get_dim).ok()? as usize;
        let read = |getter| -> Option<Axes> {
            let values: *const i64 = self.get(getter).ok().filter(|_| rank <= MAX_RANK)?;
            // SAFETY: the tensor keeps one value per axis there.
            (0..rank).map(|axis| usize::try_from(unsafe { *values.add(axis) }).ok()).collect()
        };
        Some([read(torch.aoti_torch_get_sizes)?, read(torch.aoti_torch_get_strides)?])
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner.
        let _ = unsafe { (libtorch().aoti_torch_delete_tensor_object)(self.0) };
    }
}

/// A CPU tensor whose storage is known to hold all its elements.
pub(crate) struct Tensor {
    reference: Reference,
    pub(crate) name: &'static str,
    pub(crate) scalar: Scalar,
    pub(crate) dims: Axes,
    strides: Axes,
    address: *mut u8,
    /// The elements from the first to the last, gaps included.
    span: usize,
}

impl Tensor {
    /// Borrows the argument called `name`, to read it.
    pub(crate) fn borrow(object: &Bound<PyAny>, name: &'static str) -> PyResult<Self> {
        Self::locate(object, name, libtorch().torch_get_const_data_ptr)
    }

    /// Likewise, and ends any copy-on-write sharing, so that it can be [claimed](Output::claim).
    pub(crate) fn borrow_mut(object: &Bound<PyAny>, name: &'static str) -> PyResult<Self> {
        Self::locate(object, name, libtorch().torch_get_mutable_data_ptr)
    }

    fn locate(
        object: &Bound<PyAny>,
        name: &'static str,
        address: unsafe extern "C" fn(Handle, *mut *mut u8) -> Status,
    ) -> PyResult<Self> {
        let (torch, py) = (libtorch(), object.py());
        let reference = Reference::to(object, name)?;
        let opaque = || Opaque::new_err(format!("{name} is not a plain strided tensor"));
        // Such a view holds the negatives of its values.
        if object.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return Err(opaque());
        }
        // SAFETY: it returns a constant.
        let cpu = unsafe { (torch.aoti_torch_device_type_cpu)() };
        if reference.get(torch.aoti_torch_get_device_type)? != cpu {
            let device = object.getattr("device")?;
            return Err(error(format!("{name} must be on the CPU, got {device}")));
        }
        let code = reference.get(torch.aoti_torch_get_dtype)?;
        // SAFETY: each returns a constant.
        let Some((scalar, _)) = codes().into_iter().find(|it| unsafe { it.1() } == code) else {
            return Err(error(format!("{name} cannot be {}", object.getattr("dtype")?)));
        };
        let [dims, strides] = reference.axes().ok_or_else(opaque)?;
        let stored = reference.get(torch.aoti_torch_get_storage_size).map_err(|_| opaque())?;
        let offset = reference.get(torch.aoti_torch_get_storage_offset)?;
        let (span, stored) = (span(&dims, &strides), stored as usize / scalar.size());
        if span > stored.saturating_sub(offset as usize) {
            return Err(error(format!(
                "{name} spans {span} elements from offset {offset}, but its storage holds {stored}"
            )));
        }
        let address = match span {
            0 => NonNull::<u64>::dangling().as_ptr().cast(),
            // Tensors that only stand for data have a storage at address zero.
            _ => (reference.get(address).ok())
                .filter(|first| first.addr() > offset as usize * scalar.size())
                .ok_or_else(opaque)?,
        };
        Ok(Self { reference, name, scalar, dims, strides, address, span })
    }

    /// Its layout, with the channels on axis 1.
    pub(crate) fn layout(&self) -> PyResult<Layout> {
        Layout::strided(&self.dims, &self.strides, 1).or_raise()
    }

    /// Whether it is row-major and has no gaps.
    pub(crate) fn is_contiguous(&self) -> bool {
        let mut axes = self.dims.iter().zip(&self.strides).rev();
        let step = |len, (&dim, &stride)| (dim == 1 || stride == len).then(|| len * dim);
        self.span == 0 || axes.try_fold(1, step).is_some()
    }

    /// Its memory, gaps included.
    pub(crate) fn buffer(&self) -> Buffer<'_> {
        // SAFETY: the storage holds the span, and a call writes only to `Output`s, which are apart
        // from its other tensors. As with PyTorch's operators, Python's threads answer for not
        // changing a tensor that is in use.
        unsafe { Buffer::from_raw_parts(self.address, self.span, self.scalar, Device::Host) }
    }

    pub(crate) fn view<'a>(&'a self, layout: &'a Layout) -> PyResult<View<'a>> {
        View::new(self.buffer(), layout).map_err(|cause| error(format!("{}: {cause}", self.name)))
    }

    /// A contiguous copy in another type.
    pub(crate) fn packed(&self, scalar: Scalar) -> PyResult<Output> {
        let mut strides = self.dims.clone();
        let mut len = 1;
        for stride in strides.iter_mut().rev() {
            (*stride, len) = (len, len * *stride);
        }
        let mut copy = Output::strided(&self.dims, &strides, scalar)?;
        copy.copy_from(self)?;
        Ok(copy)
    }

    fn bytes(&self) -> Range<usize> {
        self.address.addr()..self.address.addr() + self.span * self.scalar.size()
    }

    fn may_overlap(&self, other: &Self) -> bool {
        let (own, others) = (self.bytes(), other.bytes());
        let interleaved = match (&self.strides[..], &other.strides[..]) {
            // Two columns of one matrix.
            (&[stride], &[same]) if stride == same && stride > 0 && self.scalar == other.scalar => {
                let (size, gap) = (self.scalar.size(), own.start.abs_diff(others.start));
                gap % size == 0 && (gap / size) % stride != 0
            }
            _ => false,
        };
        own.start.max(others.start) < own.end.min(others.end) && !interleaved
    }
}

fn span(dims: &[usize], strides: &[usize]) -> usize {
    let reach = |span: usize, (dim, stride): (&usize, &usize)| {
        span.saturating_add(stride.saturating_mul(dim - 1))
    };
    if dims.contains(&0) { 0 } else { dims.iter().zip(strides).fold(1, reach) }
}

/// A tensor that shares no memory with the rest of its call.
pub(crate) struct Output(Tensor);

impl Output {
    /// A new tensor that holds nothing yet.
    pub(crate) fn new(layout: &Layout, dtype: DType) -> PyResult<Self> {
        Self::strided(layout.dims(), layout.strides(), dtype.into())
    }

    /// A new vector that holds nothing yet.
    pub(crate) fn vector(len: usize, scalar: impl Into<Scalar>) -> PyResult<Self> {
        Self::strided(&[len], &[1], scalar.into())
    }

    fn strided(dims: &[usize], strides: &[usize], scalar: Scalar) -> PyResult<Self> {
        let torch = libtorch();
        let signed = |axes: &[usize]| axes.iter().map(|&axis| axis as i64).collect();
        let [sizes, steps]: [ArrayVec<i64, MAX_RANK>; 2] = [signed(dims), signed(strides)];
        let (_, code) = codes().into_iter().find(|it| it.0 == scalar).expect("every type has one");
        // SAFETY: both arrays have a value per axis, and success yields a new handle.
        let reference = Reference(unsafe {
            let (rank, cpu) = (dims.len() as i64, (torch.aoti_torch_device_type_cpu)());
            let empty = torch.aoti_torch_empty_strided;
            returned(|new| empty(rank, sizes.as_ptr(), steps.as_ptr(), code(), cpu, -1, new))?
        });
        let span = span(dims, strides);
        let address = match span {
            0 => NonNull::<u64>::dangling().as_ptr().cast(),
            _ => reference.get(torch.torch_get_mutable_data_ptr)?,
        };
        batchnorm::advise_huge_pages(std::ptr::slice_from_raw_parts_mut(
            address,
            span * scalar.size(),
        ));
        let (dims, strides) = (dims.iter().copied().collect(), strides.iter().copied().collect());
        Ok(Self(Tensor { reference, name: "an output", scalar, dims, strides, address, span }))
    }

    /// Takes a [mutably borrowed](Tensor::borrow_mut) vector, unless it overlaps itself or one of
    /// the call's `others`.
    pub(crate) fn claim<'a>(
        tensor: Tensor,
        mut others: impl Iterator<Item = &'a Tensor>,
    ) -> PyResult<Self> {
        let repeats = tensor.dims.iter().product::<usize>() > tensor.span;
        let other = others.find(|other| tensor.may_overlap(other)).map(|other| other.name);
        match other.or(repeats.then_some("itself")) {
            Some(other) => Err(error(format!(
                "{} is updated in place, so it must not share memory with {other}",
                tensor.name
            ))),
            None => Ok(Self(tensor)),
        }
    }

    pub(crate) fn buffer_mut(&mut self) -> BufferMut<'_> {
        let Tensor { address, span, scalar, .. } = self.0;
        // SAFETY: the storage holds the span, and it is new or has been checked to be apart.
        unsafe { BufferMut::from_raw_parts(address, span, scalar, Device::Host) }
    }

    pub(crate) fn view_mut<'a>(&'a mut self, layout: &'a Layout) -> PyResult<ViewMut<'a>> {
        ViewMut::new(self.buffer_mut(), layout).or_raise()
    }

    /// Takes the values of a tensor of the same shape, in any type and strides.
    pub(crate) fn copy_from(&mut self, source: &Tensor) -> PyResult<()> {
        // SAFETY: both handles are alive, and both storages hold their tensors.
        unsafe { (libtorch().aoti_torch_copy_)(self.reference.0, source.reference.0, 0) }.check()
    }

    pub(crate) fn into_tensor(self) -> Tensor {
        self.0
    }
}

impl Deref for Output {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}

impl<'py> IntoPyObject<'py> for Output {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let wrap = libtorch().torch_tensor_to_pyobject;
        // SAFETY: the handle is alive, this thread holds the GIL, and success yields a new reference.
        unsafe {
            let object = returned(|object| wrap(self.reference.0, null_mut(), object))?;
            Bound::from_owned_ptr_or_err(py, object)
        }
    }
}
