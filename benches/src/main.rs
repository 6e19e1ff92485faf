//! `cargo xtask bench`. Each module uses only those above it:
//!
//! 1. [`rows`] lists what is timed, and [`timing`] is the one timing loop.
//! 2. A [`job`] gives rows their buffers and data, in memory that all processes share.
//! 3. The [`contenders`] run jobs.
//! 4. The [`report`] saves, prints and draws their times.
//! 5. The [`harness`] starts a process for each contender, checks what it writes, and times them
//!    in turn.

mod contenders;
mod harness;
mod job;
mod report;
mod rows;
mod timing;

use std::num::NonZeroUsize;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Parser, Subcommand, ValueEnum};
use itertools::Itertools;
use regex_lite::Regex;

use crate::contenders::{Contender, KEEP_MEMORY, Lineup, ON_REQUEST, Program, Role};
use crate::harness::{Contest, Coverage, Launch};
use crate::job::Job;
use crate::report::text::{self, Extent};
use crate::report::{Record, Run, chart};
use crate::rows::suite::{self, Sizes};
use crate::rows::sweep::Sweep;
use crate::rows::{Pair, extras};

/// What limits this library, oneDNN and PyTorch to AVX2.
const AVX2: [(&str, &str); 3] =
    [("BATCHNORM_ISA", "avx2"), ("ONEDNN_MAX_CPU_ISA", "AVX2"), ("ATEN_CPU_CAPABILITY", "avx2")];

/// Times batchnorm beside its peers and the floor. Nothing else should run meanwhile.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", group = ArgGroup::new("rows"))]
struct Options {
    /// Where the rows run. A GPU takes the suite's gpu_n for N, and has no chain.
    #[arg(long, default_value = "cpu", value_parser = ["cpu", "cuda", "emulator"])]
    #[arg(conflicts_with_all = ["through", "interfaces", "overhead", "statistics"])]
    device: String,
    /// Take the shapes from this file in place of benches/suite.tsv.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["sweep", "extras", "interfaces", "overhead"])]
    suite: Option<PathBuf>,
    /// Run random irregular problems, each beside a regular one, and list the cliffs.
    #[arg(long, group = "rows")]
    sweep: bool,
    /// Run the kinds of call that the suite leaves out, each beside a plain one.
    #[arg(long, group = "rows")]
    extras: bool,
    /// Run synchronised, masked and recalibrating calls, each beside a plain one.
    #[arg(long, group = "rows")]
    statistics: bool,
    /// Run our layer in a framework, beside that framework's own.
    #[arg(long, value_name = "FRAMEWORK", group = "rows", value_parser = ["candle", "python"])]
    through: Option<String>,
    /// Run each feature through `Op`, the layer, candle and Python.
    #[arg(long, group = "rows")]
    interfaces: bool,
    /// Run tiny calls on one thread, through the facade and directly.
    #[arg(long, group = "rows")]
    overhead: bool,
    /// Time nothing: report and draw the run that --json saved here.
    #[arg(long, value_name = "FILE", group = "rows")]
    load: Option<PathBuf>,

    /// Save the rows here as they come, and everything else beside it as NAME.rest.json.
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Draw an SVG of each contender's speed, by group.
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Leave the table of all rows out of the report.
    #[arg(long)]
    summary: bool,

    /// Run only what has a matching name, such as "resnet50 32x64x56x56 relu channels_last bf16
    /// backward" or "chain resnet50 channels_first f32".
    #[arg(long, short, value_name = "REGEX", default_value = "", hide_default_value = true)]
    filter: Regex,
    /// Leave out the ResNet-50 chain, which needs 10 GB of memory.
    #[arg(long)]
    no_chain: bool,
    /// Who runs [default: all but torch_compile and cudnn_graph; where rows have a plain one, ours].
    #[arg(long, short, value_name = "NAMES", value_delimiter = ',')]
    contenders: Vec<String>,
    /// Add torch.compile; on the CPU, on the resnet50 rows with no epilogue. It takes many minutes.
    #[arg(long)]
    torch_compile: bool,
    /// Limit every contender but the floor to these instructions.
    #[arg(long, value_parser = ["avx2"])]
    isa: Option<String>,
    /// Make glibc keep freed memory, so that no contender's page faults are timed.
    #[arg(long)]
    keep_memory: bool,
    /// How many turns each contender has on each row.
    #[arg(long, short, default_value = "3")]
    rounds: NonZeroUsize,
    /// How long a turn lasts, in milliseconds, unless two calls take longer.
    #[arg(long, value_name = "MS", default_value_t = 15)]
    turn: u64,
    /// Which channels of each output are compared with the reference.
    #[arg(long, default_value = "sample")]
    check: Coverage,
    /// The interpreter that has PyTorch [default: the one in the project's cache folder].
    #[arg(long, value_name = "FILE")]
    python: Option<PathBuf>,

    /// Only print the Python classes that these options run.
    #[arg(long, hide = true)]
    classes: bool,
    #[command(flatten)]
    problems: Sweep,
    #[command(subcommand)]
    internal: Option<Internal>,
}

#[derive(Subcommand)]
enum Internal {
    /// Be a contender's process.
    #[command(hide = true)]
    Contender { name: String, lineup: Lineup, arena: RawFd },
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(Internal::Contender { name, lineup, arena }) = options.internal {
        lineup.open()?;
        return harness::serve(lineup.contender(&name)?, arena);
    }
    if options.classes {
        for contender in options.contenders()? {
            if let (Program::Python(class), None) = (contender.program, &options.load) {
                println!("{class}");
            }
        }
        return Ok(());
    }
    let run = match &options.load {
        Some(path) => Run::load(path, options.lineup())?,
        None => options.time()?,
    };
    // One output that cannot be written must not lose the other.
    let extent = if options.summary { Extent::Summaries } else { Extent::All };
    let reported = text::write(&run, extent, std::io::stdout().lock());
    options.chart.as_ref().map_or(Ok(()), |path| chart::draw(&run, path))?;
    Ok(reported?)
}

impl Options {
    fn lineup(&self) -> Lineup {
        match self.through.as_ref().unwrap_or(&self.device) {
            _ if self.interfaces => Lineup::Interfaces,
            _ if self.overhead => Lineup::Overhead,
            name => Lineup::from_str(name, false).expect("the options take only these names"),
        }
    }

    fn contenders(&self) -> Result<Vec<Contender>> {
        self.contenders.iter().try_for_each(|name| self.lineup().contender(name).map(drop))?;
        let is_chosen = |contender: &Contender| match contender.name {
            name if self.contenders.iter().any(|chosen| chosen == name) => true,
            name if ON_REQUEST.contains(&name) => self.torch_compile && name == ON_REQUEST[0],
            _ if self.sweep || self.extras || self.statistics => {
                self.contenders.is_empty() && contender.role == Role::Ours
            }
            _ => self.contenders.is_empty(),
        };
        Ok(self.lineup().contenders().into_iter().filter(is_chosen).collect())
    }

    /// The rows, not yet timed, and the chains.
    fn rows(&self) -> Result<(Vec<Record>, Vec<Job>)> {
        let lineup = self.lineup();
        let sizes = if lineup.is_on_gpu() { Sizes::Gpu } else { Sizes::Cpu };
        let (suite, mut chains) = (suite::read(self.suite.as_deref(), sizes)?, Vec::new());
        let (rows, pairs) = match lineup {
            _ if self.sweep => (Vec::new(), self.problems.pairs()),
            _ if self.extras => (Vec::new(), extras::variations()),
            _ if self.statistics => (Vec::new(), extras::statistics(suite)),
            Lineup::Candle => (extras::for_candle(suite), Vec::new()),
            Lineup::Python => (extras::whole_layers(suite), Vec::new()),
            Lineup::Interfaces => (extras::features(), Vec::new()),
            Lineup::Overhead => (extras::tiny(), Vec::new()),
            Lineup::Cpu if !self.no_chain => {
                chains = suite::chains(&suite).iter().map(|it| Job::chain(it)).try_collect()?;
                (suite, Vec::new())
            }
            _ => (suite, Vec::new()),
        };
        chains.retain(|chain| self.filter.is_match(&chain.name));
        let is_kept = |row: &rows::Row| self.filter.is_match(&row.to_string());
        let record = |row, beside| Record { row, times: Default::default(), beside };
        let mut records = rows.into_iter().filter(is_kept).map(|it| record(it, None)).collect_vec();
        for Pair { plain, varied } in pairs.into_iter().filter(|pair| is_kept(&pair.varied)) {
            // Each plain row is timed anew, so that the machine has little time to drift.
            let index = records.len();
            records.extend([record(plain, None), record(varied, Some(index))]);
        }
        Ok((records, chains))
    }

    fn time(&self) -> Result<Run> {
        let (lineup, contenders, (records, chains)) =
            (self.lineup(), self.contenders()?, self.rows()?);
        let job = if lineup.is_on_gpu() { Job::on_gpu } else { Job::row };
        let jobs = records.iter().map(|record| job(&record.row)).chain(chains.into_iter().map(Ok));
        let jobs: Vec<_> = jobs.try_collect()?;
        ensure!(!jobs.is_empty(), "no row has a name that matches `{}`", self.filter);

        let (machine, rounds, turn) = (lineup.open()?, self.rounds.get(), self.turn);
        let setting = format!("{machine}; the median of {rounds} turns of {turn} ms.");
        let mut run = Run { setting, lineup, isa: self.isa.clone(), ..Run::default() };
        let save = |run: &Run| self.json.as_ref().map_or(Ok(()), |path| run.save(path));
        lineup.compile(&jobs)?;

        let cached = || Some(dirs::cache_dir()?.join("batchnorm/python/bin/python"));
        let python = self.python.clone().or_else(cached).context("give --python")?;
        let mut environment = Vec::from_iter(self.isa.iter().flat_map(|_| AVX2));
        environment.extend(KEEP_MEMORY.into_iter().filter(|_| self.keep_memory));
        let (launch, turn) = (Launch { lineup, python, environment }, Duration::from_millis(turn));
        let mut records = records.into_iter();
        Contest { contenders, launch, rounds, turn, coverage: self.check }.run(
            &jobs,
            |job, times| {
                match records.next() {
                    Some(record) => run.records.push(Record { times, ..record }),
                    None => run.chains.push((job.name.clone(), times)),
                }
                save(&run)
            },
        )?;
        Ok(run)
    }
}
