//! `cargo xtask machines`: the oldest supported Rust, and systems other than this one.

use std::env::{join_paths, split_paths};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{conda, stress};

const CAN_RUN: bool = cfg!(all(target_os = "linux", target_arch = "x86_64"));

const ARM: &str = "aarch64-unknown-linux-gnu";
const ARM_LINKER: &str = "aarch64-linux-gnu-gcc";
const EMULATOR: &str = "qemu-aarch64";
/// Where Debian and Ubuntu keep the C library that goes with that linker.
const ARM_LIBRARIES: &str = "/usr/aarch64-linux-gnu";

/// Nothing here can link or run these, so they are only linted.
const OTHER_SYSTEMS: [&str; 2] = ["x86_64-pc-windows-msvc", "aarch64-apple-darwin"];

/// Tests the native kernels on the oldest supported Rust, here and on emulated NEON, and lints the
/// library for Windows and macOS. It needs x86-64 Linux.
#[derive(clap::Args, Default)]
pub(crate) struct Machines {
    /// Do only this.
    part: Option<Part>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// The tests on this machine.
    Host,
    /// The tests under qemu-user.
    Neon,
    /// The lints for other systems.
    Lints,
}

impl Machines {
    pub(crate) fn run(&self, sh: &Shell) -> Result<()> {
        ensure!(CAN_RUN, "this needs x86-64 Linux");
        let wants = |part| self.part.is_none_or(|only| only == part);
        if wants(Part::Neon) {
            stress::require(sh, EMULATOR, "qemu-user")?;
            stress::require(sh, ARM_LINKER, "gcc-aarch64-linux-gnu libc6-dev-arm64-cross")?;
        }
        let sh = &with_oldest_rust(sh)?;
        let kernels = &["--locked", "--package", "batchnorm-cpu", "--tests"];
        if wants(Part::Neon) {
            cmd!(sh, "cargo test {kernels...} --target {ARM}")
                .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", ARM_LINKER)
                .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", EMULATOR)
                .env("QEMU_LD_PREFIX", ARM_LIBRARIES)
                .run()?;
        }
        if wants(Part::Host) {
            cmd!(sh, "cargo test {kernels...}").run()?;
        }
        if wants(Part::Lints) {
            let targets = OTHER_SYSTEMS.into_iter().chain([ARM]).flat_map(|it| ["--target", it]);
            let packages = ["batchnorm", "batchnorm-core", "batchnorm-cpu", "batchnorm-testkit"];
            let packages = packages.into_iter().flat_map(|it| ["--package", it]);
            let features = "batchnorm/ndarray,batchnorm/safetensors";
            cmd!(sh, "cargo clippy --locked {packages...} {targets...} --features {features} --all-targets -- -D warnings").run()?;
        }
        Ok(())
    }
}

/// Its part in `cargo xtask test --full`.
pub(crate) fn check_fully(sh: &Shell) -> Result<()> {
    if !CAN_RUN {
        eprintln!("skipped the oldest Rust and other machines: they need x86-64 Linux");
        return Ok(());
    }
    Machines::default().run(sh)
}

/// A shell whose `cargo` is that of the workspace's `rust-version`, and builds for every target here.
fn with_oldest_rust(sh: &Shell) -> Result<Shell> {
    let version = env!("CARGO_PKG_RUST_VERSION");
    let libraries = OTHER_SYSTEMS.into_iter().chain([ARM]).map(|it| format!("rust-std-{it}"));
    let packages = ["rust".to_owned()].into_iter().chain(libraries);
    let specs = Vec::from_iter(packages.map(|package| format!("{package} =={version}.0")));
    let programs = conda::prefix_of_all(sh, &format!("rust-{version}"), &specs)?.join("bin");

    let (sh, path) = (sh.clone(), sh.var_os("PATH").context("PATH is not set")?);
    sh.set_var("PATH", join_paths([programs].into_iter().chain(split_paths(&path)))?);
    // Two compilers in one folder would each rebuild what the other left.
    let target = sh.var_os("CARGO_TARGET_DIR").unwrap_or("target".into());
    sh.set_var("CARGO_TARGET_DIR", sh.current_dir().join(target).join("msrv"));
    let actual = cmd!(sh, "rustc --version").read()?;
    ensure!(
        actual.starts_with(&format!("rustc {version}.")),
        "expected Rust {version}, got {actual}"
    );
    Ok(sh)
}
