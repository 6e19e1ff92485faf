//! The project's speed targets, and what a run measured for each.

use batchnorm::DType;

use crate::contenders::{Device, TORCH};
use crate::results::{Record, Run, Times};
use crate::row::{Epilogue, Order, Pass, Row};
use crate::timing::geometric_mean;
use crate::worker::IsaLimit;

/// Below this size a row stays in a core's own cache, and the floor says little.
const FLOOR_MIN_BYTES: usize = 1_000_000;
const GPU_FLOOR_MIN_BYTES: usize = 50_000_000;

/// A figure, and what it should be.
pub(crate) struct Target {
    pub(crate) name: &'static str,
    pub(crate) bound: Bound,
    pub(crate) unit: &'static str,
    /// How many rows or chains the figure is from.
    pub(crate) over: usize,
    /// `None` if the run has nothing to tell it from.
    pub(crate) figure: Option<f64>,
}

#[derive(Clone, Copy)]
pub(crate) enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

impl Target {
    pub(crate) fn is_met(&self) -> Option<bool> {
        self.figure.map(|figure| match self.bound {
            Bound::AtLeast(bound) => figure >= bound,
            Bound::AtMost(bound) => figure <= bound,
        })
    }

    fn mean(name: &'static str, bound: f64, ratios: Vec<f64>) -> Self {
        let (bound, over) = (Bound::AtLeast(bound), ratios.len());
        Self { name, bound, unit: "×", over, figure: geometric_mean(ratios) }
    }

    fn least(name: &'static str, bound: f64, ratios: Vec<f64>) -> Self {
        Self { figure: ratios.iter().copied().reduce(f64::min), ..Self::mean(name, bound, ratios) }
    }
}

pub(crate) fn is_inference(row: &Row) -> bool {
    row.pass == Pass::Inference
}

pub(crate) fn is_training(row: &Row) -> bool {
    !is_inference(row)
}

pub(crate) fn is_large(row: &Row) -> bool {
    row.tensor_bytes() > FLOOR_MIN_BYTES
}

/// Whether oneDNN has a generated kernel for all of a training row.
fn suits_onednn(row: &Row) -> bool {
    is_training(row)
        && row.layout == Order::ChannelsLast
        && matches!(row.dtype, DType::F32 | DType::BF16)
        && row.channels().is_multiple_of(16)
        && row.epilogue != Epilogue::AddRelu
}

pub(crate) fn of(run: &Run) -> Vec<Target> {
    let rows = |keep: &dyn Fn(&Row) -> bool, figure: fn(&Times) -> Option<f64>| {
        let kept = run.records.iter().filter(|record| keep(&record.row));
        kept.filter_map(|Record { times, .. }| figure(times)).collect()
    };
    let chains = || run.rest.chains.iter().filter_map(|(_, times)| times.ratio()).collect();
    let large_inference = |row: &Row| is_inference(row) && is_large(row);
    let avx2_training = |row: &Row| is_training(row) && run.rest.isa == Some(IsaLimit::Avx2);
    let to_torch = |times: &Times| times.ratio_to(TORCH);
    let overhead = run.rest.overhead.map(|overhead| overhead.facade_us - overhead.kernel_us);
    if run.rest.device == Device::Cuda {
        let streams = |row: &Row| is_inference(row) && row.tensor_bytes() > GPU_FLOOR_MIN_BYTES;
        let of_copy = rows(&streams, Times::percent_of_floor);
        return vec![
            Target::mean(
                "Training, against cuDNN",
                2.0,
                rows(&is_training, |it| it.ratio_to("cudnn")),
            ),
            Target::mean("Training", 1.5, rows(&is_training, Times::ratio)),
            Target::least("Training, worst row", 0.95, rows(&is_training, Times::ratio)),
            Target {
                unit: "%",
                ..Target::mean("Inference over 50 MB, of a copy's speed", 90.0, of_copy)
            },
            Target {
                name: "The host's time for a (16,64) forward call on the cuDNN backend, over cuDNN's",
                bound: Bound::AtMost(3.0),
                unit: " µs",
                over: overhead.iter().len(),
                figure: overhead,
            },
        ];
    }
    vec![
        Target::mean("Training", 3.0, rows(&is_training, Times::ratio)),
        Target::mean(
            "Training, channels-last f32 and bf16, C a multiple of 16, no residual",
            1.5,
            rows(&suits_onednn, Times::ratio),
        ),
        Target::mean("The ResNet-50 chain", 2.0, chains()),
        Target::least("The ResNet-50 chain, worst layout and type", 1.3, chains()),
        Target::mean("Inference", 2.0, rows(&is_inference, Times::ratio)),
        Target {
            unit: "%",
            ..Target::mean(
                "Inference over 1 MB, of the floor's speed",
                85.0,
                rows(&large_inference, Times::percent_of_floor),
            )
        },
        Target::least("Worst row", 0.95, rows(&|_| true, Times::ratio)),
        Target::mean("Training with --isa avx2", 2.5, rows(&avx2_training, Times::ratio)),
        Target {
            name: "A warm (16,64) inference call, over its kernel alone",
            bound: Bound::AtMost(0.5),
            unit: " µs",
            over: overhead.iter().len(),
            figure: overhead,
        },
        Target::mean("Training, against PyTorch", 2.5, rows(&is_training, to_torch)),
        Target::least("Inference, against PyTorch, worst row", 1.0, rows(&is_inference, to_torch)),
    ]
}
