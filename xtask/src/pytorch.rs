//! The Python package: its tests and `cargo xtask bench-torch`.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{onednn, paths, python};

pub(crate) const PACKAGE: &str = "crates/batchnorm-py";
pub(crate) const REQUIREMENTS: &str = "pytorch-tests";
const EXTENSION: &str = if cfg!(windows) { "_native.pyd" } else { "_native.abi3.so" };

/// Runs the quick tests. `selection` is what the Rust tests were built with, so that only the
/// extension itself is left to compile.
pub(crate) fn test(sh: &Shell, selection: &[&str]) -> Result<()> {
    pytest(sh, selection, &python::with(sh, &[REQUIREMENTS])?, "not full")
}

/// Runs the slow tests.
pub(crate) fn test_long(sh: &Shell, selection: &[&str]) -> Result<()> {
    pytest(sh, selection, &python::with(sh, &[REQUIREMENTS, "transformers"])?, "full")
}

/// Runs the quick tests on the oldest PyTorch that we support.
pub(crate) fn test_oldest(sh: &Shell, selection: &[&str]) -> Result<()> {
    pytest(sh, selection, &python::apart(sh, "python-oldest", &["pytorch-oldest"])?, "not full")
}

fn pytest(sh: &Shell, selection: &[&str], python: &Path, marks: &str) -> Result<()> {
    cmd!(sh, "cargo build {selection...} --lib --tests --example emulator").run()?;
    let folder = assemble(sh, "debug")?;
    let emulator = folder.with_file_name("examples/libemulator.so");
    let pytest = cmd!(sh, "{python} -m pytest --quiet -m {marks} {PACKAGE}")
        .envs(cfg!(target_os = "linux").then_some(("BATCHNORM_EMULATOR", emulator)))
        .env("PYTHONPATH", folder);
    Ok(pytest.env("LD_LIBRARY_PATH", onednn::library_path(sh)?).run()?)
}

/// Puts the Python source and a profile's extension together. Returns the folder to import from.
pub(crate) fn assemble(sh: &Shell, profile: &str) -> Result<PathBuf> {
    // This executable is in the same target directory, wherever that has been moved to.
    let built = std::env::current_exe()?.with_file_name("..").join(profile);
    let (source, folder) = (paths::workspace()?.join(PACKAGE).join("python"), built.join("python"));
    sh.remove_path(&folder)?;
    for entry in walkdir::WalkDir::new(&source) {
        let file = entry?.into_path();
        if file.extension().is_some_and(|extension| extension == "py") {
            let inside = file.strip_prefix(&source)?;
            sh.write_file(folder.join(inside), sh.read_binary_file(&file)?)?;
        }
    }
    let library = built.join(format!("{DLL_PREFIX}batchnorm_py{DLL_SUFFIX}"));
    sh.copy_file(library, folder.join("batchnorm").join(EXTENSION))?;

    // As an installer would, so that `torch.compile` finds our backend by its name.
    let project = sh.read_file(source.with_file_name("pyproject.toml"))?;
    let (_, rest) = project.split_once("[project.entry-points.").context("no entry points")?;
    let table = rest.split("\n\n").next().unwrap_or(rest).replace('"', "");
    let metadata = folder.join("batchnorm.dist-info");
    sh.write_file(metadata.join("METADATA"), "Name: batchnorm\n")?;
    sh.write_file(metadata.join("entry_points.txt"), format!("[{table}\n"))?;
    Ok(folder)
}

/// Times whole PyTorch models. `cargo xtask bench-torch models --help` lists the options.
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Bench {
    /// The script, in the package's `benches` folder.
    #[arg(value_parser = ["models"])]
    script: String,
    /// They go to the script.
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    options: Vec<String>,
}

impl Bench {
    pub(crate) fn run(&self, sh: &Shell) -> Result<()> {
        cmd!(sh, "cargo build --release --package batchnorm-py").run()?;
        let (python, folder) = (python::with(sh, &[REQUIREMENTS])?, assemble(sh, "release")?);
        let script = paths::workspace()?.join(PACKAGE).join(format!("benches/{}.py", self.script));
        // The files that the options name are relative to where the user is.
        let _user = sh.push_dir(std::env::current_dir()?);
        let options = &self.options;
        Ok(cmd!(sh, "{python} {script} {options...}").env("PYTHONPATH", folder).quiet().run()?)
    }
}
