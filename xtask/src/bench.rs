//! `cargo xtask bench`.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{gpu, onednn, python, pytorch};

/// Times the library beside its peers. `cargo xtask bench --help` lists the options.
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Bench {
    /// They go to `batchnorm-bench`.
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    pub(crate) options: Vec<String>,
}

impl Bench {
    pub(crate) fn run(&self, sh: &Shell) -> Result<()> {
        let options = &self.options;
        let words = Vec::from_iter(options.iter().flat_map(|option| option.split('=')));
        let has = |wanted: &[&str]| words.windows(wanted.len()).any(|found| found == wanted);
        let mut features = Vec::new();
        if has(&["--device", "cuda"]) || has(&["--device", "emulator"]) {
            features.push("cuda");
            gpu::provide(sh)?;
        } else {
            features.push("onednn");
            onednn::provide(sh)?;
        }
        if has(&["--through", "candle"]) || has(&["--interfaces"]) {
            features.push("candle");
            sh.set_var("LD_LIBRARY_PATH", onednn::library_path(sh)?);
        }
        let features = features.join(",");
        let package = &["--release", "--package", "batchnorm-bench", "--features", &features];
        cmd!(sh, "cargo build {package...}").run()?;
        let bench = || cmd!(sh, "cargo run --quiet {package...} -- {options...}").quiet();
        if !has(&["-h"]) && !has(&["--help"]) {
            let classes = bench().arg("--classes").read()?;
            if !classes.is_empty() {
                python::with(sh, &["torch"])?;
            }
            if classes.lines().any(|class| class == "Ours") {
                cmd!(sh, "cargo build --release --package batchnorm-py").run()?;
                sh.set_var("PYTHONPATH", pytorch::assemble(sh, "release")?);
            }
        }
        // The files that the options name are relative to where the user is.
        let _user = sh.push_dir(std::env::current_dir()?);
        Ok(bench().run()?)
    }
}

/// Runs the harness's test of the contenders that need PyTorch and our package. `selection` is what
/// the Rust tests and the extension were built with.
pub(crate) fn check_python(sh: &Shell, selection: &[&str]) -> Result<()> {
    let test = cmd!(sh, "cargo test {selection...} --test command python_contenders");
    let test = test.env("BENCH_PYTHON", python::with(sh, &["torch"])?);
    let test = test.env("PYTHONPATH", pytorch::assemble(sh, "debug")?);
    Ok(test.env("LD_LIBRARY_PATH", onednn::library_path(sh)?).run()?)
}
