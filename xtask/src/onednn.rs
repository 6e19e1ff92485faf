//! `cargo xtask onednn`, and the parts of the other commands that concern oneDNN.

use std::env::{join_paths, split_paths};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::bench::Bench;
use crate::{conda, python};

/// The OpenMP build, because the others lack oneDNN's quickest batch-norm kernel.
const ONEDNN: &str = "onednn ==3.13.4 omp_*";
const LIBCLANG: &str = "libclang13 ==23.1.3";

const BINDINGS: &str = "crates/batchnorm-onednn-sys/src/bindings.rs";

/// Fetches oneDNN, regenerates its bindings, or measures its backend.
#[derive(clap::Args)]
pub(crate) struct OneDnn {
    #[command(subcommand)]
    task: Task,
}

#[derive(clap::Subcommand)]
enum Task {
    /// Downloads the prebuilt library, and prints the folder to set DNNL_ROOT to.
    Root,
    /// Generates the bindings from the prebuilt library's headers.
    Bindings {
        /// Fail if they differ from the committed ones, instead of replacing those.
        #[arg(long)]
        check: bool,
    },
    /// Prints the errors of the native backend and of oneDNN on hard inputs.
    Accuracy,
    /// Times a cached call through the facade beside the same primitive called directly.
    Overhead,
}

impl OneDnn {
    pub(crate) fn run(&self, sh: &Shell) -> Result<()> {
        let example = |name: &str| {
            provide(sh)?;
            let package = ["--release", "--package", "batchnorm-bench", "--features", "onednn"];
            Ok(cmd!(sh, "cargo run --quiet {package...} --example {name}").run()?)
        };
        match self.task {
            Task::Root => conda::prefix(sh, ONEDNN).map(|root| println!("{}", root.display())),
            Task::Bindings { check: true } => check_bindings(sh),
            Task::Bindings { check: false } => Ok(sh.write_file(BINDINGS, generate_bindings(sh)?)?),
            Task::Accuracy => example("onednn_accuracy"),
            Task::Overhead => Bench { options: vec!["--overhead".into()] }.run(sh),
        }
    }
}

/// Lets the shell's later commands build the `onednn` feature: with the library that `DNNL_ROOT`
/// names, or else with the prebuilt one.
pub(crate) fn provide(sh: &Shell) -> Result<()> {
    if sh.var_os("DNNL_ROOT").is_none_or(|root| root.is_empty()) {
        sh.set_var("DNNL_ROOT", conda::prefix(sh, ONEDNN)?);
    }
    Ok(())
}

/// `LD_LIBRARY_PATH` for programs that have other C++ code than oneDNN's. A process has one C++
/// library, and they would load the system's, which can be too old for a prebuilt oneDNN.
pub(crate) fn library_path(sh: &Shell) -> Result<OsString> {
    let onednn = sh.var_os("DNNL_ROOT").map(|root| PathBuf::from(root).join("lib"));
    let others = sh.var_os("LD_LIBRARY_PATH");
    Ok(join_paths(onednn.into_iter().chain(others.iter().flat_map(split_paths)))?)
}

/// It compiles oneDNN, which takes ten minutes or more.
pub(crate) fn check_source_build(sh: &Shell) -> Result<()> {
    sh.set_var("CMAKE", python::with(sh, &["cmake"])?.with_file_name("cmake"));
    // Both commands select the same packages and features, so that they share that build.
    let packages = ["--package", "batchnorm", "--package", "batchnorm-onednn"];
    let vendored = &[&packages[..], &["--locked", "--features=batchnorm/onednn-vendored"]].concat();
    cmd!(sh, "cargo test {vendored...} --test onednn --test cache --test conformance").run()?;
    cmd!(sh, "cargo build {vendored...} --example quickstart").run()?;
    let quickstart = std::env::current_exe()?.with_file_name("examples/quickstart");
    Ok(sh.cmd(quickstart).env("BATCHNORM_BACKEND", "onednn").run()?)
}

/// `selection` is how the tests were built.
pub(crate) fn check_leaks(sh: &Shell, selection: &[&str]) -> Result<()> {
    if !cfg!(target_os = "linux") {
        eprintln!("skipped the leak check: it needs Linux");
        return Ok(());
    }
    let sanitizer = compiler_file(sh, "liblsan.so")?;
    let runner =
        format!("target.'cfg(all())'.runner = ['env', 'LD_PRELOAD={}']", sanitizer.display());
    Ok(cmd!(sh, "cargo test {selection...} --config {runner} --test growth").run()?)
}

pub(crate) fn check_bindings(sh: &Shell) -> Result<()> {
    let same = generate_bindings(sh)?.lines().eq(sh.read_file(BINDINGS)?.lines());
    ensure!(same, "{BINDINGS} has drifted: run `cargo xtask onednn bindings`");
    Ok(())
}

fn generate_bindings(sh: &Shell) -> Result<String> {
    let headers = conda::prefix(sh, ONEDNN)?.join("include");
    // libclang comes without `stddef.h` and its like.
    let standard = compiler_file(sh, "include")?;
    let generator =
        ["--locked", "--package", "xtask", "--features", "bindgen", "--bin", "onednn-bindgen"];
    let generate = cmd!(sh, "cargo run --quiet {generator...} -- -I {headers} -isystem {standard}");
    Ok(generate.env("LIBCLANG_PATH", conda::prefix(sh, LIBCLANG)?.join("lib")).read()? + "\n")
}

/// A file or folder that comes with the C compiler.
fn compiler_file(sh: &Shell, name: &str) -> Result<PathBuf> {
    let path = cmd!(sh, "cc -print-file-name={name}").read()?;
    ensure!(Path::new(&path).is_absolute(), "the C compiler has no {name}: use GCC as `cc`");
    Ok(path.into())
}
