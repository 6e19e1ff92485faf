//! The memory that a caller lends to one call, with the checks that Rust's borrows make for a Rust
//! caller.
//!
//! Nearly every argument is like `x` or has a value for each channel. Those are recognised with a few
//! comparisons, since translating each one in full would nearly double the time of a small call.

use std::cell::RefCell;
use std::ops::Range;
use std::ptr::without_provenance_mut;

use arrayvec::ArrayVec;
use batchnorm::memory::Scalar;
use batchnorm::{Buffer, BufferMut, DType, Device, Layout, View, ViewMut};

use crate::dlpack::Tensor;
use crate::error::{Failure, Result, invalid};
use crate::{DLTensor, Memory, Status};

/// More than any pass reads, or writes.
const MOST_ARGUMENTS: usize = 16;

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

impl Region {
    fn of(
        &Tensor { name, address, scalar, device, .. }: &Tensor,
        len: usize,
        is_dense: bool,
    ) -> Self {
        Self { name, address, len, scalar, device, is_dense }
    }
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
}

/// Turns a call's arguments into buffers and views, of which none that is written overlaps another.
pub(crate) struct Loans<'a> {
    x: &'a DLTensor,
    x_region: Region,
    pub(crate) x_layout: &'a Layout,
    pub(crate) dtype: DType,
    channel_axis: i32,
    /// One list for each [`Access`].
    loans: RefCell<[ArrayVec<Loan, MOST_ARGUMENTS>; 2]>,
}

impl Loans<'_> {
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
        // SAFETY: the caller's promise.
        let x = required("x", unsafe { x.as_ref() })?;
        // SAFETY: likewise.
        let tensor = unsafe { Tensor::new("x", x) }?;
        let Scalar::Float(dtype) = tensor.scalar else {
            invalid!("x must hold floating-point values, got {}", tensor.scalar)
        };
        let x_layout = &tensor.layout(channel_axis)?;
        let x_region = Region::of(&tensor, x_layout.span(), has_no_gaps(x_layout));
        let loans = RefCell::new([ArrayVec::new(), ArrayVec::new()]);
        work(&Loans { x, x_region, x_layout, dtype, channel_axis, loans })
    }

    pub(crate) fn x(&self) -> Operand<'_> {
        Operand { region: self.x_region, x_layout: self.x_layout, other_layout: None }
    }

    #[inline(always)]
    pub(crate) fn operand(
        &self,
        name: &'static str,
        tensor: *const DLTensor,
    ) -> Result<Option<Operand<'_>>> {
        // SAFETY: by the promise of `with`.
        let Some(tensor) = (unsafe { tensor.as_ref() }) else { return Ok(None) };
        // SAFETY: likewise.
        if unsafe { tensor.is_like(self.x) } {
            let region = Region { name, address: tensor.address(), ..self.x_region };
            return Ok(Some(Operand { region, ..self.x() }));
        }
        self.other_operand(name, tensor).map(Some)
    }

    #[cold]
    fn other_operand(&self, name: &'static str, tensor: &DLTensor) -> Result<Operand<'_>> {
        // SAFETY: by the promise of `with`.
        let tensor = unsafe { Tensor::new(name, tensor) }?;
        let layout = Box::new(tensor.layout(self.channel_axis)?);
        let region = Region::of(&tensor, layout.span(), has_no_gaps(&layout));
        Ok(Operand { region, x_layout: self.x_layout, other_layout: Some(layout) })
    }

    /// An argument that is not a large tensor.
    #[inline(always)]
    fn array(&self, name: &'static str, tensor: *const DLTensor) -> Result<Option<Region>> {
        // SAFETY: by the promise of `with`.
        let Some(tensor) = (unsafe { tensor.as_ref() }) else { return Ok(None) };
        let (len, dtype) = (self.x_layout.channels(), self.dtype.param());
        // SAFETY: likewise.
        if unsafe { tensor.is_vector(len, dtype, self.x) } {
            let (address, scalar) = (tensor.address(), dtype.into());
            return Ok(Some(Region {
                name,
                address,
                len,
                scalar,
                is_dense: true,
                ..self.x_region
            }));
        }
        Self::other_array(name, tensor).map(Some)
    }

    #[cold]
    fn other_array(name: &'static str, tensor: &DLTensor) -> Result<Region> {
        // SAFETY: by the promise of `with`.
        let tensor = unsafe { Tensor::new(name, tensor) }?;
        Ok(Region::of(&tensor, tensor.contiguous_len()?, true))
    }

    /// Lent bytes, as so many values of a type.
    #[inline(always)]
    pub(crate) fn memory(&self, name: &'static str, memory: Memory, scalar: Scalar) -> Region {
        let (address, len) = (memory.data.cast(), memory.bytes / scalar.size());
        Region { name, address, len, scalar, is_dense: address != UNTOUCHED, ..self.x_region }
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
        self.array(name, it)?.map(|region| self.read(region)).transpose()
    }

    #[inline(always)]
    pub(crate) fn output(
        &self,
        name: &'static str,
        tensor: *const DLTensor,
    ) -> Result<Option<BufferMut<'_>>> {
        self.array(name, tensor)?.map(|region| self.write(region)).transpose()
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
        let [read, written] = &mut *self.loans.borrow_mut();
        let clashes = |other: &&Loan| {
            let meet = bytes.start < other.bytes.end && other.bytes.start < bytes.end;
            meet && (is_dense && other.is_dense || start == other.bytes.start)
        };
        let readers = if access == Access::Write { &read[..] } else { &[] };
        if let Some(other) = written.iter().find(clashes).or_else(|| readers.iter().find(clashes)) {
            return Err(overlap(name, other.name));
        }
        if access == Access::Write { written } else { read }.push(Loan { name, bytes, is_dense });
        Ok(address)
    }
}

#[cold]
fn overlap(name: &str, other: &str) -> Failure {
    let rule = "only inference's y may be x, and only a dx that is not accumulated may be dy";
    Failure::new(Status::Invalid, format_args!("{name} must not overlap {other}: {rule}"))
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
