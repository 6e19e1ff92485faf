//! Repacking a region of a tensor to and from a dense buffer. It serves tensors that kernels cannot
//! address, and channels that must be computed in f64.

use std::cmp::Reverse;
use std::ops::Range;

use batchnorm_core::{Arg, DType, Element, with_element};

use crate::tiling::{Region, Tiling};

/// One tensor's values in a region, and their places in a `rows × fold × channels × inner` buffer.
pub(crate) struct Repack<'a> {
    pub(crate) tiling: &'a Tiling,
    pub(crate) region: &'a Region,
    pub(crate) tensor: Arg,
    /// The tensor's first value.
    pub(crate) address: *mut u8,
    pub(crate) dtype: DType,
}

/// A dense buffer, of the tensor's type or of f64.
#[derive(Clone, Copy)]
pub(crate) struct Packed {
    pub(crate) address: *mut u8,
    pub(crate) dtype: DType,
}

/// One loop of a copy.
#[derive(Clone, Copy, Debug)]
struct Loop {
    count: usize,
    from: usize,
    to: usize,
}

type Loops = [Loop; 4];

impl Repack<'_> {
    /// # Safety
    ///
    /// The region must be readable in the tensor, and the buffer hold it.
    pub(crate) unsafe fn gather(&self, packed: Packed) {
        for (tensor, buffer, loops) in self.pieces(self.real_channels()) {
            // SAFETY: the caller's.
            with_element!(self.dtype, T => unsafe {
                let from = self.address.cast::<T>().add(tensor);
                match packed.dtype == self.dtype {
                    true => copy(from, packed.address.cast::<T>().add(buffer), loops, |value| value),
                    false => copy(from, packed.address.cast::<f64>().add(buffer), loops, T::to_f64),
                }
            });
        }
    }

    /// # Safety
    ///
    /// The region must be writable in the tensor, and the buffer hold it.
    pub(crate) unsafe fn scatter(&self, packed: Packed) {
        for (tensor, buffer, loops) in self.pieces(self.real_channels()) {
            let loops = loops.map(|it| Loop { from: it.to, to: it.from, ..it });
            // SAFETY: the caller's.
            with_element!(self.dtype, T => unsafe {
                let to = self.address.cast::<T>().add(tensor);
                match packed.dtype == self.dtype {
                    true => copy(packed.address.cast::<T>().add(buffer), to, loops, |value| value),
                    false => copy(packed.address.cast::<f64>().add(buffer), to, loops, T::from_f64),
                }
            });
        }
    }

    /// The tensor's padding lanes, if the region has its last channel.
    pub(crate) fn padding(&self) -> Range<usize> {
        let channels = self.tiling.geometry.channels();
        let block = self.tiling.geometry.channel_axis(self.tensor).block;
        let has_last = block > 1 && self.region.channels.contains(&(channels - 1));
        channels..if has_last { channels.next_multiple_of(block) } else { channels }
    }

    /// # Safety
    ///
    /// The region must be writable in the tensor.
    pub(crate) unsafe fn zero_padding(&self) {
        for (tensor, _, loops) in self.pieces(self.padding()) {
            let loops = loops.map(|it| Loop { from: 0, to: it.from, ..it });
            // SAFETY: padding is part of a blocked tensor, and goes with its last channel.
            with_element!(self.dtype, T => unsafe {
                copy(&T::default(), self.address.cast::<T>().add(tensor), loops, |zero| zero)
            });
        }
    }

    fn real_channels(&self) -> Range<usize> {
        let end = self.tiling.geometry.channels();
        self.region.channels.start.min(end)..self.region.channels.end.min(end)
    }

    /// Cuts `channels` at the tensor's blocks. Gives each piece's offsets in the tensor and in the
    /// buffer, and the loops from the one to the other.
    fn pieces(&self, channels: Range<usize>) -> impl Iterator<Item = (usize, usize, Loops)> {
        let (geometry, region, tensor) = (&self.tiling.geometry, self.region, self.tensor);
        let (axis, inner_stride) =
            (geometry.channel_axis(tensor), geometry.inner().strides[tensor]);
        let origin = geometry.row_offsets(region.row)[tensor] + region.inner.start * inner_stride;
        let (plane, width) = (region.inner.len(), region.channels.len() * region.inner.len());
        let line_stride = geometry.outer().last().map_or(0, |line| line.strides[tensor]);
        let row_stride = self.tiling.kernel_rows.strides[tensor];
        let mut start = channels.start;
        std::iter::from_fn(move || {
            let first = Some(start).filter(|&start| start < channels.end)?;
            start = match axis.block {
                1 => channels.end,
                block => (first + 1).next_multiple_of(block).min(channels.end),
            };
            let loops = [
                Loop { count: region.rows, from: row_stride, to: region.fold * width },
                Loop { count: region.fold, from: line_stride, to: width },
                Loop { count: start - first, from: axis.offset(1), to: plane },
                Loop { count: plane, from: inner_stride, to: 1 },
            ];
            Some((origin + axis.offset(first), (first - region.channels.start) * plane, loops))
        })
    }
}

/// Merges the loops that continue one another on both sides, and orders them so that the innermost
/// writes adjacent values.
fn simplify(mut loops: Loops) -> Loops {
    let order = |it: &Loop| (it.count > 1, Reverse(it.to));
    loops.sort_unstable_by_key(order);
    for index in 1..loops.len() {
        let (outer, inner) = (loops[index - 1], loops[index]);
        if (outer.from, outer.to) == (inner.from * inner.count, inner.to * inner.count) {
            loops[index].count *= outer.count;
            loops[index - 1].count = 1;
        }
    }
    loops.sort_unstable_by_key(order);
    loops
}

/// # Safety
///
/// All that the loops reach must be readable from `from` and writable from `to`, and apart.
unsafe fn copy<A: Copy, B>(from: *const A, to: *mut B, loops: Loops, convert: impl Fn(A) -> B) {
    let [first, second, third, last] = simplify(loops);
    for i in 0..first.count {
        for j in 0..second.count {
            for k in 0..third.count {
                // SAFETY: the caller's.
                unsafe {
                    let from = from.add(i * first.from + j * second.from + k * third.from);
                    let to = to.add(i * first.to + j * second.to + k * third.to);
                    let run = |from_step: usize, to_step: usize| {
                        for l in 0..last.count {
                            to.add(l * to_step).write(convert(from.add(l * from_step).read()));
                        }
                    };
                    // Constant steps let the compiler vectorise the common cases.
                    match (last.from, last.to) {
                        (0, 1) => run(0, 1),
                        (1, 1) => run(1, 1),
                        (from_step, to_step) => run(from_step, to_step),
                    }
                }
            }
        }
    }
}
