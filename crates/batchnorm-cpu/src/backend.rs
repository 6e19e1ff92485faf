//! The backend, and the recipe that it makes for a problem.

use std::sync::Arc;

use arrayvec::ArrayVec;
use batchnorm_core::{Arg, Attached, Attachment, Backend, Call, DType, Device, Kernel, Pass};
use batchnorm_core::{Problem, Reason, Result, Tag, setting};

use crate::caches::Caches;
use crate::isa::{Detected, ISA_VARIABLE};
use crate::kernels::Family;
use crate::schedule::Schedule;
use crate::scratch::ScratchLayout;
use crate::tiling::Tiling;
use crate::tuning::{MAX_PIVOT_SAMPLES, pivot_samples};
use crate::{Executor, Isa, Rayon, passes};

const NAME: &str = "native";

/// The native SIMD kernels. They take every problem in host memory, and give the same bits for
/// every executor and thread count.
#[derive(Clone, Debug)]
pub struct Native {
    isa: Detected,
    executor: Arc<dyn Executor>,
}

impl Native {
    /// The best instruction set of this machine, on [`Rayon`].
    pub fn new() -> Self {
        let isa =
            Isa::available().find_map(Detected::new).expect("the portable one is always there");
        Self { isa, executor: Arc::new(Rayon) }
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

impl Backend for Native {
    fn name(&self) -> &'static str {
        NAME
    }

    fn version(&self) -> Result<String, Reason> {
        Ok(format!("{} ({})", env!("CARGO_PKG_VERSION"), self.isa.isa()))
    }

    fn threads(&self) -> usize {
        self.executor.workers()
    }

    fn kernel(&self, problem: &Problem) -> Result<Box<dyn Kernel>> {
        if problem.device() != Device::Host {
            return Err(Reason::Device(problem.device()).from_backend(NAME));
        }
        let lanes = self.isa.lanes(problem.dtype());
        let tiling = Tiling::new(problem, lanes);
        let schedule = Schedule::new(problem, &tiling, self.threads(), Caches::detected());
        Ok(Box::new(Recipe {
            isa: self.isa,
            executor: Arc::clone(&self.executor),
            dtype: problem.dtype(),
            samples: sample_offsets(&tiling),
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
    /// Where in each channel of `x` its pivot is sampled.
    pub(crate) samples: ArrayVec<usize, MAX_PIVOT_SAMPLES>,
    gate_bits: Option<Attachment>,
}

/// Spreads the samples by the golden ratio, which no period of the data can line up with.
fn sample_offsets(tiling: &Tiling) -> ArrayVec<usize, MAX_PIVOT_SAMPLES> {
    const GOLDEN_FRACTION: u64 = 0x9e37_79b9_7f4a_7c15;
    let (geometry, inner) = (&tiling.geometry, tiling.geometry.inner());
    let values = geometry.rows() * inner.size;
    let offset = |sample: usize| {
        let fraction = GOLDEN_FRACTION.wrapping_mul(sample as u64);
        let index = ((u128::from(fraction) * values as u128) >> 64) as usize;
        geometry.row_offsets(index / inner.size)[Arg::X]
            + index % inner.size * inner.strides[Arg::X]
    };
    (1..=pivot_samples(values)).map(offset).collect()
}

/// The one-bit activation mask, where forward and backward are sure to cut the same vectors.
fn gate_bits(problem: &Problem, tiling: &Tiling, lanes: usize) -> Option<Attachment> {
    let x = problem.x();
    let usable = (problem.pass() == Pass::Forward || problem.pass() == Pass::Backward)
        && problem.has(Arg::Saved)
        && problem.activation().gates_from_output()
        && problem.is_uniform()
        && !tiling.any_staged
        && x.span() <= x.len()
        && x.is_dense()
        && lanes >= 8;
    let tag = || Tag::of((NAME, lanes, problem.dtype(), x, problem.activation()));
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
        Ok(unsafe { passes::run(self, call) })
    }
}
