//! The facade's examples. Two need another program: PyTorch, and MPI's launcher.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{python, pytorch};

/// The feature that turns on the MPI tests, if they can be built and run here.
pub(crate) fn mpi_feature(sh: &Shell) -> Option<&'static str> {
    let version = |program| cmd!(sh, "{program} --version").quiet().ignore_stderr().read();
    let is_open_mpi = version("mpirun").is_ok_and(|version| version.contains("Open MPI"));
    (is_open_mpi && version("mpicc").is_ok()).then_some("batchnorm/mpi")
}

/// Builds them with the arguments of the other tests, which compiles nothing anew, and runs them.
pub(crate) fn check(sh: &Shell, cargo_arguments: &[&str]) -> Result<()> {
    cmd!(sh, "cargo build {cargo_arguments...} --examples").run()?;
    let examples = std::env::current_exe()?.with_file_name("examples");
    sh.cmd(examples.join("quickstart")).run()?;

    let (python, fold) =
        (python::with(sh, &[pytorch::REQUIREMENTS])?, examples.join("fold_resnet"));
    cmd!(sh, "{python} crates/batchnorm/tests/standalone/pytorch.py {fold}").run()?;

    if mpi_feature(sh).is_none() {
        println!("SKIPPED: the MPI tests, because Open MPI's mpirun and mpicc are not on the PATH");
        return Ok(());
    }
    let synchronized = examples.join("synchronized");
    let options = "-n 3 --oversubscribe --allow-run-as-root --mca pml ob1 --mca btl self,tcp \
        --mca btl_tcp_if_include 127.0.0.1/8 --mca oob_tcp_if_include 127.0.0.1/8";
    let options = options.split_whitespace();
    let output = cmd!(sh, "mpirun {options...} {synchronized}").read()?;
    let results: Vec<_> = output.lines().filter_map(|line| Some(line.split_once(':')?.1)).collect();
    let agree = matches!(results[..], [a, b, c] if a == b && b == c && !a.contains("NaN"));
    ensure!(agree, "the three ranks should print the same numbers:\n{output}");
    Ok(())
}
