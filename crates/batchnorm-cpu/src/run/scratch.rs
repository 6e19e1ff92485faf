//! A call's scratch as typed slices.

use batchnorm_core::{Arg, Call, PerTensor};
use bytemuck::cast_slice_mut;

use crate::kernels::Coefficients;
use crate::plan::ScratchLayout;
use crate::stats::Channels;
use crate::threads::TaskMemory;

/// What is left to hand out.
pub(super) struct Scratch<'a>(&'a mut [f64]);

/// The room for one channel block.
pub(super) struct BlockScratch<'a> {
    pub(super) channels: Channels<'a>,
    pub(super) pending_sums: &'a mut [f64],
}

/// One worker's room for its tiles. A kernel uses all but the totals as the type that it computes in.
pub(super) struct TileScratch<'a> {
    pub(super) tables: Coefficients<&'a mut [f64]>,
    pub(super) picks: &'a mut [f64],
    pub(super) subtotals: [&'a mut [f64]; 2],
    pub(super) totals: [&'a mut [f64]; 2],
    pub(super) repacked: PerTensor<&'a mut [f64]>,
}

impl<'a> From<&'a mut [f64]> for Scratch<'a> {
    fn from(memory: &'a mut [f64]) -> Self {
        Self(memory)
    }
}

impl<'a> Scratch<'a> {
    /// # Safety
    ///
    /// The call's scratch must be as long as the layout says, and used for nothing else.
    pub(super) unsafe fn of(call: &'a Call, layout: &ScratchLayout) -> Self {
        // SAFETY: a call's scratch is aligned to a cache line, and any bits are an f64.
        Self(unsafe { std::slice::from_raw_parts_mut(call.address(Arg::Scratch), layout.len) })
    }

    #[inline(always)]
    pub(super) fn take(&mut self, len: usize) -> &'a mut [f64] {
        self.0.split_off_mut(..len).expect("the layout counts every array")
    }

    pub(super) fn rest(self) -> &'a mut [f64] {
        self.0
    }

    /// What is left after the channel block's part is for the workers of its steps.
    #[inline]
    pub(super) fn for_a_block(
        mut self,
        layout: &ScratchLayout,
    ) -> (BlockScratch<'a>, TaskMemory<'a>) {
        let mut array = || self.take(layout.block);
        let channels = Channels {
            coefficients: Coefficients::from_fn(&mut array),
            remainder: array(),
            variance: array(),
            inverse: array(),
            sums: [array(), array()],
            needs_f64: cast_slice_mut(array()),
            needs_recompute: cast_slice_mut(array()),
        };
        let block = BlockScratch { channels, pending_sums: self.take(layout.pending_sums) };
        let results = self.take(layout.results);
        (block, TaskMemory { workers: self.rest(), results, result_len: layout.result })
    }

    /// Also returns the room for a task's pending sums.
    #[inline]
    pub(super) fn for_a_worker(
        mut self,
        layout: &ScratchLayout,
    ) -> (TileScratch<'a>, &'a mut [f64]) {
        let pending_sums = self.take(layout.pending_sums);
        let tile = TileScratch {
            tables: Coefficients::from_fn(|| self.take(layout.table)),
            picks: self.take(layout.table),
            subtotals: [self.take(layout.table), self.take(layout.table)],
            totals: [self.take(layout.table), self.take(layout.table)],
            repacked: PerTensor::from_fn(|tensor| self.take(layout.repacked[tensor])),
        };
        (tile, pending_sums)
    }
}
