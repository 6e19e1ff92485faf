//! `cargo xtask test-gpu`, and NVIDIA's libraries.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::python;

/// Where the GPU backends look for libraries.
const PATH_VARIABLE: &str = "BATCHNORM_CUDA_PATH";

/// The most that a bundle may weigh, so that it can be sent to a borrowed machine.
const MOST_BUNDLE_BYTES: u64 = 50_000_000;

/// Tests the GPU backends: on an emulator, then on this machine's GPU if it has one.
#[derive(clap::Args)]
pub(crate) struct TestGpu {
    /// Fail if there is no GPU.
    #[arg(long)]
    require_gpu: bool,
    /// Leave out the checks that need no GPU, which `cargo xtask test` also runs.
    #[arg(long)]
    hardware_only: bool,
    /// Run nothing: write the tests, the benchmark and a script here, for a GPU host with no Rust.
    #[arg(long, value_name = "DIR", exclusive = true)]
    bundle: Option<PathBuf>,
}

impl TestGpu {
    pub(crate) fn run(&self, sh: &Shell) -> Result<()> {
        if let Some(folder) = &self.bundle {
            // It is relative to where the user is.
            return bundle(sh, &std::path::absolute(folder)?);
        }
        let gpus = cmd!(sh, "nvidia-smi --list-gpus").quiet().ignore_stderr().read();
        let has_gpu = gpus.is_ok_and(|gpus| gpus.starts_with("GPU"));
        ensure!(
            has_gpu || !self.require_gpu,
            "there is no GPU: `nvidia-smi --list-gpus` names none"
        );
        if has_gpu || !self.hardware_only {
            provide(sh)?;
        }
        if !self.hardware_only {
            let packages = ["cuda", "cudnn", "gpu-tests"].map(|it| format!("-pbatchnorm-{it}"));
            cmd!(sh, "cargo test --locked --no-fail-fast {packages...}").run()?;
        }
        if !has_gpu {
            println!(
                "SKIPPED: the conformance suite, streams, graph capture and compute-sanitizer on a \
                 real GPU, because `nvidia-smi --list-gpus` names none"
            );
            return Ok(());
        }
        let folder = sh.create_temp_dir()?;
        let script = write_tests(sh, folder.path())?;
        cmd!(sh, "sh {script} test").run()?;
        Ok(cmd!(sh, "sh {script} sanitize").run()?)
    }
}

/// Points the shell's commands at NVRTC and cuDNN, from NVIDIA's wheels unless the user names
/// others.
pub(crate) fn provide(sh: &Shell) -> Result<()> {
    if cfg!(target_os = "linux") && sh.var_os(PATH_VARIABLE).is_none() {
        let python = python::with(sh, &["nvidia"])?;
        let environment = python.ancestors().nth(2).context("it is in the environment's bin")?;
        sh.set_var(PATH_VARIABLE, environment);
    }
    Ok(())
}

fn bundle(sh: &Shell, folder: &Path) -> Result<()> {
    let script = write_tests(sh, folder)?;
    let bench = "build --release --package batchnorm-bench --features cuda --bin batchnorm-bench";
    write_executable(sh, bench, &folder.join("bench"))?;
    let sizes =
        ["run", "gpu-tests", "bench"].map(|file| folder.join(file).metadata().map(|it| it.len()));
    let bytes = sizes.into_iter().sum::<Result<u64, _>>()?;
    ensure!(bytes < MOST_BUNDLE_BYTES, "the bundle has grown to {bytes} bytes");
    println!("Wrote {} MB. On the GPU host: sh {}", bytes.div_ceil(1_000_000), script.display());
    Ok(())
}

/// Writes the tests and the script that runs them, whose path it returns.
fn write_tests(sh: &Shell, folder: &Path) -> Result<PathBuf> {
    let script = folder.join("run");
    sh.write_file(&script, include_str!("gpu_host.sh"))?;
    write_executable(
        sh,
        "test --no-run --package batchnorm-gpu-tests --test gpu",
        &folder.join("gpu-tests"),
    )?;
    Ok(script)
}

/// Runs a Cargo command that builds one executable, and writes a stripped copy of that.
fn write_executable(sh: &Shell, command: &str, to: &Path) -> Result<()> {
    let command = command.split(' ');
    let messages =
        cmd!(sh, "cargo {command...} --locked --message-format=json-render-diagnostics").read()?;
    let mut messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let built = messages.find_map(|message| Some(message["executable"].as_str()?.to_owned()));
    let built = built.context("Cargo built no executable")?;
    Ok(cmd!(sh, "strip -o {to} {built}").run()?)
}
