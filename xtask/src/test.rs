//! `cargo xtask test`.

use anyhow::Result;
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::{bench, burn, c, candle, examples, features, gpu, machines, onednn, outside};
use crate::{python, pytorch, stress};

/// The features that the lints, the docs and the tests all build with, as `package/feature`.
/// Compiling is most of a run's time, and every further set of features compiles again.
const FEATURES: &[&str] = &[
    "batchnorm/onednn",
    "batchnorm-bench/onednn",
    "batchnorm/ndarray",
    "batchnorm/safetensors",
    "batchnorm-bench/cuda",
    "batchnorm-c/cuda",
    "batchnorm-bench/candle",
];

/// Checks formatting, lints, types and docs, and runs the tests.
#[derive(clap::Args)]
pub(crate) struct Test {
    /// Run only these parts. With none named, all but the slow ones run.
    parts: Vec<Part>,
    /// Run every part, the slow ones too.
    #[arg(long, conflicts_with = "parts")]
    full: bool,
}

/// Each can run alone. The quickest come first, so that a slip shows within seconds.
#[derive(Clone, Copy, PartialEq, PartialOrd, ValueEnum)]
enum Part {
    /// Formatting, lints, Python's types and the API docs.
    Lints,
    /// The workspace's tests, doctests and examples.
    Rust,
    /// The `batchnorm` crate's lints with each feature alone.
    Features,
    /// The Python package's quick tests, and the benchmarks' PyTorch peer.
    Pytorch,
    /// The C and C++ examples, against the installed library.
    C,
    /// The burn layer.
    Burn,
    /// Slow: the tests marked `ignore`, such as guard pages and tensors that take 9 GB.
    Ignored,
    /// Slow: millions of random calls and damaged checkpoints.
    Fuzz,
    /// Slow: a sample of the conformance suite under valgrind.
    Valgrind,
    /// Slow: the native kernels' tests on emulated NEON.
    Neon,
    /// Slow: the native kernels' tests on the oldest supported Rust.
    OldestRust,
    /// Slow: lints for Windows, macOS and Arm.
    OtherSystems,
    /// Slow: the Python package's long tests.
    PytorchLong,
    /// Slow: the Python package's quick tests on the oldest supported PyTorch.
    OldestPytorch,
    /// Slow: `cargo xtask outside`.
    Outside,
    /// Slow: drift in oneDNN's bindings, and leaks in its backend.
    Onednn,
    /// Slow: the oneDNN backend on a library that is built from source.
    OnednnSource,
    /// Slow: lints for the candle layer's `cuda` feature.
    CandleCuda,
    /// Slow: the burn layer's API docs.
    BurnDocs,
    /// Slow: the GPU report, on the emulator.
    GpuReport,
}

const FIRST_SLOW: Part = Part::Ignored;

impl Test {
    pub(crate) fn run(&self, sh: &Shell) -> Result<()> {
        onednn::provide(sh)?;
        gpu::provide(sh)?;
        let features = [FEATURES, examples::mpi_feature(sh).as_slice()].concat().join(",");
        let all = &["--locked", "--workspace", "--features", &features];

        let is_wanted = |part: &&Part| match self.parts[..] {
            [] => self.full || **part < FIRST_SLOW,
            _ => self.parts.contains(part),
        };
        // A part's changes to its shell must not reach the next one.
        Part::value_variants().iter().filter(is_wanted).try_for_each(|it| it.run(&sh.clone(), all))
    }
}

impl Part {
    /// `all` selects the packages and the features to build.
    fn run(self, sh: &Shell, all: &[&str]) -> Result<()> {
        match self {
            Self::Lints => lint(sh, all),
            Self::Rust => {
                cmd!(sh, "cargo test {all...} --doc").run()?;
                test(sh, all, &[])?;
                examples::check(sh, all)
            }
            Self::Features => features::check(sh),
            Self::Pytorch => pytorch::test(sh, all).and_then(|()| bench::check_python(sh, all)),
            Self::C => c::check(sh),
            Self::Burn => burn::check(sh),
            Self::Ignored => test(sh, all, &["--ignored"]),
            Self::Fuzz => stress::fuzz(sh, all),
            Self::Valgrind => stress::valgrind(sh, all),
            Self::Neon => machines::on_oldest_rust(sh, machines::test_neon),
            Self::OldestRust => machines::on_oldest_rust(sh, machines::test_host),
            Self::OtherSystems => machines::on_oldest_rust(sh, machines::lint_other_systems),
            Self::PytorchLong => pytorch::test_long(sh, all),
            Self::OldestPytorch => pytorch::test_oldest(sh, all),
            Self::Outside => outside::Outside::default().run(sh),
            Self::Onednn => onednn::check_bindings(sh).and_then(|()| onednn::check_leaks(sh, all)),
            Self::OnednnSource => onednn::check_source_build(sh),
            Self::CandleCuda => candle::check_cuda(sh),
            Self::BurnDocs => burn::check_docs(sh),
            Self::GpuReport => gpu::rehearse(sh),
        }
    }
}

fn lint(sh: &Shell, all: &[&str]) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    let python = python::with(sh, &["lint"])?;
    cmd!(sh, "{python} -m ruff format --check").run()?;
    cmd!(sh, "{python} -m ruff check").run()?;
    cmd!(sh, "{python} -m mypy").run()?;
    cmd!(sh, "cargo clippy {all...} --all-targets -- -D warnings").run()?;
    Ok(cmd!(sh, "cargo doc {all...} --no-deps").env("RUSTDOCFLAGS", "-D warnings").run()?)
}

fn test(sh: &Shell, all: &[&str], options: &[&str]) -> Result<()> {
    let test = cmd!(sh, "cargo test {all...} --tests --no-fail-fast -- {options...}");
    Ok(test.env("LD_LIBRARY_PATH", onednn::library_path(sh)?).run()?)
}
