//! The suite file: a line for each shape, which stands for a row in each layout, type and pass.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use batchnorm::DType;
use batchnorm_core::Arg;
use itertools::{Itertools, iproduct};
use serde::Deserialize;

use super::row::{Epilogue, Order, Pass, Row};

/// The element types that each line runs in.
pub(crate) const DTYPES: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

/// The group that is also timed as a chain.
pub(crate) const CHAIN_GROUP: &str = "resnet50";

#[derive(Deserialize)]
struct Line {
    group: String,
    shape: String,
    epilogue: Epilogue,
    count: usize,
    /// The batch size on a GPU, if it differs.
    gpu_n: Option<usize>,
}

/// Which of a line's batch sizes is used.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sizes {
    Cpu,
    Gpu,
}

/// The suite in a file, or else the project's own.
pub(crate) fn read(path: Option<&Path>, sizes: Sizes) -> Result<Vec<Row>> {
    let Some(path) = path else { return parse(include_bytes!("../../suite.tsv"), sizes) };
    let rows = std::fs::read(path).map_err(Into::into).and_then(|text| parse(&text, sizes));
    rows.with_context(|| format!("cannot read the suite {}", path.display()))
}

fn parse(text: &[u8], sizes: Sizes) -> Result<Vec<Row>> {
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(b'\t')
        .comment(Some(b'#'))
        .trim(csv::Trim::All)
        .flexible(true)
        .from_reader(text);
    let headers = reader.headers()?.clone();
    let mut rows = Vec::new();
    for record in reader.records().filter_ok(|record| !record.as_slice().is_empty()) {
        let record = record?;
        let line = record.deserialize(Some(&headers)).map_err(Into::into);
        let line = line.and_then(|line: Line| line.rows(sizes));
        rows.extend(line.with_context(|| format!("in the line `{}`", record.iter().join(" ")))?);
    }
    ensure!(!rows.is_empty(), "it has no line below its header");
    Ok(rows)
}

impl Line {
    fn rows(self, sizes: Sizes) -> Result<Vec<Row>> {
        let dims = self.shape.split(',').map(|dim| dim.trim().parse());
        let mut shape: Vec<usize> = dims.try_collect().context("a shape is numbers and commas")?;
        shape[0] = self.gpu_n.filter(|_| sizes == Sizes::Gpu).unwrap_or(shape[0]);
        let row = |(&layout, dtype, pass)| Row {
            epilogue: self.epilogue,
            count: self.count,
            ..Row::new(&self.group, &shape, (layout, dtype, pass))
        };
        let rows = iproduct!(Order::plain(shape.len()), DTYPES, Pass::USUAL).map(row).collect_vec();
        let layout = rows[0].layout_of(Arg::X)?;
        ensure!(
            !layout.is_empty() && layout.values_per_channel() > 1,
            "training needs a channel, and two values in each"
        );
        Ok(rows)
    }
}

/// For each layout and type, the backward rows of [`CHAIN_GROUP`], each as often as it counts.
pub(crate) fn chains(rows: &[Row]) -> Vec<Vec<Row>> {
    let chain = |(dtype, &layout)| {
        rows.iter()
            .filter(|row| row.group == CHAIN_GROUP && row.pass == Pass::Backward)
            .filter(|row| row.dtype == dtype && row.layout == layout)
            .flat_map(|row| std::iter::repeat_n(row.clone(), row.count))
            .collect_vec()
    };
    iproduct!(DTYPES, Order::plain(4)).map(chain).filter(|chain| !chain.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = "group\tshape\tepilogue\tcount\tgpu_n\n";

    #[test]
    fn the_standard_suite_has_every_layer_of_resnet50() {
        let rows = read(None, Sizes::Cpu).unwrap();
        assert_eq!(rows.len(), 27 * 18 + 5 * 9);
        assert_eq!(chains(&rows).iter().map(Vec::len).collect_vec(), [53; 6]);
        assert_eq!(read(None, Sizes::Gpu).unwrap()[0].shape, [256, 64, 112, 112]);
    }

    #[test]
    fn a_file_from_a_spreadsheet_reads_as_a_clean_one() {
        let text = include_str!("../../suite.tsv");
        for ending in ["\r\n", " \n", "\t\r\n"] {
            let saved = format!("\u{feff}{} \n\n", text.replace('\n', ending));
            let [saved, clean] = [&saved, text].map(|it| parse(it.as_bytes(), Sizes::Cpu).unwrap());
            assert_eq!(saved, clean, "{ending:?}");
        }
    }

    #[test]
    fn a_bad_line_is_named_with_its_fault() {
        for (line, fault) in [
            ("", "no line"),
            ("g\t8x4\tnone\t1\t8", "numbers and commas"),
            ("g\t8\tnone\t1\t8", "dimensions"),
            ("g\t1,4\tnone\t1\t8", "two values"),
            ("g\t8,0\tnone\t1\t8", "needs a channel"),
            ("g\t8,4\ttanh\t1\t8", "tanh"),
            ("g\t8,4", "g 8,4"),
        ] {
            let error = format!(
                "{:#}",
                parse(format!("{HEADER}{line}").as_bytes(), Sizes::Cpu).unwrap_err()
            );
            assert!(error.contains(fault), "{line:?} gave {error}");
        }
    }
}
