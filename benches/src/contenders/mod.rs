//! Who is timed. A contender is an implementation of [`calls`], or a class in
//! `python/contenders.py`, and a line in [`Lineup::contenders`].

mod calls;
#[cfg(feature = "candle")]
mod candle;
mod floor;
#[cfg(feature = "cuda")]
mod gpu;
mod kernel;
mod layer;
#[cfg(feature = "onednn")]
mod onednn;
mod ours;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

pub(crate) use self::calls::{Prepare, Prepared};
use crate::job::Job;

/// An implementation that runs in a process of its own.
#[derive(Clone, Copy)]
pub(crate) struct Contender {
    /// Its name in options, reports and files.
    pub(crate) name: &'static str,
    pub(crate) role: Role,
    pub(crate) program: Program,
    /// The environment variables that it is at its best with.
    pub(crate) environment: &'static [(&'static str, &'static str)],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Ours,
    /// This library by another route. It is held to the contract too, and is in no ratio.
    Route,
    Peer,
    /// It moves the data, and computes nothing to check.
    Floor,
}

#[derive(Clone, Copy)]
pub(crate) enum Program {
    Rust(Prepare),
    /// The name of a class.
    Python(&'static str),
}

/// Contenders that are compared with each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Lineup {
    #[default]
    Cpu,
    Cuda,
    Emulator,
    Candle,
    Python,
    Interfaces,
    Overhead,
}

/// These run only on request, because they compile for each row, or take the floor's place.
pub(crate) const ON_REQUEST: [&str; 3] = ["torch_compile", "cudnn_graph", "two_sweeps"];

/// A spinning OpenMP thread that shares a core with a working one halves its speed.
const PINNED: (&str, &str) = ("OMP_PROC_BIND", "true");

/// Freed tensors stay in glibc's heap, so that page faults are not timed.
pub(crate) const KEEP_MEMORY: [(&str, &str); 2] =
    [("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", "1000000000000")];

impl Lineup {
    /// Those of its contenders that this build has.
    pub(crate) fn contenders(self) -> Vec<Contender> {
        use Role::*;
        let rust = |name, role, prepare: Prepare| Contender {
            name,
            role,
            program: Program::Rust(prepare),
            environment: &[],
        };
        let python = |name, role, class| Contender {
            name,
            role,
            program: Program::Python(class),
            environment: &[PINNED],
        };
        let torch = |name, class| Contender {
            environment: &[PINNED, KEEP_MEMORY[0], KEEP_MEMORY[1]],
            ..python(name, Peer, class)
        };
        // Pinned, Inductor would compile on one core.
        let on_gpu =
            |name, role, class| Contender { environment: &[], ..python(name, role, class) };
        let ours = rust("ours", Ours, ours::prepare);
        #[cfg(feature = "onednn")]
        let onednn = Contender {
            environment: &[PINNED],
            ..rust("onednn", Peer, calls::prepare::<onednn::Direct>)
        };
        match self {
            Self::Cpu => vec![
                ours,
                #[cfg(feature = "onednn")]
                onednn,
                torch("torch", "Native"),
                torch("torch_compile", "Compiled"),
                rust("floor", Floor, floor::prepare::<1>),
                rust("two_sweeps", Floor, floor::prepare::<2>),
            ],
            Self::Cuda | Self::Emulator => vec![
                #[cfg(feature = "cuda")]
                rust("ours", Ours, gpu::prepare::<gpu::Planned>),
                #[cfg(feature = "cuda")]
                rust("cudnn", Peer, gpu::prepare::<gpu::Cudnn>),
                on_gpu("cudnn_graph", Peer, "CudnnGraph"),
                on_gpu("torch", Peer, "Eager"),
                on_gpu("torch_compile", Peer, "Compiled"),
                on_gpu("floor", Floor, "Floor"),
            ],
            Self::Candle => vec![
                #[cfg(feature = "candle")]
                rust("ours", Ours, calls::prepare::<candle::InCandle<batchnorm_candle::BatchNorm>>),
                #[cfg(feature = "candle")]
                rust("candle", Peer, calls::prepare::<candle::InCandle<candle_nn::BatchNorm>>),
                #[cfg(feature = "candle")]
                rust("floor", Floor, calls::prepare::<candle::InCandle<candle::CopyOnly>>),
            ],
            Self::Python => vec![python("ours", Ours, "Ours"), python("torch", Peer, "Stock")],
            Self::Interfaces => vec![
                ours,
                rust("layer", Route, layer::prepare),
                #[cfg(feature = "candle")]
                rust(
                    "candle",
                    Route,
                    calls::prepare::<candle::InCandle<batchnorm_candle::BatchNorm>>,
                ),
                python("python", Route, "Ours"),
            ],
            Self::Overhead => vec![
                ours,
                rust("kernel", Route, kernel::prepare),
                #[cfg(feature = "onednn")]
                onednn,
                #[cfg(feature = "onednn")]
                Contender {
                    environment: &[PINNED, ("BATCHNORM_BACKEND", "onednn")],
                    ..rust("onednn_backend", Peer, calls::prepare::<ours::Ours>)
                },
            ],
        }
    }

    pub(crate) fn contender(self, name: &str) -> Result<Contender> {
        let names = Vec::from_iter(self.contenders().iter().map(|contender| contender.name));
        let found = self.contenders().into_iter().find(|contender| contender.name == name);
        found.with_context(|| format!("there is no contender `{name}` here, only {names:?}"))
    }

    pub(crate) fn is_on_gpu(self) -> bool {
        matches!(self, Self::Cuda | Self::Emulator)
    }

    /// The threads that each contender may use. Waking others would only add noise to an overhead.
    pub(crate) fn threads(self) -> usize {
        let processors = std::thread::available_parallelism().map_or(1, Into::into);
        if self == Self::Overhead { 1 } else { processors }
    }

    /// Does at once the compiling that its contenders would do one job at a time.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub(crate) fn compile(self, jobs: &[Job]) -> Result<()> {
        #[cfg(feature = "cuda")]
        if self.is_on_gpu() {
            gpu::compile(jobs)?;
        }
        Ok(())
    }

    /// Readies what it runs on in this process, and says what that is.
    pub(crate) fn open(self) -> Result<String> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda => Ok(batchnorm::gpu::Gpu::new(0)?.name().into()),
            #[cfg(feature = "cuda")]
            Self::Emulator => batchnorm_gpu_tests::Machine::get()
                .filter(|&machine| machine == batchnorm_gpu_tests::Machine::Emulated)
                .map(|_| "The emulator, whose times mean nothing".into())
                .context("the emulator cannot run here, or BATCHNORM_TEST_GPU is set"),
            _ if self.contender("ours").is_err() => {
                anyhow::bail!("this build lacks the feature for {self:?}")
            }
            _ => Ok(format!("{} threads", self.threads())),
        }
    }
}
