//! The project's own commands. Each has a module, with its arguments and a `run`.

mod bench;
mod burn;
mod c;
mod candle;
mod conda;
mod examples;
mod features;
mod gpu;
mod machines;
mod onednn;
mod outside;
mod paths;
mod python;
mod pytorch;
mod stress;
mod test;

use clap::Parser;
use xshell::Shell;

/// Tests and measures the workspace, fetching what that needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    Test(test::Test),
    TestGpu(gpu::TestGpu),
    Bench(bench::Bench),
    BenchTorch(pytorch::Bench),
    InstallC(c::Install),
    Onednn(onednn::OneDnn),
    Outside(outside::Outside),
}

fn main() -> anyhow::Result<()> {
    let command = Command::parse();
    let sh = Shell::new()?;
    sh.change_dir(paths::workspace()?);
    match command {
        Command::Test(test) => test.run(&sh),
        Command::TestGpu(test) => test.run(&sh),
        Command::Bench(bench) => bench.run(&sh),
        Command::BenchTorch(bench) => bench.run(&sh),
        Command::InstallC(install) => install.run(&sh),
        Command::Onednn(onednn) => onednn.run(&sh),
        Command::Outside(outside) => outside.run(&sh),
    }
}
