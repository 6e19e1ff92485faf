//! The arguments that a case's calls start from.

use std::ops::Range;

use batchnorm_core::{Access, Arg, DType, Derivative, Momentum, Pass, Scalar};

use super::launch::Arguments;
use crate::cases::case::{Case, Handover, Mode};
use crate::cases::data::Draw;
use crate::memory::image::Image;
use crate::reference::array::Array;
use crate::reference::passes::Statistics;

/// A case, or the part of it within some indices of axis 0.
#[derive(Clone, Debug)]
pub(crate) struct Shard<'a> {
    pub(crate) case: &'a Case,
    pub(crate) rows: Range<usize>,
}

impl<'a> Shard<'a> {
    pub(crate) fn whole(case: &'a Case) -> Self {
        Self { case, rows: 0..case.dims[0] }
    }

    /// The arguments of a pass. Those in `known` are taken from there; other inputs are drawn, and
    /// other outputs poisoned.
    pub(crate) fn arguments(&self, pass: Pass, known: &Arguments) -> Arguments {
        use Arg::*;
        let case = self.case;
        let (mut inputs, mut outputs) = match pass {
            Pass::Inference if case.in_place => (vec![X, Mean, Variance], vec![]),
            Pass::Inference => (vec![X, Mean, Variance], vec![Y]),
            Pass::Forward if case.mode == Mode::Batch(Handover::Nothing) => (vec![X], vec![Y]),
            Pass::Forward => (vec![X], vec![Y, Saved]),
            Pass::Backward if known.images.contains_key(&Workspace) => {
                (vec![X, Dy, Saved, Workspace], vec![])
            }
            Pass::Backward => (vec![X, Dy, Saved], vec![]),
            Pass::FrozenBackward => (vec![X, Dy, Mean, Variance], vec![]),
            Pass::Moments => (vec![X], vec![Moments]),
            Pass::Apply => (vec![X, Moments], vec![Y]),
            Pass::GradSums => (vec![X, Dy, Moments], vec![GradSums]),
            Pass::GradApply => (vec![X, Dy, Moments, GradSums], vec![]),
        };
        let mut optional = match pass {
            Pass::Moments => vec![Scale],
            Pass::Inference | Pass::Forward | Pass::Apply => vec![Scale, Shift, Residual],
            Pass::GradSums => vec![Scale, DScale, DShift],
            Pass::GradApply => vec![Scale, Dx, DResidual],
            Pass::Backward | Pass::FrozenBackward => vec![Scale, Dx, DResidual, DScale, DShift],
        };
        if pass.is_backward() {
            inputs.extend((case.activation.derivative() == Derivative::FromOutput).then_some(Y));
            optional.extend(
                [Shift, Residual]
                    .iter()
                    .filter(|_| case.activation.derivative() == Derivative::FromInput),
            );
            optional.retain(|&arg| arg != Dx || !case.replaces_dy());
        } else if let Some((momentum, _)) = case.update.filter(|_| pass != Pass::Moments) {
            inputs.extend([RunningMean, RunningVariance]);
            inputs
                .extend((case.has(Batches) || momentum == Momentum::Cumulative).then_some(Batches));
            outputs.extend([UpdatedMean, UpdatedVariance].iter().filter(|_| case.has(UpdatedMean)));
        }
        for arg in optional {
            match case.optional.get(&arg) {
                Some(Access::Write) => outputs.push(arg),
                Some(Access::Read | Access::Accumulate) => inputs.push(arg),
                None => {}
            }
        }
        let input = |arg| (arg, known.images.get(&arg).cloned().unwrap_or_else(|| self.drawn(arg)));
        let output = |arg| (arg, self.poisoned(arg));
        let images = inputs.into_iter().map(input).chain(outputs.into_iter().map(output));
        Arguments { images: images.collect(), record: known.record }
    }

    pub(crate) fn poisoned(&self, arg: Arg) -> Image {
        let case = self.case;
        let skew = if case.unaligned { 1 + arg as usize % 3 } else { 0 };
        if !Arg::TENSORS.contains(&arg) {
            return Image::poisoned(
                arg,
                Array::per_channel(arg, case.dtype, case.channels()),
                skew,
            );
        }
        let dims = [&[self.rows.len()], &case.dims[1..]].concat();
        let place = case.arrangements[arg].place(&dims, case.channel_axis);
        let (offset, layout) = place.expect("the arrangement suits the shape");
        Image::poisoned(arg, Array { dtype: case.dtype, layout }, offset + skew)
    }

    fn drawn(&self, arg: Arg) -> Image {
        if arg == Arg::Batches {
            let mut image = Image::flat(arg, Scalar::U64, 1, 0);
            image.bytes_mut().copy_from_slice(&(self.case.seed % 4).to_ne_bytes());
            return image;
        }
        self.poisoned(arg).filled(|channel| {
            let mut values = self.channel(arg, channel);
            if Arg::TENSORS.contains(&arg) && self.rows.len() < self.case.dims[0] {
                let per_row = values.len() / self.case.dims[0];
                values = values[self.rows.start * per_row..self.rows.end * per_row].to_vec();
            }
            values
        })
    }

    /// A channel's values in the whole batch.
    fn channel(&self, arg: Arg, channel: usize) -> Vec<f64> {
        let case = self.case;
        let len = if Arg::TENSORS.contains(&arg) { case.len() / case.channels() } else { 1 };
        let draw = Draw { seed: case.seed, arg, channel, len };
        if case.only_channel.is_some_and(|only| only != channel) {
            return draw.ordinary();
        }
        if let Some(&data) = case.data.get(&arg) {
            return draw.of(data);
        }
        if matches!(arg, Arg::Mean | Arg::Variance) && case.data.contains_key(&Arg::X) {
            // Given statistics suit an unusual `x`, as far as their type can.
            let mut x = self.channel(Arg::X, channel);
            x.retain(|value| value.is_finite());
            let Statistics { mean, variance, .. } = Statistics::of(&x);
            let largest = if case.dtype == DType::F64 { f64::MAX } else { f32::MAX.into() };
            return vec![if arg == Arg::Mean { mean } else { variance.min(largest) }];
        }
        draw.ordinary()
    }
}
