//! What the backend takes, and the kernel that it makes.

use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock};

use batchnorm_core::{Activation, Arg, Backend, CacheStats, Call, Device, Filled, Workspace};
use batchnorm_core::{DType, Error, Format, Kernel, Pass, Problem, Reason, Result, Tag};
use batchnorm_onednn_sys as sys;

use crate::compose::{Composer, ReluMask};
use crate::descriptor::Descriptor;
use crate::key::{Operation, Tensor};
use crate::primitive::Primitives;
use crate::program::Program;
use crate::threads::{self, FixedThreads};
use crate::working::Working;
use crate::{NAME, PrimitiveKey, ffi};

/// Room for every layer and pass of several large networks, and the size of oneDNN's own cache of
/// code. A primitive takes some tens of kilobytes.
const DEFAULT_CACHE_CAPACITY: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// oneDNN's generated code has 32-bit offsets for the elements of a tensor and the bytes of a sample.
const MAX_OFFSET: usize = i32::MAX as usize;

/// The oneDNN backend. Clones share one cache of primitives, and threads can share a backend.
///
/// ```
/// use batchnorm_core::{Layout, Op, Plan, View, ViewMut};
/// use batchnorm_onednn::OneDnn;
///
/// let onednn = OneDnn::new().with_threads(1.try_into()?);
/// let layout = Layout::channels_last(&[2, 16])?;
/// let (x, mut y) = ([1f32; 32], [1f32; 32]);
/// let op = Op::forward(View::new(&x, &layout)?, ViewMut::new(&mut y, &layout)?);
/// let plan = Plan::new(&onednn, &op.problem()?)?;
/// plan.run(op, &mut vec![0u8; plan.scratch_bytes()])?;
/// assert_eq!(y, [0.0; 32]);
///
/// let keys = onednn.cached_primitives();
/// assert_eq!(keys[0].to_string(), "forward eps=1e-5 f32 1x16x2 channels_last threads=1");
/// assert_eq!(onednn.cache_stats().misses, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct OneDnn {
    cache: Arc<Primitives>,
    threads: Option<NonZeroUsize>,
}

impl OneDnn {
    /// A backend with an empty cache of its own.
    pub fn new() -> Self {
        Self { cache: Arc::new(Primitives::new(DEFAULT_CACHE_CAPACITY)), threads: None }
    }

    /// The backend that a context has unless it is given another.
    pub fn global() -> &'static Self {
        static GLOBAL: LazyLock<OneDnn> = LazyLock::new(OneDnn::new);
        &GLOBAL
    }

    /// Runs on this many threads, if oneDNN is an OpenMP build. The default is what OpenMP gives the
    /// calling thread: `OMP_NUM_THREADS`, or one for each core.
    #[must_use]
    pub fn with_threads(self, threads: NonZeroUsize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Keeps at most this many primitives, evicting the least recently used. The default is 1024.
    /// Plans stay valid: a call makes again what it misses.
    pub fn set_cache_capacity(&self, capacity: NonZeroUsize) {
        self.cache.set_capacity(capacity);
    }

    /// The cache's size and counts. Planning and running both look primitives up.
    pub fn cache_stats(&self) -> CacheStats {
        self.cache.stats()
    }

    /// The keys of the cached primitives, the most recently used first.
    pub fn cached_primitives(&self) -> Vec<PrimitiveKey> {
        self.cache.keys()
    }

    /// Drops every primitive. Plans stay valid.
    pub fn clear_cache(&self) {
        self.cache.clear();
    }
}

impl Default for OneDnn {
    fn default() -> Self {
        Self::new()
    }
}

// SAFETY: each kernel is made from the problem given, and its program delivers every output.
unsafe impl Backend for OneDnn {
    fn name(&self) -> &'static str {
        NAME
    }

    fn version(&self) -> Result<String, Reason> {
        ffi::engine()?;
        let sys::dnnl_version_t { major, minor, patch, cpu_runtime, .. } = *ffi::version();
        let runtime = match cpu_runtime {
            sys::DNNL_RUNTIME_OMP => "OpenMP",
            sys::DNNL_RUNTIME_TBB => "TBB",
            _ => "sequential",
        };
        Ok(format!("{major}.{minor}.{patch} ({runtime})"))
    }

    #[inline]
    fn threads(&self) -> usize {
        threads::available(self.threads)
    }

    fn writes_every_element(&self) -> bool {
        true
    }

    fn kernel(&self, problem: &Problem) -> Result<Box<dyn Kernel>> {
        let (working, threads) = (Working::new(problem)?, self.threads());
        check_limits(problem, &working).map_err(|reason| reason.from_backend(NAME))?;
        check_dtype(problem, threads)?;

        let cache = &*self.cache;
        let composer =
            || Composer { problem, cache, working, threads, program: Program::default() };
        let plain = composer().compose(ReluMask::Unsaved)?;
        let with_workspace =
            composer().has_workspace()?.then(|| composer().compose(ReluMask::InWorkspace));
        let with_workspace = with_workspace.transpose()?.map(|program| {
            // The mask has a bit or a byte for each place of the working layout.
            let (layout, bytes) = (&working.layout, program.workspace_bytes);
            let tag = Tag::of((NAME, working.tensor, layout.dims(), layout.strides(), bytes));
            (Workspace { bytes, tag }, program)
        });
        Ok(Box::new(Composed { cache: self.cache.clone(), threads, plain, with_workspace }))
    }
}

fn check_limits(problem: &Problem, working: &Working) -> Result<(), Reason> {
    if problem.device() != Device::Host {
        return Err(Reason::Device(problem.device()));
    }
    ffi::engine()?;
    // oneDNN has no way in between the two halves of a pass.
    if let pass @ (Pass::Moments | Pass::Apply | Pass::GradSums | Pass::GradApply) = problem.pass()
    {
        return Err(Reason::Pass(pass));
    }
    // Backward would round `z` to the half type, and so move some values across a kink.
    let is_half = matches!(problem.dtype(), DType::F16 | DType::BF16);
    if is_half && problem.pass().is_backward() && problem.activation() == Activation::Hardswish {
        return Err(Reason::Activation(Activation::Hardswish));
    }
    // It takes an f32, and divides by zero where that and the variance are zero.
    if !(problem.epsilon() as f32).is_normal() {
        return Err(Reason::Epsilon(problem.epsilon()));
    }
    let elements = working.layout.span();
    let sample = elements / working.tensor.dims[0].max(1) * problem.dtype().size();
    match [("elements", elements), ("bytes in a sample", sample)]
        .into_iter()
        .find(|it| it.1 > MAX_OFFSET)
    {
        Some((what, actual)) => Err(Reason::TooLarge { what, limit: MAX_OFFSET, actual }),
        None => Ok(()),
    }
}

/// Whether oneDNN takes a half type depends on the processor and the pass. It has a kernel for every
/// shape or for none, so asking about one element tells a missing type from any other refusal.
fn check_dtype(problem: &Problem, threads: usize) -> Result<()> {
    let (pass, dtype) = (problem.pass(), problem.dtype());
    let operation =
        Operation::BatchNorm { pass, epsilon: 1f32.to_bits(), fused: Activation::Identity };
    let tensor = Tensor { dims: [1; 3], format: Format::ChannelsFirst, dtype };
    match Descriptor::new(&PrimitiveKey { operation, tensor, threads }, None) {
        Err(Error::Unsupported(_)) => Err(Reason::DType(dtype).from_backend(NAME)),
        described => described.map(drop),
    }
}

/// A problem's programs.
#[derive(Debug)]
struct Composed {
    cache: Arc<Primitives>,
    threads: usize,
    /// For a call without a workspace. Backward then reads a ReLU's derivative from `y`.
    plain: Program,
    with_workspace: Option<(Workspace, Program)>,
}

impl Kernel for Composed {
    fn description(&self) -> String {
        let program = self.with_workspace.as_ref().map_or(&self.plain, |(_, program)| program);
        if program.names.is_empty() { "no primitive".to_owned() } else { program.names.join(" + ") }
    }

    fn scratch_bytes(&self) -> usize {
        let with_workspace =
            self.with_workspace.as_ref().map_or(0, |(_, program)| program.scratch.bytes());
        self.plain.scratch.bytes().max(with_workspace)
    }

    fn workspace(&self) -> Option<Workspace> {
        self.with_workspace.as_ref().map(|&(workspace, _)| workspace)
    }

    unsafe fn run(&self, call: &Call) -> Result<Filled> {
        let (program, filled) = match &self.with_workspace {
            Some((_, program)) if !call.address::<u8>(Arg::Workspace).is_null() => {
                (program, Filled::Yes)
            }
            _ => (&self.plain, Filled::No),
        };
        let _threads = FixedThreads::hold(self.threads)?;
        for instruction in &program.instructions {
            // SAFETY: the call is for this kernel's problem, with the scratch and workspace that it
            // asked for, and OpenMP grants the threads that the keys name.
            unsafe { instruction.run(call, &self.cache) }?;
        }
        Ok(filled)
    }
}
