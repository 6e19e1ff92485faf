//! All that is decided before a call: it depends on the problem and the machine, never on data.

mod caches;
mod relu_mask;
mod repack;
mod schedule;
mod scratch;
mod step;
mod tiling;
mod tuning;

use batchnorm_core::{Arg, Problem};

pub(crate) use caches::Caches;
pub(crate) use relu_mask::ReluMaskLayout;
pub(crate) use repack::Repack;
pub(crate) use schedule::{Schedule, Sharing};
pub(crate) use scratch::ScratchLayout;
pub(crate) use step::StepPlan;
pub(crate) use tiling::{Region, Tiling};

use crate::kernels::{Detected, Family, Step};
use crate::stats::Samples;

#[derive(Debug)]
pub(crate) struct CpuPlan {
    pub(crate) isa: Detected,
    pub(crate) tiling: Tiling,
    pub(crate) schedule: Schedule,
    pub(crate) scratch: ScratchLayout,
    pub(crate) moments: StepPlan,
    pub(crate) grad_sums: StepPlan,
    /// `apply`, or in a backward pass `grad_apply`.
    pub(crate) writing: StepPlan,
    /// Where pivots are sampled, unless the call has a mask.
    pub(crate) samples: Samples,
    pub(crate) relu_mask: Option<ReluMaskLayout>,
}

impl CpuPlan {
    pub(crate) fn new(problem: &Problem, isa: Detected, threads: usize, caches: Caches) -> Self {
        let tiling = Tiling::new(problem, isa.lanes(problem.dtype()));
        let schedule = Schedule::new(problem, &tiling, threads, caches);
        let step = |step| StepPlan::new(step, problem, isa, &tiling, &schedule);
        Self {
            isa,
            scratch: ScratchLayout::new(problem, &tiling, &schedule),
            moments: step(Step::Moments),
            grad_sums: step(Step::GradSums),
            writing: step(if problem.pass().is_backward() { Step::GradApply } else { Step::Apply }),
            samples: Samples::new(&tiling.geometry, Some),
            relu_mask: ReluMaskLayout::new(problem, &tiling),
            tiling,
            schedule,
        }
    }

    pub(crate) fn description(&self) -> String {
        let family = match self.tiling.family {
            Family::Planar => "planar",
            Family::Interleaved => "interleaved",
        };
        let mut words = format!("{} {family}", self.isa.isa());
        for tensor in Arg::TENSORS.into_iter().filter(|&tensor| self.tiling.repacked[tensor]) {
            words += &format!(", {tensor} repacked");
        }
        if self.writing.streams() {
            words += ", streaming stores";
        }
        match self.schedule.workers {
            1 => words + ", 1 thread",
            workers => format!("{words}, {workers} threads"),
        }
    }
}
