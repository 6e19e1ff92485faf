//! Every pass on one channel, in pivoted and compensated f64.

use batchnorm_core::{Access, Arg, DType, Derivative, Estimator, Pass, Problem};

use super::activation::{activate, gradient};
use super::contract::{Expected, Tolerance};

/// What a running update needs that is not part of the problem.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blend {
    pub(crate) weight_of_new: f64,
    pub(crate) estimator: Estimator,
}

/// One channel of a call.
pub(crate) struct Channel<'a> {
    pub(crate) problem: &'a Problem,
    /// Without it, the running update is left out.
    pub(crate) blend: Option<Blend>,
    /// The channel's values in an argument, before the call.
    pub(crate) read: &'a dyn Fn(Arg) -> Vec<f64>,
}

type Outputs = Vec<(Arg, Vec<Expected>)>;

impl Channel<'_> {
    /// What the call leaves in each of its outputs. Backward measures `x` itself, so an error in the
    /// saved statistics is not taken over.
    pub(crate) fn outputs(&self) -> Outputs {
        let (pass, x) = (self.problem.pass(), (self.read)(Arg::X));
        let statistics = match pass {
            Pass::Inference | Pass::FrozenBackward => Statistics {
                mean: (self.read)(Arg::Mean)[0],
                variance: (self.read)(Arg::Variance)[0],
                ..Statistics::default()
            },
            Pass::Forward | Pass::Backward | Pass::Moments => Statistics::of(&x),
            Pass::Apply | Pass::GradSums | Pass::GradApply => {
                let entry = (self.read)(Arg::Moments);
                let [count, mean, remainder, variance] = entry[..] else { unreachable!() };
                Statistics { count, mean, remainder, variance }
            }
        };
        let mut outputs = match pass {
            Pass::Moments => {
                let count = Expected::exactly(statistics.count);
                vec![(Arg::Moments, [&[count], &statistics.expected()[..]].concat())]
            }
            _ if pass.is_backward() => self.backward(&x, &statistics),
            _ => self.forward(&x, &statistics),
        };
        outputs.retain(|&(arg, _)| self.problem.has(arg));
        for (arg, values) in &mut outputs {
            if self.problem.access(*arg) == Some(Access::Accumulate) {
                for (value, old) in values.iter_mut().zip((self.read)(*arg)) {
                    *value = *value + Expected::term(old);
                }
            }
        }
        outputs
    }

    fn forward(&self, x: &[f64], statistics: &Statistics) -> Outputs {
        let mut y = self.before_activation(x, statistics);
        for z in &mut y {
            // A ReLU of an infinity has an exact, finite value.
            let size = if z.size.is_finite() { z.size } else { 1.0 };
            *z = Expected { value: activate(self.problem.activation(), z.value), size };
        }
        let inverse = match x.is_empty() {
            true => Expected::ANY,
            false => Expected::term(statistics.inverse_deviation(self.problem.epsilon())),
        };
        let saved = [&statistics.expected()[..], &[inverse]].concat();
        let mut outputs = vec![(Arg::Y, y), (Arg::Saved, saved)];
        if let Some(blend) = self.blend {
            let given = self.problem.pass() == Pass::Inference;
            outputs
                .extend(self.update(&if given { Statistics::of(x) } else { *statistics }, blend));
        }
        outputs
    }

    /// `scale × x̂ + shift + residual`, with the size that the contract gives `y`.
    fn before_activation(&self, x: &[f64], statistics: &Statistics) -> Vec<Expected> {
        let inverse = statistics.inverse_deviation(self.problem.epsilon());
        let scale = self.parameter(Arg::Scale).unwrap_or(1.0);
        let shift = self.parameter(Arg::Shift).unwrap_or(0.0);
        let shift = Expected { value: shift, size: scale.abs().max(1.0) + shift.abs() };
        let scaled = |&x: &f64| Expected::term(statistics.centre(x) * inverse * scale) + shift;
        let mut z: Vec<_> = x.iter().map(scaled).collect();
        if self.problem.has(Arg::Residual) {
            for (z, residual) in z.iter_mut().zip((self.read)(Arg::Residual)) {
                *z = *z + Expected::term(residual);
            }
        }
        z
    }

    fn update(&self, batch: &Statistics, blend: Blend) -> Outputs {
        let [mean, _, mut variance] = batch.expected();
        if blend.estimator == Estimator::Unbiased {
            variance = variance * (batch.count / (batch.count - 1.0));
        }
        let fits = |new: Expected| match self.problem.dtype() {
            DType::F64 => new.value.is_finite(),
            _ => (new.value as f32).is_finite(),
        };
        let usable = batch.count > 0.0 && fits(mean) && fits(variance);
        let blended = |arg, new: Expected| {
            let (old, weight) = ((self.read)(arg)[0], blend.weight_of_new);
            let mixed = Expected::term(old) * (1.0 - weight) + new * weight;
            vec![if usable { mixed } else { Expected::exactly(old) }]
        };
        vec![
            (Arg::UpdatedMean, blended(Arg::RunningMean, mean)),
            (Arg::UpdatedVariance, blended(Arg::RunningVariance, variance)),
        ]
    }

    fn backward(&self, x: &[f64], statistics: &Statistics) -> Outputs {
        let inverse = statistics.inverse_deviation(self.problem.epsilon());
        let factor = self.parameter(Arg::Scale).unwrap_or(1.0) * inverse;
        // A measured mean is made of terms as large as the deviation. A given one is exact.
        let spread = if statistics.count > 0.0 { statistics.variance.sqrt() } else { 0.0 };
        let normalised = |x: f64| {
            let value = statistics.centre(x);
            Expected { value, size: value.abs() + spread } * inverse
        };
        let g = self.behind_activation(x, statistics);
        let [count, dshift, dscale] = match self.problem.pass() {
            Pass::GradApply => {
                let sums = (self.read)(Arg::GradSums);
                std::array::from_fn(|field| Expected::term(sums[field]))
            }
            _ => [
                Expected::exactly(x.len() as f64),
                sum(g.iter().copied()),
                sum(g.iter().zip(x).map(|(&g, &x)| g * normalised(x))),
            ],
        };
        let [centre, slope] = [dshift, dscale].map(|sum| sum * count.value.recip());
        let dx = |(&g, &x): (&Expected, &f64)| match self.problem.pass() {
            Pass::FrozenBackward => g * factor,
            _ => (g - centre - normalised(x) * slope) * factor,
        };
        vec![
            (Arg::Dx, g.iter().zip(x).map(dx).collect()),
            (Arg::DResidual, g),
            (Arg::DScale, vec![dscale]),
            (Arg::DShift, vec![dshift]),
            (Arg::GradSums, vec![count, dshift, dscale]),
        ]
        .into_iter()
        .filter(|&(arg, _)| self.problem.access(arg) != Some(Access::Read))
        .collect()
    }

    /// `dy` times the activation's derivative.
    fn behind_activation(&self, x: &[f64], statistics: &Statistics) -> Vec<Expected> {
        let activation = self.problem.activation();
        let at = match activation.derivative() {
            Derivative::One => vec![Expected::ANY; x.len()],
            Derivative::FromOutput => (self.read)(Arg::Y).into_iter().map(Expected::term).collect(),
            Derivative::FromInput => self.before_activation(x, statistics),
        };
        let tolerance = Tolerance::CONTRACT.of(self.problem.dtype());
        let dy = (self.read)(Arg::Dy).into_iter();
        dy.zip(at).map(|(dy, at)| gradient(activation, dy, at, tolerance)).collect()
    }

    fn parameter(&self, arg: Arg) -> Option<f64> {
        self.problem.has(arg).then(|| (self.read)(arg)[0])
    }
}

/// Makes the expected remainder of the mean fit the mean that was `stored` beside it.
pub(crate) fn settle_remainder(arg: Arg, expected: &mut [Expected], stored: &[f64]) {
    let mean = match arg {
        Arg::Saved => 0,
        Arg::Moments => 1,
        _ => return,
    };
    if expected[mean].value.is_finite() && expected[mean].size.is_finite() {
        expected[mean + 1].value += expected[mean].value - stored[mean];
    } else {
        expected[mean + 1] = Expected::ANY;
    }
}

/// A channel's statistics. Given ones have a count of 0.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Statistics {
    count: f64,
    pub(crate) mean: f64,
    remainder: f64,
    pub(crate) variance: f64,
}

impl Statistics {
    pub(crate) fn of(x: &[f64]) -> Self {
        let Some(&pivot) = x.first() else { return Self::default() };
        let count = x.len() as f64;
        let mean = pivot + compensated(x.iter().map(|x| x - pivot)) / count;
        let remainder = compensated(x.iter().map(|x| x - mean)) / count;
        let centred = Self { count, mean, remainder, variance: 0.0 };
        let squares = compensated(x.iter().map(|&x| centred.centre(x)).map(|d| d * d));
        Self { variance: squares / count, ..centred }
    }

    fn centre(&self, x: f64) -> f64 {
        (x - self.mean) - self.remainder
    }

    fn inverse_deviation(&self, epsilon: f64) -> f64 {
        let total = self.variance + epsilon;
        if total == 0.0 { 0.0 } else { total.sqrt().recip() }
    }

    /// The mean, its remainder and the variance.
    fn expected(&self) -> [Expected; 3] {
        if self.count == 0.0 {
            return [Expected::ANY; 3];
        }
        let deviation = self.variance.sqrt();
        [
            Expected { value: self.mean, size: self.mean.abs() + deviation },
            Expected { value: self.remainder, size: deviation },
            Expected::term(self.variance),
        ]
    }
}

fn sum(terms: impl Iterator<Item = Expected>) -> Expected {
    let mut size = 0.0;
    let value = compensated(terms.inspect(|term| size += term.size).map(|term| term.value));
    Expected { value, size }
}

/// A sum that keeps what each addition rounds away.
fn compensated(terms: impl Iterator<Item = f64>) -> f64 {
    let (sum, lost) = terms.fold((0.0, 0.0), |(sum, lost): (f64, f64), term| {
        let next = sum + term;
        let taken = next - sum;
        (next, lost + ((sum - (next - taken)) + (term - taken)))
    });
    sum + lost
}

#[cfg(test)]
mod tests {
    use batchnorm_core::{Layout, Op, SavedRef, View, ViewMut};

    use super::*;

    /// With no epsilon, the sizes are exactly the contract's. An epsilon only makes them smaller.
    #[test]
    fn the_sizes_are_those_of_the_contract() -> batchnorm_core::Result<()> {
        // x̂ is -0.5 four times, and then 2.
        let read = |arg| match arg {
            Arg::X => vec![0.0, 0.0, 0.0, 0.0, 5.0],
            Arg::Dy => vec![1.0, -2.0, 0.0, 0.0, 3.0],
            Arg::Scale => vec![-10.0],
            Arg::Shift => vec![0.25],
            _ => unreachable!("the calls have no {arg}"),
        };
        let size = |op: Op, output, index: usize| {
            let problem = &op.scale(&[0f64]).problem().unwrap();
            let outputs = Channel { problem, blend: None, read: &read }.outputs();
            outputs.into_iter().find(|it| it.0 == output).unwrap().1[index].size
        };
        let (layout, mut tensor, mut sum) = (Layout::channels_first(&[5, 1])?, [0f64; 5], [0f64]);
        let x = View::new(&[0f64; 5], &layout)?;
        let forward = Op::forward(x, ViewMut::new(&mut tensor, &layout)?).epsilon(0.0);
        assert_eq!(size(forward.shift(&[0f64]), Arg::Y, 4), 10.0 + 20.0 + 0.25);

        let backward =
            |epsilon| Op::backward(x, x, SavedRef::from_variance(&[0f64], &[0f64], epsilon));
        assert_eq!(size(backward(0.0).dshift(&mut sum), Arg::DShift, 0), 6.0);
        assert_eq!(size(backward(0.0).dscale(&mut sum), Arg::DScale, 0), 3.0 * 1.5 + 3.0 * 3.0);
        assert!(size(backward(12.0).dscale(&mut sum), Arg::DScale, 0) <= 3.0 * 1.25 + 3.0 * 2.0);
        let dx = size(backward(0.0).dx(ViewMut::new(&mut tensor, &layout)?), Arg::Dx, 4);
        assert!((dx - 5.0 * (3.0 + 6.0 / 5.0 + 3.0 * 13.5 / 5.0)).abs() < 1e-12);
        Ok(())
    }
}
