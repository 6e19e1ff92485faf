//! The launches that a problem's calls choose among.

use batchnorm_core::{Arg, Pass};

use super::planner::Planner;
use super::schedule::Schedule;
use super::shape::Lanes;
use super::variant::Variant;
use super::{general, pipeline};

/// Which kernel runs what both can.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Design {
    #[default]
    General,
    Pipeline,
}

/// A problem with no channels has none of these.
#[derive(Debug)]
pub(crate) struct Choices {
    /// For tensors that are aligned to vectors, if the layouts allow.
    pub(crate) vectors: Option<Schedule>,
    /// Likewise, where forward can leave a ReLU mask that saves backward from reading `y`.
    pub(crate) with_workspace: Option<Schedule>,
    /// For any call.
    pub(crate) elements: Option<Schedule>,
}

impl Choices {
    pub(crate) fn new(planner: Planner, design: Design) -> Self {
        let (problem, x) = (planner.problem, planner.problem.x());
        let pairs_up = problem.has(Arg::Saved)
            && matches!(problem.pass(), Pass::Forward | Pass::Backward)
            && x.is_dense()
            && !x.is_empty();
        let vectors = general::best(planner, Lanes::Alike.count(problem.dtype()));
        let with_workspace = (vectors.clone())
            .filter(|it| pairs_up && it.variant.can_use_relu_mask())
            .map(|it| Schedule { variant: Variant { relu_mask: true, ..it.variant }, ..it });
        let pipelined = |general: Option<Schedule>, relu_mask| {
            let pipeline = || pipeline::best(planner, relu_mask);
            general.map(|it| (design == Design::Pipeline).then(pipeline).flatten().unwrap_or(it))
        };
        Self {
            vectors: pipelined(vectors, false),
            with_workspace: pipelined(with_workspace, true),
            elements: general::best(planner, 1),
        }
    }
}
