//! Where the sources and the downloads are.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// The root of the workspace.
pub(crate) fn workspace() -> Result<PathBuf> {
    // Read at run time: checkouts that share a target directory also share this executable.
    let xtask = std::env::var_os("CARGO_MANIFEST_DIR").context("run this as `cargo xtask`")?;
    Ok(Path::new(&xtask).parent().context("xtask is outside a workspace")?.to_owned())
}

/// The folder that keeps downloads between runs and checkouts. It is created if need be.
pub(crate) fn cache() -> Result<PathBuf> {
    let path = dirs::cache_dir().context("this user has no cache directory")?.join("batchnorm");
    std::fs::create_dir_all(&path).with_context(|| format!("cannot create {}", path.display()))?;
    Ok(path)
}
