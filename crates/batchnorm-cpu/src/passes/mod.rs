//! Each pass, as a composition of the four steps on a group of channels.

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

mod arrays;

use std::marker::PhantomData;
use std::ops::Range;
use std::slice::from_raw_parts;

use batchnorm_core::{Arg, Element, GradSums, Param, Pass, Problem, with_element};

use crate::channels::{Channels, Count};
use crate::job::Job;
use crate::kernels::{Step, is_bound_by_arithmetic};
use crate::scratch::GroupSpace;
use crate::sweep::Sweep;
use crate::team::Crew;
use crate::tuning::MIN_ABSORBING_VALUES;

/// How often a channel may be swept again: once to move to f64, and twice to find its mean there.
const MAX_REPEATS: usize = 3;

/// Where a group runs. The space, and the crew's workspaces from `worker` on, are its alone.
#[derive(Clone, Copy)]
pub(crate) struct Seat<'a> {
    pub(crate) job: &'a Job<'a>,
    pub(crate) crew: Crew<'a>,
    pub(crate) worker: usize,
    pub(crate) space: GroupSpace,
}

/// Some channels that no other group has, with parameters of type `P`. Ranges of its channels count
/// from its first.
pub(crate) struct Group<'a, P> {
    seat: Seat<'a>,
    problem: &'a Problem,
    /// Its channels in the tensor, with padding.
    channels: Range<usize>,
    /// How many of them are not padding.
    real: usize,
    count: Count,
    param: PhantomData<P>,
}

impl<'a, P: Param> Group<'a, P> {
    pub(crate) fn new(seat: Seat<'a>, channels: Range<usize>) -> Self {
        let problem = seat.job.call.problem();
        let real = problem.channels().min(channels.end) - channels.start;
        let count = seat.job.count;
        Self { seat, problem, channels, real, count, param: PhantomData }
    }

    pub(crate) fn run(&self) {
        self.clear_padding();
        match self.problem.pass() {
            Pass::Inference => {
                if self.problem.updates() {
                    self.measure(self.seat.crew);
                    self.update_running();
                }
                self.load_given();
                self.apply();
            }
            Pass::Forward => {
                self.measure(self.seat.crew);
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
                self.measure(self.seat.crew);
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
    fn measure(&self, crew: Crew) {
        let (count, epsilon) = (self.count, self.problem.epsilon());
        with_element!(self.problem.dtype(), T => self.sample_pivots::<T>());
        // Moments on their own may later be used with any epsilon.
        let least_epsilon = if self.problem.pass() == Pass::Moments { 0.0 } else { epsilon };
        self.reduce(Step::Moments, crew, 0..self.channels.len(), MAX_REPEATS, &|range| {
            per_channel!(self, range, |channels| channels
                .settle_moments::<P>(count, least_epsilon));
        });
        per_channel!(self, 0..self.real, |channels| channels.invert_variances(epsilon));
    }

    fn apply(&self) {
        self.settle_affine();
        self.sweep(Step::Apply, self.seat.crew, 0..self.channels.len());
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
            self.reduce(Step::GradSums, self.seat.crew, 0..self.channels.len(), 1, &|range| {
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
                    Some(given) => channels
                        .settle_grad_apply::<P>(problem.dtype(), |channel| given[channel].count),
                    None => channels.settle_grad_apply::<P>(problem.dtype(), |_| count.values),
                }
            });
            self.sweep(Step::GradApply, self.seat.crew, 0..self.channels.len());
        }
    }

    /// Sweeps a reducing step over `range` and lets `settle` judge the sums. Then does the same for
    /// the quanta where it asked for that.
    fn reduce(
        &self,
        step: Step,
        crew: Crew,
        range: Range<usize>,
        repeats: usize,
        settle: &dyn Fn(Range<usize>),
    ) {
        self.sweep(step, crew, range.clone());
        let real = range.start..range.end.min(self.real);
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
                self.reduce(step, crew.again(), start..end.min(range.end), repeats - 1, settle);
            }
            start = end + quantum;
        }
    }

    /// A writing step comes last in a pass: it may leave the centers in its other coefficients.
    fn sweep(&self, step: Step, crew: Crew, range: Range<usize>) {
        let Seat { job, worker, space, .. } = self.seat;
        // Inference gives a value the same bits in a batch of any size.
        let repays =
            self.problem.pass() == Pass::Inference || self.count.values >= MIN_ABSORBING_VALUES;
        let centers_are_zero = !step.reduces()
            && is_bound_by_arithmetic(job.recipe.dtype)
            && repays
            && per_channel!(self, 0..self.real, |channels| channels.absorb_small_centers(step));
        // SAFETY: the flags are the group's, and no view of it lives during a sweep.
        let wide = unsafe { from_raw_parts(space.flags[0], self.channels.len()) };
        let sweep =
            Sweep { job, step, group: self.channels.clone(), space, wide, centers_are_zero };
        let first = self.channels.start;
        // SAFETY: the channels and the seat are the group's, and each caller has set the coefficients.
        unsafe { sweep.run(first + range.start..first + range.end, crew, worker) };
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
