//! A run as text: the rows, the averages, the targets and the worst rows.

use std::io::{Result, Write};

use itertools::Itertools;
use tabwriter::TabWriter;

use crate::contenders::{TORCH, TORCH_COMPILE};
use crate::results::{Record, Run, Times};
use crate::row::Row;
use crate::targets::{self, Bound, is_inference, is_training};
use crate::timing::geometric_mean;

/// How many of the worst rows are listed.
const WORST: usize = 12;

/// A varied row is a cliff if a byte takes this many times as long as in its plain row. In smaller
/// tensors or shorter channels than these, the cost of a call or of a channel is bound to show.
const CLIFF: f64 = 2.0;
const CLIFF_MIN_BYTES: usize = 256 << 10;
const CLIFF_MIN_VALUES: usize = 256;

/// Writes the report.
pub fn write(run: &Run, out: impl Write) -> Result<()> {
    let mut report = Report { run, contenders: run.contenders(), out: TabWriter::new(out) };
    writeln!(report.out, "{}", run.rest.setting)?;
    writeln!(report.out, "Times are in µs. A ratio is the fastest peer's time over ours.")?;
    report.rows("Row", &run.records)?;
    if run.rest.pairs.is_empty() {
        report.table("Chain", run.rest.chains.iter().map(|(name, times)| (name.clone(), times)))?;
        report.averages()?;
        report.targets()?;
        report.worst("Worst row against its fastest peer", |record| record.times.ratio())?;
        report.worst(
            "Worst inference row over 1 MB against the floor",
            |Record { row, times }| {
                times.percent_of_floor().filter(|_| is_inference(row) && targets::is_large(row))
            },
        )?;
    } else {
        report.pairs()?;
    }
    report.remarks()?;
    report.out.flush()
}

struct Report<'a, W: Write> {
    run: &'a Run,
    contenders: Vec<&'a str>,
    out: TabWriter<W>,
}

/// A number with two decimals if it is small, or a dash.
fn cell(value: Option<f64>, unit: &str) -> String {
    value.map_or("-".into(), |value| match value < 10.0 {
        true => format!("{value:.2}{unit}"),
        false if value < 100.0 => format!("{value:.1}{unit}"),
        false => format!("{value:.0}{unit}"),
    })
}

impl<'a, W: Write> Report<'a, W> {
    fn table(
        &mut self,
        title: &str,
        lines: impl Iterator<Item = (String, &'a Times)>,
    ) -> Result<()> {
        for (index, (name, times)) in lines.enumerate() {
            if index == 0 {
                let contenders = self.contenders.join("\t");
                writeln!(self.out, "\n{title}\t{contenders}\tratio\tof floor\timplementations")?;
            }
            let cells = self.contenders.iter().map(|name| cell(times.of(name), "")).join("\t");
            let (ratio, share) = (cell(times.ratio(), "×"), cell(times.percent_of_floor(), "%"));
            // PyTorch's is its version, which the JSON file has.
            let kernels = times
                .implementations
                .iter()
                .filter(|(name, _)| ![TORCH, TORCH_COMPILE].contains(&name.as_str()));
            let kernels = kernels.map(|(name, kernel)| format!("{name}: {kernel}")).join("; ");
            writeln!(self.out, "{name}\t{cells}\t{ratio}\t{share}\t{kernels}")?;
        }
        Ok(())
    }

    fn rows(&mut self, title: &str, records: impl IntoIterator<Item = &'a Record>) -> Result<()> {
        self.table(title, records.into_iter().map(|record| (record.row.to_string(), &record.times)))
    }

    fn worst(&mut self, title: &str, figure: fn(&Record) -> Option<f64>) -> Result<()> {
        let rated = self.run.records.iter().filter_map(|record| Some((figure(record)?, record)));
        let worst = rated.k_smallest_by(WORST, |(a, _), (b, _)| a.total_cmp(b));
        self.rows(title, worst.map(|(_, record)| record))
    }

    /// The geometric means of training and of inference: in all, and by each property of a row.
    fn averages(&mut self) -> Result<()> {
        let properties: [fn(&Row) -> String; 6] = [
            |_| "all".into(),
            |row| row.pass.to_string(),
            |row| row.group.clone(),
            |row| row.layout.to_string(),
            |row| row.dtype.to_string(),
            |row| format!("epilogue {}", row.epilogue),
        ];
        let peers =
            self.contenders.iter().filter(|&&name| name != "ours" && name != "floor").collect_vec();
        for (title, keep) in
            [("Training", is_training as fn(&Row) -> bool), ("Inference", is_inference)]
        {
            let records = self.run.records.iter().filter(|record| keep(&record.row)).collect_vec();
            if records.is_empty() {
                continue;
            }
            let each_peer = peers.iter().map(|peer| format!("\tto {peer}")).join("");
            writeln!(self.out, "\n{title}, geometric means\trows\tratio\tof floor{each_peer}")?;
            for property in properties {
                for value in records.iter().map(|record| property(&record.row)).unique() {
                    let part = || records.iter().filter(|record| property(&record.row) == value);
                    let mean = |figure: &dyn Fn(&Times) -> Option<f64>, unit| {
                        cell(
                            geometric_mean(part().filter_map(|record| figure(&record.times))),
                            unit,
                        )
                    };
                    let (ratio, share) =
                        (mean(&Times::ratio, "×"), mean(&Times::percent_of_floor, "%"));
                    write!(self.out, "{value}\t{}\t{ratio}\t{share}", part().count())?;
                    for peer in &peers {
                        write!(self.out, "\t{}", mean(&|times| times.ratio_to(peer), "×"))?;
                    }
                    writeln!(self.out)?;
                }
            }
        }
        Ok(())
    }

    fn targets(&mut self) -> Result<()> {
        writeln!(self.out, "\nTarget\trows\tmeasured\tbound\tverdict")?;
        for target in targets::of(self.run) {
            let bound = match target.bound {
                Bound::AtLeast(bound) => format!("≥ {bound}{}", target.unit),
                Bound::AtMost(bound) => format!("≤ {bound}{}", target.unit),
            };
            let verdict = match target.is_met() {
                Some(true) => "met",
                Some(false) => "MISSED",
                None => "not measured",
            };
            let figure = cell(target.figure, target.unit);
            writeln!(self.out, "{}\t{}\t{figure}\t{bound}\t{verdict}", target.name, target.over)?;
        }
        if let Some(overhead) = self.run.rest.overhead {
            let (facade, kernel) = (overhead.facade_us, overhead.kernel_us);
            writeln!(self.out, "\nThat call takes {facade:.3} µs, and its kernel {kernel:.3} µs.")?;
        }
        Ok(())
    }

    /// Each varied row's time per byte over its plain row's, the worst last; then the cliffs.
    fn pairs(&mut self) -> Result<()> {
        let per_byte =
            |record: &Record| Some(record.times.ours_us? / record.row.tensor_bytes() as f64);
        let compare = |&(plain, varied): &(usize, usize)| {
            let [plain, varied] = [plain, varied].map(|index| &self.run.records[index]);
            Some((per_byte(varied)? / per_byte(plain)?, &varied.row, &plain.row))
        };
        let pairs = self.run.rest.pairs.iter().filter_map(compare);
        let pairs = pairs.sorted_by(|a, b| a.0.total_cmp(&b.0)).collect_vec();
        let is_large = |row: &Row| {
            row.tensor_bytes() > CLIFF_MIN_BYTES && row.values_per_channel() > CLIFF_MIN_VALUES
        };
        let large = pairs.iter().filter(|(_, row, _)| is_large(row)).copied().collect_vec();
        let cliffs = large.iter().filter(|&&(factor, ..)| factor > CLIFF).copied().collect_vec();
        for (title, pairs) in [("Varied row", &pairs), ("Cliff", &cliffs)] {
            writeln!(self.out, "\n{title}\ttime per byte\tbeside")?;
            for &(factor, varied, plain) in pairs {
                writeln!(self.out, "{varied}\t{}\t{plain}", cell(Some(factor), "×"))?;
            }
        }
        writeln!(
            self.out,
            "\n{} of the {} rows over {} KiB and {CLIFF_MIN_VALUES} values a channel are cliffs: over {CLIFF}×.",
            cliffs.len(),
            large.len(),
            CLIFF_MIN_BYTES >> 10,
        )
    }

    fn remarks(&mut self) -> Result<()> {
        for Record { row, times } in &self.run.records {
            times.remarks.iter().try_for_each(|remark| writeln!(self.out, "\n{row}: {remark}"))?;
        }
        Ok(())
    }
}
