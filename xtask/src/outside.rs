//! `cargo xtask outside`: the project as someone gets it who has no checkout.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::{features, python, pytorch};

/// Installs the last commit in each way that users can, in a temporary folder, and runs it there.
#[derive(clap::Args, Default)]
pub(crate) struct Outside {
    /// Do only these.
    routes: Vec<Route>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Route {
    /// The README's program, from a git URL.
    Git,
    /// The README's program, the doctests and the docs, from the packaged crates.
    Crates,
    /// The examples of the manual's candle page, from a git URL.
    Candle,
    /// Those of its burn page.
    Burn,
    /// A PyTorch training step, from a wheel that is built from the source distribution.
    Wheel,
    /// The same, from `pip install` of a git URL.
    Pip,
}

impl Outside {
    pub(crate) fn run(&self, sh: &Shell) -> Result<()> {
        // Cargo keeps what it unpacks and builds of a version by its path, so this must be new.
        let folder = tempfile::tempdir()?;
        let user = User::new(sh, folder.path())?;
        let all = <Route as clap::ValueEnum>::value_variants();
        for route in if self.routes.is_empty() { all } else { &self.routes } {
            match route {
                Route::Git => user.depend_on_git()?,
                Route::Crates => user.depend_on_crates()?,
                Route::Candle => {
                    user.run_page("candle", &["candle-core@0.11", "candle-nn@0.11"])?
                }
                Route::Burn => user.run_page("burn", &["burn@0.22"])?,
                Route::Wheel => user.install(user.build_wheel()?)?,
                Route::Pip => {
                    user.install(format!("git+{}#subdirectory={}", user.url(), pytorch::PACKAGE))?
                }
            }
        }
        Ok(())
    }
}

struct User<'a> {
    /// Runs in the checkout.
    project: &'a Shell,
    /// Runs in the user's folder, beyond the checkout's Cargo configuration.
    sh: Shell,
    clone: PathBuf,
    target: PathBuf,
}

impl<'a> User<'a> {
    fn new(project: &'a Shell, folder: &Path) -> Result<Self> {
        let (sh, clone, target) = (Shell::new()?, folder.join("clone"), folder.join("target"));
        cmd!(project, "git -c advice.detachedHead=false clone --quiet . {clone}").run()?;
        sh.change_dir(folder);
        sh.set_var("CARGO_TARGET_DIR", &target);
        sh.set_var("CARGO_PROFILE_DEV_DEBUG", "false");
        sh.set_var("CARGO_INCREMENTAL", "0");
        Ok(Self { project, sh, clone, target })
    }

    fn url(&self) -> String {
        format!("file://{}", self.clone.display())
    }

    fn depend_on_git(&self) -> Result<()> {
        self.run_readme("from-git", &["batchnorm", "--git", &self.url()])
    }

    fn depend_on_crates(&self) -> Result<()> {
        let (sh, workspace) = (&self.sh, self.sh.create_dir("packages")?);
        let _clone = sh.push_dir(&self.clone);
        let mut packages = features::packages(sh)?;
        packages.retain(|package| package["publish"].is_null());
        let names = packages.iter().filter_map(|package| package["name"].as_str());
        cmd!(sh, "cargo package --locked")
            .args(names.flat_map(|name| ["--package", name]))
            .run()?;

        // A workspace of the unpacked crates, which stand in for the registry's.
        let _workspace = sh.push_dir(workspace);
        let (mut members, mut patches) = (Vec::new(), String::new());
        for package in &packages {
            let name = self.unpack(package)?;
            patches += &format!("{name} = {{ path = '{name}' }}\n");
            members.push(name);
        }
        let manifest = format!("[workspace]\nresolver = '3'\nmembers = {members:?}\n");
        sh.write_file("Cargo.toml", format!("{manifest}[patch.crates-io]\n{patches}"))?;
        self.run_readme("from-crates", &["batchnorm", "--path", "../batchnorm"])?;
        cmd!(sh, "cargo test --quiet --package batchnorm --doc").run()?;

        // As on docs.rs, the variable keeps oneDNN from being looked for or built.
        let features = features::facade_features(self.project)?.join(",");
        let doc = cmd!(sh, "cargo doc --package batchnorm --features {features} --no-deps");
        Ok(doc.env("DOCS_RS", "1").env("RUSTDOCFLAGS", "-D warnings").run()?)
    }

    /// Unpacks a crate into a folder of its name, and returns that.
    fn unpack<'p>(&self, package: &'p Value) -> Result<&'p str> {
        let text = |key| package[key].as_str().context(format!("{} has no {key}", package["name"]));
        let (sh, name) = (&self.sh, text("name")?);
        for key in ["description", "documentation", "license", "readme"] {
            text(key)?;
        }
        let archive = self.target.join(format!("package/{name}-{}.crate", text("version")?));
        sh.create_dir(name)?;
        cmd!(sh, "tar -xzf {archive} --strip-components 1 -C {name}").quiet().run()?;
        for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
            let packaged = sh.read_file(Path::new(name).join(licence))?;
            ensure!(packaged == sh.read_file(self.clone.join(licence))?, "{name} lacks {licence}");
        }
        Ok(name)
    }

    /// Runs the README's program in a new package. `dependency` goes to `cargo add`.
    fn run_readme(&self, name: &str, dependency: &[&str]) -> Result<()> {
        let (sh, readme) = (&self.sh, self.sh.read_file(self.clone.join("README.md"))?);
        let program = readme.split("```").find_map(|block| block.strip_prefix("rust\n"));
        cmd!(sh, "cargo new --quiet --vcs none {name}").run()?;
        let _package = sh.push_dir(name);
        sh.write_file("src/main.rs", program.context("the README has no program")?)?;
        cmd!(sh, "cargo add --quiet {dependency...}").run()?;
        let output = cmd!(sh, "cargo run --quiet").read()?;
        // Channel 0 has mean 11263.5 and deviation 7045.0, and starts with 0.
        ensure!(output.starts_with("y[0] = -1.598"), "the README's program printed `{output}`");
        Ok(())
    }

    /// Runs the examples of a framework's page in a new package that depends on its `crates`.
    fn run_page(&self, framework: &str, crates: &[&str]) -> Result<()> {
        let (sh, url) = (&self.sh, self.url());
        cmd!(sh, "cargo new --quiet --vcs none --lib in-{framework}").run()?;
        let _package = sh.push_dir(format!("in-{framework}"));
        let page = self.clone.join(format!("docs/{framework}.md"));
        sh.write_file("src/lib.rs", format!("#![doc = include_str!({page:?})]"))?;
        cmd!(sh, "cargo add --quiet {crates...}").run()?;
        cmd!(sh, "cargo add --quiet batchnorm-{framework} --git {url}").run()?;
        Ok(cmd!(sh, "cargo test --quiet --doc").run()?)
    }

    fn build_wheel(&self) -> Result<PathBuf> {
        let (sh, python) = (&self.sh, python::with(self.project, &["build"])?);
        let source = self.clone.join(pytorch::PACKAGE);
        cmd!(sh, "{python} -m build --outdir dist {source}").run()?;
        let is_wheel = |file: &PathBuf| file.extension().is_some_and(|it| it == "whl");
        sh.read_dir("dist")?.into_iter().find(is_wheel).context("no wheel was built")
    }

    /// Installs the Python package into a new environment, and trains with it there.
    fn install(&self, requirement: impl AsRef<OsStr>) -> Result<()> {
        let (sh, cached) = (&self.sh, python::with(self.project, &[pytorch::REQUIREMENTS])?);
        let folder = tempfile::tempdir()?;
        let python = python::environment(sh, folder.path())?;
        // PyTorch takes gigabytes, so the new environment borrows it.
        let print_site = "import sysconfig; print(sysconfig.get_path('purelib'))";
        let _site = sh.push_env("PYTHONPATH", cmd!(sh, "{cached} -c {print_site}").read()?);
        cmd!(sh, "{python} -m pip install --quiet {requirement}").run()?;
        let script = self.clone.join("xtask/src/training_step.py");
        Ok(cmd!(sh, "{python} {script}").run()?)
    }
}
