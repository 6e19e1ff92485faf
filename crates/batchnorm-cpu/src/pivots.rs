//! The pivot that a channel's moments are summed around: the mean of a few of its values.

use arrayvec::ArrayVec;
use batchnorm_core::{Arg, ChannelAxis, DType, Element, Geometry};

use crate::simd::two_to;
use crate::tuning::{MAX_PIVOT_SAMPLES, pivot_samples};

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
        Self((1..=pivot_samples(values)).filter_map(offset).collect())
    }

    /// Writes the pivots of the channels from `first` on. They are finite, and exact in `T::Param`.
    ///
    /// # Safety
    ///
    /// `x` must be the tensor that the samples and `axis` describe, and have these channels.
    #[inline(always)]
    pub(crate) unsafe fn take<T: Element>(
        &self,
        x: *const T,
        axis: ChannelAxis,
        first: usize,
        pivots: &mut [f64],
    ) {
        // SAFETY: the caller's.
        let value = |offset: usize| widen(unsafe { *x.add(offset) });
        if axis.block == 1 && axis.stride == 1 {
            pivots.fill(0.0);
            for sample in &self.0 {
                pivots
                    .iter_mut()
                    .zip(first + sample..)
                    .for_each(|(sum, offset)| *sum += value(offset));
            }
        } else {
            for (sum, channel) in pivots.iter_mut().zip(first..) {
                *sum = self
                    .0
                    .iter()
                    .fold(0.0, |sum, sample| sum + value(axis.offset(channel) + sample));
            }
        }
        let share = 1.0 / self.0.len() as f64;
        for pivot in pivots {
            let mean = T::Param::from_f64(*pivot * share).to_f64();
            *pivot = if mean.is_finite() { mean } else { 0.0 };
        }
    }
}

/// `to_f64` for finite values. `half` converts an f16 through a call, which no loop can vectorise.
#[inline(always)]
fn widen<T: Element>(value: T) -> f64 {
    if T::DTYPE != DType::F16 {
        return value.to_f64();
    }
    // Move the fields to an f64's places, then correct the exponent's bias.
    let bits = u64::from(bytemuck::cast::<T, u16>(value));
    f64::from_bits((bits & 0x8000) << 48 | (bits & 0x7fff) << 42) * two_to(1023 - 15)
}
