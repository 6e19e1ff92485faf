//! Random inputs and parameters that look like a pretrained network's in training.
//!
//! The ranges are those of timm's ResNet-50, MobileNetV2 and EfficientNet-B0. Rare kinds of channel
//! are commoner here than there, so that nearly every row has some of each.

use std::ops::Range;

use batchnorm::{DType, Element};
use batchnorm_core::{Arg, with_element};
use fastrand::Rng;
use itertools::Itertools;

use super::arena::Buffers;
use super::placement::EPSILON;
use crate::rows::{Row, Scales};

/// A tensor repeats after an odd number of samples with at least this many values, since copying is
/// much quicker than drawing.
const PERIOD: usize = 500_000;

/// Training in f16 multiplies the loss by a factor like this, so that gradients do not vanish.
const LOSS_SCALE: f64 = 1024.0;

/// One channel's parameters, and what its values are drawn from.
#[derive(Clone, Copy)]
pub(crate) struct Channel {
    scale: f64,
    shift: f64,
    x: Spread,
    dy: Spread,
}

/// A bell curve, with what lies below `least` raised to that.
#[derive(Clone, Copy)]
struct Spread {
    mean: f64,
    deviation: f64,
    least: f64,
}

impl Spread {
    fn new(mean: f64, deviation: f64) -> Self {
        Self { mean, deviation, least: f64::MIN }
    }

    fn draw(self, rng: &mut Rng) -> f64 {
        let sum = bytemuck::cast::<_, [i16; 4]>(rng.u64(..)).map(i32::from).iter().sum::<i32>();
        (self.mean + self.deviation * f64::from(sum) * (0.75f64.sqrt() / 32768.0)).max(self.least)
    }
}

impl Channel {
    /// The same whichever pass, layout and type the row has.
    pub(crate) fn new(row: &Row, index: usize) -> Self {
        let rng = &mut Rng::with_seed(index as u64);
        let mut draw = |range: Range<f64>| range.start * (range.end / range.start).powf(rng.f64());
        let sign = |period| if index % period == 1 { -1.0 } else { 1.0 };
        let (deviation, gradient) = (draw(0.1..20.0), draw(1e-6..1e-2));
        let mut it = Self {
            scale: sign(7) * draw(0.4..4.0),
            shift: -sign(4) * draw(0.1..3.0),
            x: Spread::new(sign(2) * deviation * draw(0.05..4.0), deviation),
            dy: Spread::new(0.0, gradient * if row.dtype == DType::F16 { LOSS_SCALE } else { 1.0 }),
        };
        match index % 61 {
            // Calls in place feed on their own output, which must neither grow nor vanish.
            _ if row.replaced().is_some() => (it.scale, it.shift) = (deviation, it.x.mean),
            2 | 40 => it.scale = draw(8.0..13.0),
            7 => it.scale = 0.0,
            29 => it.scale = draw(1e-6..1e-3),
            // Dead: nothing comes in, and nothing flows back.
            11 => (it.x, it.dy) = (Spread::new(0.0, 0.0), Spread::new(0.0, 0.0)),
            // Constant, as a dead channel is after a bias. Its gradient must fit f16 after 1 / √ε.
            37 => (it.x.deviation, it.dy.deviation) = (0.0, it.dy.deviation.min(1e-2)),
            43 => it.x.mean = 15.0 * deviation,
            // Sparse, as after a ReLU: half zeros, and nine tenths.
            5 | 19 | 50 => it.x = Spread { least: 0.0, ..Spread::new(0.0, deviation) },
            23 | 56 => it.x = Spread { least: 0.0, ..Spread::new(-1.3 * deviation, deviation) },
            _ => {}
        }
        let large = draw(1.0..1e4);
        it.scale = row.scales.map_or(it.scale, |it| if it == Scales::Unit { 1.0 } else { large });
        it
    }

    /// Whether sums in f32 can measure it, which is all that is asked of a peer.
    pub(crate) fn is_easy(&self) -> bool {
        self.x.mean.abs() < 5.0 * self.x.deviation
    }

    fn parameter(&self, arg: Arg) -> f64 {
        match arg {
            Arg::Scale => self.scale,
            Arg::Shift => self.shift,
            Arg::Mean | Arg::RunningMean => self.x.mean.max(self.x.least),
            // Less epsilon, a call in place keeps its values' size exactly.
            _ => (self.x.deviation.powi(2) - EPSILON).max(0.0),
        }
    }
}

/// Writes a layer's input tensors and its mask.
pub(crate) fn fill(buffers: &mut Buffers) {
    let (row, rng) = (buffers.row.clone(), &mut Rng::with_seed(0));
    for &arg in row.passes().flat_map(|pass| row.reads(pass)).unique() {
        with_element!(row.dtype, T => fill_tensor::<T>(buffers.values_mut(arg), &row, arg, rng));
    }
    if row.is_masked() {
        let limit = row.shape[row.shape.len() - 1];
        let lengths = (0..row.shape[0]).map(|_| rng.usize(limit.div_ceil(2)..=limit)).collect_vec();
        let per_sample = row.values_per_channel() / lengths.len();
        for (index, valid) in buffers.values_mut(Arg::Mask).iter_mut().enumerate() {
            *valid = u8::from(index % limit < lengths[index / per_sample]);
        }
        buffers.values_mut(Arg::Lengths).iter_mut().set_from(lengths.iter().map(|&it| it as u64));
    }
}

fn fill_tensor<T: Element>(values: &mut [T], row: &Row, arg: Arg, rng: &mut Rng) {
    let (shape, order) = row.storage_of(arg);
    let (plane, block) = (shape[2..].iter().product::<usize>(), order.block(shape[1]));
    let spread = |index| match arg {
        _ if index >= shape[1] => Spread::new(0.0, 0.0),
        Arg::X => Channel::new(row, index).x,
        Arg::Dy => Channel::new(row, index).dy,
        _ => Spread { least: 0.0, ..Spread::new(0.0, 2.0) },
    };
    let spreads = (0..shape[1].next_multiple_of(block)).map(spread).collect_vec();
    let sample = spreads.len() * plane;
    let period = (sample * (PERIOD.div_ceil(sample).max(2) | 1)).min(values.len());
    let (drawn, rest) = values.split_at_mut(period);
    for (values, spreads) in drawn.chunks_mut(plane * block).zip(spreads.chunks(block).cycle()) {
        values.iter_mut().set_from(spreads.iter().cycle().map(|it| T::from_f64(it.draw(rng))));
    }
    rest.chunks_mut(period).for_each(|chunk| chunk.copy_from_slice(&drawn[..chunk.len()]));
}

/// Writes a layer's parameters, and restores the inputs that its calls change.
pub(crate) fn reset(buffers: &mut Buffers) {
    use Arg::*;
    let row = buffers.row.clone();
    let channels = (0..row.channels()).map(|index| Channel::new(&row, index)).collect_vec();
    for arg in [Scale, Shift, Mean, Variance, RunningMean, RunningVariance] {
        let values = channels.iter().map(|channel| channel.parameter(arg));
        with_element!(row.dtype.param(), P => {
            buffers.values_mut(arg).iter_mut().set_from(values.map(<P as Element>::from_f64))
        });
    }
    if let Some((input, output)) = row.replaced() {
        let original = buffers.values::<u8>(input).to_vec();
        buffers.values_mut(output).copy_from_slice(&original);
    }
}
