//! What is timed. A contender written in Rust is a file with a [`Calls`] type and a [`Contender`],
//! and an entry in [`ALL`].

mod floor;
#[cfg(feature = "cuda")]
pub mod gpu;
#[cfg(feature = "onednn")]
mod onednn;
pub mod ours;
mod torch;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::arena::Memory;
use crate::job::{Job, Layer, Step};
use crate::row::Pass;
use crate::timing::{Budget, Samples};

/// Every contender on the CPU.
pub const ALL: &[Contender] = &[
    ours::OURS,
    #[cfg(feature = "onednn")]
    onednn::ONEDNN,
    torch::EAGER,
    torch::COMPILED,
    floor::FLOOR,
];

/// Where the rows run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Device {
    /// The host.
    #[default]
    Cpu,
    /// The first NVIDIA GPU.
    Cuda,
}

impl Device {
    /// The contenders that this build has for it.
    pub fn contenders(self) -> &'static [Contender] {
        match self {
            Self::Cpu => ALL,
            #[cfg(feature = "cuda")]
            Self::Cuda => gpu::ALL,
            #[cfg(not(feature = "cuda"))]
            Self::Cuda => &[],
        }
    }

    /// Its contender of this name.
    pub fn contender(self, name: &str) -> Result<&'static Contender> {
        let found = self.contenders().iter().find(|contender| contender.name == name);
        found.with_context(|| format!("this build has no contender `{name}` on {self:?}"))
    }

    /// What it is, for a report.
    pub fn describe(self) -> Result<String> {
        match self {
            Self::Cpu => Ok(format!("{} threads", threads())),
            #[cfg(feature = "cuda")]
            Self::Cuda => Ok(batchnorm::gpu::Gpu::new(0)?.name().into()),
            #[cfg(not(feature = "cuda"))]
            Self::Cuda => anyhow::bail!("this build lacks the `cuda` feature"),
        }
    }
}

/// The name of the contender that is timed only on request.
pub const TORCH_COMPILE: &str = torch::COMPILED.name;
pub(crate) const TORCH: &str = torch::EAGER.name;

/// An implementation that runs in a process of its own.
#[derive(Debug)]
pub struct Contender {
    /// Its name in options, reports and files.
    pub name: &'static str,
    /// What its time is.
    pub role: Role,
    /// What its process runs.
    pub program: Program,
    /// The environment variables that it is at its best with.
    pub environment: &'static [(&'static str, &'static str)],
}

/// What a contender's time is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// This library's.
    Ours,
    /// Another library's.
    Peer,
    /// That of moving the data. It computes nothing to check.
    Floor,
}

/// What a contender's process runs.
#[derive(Debug)]
pub enum Program {
    /// This executable, which answers with this function.
    Rust(Prepare),
    /// A script that speaks the protocol of [`worker`](crate::worker).
    Python {
        /// Its text.
        source: &'static str,
        /// The name of the file in `xtask/requirements` that lists its imports.
        requirements: &'static str,
    },
}

/// Sets a job up and runs it once, leaving its outputs in memory, or declines it with `None`.
pub type Prepare = for<'m> fn(&Job, &'m Memory) -> Result<Option<Box<dyn Prepared + 'm>>>;

/// A job that is ready to be timed.
pub trait Prepared {
    /// What runs, in a few words.
    fn implementation(&mut self) -> Result<String>;

    /// Runs the job's steps again and again.
    fn time(&mut self, budget: Budget) -> Result<Samples>;
}

/// The calls of one layer, for a contender that is timed by the host's clock.
pub trait Calls<'m>: Sized + 'm {
    /// Binds the layer's buffers, or declines the layer with `None`.
    fn new(layer: &Layer, memory: &'m Memory) -> Result<Option<Self>>;

    /// Runs one pass to its end. A backward pass comes after its forward pass.
    fn run(&mut self, pass: Pass) -> Result<()>;

    /// What runs that pass, in a few words.
    fn implementation(&mut self, pass: Pass) -> Result<String>;

    /// Copies the outputs that the contender allocated itself to the layer's buffers.
    fn publish(&mut self) {}
}

/// A job, as [`Calls`] of each layer.
#[derive(Debug)]
pub struct Sequence<C> {
    layers: Vec<C>,
    steps: Vec<Step>,
}

impl<'m, C: Calls<'m>> Sequence<C> {
    /// Binds every layer and runs the job once, unless a layer is declined.
    pub fn new(job: &Job, memory: &'m Memory) -> Result<Option<Self>> {
        let layers = job.layers.iter().map(|layer| C::new(layer, memory));
        let Some(layers) = layers.try_collect()? else { return Ok(None) };
        let mut sequence = Self { layers, steps: job.steps.clone() };
        for step in job.setup.iter().chain(&job.steps) {
            sequence.layers[step.layer].run(step.pass)?;
        }
        sequence.layers.iter_mut().for_each(C::publish);
        Ok(Some(sequence))
    }

    /// [`Self::new`] as the body of a [`Prepare`] function.
    pub fn prepare(job: &Job, memory: &'m Memory) -> Result<Option<Box<dyn Prepared + 'm>>> {
        Ok(Self::new(job, memory)?.map(|sequence| Box::new(sequence) as _))
    }

    /// Runs the timed steps once.
    pub fn run(&mut self) -> Result<()> {
        self.steps.iter().try_for_each(|step| self.layers[step.layer].run(step.pass))
    }
}

impl<'m, C: Calls<'m>> Prepared for Sequence<C> {
    fn implementation(&mut self) -> Result<String> {
        let describe = |step: &Step| self.layers[step.layer].implementation(step.pass);
        self.steps.iter().map(describe).process_results(|names| names.unique().join(", "))
    }

    fn time(&mut self, budget: Budget) -> Result<Samples> {
        budget.sample(|| self.run())
    }
}

/// The threads that each contender may use: as many as this process has processors.
pub fn threads() -> usize {
    std::thread::available_parallelism().map_or(1, Into::into)
}
