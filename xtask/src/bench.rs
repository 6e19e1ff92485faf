//! `cargo xtask bench`.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{gpu, onednn, python};

/// Times the library beside its peers. `cargo xtask bench --help` lists the options.
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Bench {
    /// They go to `batchnorm-bench`.
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    options: Vec<String>,
}

impl Bench {
    pub(crate) fn run(&self, sh: &Shell) -> Result<()> {
        let options = &self.options;
        let on_gpu = options.iter().any(|option| option == "cuda" || option == "--device=cuda");
        let feature = if on_gpu { "cuda" } else { "onednn" };
        let package = &["--release", "--package", "batchnorm-bench", "--features", feature];
        if on_gpu { gpu::provide(sh) } else { onednn::provide(sh) }?;
        cmd!(sh, "cargo build {package...}").run()?;
        let bench = || cmd!(sh, "cargo run --quiet {package...} -- {options...}").quiet();
        if !options.iter().any(|option| option == "-h" || option == "--help") {
            let requirements = bench().arg("--requirements").read()?;
            if !requirements.is_empty() {
                python::with(sh, &Vec::from_iter(requirements.lines()))?;
            }
        }
        // The files that the options name are relative to where the user is.
        let _user = sh.push_dir(std::env::current_dir()?);
        Ok(bench().run()?)
    }
}
