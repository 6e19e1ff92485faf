//! The per-channel algebra between the sweeps, in f64, and the checks that keep f32 sweeps accurate.
//! "The per-channel algebra" in `docs/architecture.md` derives it.
//!
//! Each loop is free of branches, so that it vectorises: with few values per channel, these loops
//! are most of a call.

use std::ops::Range;

use batchnorm_core::{DType, Moments, Param, inverse_deviation};

use crate::kernels::{Coefficients, Mode, Step, dx_holds_y_scale};
use crate::simd::two_to;

/// Coefficients up to this size cannot overflow an f32 intermediate whose result is in range.
const LARGE: f64 = two_to(60);
/// Below this size, what f32 loses to underflow in a sum of squares is no longer negligible.
const SMALL: f64 = two_to(-100);
/// The same for a coefficient, which is rounded only once.
const SMALL_COEFFICIENT: f64 = two_to(-122);

/// The squares of values under `TINY` may underflow, as they do in channels that training has switched
/// off. Their deviations are summed magnified, which is exact.
pub(super) const TINY: f64 = two_to(-36);
pub(super) const MAGNIFICATION: f64 = two_to(80);

/// A center within this many deviations of zero need not be subtracted: the one rounding that it
/// then multiplies stays under a fifth of the contract. A residual adds another, and halves this.
const SMALL_CENTER: f64 = 32.0;

/// Some channels of a channel block. The mean is `center + remainder`, and the center is exact in the
/// parameter type.
pub(crate) struct Channels<'a> {
    pub(crate) coefficients: Coefficients<&'a mut [f64]>,
    pub(crate) remainder: &'a mut [f64],
    pub(crate) variance: &'a mut [f64],
    pub(crate) inverse: &'a mut [f64],
    /// A sweep's `Σ u` and `Σ u × d`, times a [`Count`]'s weight; then `dshift` and `dscale`.
    pub(crate) sums: [&'a mut [f64]; 2],
    /// Nonzero where f32 is not enough.
    pub(crate) needs_f64: &'a mut [u8],
    /// Nonzero where the last sweep must be repeated.
    pub(crate) needs_recompute: &'a mut [u8],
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
    (value.abs() < SMALL_COEFFICIENT) & (value != 0.0)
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
pub(super) fn widen<P: Param>(from: &[P], to: &mut [f64]) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to = from.to_f64());
}

/// Drops a NaN's payload. The kernels' rounding to bf16 cannot take one, and which of two survives
/// an addition depends on how the compiler ordered them.
#[inline(always)]
pub(super) fn canonical(value: f64) -> f64 {
    if value.is_nan() { f64::NAN } else { value }
}

#[inline(always)]
fn is_narrow<P: Param>() -> bool {
    P::DTYPE == DType::F32
}

impl Channels<'_> {
    /// How many arrays it has.
    pub(crate) const ARRAYS: usize = Coefficients::<()>::COUNT + 7;

    /// Some of the channels. Its arrays are then known to be equally long, so loops need no checks.
    #[inline(always)]
    pub(crate) fn slice(&mut self, range: Range<usize>) -> Channels<'_> {
        let [first, second] = &mut self.sums;
        Channels {
            coefficients: self.coefficients.as_mut().map(
                #[inline(always)]
                |values| &mut values[range.clone()],
            ),
            remainder: &mut self.remainder[range.clone()],
            variance: &mut self.variance[range.clone()],
            inverse: &mut self.inverse[range.clone()],
            sums: [&mut first[range.clone()], &mut second[range.clone()]],
            needs_f64: &mut self.needs_f64[range.clone()],
            needs_recompute: &mut self.needs_recompute[range],
        }
    }

    /// Readies a blocked layout's padding, which is swept with the rest and its results dropped.
    pub(crate) fn clear(&mut self) {
        self.coefficients.as_mut().map(|values| values.fill(0.0));
        self.needs_f64.fill(0);
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.needs_f64.len()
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
    /// for another sweep where this one cannot be trusted. `y_scale` holds the magnification.
    #[inline(always)]
    pub(crate) fn settle_moments<P: Param>(&mut self, count: Count, epsilon: f64) {
        let share = 1.0 / (count.values.max(1.0) * count.weight);
        for channel in 0..self.len() {
            let pivot = self.coefficients.center[channel];
            let (offset, square) = (self.sums[0][channel] * share, self.sums[1][channel] * share);
            let is_magnified = self.coefficients.y_scale[channel] != 1.0;
            // Around a pivot of ordinary size, or if magnified, no square underflows to nothing.
            let constant = (square == 0.0)
                & (offset == 0.0)
                & ((pivot.abs() >= TINY) | (pivot == 0.0) & (epsilon > SMALL) | is_magnified);
            let out_of_range = !square.is_finite() | (square < SMALL) & !constant;

            let shrink = if is_magnified { 1.0 / MAGNIFICATION } else { 1.0 };
            let (offset, square) = (offset * shrink, square * (shrink * shrink));
            let variance = square - offset * offset;
            let variance = if variance < 0.0 { 0.0 } else { variance };
            self.set_moments::<P>(channel, &Moments::around(pivot, offset, variance, count.values));

            // Rounding errors are a fraction of `square`, so it must not dwarf the variance.
            let far_pivot = square > 4.0 * variance;
            let in_f32 = is_narrow::<P>() & (self.needs_f64[channel] == 0);
            let widen = in_f32 & out_of_range;
            if widen & !offset.is_finite() {
                self.coefficients.center[channel] = pivot;
            }
            self.needs_f64[channel] |= u8::from(widen);
            self.needs_recompute[channel] = u8::from(widen | far_pivot);
        }
    }

    #[inline(always)]
    pub(crate) fn invert_variances(&mut self, epsilon: f64) {
        for (inverse, &variance) in self.inverse.iter_mut().zip(&*self.variance) {
            *inverse = inverse_deviation(variance, epsilon);
        }
    }

    /// Folds the statistics and the parameters into `y_scale` and `y_shift`.
    #[inline(always)]
    pub(crate) fn settle_affine<P: Param>(&mut self, scale: Option<&[P]>, shift: Option<&[P]>) {
        let len = self.len();
        let Coefficients { center, y_scale, y_shift, .. } = &mut self.coefficients;
        load(y_scale, scale, 1.0);
        load(y_shift, shift, 0.0);
        for channel in 0..len {
            let slope = y_scale[channel] * self.inverse[channel];
            let values =
                [center[channel], slope, y_shift[channel] - self.remainder[channel] * slope];
            [center[channel], y_scale[channel], y_shift[channel]] = values.map(canonical);
            let large = values.into_iter().fold(false, |any, value| any | too_large(value));
            self.needs_f64[channel] = u8::from(is_narrow::<P>() & large);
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
            let widen = is_narrow::<P>() & out_of_range & (self.needs_f64[channel] == 0);
            self.needs_f64[channel] |= u8::from(widen);
            self.needs_recompute[channel] = u8::from(widen);
        }
    }

    /// Folds `dshift` and `dscale`, as sums over `count(channel)` values, into `dx_slope` and `dx_offset`,
    /// and `y_scale` too if the data's type [takes that](dx_holds_y_scale).
    #[inline(always)]
    pub(crate) fn settle_grad_apply<P: Param>(
        &mut self,
        data: DType,
        count: impl Fn(usize) -> f64,
    ) {
        let len = self.len();
        let Coefficients { y_scale, dx_slope, dx_offset, .. } = &mut self.coefficients;
        for channel in 0..len {
            let share = 1.0 / count(channel);
            let (mean, moment) = (self.sums[0][channel] * share, self.sums[1][channel] * share);
            let factor = if dx_holds_y_scale(data) { y_scale[channel] } else { 1.0 };
            let slope = -moment * factor * self.inverse[channel];
            let constant = -mean * factor - self.remainder[channel] * slope;
            // `dx` has terms of at least `size`, and of `floor` wherever `x` is. The slope may underflow
            // as long as that floor dwarfs what is lost, which grows with the deviation.
            let (size, floor) =
                ((mean * factor).abs() + (moment * factor).abs(), (mean * factor).abs());
            let slope_counts = floor * floor
                < SMALL * SMALL * self.variance[channel] + SMALL_COEFFICIENT * SMALL_COEFFICIENT;
            let out_of_range = too_small(y_scale[channel])
                | too_small(size)
                | too_small(slope) & slope_counts
                | [y_scale[channel], moment * factor, slope, constant]
                    .into_iter()
                    .fold(false, |any, value| any | too_large(value));
            [dx_slope[channel], dx_offset[channel]] = [slope, constant].map(canonical);
            self.needs_f64[channel] |= u8::from(is_narrow::<P>() & out_of_range);
        }
    }

    /// Drops the slope of each channel that was just found constant, so that `y` needs no center there.
    #[inline(always)]
    pub(crate) fn flatten_constants(&mut self) {
        for (y_scale, &variance) in self.coefficients.y_scale.iter_mut().zip(&*self.variance) {
            *y_scale = if variance == 0.0 { 0.0 } else { *y_scale };
        }
    }

    /// Moves each small center into `y_shift` and `dx_offset` of a writing step, drops those that only
    /// meet slopes of zero, and says whether that left none. An output near zero then has the roundings
    /// of the center's share, within the contract.
    #[inline(always)]
    pub(crate) fn absorb_centers(&mut self, mode: &Mode) -> bool {
        let (len, computes_z, computes_dx) =
            (self.len(), mode.computes_z(), mode.step == Step::GradApply);
        let Coefficients { center, y_scale, y_shift, dx_slope, dx_offset } = &mut self.coefficients;
        let small = if mode.residual { SMALL_CENTER / 2.0 } else { SMALL_CENTER };
        let mut any_left = false;
        for channel in 0..len {
            let mean = center[channel];
            let is_idle = mean.is_finite()
                & (!computes_z | (y_scale[channel] == 0.0))
                & (!computes_dx | (dx_slope[channel] == 0.0));
            let absorbs = is_idle | (mean * mean <= small * small * self.variance[channel]);
            // With the slope as an f32 kernel has it, the center's share cancels whatever its rounding.
            let in_f32 = self.needs_f64[channel] == 0;
            let less = |term: f64, slope: f64| {
                let slope = if in_f32 { f64::from(slope as f32) } else { slope };
                if absorbs { canonical(term - mean * slope) } else { term }
            };
            y_shift[channel] = less(y_shift[channel], y_scale[channel]);
            if computes_dx {
                dx_offset[channel] = less(dx_offset[channel], dx_slope[channel]);
            }
            center[channel] = if absorbs { 0.0 } else { mean };
            any_left |= !absorbs;
        }
        !any_left
    }
}
