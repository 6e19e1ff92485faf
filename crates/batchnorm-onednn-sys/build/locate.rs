//! Finding an installed oneDNN 3.

use std::fs;
use std::path::{Path, PathBuf};

const ADVICE: &str = "Set DNNL_ROOT to a folder that holds oneDNN 3.x in `include` and `lib` \
    (`conda install -c conda-forge 'onednn=3.*=omp_*'` makes one), or turn on the \
    `onednn-vendored` feature of `batchnorm` to build it from source.";

/// The file to link in the first of `prefixes` that has oneDNN 3, or else a message that says what
/// each has instead and what to do. `names` are the places of that file within a prefix.
pub(crate) fn library(prefixes: &[PathBuf], names: &[String]) -> Result<PathBuf, String> {
    let mut findings = Vec::new();
    for prefix in prefixes {
        let file = names.iter().map(|name| prefix.join(name)).find(|file| file.is_file());
        let finding = match (major_version(prefix), file) {
            (Some(3), Some(file)) => return Ok(file),
            (Some(3), None) => format!("its headers but none of {}", names.join(", ")),
            (Some(other), _) => format!("oneDNN {other}.x, whose interface differs"),
            (None, _) => "no oneDNN headers".to_owned(),
        };
        findings.push(format!("{} has {finding}", prefix.display()));
    }
    Err(format!("oneDNN 3.x was not found: {}. {ADVICE}", findings.join("; ")))
}

fn major_version(prefix: &Path) -> Option<u32> {
    let header = fs::read_to_string(prefix.join("include/oneapi/dnnl/dnnl_version.h")).ok()?;
    header.lines().find_map(|line| {
        line.strip_prefix("#define DNNL_VERSION_MAJOR")?.split_whitespace().next()?.parse().ok()
    })
}
