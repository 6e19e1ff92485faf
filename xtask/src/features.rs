//! The facade builds with no feature, with each alone, and with all together.

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::examples;

pub(crate) fn check(sh: &Shell) -> Result<()> {
    let mut features = facade_features(sh)?;
    // It compiles oneDNN, and changes only how that is linked.
    features.retain(|feature| feature != "onednn-vendored");
    let together = features.join(",");
    for set in [String::new()].into_iter().chain(features).chain([together]) {
        cmd!(sh, "cargo clippy --locked --package batchnorm --features {set} -- -D warnings")
            .run()?;
    }
    Ok(())
}

/// Those that can be built on this machine.
pub(crate) fn facade_features(sh: &Shell) -> Result<Vec<String>> {
    let facade = packages(sh)?.into_iter().find(|package| package["name"] == "batchnorm");
    let features = facade.as_ref().and_then(|facade| facade["features"].as_object());
    let features = features.context("the workspace has no `batchnorm`")?.keys().cloned();
    Ok(features.filter(|feature| feature != "mpi" || examples::mpi_feature(sh).is_some()).collect())
}

/// What Cargo says of each member of the workspace.
pub(crate) fn packages(sh: &Shell) -> Result<Vec<Value>> {
    let metadata = cmd!(sh, "cargo metadata --format-version 1 --no-deps").read()?;
    Ok(serde_json::from_value(serde_json::from_str::<Value>(&metadata)?["packages"].take())?)
}
