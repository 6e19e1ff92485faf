//! Finding NVIDIA's shared libraries, and the functions in them.

use std::env;
use std::path::{Path, PathBuf};

/// Folders to search, separated as in `PATH`.
const PATH_VARIABLE: &str = "BATCHNORM_CUDA_PATH";

/// Where a folder that is searched may keep libraries: as itself, as a toolkit, as a Python
/// `site-packages` with NVIDIA's wheels, or as a Python environment.
const PLACES: [&str; 5] =
    ["", "lib64", "lib", "nvidia/*/lib", "lib/python3*/site-packages/nvidia/*/lib"];

/// The files of one version of a library.
#[derive(Clone, Debug)]
pub struct Files {
    /// The one that is called, by its versioned name. An unversioned one may be another copy than
    /// the process uses, or a toolkit's stub.
    pub main: String,
    /// Any function of that file, which tells where it was loaded from.
    pub landmark: &'static str,
    /// The files that it takes from its own folder. It can do without those with a `*` in the name.
    pub companions: Vec<String>,
}

/// A shared library, which stays loaded for good.
#[derive(Clone, Copy, Debug)]
pub struct Library(&'static libloading::Library);

impl Library {
    /// Opens one of these versions. The error says what was missing.
    ///
    /// A copy that the process has loaded, as PyTorch does, comes before all others. Then, version
    /// by version, come the system's loader, the folders in `BATCHNORM_CUDA_PATH`, CUDA toolkits,
    /// and the Python environments on `PATH`. Companions never come from another copy's folder.
    ///
    /// # Safety
    ///
    /// Loading runs a library's initialisers, so those of files with these names must be sound.
    pub unsafe fn open(versions: &[Files]) -> Result<Self, String> {
        // SAFETY: the caller vouches for the names.
        let load = |path: &Path| unsafe { libloading::Library::new(path) }.map_err(describe);
        let keep = |library| Self(Box::leak(Box::new(library)));
        let mut complaint = String::new();
        let mut search = |files: &Files| {
            let complete = |folder: &PathBuf| {
                let needed = files.companions.iter().filter(|file| !file.contains('*'));
                needed.chain([&files.main]).all(|file| folder.join(file).exists())
            };
            let elsewhere = folders().filter(complete).map(|folder| folder.join(&files.main));
            let mut paths = [PathBuf::from(&files.main)].into_iter().chain(elsewhere);
            paths.find_map(|path| load(&path).map_err(|why| complaint = why).ok())
        };
        let found = (versions.iter().find_map(|files| Some((loaded(&files.main)?, files))))
            .or_else(|| versions.iter().find_map(|files| Some((search(files)?, files))));
        let Some((library, files)) = found.map(|(library, files)| (keep(library), files)) else {
            return Err(format!(
                "{complaint} (if it is installed, name its folder in {PATH_VARIABLE})"
            ));
        };

        let folder = library.folder(files.landmark)?;
        for file in files.companions.iter().filter(|file| loaded(file).is_none()) {
            if file.contains('*') {
                matches(&folder, &[file]).iter().flat_map(|it| load(it)).for_each(std::mem::forget);
            } else {
                keep(load(&folder.join(file))?);
            }
        }
        Ok(library)
    }

    /// The function of this name.
    ///
    /// # Safety
    ///
    /// `F` must be a pointer to a function of its signature.
    pub unsafe fn function<F: Copy>(self, name: &str) -> Result<F, String> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        unsafe { self.0.get::<F>(name) }.map(|symbol| *symbol).map_err(describe)
    }

    #[cfg(unix)]
    fn folder(self, landmark: &str) -> Result<PathBuf, String> {
        use std::ffi::{CStr, OsStr};
        use std::os::unix::ffi::OsStrExt;

        // SAFETY: the function is not called. `dladdr` fills the plain struct, whose file name
        // lives as long as the library.
        let file = unsafe {
            let (function, mut info) = (self.function(landmark)?, std::mem::zeroed());
            (libc::dladdr(function, &mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))
        };
        let folder = file.and_then(|file| Path::new(OsStr::from_bytes(file.to_bytes())).parent());
        folder.map(Path::to_owned).ok_or_else(|| format!("no file holds {landmark}"))
    }

    #[cfg(not(unix))]
    fn folder(self, _: &str) -> Result<PathBuf, String> {
        Err("the GPU backends need Linux".into())
    }
}

/// Defines a struct of a library's C functions, with a method to call each, and `find`.
#[doc(hidden)]
#[macro_export]
macro_rules! functions {
    ($(#[$doc:meta])* $vis:vis struct $table:ident {
        $(fn $name:ident($($arg:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*
    }) => {
        $(#[$doc])*
        #[derive(Debug)]
        #[allow(non_snake_case, reason = "NVIDIA's names")]
        $vis struct $table {
            $($name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments, reason = "NVIDIA's signatures")]
        impl $table {
            /// # Safety
            ///
            /// The library's functions must have the signatures that are declared here.
            unsafe fn find(library: $crate::vendor::Library) -> Result<Self, String> {
                // SAFETY: the caller vouches for the signatures.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)* }) }
            }

            $(#[inline]
            $vis unsafe fn $name(&self, $($arg: $type),*) $(-> $result)? {
                // SAFETY: the caller keeps to the library's documentation.
                unsafe { (self.$name)($($arg),*) }
            })*
        }
    };
}

/// The process's copy of a library, if it has one.
#[cfg(unix)]
fn loaded(file: &str) -> Option<libloading::Library> {
    let flags = libc::RTLD_NOLOAD | libc::RTLD_LAZY;
    // SAFETY: it loads nothing, so no initialiser runs.
    unsafe { libloading::os::unix::Library::open(Some(file), flags) }.ok().map(Into::into)
}

#[cfg(not(unix))]
fn loaded(_: &str) -> Option<libloading::Library> {
    None
}

fn describe(error: libloading::Error) -> String {
    std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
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
