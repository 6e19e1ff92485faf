//! The memory that a caller lends to one call, with the checks that Rust's borrows make for a Rust
//! caller.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ops::Range;
use std::ptr::without_provenance_mut;

use arrayvec::ArrayVec;
use batchnorm::memory::Scalar;
use batchnorm::{Buffer, BufferMut, Device, Layout, View, ViewMut};

use crate::dlpack::Tensor;
use crate::error::{Failure, Result, invalid};
use crate::{DLTensor, Memory};

/// More than any pass takes.
const MOST_ARGUMENTS: usize = 24;

/// An address that is aligned for every type, for memory that is never touched.
pub(crate) const UNTOUCHED: *mut u8 = without_provenance_mut(size_of::<u64>());

/// One argument's memory.
#[derive(Clone, Copy)]
pub(crate) struct Region {
    name: &'static str,
    address: *mut u8,
    len: usize,
    scalar: Scalar,
    device: Device,
    /// Whether all of it is the argument's. Another one's elements may lie in its gaps.
    is_dense: bool,
}

/// A large tensor.
pub(crate) struct Operand<'a> {
    region: Region,
    pub(crate) layout: Cow<'a, Layout>,
}

impl Operand<'_> {
    /// Whether both are the same values in the same memory.
    pub(crate) fn is(&self, other: &Self) -> bool {
        let place = |Region { address, scalar, device, .. }| (address, scalar, device);
        place(self.region) == place(other.region) && self.layout.same_offsets(&other.layout)
    }
}

struct Loan {
    name: &'static str,
    bytes: Range<usize>,
    is_dense: bool,
    is_written: bool,
}

/// Turns a call's arguments into buffers and views, of which none that is written overlaps another.
pub(crate) struct Loans<'a> {
    x: Tensor<'a>,
    x_layout: Layout,
    channel_axis: i32,
    loans: RefCell<ArrayVec<Loan, MOST_ARGUMENTS>>,
}

impl<'a> Loans<'a> {
    /// # Safety
    ///
    /// Every tensor and every [`Memory`] that this is ever given is null, or describes memory that
    /// is valid for as long as this lives.
    #[inline]
    pub(crate) unsafe fn new(x: *const DLTensor, channel_axis: i32) -> Result<Self> {
        let x = required("x", Self::tensor("x", x)?)?;
        Ok(Self { x, x_layout: x.layout(channel_axis)?, channel_axis, loans: RefCell::default() })
    }

    #[inline]
    fn tensor(name: &'static str, tensor: *const DLTensor) -> Result<Option<Tensor<'a>>> {
        // SAFETY: by the promise of `new`.
        unsafe { tensor.as_ref().map(|tensor| Tensor::new(name, tensor)).transpose() }
    }

    pub(crate) fn x(&self) -> Operand<'_> {
        Self::laid_out(self.x, Cow::Borrowed(&self.x_layout))
    }

    #[inline]
    pub(crate) fn operand(
        &self,
        name: &'static str,
        tensor: *const DLTensor,
    ) -> Result<Option<Operand<'_>>> {
        let Some(tensor) = Self::tensor(name, tensor)? else { return Ok(None) };
        let layout = match tensor.has_layout_of(&self.x) {
            true => Cow::Borrowed(&self.x_layout),
            false => Cow::Owned(tensor.layout(self.channel_axis)?),
        };
        Ok(Some(Self::laid_out(tensor, layout)))
    }

    #[inline]
    fn laid_out<'l>(tensor: Tensor, layout: Cow<'l, Layout>) -> Operand<'l> {
        let Tensor { name, address, scalar, device, .. } = tensor;
        let (len, is_dense) = (layout.span(), layout.span() == layout.len());
        Operand { region: Region { name, address, len, scalar, device, is_dense }, layout }
    }

    /// An argument that is not a large tensor.
    #[inline]
    fn array(name: &'static str, tensor: *const DLTensor) -> Result<Option<Region>> {
        let Some(tensor) = Self::tensor(name, tensor)? else { return Ok(None) };
        let (Tensor { address, scalar, device, .. }, len) = (tensor, tensor.contiguous_len()?);
        Ok(Some(Region { name, address, len, scalar, device, is_dense: true }))
    }

    /// Lent bytes, as so many values of a type.
    #[inline]
    pub(crate) fn memory(&self, name: &'static str, memory: Memory, scalar: Scalar) -> Region {
        let (address, len) = (memory.data.cast(), memory.bytes / scalar.size());
        Region { name, address, len, scalar, device: self.x.device, is_dense: address != UNTOUCHED }
    }

    #[inline]
    pub(crate) fn read(&self, region: Region) -> Result<Buffer<'_>> {
        let address = self.borrow(region, Access::Read)?;
        // SAFETY: by the promise of `new`, and no other argument writes it.
        Ok(unsafe { Buffer::from_raw_parts(address, region.len, region.scalar, region.device) })
    }

    #[inline]
    pub(crate) fn write(&self, region: Region) -> Result<BufferMut<'_>> {
        let address = self.borrow(region, Access::Write)?;
        // SAFETY: by the promise of `new`, and no other argument has it.
        Ok(unsafe { BufferMut::from_raw_parts(address, region.len, region.scalar, region.device) })
    }

    #[inline]
    pub(crate) fn input(
        &self,
        name: &'static str,
        it: *const DLTensor,
    ) -> Result<Option<Buffer<'_>>> {
        Self::array(name, it)?.map(|region| self.read(region)).transpose()
    }

    #[inline]
    pub(crate) fn output(
        &self,
        name: &'static str,
        tensor: *const DLTensor,
    ) -> Result<Option<BufferMut<'_>>> {
        Self::array(name, tensor)?.map(|region| self.write(region)).transpose()
    }

    #[inline]
    pub(crate) fn view<'s>(&'s self, Operand { region, layout }: &'s Operand) -> Result<View<'s>> {
        View::new(self.read(*region)?, layout).map_err(|error| Failure::of(region.name, error))
    }

    #[inline]
    pub(crate) fn view_mut<'s>(&'s self, operand: &'s Operand) -> Result<ViewMut<'s>> {
        let Operand { region, layout } = operand;
        ViewMut::new(self.write(*region)?, layout).map_err(|error| Failure::of(region.name, error))
    }

    /// Returns the address to use.
    #[inline]
    fn borrow(&self, region: Region, access: Access) -> Result<*mut u8> {
        let Region { name, address, len, scalar, is_dense, .. } = region;
        if len == 0 {
            return Ok(UNTOUCHED);
        } else if address.is_null() {
            invalid!("the data of {name} must not be NULL");
        }
        let start = address.addr();
        let bytes = start..start.saturating_add(len.saturating_mul(scalar.size()));
        let (mut loans, is_written) = (self.loans.borrow_mut(), access == Access::Write);
        for other in loans.iter().filter(|other| is_written || other.is_written) {
            let meet = bytes.start < other.bytes.end && other.bytes.start < bytes.end;
            if meet && (is_dense && other.is_dense || start == other.bytes.start) {
                invalid!(
                    "{name} must not overlap {}: only inference's y may be x, and only a dx that \
                     is not accumulated may be dy",
                    other.name
                );
            }
        }
        loans.push(Loan { name, bytes, is_dense, is_written });
        Ok(address)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
}

#[inline]
pub(crate) fn required<T>(name: &str, argument: Option<T>) -> Result<T> {
    argument.ok_or_else(|| Failure::null(name))
}
