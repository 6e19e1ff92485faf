//! The per-channel algebra between the sweeps, in f64, and the checks that keep f32 sweeps accurate.
//!
//! Each loop is free of branches, so that it vectorises: with few values per channel, these loops
//! are most of a call.

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use batchnorm_core::{DType, Moments, Param, inverse_deviation};

use crate::kernels::{Coefficients, Step, folds_gain};
use crate::scratch::GroupSpace;
use crate::simd::two_to;

/// Coefficients up to this size cannot overflow an f32 intermediate whose result is in range.
const LARGE: f64 = two_to(60);
/// Below this size, what f32 loses to underflow is no longer negligible.
const SMALL: f64 = two_to(-100);

/// A center within this many deviations of zero need not be subtracted: the two
/// roundings that it then multiplies stay under a fifth of the contract.
const SMALL_CENTER: f64 = 16.0;

/// A view of some channels of a group. The mean is `center + remainder`, and the center is exact in
/// the parameter type.
pub(crate) struct Channels<'a> {
    pub(crate) coefficients: Coefficients<&'a mut [f64]>,
    pub(crate) remainder: &'a mut [f64],
    pub(crate) variance: &'a mut [f64],
    pub(crate) inverse: &'a mut [f64],
    /// A sweep's `Σ u` and `Σ u × d`, times a [`Count`]'s weight; then `dshift` and `dscale`.
    pub(crate) sums: [&'a mut [f64]; 2],
    /// Nonzero where f32 is not enough.
    pub(crate) wide: &'a mut [u8],
    /// Nonzero where the last sweep must be repeated.
    pub(crate) again: &'a mut [u8],
}

/// The values in each channel.
#[derive(Clone, Copy)]
pub(crate) struct Count {
    pub(crate) values: f64,
    /// A power of two near `1 / values`. Sums are scaled by it, exactly, so that f64 data cannot
    /// overflow them by being long.
    pub(crate) weight: f64,
}

impl Count {
    pub(crate) fn new(values: usize) -> Self {
        Self { values: values as f64, weight: two_to(-i64::from(values.max(1).ilog2())) }
    }
}

/// Whether `value` is finite and too large for an f32 sweep. No sweep can help one that is not finite.
#[inline(always)]
fn too_large(value: f64) -> bool {
    (value.abs() > LARGE) & value.is_finite()
}

#[inline(always)]
fn too_small(value: f64) -> bool {
    (value.abs() < SMALL) & (value != 0.0)
}

/// Fills `values` from a parameter that the call may lack.
#[inline(always)]
fn load<P: Param>(values: &mut [f64], given: Option<&[P]>, default: f64) {
    match given {
        Some(given) => widen(given, values),
        None => values.fill(default),
    }
}

#[inline(always)]
pub(crate) fn widen<P: Param>(from: &[P], to: &mut [f64]) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to = from.to_f64());
}

/// Drops a NaN's payload. The kernels' rounding to bf16 cannot take one, and which of two survives
/// an addition depends on how the compiler ordered them.
#[inline(always)]
pub(crate) fn canonical(value: f64) -> f64 {
    if value.is_nan() { f64::NAN } else { value }
}

#[inline(always)]
fn is_narrow<P: Param>() -> bool {
    P::DTYPE == DType::F32
}

impl Channels<'_> {
    /// # Safety
    ///
    /// The space must have these channels, and nothing else may use them while the view lives.
    #[inline(always)]
    pub(crate) unsafe fn new(space: &GroupSpace, channels: Range<usize>) -> Self {
        // SAFETY: the caller's.
        let numbers = |array: *mut f64| unsafe {
            from_raw_parts_mut(array.add(channels.start), channels.len())
        };
        // SAFETY: the caller's.
        let flags = |array: *mut u8| unsafe {
            from_raw_parts_mut(array.add(channels.start), channels.len())
        };
        Self {
            coefficients: space.coefficients.map(numbers),
            remainder: numbers(space.statistics[0]),
            variance: numbers(space.statistics[1]),
            inverse: numbers(space.statistics[2]),
            sums: [numbers(space.sums[0]), numbers(space.sums[1])],
            wide: flags(space.flags[0]),
            again: flags(space.flags[1]),
        }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.wide.len()
    }

    #[inline(always)]
    pub(crate) fn moments(&self, channel: usize, count: f64) -> Moments {
        let center = self.coefficients.center[channel];
        let Moments { count, mean, remainder, variance } =
            Moments::around(center, self.remainder[channel], self.variance[channel], count);
        let [mean, remainder, variance] = [mean, remainder, variance].map(canonical);
        Moments { count, mean, remainder, variance }
    }

    #[inline(always)]
    pub(crate) fn set_moments<P: Param>(&mut self, channel: usize, moments: &Moments) {
        let (center, remainder) = moments.split_mean::<P>();
        self.coefficients.center[channel] = center.to_f64();
        self.remainder[channel] = remainder;
        self.variance[channel] = moments.variance;
    }

    /// Turns a sweep's sums around the center into moments, and moves the center to the mean. Asks
    /// for another sweep where this one cannot be trusted.
    #[inline(always)]
    pub(crate) fn settle_moments<P: Param>(&mut self, count: Count, epsilon: f64) {
        let share = 1.0 / (count.values.max(1.0) * count.weight);
        for channel in 0..self.len() {
            let pivot = self.coefficients.center[channel];
            let (offset, square) = (self.sums[0][channel] * share, self.sums[1][channel] * share);
            let variance = square - offset * offset;
            let variance = if variance < 0.0 { 0.0 } else { variance };
            self.set_moments::<P>(channel, &Moments::around(pivot, offset, variance, count.values));

            // Rounding errors are a fraction of `square`, so it must not dwarf the variance.
            let far_pivot = square > 4.0 * variance;
            let in_f32 = is_narrow::<P>() & (self.wide[channel] == 0);
            // Around a pivot of ordinary size, no square can underflow: a zero is a constant.
            let constant = (square == 0.0)
                & (offset == 0.0)
                & ((pivot.abs() > two_to(-30)) | (pivot == 0.0) & (epsilon > SMALL));
            let out_of_range = !square.is_finite() | (square < SMALL) & !constant;
            let widen = in_f32 & out_of_range;
            if widen & !offset.is_finite() {
                self.coefficients.center[channel] = pivot;
            }
            self.wide[channel] |= u8::from(widen);
            self.again[channel] = u8::from(widen | far_pivot);
        }
    }

    #[inline(always)]
    pub(crate) fn invert_variances(&mut self, epsilon: f64) {
        for (inverse, &variance) in self.inverse.iter_mut().zip(&*self.variance) {
            *inverse = inverse_deviation(variance, epsilon);
        }
    }

    /// Folds the statistics and the parameters into the gain and the offset.
    #[inline(always)]
    pub(crate) fn settle_affine<P: Param>(&mut self, scale: Option<&[P]>, shift: Option<&[P]>) {
        let len = self.len();
        let Coefficients { center, gain, offset, .. } = &mut self.coefficients;
        load(gain, scale, 1.0);
        load(offset, shift, 0.0);
        for channel in 0..len {
            let slope = gain[channel] * self.inverse[channel];
            let values =
                [center[channel], slope, offset[channel] - self.remainder[channel] * slope];
            [center[channel], gain[channel], offset[channel]] = values.map(canonical);
            let large = values.into_iter().fold(false, |any, value| any | too_large(value));
            self.wide[channel] = u8::from(is_narrow::<P>() & large);
        }
    }

    /// Turns a sweep's sums into `dshift` and `dscale`. Asks for another sweep where f32 overflowed
    /// or products may have underflowed.
    #[inline(always)]
    pub(crate) fn settle_grad_sums<P: Param>(&mut self, count: Count) {
        let unweight = 1.0 / count.weight;
        for channel in 0..self.len() {
            let (plain, product) = (self.sums[0][channel], self.sums[1][channel]);
            let inverse = self.inverse[channel];
            self.sums[0][channel] = canonical(plain * unweight);
            self.sums[1][channel] =
                canonical((product - self.remainder[channel] * plain) * inverse * unweight);

            // An exact zero is the everyday result of a dead or constant channel. Underflow can
            // cause one too, but with these bounds only of a `dscale` below m × 2^-140.
            let truly_zero =
                (product == 0.0) & (inverse <= two_to(10)) & !too_small(plain * two_to(-40));
            let out_of_range =
                !(plain + product).is_finite() | (product.abs() < two_to(-124)) & !truly_zero;
            let widen = is_narrow::<P>() & out_of_range & (self.wide[channel] == 0);
            self.wide[channel] |= u8::from(widen);
            self.again[channel] = u8::from(widen);
        }
    }

    /// Folds `dshift` and `dscale`, as sums over `count(channel)` values, into the tilt and the bias,
    /// and the gain too if the data's type [takes that](folds_gain).
    #[inline(always)]
    pub(crate) fn settle_grad_apply<P: Param>(
        &mut self,
        data: DType,
        count: impl Fn(usize) -> f64,
    ) {
        let len = self.len();
        let Coefficients { gain, tilt, bias, .. } = &mut self.coefficients;
        for channel in 0..len {
            let share = 1.0 / count(channel);
            let (mean, moment) = (self.sums[0][channel] * share, self.sums[1][channel] * share);
            let factor = if folds_gain(data) { gain[channel] } else { 1.0 };
            let slope = -moment * factor * self.inverse[channel];
            let constant = -mean * factor - self.remainder[channel] * slope;
            let out_of_range = [gain[channel], moment * factor, slope, constant]
                .into_iter()
                .fold(false, |any, value| any | too_large(value) | too_small(value));
            [tilt[channel], bias[channel]] = [slope, constant].map(canonical);
            self.wide[channel] |= u8::from(is_narrow::<P>() & out_of_range);
        }
    }

    /// Moves each small center into the offset and the bias of a writing step, and says whether that
    /// left none. An output near zero then has the roundings of the center's share, within the contract.
    #[inline(always)]
    pub(crate) fn absorb_small_centers(&mut self, step: Step) -> bool {
        let len = self.len();
        let Coefficients { center, gain, offset, tilt, bias } = &mut self.coefficients;
        let mut any_left = false;
        for channel in 0..len {
            let mean = center[channel];
            let small = mean * mean <= SMALL_CENTER * SMALL_CENTER * self.variance[channel];
            let less =
                |term: f64, slope: f64| if small { canonical(term - mean * slope) } else { term };
            offset[channel] = less(offset[channel], gain[channel]);
            if step == Step::GradApply {
                bias[channel] = less(bias[channel], tilt[channel]);
            }
            center[channel] = if small { 0.0 } else { mean };
            any_left |= !small;
        }
        !any_left
    }
}
