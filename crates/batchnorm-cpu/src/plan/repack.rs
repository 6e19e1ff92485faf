//! Where a region of a tensor goes in a dense buffer. Tensors that kernels cannot address are repacked
//! so, and channels that must be computed in f64.

use std::ops::Range;

use batchnorm_core::Arg;

use super::tiling::{Region, Tiling};
use crate::kernels::{Loop, Loops};

/// One tensor's values in a region, and their places in a `rows × merged × channels × inner` buffer.
#[derive(Clone, Copy)]
pub(crate) struct Repack<'a> {
    pub(crate) tiling: &'a Tiling,
    pub(crate) region: &'a Region,
    pub(crate) tensor: Arg,
}

impl Repack<'_> {
    /// The tensor's padding lanes, if the region has its last channel.
    pub(crate) fn padding(&self) -> Range<usize> {
        let channels = self.tiling.geometry.channels();
        let block = self.tiling.geometry.channel_axis(self.tensor).block;
        let has_last = block > 1 && self.region.channels.contains(&(channels - 1));
        channels..if has_last { channels.next_multiple_of(block) } else { channels }
    }

    /// How far on in the tensor the same channels' next region lies.
    pub(crate) fn next_tile(&self) -> usize {
        let (Self { tiling, region, tensor }, inner) = (*self, self.tiling.geometry.inner());
        match region.inner.len() < inner.size {
            true => region.inner.len() * inner.strides[tensor],
            false => region.rows.wrapping_mul(tiling.kernel_rows.strides[tensor]),
        }
    }

    /// The [pieces](Self::pieces) of the region's channels that are not padding.
    pub(crate) fn real_pieces(&self) -> impl Iterator<Item = (usize, usize, Loops)> {
        let end = self.tiling.geometry.channels();
        self.pieces(self.region.channels.start.min(end)..self.region.channels.end.min(end))
    }

    /// Cuts `channels` at the tensor's blocks. Gives each piece's offsets in the tensor and in the
    /// buffer, and the loops from the one to the other.
    pub(crate) fn pieces(
        &self,
        channels: Range<usize>,
    ) -> impl Iterator<Item = (usize, usize, Loops)> {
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
                Loop { count: region.rows, from: row_stride, to: region.merged * width },
                Loop { count: region.merged, from: line_stride, to: width },
                Loop { count: start - first, from: axis.offset(1), to: plane },
                Loop { count: plane, from: inner_stride, to: 1 },
            ];
            Some((origin + axis.offset(first), (first - region.channels.start) * plane, loops))
        })
    }
}
