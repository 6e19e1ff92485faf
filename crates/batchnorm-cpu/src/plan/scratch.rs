//! How much scratch a call needs. That depends on the channels and the workers, and beyond a fixed
//! cap not on the batch, apart from the bits of the positions if there is a mask.

use batchnorm_core::{Arg, DType, PerTensor, Problem};

use super::schedule::{Schedule, Sharing};
use super::tiling::Tiling;
use crate::kernels::{Coefficients, Step};
use crate::simd::CACHE_LINE;
use crate::stats::{self, Channels, TABLE_PADDING};

/// The length of each array, in f64s: every array has room for that type.
#[derive(Clone, Debug)]
pub(crate) struct ScratchLayout {
    /// The call's mask, as bits.
    pub(crate) mask: usize,
    /// Each array of a channel block.
    pub(crate) block: usize,
    /// The sums that wait while others are added up, in a task or after all tasks.
    pub(crate) pending_sums: usize,
    /// One task's sums, and all tasks'.
    pub(crate) result: usize,
    pub(crate) results: usize,
    /// Each array of a tile that has an entry per column or channel.
    pub(crate) table: usize,
    pub(crate) repacked: PerTensor<usize>,
    /// All of it.
    pub(crate) len: usize,
}

/// An odd number of whole cache lines, which keeps equal arrays from meeting in the same cache sets.
fn padded(len: usize) -> usize {
    const LINE: usize = CACHE_LINE / size_of::<f64>();
    if len == 0 { 0 } else { (len.div_ceil(LINE) | 1).saturating_mul(LINE) }
}

/// The length of so many arrays of each length.
fn total(arrays: impl IntoIterator<Item = (usize, usize)>) -> usize {
    arrays.into_iter().fold(0, |sum, (count, len)| sum.saturating_add(len.saturating_mul(count)))
}

impl ScratchLayout {
    pub(super) fn new(problem: &Problem, tiling: &Tiling, schedule: &Schedule) -> Self {
        let (width, reducing) = (schedule.widest_task(), schedule.grid(Step::Moments));
        let table = padded(tiling.entries(width).len() + TABLE_PADDING);
        let (repacked_channels, repacked_units) = tiling.repacked_tile();
        let repacked = padded(tiling.columns(repacked_channels.min(width)) * repacked_units);
        // Any tensor of a narrower type may have to go through f64.
        let may_repack =
            |arg: Arg| tiling.repacked[arg] || problem.has(arg) && problem.dtype() != DType::F64;
        let result = padded(reducing.width.saturating_mul(2));
        let mask_bytes = problem.mask().map_or(0, |_| {
            stats::mask_bytes(tiling.geometry.rows().saturating_mul(tiling.row_positions()))
        });
        let mut layout = Self {
            mask: padded(mask_bytes.div_ceil(size_of::<f64>())),
            block: padded(schedule.block),
            pending_sums: result.saturating_mul(tiling.chunks.next_power_of_two().ilog2() as usize),
            result,
            results: result.saturating_mul(reducing.tasks(schedule.block)),
            table,
            repacked: PerTensor::from_fn(|arg| if may_repack(arg) { repacked } else { 0 }),
            len: 0,
        };
        let (blocks, shared_results) = match schedule.sharing {
            Sharing::WholeBlocks => (schedule.workers, 0),
            Sharing::EachStep => (1, 0),
            Sharing::WholePass => (schedule.workers, 1),
        };
        layout.len = total([
            (1, layout.mask),
            (shared_results, layout.results),
            (blocks, layout.for_a_block()),
            (schedule.workers, layout.for_a_worker()),
        ]);
        layout
    }

    fn for_a_block(&self) -> usize {
        total([(Channels::ARRAYS, self.block), (1, self.pending_sums), (1, self.results)])
    }

    fn for_a_worker(&self) -> usize {
        // The coefficients, the picks, two subtotals and two totals.
        let tables = Coefficients::<()>::COUNT + 5;
        let arrays = [(1, self.pending_sums), (tables, self.table)];
        total(arrays.into_iter().chain(Arg::TENSORS.map(|tensor| (1, self.repacked[tensor]))))
    }
}
