//! What every schedule is made from.

use batchnorm_core::{Access, Arg, Problem};

use super::tuning::Tuning;

/// The shared memory that the driver takes for each block.
pub(super) const RESERVED_SHARED_BYTES: usize = 1024;

/// What planning needs to know of a GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// As 10 × major + minor.
    pub(crate) capability: u32,
    pub(crate) multiprocessors: usize,
    pub(crate) shared_bytes_per_multiprocessor: usize,
    pub(crate) shared_bytes_per_block: usize,
    pub(crate) l2_bytes: usize,
    /// Whether it can launch blocks that wait for each other.
    pub(crate) cooperative: bool,
}

/// One problem on one GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Planner<'a> {
    pub(crate) problem: &'a Problem,
    pub(crate) limits: &'a Limits,
    pub(crate) tuning: &'a Tuning,
}

impl Planner<'_> {
    /// The multiprocessors that a cooperative grid may count on.
    pub(super) fn cooperating(&self) -> usize {
        let all = self.limits.multiprocessors;
        all.saturating_sub((all as f64 * self.tuning.spare_share) as usize).max(1)
    }

    /// How many tensors are read to be summed, and how many others are read or written.
    pub(super) fn tensors(&self) -> (f64, f64) {
        let writes = |arg| self.problem.access(arg) != Some(Access::Read);
        let outputs = self.problem.tensors().filter(|&(arg, _)| writes(arg)).count();
        let others = outputs + usize::from(outputs > 0 && self.problem.has(Arg::Residual));
        (if self.problem.pass().is_backward() { 2.0 } else { 1.0 }, others as f64)
    }

    /// The bytes of the inputs that the L2 cache still holds when they are read again.
    pub(super) fn cached_bytes(&self) -> f64 {
        self.limits.l2_bytes as f64 * self.tuning.l2_share
    }
}
