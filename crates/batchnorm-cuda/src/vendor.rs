//! What a backend on a vendor's library takes from this crate.

use batchnorm_core::{Arg, Call, Pass, Problem, Result};

use crate::launch::Launch;
pub use crate::library::open_libraries;
use crate::params::Flag;
use crate::schedule::Scheduler;
use crate::shape::Shape;
use crate::variant::{ActivationKind, Variant};
use crate::{Gpu, Tuning};

/// Where a vendor's forward kernel left a batch's statistics: per-channel arrays on the GPU.
#[derive(Clone, Copy, Debug)]
pub struct Measured {
    /// The mean.
    pub mean: *const u8,
    /// The variance, divided by `m - 1`.
    pub unbiased_variance: *const u8,
}

/// Saves a batch's statistics, updates the running ones and counts the batch, for a GPU backend
/// that has measured them itself. So all backends give these the same meaning.
#[derive(Debug)]
pub struct Recorder(Launch);

impl Recorder {
    /// A recorder for a forward problem on `gpu`, with at least one channel.
    pub fn new(gpu: &'static Gpu, problem: &Problem) -> Result<Self> {
        assert!(problem.pass() == Pass::Forward && problem.channels() > 0);
        let shape = Shape::channels_only(problem);
        let variant = Variant::new(problem, &shape);
        let variant = Variant {
            reduces: false,
            activation: ActivationKind::Identity,
            residual: false,
            ..variant
        };
        let scheduler = Scheduler { problem, limits: &gpu.limits, tuning: &Tuning::default() };
        let launch = Launch::new(gpu, problem, scheduler.alone(shape, variant))?;
        launch.function()?;
        Ok(Self(launch))
    }

    /// How many bytes it uses at the start of a call's scratch.
    pub fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes
    }

    /// Queues the work on the call's stream.
    ///
    /// # Safety
    ///
    /// `call` must be for this recorder's problem, with its scratch, and `measured` must hold a
    /// parameter per channel by the time that the stream gets there.
    pub unsafe fn run(&self, call: &Call, measured: Measured) -> Result<()> {
        let mut params = self.0.params(call);
        *params.to.arg(Arg::Y) = 0;
        *params.to.arg(Arg::Mean) = measured.mean.expose_provenance() as u64;
        *params.to.arg(Arg::Variance) = measured.unbiased_variance.expose_provenance() as u64;
        params.flags |= Flag::GivenIsUnbiased as u64;
        // SAFETY: the caller vouches for the addresses, and no tensor is touched.
        unsafe { self.0.enqueue(call, params) }
    }
}

/// Our kernel for a call whose addresses do not suit the vendor's. A plan cannot refuse those,
/// because it is made without them. It goes an element at a time, and is compiled when first run.
#[derive(Debug)]
pub struct Unaligned(Launch);

impl Unaligned {
    /// The kernel for a problem on `gpu`, with at least one channel and no mask or lengths.
    pub fn new(gpu: &'static Gpu, problem: &Problem) -> Result<Self> {
        let scheduler = Scheduler { problem, limits: &gpu.limits, tuning: &Tuning::default() };
        let schedule = scheduler.best(1).expect("any channel can go an element at a time");
        Launch::new(gpu, problem, schedule).map(Self)
    }

    /// How many bytes it uses at the start of a call's scratch.
    pub fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes
    }

    /// Queues the whole call on its stream, and leaves any attachment alone.
    ///
    /// # Safety
    ///
    /// `call` must be for this kernel's problem, with its scratch.
    pub unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller vouches for the addresses, and elements are always aligned.
        unsafe { self.0.enqueue(call, self.0.params(call)) }
    }
}
