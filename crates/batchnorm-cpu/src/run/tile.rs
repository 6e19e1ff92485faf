//! One kernel call: a region as a tile, with repacking around it where that is needed.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;

use batchnorm_core::{Access, Arg, DType, Element, PerTensor, with_element};

use super::context::Context;
use super::scratch::TileScratch;
use crate::kernels::{Centering, Loop, Mode, ReluMask, Step, Strides, Tile, ValidBits};
use crate::kernels::{Direction, convert, copy};
use crate::plan::{Region, Repack, StepPlan};
use crate::simd::STREAM_ALIGN;

pub(super) struct TileCall<'a> {
    pub(super) step: &'a StepPlan,
    pub(super) region: &'a Region,
    /// What the kernel reads: the call's type, or f64.
    pub(super) dtype: DType,
    /// Where the region's channels start in the scratch's tables and totals.
    pub(super) first_entry: usize,
    pub(super) centering: Centering,
    pub(super) keeps_subtotals: bool,
}

impl TileCall<'_> {
    /// # Safety
    ///
    /// The region must come from the plan's tiling, with no more channels than a task, and be no larger
    /// than a repacked tile if it is one. No other thread may use what this writes, or write what it
    /// reads.
    pub(super) unsafe fn run(&self, context: &Context, scratch: &mut TileScratch) {
        let (tiling, data) = (&context.plan.tiling, context.problem().dtype());
        let is_widened = self.dtype != data;
        let is_repacked = |tensor| is_widened || tiling.repacked[tensor];
        let repack = |tensor| Repack { tiling, region: self.region, tensor };
        let (mut tile, mut mode) = (self.tile(context, scratch), self.mode(context));
        let row_offsets = tiling.geometry.row_offsets(self.region.row);
        let mut can_stream = !is_widened;
        for tensor in Arg::TENSORS {
            let Some(access) = self.step.accesses[tensor] else { continue };
            let (shape, strides) = (tile.shape, &mut tile.strides[tensor]);
            if mode.relu_mask && (tensor, access) == (Arg::Y, Access::Read) {
                continue;
            }
            if is_repacked(tensor) {
                let buffer = scratch.repacked[tensor].as_mut_ptr().cast();
                *strides =
                    Strides { row: shape.channels * shape.len, channel: shape.len, ahead: 0 };
                tile.addresses[tensor] = buffer;
                if access != Access::Write {
                    // SAFETY: the region is in the tensor, and fits the buffer.
                    unsafe { gather(context, &repack(tensor), buffer, self.dtype) };
                }
                continue;
            }
            let channel = tiling.geometry.channel_axis(tensor).offset(self.region.channels.start);
            let offset = row_offsets[tensor] + channel + self.region.inner.start;
            let address = context.call.address::<u8>(tensor).wrapping_add(offset * data.size());
            tile.addresses[tensor] = address;
            if let (Arg::X, true, Some(layout)) = (tensor, mode.relu_mask, &context.plan.relu_mask)
            {
                let address =
                    context.call.address::<u8>(Arg::Workspace).wrapping_add(layout.slot(offset));
                let [row, channel] = [strides.row, strides.channel].map(|it| layout.slot(it));
                tile.relu_mask = ReluMask { address, row, channel };
            }
            if mode.stores[tensor].stream {
                let used = |count: usize, stride: usize| if count > 1 { stride } else { 0 };
                let steps = shape.len
                    | used(shape.rows, strides.row)
                    | used(shape.channels, strides.channel);
                can_stream &= (address.addr() | (steps * data.size())).is_multiple_of(STREAM_ALIGN)
                    && repack(tensor).padding().is_empty();
            }
        }
        Arg::TENSORS.into_iter().for_each(|tensor| mode.stores[tensor].stream &= can_stream);

        let kernel = if is_widened { self.step.f64_kernel } else { self.step.kernel(&mode) };
        // SAFETY: each address is the region itself or a buffer that holds it, the scratch has an entry
        // for each of a task's columns, and streamed runs are aligned.
        unsafe { kernel(&tile, &mode) };

        for tensor in Arg::TENSORS.into_iter().filter(|&tensor| mode.stores[tensor].wanted) {
            // SAFETY: the region of each output is this thread's, and so is the padding after it.
            unsafe {
                if is_repacked(tensor) {
                    scatter(context, &repack(tensor), tile.addresses[tensor], self.dtype);
                }
                if !repack(tensor).padding().is_empty() {
                    zero_padding(context, &repack(tensor));
                }
            }
        }
    }

    /// All but the tensors' addresses.
    fn tile(&self, context: &Context, scratch: &mut TileScratch) -> Tile {
        let (tiling, region) = (&context.plan.tiling, self.region);
        let in_table = |table: &[f64]| {
            table.as_ptr().cast::<u8>().wrapping_add(self.first_entry * self.dtype.param().size())
        };
        let row_positions = tiling.row_positions();
        Tile {
            addresses: PerTensor::from_fn(|_| null_mut()),
            strides: self.step.strides,
            shape: tiling.shape(region),
            coefficients: scratch.tables.as_mut().map(|table| in_table(table)),
            totals: scratch
                .totals
                .each_mut()
                .map(|it| it.as_mut_ptr().wrapping_add(self.first_entry)),
            keeps_subtotals: self.keeps_subtotals,
            subtotals: scratch.subtotals.each_mut().map(|it| it.as_mut_ptr().cast()),
            relu_mask: ReluMask { address: null_mut(), row: 0, channel: 0 },
            valid: ValidBits(context.valid.as_ptr()),
            position: region.row * row_positions + region.inner.start,
            row_positions: region.merged * row_positions,
            picks: in_table(scratch.picks),
        }
    }

    fn mode(&self, context: &Context) -> Mode {
        let has_mask = !context.call.address::<u8>(Arg::Workspace).is_null();
        let is_widened = self.dtype != context.problem().dtype();
        if has_mask && is_widened && self.step.mode.step == Step::Apply {
            context.skipped_relu_mask.store(true, Relaxed);
        }
        let relu_mask = has_mask && !is_widened;
        Mode { relu_mask, centering: self.centering, ..self.step.mode }
    }
}

/// Reads `x` at an offset.
///
/// # Safety
///
/// At each offset that the result is given, `x` must have a `T` that no thread is writing.
#[inline(always)]
pub(super) unsafe fn reader_of_x<T: Element>(context: &Context) -> impl Fn(usize) -> T {
    let x = context.call.address::<T>(Arg::X);
    // SAFETY: the value exists, and a call's addresses are aligned.
    move |offset| unsafe { *x.add(offset) }
}

/// Copies a region into a dense buffer of the tensor's type, or of f64.
///
/// # Safety
///
/// The region must be readable in the tensor, and the buffer hold it.
unsafe fn gather(context: &Context, repack: &Repack, buffer: *mut u8, dtype: DType) {
    let (data, ahead) = (context.problem().dtype(), repack.next_tile());
    for (in_tensor, in_buffer, loops) in repack.real_pieces() {
        // SAFETY: each piece lies within the region on both sides.
        with_element!(data, T => unsafe {
            let from = context.call.address::<T>(repack.tensor).add(in_tensor);
            match dtype == data {
                true => copy(context.plan.isa, from, buffer.cast::<T>().add(in_buffer), loops, (Direction::Gather, ahead)),
                false => convert(from, buffer.cast::<f64>().add(in_buffer), loops, T::to_f64),
            }
        });
    }
}

/// The reverse of [`gather`].
///
/// # Safety
///
/// The region must be writable in the tensor, and the buffer hold it.
unsafe fn scatter(context: &Context, repack: &Repack, buffer: *const u8, dtype: DType) {
    let (data, ahead) = (context.problem().dtype(), repack.next_tile());
    let streams = context.plan.schedule.may_stream(context.problem(), repack.tensor);
    let direction = if streams { Direction::Stream } else { Direction::Scatter };
    for (in_tensor, in_buffer, loops) in repack.real_pieces() {
        let loops = loops.map(|it| Loop { from: it.to, to: it.from, ..it });
        // SAFETY: each piece lies within the region on both sides.
        with_element!(data, T => unsafe {
            let to = context.call.address::<T>(repack.tensor).add(in_tensor);
            match dtype == data {
                true => copy(context.plan.isa, buffer.cast::<T>().add(in_buffer), to, loops, (direction, ahead)),
                false => convert(buffer.cast::<f64>().add(in_buffer), to, loops, T::from_f64),
            }
        });
    }
}

/// # Safety
///
/// The region must be writable in the tensor.
unsafe fn zero_padding(context: &Context, repack: &Repack) {
    for (in_tensor, _, loops) in repack.pieces(repack.padding()) {
        let loops = loops.map(|it| Loop { from: 0, to: it.from, ..it });
        // SAFETY: padding is part of a blocked tensor, and goes with its last channel.
        with_element!(context.problem().dtype(), T => unsafe {
            let to = context.call.address::<T>(repack.tensor).add(in_tensor);
            convert(&T::default(), to, loops, |zero| zero)
        });
    }
}
