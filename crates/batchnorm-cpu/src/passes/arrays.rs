//! Moving per-channel numbers between the call's arrays and a group.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use batchnorm_core::{Access, Arg, DType, GradSums, Moments, Param, SavedArray};

use super::Group;
use crate::channels::{Channels, canonical, widen};
use crate::scratch::GroupSpace;
use crate::simd::two_to;

impl<P: Param> Group<'_, P> {
    /// The group's part of the `index`th per-channel array of an argument, if the call has it.
    fn array<T>(&self, arg: Arg, index: usize) -> Option<*mut T> {
        let first = index * self.problem.channels() + self.channels.start;
        self.problem.has(arg).then(|| self.seat.job.call.address::<T>(arg).wrapping_add(first))
    }

    pub(super) fn input<T>(&self, arg: Arg, index: usize) -> Option<&[T]> {
        let array =
            self.array(arg, index).filter(|_| self.problem.access(arg) == Some(Access::Read))?;
        // SAFETY: each use names the argument's own type, and the call only reads the array.
        Some(unsafe { from_raw_parts(array, self.real) })
    }

    /// Lends the group's part of an output to `write`, if the call has it.
    #[inline(always)]
    fn output<T>(&self, arg: Arg, index: usize, write: impl FnOnce(&mut [T])) {
        if let Some(array) = self.array(arg, index).filter(|_| self.seat.crew.writes_arrays()) {
            // SAFETY: each use names the argument's own type, and these entries are the group's.
            write(unsafe { from_raw_parts_mut(array, self.real) });
        }
    }

    pub(super) fn load_given(&self) {
        let (Some(mean), Some(variance)) =
            (self.input::<P>(Arg::Mean, 0), self.input::<P>(Arg::Variance, 0))
        else {
            unreachable!("these passes have given statistics")
        };
        per_channel!(self, 0..self.real, |channels| {
            widen(mean, channels.coefficients.center);
            widen(variance, channels.variance);
            channels.remainder.fill(0.0);
            channels.invert_variances(self.problem.epsilon());
        });
    }

    pub(super) fn load_moments(&self) {
        let moments = self.input::<Moments>(Arg::Moments, 0).expect("these passes have moments");
        per_channel!(self, 0..self.real, |channels| {
            moments
                .iter()
                .enumerate()
                .for_each(|(channel, moments)| channels.set_moments::<P>(channel, moments));
            channels.invert_variances(self.problem.epsilon());
        });
    }

    pub(super) fn store_moments(&self) {
        per_channel!(self, 0..self.real, |channels| {
            self.output(
                Arg::Moments,
                0,
                #[inline(always)]
                |moments| {
                    for (channel, moments) in moments.iter_mut().enumerate() {
                        *moments = channels.moments(channel, self.count.values);
                    }
                },
            );
        });
    }

    pub(super) fn save(&self) {
        per_channel!(self, 0..self.real, |channels| {
            for (array, values) in [
                (SavedArray::Mean, &*channels.coefficients.center),
                (SavedArray::Remainder, channels.remainder),
                (SavedArray::Variance, channels.variance),
                (SavedArray::InverseDeviation, channels.inverse),
            ] {
                self.output(
                    Arg::Saved,
                    array as usize,
                    #[inline(always)]
                    |saved: &mut [P]| {
                        saved
                            .iter_mut()
                            .zip(values)
                            .for_each(|(to, &from)| *to = P::from_f64(canonical(from)));
                    },
                );
            }
        });
    }

    pub(super) fn load_saved(&self) {
        use SavedArray::*;
        let [mean, remainder, variance, inverse] = [Mean, Remainder, Variance, InverseDeviation]
            .map(|array| {
                self.input::<P>(Arg::Saved, array as usize).expect("backward has saved statistics")
            });
        // A deviation this small leaves f32 no room for its inverse or for the mean's remainder.
        let lost = |inverse: &P| P::DTYPE == DType::F32 && inverse.to_f64() > two_to(120);
        if !self.seat.job.recipe.isa.vectorized(
            #[inline(always)]
            || inverse.iter().fold(false, |any, it| any | lost(it)),
        ) {
            return per_channel!(self, 0..self.real, |channels| {
                widen(mean, channels.coefficients.center);
                widen(remainder, channels.remainder);
                widen(variance, channels.variance);
                widen(inverse, channels.inverse);
            });
        }
        self.measure(self.seat.crew.again());
        per_channel!(self, 0..self.real, |channels| {
            for channel in (0..self.real).filter(|&channel| !lost(&inverse[channel])) {
                channels.coefficients.center[channel] = mean[channel].to_f64();
                channels.remainder[channel] = remainder[channel].to_f64();
                channels.variance[channel] = variance[channel].to_f64();
                channels.inverse[channel] = inverse[channel].to_f64();
            }
        });
    }

    pub(super) fn store_grad_sums(&self) {
        per_channel!(self, 0..self.real, |channels| {
            let [dshift, dscale] = &channels.sums;
            for (arg, sums) in [(Arg::DShift, dshift), (Arg::DScale, dscale)] {
                self.output(
                    arg,
                    0,
                    #[inline(always)]
                    |gradients: &mut [P]| {
                        let pairs = gradients.iter_mut().zip(&**sums);
                        match self.problem.access(arg) {
                            Some(Access::Accumulate) => pairs.for_each(|(to, sum)| {
                                *to = P::from_f64(canonical(to.to_f64() + sum))
                            }),
                            _ => pairs.for_each(|(to, &sum)| *to = P::from_f64(sum)),
                        }
                    },
                );
            }
            self.output(
                Arg::GradSums,
                0,
                #[inline(always)]
                |sums| {
                    for (channel, sums) in sums.iter_mut().enumerate() {
                        *sums = GradSums {
                            count: self.count.values,
                            dshift: dshift[channel],
                            dscale: dscale[channel],
                        };
                    }
                },
            );
        });
    }

    pub(super) fn update_running(&self) {
        let update = self.seat.job.call.running_update::<P>();
        let Some(update) = update.filter(|_| self.seat.crew.writes_arrays()) else { return };
        let (first, count) = (self.channels.start, self.count.values);
        // SAFETY: the channels exist, and are the group's.
        per_channel!(self, 0..self.real, |channels| unsafe {
            let range = first..first + channels.len();
            match self.input::<Moments>(Arg::Moments, 0) {
                Some(given) => update.apply(
                    range,
                    #[inline(always)]
                    |channel| given[channel],
                ),
                None => update.apply(
                    range,
                    #[inline(always)]
                    |channel| channels.moments(channel, count),
                ),
            }
        });
    }
}
