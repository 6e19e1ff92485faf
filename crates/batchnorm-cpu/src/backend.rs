//! The backend, and the recipe that it makes for a problem.

use std::sync::Arc;

use batchnorm_core::{
    Arg, Attached, Attachment, Backend, Call, DType, Derivative, Device, Kernel, Pass,
};
use batchnorm_core::{Problem, Reason, Result, Tag, setting};

use crate::caches::Caches;
use crate::isa::{Detected, ISA_VARIABLE};
use crate::kernels::Family;
use crate::pivots::Samples;
use crate::schedule::Schedule;
use crate::scratch::ScratchLayout;
use crate::tiling::Tiling;
use crate::{Executor, Isa, Rayon, job};

const NAME: &str = "native";

/// The native SIMD kernels. They take every problem in host memory, and give the same bits for
/// every executor and thread count.
#[derive(Clone, Debug)]
pub struct Native {
    isa: Detected,
    executor: Arc<dyn Executor>,
    caches: Caches,
}

impl Native {
    /// The best instruction set of this machine, on [`Rayon`].
    pub fn new() -> Self {
        let isa =
            Isa::available().find_map(Detected::new).expect("the portable one is always there");
        Self { isa, executor: Arc::new(Rayon), caches: Caches::detected() }
    }

    /// Like [`Self::new`], but with the instruction set that `BATCHNORM_ISA` names, if it is set.
    pub fn from_env() -> Result<Self> {
        setting(ISA_VARIABLE).map_or(Ok(Self::new()), |name| Self::new().with_isa(name.parse()?))
    }

    /// Uses this instruction set. It fails if the machine lacks it.
    pub fn with_isa(self, isa: Isa) -> Result<Self> {
        let lacking = || Reason::Unavailable(format!("this CPU has no {isa}")).from_backend(NAME);
        Ok(Self { isa: Detected::new(isa).ok_or_else(lacking)?, ..self })
    }

    /// Uses these threads.
    #[must_use]
    pub fn with_executor(self, executor: impl Executor + 'static) -> Self {
        Self { executor: Arc::new(executor), ..self }
    }
}

impl Default for Native {
    fn default() -> Self {
        Self::new()
    }
}

// SAFETY: each kernel is made from the problem given.
unsafe impl Backend for Native {
    fn name(&self) -> &'static str {
        NAME
    }

    fn version(&self) -> Result<String, Reason> {
        Ok(format!("{} ({})", env!("CARGO_PKG_VERSION"), self.isa.isa()))
    }

    fn threads(&self) -> usize {
        self.executor.workers()
    }

    fn writes_every_element(&self) -> bool {
        true
    }

    fn takes_masks(&self) -> bool {
        true
    }

    fn kernel(&self, problem: &Problem) -> Result<Box<dyn Kernel>> {
        if problem.device() != Device::Host {
            return Err(Reason::Device(problem.device()).from_backend(NAME));
        }
        let lanes = self.isa.lanes(problem.dtype());
        let tiling = Tiling::new(problem, lanes);
        let schedule = Schedule::new(problem, &tiling, self.threads(), self.caches);
        Ok(Box::new(Recipe {
            isa: self.isa,
            executor: Arc::clone(&self.executor),
            dtype: problem.dtype(),
            samples: Samples::new(&tiling.geometry, Some),
            gate_bits: gate_bits(problem, &tiling, lanes),
            scratch: ScratchLayout::new(problem, &tiling, &schedule),
            tiling,
            schedule,
        }))
    }
}

/// All that is decided before a call.
#[derive(Debug)]
pub(crate) struct Recipe {
    pub(crate) isa: Detected,
    pub(crate) executor: Arc<dyn Executor>,
    pub(crate) dtype: DType,
    pub(crate) tiling: Tiling,
    pub(crate) schedule: Schedule,
    pub(crate) scratch: ScratchLayout,
    /// Where pivots are sampled, unless the batch has padding.
    pub(crate) samples: Samples,
    gate_bits: Option<Attachment>,
}

/// The one-bit activation mask, where forward and backward are sure to cut the same vectors.
fn gate_bits(problem: &Problem, tiling: &Tiling, lanes: usize) -> Option<Attachment> {
    let x = problem.x();
    let hands_over = match problem.pass() {
        Pass::Forward | Pass::Backward => problem.has(Arg::Saved),
        Pass::Apply | Pass::GradSums | Pass::GradApply => true,
        Pass::Inference | Pass::FrozenBackward | Pass::Moments => false,
    };
    let usable = hands_over
        && problem.activation().derivative() == Derivative::FromOutput
        && problem.is_uniform()
        && !tiling.any_staged
        && x.span() <= x.len()
        && x.is_dense()
        && lanes >= 8;
    let tag = || {
        Tag::of((
            NAME,
            lanes,
            problem.dtype(),
            x,
            problem.activation(),
            problem.padding().is_some(),
        ))
    };
    usable.then(|| Attachment { bytes: x.len() / 8, tag: tag() })
}

impl Kernel for Recipe {
    fn description(&self) -> String {
        let family = match self.tiling.family {
            Family::Planar => "planar",
            Family::Interleaved => "interleaved",
        };
        let mut words = format!("{} {family}", self.isa.isa());
        for tensor in Arg::TENSORS.into_iter().filter(|&tensor| self.tiling.staged[tensor]) {
            words += &format!(", {tensor} repacked");
        }
        match self.schedule.workers {
            1 => words + ", 1 thread",
            workers => format!("{words}, {workers} threads"),
        }
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes()
    }

    fn attachment(&self) -> Option<Attachment> {
        self.gate_bits
    }

    unsafe fn run(&self, call: &Call) -> Result<Attached> {
        // SAFETY: the caller's.
        Ok(unsafe { job::run(self, call) })
    }
}

#[cfg(test)]
mod tests {
    use batchnorm_testkit::{Group, Subject};

    use super::*;

    /// With real caches, only tensors of tens of megabytes are streamed or split into many groups.
    #[test]
    fn conforms_with_tiny_caches() {
        let caches = Caches { private: 4096, shared: 4096, sharers: 2 };
        for isa in Isa::available() {
            let native = Native { caches, ..Native::new().with_isa(isa).unwrap() };
            Subject::new(&native)
                .sampled(2)
                .run(&[Group::Sizes, Group::Large, Group::Random])
                .assert_passed();
        }
    }
}
