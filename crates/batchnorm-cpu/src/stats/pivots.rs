//! The pivot that a channel's moments are summed around: a trimmed mean of a few of its values.

use arrayvec::ArrayVec;
use batchnorm_core::{Arg, ChannelAxis, DType, Element, Geometry};

use super::channels::{Channels, MAGNIFICATION, TINY};
use crate::simd::{Float, two_to};

const MAX_SAMPLES: usize = 10;

/// The channels whose samples are collected at once.
const LANES: usize = 16;

/// How many of a channel's values to sample. With more, a second sweep is rarer. In planes each costs
/// a cache miss, and a second sweep takes fewer neighbours along.
fn sample_count(values: usize, plane: usize) -> usize {
    match values {
        // No value of so few is too far from their mean.
        ..=4 => values.min(1),
        4096.. if plane == 1 => MAX_SAMPLES,
        _ => 6,
    }
}

/// Offsets within a channel of `x`.
#[derive(Clone, Debug)]
pub(crate) struct Samples(ArrayVec<usize, MAX_SAMPLES>);

impl Samples {
    /// Spreads positions by the golden ratio, which no period of the data can line up with.
    /// `nearest_valid` may move each, or drop all.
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
        Self((1..=sample_count(values, inner.size)).filter_map(offset).collect())
    }

    /// Starts measuring the channels from `first` on: their centers become the pivots, which are finite
    /// and exact in `F`. Returns whether any is magnified. `value` reads `x` at an offset.
    #[inline(always)]
    pub(crate) fn start<F: Float, T: Element<Param = F>>(
        &self,
        value: impl Fn(usize) -> T,
        (axis, first): (ChannelAxis, usize),
        channels: &mut Channels,
    ) -> bool {
        let mut samples = [[T::default(); LANES]; MAX_SAMPLES];
        let samples = &mut samples[..self.0.len().max(1)];
        let (pivots, magnifications) =
            (&mut *channels.coefficients.center, &mut *channels.coefficients.y_scale);
        for (index, (pivots, sizes)) in
            pivots.chunks_mut(LANES).zip(magnifications.chunks_mut(LANES)).enumerate()
        {
            // A loop that only collects keeps more cache misses in flight, and the next vectorises.
            let first = first + index * LANES;
            for (values, sample) in samples.iter_mut().zip(&self.0) {
                let lanes = values.iter_mut().zip(first..);
                // Constants let the compiler unroll the common cases.
                match (axis.block, axis.stride, pivots.len()) {
                    (1, 1, LANES) => lanes.for_each(|(to, at)| *to = value(sample + at)),
                    (1, stride, LANES) => {
                        lanes.for_each(|(to, at)| *to = value(sample + at * stride))
                    }
                    (.., len) => {
                        lanes.take(len).for_each(|(to, at)| *to = value(sample + axis.offset(at)))
                    }
                }
            }
            match (pivots.as_mut_array(), sizes.as_mut_array()) {
                (Some(pivots), Some(sizes)) => [*pivots, *sizes] = summarise(samples),
                _ => {
                    let [means, bounds] = summarise(samples);
                    for (lane, (pivot, size)) in pivots.iter_mut().zip(sizes).enumerate() {
                        (*pivot, *size) = (means[lane], bounds[lane]);
                    }
                }
            }
        }
        let mut any_tiny = false;
        for (pivot, size) in pivots.iter_mut().zip(magnifications) {
            let is_tiny = (F::DTYPE == DType::F32) & (*size > 0.0) & (*size < TINY);
            *pivot = if pivot.is_finite() { *pivot } else { 0.0 };
            *size = if is_tiny { MAGNIFICATION } else { 1.0 };
            any_tiny |= is_tiny;
        }
        channels.needs_f64.fill(0);
        any_tiny
    }
}

/// For each lane: the mean without the least and the greatest sample, and a bound on their sizes. One
/// outlier, as in sparse data, then does no harm. Equal samples give exactly their value.
#[inline(always)]
fn summarise<F: Float, T: Element<Param = F>>(samples: &[[T; LANES]]) -> [[f64; LANES]; 2] {
    let [mut first, mut sum, mut least, mut greatest] = [[F::default(); LANES]; 4];
    for lane in 0..LANES {
        first[lane] = widen(samples[0][lane]);
    }
    for sample in &samples[1..] {
        for lane in 0..LANES {
            let gap = widen(sample[lane]) - first[lane];
            sum[lane] = sum[lane] + gap;
            least[lane] = if gap < least[lane] { gap } else { least[lane] };
            greatest[lane] = if gap > greatest[lane] { gap } else { greatest[lane] };
        }
    }
    let share = F::from_f64(1.0 / samples.len().saturating_sub(2).max(1) as f64);
    let [mut means, mut bounds] = [[0.0; LANES]; 2];
    for lane in 0..LANES {
        means[lane] = (first[lane] + (sum[lane] - least[lane] - greatest[lane]) * share).to_f64();
        bounds[lane] = first[lane].to_f64().abs() + (greatest[lane] - least[lane]).to_f64();
    }
    [means, bounds]
}

/// A finite value in its parameter type, without the branches and calls that keep a loop from
/// vectorising.
#[inline(always)]
fn widen<F: Float, T: Element<Param = F>>(value: T) -> F {
    let bits = || u32::from(bytemuck::cast::<T, u16>(value));
    match T::DTYPE {
        // Move the fields to an f32's places, then correct the exponent's bias.
        DType::F16 => bytemuck::cast(
            f32::from_bits((bits() & 0x8000) << 16 | (bits() & 0x7fff) << 13)
                * two_to(127 - 15) as f32,
        ),
        DType::BF16 => bytemuck::cast(bits() << 16),
        DType::F32 | DType::F64 => bytemuck::cast(value),
    }
}
