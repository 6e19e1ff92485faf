//! The command line of `cargo xtask bench`.

use std::num::NonZeroUsize;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use batchnorm_bench::contenders::{self, Contender, Device, Program, Role};
use batchnorm_bench::job::Job;
use batchnorm_bench::overhead::Overhead;
use batchnorm_bench::results::{Record, Rest, Run};
use batchnorm_bench::rounds::Contest;
use batchnorm_bench::row::{Pair, Row};
use batchnorm_bench::sweep::Sweep;
use batchnorm_bench::timing::Budget;
use batchnorm_bench::worker::{self, IsaLimit, Launch};
use batchnorm_bench::{chart, check::Coverage, extras, report, statistics, suite};
use clap::builder::PossibleValuesParser;
use clap::{ArgGroup, Parser, Subcommand};
use itertools::Itertools;
use regex_lite::Regex;

/// Times batchnorm beside its peers and the floor. Nothing else should run meanwhile.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", group = ArgGroup::new("rows"))]
struct Options {
    /// Where the rows run. A GPU takes the suite's gpu_n for N, and has no chain.
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// Run this suite in place of benches/suite.tsv.
    #[arg(long, value_name = "FILE", group = "rows")]
    suite: Option<PathBuf>,
    /// Run random irregular problems, each beside a regular one, and list the cliffs.
    #[arg(long, group = "rows")]
    sweep: bool,
    /// Run the kinds of call that the suite leaves out, each beside a plain one.
    #[arg(long, group = "rows")]
    extras: bool,
    /// Time synchronised, masked and recalibrating calls beside plain ones, in this process.
    #[arg(long, group = "rows", conflicts_with_all = ["json", "chart", "contenders", "isa", "device"])]
    statistics: bool,
    /// Time nothing: report and draw the run that --json saved here.
    #[arg(long, value_name = "FILE", group = "rows")]
    load: Option<PathBuf>,

    /// Save the rows here, and everything else beside it as NAME.rest.json.
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Draw an SVG of each contender's speed, by group.
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,

    /// Run only what has a matching name, such as "resnet50 32x64x56x56 relu channels_last bf16
    /// backward" or "chain resnet50 channels_first f32".
    #[arg(long, short, value_name = "REGEX", default_value = "", hide_default_value = true)]
    filter: Regex,
    /// Leave out the ResNet-50 chain, which needs 10 GB of memory.
    #[arg(long)]
    no_chain: bool,
    /// Who runs [default: all but torch_compile; in a sweep, ours].
    #[arg(long, short, value_name = "NAMES", value_delimiter = ',', value_parser = contender())]
    contenders: Vec<String>,
    /// Add torch.compile, on the resnet50 rows with no epilogue. Compiling takes many minutes.
    #[arg(long)]
    torch_compile: bool,
    /// Limit every contender but the floor to these instructions.
    #[arg(long)]
    isa: Option<IsaLimit>,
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

    /// Only print the names of the files in xtask/requirements that these options need.
    #[arg(long, hide = true)]
    requirements: bool,
    #[command(flatten)]
    problems: Sweep,
    #[command(subcommand)]
    internal: Option<Internal>,
}

#[derive(Subcommand)]
enum Internal {
    /// Be a contender's process.
    #[command(hide = true)]
    Worker {
        #[arg(value_parser = contender())]
        contender: String,
        inputs: RawFd,
        outputs: RawFd,
    },
}

fn contender() -> PossibleValuesParser {
    let all = [Device::Cpu, Device::Cuda].into_iter().flat_map(Device::contenders);
    PossibleValuesParser::new(all.map(|contender| contender.name).unique())
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(Internal::Worker { contender, inputs, outputs }) = &options.internal {
        return worker::serve(options.device.contender(contender)?, [*inputs, *outputs]);
    }
    options.contenders.iter().try_for_each(|name| options.device.contender(name).map(drop))?;
    if options.requirements {
        for contender in options.contenders() {
            if let Program::Python { requirements, .. } = contender.program {
                println!("{requirements}");
            }
        }
        return Ok(());
    }
    if options.statistics {
        let mut rows = suite::standard();
        rows.retain(|row| options.filter.is_match(&row.to_string()));
        let budget = Budget::new(Duration::from_millis(options.turn));
        return statistics::run(rows, budget, options.rounds.get());
    }
    let run = match &options.load {
        Some(path) => Run::load(path)?,
        None if options.sweep => options.time_pairs(options.problems.pairs())?,
        None if options.extras => options.time_pairs(extras::pairs())?,
        None => options.time_suite()?,
    };
    // One output that cannot be written must not lose the others: they took minutes.
    let reported = report::write(&run, std::io::stdout().lock());
    let saved = options.json.as_ref().map_or(Ok(()), |path| run.save(path));
    let drawn = options.chart.as_ref().map_or(Ok(()), |path| chart::draw(&run, path));
    saved.and(drawn).and(reported.map_err(Into::into))
}

impl Options {
    fn contenders(&self) -> Vec<&'static Contender> {
        let is_chosen = |contender: &&Contender| match contender.name {
            _ if self.load.is_some() || self.statistics => false,
            name if self.contenders.iter().any(|chosen| chosen == name) => true,
            contenders::TORCH_COMPILE => self.torch_compile,
            _ => self.contenders.is_empty() && (!self.sweep || contender.role == Role::Ours),
        };
        self.device.contenders().iter().filter(is_chosen).collect()
    }

    fn time_suite(&self) -> Result<Run> {
        let device = self.device;
        let mut rows = match &self.suite {
            Some(path) => suite::read(path, device)?,
            None => suite::standard_on(device),
        };
        let mut chains: Vec<_> =
            suite::chains(&rows).iter().map(|it| Job::chain(it)).try_collect()?;
        chains.retain(|chain| {
            !self.no_chain && device == Device::Cpu && self.filter.is_match(&chain.name())
        });
        rows.retain(|row| self.filter.is_match(&row.to_string()));
        let overhead = rows.iter().find(|row| Overhead::is_measured_on(row, device));
        let overhead = overhead.map(|row| Overhead::measure(row, device)).transpose()?;
        let run = self.time(rows, chains)?;
        Ok(Run { rest: Rest { overhead, ..run.rest }, ..run })
    }

    fn time_pairs(&self, mut pairs: Vec<Pair>) -> Result<Run> {
        pairs.retain(|pair| self.filter.is_match(&pair.varied.to_string()));
        let mut rows = Vec::new();
        let mut index_of = |row: Row| {
            rows.iter().position(|known| *known == row).unwrap_or_else(|| {
                rows.push(row);
                rows.len() - 1
            })
        };
        let pairs = pairs.into_iter().map(|it| (index_of(it.plain), index_of(it.varied))).collect();
        let run = self.time(rows, Vec::new())?;
        Ok(Run { rest: Rest { pairs, ..run.rest }, ..run })
    }

    fn time(&self, rows: Vec<Row>, chains: Vec<Job>) -> Result<Run> {
        let chain_names = chains.iter().map(Job::name).collect_vec();
        let jobs: Vec<_> =
            rows.iter().map(Job::row).chain(chains.into_iter().map(Ok)).try_collect()?;
        ensure!(!jobs.is_empty(), "no row has a name that matches `{}`", self.filter);
        let (device, machine) = (self.device, self.device.describe()?);
        let cached = || Some(dirs::cache_dir()?.join("batchnorm/python/bin/python"));
        let python = self.python.clone().or_else(cached).context("give --python")?;
        let contest = Contest {
            contenders: self.contenders(),
            launch: Launch { python, isa: self.isa, device },
            rounds: self.rounds.get(),
            turn: Duration::from_millis(self.turn),
            coverage: self.check,
        };
        let mut times = contest.run(&jobs)?;
        let chains = chain_names.into_iter().zip(times.split_off(rows.len())).collect();
        let records = rows.into_iter().zip(times).map(|(row, times)| Record { row, times });
        let (rounds, turn) = (self.rounds, self.turn);
        let setting = format!("{machine}; the median of {rounds} turns of {turn} ms.");
        let rest = Rest { setting, device, isa: self.isa, chains, ..Rest::default() };
        Ok(Run { records: records.collect(), rest })
    }
}
