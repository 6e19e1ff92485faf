//! The backend that runs our own kernel.

use batchnorm_core::{Arg, Attached, Attachment, Backend, Call, Kernel, Pass, Problem};
use batchnorm_core::{Reason, Result, Tag};

use crate::compile::Compiler;
use crate::gpu::Driver;
use crate::launch::Launch;
use crate::schedule::Scheduler;
use crate::shape::{Lanes, VECTOR_BYTES};
use crate::variant::Variant;
use crate::{Gpu, NAME, Tuning};

/// Our own CUDA kernels. They take every problem on a GPU that has no mask or lengths, and keep the
/// accuracy contract.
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
    tuning: Tuning,
}

impl Cuda {
    /// The backend. It loads nothing until it is asked about a GPU.
    pub fn new() -> Self {
        Self::default()
    }

    /// Plans by these numbers. Tests use it to reach every kind of schedule with small tensors.
    #[doc(hidden)]
    #[must_use]
    pub fn with_tuning(self, tuning: Tuning) -> Self {
        Self { tuning }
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

    fn kernel(&self, problem: &Problem) -> Result<Box<dyn Kernel>> {
        let gpu = Gpu::of(problem.device()).map_err(|reason| reason.from_backend(NAME))?;
        if !["identity", "relu", "relu6", "leaky_relu", "silu"]
            .contains(&problem.activation().name())
        {
            return Err(Reason::Activation(problem.activation()).from_backend(NAME));
        }
        let scheduler = Scheduler { problem, limits: &gpu.limits, tuning: &self.tuning };
        let launch = |lanes: Lanes| {
            let schedule = scheduler.best(lanes.count(problem.dtype()));
            schedule.map(|schedule| Launch::new(gpu, problem, schedule)).transpose()
        };
        let vectors = launch(Lanes::Alike)?;
        let attachment =
            vectors.as_ref().and_then(|launch| gates(problem, &launch.schedule.variant));
        let gated = vectors
            .as_ref()
            .filter(|_| attachment.is_some())
            .map(|it| it.with_variant(Variant { gates: true, ..it.schedule.variant }));
        let kernel = CudaKernel { vectors, gated, elements: launch(Lanes::One)?, attachment };
        for launch in kernel.usual().into_iter().chain(&kernel.gated) {
            launch.function()?;
        }
        Ok(Box::new(kernel))
    }
}

/// The attachment with a byte of open lanes for each vector, where that saves reading `y`.
fn gates(problem: &Problem, variant: &Variant) -> Option<Attachment> {
    let (x, dtype) = (problem.x(), problem.dtype());
    let pairs_up =
        problem.has(Arg::Saved) && matches!(problem.pass(), Pass::Forward | Pass::Backward);
    (pairs_up && variant.can_gate() && x.is_dense() && !x.is_empty()).then(|| Attachment {
        bytes: x.span() / variant.lanes.count(dtype),
        tag: Tag::of((NAME, dtype, x, problem.activation())),
    })
}

/// A problem's launches, of which a call's addresses pick one. With no channels there are none.
#[derive(Debug)]
struct CudaKernel {
    /// For tensors that are aligned to vectors, if the layouts allow.
    vectors: Option<Launch>,
    /// Likewise, for a call with the attachment.
    gated: Option<Launch>,
    /// For any call. Unless it is the only one, it is compiled when it is first needed.
    elements: Option<Launch>,
    attachment: Option<Attachment>,
}

impl CudaKernel {
    fn usual(&self) -> Option<&Launch> {
        self.vectors.as_ref().or(self.elements.as_ref())
    }
}

impl Kernel for CudaKernel {
    fn description(&self) -> String {
        self.usual().map_or("nothing".into(), |launch| launch.schedule.to_string())
    }

    fn scratch_bytes(&self) -> usize {
        self.vectors.iter().chain(&self.elements).map(|it| it.scratch_bytes).max().unwrap_or(0)
    }

    fn attachment(&self) -> Option<Attachment> {
        self.attachment
    }

    unsafe fn run(&self, call: &Call) -> Result<Attached> {
        let on_vector = |arg: &Arg| call.address::<u8>(*arg).addr().is_multiple_of(VECTOR_BYTES);
        let (launch, attached) = if !Arg::TENSORS.iter().all(on_vector) {
            (self.elements.as_ref(), Attached::No)
        } else if call.address::<u8>(Arg::Attachment).is_null() {
            (self.usual(), Attached::No)
        } else {
            (self.gated.as_ref(), Attached::Yes)
        };
        if let Some(launch) = launch {
            // SAFETY: the call is for this problem and scratch, and its alignment was just checked.
            unsafe { launch.enqueue(call, launch.params(call)) }?;
        }
        Ok(attached)
    }
}
