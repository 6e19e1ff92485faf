//! The checks of `batchnorm-burn`, which is a workspace of its own. They do not pass `--locked`,
//! because its lock file must follow the dependencies of the other workspace's crates.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

pub(crate) fn check(project: &Shell) -> Result<()> {
    let sh = shell(project)?;
    cmd!(sh, "cargo fmt --check").run()?;
    cmd!(sh, "cargo clippy --all-targets -- -D warnings").run()?;
    Ok(cmd!(sh, "cargo test").run()?)
}

/// The docs build without the features that the tests add to burn, and so compile it again.
pub(crate) fn check_docs(project: &Shell) -> Result<()> {
    let sh = shell(project)?;
    Ok(cmd!(sh, "cargo doc --no-deps").env("RUSTDOCFLAGS", "-D warnings").run()?)
}

/// It builds beside the other crates, so that whatever keeps their builds between runs keeps burn's.
fn shell(project: &Shell) -> Result<Shell> {
    let (sh, xtask) = (Shell::new()?, std::env::current_exe()?);
    let target = xtask.ancestors().nth(2).context("xtask is outside a target folder")?;
    sh.set_var("CARGO_TARGET_DIR", target.join("burn"));
    sh.change_dir(project.current_dir().join("crates/batchnorm-burn"));
    Ok(sh)
}
