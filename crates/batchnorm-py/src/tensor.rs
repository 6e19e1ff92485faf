//! PyTorch's tensors as the facade's buffers. They are read and made through DLPack and their public
//! Python methods, which are the same in every release and on every device.

use std::ops::{Deref, Range};
use std::ptr::{NonNull, with_exposed_provenance_mut};

use batchnorm::memory::{Scalar, advise_huge_pages};
use batchnorm::{Buffer, BufferMut, DType, Device, Layout, View, ViewMut};
use pyo3::exceptions::{PyException, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyTuple, PyType};
use pyo3::{intern, sync::PyOnceLock};

use crate::error::{Opaque, OrRaise, error};
use crate::place::{Axes, Place, count};

pub(crate) type Object<'py> = Bound<'py, PyAny>;

/// PyTorch's name for each type that a call can take. New tensors take the first that fits.
const TYPES: [(Scalar, &str); 7] = [
    (Scalar::Float(DType::F32), "float32"),
    (Scalar::Float(DType::BF16), "bfloat16"),
    (Scalar::Float(DType::F16), "float16"),
    (Scalar::Float(DType::F64), "float64"),
    (Scalar::U8, "uint8"),
    (Scalar::U8, "bool"),
    (Scalar::U64, "int64"),
];

fn types(py: Python<'_>) -> PyResult<&[(Scalar, Py<PyAny>)]> {
    static FOUND: PyOnceLock<Vec<(Scalar, Py<PyAny>)>> = PyOnceLock::new();
    let find = |&(scalar, name): &_| Ok((scalar, py.import("torch")?.getattr(name)?.unbind()));
    FOUND.get_or_try_init(py, || TYPES.iter().map(find).collect()).map(Vec::as_slice)
}

fn dtype_of(py: Python<'_>, scalar: Scalar) -> PyResult<&Py<PyAny>> {
    Ok(&types(py)?.iter().find(|it| it.0 == scalar).expect("every type has a name").1)
}

/// A tensor whose storage is known to hold all its elements.
#[derive(Clone)]
pub(crate) struct Tensor<'py> {
    pub(crate) object: Object<'py>,
    pub(crate) name: &'static str,
    pub(crate) scalar: Scalar,
    pub(crate) device: Device,
    pub(crate) dims: Axes,
    strides: Axes,
    address: *mut u8,
    /// The elements from the first to the last, gaps included.
    span: usize,
}

impl<'py> Tensor<'py> {
    /// Borrows the argument called `name`. That ends any copy-on-write sharing of its memory.
    pub(crate) fn borrow(object: &Object<'py>, name: &'static str) -> PyResult<Self> {
        static TENSOR: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let (py, kind) = (object.py(), object.get_type());
        let tensor = TENSOR.import(py, "torch", "Tensor")?;
        // SAFETY: both are classes. Unlike `issubclass`, this asks no metaclass.
        if unsafe { pyo3::ffi::PyType_IsSubtype(kind.as_type_ptr(), tensor.as_type_ptr()) } == 0 {
            let kind = kind.name()?;
            return Err(PyTypeError::new_err(format!("{name} must be a tensor, got {kind}")));
        }
        let device = if object.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            Device::Host
        } else if object.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            Device::Cuda(object.call_method0(intern!(py, "get_device"))?.extract()?)
        } else {
            let device = object.getattr("device")?;
            return Err(error(format!("{name} must be on the CPU or a CUDA GPU, got {device}")));
        };
        let dtype = object.getattr(intern!(py, "dtype"))?;
        let Some(&(scalar, _)) = types(py)?.iter().find(|it| it.1.is(&dtype)) else {
            return Err(error(format!("{name} cannot be {dtype}")));
        };

        let opaque = || Opaque::new_err(format!("{name} is not a plain strided tensor"));
        // SAFETY: its class has been checked.
        let Place { dims, strides, offset, stored, first } = match unsafe { Place::of(object) } {
            Ok(Some(place)) => place,
            Err(cause) if !cause.is_instance_of::<PyException>(py) => return Err(cause),
            _ => return Err(opaque()),
        };
        let (span, stored) = (span(&dims, &strides), stored / scalar.size());
        if span > stored.saturating_sub(offset) {
            return Err(error(format!(
                "{name} spans {span} elements from offset {offset}, but its storage holds {stored}"
            )));
        }
        // Tensors that only stand for data have a storage at address zero.
        if span > 0 && first <= offset * scalar.size() {
            return Err(opaque());
        }
        let (object, address) = (object.clone(), address(first, span));
        Ok(Self { object, name, scalar, device, dims, strides, address, span })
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

    /// Whether its address suits its type. In a mapped safetensors file, it need not.
    pub(crate) fn is_aligned(&self) -> bool {
        self.address.addr().is_multiple_of(self.scalar.size())
    }

    /// Its memory, gaps included.
    pub(crate) fn buffer(&self) -> Buffer<'_> {
        // SAFETY: the storage holds the span, and a call writes only to `Output`s, which are apart
        // from its other tensors. As with PyTorch's operators, Python's threads answer for not
        // changing a tensor that is in use, and on a GPU freed memory is reused in stream order.
        unsafe { Buffer::from_raw_parts(self.address, self.span, self.scalar, self.device) }
    }

    pub(crate) fn view<'a>(&'a self, layout: &'a Layout) -> PyResult<View<'a>> {
        View::new(self.buffer(), layout).map_err(|cause| error(format!("{}: {cause}", self.name)))
    }

    /// A contiguous copy in this type.
    pub(crate) fn packed(&self, scalar: Scalar) -> PyResult<Output<'py>> {
        let mut copy = self.new_vector(self.dims.iter().product(), scalar)?;
        copy.0.name = self.name;
        if self.device == Device::Host && scalar == self.scalar && self.is_contiguous() {
            // SAFETY: both hold these bytes, and the copy is new.
            unsafe { copy.address.copy_from_nonoverlapping(self.address, self.bytes().len()) };
            return Ok(copy);
        }
        copy_values(&copy.shaped_like(self)?, &self.object).map(|()| copy)
    }

    fn shaped_like(&self, other: &Tensor<'py>) -> PyResult<Object<'py>> {
        self.object.call_method1(intern!(self.object.py(), "view_as"), (&other.object,))
    }

    /// A tensor on the same device that holds nothing yet.
    pub(crate) fn new_tensor(&self, layout: &Layout, dtype: DType) -> PyResult<Output<'py>> {
        self.new_strided(layout.dims(), layout.strides(), dtype.into())
    }

    /// A vector on the same device that holds nothing yet.
    pub(crate) fn new_vector(
        &self,
        len: usize,
        scalar: impl Into<Scalar>,
    ) -> PyResult<Output<'py>> {
        self.new_strided(&[len], &[1], scalar.into())
    }

    fn new_strided(&self, dims: &[usize], strides: &[usize], of: Scalar) -> PyResult<Output<'py>> {
        let py = self.object.py();
        let axes = (PyTuple::new(py, dims)?, PyTuple::new(py, strides)?);
        let dtype = match of == self.scalar && of != Scalar::U8 {
            true => None,
            false => Some([(intern!(py, "dtype"), dtype_of(py, of)?)].into_py_dict(py)?),
        };
        let object =
            self.object.call_method(intern!(py, "new_empty_strided"), axes, dtype.as_ref())?;
        let first = count(object.call_method0(intern!(py, "data_ptr"))?)?;
        let span = span(dims, strides);
        if span > 0 && first == 0 {
            return Err(Opaque::new_err("a mode of PyTorch makes tensors that have no memory"));
        }
        let address = address(first, span);
        if self.device == Device::Host {
            advise_huge_pages(std::ptr::slice_from_raw_parts_mut(address, span * of.size()));
        }
        let (dims, strides) = (dims.iter().copied().collect(), strides.iter().copied().collect());
        let (name, device) = ("an output", self.device);
        Ok(Output(Self { object, name, scalar: of, device, dims, strides, address, span }))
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

fn address(first: usize, span: usize) -> *mut u8 {
    match span {
        0 => NonNull::<u64>::dangling().as_ptr().cast(),
        _ => with_exposed_provenance_mut(first),
    }
}

/// Copies between tensors of one shape, in any types and strides, unseen by autograd.
fn copy_values(to: &Object, from: &Object) -> PyResult<()> {
    let (py, data) = (to.py(), intern!(to.py(), "data"));
    to.getattr(data)?.call_method1(intern!(py, "copy_"), (from.getattr(data)?,)).map(drop)
}

/// A tensor that shares no memory with the rest of its call.
pub(crate) struct Output<'py>(Tensor<'py>);

impl<'py> Output<'py> {
    /// Takes a tensor to write to, unless it overlaps itself or one of the call's `others`.
    pub(crate) fn claim<'a>(
        tensor: Tensor<'py>,
        mut others: impl Iterator<Item = &'a Tensor<'py>>,
    ) -> PyResult<Self>
    where
        'py: 'a,
    {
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
        let Tensor { address, span, scalar, device, .. } = self.0;
        // SAFETY: the storage holds the span, and it is new or has been checked to be apart.
        unsafe { BufferMut::from_raw_parts(address, span, scalar, device) }
    }

    pub(crate) fn view_mut<'a>(&'a mut self, layout: &'a Layout) -> PyResult<ViewMut<'a>> {
        ViewMut::new(self.buffer_mut(), layout).or_raise()
    }

    /// Takes the values of a tensor of the same size.
    pub(crate) fn copy_from(&mut self, source: &Tensor<'py>) -> PyResult<()> {
        copy_values(&self.object, &source.shaped_like(self)?)
    }

    pub(crate) fn into_tensor(self) -> Tensor<'py> {
        self.0
    }

    pub(crate) fn into_object(self) -> Object<'py> {
        self.0.object
    }
}

impl<'py> Deref for Output<'py> {
    type Target = Tensor<'py>;

    fn deref(&self) -> &Tensor<'py> {
        &self.0
    }
}
