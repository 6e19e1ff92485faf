//! Borrowed flat memory on any device, with its type known at run time.

use std::fmt;
use std::marker::PhantomData;

use half::{bf16, f16};

use crate::{DType, Device, Error, GradSums, Moments, Result};

/// What a [`Buffer`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scalar {
    /// Tensor elements, parameters or statistics.
    Float(DType),
    /// Scratch, an attachment or a mask.
    U8,
    /// A batch counter or lengths.
    U64,
}

impl Scalar {
    /// Bytes per value, which is also the alignment needed.
    pub const fn size(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.size(),
            Self::U8 => 1,
            Self::U64 => 8,
        }
    }
}

impl From<DType> for Scalar {
    fn from(dtype: DType) -> Self {
        Self::Float(dtype)
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(dtype) => dtype.fmt(f),
            Self::U8 => f.write_str("u8"),
            Self::U64 => f.write_str("u64"),
        }
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A type whose slices are buffers: one [`Scalar`], or a record of several of a kind.
pub trait Stored: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// What it is made of.
    const SCALAR: Scalar;
}

macro_rules! stored {
    ($($type:ty => $scalar:expr,)*) => {$(
        impl sealed::Sealed for $type {}
        impl Stored for $type {
            const SCALAR: Scalar = $scalar;
        }
    )*};
}

stored! {
    f32 => Scalar::Float(DType::F32),
    f64 => Scalar::Float(DType::F64),
    f16 => Scalar::Float(DType::F16),
    bf16 => Scalar::Float(DType::BF16),
    u8 => Scalar::U8,
    u64 => Scalar::U64,
    Moments => Scalar::Float(DType::F64),
    GradSums => Scalar::Float(DType::F64),
}

/// Memory that a call reads. References to slices, arrays and vectors convert into it.
#[derive(Clone, Copy, Debug)]
pub struct Buffer<'a> {
    address: *mut u8,
    len: usize,
    scalar: Scalar,
    device: Device,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: it stands for a shared slice of plain numbers.
unsafe impl Send for Buffer<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Buffer<'_> {}

impl<'a> Buffer<'a> {
    /// Borrows `len` values at an address on any device.
    ///
    /// # Safety
    ///
    /// For `'a`, the values that a call reads must be initialised memory of that device, and nothing
    /// may write them, the call's own outputs included. Under a [`View`](crate::View) this concerns
    /// only the elements and padding that the layout names, not the gaps between them.
    pub unsafe fn from_raw_parts(
        address: *const u8,
        len: usize,
        scalar: impl Into<Scalar>,
        device: Device,
    ) -> Self {
        Self {
            address: address.cast_mut(),
            len,
            scalar: scalar.into(),
            device,
            borrow: PhantomData,
        }
    }

    /// The first value's address on [`Self::device`].
    pub fn address(&self) -> *const u8 {
        self.address
    }

    /// The number of [`Scalar`]s.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds nothing.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What it holds.
    pub fn scalar(&self) -> Scalar {
        self.scalar
    }

    /// Where it is.
    pub fn device(&self) -> Device {
        self.device
    }

    fn host<T: Stored>(slice: *const [T]) -> Self {
        let len = slice.len() * (size_of::<T>() / T::SCALAR.size());
        let address = slice.cast::<u8>().cast_mut();
        Self { address, len, scalar: T::SCALAR, device: Device::Host, borrow: PhantomData }
    }
}

/// Memory that a call writes. Mutable references to slices, arrays and vectors convert into it.
#[derive(Debug)]
pub struct BufferMut<'a>(pub(crate) Buffer<'a>);

impl<'a> BufferMut<'a> {
    /// Borrows `len` values at an address on any device.
    ///
    /// # Safety
    ///
    /// For `'a`, the values that a call writes must be memory of that device that nothing else reads
    /// or writes, the call's other arguments included. They must be initialised if the call also
    /// reads them (in place, or accumulating). Under a [`ViewMut`](crate::ViewMut) this concerns only
    /// the elements and padding that the layout names.
    pub unsafe fn from_raw_parts(
        address: *mut u8,
        len: usize,
        scalar: impl Into<Scalar>,
        device: Device,
    ) -> Self {
        // SAFETY: the caller promises more than a shared buffer needs.
        Self(unsafe { Buffer::from_raw_parts(address, len, scalar, device) })
    }

    /// The same memory, to read.
    pub fn as_buffer(&self) -> Buffer<'_> {
        self.0
    }

    /// The same memory for a shorter time.
    pub fn reborrow(&mut self) -> BufferMut<'_> {
        BufferMut(self.0)
    }
}

macro_rules! from_slices {
    ($([$($generics:tt)*] $container:ty),*) => {$(
        impl<'a, T: Stored, $($generics)*> From<&'a $container> for Buffer<'a> {
            fn from(values: &'a $container) -> Self {
                Self::host(&values[..])
            }
        }

        impl<'a, T: Stored, $($generics)*> From<&'a mut $container> for BufferMut<'a> {
            fn from(values: &'a mut $container) -> Self {
                Self(Buffer::host(&raw mut values[..]))
            }
        }
    )*};
}

from_slices!([] [T], [] Vec<T>, [const N: usize] [T; N]);

impl<'a> From<&'a [bool]> for Buffer<'a> {
    fn from(flags: &'a [bool]) -> Self {
        bytemuck::cast_slice::<_, u8>(flags).into()
    }
}

impl<'a> From<&'a Vec<bool>> for Buffer<'a> {
    fn from(flags: &'a Vec<bool>) -> Self {
        flags[..].into()
    }
}

impl<'a, const N: usize> From<&'a [bool; N]> for Buffer<'a> {
    fn from(flags: &'a [bool; N]) -> Self {
        flags[..].into()
    }
}

impl<'a> From<&'a mut u64> for BufferMut<'a> {
    fn from(counter: &'a mut u64) -> Self {
        std::slice::from_mut(counter).into()
    }
}

/// `len` zeros, where a failed allocation is an error and not an abort. The pages come untouched
/// from the system, so a large buffer is not written twice.
pub fn try_zeros<T: Stored>(len: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(len)
        .map_err(|()| Error::OutOfMemory { bytes: len.saturating_mul(size_of::<T>()) })
}

/// [`Vec::resize`] with zeros, which allocates as [`try_zeros`] does.
pub fn try_resize<T: Stored>(values: &mut Vec<T>, len: usize) -> Result<()> {
    if len > values.capacity() {
        let mut larger = try_zeros(len)?;
        larger[..values.len()].copy_from_slice(values);
        *values = larger;
    }
    values.resize(len, T::zeroed());
    Ok(())
}
