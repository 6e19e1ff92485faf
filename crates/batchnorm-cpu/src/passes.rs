//! Each pass, as a composition of the four steps on a group of channels.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::atomic::AtomicBool;

use batchnorm_core::{Access, Arg, Attached, Call, DType, Element, GradSums, Moments, Param, Pass};
use batchnorm_core::{Problem, SavedArray, with_element};

use crate::backend::Recipe;
use crate::group::{Channels, Count};
use crate::kernels::{Step, ValidityBits};
use crate::pivots::Samples;
use crate::schedule::Sharing;
use crate::scratch::GroupSpace;
use crate::simd::two_to;
use crate::sweep::{Job, Sweep};
use crate::team::{Order, Team};
use crate::validity;

/// How often a channel may be swept again: once to move to f64, and twice to find its mean there.
const MAX_REPEATS: usize = 3;

/// # Safety
///
/// As for [`Kernel::run`](batchnorm_core::Kernel::run).
pub(crate) unsafe fn run(recipe: &Recipe, call: &Call) -> Attached {
    let Recipe { tiling, schedule, .. } = recipe;
    let mut job = Job {
        recipe,
        call,
        values: tiling.geometry.rows() * tiling.geometry.inner().size,
        samples: &recipe.samples,
        validity: None,
        gate_bits_incomplete: AtomicBool::new(false),
    };
    let valid_samples;
    if let Some(given) = call.validity() {
        // SAFETY: this part of the scratch is for these bits, and no worker has started.
        let bits = unsafe { &mut *recipe.scratch.validity_bits(call.address(Arg::Scratch)) };
        validity::fill(bits, given);
        valid_samples =
            Samples::new(&tiling.geometry, |position| validity::next_valid(bits, position));
        (job.values, job.samples) = (given.count(), &valid_samples);
        job.validity = Some(ValidityBits(NonNull::from(bits).cast()));
    }
    let everyone = Team { executor: &*recipe.executor, workers: schedule.workers };
    let alone = Team { workers: 1, ..everyone };
    let (across_groups, within_group) = match schedule.sharing {
        Sharing::WholeGroups => (everyone, alone),
        Sharing::EachStep => (alone, everyone),
    };
    across_groups.share(
        tiling.channels.div_ceil(schedule.group),
        Order::Ascending,
        &|worker, groups| {
            let space = recipe.scratch.group_space(call.address(Arg::Scratch), worker);
            for start in groups.map(|group| group * schedule.group) {
                let seat = Seat { job: &job, team: within_group, worker, space };
                let channels = start..tiling.channels.min(start + schedule.group);
                match recipe.dtype {
                    DType::F64 => Group::<f64>::new(seat, channels).run(),
                    _ => Group::<f32>::new(seat, channels).run(),
                }
            }
        },
    );
    let attached =
        !call.address::<u8>(Arg::Attachment).is_null() && !job.gate_bits_incomplete.into_inner();
    if attached { Attached::Yes } else { Attached::No }
}

/// Where a group runs. The space, and the team's workspaces from `worker` on, are its alone.
#[derive(Clone, Copy)]
struct Seat<'a> {
    job: &'a Job<'a>,
    team: Team<'a>,
    worker: usize,
    space: GroupSpace,
}

/// Some channels that no other group has, with parameters of type `P`. Ranges of its channels count
/// from its first.
struct Group<'a, P> {
    seat: Seat<'a>,
    problem: &'a Problem,
    /// Its channels in the tensor, with padding.
    channels: Range<usize>,
    /// How many of them are not padding.
    real: usize,
    count: Count,
    param: PhantomData<P>,
}

/// Runs a block on a [`Channels`] view of the group, compiled for the recipe's instruction set.
macro_rules! per_channel {
    ($group:expr, $range:expr, |$channels:ident| $body:expr) => {{
        let (space, range): (GroupSpace, Range<usize>) = ($group.seat.space, $range);
        $group.seat.job.recipe.isa.vectorized(
            #[inline(always)]
            || {
                // SAFETY: the space is the group's, and no sweep or other view runs meanwhile.
                let $channels = &mut unsafe { Channels::new(&space, range) };
                $body
            },
        )
    }};
}

impl<'a, P: Param> Group<'a, P> {
    fn new(seat: Seat<'a>, channels: Range<usize>) -> Self {
        let problem = seat.job.call.problem();
        let real = problem.channels().min(channels.end) - channels.start;
        let count = Count::new(seat.job.values);
        Self { seat, problem, channels, real, count, param: PhantomData }
    }

    fn run(&self) {
        self.clear_padding();
        match self.problem.pass() {
            Pass::Inference => {
                if self.problem.updates() {
                    self.measure();
                    self.update_running();
                }
                self.load_given();
                self.apply();
            }
            Pass::Forward => {
                self.measure();
                self.update_running();
                self.save();
                self.apply();
            }
            Pass::Backward => {
                self.load_saved();
                self.backward();
            }
            Pass::FrozenBackward => {
                self.load_given();
                self.backward();
            }
            Pass::Moments => {
                self.measure();
                self.store_moments();
            }
            Pass::Apply => {
                self.load_moments();
                self.update_running();
                self.apply();
            }
            Pass::GradSums | Pass::GradApply => {
                self.load_moments();
                self.backward();
            }
        }
    }

    /// Finds the batch's moments.
    fn measure(&self) {
        let (count, epsilon) = (self.count, self.problem.epsilon());
        with_element!(self.problem.dtype(), T => self.sample_pivots::<T>());
        self.reduce(Step::Moments, 0..self.channels.len(), MAX_REPEATS, &|range| {
            per_channel!(self, range, |channels| channels.settle_moments::<P>(count, epsilon));
        });
        per_channel!(self, 0..self.real, |channels| channels.invert_variances(epsilon));
    }

    fn apply(&self) {
        self.settle_affine();
        self.sweep(Step::Apply, 0..self.channels.len());
    }

    /// As much of `grad_sums` and `grad_apply` as the gradients asked for need.
    fn backward(&self) {
        let (problem, count) = (self.problem, self.count);
        let through_statistics = problem.has(Arg::Dx) && problem.pass() != Pass::FrozenBackward;
        let given =
            self.input::<GradSums>(Arg::GradSums, 0).filter(|_| problem.pass() == Pass::GradApply);
        self.settle_affine();
        if let Some(given) = given {
            per_channel!(self, 0..self.real, |channels| {
                for (channel, given) in given.iter().enumerate() {
                    (channels.sums[0][channel], channels.sums[1][channel]) =
                        (given.dshift, given.dscale);
                }
            });
        } else if through_statistics
            || [Arg::DScale, Arg::DShift, Arg::GradSums].iter().any(|&arg| problem.has(arg))
        {
            self.reduce(Step::GradSums, 0..self.channels.len(), 1, &|range| {
                per_channel!(self, range, |channels| channels.settle_grad_sums::<P>(count));
            });
            self.store_grad_sums();
        }
        if problem.has(Arg::Dx) || problem.has(Arg::DResidual) {
            per_channel!(self, 0..self.real, |channels| {
                if !through_statistics {
                    channels.sums.iter_mut().for_each(|sums| sums.fill(0.0));
                }
                match given {
                    Some(given) => channels.settle_grad_apply::<P>(|channel| given[channel].count),
                    None => channels.settle_grad_apply::<P>(|_| count.values),
                }
            });
            self.sweep(Step::GradApply, 0..self.channels.len());
        }
    }

    /// Sweeps a reducing step over `range` and lets `settle` judge the sums. Then does the same for
    /// the quanta where it asked for that.
    fn reduce(
        &self,
        step: Step,
        range: Range<usize>,
        repeats: usize,
        settle: &dyn Fn(Range<usize>),
    ) {
        self.sweep(step, range.clone());
        let real = range.start..range.end.min(self.real);
        self.merge_chunks(real.clone());
        settle(real.clone());

        let again = |range: Range<usize>| {
            per_channel!(self, range, |channels| channels.again.iter().fold(0, |a, b| a | b) != 0)
        };
        if repeats == 0 || !again(real.clone()) {
            return;
        }
        let quantum = self.seat.job.recipe.tiling.quantum;
        let mut start = real.start;
        while start < real.end {
            let flagged = |&first: &usize| again(first..real.end.min(first + quantum));
            let end =
                (start..real.end).step_by(quantum).take_while(flagged).count() * quantum + start;
            if end > start {
                self.reduce(step, start..end.min(range.end), repeats - 1, settle);
            }
            start = end + quantum;
        }
    }

    fn sweep(&self, step: Step, range: Range<usize>) {
        let Seat { job, team, worker, space } = self.seat;
        // SAFETY: the flags are the group's, and no view of it lives during a sweep.
        let wide = unsafe { from_raw_parts(space.flags[0], self.channels.len()) };
        let sweep = Sweep { job, step, group: self.channels.clone(), space, wide };
        let first = self.channels.start;
        // SAFETY: the channels and the seat are the group's, and each caller has set the coefficients.
        unsafe { sweep.run(first + range.start..first + range.end, team, worker) };
    }

    /// Adds the chunks' partial sums, in order.
    fn merge_chunks(&self, range: Range<usize>) {
        let (partials, chunks) = (self.seat.space.partials, self.seat.job.recipe.tiling.chunks);
        per_channel!(self, range.clone(), |channels| {
            for (sums, partials) in channels.sums.iter_mut().zip(partials) {
                sums.fill(0.0);
                for place in (0..chunks).map(|chunk| chunk * self.channels.len() + range.start) {
                    // SAFETY: the sweep has filled them, and is over.
                    let partials = unsafe { from_raw_parts(partials.add(place), sums.len()) };
                    sums.iter_mut()
                        .zip(partials)
                        .for_each(|(sum, partial)| *sum += partial * self.count.weight);
                }
            }
        });
    }

    fn sample_pivots<T: Element>(&self) {
        let Job { recipe, call, samples, .. } = self.seat.job;
        let axis = recipe.tiling.geometry.channel_axis(Arg::X);
        per_channel!(self, 0..self.real, |channels| {
            channels.wide.fill(0);
            // SAFETY: the samples and the axis are this problem's.
            unsafe {
                samples.take::<T>(
                    call.address(Arg::X),
                    axis,
                    self.channels.start,
                    channels.coefficients.center,
                )
            };
        });
    }

    fn settle_affine(&self) {
        let (scale, shift) = (self.input(Arg::Scale, 0), self.input(Arg::Shift, 0));
        per_channel!(self, 0..self.real, |channels| channels.settle_affine::<P>(scale, shift));
    }

    /// Padding lanes are swept with the rest of their block, and their results dropped.
    fn clear_padding(&self) {
        if self.real < self.channels.len() {
            per_channel!(self, self.real..self.channels.len(), |channels| {
                channels.coefficients.as_mut().map(|values| values.fill(0.0));
                channels.wide.fill(0);
            });
        }
    }
}

/// Moving per-channel numbers between the call's arrays and the group.
impl<P: Param> Group<'_, P> {
    /// The group's part of the `index`th per-channel array of an argument, if the call has it.
    fn array<T>(&self, arg: Arg, index: usize) -> Option<*mut T> {
        let first = index * self.problem.channels() + self.channels.start;
        self.problem.has(arg).then(|| self.seat.job.call.address::<T>(arg).wrapping_add(first))
    }

    fn input<T>(&self, arg: Arg, index: usize) -> Option<&[T]> {
        let array =
            self.array(arg, index).filter(|_| self.problem.access(arg) == Some(Access::Read))?;
        // SAFETY: each use names the argument's own type, and the call only reads the array.
        Some(unsafe { from_raw_parts(array, self.real) })
    }

    /// Lends the group's part of an output to `write`, if the call has it.
    #[inline(always)]
    fn output<T>(&self, arg: Arg, index: usize, write: impl FnOnce(&mut [T])) {
        if let Some(array) = self.array(arg, index) {
            // SAFETY: each use names the argument's own type, and these entries are the group's.
            write(unsafe { from_raw_parts_mut(array, self.real) });
        }
    }

    fn load_given(&self) {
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

    fn load_moments(&self) {
        let moments = self.input::<Moments>(Arg::Moments, 0).expect("these passes have moments");
        per_channel!(self, 0..self.real, |channels| {
            moments
                .iter()
                .enumerate()
                .for_each(|(channel, moments)| channels.set_moments::<P>(channel, moments));
            channels.invert_variances(self.problem.epsilon());
        });
    }

    fn store_moments(&self) {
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

    fn save(&self) {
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
                            .for_each(|(to, &from)| *to = P::from_f64(from));
                    },
                );
            }
        });
    }

    fn load_saved(&self) {
        let [mean, remainder, inverse] =
            [SavedArray::Mean, SavedArray::Remainder, SavedArray::InverseDeviation].map(|array| {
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
                widen(inverse, channels.inverse);
            });
        }
        self.measure();
        per_channel!(self, 0..self.real, |channels| {
            for channel in (0..self.real).filter(|&channel| !lost(&inverse[channel])) {
                channels.coefficients.center[channel] = mean[channel].to_f64();
                channels.remainder[channel] = remainder[channel].to_f64();
                channels.inverse[channel] = inverse[channel].to_f64();
            }
        });
    }

    fn store_grad_sums(&self) {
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
                            Some(Access::Accumulate) => {
                                pairs.for_each(|(to, sum)| *to = P::from_f64(to.to_f64() + sum))
                            }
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

    fn update_running(&self) {
        let Some(update) = self.seat.job.call.running_update::<P>() else { return };
        // SAFETY: the channel exists, and is the group's.
        let apply = |channel: usize, batch: &Moments| unsafe {
            update.apply(self.channels.start + channel, batch)
        };
        per_channel!(self, 0..self.real, |channels| match self.input::<Moments>(Arg::Moments, 0) {
            Some(given) =>
                given.iter().enumerate().for_each(|(channel, batch)| apply(channel, batch)),
            None => (0..channels.len())
                .for_each(|channel| apply(channel, &channels.moments(channel, self.count.values))),
        });
    }
}

#[inline(always)]
fn widen<P: Param>(from: &[P], to: &mut [f64]) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to = from.to_f64());
}
