//! Finding NVIDIA's shared libraries.

use std::env;
use std::path::{Path, PathBuf};

use libloading::Library;

/// Folders to search, separated as in `PATH`.
const PATH_VARIABLE: &str = "BATCHNORM_CUDA_PATH";

/// Where a folder that is searched may keep libraries: as itself, as a toolkit, as a Python
/// `site-packages` with NVIDIA's wheels, or as a Python environment.
const PLACES: [&str; 5] =
    ["", "lib64", "lib", "nvidia/*/lib", "lib/python3*/site-packages/nvidia/*/lib"];

/// Loads shared libraries that belong together, in order and for good, so that cudarc then finds
/// them by name. It would panic on a missing one.
///
/// The system's loader is asked first, which also finds what a host such as PyTorch has loaded.
/// Then come the folders in `BATCHNORM_CUDA_PATH`, CUDA toolkits, and the Python environments on
/// `PATH`. A file with a `*` in its name is loaded only from such a folder, if it is there. The
/// error says what was missing.
pub fn open_libraries(files: &[&str]) -> Result<(), String> {
    let named = || files.iter().filter(|file| !file.contains('*'));
    let Err(mut complaint) = open(named().map(PathBuf::from)) else { return Ok(()) };
    for folder in folders().filter(|folder| named().all(|file| folder.join(file).exists())) {
        match open(matches(&folder, files).into_iter()) {
            Ok(()) => return Ok(()),
            Err(error) => complaint = error,
        }
    }
    Err(format!("{complaint} (if it is installed, name its folder in {PATH_VARIABLE})"))
}

fn open(paths: impl Iterator<Item = PathBuf>) -> Result<(), String> {
    // SAFETY: these are NVIDIA's libraries, whose initialisers ask nothing of the caller.
    let libraries = paths.map(|path| unsafe { Library::new(path) }).collect::<Result<Vec<_>, _>>();
    let libraries = libraries.map_err(|error| {
        std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
    })?;
    libraries.into_iter().for_each(std::mem::forget);
    Ok(())
}

fn folders() -> impl Iterator<Item = PathBuf> {
    let listed =
        |name| env::split_paths(&env::var_os(name).unwrap_or_default()).collect::<Vec<_>>();
    let named = [PATH_VARIABLE, "CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"];
    let above_programs =
        listed("PATH").into_iter().filter_map(|bin| Some(bin.parent()?.to_owned()));
    let roots = named.into_iter().flat_map(listed).chain(["/usr/local/cuda".into()]);
    // An unset variable gives an empty entry.
    let roots = roots.chain(above_programs).filter(|root| !root.as_os_str().is_empty());
    roots.flat_map(|root| matches(&root, &PLACES))
}

/// What is under `root` and fits a pattern, in the order of the patterns.
fn matches(root: &Path, patterns: &[&str]) -> Vec<PathBuf> {
    let root = glob::Pattern::escape(&root.to_string_lossy());
    let matches = patterns.iter().filter_map(|it| glob::glob(&format!("{root}/{it}")).ok());
    matches.flatten().flatten().collect()
}
