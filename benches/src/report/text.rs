//! A run as text: the rows, and then the summaries.

use std::io::{Result, Write};

use itertools::Itertools;
use tabwriter::TabWriter;

use super::results::{Record, Run, Times, geometric_mean};
use super::targets::{self, Bound};
use crate::contenders::Lineup;
use crate::rows::Row;

/// How many of the worst rows are listed.
const WORST: usize = 12;

/// A varied row is a cliff if a byte takes this many times as long as in its plain row. In smaller
/// tensors or shorter channels than these, the cost of a call or of a channel is bound to show.
const CLIFF: f64 = 2.0;
const CLIFF_MIN_BYTES: usize = 256 << 10;
const CLIFF_MIN_VALUES: usize = 256;

/// How much a report has.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Extent {
    All,
    Summaries,
}

pub(crate) fn write(run: &Run, extent: Extent, out: impl Write) -> Result<()> {
    let mut report = Report { run, contenders: run.contenders(), out: TabWriter::new(out) };
    let legend = "Times are in µs. A ratio is the fastest peer's time over ours.";
    writeln!(report.out, "{}", format!("{}\n{legend}", run.setting).trim_start())?;
    if extent == Extent::All {
        report.rows("Row", &run.records)?;
    }
    report.times("Chain", run.chains.iter().map(|(name, times)| (name.clone(), times)))?;
    if run.pairs().next().is_some() {
        report.pairs(extent)?;
    } else if !matches!(run.lineup, Lineup::Interfaces | Lineup::Overhead) {
        report.means("Training", Row::is_training)?;
        report.means("Inference", |row| !row.is_training())?;
        report.worst("Worst row against its fastest peer", |it| it.times.ratio())?;
        report.worst("Worst inference row over 1 MB against the floor", |it| {
            it.times
                .ratio_to("floor")
                .filter(|_| !it.row.is_training() && targets::is_large(&it.row))
        })?;
    }
    report.targets()?;
    let remarks = run.records.iter().flat_map(|Record { row, times, .. }| {
        times.remarks.iter().map(move |remark| format!("{row}: {remark}"))
    });
    report.table("Remarks", remarks)?;
    report.out.flush()
}

struct Report<'a, W: Write> {
    run: &'a Run,
    contenders: Vec<&'a str>,
    out: TabWriter<W>,
}

/// A number with about three digits, or a dash.
fn cell(value: Option<f64>) -> String {
    let decimals = |value| usize::from(value < 10.0) + usize::from(value < 100.0);
    value.map_or("-".into(), |value| format!("{value:.0$}", decimals(value)))
}

impl<'a, W: Write> Report<'a, W> {
    /// A table with no lines is left out.
    fn table(&mut self, header: &str, mut lines: impl Iterator<Item = String>) -> Result<()> {
        let lines = lines.join("\n");
        if lines.is_empty() { Ok(()) } else { writeln!(self.out, "\n{header}\n{lines}") }
    }

    fn times(&mut self, title: &str, all: impl Iterator<Item = (String, &'a Times)>) -> Result<()> {
        let names = self.contenders.clone();
        let line = |(name, times): (String, &Times)| {
            let figures = names.iter().map(|name| times.of(name));
            let cells = figures.chain([times.ratio(), times.over_floor()]).map(cell).join("\t");
            // PyTorch's version and the floor's way are in the JSON file.
            let kernels = times.implementations.iter();
            let kernels = kernels.filter(|it| it.0 != "floor" && !it.1.starts_with("PyTorch"));
            format!(
                "{name}\t{cells}\t{}",
                kernels.map(|(who, it)| format!("{who}: {it}")).join("; ")
            )
        };
        let header = format!("{title}\t{}\tratio\tover floor\timplementations", names.join("\t"));
        self.table(&header, all.map(line))
    }

    fn rows(&mut self, title: &str, records: impl IntoIterator<Item = &'a Record>) -> Result<()> {
        self.times(title, records.into_iter().map(|record| (record.row.to_string(), &record.times)))
    }

    fn worst(&mut self, title: &str, figure: fn(&Record) -> Option<f64>) -> Result<()> {
        let rated = self.run.records.iter().filter_map(|record| Some((figure(record)?, record)));
        let worst = rated.k_smallest_by(WORST, |(a, _), (b, _)| a.total_cmp(b));
        self.rows(title, worst.map(|(_, record)| record))
    }

    /// The geometric means of these rows: in all, and by each of their properties.
    fn means(&mut self, title: &str, keep: fn(&Row) -> bool) -> Result<()> {
        let properties: [fn(&Row) -> String; 7] = [
            |_| "all".into(),
            |row| row.pass.to_string(),
            |row| row.group.clone(),
            |row| row.layout.to_string(),
            |row| row.dtype.to_string(),
            |row| format!("{} {}", row.layout, row.dtype),
            |row| format!("epilogue {}", row.epilogue),
        ];
        let records = || self.run.records.iter().filter(|record| keep(&record.row));
        let peers = self.contenders.iter().filter(|&&it| it != "ours" && it != "floor");
        let mut lines = Vec::new();
        for property in properties {
            for value in records().map(|record| property(&record.row)).unique() {
                let part = || records().filter(|it| property(&it.row) == value).map(|it| &it.times);
                let mean = |figure: &dyn Fn(&Times) -> _| geometric_mean(part().filter_map(figure));
                let to_each = peers.clone().map(|peer| mean(&|times| times.ratio_to(peer)));
                let means =
                    [mean(&Times::ratio), mean(&Times::over_floor)].into_iter().chain(to_each);
                lines.push(format!("{value}\t{}\t{}", part().count(), means.map(cell).join("\t")));
            }
        }
        let to_each = peers.map(|peer| format!("\tto {peer}")).join("");
        let header = format!("{title}, geometric means\trows\tratio\tover floor{to_each}");
        self.table(&header, lines.into_iter())
    }

    /// Those that the run has rows for.
    fn targets(&mut self) -> Result<()> {
        let lines = targets::of(self.run).into_iter().filter_map(|target| {
            let (name, rows, figure) = (target.name, target.figures.len(), target.measured()?);
            let (is_met, bound) = match target.bound {
                Bound::AtLeast(bound) => (figure >= bound, format!("≥ {bound}")),
                Bound::AtMost(bound) => (figure <= bound, format!("≤ {bound}")),
            };
            let verdict = if is_met { "met" } else { "MISSED" };
            Some(format!("{name}\t{rows}\t{figure:.3}\t{bound}\t{verdict}"))
        });
        self.table("Target\trows\tmeasured\tbound\tverdict", lines)
    }

    /// Each varied row's time per byte over its plain row's, the worst last.
    fn pairs(&mut self, extent: Extent) -> Result<()> {
        let pairs = self.run.pairs().sorted_by(|a, b| a.0.total_cmp(&b.0)).collect_vec();
        let line =
            |(factor, varied, plain): &(f64, &Row, &Row)| format!("{varied}\t{factor:.2}\t{plain}");
        let listed = pairs.iter().filter(|_| extent == Extent::All);
        self.table("Varied row\ttime per byte\tbeside", listed.map(line))?;
        let large = pairs.iter().filter(|(_, row, _)| {
            row.tensor_bytes() > CLIFF_MIN_BYTES && row.values_per_channel() > CLIFF_MIN_VALUES
        });
        let cliffs = large.clone().filter(|pair| pair.0 > CLIFF);
        self.table("Cliff\ttime per byte\tbeside", cliffs.clone().map(line))?;
        let (cliffs, large, kib) = (cliffs.count(), large.count(), CLIFF_MIN_BYTES >> 10);
        write!(self.out, "\n{cliffs} of the {large} rows over {kib} KiB and {CLIFF_MIN_VALUES} ")?;
        writeln!(self.out, "values a channel are cliffs: over {CLIFF}×.")?;

        let summary = |group: &String| {
            let factors =
                pairs.iter().filter(|it| it.1.group == *group).map(|it| it.0).collect_vec();
            let [mean, worst] =
                [geometric_mean(factors.clone()), factors.last().copied()].map(cell);
            format!("{group}\t{}\t{mean}\t{worst}", factors.len())
        };
        let groups = pairs.iter().map(|pair| &pair.1.group).sorted().dedup();
        self.table("Variation\trows\tgeometric mean\tworst", groups.map(summary))
    }
}
