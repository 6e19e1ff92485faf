//! Prebuilt libraries from conda-forge, on a machine that has no conda.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{paths, python};

/// Returns a prefix in the cache folder that has the package which `spec` pins, as in
/// `onednn ==3.13.4 omp_*`. It is downloaded on first use.
pub(crate) fn prefix(sh: &Shell, spec: &str) -> Result<PathBuf> {
    let words = spec.split([' ', '=', '*', '_']).filter(|word| !word.is_empty());
    let (cache, name) = (paths::cache()?, Vec::from_iter(words).join("-"));
    let lock = File::create(cache.join("conda.lock"))?;
    lock.lock()?;

    let prefix = cache.join(name);
    // Written last, so that an interrupted installation is taken up again.
    let done = prefix.join("installed");
    if !done.exists() {
        let python = python::with(sh, &["conda"])?;
        cmd!(sh, "{python} xtask/src/conda_install.py {prefix} {spec}").run()?;
        fs::write(done, spec)?;
    }
    Ok(prefix)
}
