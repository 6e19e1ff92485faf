//! The backend, which makes a plan for each problem.

use std::sync::Arc;

use batchnorm_core::{
    Backend, Call, Device, Filled, Kernel, Problem, Reason, Result, Workspace, setting,
};

use crate::kernels::{Detected, ISA_VARIABLE, Isa};
use crate::plan::{Caches, CpuPlan};
use crate::run::run;
use crate::threads::{Executor, Rayon};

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

    /// Schedules as if each cache had this many bytes. With real caches, a test would need tens of
    /// megabytes to reach streaming stores and small channel blocks.
    #[doc(hidden)]
    #[must_use]
    pub fn with_cache_bytes(self, bytes: usize) -> Self {
        Self { caches: Caches { private: bytes, shared: bytes, sharers: 2 }, ..self }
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
        let plan = CpuPlan::new(problem, self.isa, self.threads(), self.caches);
        Ok(Box::new(NativeKernel { plan, executor: Arc::clone(&self.executor) }))
    }
}

#[derive(Debug)]
struct NativeKernel {
    plan: CpuPlan,
    executor: Arc<dyn Executor>,
}

impl Kernel for NativeKernel {
    fn description(&self) -> String {
        self.plan.description()
    }

    fn scratch_bytes(&self) -> usize {
        self.plan.scratch.len.saturating_mul(size_of::<f64>())
    }

    fn workspace(&self) -> Option<Workspace> {
        self.plan.relu_mask.map(|layout| layout.workspace)
    }

    unsafe fn run(&self, call: &Call) -> Result<Filled> {
        // SAFETY: the call has this plan's problem, and the scratch and workspace named above.
        Ok(unsafe { run(&self.plan, &*self.executor, call) })
    }
}
