//! The project's speed targets, and what a run measured for each.

use batchnorm::DType;

use self::Bound::{AtLeast, AtMost};
use self::Summary::{Mean, Worst};
use super::results::{Run, Times, geometric_mean};
use crate::contenders::Lineup;
use crate::rows::{Epilogue, Order, Row};

pub(super) struct Target {
    pub(super) name: &'static str,
    summary: Summary,
    pub(super) bound: Bound,
    /// One for each row or chain that it is about.
    pub(super) figures: Vec<f64>,
}

enum Summary {
    Mean,
    Worst,
}

#[derive(Clone, Copy)]
pub(super) enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

impl Target {
    pub(super) fn measured(&self) -> Option<f64> {
        let figures = self.figures.iter().copied();
        match (&self.summary, self.bound) {
            (Mean, _) => geometric_mean(figures),
            (Worst, AtLeast(_)) => figures.reduce(f64::min),
            (Worst, AtMost(_)) => figures.reduce(f64::max),
        }
    }
}

/// Below this size a row stays in a core's own cache, and the floor says little.
pub(super) fn is_large(row: &Row) -> bool {
    row.tensor_bytes() > 1_000_000
}

/// Whether oneDNN has a generated kernel for all of a row.
fn suits_onednn(row: &Row) -> bool {
    row.layout == Order::ChannelsLast
        && matches!(row.dtype, DType::F32 | DType::BF16)
        && row.channels().is_multiple_of(16)
        && row.epilogue != Epilogue::AddRelu
}

/// Whether cuDNN has its fused kernels for a row of ResNet-50.
fn suits_cudnn(row: &Row) -> bool {
    row.group == "resnet50" && row.layout == Order::ChannelsLast && row.dtype.size() == 2
}

type Keep = fn(&Row) -> bool;
type Figure = fn(&Times) -> Option<f64>;

#[rustfmt::skip]
pub(super) fn of(run: &Run) -> Vec<Target> {
    let rows = |pass: Keep, keep: Keep, figure: Figure| {
        let kept = run.records.iter().filter(|it| pass(&it.row) && keep(&it.row));
        Vec::from_iter(kept.filter_map(|it| figure(&it.times)))
    };
    let training = |keep: Keep, figure: Figure| rows(Row::is_training, keep, figure);
    let inference = |keep: Keep, figure: Figure| rows(|row| !row.is_training(), keep, figure);
    let varied = |groups: &[&str]| {
        Vec::from_iter(run.pairs().filter(|it| groups.contains(&&it.1.group[..])).map(|it| it.0))
    };
    let chains = || Vec::from_iter(run.chains.iter().filter_map(|(_, times)| times.ratio()));
    let (all, ratio, over_floor): (Keep, Figure, Figure) = (|_| true, Times::ratio, Times::over_floor);
    let (to_torch, of_floor): (Figure, Figure) = (|it| it.ratio_to("torch"), |it| it.ratio_to("floor"));
    let to_cudnn: Figure =
        |it| ["cudnn", "cudnn_graph"].iter().filter_map(|name| it.ratio_to(name)).reduce(f64::min);

    let targets = match run.lineup {
        _ if run.pairs().next().is_some() => vec![
            ("Scales up to 1e4, over scales of 1", Mean, AtMost(1.05), varied(&["large_scales"])),
            ("Hardswish over ReLU", Mean, AtMost(1.15), varied(&["hardswish"])),
            ("GELU over SiLU", Mean, AtMost(1.3), varied(&["gelu"])),
            ("GELU with tanh over SiLU", Mean, AtMost(1.3), varied(&["gelu_tanh"])),
            ("Mish over SiLU", Mean, AtMost(1.3), varied(&["mish"])),
            ("x and dy in different layouts", Mean, AtMost(2.0), varied(&["mixed_layouts"])),
            ("The same, worst row", Worst, AtMost(3.0), varied(&["mixed_layouts"])),
            ("Crops", Mean, AtMost(2.0), varied(&["crop"])),
            ("Crops, worst row", Worst, AtMost(3.0), varied(&["crop"])),
            ("Masked calls", Mean, AtMost(1.25), varied(&["mask", "lengths"])),
            ("Masked calls, worst row", Worst, AtMost(1.8), varied(&["mask", "lengths"])),
        ],
        Lineup::Cpu if run.isa.is_some() => vec![
            ("Training with AVX2", Mean, AtLeast(2.5), training(all, ratio)),
        ],
        Lineup::Cpu => vec![
            ("Training", Mean, AtLeast(3.5), training(all, ratio)),
            ("Training on oneDNN's ground", Mean, AtLeast(1.4), training(suits_onednn, ratio)),
            ("Worst row", Worst, AtLeast(0.9), rows(all, all, ratio)),
            ("The chain", Mean, AtLeast(2.5), chains()),
            ("The chain, worst layout and type", Worst, AtLeast(1.4), chains()),
            ("Inference", Mean, AtLeast(2.3), inference(all, ratio)),
            ("Inference over 1 MB, of the floor's speed", Mean, AtLeast(0.9), inference(is_large, of_floor)),
            ("Training against PyTorch", Mean, AtLeast(2.5), training(all, to_torch)),
            ("Inference against PyTorch, worst row", Worst, AtLeast(1.0), inference(all, to_torch)),
        ],
        Lineup::Cuda | Lineup::Emulator => vec![
            ("Training against eager PyTorch", Mean, AtLeast(2.8), training(all, to_torch)),
            ("The same, worst row", Worst, AtLeast(0.95), training(all, to_torch)),
            ("Training over the floor, channels-first", Mean, AtMost(1.4),
                training(|row| row.layout == Order::ChannelsFirst, over_floor)),
            ("Training over the floor, channels-last", Mean, AtMost(1.65),
                training(|row| row.layout == Order::ChannelsLast, over_floor)),
            ("ResNet-50's channels-last half types against cuDNN", Mean, AtLeast(1.25),
                training(suits_cudnn, to_cudnn)),
            ("Inference over 50 MB, of the floor's speed", Mean, AtLeast(0.9),
                inference(|row| row.tensor_bytes() > 50_000_000, of_floor)),
        ],
        Lineup::Candle => vec![
            ("Training over the copy-only op", Mean, AtMost(1.3), training(is_large, over_floor)),
            ("The same, worst row", Worst, AtMost(1.3), training(is_large, over_floor)),
        ],
        Lineup::Overhead => vec![
            ("The µs that the facade adds to our kernel", Worst, AtMost(0.5),
                rows(all, all, |it| Some(it.ours_us? - it.of("kernel")?))),
            ("The µs that the facade adds to oneDNN", Worst, AtMost(1.0),
                rows(all, all, |it| Some(it.of("onednn_backend")? - it.of("onednn")?))),
        ],
        Lineup::Python | Lineup::Interfaces => Vec::new(),
    };
    let target = |(name, summary, bound, figures)| Target { name, summary, bound, figures };
    targets.into_iter().map(target).collect()
}
