//! DLPack's tensors, and what they describe in our terms.
//!
//! The structs are declared here because the DLPack crates make their codes Rust enums, for which a
//! code that they do not know is undefined behaviour.

use std::ffi::c_void;

use batchnorm::memory::{MAX_RANK, Scalar};
use batchnorm::{DType, Device, Layout};

use crate::Status;
use crate::error::{Failure, Result, invalid};

/// DLPack's `DLDevice`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "DLPack documents the fields")]
pub struct DLDevice {
    pub device_type: i32,
    pub device_id: i32,
}

/// DLPack's `DLDataType`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "DLPack documents the fields")]
pub struct DLDataType {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

/// DLPack's `DLTensor`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "DLPack documents the fields")]
pub struct DLTensor {
    pub data: *mut c_void,
    pub device: DLDevice,
    pub ndim: i32,
    pub dtype: DLDataType,
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;

const INT: u8 = 0;
const UINT: u8 = 1;
const FLOAT: u8 = 2;
const BFLOAT: u8 = 4;
const BOOL: u8 = 6;

impl DLTensor {
    /// Null if its `data` is.
    pub(crate) fn address(&self) -> *mut u8 {
        let offset = if self.data.is_null() { 0 } else { self.byte_offset as usize };
        self.data.cast::<u8>().wrapping_add(offset)
    }

    /// Whether it differs from `x` in its address alone.
    ///
    /// # Safety
    ///
    /// That of [`Tensor::new`], which has passed `x`.
    #[inline(always)]
    pub(crate) unsafe fn is_like(&self, x: &Self) -> bool {
        let same = |a: *const i64, b: *const i64| match (a.is_null(), b.is_null()) {
            (false, false) => (0..x.ndim as usize).all(|axis| {
                // SAFETY: the caller promises that many.
                unsafe { *a.add(axis) == *b.add(axis) }
            }),
            (a, b) => a == b,
        };
        (self.device, self.ndim, self.dtype) == (x.device, x.ndim, x.dtype)
            && same(self.shape, x.shape)
            && same(self.strides, x.strides)
    }

    /// Whether it is a plain vector of `len` values of this parameter type, beside `x`.
    ///
    /// # Safety
    ///
    /// That of [`Tensor::new`].
    #[inline(always)]
    pub(crate) unsafe fn is_vector(&self, len: usize, dtype: DType, x: &Self) -> bool {
        let dtype = DLDataType { code: FLOAT, bits: 8 * dtype.size() as u8, lanes: 1 };
        (self.device, self.ndim, self.dtype) == (x.device, 1, dtype)
            // SAFETY: the caller promises a value at each that is not null.
            && unsafe { (self.shape.as_ref(), self.strides.as_ref().unwrap_or(&1)) } == (Some(&(len as i64)), &1)
    }
}

/// A [`DLTensor`] of a type and on a device that we know.
#[derive(Clone, Copy)]
pub(crate) struct Tensor<'a> {
    pub(crate) name: &'static str,
    pub(crate) address: *mut u8,
    pub(crate) scalar: Scalar,
    pub(crate) device: Device,
    shape: &'a [i64],
    /// `None` stands for row-major.
    strides: Option<&'a [i64]>,
}

impl<'a> Tensor<'a> {
    /// # Safety
    ///
    /// `tensor` has `ndim` values at `shape` and at `strides`, unless those are null.
    #[inline(always)]
    pub(crate) unsafe fn new(name: &'static str, tensor: &'a DLTensor) -> Result<Self> {
        let DLTensor { device, ndim, dtype, shape, strides, .. } = *tensor;
        let scalar = match (dtype.code, dtype.bits, dtype.lanes) {
            (FLOAT, 32, 1) => DType::F32.into(),
            (FLOAT, 64, 1) => DType::F64.into(),
            (FLOAT, 16, 1) => DType::F16.into(),
            (BFLOAT, 16, 1) => DType::BF16.into(),
            (UINT | BOOL, 8, 1) => Scalar::U8,
            (INT | UINT, 64, 1) => Scalar::U64,
            (code, bits, lanes) => invalid!(
                "{name} has a type that no argument takes: code {code}, bits {bits}, lanes {lanes}"
            ),
        };
        let device = match (device.device_type, usize::try_from(device.device_id)) {
            (CPU | CUDA_HOST, _) => Device::Host,
            (CUDA | CUDA_MANAGED, Ok(ordinal)) => Device::Cuda(ordinal),
            _ => {
                let message =
                    format_args!("{name} must be on the CPU or a CUDA GPU, got {device:?}");
                return Err(Failure::new(Status::Unsupported, message));
            }
        };
        let Ok(rank @ ..=MAX_RANK) = usize::try_from(ndim) else {
            invalid!("{name} must have at most {MAX_RANK} dimensions, got {ndim}")
        };
        let per_axis = |values: *const i64| match rank {
            0 => Some(&[][..]),
            // SAFETY: the caller promises that many.
            _ => (!values.is_null()).then(|| unsafe { std::slice::from_raw_parts(values, rank) }),
        };
        let Some(shape) = per_axis(shape) else { invalid!("the shape of {name} must not be NULL") };
        if shape.iter().any(|&dim| usize::try_from(dim).is_err()) {
            invalid!("{name} must not have a negative dimension, got shape {shape:?}");
        }
        Ok(Self {
            name,
            address: tensor.address(),
            scalar,
            device,
            shape,
            strides: per_axis(strides),
        })
    }

    /// A negative axis counts from the end.
    #[inline(always)]
    pub(crate) fn layout(&self, channel_axis: i32) -> Result<Layout> {
        let Self { name, shape, .. } = *self;
        let from = if channel_axis < 0 { shape.len() } else { 0 };
        let Some(axis) = from.checked_add_signed(channel_axis as isize) else {
            invalid!("axis {channel_axis} does not exist in {name}, which has shape {shape:?}")
        };
        let mut dims = [0; MAX_RANK];
        dims.iter_mut().zip(shape).for_each(|(dim, &given)| *dim = given as usize);
        let dims = &dims[..shape.len()];
        let Some(signed) = self.strides else {
            return Layout::contiguous(dims, axis).map_err(|error| Failure::of(name, error));
        };
        let mut strides = [0; MAX_RANK];
        for ((stride, &given), &dim) in strides.iter_mut().zip(signed).zip(shape) {
            *stride = match usize::try_from(given) {
                Ok(stride) => stride,
                Err(_) if dim <= 1 => 0,
                Err(_) => invalid!("{name} must not have a negative stride, got {signed:?}"),
            };
        }
        Layout::strided(dims, &strides[..dims.len()], axis).map_err(|it| Failure::of(name, it))
    }

    /// The number of its values, which must be in row-major order without gaps.
    pub(crate) fn contiguous_len(&self) -> Result<usize> {
        let Self { name, shape, strides, .. } = *self;
        let mut len = 1usize;
        for (axis, &dim) in shape.iter().enumerate().rev() {
            if let Some(strides) = strides
                && dim > 1
                && len > 0
                && usize::try_from(strides[axis]) != Ok(len)
            {
                invalid!("{name} must be contiguous, got shape {shape:?} and strides {strides:?}");
            }
            len = len.saturating_mul(dim as usize);
        }
        Ok(len)
    }
}
