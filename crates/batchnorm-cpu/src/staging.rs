//! Repacking a region of a tensor to and from a dense buffer. It serves tensors that kernels cannot
//! address, and channels that must be computed in f64.

use std::ops::Range;

use batchnorm_core::{Arg, DType, Element, with_element};

use crate::copy::{Loop, Loops, convert, copy};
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
                    true => copy(from, packed.address.cast::<T>().add(buffer), loops),
                    false => convert(from, packed.address.cast::<f64>().add(buffer), loops, T::to_f64),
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
                    true => copy(packed.address.cast::<T>().add(buffer), to, loops),
                    false => convert(packed.address.cast::<f64>().add(buffer), to, loops, T::from_f64),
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
                convert(&T::default(), self.address.cast::<T>().add(tensor), loops, |zero| zero)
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
