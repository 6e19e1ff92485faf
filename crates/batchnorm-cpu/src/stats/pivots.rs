//! The pivot that a channel's moments are summed around: the mean of a few of its values.

use arrayvec::ArrayVec;
use batchnorm_core::{Arg, ChannelAxis, DType, Element, Geometry};

use crate::simd::two_to;

const MAX_PIVOT_SAMPLES: usize = 16;

/// The values of a channel that its pivot is the mean of. With more, a second sweep is rarer. In
/// planes each costs a cache miss, and a second sweep takes only a few channels.
fn pivot_samples(values: usize, plane: usize) -> usize {
    let samples = if plane > 1 { values.isqrt() / 8 } else { values / 128 };
    samples.clamp(4, MAX_PIVOT_SAMPLES).next_power_of_two().min(values)
}

/// The channels whose samples are collected at once.
const COLLECTED: usize = 32;

/// Offsets within a channel of `x`.
#[derive(Clone, Debug)]
pub(crate) struct Samples(ArrayVec<usize, MAX_PIVOT_SAMPLES>);

impl Samples {
    /// Spreads positions by the golden ratio, which no period of the data can line up with.
    /// `nearest_valid` may move or drop each.
    pub(crate) fn new(geometry: &Geometry, nearest_valid: impl Fn(usize) -> Option<usize>) -> Self {
        const GOLDEN_FRACTION: u64 = 0x9e37_79b9_7f4a_7c15;
        let inner = geometry.inner();
        let values = geometry.rows() * inner.size;
        let offset = |sample: usize| {
            let fraction = GOLDEN_FRACTION.wrapping_mul(sample as u64);
            let position = nearest_valid(((u128::from(fraction) * values as u128) >> 64) as usize)?;
            let row = geometry.row_offsets(position / inner.size)[Arg::X];
            Some(row + position % inner.size * inner.strides[Arg::X])
        };
        Self((1..=pivot_samples(values, inner.size)).filter_map(offset).collect())
    }

    /// Writes the pivots of the channels from `first` on. They are finite, and exact in `T::Param`.
    /// `value` reads `x` at an offset.
    #[inline(always)]
    pub(crate) fn pivots<T: Element>(
        &self,
        value: impl Fn(usize) -> T,
        axis: ChannelAxis,
        first: usize,
        pivots: &mut [f64],
    ) {
        pivots.fill(0.0);
        for sample in &self.0 {
            if (axis.block, axis.stride) == (1, 1) {
                let channels = pivots.iter_mut().zip(first..);
                channels.for_each(|(sum, channel)| *sum += widen(value(sample + channel)));
                continue;
            }
            // A loop that only collects keeps more cache misses in flight, and the next vectorises.
            for (sums, first) in pivots.chunks_mut(COLLECTED).zip((first..).step_by(COLLECTED)) {
                let mut values = [T::default(); COLLECTED];
                let channels = values[..sums.len()].iter_mut().zip(first..);
                match axis.block {
                    1 => channels
                        .for_each(|(to, channel)| *to = value(sample + channel * axis.stride)),
                    _ => channels
                        .for_each(|(to, channel)| *to = value(sample + axis.offset(channel))),
                }
                sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += widen(value));
            }
        }
        let share = 1.0 / self.0.len() as f64;
        for pivot in pivots {
            let mean = T::Param::from_f64(*pivot * share).to_f64();
            *pivot = if mean.is_finite() { mean } else { 0.0 };
        }
    }
}

/// `to_f64` for finite values, without the branches and calls that keep a loop from vectorising.
#[inline(always)]
fn widen<T: Element>(value: T) -> f64 {
    let bits = || u64::from(bytemuck::cast::<T, u16>(value));
    // Move the fields to an f64's places, then correct the exponent's bias.
    let rebuild = |fraction_bits: u32, bias: i64| {
        f64::from_bits((bits() & 0x8000) << 48 | (bits() & 0x7fff) << (52 - fraction_bits))
            * two_to(1023 - bias)
    };
    match T::DTYPE {
        DType::F16 => rebuild(10, 15),
        DType::BF16 => rebuild(7, 127),
        DType::F32 | DType::F64 => value.to_f64(),
    }
}
