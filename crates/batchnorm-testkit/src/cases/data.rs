//! Seeded inputs. Each channel of each argument has its own stream of random numbers, so its values
//! do not depend on the layout.

use batchnorm_core::{Arg, Element, Layout};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;

use crate::reference::array::Array;

pub(crate) type Rng = Xoshiro256PlusPlus;

/// Well-conditioned random values for an argument of a call on tensors with this layout: a buffer
/// of the layout's span for a tensor, and `C` values otherwise. Each channel has a mean and a spread
/// of its own. Padding and gaps are zero.
pub fn ordinary<T: Element>(arg: Arg, layout: &Layout, seed: u64) -> Vec<T> {
    let array = match Arg::TENSORS.contains(&arg) {
        true => Array { dtype: T::DTYPE, layout: *layout },
        false => Array { dtype: T::DTYPE, ..Array::per_channel(arg, T::DTYPE, layout.channels()) },
    };
    let mut values = vec![T::default(); array.layout.span()];
    for channel in 0..layout.channels() {
        let draw = Draw { seed, arg, channel, len: array.layout.values_per_channel() };
        array.write(bytemuck::cast_slice_mut(&mut values), channel, &draw.ordinary());
    }
    values
}

/// How a channel's values vary, around 0 and on the scale of 1.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Pattern {
    Normal,
    /// In [0, 1).
    Uniform,
    /// Half near 1 and half near -1, so that no value is near the mean.
    Clusters,
    /// Rising evenly from 0 to 1.
    Ramp,
    /// Normal noise that is `height` higher from the middle on.
    Jump {
        height: f64,
    },
    /// Normal values times `noise`, and one `value` that far `along` the channel, from 0 to 1.
    Spike {
        noise: f64,
        value: f64,
        along: f64,
    },
    /// Normal values after a ReLU.
    Rectified,
    /// One value in a hundred is normal, and the rest are 0.
    Sparse,
    /// These values over and over, one channel after another.
    Cycle(&'static [f64]),
}

/// A pattern, stretched and moved.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Data {
    pattern: Pattern,
    factor: f64,
    offset: f64,
}

impl Pattern {
    pub(crate) const fn times(self, factor: f64) -> Data {
        Data { pattern: self, factor, offset: 0.0 }
    }
}

impl From<Pattern> for Data {
    fn from(pattern: Pattern) -> Self {
        pattern.times(1.0)
    }
}

impl Data {
    pub(crate) const fn plus(self, offset: f64) -> Self {
        Self { offset, ..self }
    }
}

/// One channel of one argument.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Draw {
    pub(crate) seed: u64,
    pub(crate) arg: Arg,
    pub(crate) channel: usize,
    pub(crate) len: usize,
}

impl Draw {
    fn rng(&self) -> Rng {
        let stream = (self.arg as u64) << 40 | self.channel as u64;
        Rng::seed_from_u64(self.seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ stream)
    }

    pub(crate) fn ordinary(&self) -> Vec<f64> {
        let mut rng = self.rng();
        let (mean, spread): (f64, f64) = (rng.random_range(-1.0..1.0), rng.random_range(0.5..2.0));
        let value = |index| match (self.arg, index) {
            (Arg::Variance | Arg::RunningVariance, _) => spread,
            // Either sign, and large enough to reach the upper kink of a ReLU6.
            (Arg::Scale, _) => (1.5 * spread).copysign(mean + 0.5),
            // A short channel must not be nearly constant by chance.
            (Arg::X, 0) => mean + spread * rng.random_range(0.5..1.5),
            (Arg::X, 1) => mean - spread * rng.random_range(0.5..1.5),
            _ => mean + spread * rng.sample::<f64, _>(StandardNormal),
        };
        (0..self.len).map(value).collect()
    }

    pub(crate) fn of(&self, data: Data) -> Vec<f64> {
        let (mut rng, len) = (self.rng(), self.len);
        let value = |index: usize| {
            let normal: f64 = rng.sample(StandardNormal);
            match data.pattern {
                Pattern::Normal => normal,
                Pattern::Uniform => rng.random(),
                Pattern::Clusters => rng.random_range(0.75..1.0) * [1.0, -1.0][index % 2],
                Pattern::Ramp => index as f64 / len as f64,
                Pattern::Jump { height } => normal + if index < len / 2 { 0.0 } else { height },
                Pattern::Spike { value, along, .. }
                    if index == ((len - 1) as f64 * along) as usize =>
                {
                    value
                }
                Pattern::Spike { noise, .. } => noise * normal,
                Pattern::Rectified => normal.max(0.0),
                Pattern::Sparse => normal * f64::from(rng.random_ratio(1, 100)),
                Pattern::Cycle(values) => values[(self.channel * len + index) % values.len()],
            }
        };
        // Adding an offset of 0 would turn -0 into 0.
        let moved = |value: f64| if data.offset == 0.0 { value } else { value + data.offset };
        (0..len).map(value).map(|value| moved(value * data.factor)).collect()
    }
}
