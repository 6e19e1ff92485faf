//! The backend that runs our own kernels.

use batchnorm_core::{Arg, Backend, Call, Filled, Invalid, Kernel, Problem, Reason, Result};
use batchnorm_core::{Workspace, setting};

use crate::abi::VECTOR_BYTES;
use crate::compile::Compiler;
use crate::device::{Driver, NAME};
use crate::gpu::Gpu;
use crate::launch::Launch;
use crate::plan::{Choices, Design, Planner, Schedule, Tuning};

/// Names the design that [`Cuda::from_env`] prefers.
const KERNEL_VARIABLE: &str = "BATCHNORM_CUDA_KERNEL";

/// Our own CUDA kernels. They take every problem on a GPU, and keep the accuracy contract.
///
/// ```
/// use batchnorm_core::Backend;
///
/// match batchnorm_cuda::Cuda::new().version() {
///     Ok(version) => println!("cuda runs on {version}"),
///     Err(reason) => println!("cuda {reason}"),
/// }
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Cuda {
    design: Design,
    tuning: Tuning,
}

impl Cuda {
    /// The backend, with its general kernel. It loads nothing until it is asked about a GPU.
    pub fn new() -> Self {
        Self::default()
    }

    /// The backend as `BATCHNORM_CUDA_KERNEL` describes it: `general`, which is the default, or
    /// [`pipeline`](Self::pipelined).
    pub fn from_env() -> Result<Self> {
        match setting(KERNEL_VARIABLE).as_deref() {
            None | Some("general") => Ok(Self::new()),
            Some("pipeline") => Ok(Self::new().pipelined()),
            Some(other) => {
                let (expected, actual) = (vec!["general", "pipeline"], other.to_owned());
                Err(Invalid::Name { setting: KERNEL_VARIABLE, expected, actual }.into())
            }
        }
    }

    /// Trains on dense, aligned tensors with the pipeline, a kernel whose loads and stores overlap.
    /// The general kernel runs the rest. The pipeline has not yet run on a real GPU.
    #[must_use]
    pub fn pipelined(self) -> Self {
        Self { design: Design::Pipeline, ..self }
    }

    /// Plans by these numbers. Tests use it to reach every kind of schedule with small tensors.
    #[doc(hidden)]
    #[must_use]
    pub fn with_tuning(self, tuning: Tuning) -> Self {
        Self { tuning, ..self }
    }
}

// SAFETY: each kernel is made from the problem given.
unsafe impl Backend for Cuda {
    fn name(&self) -> &'static str {
        NAME
    }

    fn version(&self) -> Result<String, Reason> {
        let (driver, [major, minor]) = (Driver::get()?.version, Compiler::get()?.version);
        Ok(format!("CUDA {}.{}, NVRTC {major}.{minor}", driver / 1000, driver % 1000 / 10))
    }

    fn takes_masks(&self) -> bool {
        true
    }

    fn converts_statistics(&self) -> bool {
        true
    }

    fn kernel(&self, problem: &Problem) -> Result<Box<dyn Kernel>> {
        let gpu = Gpu::of(problem.device()).map_err(|reason| reason.from_backend(NAME))?;
        let planner = Planner { problem, limits: &gpu.context.limits, tuning: &self.tuning };
        let choices = Choices::new(planner, self.design);
        let launch = |it: Option<Schedule>| it.map(|it| Launch::new(gpu, problem, it)).transpose();
        let kernel = CudaKernel {
            workspace: choices.with_workspace.as_ref().map(|it| it.workspace(problem)),
            with_workspace: launch(choices.with_workspace)?,
            vectors: launch(choices.vectors)?,
            elements: launch(choices.elements)?,
        };
        kernel.usual().into_iter().chain(&kernel.with_workspace).try_for_each(Launch::load)?;
        Ok(Box::new(kernel))
    }
}

/// The launches of a problem's [`Choices`], of which a call's addresses pick one.
#[derive(Debug)]
struct CudaKernel {
    vectors: Option<Launch>,
    with_workspace: Option<Launch>,
    /// Unless it is the only one, it is compiled when it is first needed.
    elements: Option<Launch>,
    workspace: Option<Workspace>,
}

impl CudaKernel {
    fn usual(&self) -> Option<&Launch> {
        self.vectors.as_ref().or(self.elements.as_ref())
    }
}

impl Kernel for CudaKernel {
    fn description(&self) -> String {
        let best = self.with_workspace.as_ref().or(self.usual());
        best.map_or("nothing".into(), |launch| launch.schedule.to_string())
    }

    fn scratch_bytes(&self) -> usize {
        let launches = [&self.vectors, &self.with_workspace, &self.elements];
        launches.into_iter().flatten().map(Launch::scratch_bytes).max().unwrap_or(0)
    }

    fn workspace(&self) -> Option<Workspace> {
        self.workspace
    }

    unsafe fn run(&self, call: &Call) -> Result<Filled> {
        let address = |arg| call.address::<u8>(arg).addr();
        let has_workspace = |launch: &&Launch| {
            let alignment = launch.schedule.variant.workspace_alignment();
            address(Arg::Workspace) != 0 && address(Arg::Workspace).is_multiple_of(alignment)
        };
        let aligned = Arg::TENSORS.iter().all(|&arg| address(arg).is_multiple_of(VECTOR_BYTES));
        let (launch, filled) = match self.with_workspace.as_ref().filter(has_workspace) {
            _ if !aligned => (self.elements.as_ref(), Filled::No),
            None => (self.usual(), Filled::No),
            launch => (launch, Filled::Yes),
        };
        let Some(launch) = launch else { return Ok(filled) };
        // SAFETY: the call is for this problem and scratch, and its alignment was just checked.
        unsafe {
            launch.enqueue(call, |params| {
                // Another launch's ReLU mask may not fit in it.
                if filled == Filled::No {
                    params.to.workspace.0 = 0;
                }
            })
        }?;
        Ok(filled)
    }
}
