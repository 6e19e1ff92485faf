//! Links oneDNN: the source build of `onednn-src`, an installed library, or nothing.

mod locate;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Where package managers install, in the order in which they are tried.
const SYSTEM_PREFIXES: [&str; 3] = ["/usr/local", "/opt/homebrew", "/usr"];

fn main() {
    println!("cargo::rerun-if-changed=src/bindings.rs");
    let linked = if cfg!(feature = "vendored") {
        link_runtimes()
    } else if cfg!(feature = "link") && env::var_os("DOCS_RS").is_none() {
        link_installed()
    } else {
        Ok(())
    };
    if let Err(error) = linked {
        println!("cargo::error={error}");
    }
}

/// `onednn-src` links the static library, and leaves what that needs to its dependents.
fn link_runtimes() -> Result<()> {
    let runtimes: &[&str] = match env::var("CARGO_CFG_TARGET_OS")?.as_str() {
        "linux" if cc::Build::new().cpp(true).try_get_compiler()?.is_like_clang() => {
            &["stdc++", "omp"]
        }
        "linux" => &["stdc++", "gomp"],
        // Apple's compiler has no OpenMP, and Microsoft's names its runtimes in each object.
        "macos" => &["c++"],
        _ => &[],
    };
    runtimes.iter().for_each(|runtime| println!("cargo::rustc-link-lib={runtime}"));
    Ok(())
}

fn link_installed() -> Result<()> {
    let os = env::var("CARGO_CFG_TARGET_OS")?;
    let multiarch = format!("lib/{}-linux-gnu", env::var("CARGO_CFG_TARGET_ARCH")?);
    let names = match os.as_str() {
        "windows" => vec!["lib/dnnl.lib".to_owned()],
        "macos" => vec!["lib/libdnnl.dylib".to_owned()],
        _ => ["lib", "lib64", &multiarch].map(|folder| format!("{folder}/libdnnl.so.3")).to_vec(),
    };
    let prefixes = match (prefix_in("DNNL_ROOT"), prefix_in("CONDA_PREFIX")) {
        (Some(root), _) => vec![root],
        (None, conda) => conda.into_iter().chain(SYSTEM_PREFIXES.map(PathBuf::from)).collect(),
    };
    let library = std::path::absolute(locate::library(&prefixes, &names)?)?;
    println!("cargo::rerun-if-changed={}", library.display());

    let folder = library.parent().ok_or("the library is in no folder")?;
    if os == "linux" && !folder.starts_with("/usr/lib") && !folder.starts_with("/usr/lib64") {
        return link_by_path(&library);
    }
    println!("cargo::rustc-link-search=native={}", folder.display());
    println!("cargo::rustc-link-lib=dnnl");
    Ok(())
}

/// Makes programs load `library` by its full path, so that they start with no `LD_LIBRARY_PATH`.
///
/// Cargo passes no `-rpath` on to dependents, but it does pass libraries, and a program asks the
/// loader for whatever a library calls itself. So the linker gets an import library: it has the
/// functions' names, calls itself by the real library's path, and is never loaded.
fn link_by_path(library: &Path) -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let bindings = include_str!("../src/bindings.rs");
    let names = bindings.split("pub fn ").skip(1).filter_map(|rest| rest.split('(').next());
    let source: String = names.map(|name| format!("void {name}(void) {{}}\n")).collect();
    fs::write(out.join("import.c"), source)?;

    let mut compiler = cc::Build::new().try_get_compiler()?.to_command();
    compiler.current_dir(&out).args(["-shared", "-o", "libdnnl_import.so", "import.c"]);
    if !compiler.args(["-Xlinker", "-soname", "-Xlinker"]).arg(library).status()?.success() {
        return Err(format!("{compiler:?} failed").into());
    }
    println!("cargo::rustc-link-search=native={}", out.display());
    println!("cargo::rustc-link-lib=dnnl_import");
    Ok(())
}

/// The folder that an environment variable names. An empty variable counts as unset.
fn prefix_in(variable: &str) -> Option<PathBuf> {
    println!("cargo::rerun-if-env-changed={variable}");
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}
