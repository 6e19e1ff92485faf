//! `cargo xtask install-c`, and the check that C and C++ programs run on what it installs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::{conda, python};

const PACKAGE: &str = "crates/batchnorm-c";

/// Each template in the package's `install`, and the folder that it goes to.
const TEMPLATES: [(&str, &str); 3] = [
    ("batchnorm.pc", "lib/pkgconfig"),
    ("batchnorm-config.cmake", "lib/cmake/batchnorm"),
    ("batchnorm-config-version.cmake", "lib/cmake/batchnorm"),
];

/// Builds the C library for Linux, and installs it with its header and its pkg-config and CMake files.
#[derive(clap::Args)]
pub(crate) struct Install {
    /// The folder that gets `include` and `lib`. It can be moved afterwards.
    prefix: PathBuf,
    /// Further backends, with commas between them: cuda, cudnn, onednn.
    #[arg(long, default_value = "")]
    features: String,
}

impl Install {
    pub(crate) fn run(&self, sh: &Shell) -> Result<()> {
        let prefix = std::path::absolute(&self.prefix)?;
        install(sh, &prefix, &["--release", "--features", &self.features])
    }
}

fn install(sh: &Shell, prefix: &Path, cargo_options: &[&str]) -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "this installs only on Linux: see docs/c.md");
    let build = cmd!(sh, "cargo rustc --locked --package batchnorm-c --lib {cargo_options...}");
    let output = build.args(["--message-format=json", "--", "--print=native-static-libs"]);
    let output = output.ignore_status().read()?;
    let messages = output.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let texts = |key| messages.iter().filter_map(move |message| message["message"][key].as_str());
    let succeeded = messages.last().is_some_and(|last| last["success"] == true);
    ensure!(succeeded, "the build failed:\n{}", String::from_iter(texts("rendered")));

    let is_ours = |message: &&Value| {
        message["reason"] == "compiler-artifact" && message["target"]["name"] == "batchnorm_c"
    };
    let artifact = messages.iter().find(is_ours).context("Cargo built no library")?;
    let built = Path::new(artifact["filenames"][0].as_str().context("Cargo named no file")?);
    let (_, version) = artifact["package_id"].as_str().and_then(|id| id.rsplit_once('#')).unzip();
    let version = version.context("Cargo named no version")?;
    let (abi, _) = version.rsplit_once('.').context("the version has no parts")?;
    let libraries = texts("message").find_map(|text| text.strip_prefix("native-static-libs: "));
    let libraries = libraries.context("rustc did not say what the static library needs")?;

    // `install` makes new files, so programs that have the old library open keep running.
    let (shared, archive) = (built.with_extension("so"), built.with_extension("a"));
    cmd!(sh, "install -D {shared} {prefix}/lib/libbatchnorm.so.{abi}").run()?;
    cmd!(sh, "ln -sf libbatchnorm.so.{abi} {prefix}/lib/libbatchnorm.so").run()?;
    cmd!(sh, "install -m 644 {archive} {prefix}/lib/libbatchnorm.a").run()?;
    cmd!(sh, "install -m 644 -Dt {prefix}/include {PACKAGE}/include/batchnorm.h").run()?;
    for (name, folder) in TEMPLATES {
        let text = sh.read_file(Path::new(PACKAGE).join("install").join(name))?;
        let text = text.replace("@VERSION@", version).replace("@ABI@", abi);
        sh.write_file(prefix.join(folder).join(name), text.replace("@STATIC_LIBS@", libraries))?;
    }
    Ok(())
}

/// Installs into a temporary folder, and builds and runs the examples there: the C one through
/// pkg-config, and the C++ one through CMake, with each kind of library.
pub(crate) fn check(project: &Shell) -> Result<()> {
    let (sh, folder) = (Shell::new()?, tempfile::tempdir()?);
    let (folder, prefix) = (folder.path(), folder.path().join("prefix"));
    // With debug assertions it has only its generic kernels, which compile several times faster.
    let quick = "--config=profile.dev.package.batchnorm-cpu.debug-assertions=true";
    install(project, &prefix, &[quick])?;
    cmd!(project, "cp -r {PACKAGE}/examples/. {folder}").run()?;
    let tools = conda::prefix_of_all(
        project,
        "c-tools",
        &["dlpack ==1.3", "pkg-config"].map(String::from),
    )?;
    let (pkg_config, cmake) =
        (tools.join("bin/pkg-config"), python::with(project, &["cmake"])?.with_file_name("cmake"));

    sh.change_dir(folder);
    sh.set_var("CPATH", tools.join("include"));
    sh.set_var("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig"));
    let strict = "-Wall -Wextra -Wpedantic -Werror";
    let flags = format!("{strict} {}", cmd!(sh, "{pkg_config} --cflags --libs batchnorm").read()?);
    let flags = flags.split_whitespace();
    cmd!(sh, "cc -std=c99 train.c {flags...} -lm -o train").run()?;
    cmd!(sh, "./train").env("LD_LIBRARY_PATH", prefix.join("lib")).run()?;

    cmd!(sh, "{cmake} -S cpp -B build -DCMAKE_PREFIX_PATH={prefix}")
        .env("CXXFLAGS", strict)
        .run()?;
    cmd!(sh, "{cmake} --build build --parallel").run()?;
    cmd!(sh, "build/train").run()?;
    sh.remove_path(prefix)?;
    Ok(cmd!(sh, "build/train_static").run()?)
}
