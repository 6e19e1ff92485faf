//! One step's kernels, prefetch distances and streaming stores.

use batchnorm_core::{Access, Arg, DType, Pass, PerTensor, Problem};

use super::schedule::{Grid, Schedule};
use super::tiling::Tiling;
use super::tuning::*;
use crate::kernels::{Centering, Detected, Family, KernelFn, Mode, Shape, Step, Store, Strides};
use crate::threads::part;

#[derive(Debug)]
pub(crate) struct StepPlan {
    pub(crate) grid: Grid,
    /// What the step does with each tensor.
    pub(crate) accesses: PerTensor<Option<Access>>,
    /// Those of each tensor that is not repacked.
    pub(crate) strides: PerTensor<Strides>,
    /// That of a call with no ReLU mask, centers to subtract, and aligned outputs.
    pub(crate) mode: Mode,
    /// Whether any tensor that it uses is repacked.
    pub(crate) repacks: bool,
    /// By [`Mode::relu_mask`], then by [`Mode::centering`].
    kernels: [[KernelFn; 3]; 2],
    /// For a tile that was repacked as f64, with any centering.
    pub(crate) f64_kernel: KernelFn,
}

impl StepPlan {
    pub(super) fn new(
        step: Step,
        problem: &Problem,
        isa: Detected,
        tiling: &Tiling,
        schedule: &Schedule,
    ) -> Self {
        let grid = schedule.grid(step);
        let accesses = PerTensor::from_fn(|tensor| {
            problem.access(tensor).filter(|&access| match step {
                Step::Moments => tensor == Arg::X,
                Step::GradSums => access == Access::Read,
                Step::Apply | Step::GradApply => true,
            })
        });
        let repacks = Arg::TENSORS.iter().any(|&it| tiling.repacked[it] && accesses[it].is_some());
        let tile = TypicalTile::new((step, repacks), problem.dtype(), tiling, schedule);
        let mode = Mode {
            step,
            family: tiling.family,
            activation: problem.activation(),
            residual: problem.has(Arg::Residual),
            frozen: step == Step::GradApply
                && (problem.pass() == Pass::FrozenBackward || !problem.has(Arg::Dx)),
            data: problem.dtype(),
            centering: Centering::Subtracted,
            relu_mask: false,
            masked: problem.mask().is_some(),
            next_block: tile.next_block().filter(|_| tiling.family == Family::Planar),
            stores: PerTensor::from_fn(|tensor| Store {
                wanted: accesses[tensor].is_some_and(|access| access != Access::Read),
                accumulate: accesses[tensor] == Some(Access::Accumulate),
                stream: !step.reduces()
                    && schedule.may_stream(problem, tensor)
                    && tile.streams(tensor),
            }),
        };
        let kernel = |relu_mask, centering| {
            isa.kernel(problem.dtype(), &Mode { relu_mask, centering, ..mode })
        };
        Self {
            grid,
            accesses,
            strides: PerTensor::from_fn(|tensor| Strides {
                ahead: tile.prefetch_distance(tensor),
                ..tiling.strides(tensor)
            }),
            mode,
            repacks,
            kernels: [false, true].map(|mask| Centering::ALL.map(|it| kernel(mask, it))),
            f64_kernel: isa.kernel(DType::F64, &Mode { centering: Centering::Magnified, ..mode }),
        }
    }

    pub(crate) fn kernel(&self, mode: &Mode) -> KernelFn {
        self.kernels[usize::from(mode.relu_mask)][mode.centering as usize]
    }

    /// Whether an output goes past the caches, given an aligned address.
    pub(crate) fn streams(&self) -> bool {
        Arg::TENSORS.into_iter().any(|tensor| self.mode.stores[tensor].stream)
    }
}

/// A step's first tile. The others have its shape, but for ragged ends.
struct TypicalTile<'a> {
    step: Step,
    tiling: &'a Tiling,
    schedule: &'a Schedule,
    shape: Shape,
    element_bytes: usize,
}

impl<'a> TypicalTile<'a> {
    fn new(
        (step, repacks): (Step, bool),
        dtype: DType,
        tiling: &'a Tiling,
        schedule: &'a Schedule,
    ) -> Self {
        let grid = schedule.grid(step);
        let mut channels = grid.width.min(tiling.channels);
        let mut units = part(tiling.units, grid.parts.max(1), 0).len();
        if repacks {
            let most = tiling.repacked_tile();
            (channels, units) = (channels.min(most.0), units.min(most.1));
        }
        let shape = match channels.min(units) {
            0 => Shape { rows: 1, channels: 1, len: 1 },
            _ => tiling.shape(&tiling.region(0..channels, 0..units).0),
        };
        Self { step, tiling, schedule, shape, element_bytes: dtype.size() }
    }

    /// How far from each input value lies the next channel block's, if this step should prefetch that.
    fn next_block(&self) -> Option<usize> {
        (self.schedule.prefetch_next_block && !self.step.reduces())
            .then(|| self.tiling.geometry.channel_axis(Arg::X).offset(self.schedule.block))
    }

    /// How many values of a row follow one another in memory.
    fn adjacent_in_row(&self, tensor: Arg) -> usize {
        let Shape { channels, len, .. } = self.shape;
        if self.tiling.strides(tensor).channel == len { channels * len } else { len }
    }

    /// How far ahead of an access lies what the kernel will reach a memory latency later.
    fn prefetch_distance(&self, tensor: Arg) -> usize {
        let Self { step, tiling, shape, element_bytes, .. } = *self;
        let interleaved = tiling.family == Family::Interleaved;
        // Beside tables there is no room to prefetch this channel block too.
        if let (true, Arg::X | Arg::Dy, Some(next)) = (interleaved, tensor, self.next_block()) {
            return next;
        }
        // Wide tables leave the first-level cache little room for lines that wait to be used.
        let crowded = interleaved && !step.reduces() && shape.len > MAX_COLUMNS / 2;
        let near = match crowded || self.schedule.fits_privately {
            true => NEAR_PREFETCH_BYTES / element_bytes,
            false => PREFETCH_BYTES / element_bytes,
        };
        let row_stride = tiling.strides(tensor).row;
        let rows_ahead = |values: usize, run: usize| values.div_ceil(run).wrapping_mul(row_stride);
        if interleaved && step.reduces() {
            let lead = STREAM_PREFETCH_BYTES[usize::from(step == Step::GradSums)] / element_bytes;
            return if lead < shape.len { lead } else { rows_ahead(lead, shape.len) };
        }
        let run = if step.reduces() { shape.len } else { self.adjacent_in_row(tensor) };
        let sequential =
            shape.rows == 1 || row_stride == run || run * element_bytes > SHORT_RUN_BYTES;
        if sequential { near } else { rows_ahead(near, run) }
    }

    /// Whether a kernel can write an output past the caches: its runs must be long enough to gain. They are not
    /// cut to align them, because the ReLU mask needs backward to cut the same vectors.
    fn streams(&self, tensor: Arg) -> bool {
        let run = self.adjacent_in_row(tensor);
        let run = if self.tiling.strides(tensor).row == run { self.shape.rows * run } else { run };
        !self.tiling.repacked[tensor] && run * self.element_bytes >= MIN_STREAM_BYTES
    }
}
