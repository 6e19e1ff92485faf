//! `cargo xtask test`.

use anyhow::Result;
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
    /// Also run the checks that take many minutes.
    #[arg(long)]
    full: bool,
}

impl Test {
    pub(crate) fn run(&self, sh: &Shell) -> Result<()> {
        // The quickest checks come first, so that a slip shows within seconds.
        cmd!(sh, "cargo fmt --all --check").run()?;
        lint_python(sh)?;
        onednn::provide(sh)?;
        gpu::provide(sh)?;

        let features = [FEATURES, examples::mpi_feature(sh).as_slice()].concat().join(",");
        let all = &["--locked", "--workspace", "--features", &features];
        cmd!(sh, "cargo clippy {all...} --all-targets -- -D warnings").run()?;
        cmd!(sh, "cargo doc {all...} --no-deps").env("RUSTDOCFLAGS", "-D warnings").run()?;
        // Apart from the other tests, because `ignore` on a doctest means that it cannot run.
        cmd!(sh, "cargo test {all...} --doc").run()?;
        let ignored = self.full.then_some("--include-ignored");
        cmd!(sh, "cargo test {all...} --tests --no-fail-fast -- {ignored...}")
            .env("LD_LIBRARY_PATH", onednn::library_path(sh)?)
            .run()?;
        examples::check(sh, all)?;
        features::check(sh)?;
        pytorch::test(sh, all)?;
        bench::check_python(sh, all)?;
        c::check(sh)?;
        burn::check(sh)?;
        if self.full {
            stress::check_fully(sh, all)?;
            machines::check_fully(sh)?;
            pytorch::test_fully(sh)?;
            outside::Outside::default().run(sh)?;
            onednn::check_fully(sh, all)?;
            features::check_slow(sh)?;
            candle::check_cuda(sh)?;
            burn::check_fully(sh)?;
            gpu::rehearse(sh)?;
        }
        Ok(())
    }
}

fn lint_python(sh: &Shell) -> Result<()> {
    let python = python::with(sh, &["lint"])?;
    cmd!(sh, "{python} -m ruff format --check").run()?;
    cmd!(sh, "{python} -m ruff check").run()?;
    cmd!(sh, "{python} -m mypy").run()?;
    Ok(())
}
