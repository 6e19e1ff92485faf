//! What the facade adds to a small call: making the views, validating, and finding the plan.

use std::time::Duration;

use anyhow::{Context as _, Result};
use batchnorm::{Backend, Context, DType, Native, Problem, Reason};
use batchnorm_core::{Attached, Call, Kernel};
use serde::{Deserialize, Serialize};

use crate::arena::Arena;
use crate::contenders::ours::Ours;
use crate::contenders::{Calls, Device};
use crate::job::Job;
use crate::row::{Pass, Row};
use crate::timing::{Budget, median};

/// The kernel runs this often in one call, so that the facade's share of each run is below a
/// nanosecond.
const REPEATS: usize = 1000;

/// The result is the difference of two small times, so it gets more turns than a row.
const ROUNDS: usize = 9;
const TURN: Duration = Duration::from_millis(10);

/// The time of a warm call, in microseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Overhead {
    /// From the caller's addresses, through [`batchnorm::run`].
    pub facade_us: f64,
    /// Of the plan's [`Kernel::run`] alone, with its [`Call`] ready.
    pub kernel_us: f64,
}

impl Overhead {
    /// Whether this is the row that a device's target is set for.
    pub fn is_measured_on(row: &Row, device: Device) -> bool {
        let pass = if device == Device::Cuda { Pass::Forward } else { Pass::Inference };
        row.shape == [16, 64] && row.dtype == DType::F32 && row.pass == pass
    }

    /// Times that row in both ways, in turns. On a GPU the kernel is cuDNN's.
    pub fn measure(row: &Row, device: Device) -> Result<Self> {
        match device {
            #[cfg(feature = "cuda")]
            Device::Cuda => crate::contenders::gpu::cudnn_overhead(row),
            _ => Self::on_host(row),
        }
    }

    fn on_host(row: &Row) -> Result<Self> {
        let job = Job::row(row)?;
        let mut arena = Arena::new([&job].into_iter())?;
        arena.load(&job);
        let mut ours = Ours::new(&job.layers[0], arena.memory())?.context("declined")?;
        let repeating = Context::builder().backend(Repeating(Native::from_env()?)).build()?;
        let (budget, mut facade, mut kernel) = (Budget::new(TURN), Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            facade.push(budget.sample(|| ours.run(row.pass))?.warm_us());
            let repeated = budget.sample(|| Ok(repeating.run(ours.op(row.pass)?)?))?;
            kernel.push(repeated.warm_us() / REPEATS as f64);
        }
        Ok(Self { facade_us: median(facade), kernel_us: median(kernel) })
    }
}

/// A backend, or a kernel, that runs the one inside it [`REPEATS`] times.
#[derive(Debug)]
struct Repeating<T>(T);

// SAFETY: it wraps the kernel that the native backend makes for the same problem.
unsafe impl Backend for Repeating<Native> {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn version(&self) -> Result<String, Reason> {
        self.0.version()
    }

    fn kernel(&self, problem: &Problem) -> batchnorm::Result<Box<dyn Kernel>> {
        Ok(Box::new(Repeating(self.0.kernel(problem)?)))
    }
}

impl Kernel for Repeating<Box<dyn Kernel>> {
    fn description(&self) -> String {
        self.0.description()
    }

    fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes()
    }

    unsafe fn run(&self, call: &Call) -> batchnorm::Result<Attached> {
        for _ in 0..REPEATS {
            // SAFETY: the call is for the inner kernel's problem, with its scratch.
            unsafe { self.0.run(call) }?;
        }
        Ok(Attached::No)
    }
}
