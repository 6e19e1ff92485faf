//! The native kernel alone, without the making of views, the validation and the search for a plan.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::Result;
use batchnorm::{Context, Native, Problem, Reason};
use batchnorm_core::{Backend, Call, Filled, Kernel};

use super::calls::Prepared;
use super::ours::Host;
use crate::job::{Arena, Job};
use crate::rows::Pass;
use crate::timing::Turn;

/// How often the kernel runs in one call of the facade, which is then a whole burst.
static RUNS: AtomicUsize = AtomicUsize::new(1);

pub(super) fn prepare(job: &Job, arena: Arena) -> Result<Option<Box<dyn Prepared>>> {
    let context = Context::builder().backend(Repeating(Native::from_env()?)).build()?;
    // SAFETY: the processes take turns, and each has one job at a time.
    let layer = Host::new(unsafe { arena.bind(&job.layers[0]) }?);
    Ok((job.timed == [(0, Pass::Inference)]).then(|| Box::new((context, layer)) as _))
}

impl Prepared for (Context, Host) {
    fn once(&mut self, way: usize) -> Result<String> {
        self.time(way, Turn { bursts: 1, calls: 1 }).map(|_| String::new())
    }

    fn time(&mut self, _: usize, turn: Turn) -> Result<Vec<f64>> {
        RUNS.store(turn.calls, Relaxed);
        Turn { calls: 1, ..turn }.time(|| Ok(self.0.run(self.1.op(Pass::Inference)?)?))
    }
}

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

    unsafe fn run(&self, call: &Call) -> batchnorm::Result<Filled> {
        // SAFETY: the call is for the inner kernel's problem, with its scratch.
        (0..RUNS.load(Relaxed)).try_fold(Filled::No, |_, _| unsafe { self.0.run(call) })
    }
}
