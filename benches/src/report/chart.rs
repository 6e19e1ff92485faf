//! A run as a picture: each contender's speed, by group.

use std::path::Path;

use anyhow::{Context, Result};
use itertools::{Itertools, iproduct};
use plotters::coord::Shift;
use plotters::prelude::*;

use super::results::{Record, Run, geometric_mean};

const FONT: &str = "sans-serif";
const PANEL: (u32, u32) = (960, 340);

/// The share of a group's width that its bars fill.
const BARS: f64 = 0.8;

/// Colours that stay apart under colour blindness.
const OURS: RGBColor = RGBColor(0, 114, 178);
const FLOOR: RGBColor = RGBColor(190, 190, 190);
const PEERS: [RGBColor; 4] =
    [RGBColor(230, 159, 0), RGBColor(213, 94, 0), RGBColor(204, 121, 167), RGBColor(0, 158, 115)];

/// Draws an SVG with a panel for training and one for inference.
pub(crate) fn draw(run: &Run, path: &Path) -> Result<()> {
    let (training, inference) = run.records.iter().partition(|it| it.row.is_training());
    let mut panels: Vec<(_, Vec<_>)> = vec![("Training", training), ("Inference", inference)];
    panels.retain(|(_, records)| !records.is_empty());
    let mut svg = String::new();
    {
        let size = (PANEL.0, PANEL.1 * panels.len() as u32);
        let root = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        root.fill(&WHITE)?;
        for (area, (title, records)) in root.split_evenly((panels.len(), 1)).iter().zip(&panels) {
            panel(area, title, records, &run.contenders())?;
        }
        root.present()?;
    }
    std::fs::write(path, svg).with_context(|| format!("cannot write {}", path.display()))
}

/// A contender's speed on a group in GB/s. It has none unless it ran half the rows: a mean over a
/// few of them could not be compared with the bars beside it.
fn speed(records: &[&Record], group: &str, contender: &str) -> Option<f64> {
    let rows = || records.iter().filter(|record| record.row.group == group);
    let speed =
        |record: &&Record| Some(record.row.traffic() as f64 / record.times.of(contender)? / 1e3);
    let speeds = rows().filter_map(speed).collect_vec();
    geometric_mean(speeds.iter().copied()).filter(|_| 2 * speeds.len() >= rows().count())
}

fn panel(
    area: &DrawingArea<SVGBackend, Shift>,
    title: &str,
    records: &[&Record],
    contenders: &[&str],
) -> Result<()> {
    let groups = records.iter().map(|record| record.row.group.as_str()).unique().collect_vec();
    let speeds =
        iproduct!(&groups, contenders).filter_map(|(group, name)| speed(records, group, name));
    let top = speeds.fold(1.0, f64::max);
    let mut chart = ChartBuilder::on(area)
        .caption(format!("{title} (higher is faster)"), (FONT, 20))
        .margin(12)
        .x_label_area_size(28)
        .y_label_area_size(56)
        // The legend has a place of its own, after the last group.
        .build_cartesian_2d(-0.5..groups.len() as f64 + 0.5, 0.0..top * 1.1)?;
    let group_at = |&x: &f64| match groups.get(x.round() as usize) {
        Some(group) if (x - x.round()).abs() < 1e-6 => group.to_string(),
        _ => String::new(),
    };
    chart
        .configure_mesh()
        .disable_x_mesh()
        .max_light_lines(0)
        .x_labels(groups.len() + 2)
        .x_label_formatter(&group_at)
        .y_label_formatter(&|y| format!("{y:.0}"))
        .y_desc("GB/s of inputs and outputs")
        .label_style((FONT, 15))
        .draw()?;

    let (width, mut peers) = (BARS / contenders.len() as f64, PEERS.iter().cycle());
    for (position, &contender) in contenders.iter().enumerate() {
        let colour = match contender {
            "ours" => OURS,
            "floor" => FLOOR,
            _ => *peers.next().expect("a cycle has no end"),
        };
        let bars = groups.iter().enumerate().filter_map(|(index, group)| {
            let left = index as f64 - BARS / 2.0 + position as f64 * width;
            let corners = [(left, 0.0), (left + width, speed(records, group, contender)?)];
            Some(Rectangle::new(corners, colour.filled()))
        });
        let bars = bars.collect_vec();
        if !bars.is_empty() {
            let swatch =
                move |(x, y)| Rectangle::new([(x, y - 6), (x + 12, y + 6)], colour.filled());
            chart.draw_series(bars)?.label(contender).legend(swatch);
        }
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperRight).label_font((FONT, 15)).background_style(WHITE);
    Ok(legend.draw()?)
}
