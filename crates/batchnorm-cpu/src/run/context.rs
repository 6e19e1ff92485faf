//! What every part of a running call can read.

use std::sync::atomic::AtomicBool;

use batchnorm_core::{Call, Problem};

use crate::plan::CpuPlan;
use crate::stats::{Count, Samples};

/// A call, and the plan that was made for its problem.
pub(super) struct Context<'a> {
    pub(super) plan: &'a CpuPlan,
    pub(super) call: &'a Call<'a>,
    /// The valid values in each channel.
    pub(super) count: Count,
    pub(super) samples: &'a Samples,
    /// The call's mask as [bits](crate::stats::fill_mask), if it has one.
    pub(super) valid: &'a [u8],
    /// Set when a tile went through f64, whose kernel leaves no ReLU mask.
    pub(super) skipped_relu_mask: AtomicBool,
}

impl Context<'_> {
    pub(super) fn problem(&self) -> &Problem {
        self.call.problem()
    }
}
