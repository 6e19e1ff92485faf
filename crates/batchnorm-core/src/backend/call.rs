//! A validated call, as a kernel sees it.

use std::ops::Range;

use crate::memory::Validity;
use crate::problem::Problem;
use crate::types::{Access, Arg, Device, Estimator, Moments, Momentum, Param, Stream};

/// A [`Problem`] with its addresses. Each is on the problem's device, is aligned for its type, and
/// is valid for all that the argument's [`Access`] and size imply.
#[derive(Debug)]
pub struct Call<'a> {
    pub(crate) problem: &'a Problem,
    pub(crate) addresses: [*mut u8; Arg::COUNT],
    pub(crate) update: Option<(Momentum, Estimator)>,
    pub(crate) stream: Stream,
}

// SAFETY: it only hands out addresses; whoever uses them answers for doing so without a race.
unsafe impl Sync for Call<'_> {}

impl Call<'_> {
    /// What to compute.
    #[inline]
    pub fn problem(&self) -> &Problem {
        self.problem
    }

    /// An argument's address, or null if the call lacks it.
    ///
    /// [`Arg::Scratch`] is aligned to [`SCRATCH_ALIGN`](crate::SCRATCH_ALIGN), and its content is
    /// arbitrary. [`Arg::Workspace`] is there only if it fits the kernel's
    /// [`Workspace`](crate::Workspace).
    #[inline]
    pub fn address<T>(&self, arg: Arg) -> *mut T {
        self.addresses[arg as usize].cast()
    }

    /// How the running statistics are updated, if they are.
    pub fn update(&self) -> Option<(Momentum, Estimator)> {
        self.update
    }

    /// The queue for device work.
    pub fn stream(&self) -> Stream {
        self.stream
    }

    /// The mask or lengths of a host call, if it has either.
    #[inline]
    pub fn validity(&self) -> Option<Validity<'_>> {
        self.problem.mask().filter(|_| self.problem.device() == Device::Host)?;
        // SAFETY: the call's buffers are validated, on the host, and borrowed while it lives.
        unsafe { Validity::read(self.problem.x(), |arg| self.address::<u8>(arg)) }
    }

    /// The running update of a host call whose parameters are `P`, if it has one.
    #[inline]
    pub fn running_update<P: Param>(&self) -> Option<RunningUpdate<P>> {
        let (momentum, estimator) = self.update?;
        assert!(self.problem.device() == Device::Host && self.problem.dtype().param() == P::DTYPE);
        // SAFETY: it is null or a host `u64`, which is written only after the kernel has returned.
        let batches = unsafe { self.address::<u64>(Arg::Batches).as_ref() };
        Some(RunningUpdate {
            old: [Arg::RunningMean, Arg::RunningVariance].map(|arg| self.address(arg)),
            updated: [Arg::UpdatedMean, Arg::UpdatedVariance].map(|arg| self.address(arg)),
            weight: momentum.weight_of_new(batches.copied().unwrap_or(0)),
            estimator,
        })
    }

    /// The moments that a host call reads, if it has them.
    pub(crate) fn given_moments(&self) -> Option<&[Moments]> {
        let first = self.address::<Moments>(Arg::Moments);
        let is_given = self.problem.access(Arg::Moments) == Some(Access::Read)
            && self.problem.device() == Device::Host
            && !first.is_null();
        // SAFETY: the call borrows an aligned host entry per channel, and only reads them.
        is_given.then(|| unsafe { std::slice::from_raw_parts(first, self.problem.channels()) })
    }

    /// Adds one to a host call's batch counter, unless the batch was empty.
    pub(crate) fn count_batch(&self) {
        let counter = self.address::<u64>(Arg::Batches);
        if counter.is_null() || self.problem.device() != Device::Host {
            return;
        }
        let has_values = match self.given_moments() {
            Some(moments) => moments.iter().any(|moments| moments.count > 0.0),
            None => !self.problem.x().is_empty() && self.validity().is_none_or(|it| it.count() > 0),
        };
        // SAFETY: the call borrows this host `u64` exclusively.
        unsafe { *counter = (*counter).saturating_add(has_values.into()) };
    }
}

/// The running update on the host, which all host backends share so that they give the same values.
#[derive(Clone, Copy, Debug)]
pub struct RunningUpdate<P> {
    old: [*mut P; 2],
    updated: [*mut P; 2],
    weight: f64,
    estimator: Estimator,
}

impl<P: Param> RunningUpdate<P> {
    /// Updates some channels from `batch`, which counts from the first of them. Every channel needs
    /// that once, even in an empty batch: the updated values may have a place of their own.
    ///
    /// # Safety
    ///
    /// The call must still be running, the channels must exist, and no other thread may be updating
    /// them.
    #[inline(always)]
    pub unsafe fn apply(&self, channels: Range<usize>, batch: impl Fn(usize) -> Moments) {
        // The loop only vectorises over arrays that are known to be apart, so it works in place.
        // SAFETY: each array has entries for the channels, and the updated ones are this thread's.
        let [means, variances] = [0, 1].map(
            #[inline(always)]
            |index| unsafe {
                let (old, updated) =
                    (self.old[index].add(channels.start), self.updated[index].add(channels.start));
                if old != updated {
                    old.copy_to(updated, channels.len());
                }
                std::slice::from_raw_parts_mut(updated, channels.len())
            },
        );
        let (weight, estimator) = (self.weight, self.estimator);
        for (index, (mean, variance)) in means.iter_mut().zip(variances).enumerate() {
            let batch = batch(index);
            let new_variance = estimator.variance(&batch);
            let finite = |value| P::from_f64(value).to_f64().is_finite();
            let usable = (batch.count > 0.0) & finite(batch.mean) & finite(new_variance);
            let blend = |old: P, new: f64| {
                let blend = P::from_f64((1.0 - weight) * old.to_f64() + weight * new);
                if usable { blend } else { old }
            };
            (*mean, *variance) = (blend(*mean, batch.mean), blend(*variance, new_variance));
        }
    }
}
