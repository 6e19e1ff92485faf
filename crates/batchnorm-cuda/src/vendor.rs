//! What a backend on a vendor's library takes from this crate.

use batchnorm_core::{Arg, Call, Pass, Problem, Result, Stream};

use crate::abi::{GIVEN_IS_UNBIASED, Pointer};
pub use crate::device::library::{Files, Library};
use crate::gpu::Gpu;
use crate::launch::Launch;
use crate::plan::{Planner, Tuning, channels_only};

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
    /// A recorder for a forward problem on `gpu`, with at least one channel and no mask.
    pub fn new(gpu: &'static Gpu, problem: &Problem) -> Result<Self> {
        assert!(problem.pass() == Pass::Forward && problem.channels() > 0);
        let planner = Planner { problem, limits: &gpu.context.limits, tuning: &Tuning::default() };
        let launch = Launch::new(gpu, problem, channels_only(planner))?;
        launch.load()?;
        Ok(Self(launch))
    }

    /// How many bytes it uses at the start of a call's scratch.
    pub fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes()
    }

    /// Queues the work on the call's stream.
    ///
    /// # Safety
    ///
    /// `call` must be for this recorder's problem, with its scratch, and `measured` must hold a
    /// parameter per channel by the time that the stream gets there.
    pub unsafe fn run(&self, call: &Call, measured: Measured) -> Result<()> {
        // SAFETY: the caller vouches for the addresses, and no tensor is touched.
        unsafe {
            self.0.enqueue(call, |params| {
                params.to.tensors[Arg::Y as usize] = Pointer::new(0);
                params.to.mean = Pointer::new(address(measured.mean));
                params.to.variance = Pointer::new(address(measured.unbiased_variance));
                params.flags |= GIVEN_IS_UNBIASED;
            })
        }
    }
}

/// Queues the zeroing of some bytes.
///
/// # Safety
///
/// They must be writable memory of `gpu`.
pub unsafe fn clear(gpu: &Gpu, to: *mut u8, bytes: usize, stream: Stream) -> Result<()> {
    let _current = gpu.enter()?;
    // SAFETY: the caller vouches for the bytes.
    unsafe { gpu.context.clear(address(to), bytes, stream) }
}

/// Queues a copy.
///
/// # Safety
///
/// Both ranges must be memory of `gpu`, and apart. The first must be writable.
pub unsafe fn copy(
    gpu: &Gpu,
    to: *mut u8,
    from: *const u8,
    bytes: usize,
    stream: Stream,
) -> Result<()> {
    let _current = gpu.enter()?;
    // SAFETY: the caller vouches for the ranges.
    unsafe { gpu.context.copy(address(to), address(from), bytes, stream) }
}

fn address(pointer: *const u8) -> u64 {
    pointer.expose_provenance() as u64
}
