//! Borrowed flat memory on any device, with its type known at run time.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::num::NonZeroU64;

use crate::error::{Error, Result};
use crate::types::{DType, Device, Scalar, Stored};

/// Memory that a call reads. References to slices, arrays and vectors convert into it.
#[derive(Clone, Copy, Debug)]
pub struct Buffer<'a> {
    address: *mut u8,
    len: usize,
    kind: Kind,
    borrow: PhantomData<&'a [u8]>,
}

/// A buffer's type and device in one word. Every call moves two dozen buffers about, and small fields
/// would be written one by one and then read together, for which the processor must wait.
///
/// The low half is 0 for the host, or else one more than the GPU's ordinal. The high half has an
/// index into [`Self::SCALARS`], and two flags.
#[derive(Clone, Copy, Debug)]
struct Kind(NonZeroU64);

impl Kind {
    const SCALARS: [Scalar; 6] = {
        let [a, b, c, d] = DType::ALL;
        use Scalar::*;
        [Float(a), Float(b), Float(c), Float(d), U8, U64]
    };
    const ALWAYS: NonZeroU64 = NonZeroU64::new(1 << 63).unwrap();
    const UNINIT: u64 = 1 << 62;

    #[inline(always)]
    fn new(scalar: Scalar, device: u32) -> Self {
        let index = match scalar {
            Scalar::Float(dtype) => dtype as u64,
            Scalar::U8 => 4,
            Scalar::U64 => 5,
        };
        Self(Self::ALWAYS | index << 32 | u64::from(device))
    }

    #[inline(always)]
    fn device(self) -> u32 {
        self.0.get() as u32
    }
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
    #[inline]
    pub unsafe fn from_raw_parts(
        address: *const u8,
        len: usize,
        scalar: impl Into<Scalar>,
        device: Device,
    ) -> Self {
        let device = match device {
            Device::Host => 0,
            Device::Cuda(ordinal) => u32::try_from(ordinal).unwrap_or(u32::MAX).saturating_add(1),
        };
        let kind = Kind::new(scalar.into(), device);
        Self { address: address.cast_mut(), len, kind, borrow: PhantomData }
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
    #[inline]
    pub fn scalar(&self) -> Scalar {
        Kind::SCALARS[(self.kind.0.get() >> 32) as u8 as usize]
    }

    /// Where it is.
    #[inline]
    pub fn device(&self) -> Device {
        let ordinal = self.kind.device().checked_sub(1);
        ordinal.map_or(Device::Host, |ordinal| Device::Cuda(ordinal as usize))
    }

    /// Whether it holds aligned values of this type, on the device of `other`.
    #[inline(always)]
    pub(crate) fn fits(&self, scalar: Scalar, other: &Self) -> bool {
        (self.kind.0.get() & !Kind::UNINIT == Kind::new(scalar, other.kind.device()).0.get())
            & (self.address.addr() & (scalar.size() - 1) == 0)
    }

    /// Whether it came from [`BufferMut::from_uninit`].
    pub(crate) fn is_uninit(&self) -> bool {
        self.kind.0.get() & Kind::UNINIT != 0
    }

    fn host<T: Stored>(slice: *const [T]) -> Self {
        let len = slice.len() * (size_of::<T>() / T::SCALAR.size());
        let address = slice.cast::<u8>().cast_mut();
        Self { address, len, kind: Kind::new(T::SCALAR, 0), borrow: PhantomData }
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
    #[inline]
    pub unsafe fn from_raw_parts(
        address: *mut u8,
        len: usize,
        scalar: impl Into<Scalar>,
        device: Device,
    ) -> Self {
        // SAFETY: the caller promises more than a shared buffer needs.
        Self(unsafe { Buffer::from_raw_parts(address, len, scalar, device) })
    }

    /// Borrows fresh host memory for an output tensor. Once a call that writes it has succeeded, the
    /// layout's elements are initialised, on any backend.
    ///
    /// # Safety
    ///
    /// No call may read it before then, as running in place or accumulating would.
    #[inline]
    pub unsafe fn from_uninit<T: Stored>(memory: &'a mut [MaybeUninit<T>]) -> Self {
        let buffer = Buffer::host(&raw mut *memory as *const [T]);
        Self(Buffer { kind: Kind(buffer.kind.0 | Kind::UNINIT), ..buffer })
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
