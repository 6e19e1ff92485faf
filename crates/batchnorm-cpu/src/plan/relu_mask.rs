//! Where each vector's bits lie in the ReLU mask, which forward writes and backward reads in place of `y`.

use batchnorm_core::{Arg, Derivative, Pass, Problem, Tag, Workspace};

use super::tiling::Tiling;

/// The memory of `x` is cut into runs, and those into vectors, the last of which may be partial. Each
/// vector has a slot with a bit for each lane, and the slots are in the order of the values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReluMaskLayout {
    pub(crate) workspace: Workspace,
    /// The values in a run, and in a vector.
    run: usize,
    lanes: usize,
}

impl ReluMaskLayout {
    /// There is none where most of it would be unused. Forward and backward agree if their tags do.
    pub(super) fn new(problem: &Problem, tiling: &Tiling) -> Option<Self> {
        let (x, activation, lanes) = (problem.x(), problem.activation(), tiling.lanes);
        let hands_over = match problem.pass() {
            Pass::Forward | Pass::Backward => problem.has(Arg::Saved),
            Pass::Apply | Pass::GradSums | Pass::GradApply => true,
            Pass::Inference | Pass::FrozenBackward | Pass::Moments => false,
        };
        let usable = hands_over
            && activation.derivative() == Derivative::FromOutput
            && !tiling.repacked[Arg::X]
            && !x.is_empty()
            && x.span() <= x.len()
            && x.is_dense()
            && lanes >= 8;
        let run = tiling.run_of_dense_x().filter(|&run| usable && run >= lanes / 2)?;
        let run = if run.is_multiple_of(lanes) { lanes } else { run };
        let tag = Tag::of((
            "ReLU mask",
            [run, lanes],
            problem.dtype(),
            x,
            activation,
            problem.mask().is_some(),
        ));
        let slots = x.len() / run * run.div_ceil(lanes) + (x.len() % run).div_ceil(lanes);
        let bytes = slots * (lanes / 8);
        Some(Self { workspace: Workspace { bytes, tag }, run, lanes })
    }

    /// The offset in bytes of the slot of the vector that starts at this offset in `x`.
    pub(crate) fn slot(&self, offset: usize) -> usize {
        let Self { run, lanes, .. } = *self;
        match run == lanes {
            true => offset / 8,
            false => {
                (offset / run).wrapping_mul(run.div_ceil(lanes) * (lanes / 8)) + offset % run / 8
            }
        }
    }
}
