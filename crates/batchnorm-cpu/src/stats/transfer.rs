//! Moving per-channel numbers between a call's arrays and [`Channels`].

use batchnorm_core::{Access, DType, GradSums, Moments, Param, SavedArray};

use super::channels::{Channels, canonical, widen};
use crate::simd::two_to;

/// The [`SavedArray`]s, in order.
type Saved<T> = [T; SavedArray::COUNT];

/// Whether a deviation is so small that f32 had no room for its inverse or for the mean's remainder.
#[inline(always)]
fn is_lost<P: Param>(inverse: P) -> bool {
    P::DTYPE == DType::F32 && inverse.to_f64() > two_to(120)
}

impl Channels<'_> {
    #[inline(always)]
    fn saved(&mut self) -> Saved<&mut [f64]> {
        [self.coefficients.center, self.remainder, self.variance, self.inverse]
    }

    #[inline(always)]
    pub(crate) fn save<P: Param>(&mut self, saved: Saved<&mut [P]>) {
        for (saved, values) in saved.into_iter().zip(self.saved()) {
            saved.iter_mut().zip(values).for_each(|(to, from)| *to = P::from_f64(canonical(*from)));
        }
    }

    /// Returns whether that was enough. If not, the caller must measure the batch again, and then
    /// [keep the rest](Self::keep_saved).
    #[inline(always)]
    pub(crate) fn load_saved<P: Param>(&mut self, saved: Saved<&[P]>) -> bool {
        for (saved, values) in saved.into_iter().zip(self.saved()) {
            widen(saved, values);
        }
        let inverses = saved[SavedArray::InverseDeviation as usize];
        !inverses.iter().fold(false, |any, &inverse| any | is_lost(inverse))
    }

    /// Loads the channels whose saved statistics are enough, so that no channel depends on which
    /// others share its channel block.
    pub(crate) fn keep_saved<P: Param>(&mut self, saved: Saved<&[P]>) {
        let inverses = saved[SavedArray::InverseDeviation as usize];
        for (saved, values) in saved.into_iter().zip(self.saved()) {
            for channel in (0..values.len()).filter(|&channel| !is_lost(inverses[channel])) {
                values[channel] = saved[channel].to_f64();
            }
        }
    }

    #[inline(always)]
    pub(crate) fn load_given<P: Param>(&mut self, mean: &[P], variance: &[P]) {
        widen(mean, self.coefficients.center);
        widen(variance, self.variance);
        self.remainder.fill(0.0);
    }

    #[inline(always)]
    pub(crate) fn load_moments<P: Param>(&mut self, moments: &[Moments]) {
        for (channel, moments) in moments[..self.len()].iter().enumerate() {
            self.set_moments::<P>(channel, moments);
        }
    }

    #[inline(always)]
    pub(crate) fn store_moments(&self, count: f64, moments: &mut [Moments]) {
        for (channel, moments) in moments[..self.len()].iter_mut().enumerate() {
            *moments = self.moments(channel, count);
        }
    }

    #[inline(always)]
    pub(crate) fn load_grad_sums(&mut self, sums: &[GradSums]) {
        for (channel, sums) in sums[..self.len()].iter().enumerate() {
            (self.sums[0][channel], self.sums[1][channel]) = (sums.dshift, sums.dscale);
        }
    }

    #[inline(always)]
    pub(crate) fn store_grad_sums(&self, count: f64, sums: &mut [GradSums]) {
        for (channel, sums) in sums[..self.len()].iter_mut().enumerate() {
            *sums =
                GradSums { count, dshift: self.sums[0][channel], dscale: self.sums[1][channel] };
        }
    }
}

/// Writes `dshift` or `dscale`, or adds to it.
#[inline(always)]
pub(crate) fn store_gradient<P: Param>(sums: &[f64], gradient: &mut [P], access: Access) {
    let pairs = gradient.iter_mut().zip(sums);
    match access {
        Access::Accumulate => {
            pairs.for_each(|(to, sum)| *to = P::from_f64(canonical(to.to_f64() + sum)))
        }
        _ => pairs.for_each(|(to, &sum)| *to = P::from_f64(sum)),
    }
}
