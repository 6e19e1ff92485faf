//! The memory that a caller lends to one call, with the checks that Rust's borrows make for a Rust
//! caller.
//!
//! Its functions are always inlined: passing their results through memory would cost a small call
//! more than the checks do.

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
    x_layout: &'a Layout,
    /// Boxed, because it is large and rare.
    other_layout: Option<Box<Layout>>,
}

impl Operand<'_> {
    #[inline(always)]
    fn layout(&self) -> &Layout {
        self.other_layout.as_deref().unwrap_or(self.x_layout)
    }

    /// Whether both are the same values in the same memory.
    #[inline(always)]
    pub(crate) fn is(&self, other: &Self) -> bool {
        let place = |Region { address, scalar, device, .. }| (address, scalar, device);
        place(self.region) == place(other.region) && self.layout().same_offsets(other.layout())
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
    x_layout: &'a Layout,
    x_is_dense: bool,
    channel_axis: i32,
    loans: RefCell<ArrayVec<Loan, MOST_ARGUMENTS>>,
}

impl<'a> Loans<'a> {
    /// Hands `work` the loans of a call on `x`. They are too large to return cheaply.
    ///
    /// # Safety
    ///
    /// `x`, and every tensor and [`Memory`] that `work` gives them, is null or describes memory that
    /// is valid until `work` returns.
    #[inline(always)]
    pub(crate) unsafe fn with<T>(
        x: *const DLTensor,
        channel_axis: i32,
        work: impl FnOnce(&Loans) -> Result<T>,
    ) -> Result<T> {
        let x = required("x", Self::tensor("x", x)?)?;
        let x_layout = &x.layout(channel_axis)?;
        let (x_is_dense, loans) = (has_no_gaps(x_layout), RefCell::default());
        work(&Loans { x, x_layout, x_is_dense, channel_axis, loans })
    }

    #[inline(always)]
    fn tensor(name: &'static str, tensor: *const DLTensor) -> Result<Option<Tensor<'a>>> {
        // SAFETY: by the promise of `with`.
        unsafe { tensor.as_ref().map(|tensor| Tensor::new(name, tensor)).transpose() }
    }

    #[inline(always)]
    pub(crate) fn x(&self) -> Operand<'_> {
        self.laid_out(self.x, None)
    }

    #[inline(always)]
    pub(crate) fn operand(
        &self,
        name: &'static str,
        tensor: *const DLTensor,
    ) -> Result<Option<Operand<'_>>> {
        let Some(tensor) = Self::tensor(name, tensor)? else { return Ok(None) };
        let other_layout = match tensor.has_layout_of(&self.x) {
            true => None,
            false => Some(Box::new(tensor.layout(self.channel_axis)?)),
        };
        Ok(Some(self.laid_out(tensor, other_layout)))
    }

    #[inline(always)]
    fn laid_out(&self, tensor: Tensor, other_layout: Option<Box<Layout>>) -> Operand<'_> {
        let Tensor { name, address, scalar, device, .. } = tensor;
        let (len, is_dense) = match &other_layout {
            Some(layout) => (layout.span(), has_no_gaps(layout)),
            None => (self.x_layout.span(), self.x_is_dense),
        };
        let region = Region { name, address, len, scalar, device, is_dense };
        Operand { region, x_layout: self.x_layout, other_layout }
    }

    /// An argument that is not a large tensor.
    #[inline(always)]
    fn array(name: &'static str, tensor: *const DLTensor) -> Result<Option<Region>> {
        let Some(tensor) = Self::tensor(name, tensor)? else { return Ok(None) };
        let (Tensor { address, scalar, device, .. }, len) = (tensor, tensor.contiguous_len()?);
        Ok(Some(Region { name, address, len, scalar, device, is_dense: true }))
    }

    /// Lent bytes, as so many values of a type.
    #[inline(always)]
    pub(crate) fn memory(&self, name: &'static str, memory: Memory, scalar: Scalar) -> Region {
        let (address, len) = (memory.data.cast(), memory.bytes / scalar.size());
        Region { name, address, len, scalar, device: self.x.device, is_dense: address != UNTOUCHED }
    }

    #[inline(always)]
    pub(crate) fn read(&self, region: Region) -> Result<Buffer<'_>> {
        let address = self.borrow(region, Access::Read)?;
        // SAFETY: by the promise of `with`, and no other argument writes it.
        Ok(unsafe { Buffer::from_raw_parts(address, region.len, region.scalar, region.device) })
    }

    #[inline(always)]
    pub(crate) fn write(&self, region: Region) -> Result<BufferMut<'_>> {
        let address = self.borrow(region, Access::Write)?;
        // SAFETY: by the promise of `with`, and no other argument has it.
        Ok(unsafe { BufferMut::from_raw_parts(address, region.len, region.scalar, region.device) })
    }

    #[inline(always)]
    pub(crate) fn input(
        &self,
        name: &'static str,
        it: *const DLTensor,
    ) -> Result<Option<Buffer<'_>>> {
        Self::array(name, it)?.map(|region| self.read(region)).transpose()
    }

    #[inline(always)]
    pub(crate) fn output(
        &self,
        name: &'static str,
        tensor: *const DLTensor,
    ) -> Result<Option<BufferMut<'_>>> {
        Self::array(name, tensor)?.map(|region| self.write(region)).transpose()
    }

    #[inline(always)]
    pub(crate) fn view<'s>(&'s self, operand: &'s Operand) -> Result<View<'s>> {
        let view = View::new(self.read(operand.region)?, operand.layout());
        view.map_err(|error| Failure::of(operand.region.name, error))
    }

    #[inline(always)]
    pub(crate) fn view_mut<'s>(&'s self, operand: &'s Operand) -> Result<ViewMut<'s>> {
        let view = ViewMut::new(self.write(operand.region)?, operand.layout());
        view.map_err(|error| Failure::of(operand.region.name, error))
    }

    /// Returns the address to use.
    #[inline(always)]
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

fn has_no_gaps(layout: &Layout) -> bool {
    layout.span() == layout.len()
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
}

#[inline(always)]
pub(crate) fn required<T>(name: &str, argument: Option<T>) -> Result<T> {
    argument.ok_or_else(|| Failure::null(name))
}
