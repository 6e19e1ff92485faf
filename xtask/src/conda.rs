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
    prefix_of_all(sh, &Vec::from_iter(words).join("-"), &[spec.to_owned()])
}

/// Returns the prefix called `name`, with all of these packages in it.
pub(crate) fn prefix_of_all(sh: &Shell, name: &str, specs: &[String]) -> Result<PathBuf> {
    let cache = paths::cache()?;
    let lock = File::create(cache.join("conda.lock"))?;
    lock.lock()?;

    let prefix = cache.join(name);
    // Written last, so that an interrupted installation is taken up again.
    let done = prefix.join("installed");
    let wanted = specs.join("\n");
    if !fs::read_to_string(&done).is_ok_and(|installed| installed == wanted) {
        let python = python::with(sh, &["conda"])?;
        cmd!(sh, "{python} xtask/src/conda_install.py {prefix} {specs...}").run()?;
        fs::write(done, wanted)?;
    }
    Ok(prefix)
}
