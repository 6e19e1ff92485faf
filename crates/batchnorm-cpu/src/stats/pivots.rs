//! The pivot that a channel's moments are summed around: a trimmed mean of a few of its values.

use batchnorm_core::{Arg, ChannelAxis, DType, Element, Geometry};

use super::channels::{Channels, MAGNIFICATION, TINY};
use crate::kernels::Coefficients;
use crate::simd::{Float, two_to};

/// The channels whose samples are collected at once.
const COLLECTED: usize = 64;

/// Offsets within a channel of `x`. With more, a second sweep is rarer.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Samples {
    /// No value is valid.
    None,
    /// In planes each costs a cache miss, and a second sweep takes few neighbours along.
    Few([usize; 6]),
    Many([usize; 10]),
}

impl Samples {
    /// Spreads positions by the golden ratio, which no period of the data can line up with.
    /// `nearest_valid` may move each.
    pub(crate) fn new(geometry: &Geometry, nearest_valid: impl Fn(usize) -> Option<usize>) -> Self {
        const GOLDEN_FRACTION: u64 = 0x9e37_79b9_7f4a_7c15;
        const REPAYS_MANY: usize = 1024;
        let inner = geometry.inner();
        let values = geometry.rows() * inner.size;
        let Some(any) = nearest_valid(0).filter(|_| values > 0) else { return Self::None };
        let offset = |sample: usize| {
            let fraction = GOLDEN_FRACTION.wrapping_mul(sample as u64 + 1);
            let position = ((u128::from(fraction) * values as u128) >> 64) as usize;
            let position = nearest_valid(position).unwrap_or(any);
            let row = geometry.row_offsets(position / inner.size)[Arg::X];
            row + position % inner.size * inner.strides[Arg::X]
        };
        match values >= REPAYS_MANY && inner.size == 1 {
            true => Self::Many(std::array::from_fn(offset)),
            false => Self::Few(std::array::from_fn(offset)),
        }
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
        channels.needs_f64.fill(0);
        // The loops vectorise only over copies of the offsets, which none of their stores can change.
        match *self {
            Self::None => sample([0; 3], |_| T::default(), (axis, first), channels),
            Self::Few(offsets) => sample(offsets, value, (axis, first), channels),
            Self::Many(offsets) => sample(offsets, value, (axis, first), channels),
        }
    }
}

#[inline(always)]
fn sample<const N: usize, F: Float, T: Element<Param = F>>(
    offsets: [usize; N],
    value: impl Fn(usize) -> T,
    (axis, first): (ChannelAxis, usize),
    channels: &mut Channels,
) -> bool {
    let Coefficients { center, y_scale, .. } = &mut channels.coefficients;
    if (axis.block, axis.stride) == (1, 1) {
        return choose_pivots::<N, F>(center, y_scale, |sample, at| {
            widen(value(offsets[sample] + first + at))
        });
    }
    // A loop that only collects keeps more cache misses in flight, and the next vectorises.
    let (mut values, mut any_tiny) = ([[T::default(); COLLECTED]; N], false);
    for (index, (center, y_scale)) in
        center.chunks_mut(COLLECTED).zip(y_scale.chunks_mut(COLLECTED)).enumerate()
    {
        for at in 0..center.len() {
            let channel = axis.offset(first + index * COLLECTED + at);
            for (values, offset) in values.iter_mut().zip(offsets) {
                values[at] = value(offset + channel);
            }
        }
        any_tiny |= choose_pivots::<N, F>(center, y_scale, |sample, at| widen(values[sample][at]));
    }
    any_tiny
}

/// Takes each channel's mean without the least and the greatest sample, so that one outlier, as in
/// sparse data, does no harm. Equal samples give exactly their value.
#[inline(always)]
fn choose_pivots<const N: usize, F: Float>(
    pivots: &mut [f64],
    magnifications: &mut [f64],
    sample: impl Fn(usize, usize) -> F,
) -> bool {
    let (zero, mut any_tiny) = (F::default(), false);
    for channel in 0..pivots.len().min(magnifications.len()) {
        let (first, mut sum, mut least, mut greatest) = (sample(0, channel), zero, zero, zero);
        for index in 1..N {
            let gap = sample(index, channel) - first;
            sum = sum + gap;
            least = if least < gap { least } else { gap };
            greatest = if greatest > gap { greatest } else { gap };
        }
        let mean = (first + (sum - least - greatest) * F::from_f64(1.0 / (N - 2) as f64)).to_f64();
        let size = first.to_f64().abs() + (greatest - least).to_f64();
        let is_tiny = (F::DTYPE == DType::F32) & (size > 0.0) & (size < TINY);
        pivots[channel] = if mean.is_finite() { mean } else { 0.0 };
        magnifications[channel] = if is_tiny { MAGNIFICATION } else { 1.0 };
        any_tiny |= is_tiny;
    }
    any_tiny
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
