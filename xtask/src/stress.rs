//! The checks that run ordinary tests for longer, or under valgrind.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

/// Each test target, a filter for its tests, and their `BATCHNORM_CASES`.
const LONG_RUNS: [(&str, &str, u32); 5] = [
    ("load", "threads", 1_000_000),
    ("fuzz", "native_calls", 1_000_000),
    ("fuzz", "onednn_calls", 100_000),
    ("fuzz", "layers", 100_000),
    ("fuzz", "checkpoints", 1_000_000),
];

/// Valgrind runs the conformance suite's reference some fifty times slower.
const VALGRIND_SAMPLE: &str = "16";

/// `selection` is how the tests were built.
pub(crate) fn fuzz(sh: &Shell, selection: &[&str]) -> Result<()> {
    for (target, filter, cases) in LONG_RUNS {
        cmd!(sh, "cargo test {selection...} --test {target} {filter} -- --nocapture")
            .env("BATCHNORM_CASES", cases.to_string())
            .run()?;
    }
    Ok(())
}

pub(crate) fn valgrind(sh: &Shell, selection: &[&str]) -> Result<()> {
    if !cfg!(target_os = "linux") {
        eprintln!("skipped valgrind: it needs Linux");
        return Ok(());
    }
    require(sh, "valgrind", "valgrind")?;
    // It hides AVX-512, which the guard pages cover.
    let runner =
        "target.'cfg(all())'.runner = 'valgrind --quiet --error-exitcode=1 --partial-loads-ok=no'";
    let suite = ["conformance::", "--", "--skip", "guard_pages"];
    let test = cmd!(sh, "cargo test {selection...} --config {runner} --test native {suite...}");
    Ok(test.env("BATCHNORM_SAMPLE", VALGRIND_SAMPLE).run()?)
}

/// Fails with what to install if `program` is missing.
pub(crate) fn require(sh: &Shell, program: &str, packages: &str) -> Result<()> {
    let version = cmd!(sh, "{program} --version").quiet().read().map(drop);
    version.with_context(|| format!("on Debian or Ubuntu, run `apt-get install {packages}`"))
}
