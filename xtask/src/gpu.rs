//! `cargo xtask test-gpu`, and NVIDIA's libraries.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::{python, pytorch};

/// Where the GPU backends look for libraries.
const PATH_VARIABLE: &str = "BATCHNORM_CUDA_PATH";

/// Later releases weigh 30 MB.
const CUDNN_FRONTEND: &str = "nvidia-cudnn-frontend==1.18.0";

/// The most that a bundle may weigh, so that it can be sent to a borrowed machine.
const MOST_BUNDLE_BYTES: u64 = 50_000_000;

/// The most files that a report may bring back from there.
const MOST_REPORT_FILES: usize = 8;

/// Tests the GPU backends: on an emulator, then on this machine's GPU if it has one.
#[derive(clap::Args)]
pub(crate) struct TestGpu {
    /// Fail if there is no GPU.
    #[arg(long)]
    require_gpu: bool,
    /// Leave out the checks that need no GPU, which `cargo xtask test` also runs.
    #[arg(long)]
    hardware_only: bool,
    /// Run nothing: write the tests, the benchmarks, the wheel and a script here, for a GPU host with no Rust.
    #[arg(long, value_name = "DIR", exclusive = true)]
    bundle: Option<PathBuf>,
    /// Make a bundle, and run its report on the emulator.
    #[arg(long, exclusive = true)]
    rehearse: bool,
}

impl TestGpu {
    pub(crate) fn run(&self, sh: &Shell) -> Result<()> {
        if let Some(folder) = &self.bundle {
            // It is relative to where the user is.
            return bundle(sh, &std::path::absolute(folder)?, "release");
        }
        if self.rehearse {
            return rehearse(sh);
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

fn bundle(sh: &Shell, folder: &Path, profile: &str) -> Result<()> {
    let script = write_tests(sh, folder)?;
    let bench =
        format!("build --profile {profile} --package batchnorm-bench --features cuda --bins");
    write_executable(sh, &bench, &folder.join("bench"))?;
    sh.copy_file("benches/suite.tsv", folder)?;
    let commit = cmd!(sh, "git describe --always --dirty").ignore_stderr().read();
    sh.write_file(folder.join("commit"), commit.unwrap_or(env!("CARGO_PKG_VERSION").into()))?;

    let (python, package) = (python::with(sh, &["build"])?, Path::new(pytorch::PACKAGE));
    let options = format!("--config-setting=build-args=--profile {profile} --strip");
    cmd!(sh, "{python} -m build --wheel {options} --outdir {folder} {package}").run()?;
    // Only with this can the benchmark call cuDNN's graph API. It is for one version of Python.
    let options = "--quiet --no-deps --only-binary=:all: --python-version=3.12".split(' ');
    cmd!(sh, "{python} -m pip download {options...} --dest {folder} {CUDNN_FRONTEND}").run()?;
    let tests = sh.create_dir(folder.join("pytorch/tests"))?;
    let is_python = |file: &PathBuf| file.extension().is_some_and(|it| it == "py");
    for file in sh.read_dir(package.join("tests"))?.into_iter().filter(is_python) {
        sh.copy_file(file, &tests)?;
    }
    for file in ["pyproject.toml", "benches/models.py"] {
        sh.copy_file(package.join(file), folder.join("pytorch"))?;
    }

    let sizes =
        walkdir::WalkDir::new(folder).into_iter().map(|it| it?.metadata().map(|it| it.len()));
    let bytes = sizes.sum::<Result<u64, _>>()?;
    ensure!(bytes < MOST_BUNDLE_BYTES, "the bundle has grown to {bytes} bytes");
    let (megabytes, script) = (bytes.div_ceil(1_000_000), script.display());
    println!("Wrote {megabytes} MB. On the GPU host: sh {script} report OUT");
    Ok(())
}

/// Makes a bundle, and runs its whole report on the emulator.
pub(crate) fn rehearse(sh: &Shell) -> Result<()> {
    let folder = sh.create_temp_dir()?;
    let [bundled, out] = ["bundle", "report"].map(|name| folder.path().join(name));
    bundle(sh, &bundled, "dev")?;
    // The script takes `python3` from the PATH, as it does on a GPU host.
    let python = python::with(sh, &[pytorch::REQUIREMENTS])?.with_file_name("");
    let path = sh.var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths([python].into_iter().chain(std::env::split_paths(&path)))?;
    let rehearsed = cmd!(sh, "sh {bundled}/run rehearse {out}").env("PATH", path).run();
    if rehearsed.is_err() {
        // The folder is about to be removed.
        let logs = ["log.txt", "pytorch.txt"].map(|name| sh.read_file(out.join(name)));
        logs.into_iter().flatten().for_each(|log| eprintln!("{log}"));
    }
    rehearsed?;
    let files = sh.read_dir(out)?;
    ensure!(files.len() <= MOST_REPORT_FILES, "the report has too many files: {files:?}");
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
