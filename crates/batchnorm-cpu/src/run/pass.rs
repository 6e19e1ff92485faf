//! Each pass, as a composition of the four steps on a channel block.

use std::ops::Range;

use batchnorm_core::{Arg, Param, Pass, with_element};

use super::arrays::Arrays;
use super::context::Context;
use super::scratch::BlockScratch;
use super::step::Sweep;
use super::tile::reader_of_x;
use crate::kernels::{Centering, is_bound_by_arithmetic};
use crate::plan::StepPlan;
use crate::stats::{Channels, store_gradient};
use crate::threads::Parallelism;

/// How often a channel's moments may be summed again: once to move to f64, and twice to find the mean
/// there. Its gradient's sums can only need the first.
const MOMENT_REPEATS: usize = 3;
const GRAD_SUM_REPEATS: usize = 1;

/// The values in a channel that repay absorbing its center. With fewer, a value that equals the mean
/// is also common, and then gives exactly the shift.
const MIN_ABSORBING_VALUES: f64 = 32.0;

/// Runs a body on some of a block's [`Channels`], compiled for the plan's instruction set.
macro_rules! per_channel {
    ($context:expr, $block:expr, $range:expr, |$channels:ident| $body:expr) => {{
        let range: Range<usize> = $range;
        $context.plan.isa.vectorized(
            #[inline(always)]
            || {
                let $channels = &mut $block.scratch.channels.slice(range);
                $body
            },
        )
    }};
}

/// Adjacent channels that are finished together, with parameters of type `P`. Ranges of its channels
/// count from its first.
pub(super) struct ChannelBlock<'a, 's, P> {
    /// Its channels in the tensor, with a blocked layout's padding.
    channels: Range<usize>,
    /// How many of them are not padding.
    real: usize,
    arrays: Arrays<'a, P>,
    scratch: &'a mut BlockScratch<'s>,
    threads: &'a mut Parallelism<'s>,
}

impl<'a, 's, P: Param> ChannelBlock<'a, 's, P> {
    /// # Safety
    ///
    /// `P` must be the call's parameter type, and `channels` one of the plan's channel blocks, which
    /// these threads have alone.
    pub(super) unsafe fn new(
        context: &'a Context,
        channels: Range<usize>,
        scratch: &'a mut BlockScratch<'s>,
        threads: &'a mut Parallelism<'s>,
    ) -> Self {
        let real = channels.start..context.problem().channels().min(channels.end);
        // SAFETY: only the first of the block's threads writes.
        let arrays = unsafe { Arrays::new(context.call, real.clone(), threads.is_first()) };
        Self { channels, real: real.len(), arrays, scratch, threads }
    }

    pub(super) fn run(&mut self, context: &Context) {
        if self.real < self.channels.len() {
            self.scratch.channels.slice(self.real..self.channels.len()).clear();
        }
        let (pass, updates) = (context.problem().pass(), context.problem().updates());
        if matches!(pass, Pass::Forward | Pass::Moments) || pass == Pass::Inference && updates {
            self.measure(context);
            self.store_statistics(context);
        }
        match pass {
            Pass::Moments => return,
            Pass::Forward => {}
            Pass::Backward => self.load_saved(context),
            Pass::Inference | Pass::FrozenBackward => self.load_given(context),
            Pass::Apply | Pass::GradSums | Pass::GradApply => self.load_moments(context),
        }
        let [scale, shift] = self.arrays.affine();
        per_channel!(context, self, 0..self.real, |channels| channels.settle_affine(scale, shift));
        if pass.is_backward() { self.backward(context) } else { self.write(context) }
    }

    /// Finds the batch's moments.
    fn measure(&mut self, context: &Context) {
        let (problem, count) = (context.problem(), context.count);
        let channels = &mut self.scratch.channels.slice(0..self.real);
        // SAFETY: the channels are the block's, and none is written before it has been measured.
        let centering = unsafe { choose_pivots(context, self.channels.start, channels) };
        let settle = |block: &mut Self, range| {
            per_channel!(context, block, range, |it| it
                .settle_moments::<P>(count, problem.epsilon()))
        };
        let step = (&context.plan.moments, centering);
        self.sum(context, step, 0..self.channels.len(), MOMENT_REPEATS, &settle);
        per_channel!(context, self, 0..self.real, |it| it.invert_variances(problem.epsilon()));
    }

    /// As much of `grad_sums` and `grad_apply` as the gradients asked for need.
    fn backward(&mut self, context: &Context) {
        let (problem, count) = (context.problem(), context.count);
        let through_statistics = problem.has(Arg::Dx) && problem.pass() != Pass::FrozenBackward;
        let wants_sums =
            [Arg::DScale, Arg::DShift, Arg::GradSums].iter().any(|&it| problem.has(it));
        let given = self.arrays.grad_sums();
        if given.is_none() && (through_statistics || wants_sums) {
            let settle = |block: &mut Self, range| {
                per_channel!(context, block, range, |it| it.settle_grad_sums::<P>(count))
            };
            let step = (&context.plan.grad_sums, Centering::Subtracted);
            self.sum(context, step, 0..self.channels.len(), GRAD_SUM_REPEATS, &settle);
            self.store_gradients(context);
        }
        if !problem.has(Arg::Dx) && !problem.has(Arg::DResidual) {
            return;
        }
        per_channel!(context, self, 0..self.real, |channels| match given {
            _ if !through_statistics => {
                channels.sums.iter_mut().for_each(|sums| sums.fill(0.0));
                channels.settle_grad_apply::<P>(problem.dtype(), |_| 1.0);
            }
            Some(given) => {
                channels.load_grad_sums(given);
                channels.settle_grad_apply::<P>(problem.dtype(), |channel| given[channel].count);
            }
            None => channels.settle_grad_apply::<P>(problem.dtype(), |_| count.values),
        });
        self.write(context);
    }

    /// Sweeps a reducing step over `range` and lets `settle` judge the sums. Then does the same for
    /// the channels where it asked for that, with those that share their vectors.
    fn sum(
        &mut self,
        context: &Context,
        (step, centering): (&StepPlan, Centering),
        range: Range<usize>,
        repeats: usize,
        settle: &dyn Fn(&mut Self, Range<usize>),
    ) {
        let Channels { coefficients, needs_f64, sums, .. } =
            self.scratch.channels.slice(range.clone());
        let sweep = Sweep {
            step,
            first: self.channels.start + range.start,
            coefficients: coefficients.map(|values| &*values),
            needs_f64,
            centering,
        };
        // SAFETY: the channels are the block's, and `range` starts and ends where tiles may.
        unsafe { sweep.sum(context, self.threads, self.scratch.pending_sums, sums) };
        let real = range.start..range.end.min(self.real);
        settle(self, real.clone());

        let asks = |block: &Self, start: usize, len: usize| {
            let flags = &block.scratch.channels.needs_recompute[start..real.end.min(start + len)];
            flags.iter().fold(0, |any, flag| any | flag) != 0
        };
        if repeats == 0 || !asks(self, real.start, real.len()) {
            return;
        }
        let align = context.plan.tiling.channel_align;
        let mut start = real.start;
        while start < real.end {
            let asking = (start..real.end).step_by(align).take_while(|&at| asks(self, at, align));
            let end = start + asking.count() * align;
            if end > start {
                log::debug!(
                    "summing {} channels again in {}",
                    end.min(real.end) - start,
                    context.problem()
                );
                self.sum(
                    context,
                    (step, centering),
                    start..end.min(range.end),
                    repeats - 1,
                    settle,
                );
            }
            start = end + align;
        }
    }

    /// The writing step. It comes last in a pass, so it may leave the centers in other coefficients.
    fn write(&mut self, context: &Context) {
        let (problem, step) = (context.problem(), &context.plan.writing);
        // Inference gives a value the same bits in a batch of any size.
        let repays =
            problem.pass() == Pass::Inference || context.count.values >= MIN_ABSORBING_VALUES;
        let absorbed = is_bound_by_arithmetic(problem.dtype())
            && repays
            && per_channel!(context, self, 0..self.real, |channels| {
                if problem.pass() == Pass::Forward {
                    channels.flatten_constants();
                }
                channels.absorb_centers(&step.mode)
            });
        let Channels { coefficients, needs_f64, .. } =
            self.scratch.channels.slice(0..self.channels.len());
        let coefficients = coefficients.map(|values| &*values);
        let centering = if absorbed { Centering::Absorbed } else { Centering::Subtracted };
        if log::log_enabled!(log::Level::Debug) {
            let aligned = needs_f64.chunks(context.plan.tiling.channel_align);
            let widened: usize = aligned.filter(|it| it.contains(&1)).map(<[u8]>::len).sum();
            if widened > 0 {
                log::debug!("writing {widened} channels through f64 in {problem}");
            }
        }
        let sweep = Sweep { step, first: self.channels.start, coefficients, needs_f64, centering };
        // SAFETY: the channels are the block's, which these threads have alone.
        unsafe { sweep.write(context, self.threads) };
    }

    fn load_given(&mut self, context: &Context) {
        let (mean, variance) = self.arrays.given().expect("these passes have given statistics");
        per_channel!(context, self, 0..self.real, |channels| {
            channels.load_given(mean, variance);
            channels.invert_variances(context.problem().epsilon());
        });
    }

    fn load_moments(&mut self, context: &Context) {
        let moments = self.arrays.moments().expect("these passes have moments");
        per_channel!(context, self, 0..self.real, |channels| {
            channels.load_moments::<P>(moments);
            channels.invert_variances(context.problem().epsilon());
            self.arrays.update_running(
                #[inline(always)]
                |channel| moments[channel],
            );
        });
    }

    fn load_saved(&mut self, context: &Context) {
        let saved = self.arrays.saved().expect("backward has saved statistics");
        if !per_channel!(context, self, 0..self.real, |channels| channels.load_saved(saved)) {
            self.measure(context);
            self.scratch.channels.slice(0..self.real).keep_saved(saved);
        }
    }

    /// Writes whichever of the running statistics, the saved ones and the moments the call has.
    fn store_statistics(&mut self, context: &Context) {
        let count = context.count.values;
        per_channel!(context, self, 0..self.real, |channels| {
            self.arrays.update_running(
                #[inline(always)]
                |channel| channels.moments(channel, count),
            );
            if let Some(saved) = self.arrays.saved_mut() {
                channels.save(saved);
            }
            if let Some(moments) = self.arrays.moments_mut() {
                channels.store_moments(count, moments);
            }
        });
    }

    fn store_gradients(&mut self, context: &Context) {
        per_channel!(context, self, 0..self.real, |channels| {
            for (which, sums) in channels.sums.iter().enumerate() {
                if let Some((gradient, access)) = self.arrays.gradient_mut(which) {
                    store_gradient(sums, gradient, access);
                }
            }
            if let Some(sums) = self.arrays.grad_sums_mut() {
                channels.store_grad_sums(context.count.values, sums);
            }
        });
    }
}

/// Starts measuring the channels from `first` on.
///
/// # Safety
///
/// `x` must have these channels, and no thread may be writing them.
unsafe fn choose_pivots(context: &Context, first: usize, channels: &mut Channels) -> Centering {
    let axis = context.plan.tiling.geometry.channel_axis(Arg::X);
    let magnifies = with_element!(context.problem().dtype(), T => context.plan.isa.vectorized(
        #[inline(always)]
        || {
            // SAFETY: the samples and the axis are those of this problem's `x`.
            let x = unsafe { reader_of_x::<T>(context) };
            context.samples.start(x, (axis, first), channels)
        },
    ));
    if magnifies { Centering::Magnified } else { Centering::Subtracted }
}
