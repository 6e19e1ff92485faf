//! The checks on the oldest supported Rust, and for systems other than this one.

use std::env::{join_paths, split_paths};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{conda, stress};

const ARM: &str = "aarch64-unknown-linux-gnu";
const ARM_LINKER: &str = "aarch64-linux-gnu-gcc";
const EMULATOR: &str = "qemu-aarch64";
/// Where Debian and Ubuntu keep the C library that goes with that linker.
const ARM_LIBRARIES: &str = "/usr/aarch64-linux-gnu";

/// Nothing here can link or run these, so they are only linted.
const OTHER_SYSTEMS: [&str; 2] = ["x86_64-pc-windows-msvc", "aarch64-apple-darwin"];

const KERNEL_TESTS: [&str; 4] = ["--locked", "--package", "batchnorm-cpu", "--tests"];

pub(crate) fn test_host(sh: &Shell) -> Result<()> {
    Ok(cmd!(sh, "cargo test {KERNEL_TESTS...}").run()?)
}

pub(crate) fn test_neon(sh: &Shell) -> Result<()> {
    stress::require(sh, EMULATOR, "qemu-user")?;
    stress::require(sh, ARM_LINKER, "gcc-aarch64-linux-gnu libc6-dev-arm64-cross")?;
    let test = cmd!(sh, "cargo test {KERNEL_TESTS...} --target {ARM}")
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", ARM_LINKER)
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", EMULATOR)
        .env("QEMU_LD_PREFIX", ARM_LIBRARIES);
    Ok(test.run()?)
}

pub(crate) fn lint_other_systems(sh: &Shell) -> Result<()> {
    let targets = OTHER_SYSTEMS.into_iter().chain([ARM]).flat_map(|it| ["--target", it]);
    let packages = ["batchnorm", "batchnorm-core", "batchnorm-cpu", "batchnorm-testkit"];
    let packages = packages.into_iter().flat_map(|it| ["--package", it]);
    let features = "--features=batchnorm/ndarray,batchnorm/safetensors";
    let lint = cmd!(sh, "cargo clippy --locked {packages...} {targets...} {features}");
    Ok(lint.args(["--all-targets", "--", "-D", "warnings"]).run()?)
}

/// Runs `check` with the `cargo` of the workspace's `rust-version`, which has every target here.
pub(crate) fn on_oldest_rust(sh: &Shell, check: fn(&Shell) -> Result<()>) -> Result<()> {
    if !cfg!(all(target_os = "linux", target_arch = "x86_64")) {
        eprintln!("skipped a check on the oldest Rust: it needs x86-64 Linux");
        return Ok(());
    }
    let version = env!("CARGO_PKG_RUST_VERSION");
    let libraries = OTHER_SYSTEMS.into_iter().chain([ARM]).map(|it| format!("rust-std-{it}"));
    let packages = ["rust".to_owned()].into_iter().chain(libraries);
    let specs = Vec::from_iter(packages.map(|package| format!("{package} =={version}.0")));
    let programs = conda::prefix_of_all(sh, &format!("rust-{version}"), &specs)?.join("bin");

    let path = sh.var_os("PATH").context("PATH is not set")?;
    sh.set_var("PATH", join_paths([programs].into_iter().chain(split_paths(&path)))?);
    // Two compilers in one folder would each rebuild what the other left.
    let target = sh.var_os("CARGO_TARGET_DIR").unwrap_or("target".into());
    sh.set_var("CARGO_TARGET_DIR", sh.current_dir().join(target).join("msrv"));
    let actual = cmd!(sh, "rustc --version").read()?;
    ensure!(
        actual.starts_with(&format!("rustc {version}.")),
        "expected Rust {version}, got {actual}"
    );
    check(sh)
}
