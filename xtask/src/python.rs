//! The Python environment that the linters, the peers and NVIDIA's libraries come from.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::paths;

/// The interpreter that creates the environment, and the environment's folder of executables.
const SYSTEM_PYTHON: &str = if cfg!(windows) { "python" } else { "python3" };
const EXECUTABLES: &str = if cfg!(windows) { "Scripts" } else { "bin" };

/// Returns the interpreter of an environment that has the packages of each named file in
/// `xtask/requirements` (`"lint"` for `lint.txt`).
///
/// All commands share one environment in the cache folder. It is created on first use, and only
/// what it lacks is downloaded.
pub(crate) fn with(sh: &Shell, requirements: &[&str]) -> Result<PathBuf> {
    apart(sh, "python", requirements)
}

/// [`with`] in an environment of this name, for packages that conflict with the shared one's.
pub(crate) fn apart(sh: &Shell, name: &str, requirements: &[&str]) -> Result<PathBuf> {
    let cache = paths::cache()?;
    // Two pips in one environment corrupt it.
    let lock = File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;

    let python = environment(sh, &cache.join(name))?;
    let files = requirements.iter().map(|name| format!("-rxtask/requirements/{name}.txt"));
    cmd!(sh, "{python} -m pip install --quiet --disable-pip-version-check {files...}").run()?;
    Ok(python)
}

/// Returns the interpreter of the environment in `root`, which is created if need be.
pub(crate) fn environment(sh: &Shell, root: &Path) -> Result<PathBuf> {
    let python = root.join(EXECUTABLES).join("python");
    // Asking pip also catches an interrupted creation, and a base interpreter that has gone.
    if cmd!(sh, "{python} -m pip --version").quiet().ignore_stderr().read().is_err() {
        cmd!(sh, "{SYSTEM_PYTHON} -m venv --clear {root}")
            .run()
            .context("Python 3.11 or later is needed, with its venv module")?;
    }
    Ok(python)
}
