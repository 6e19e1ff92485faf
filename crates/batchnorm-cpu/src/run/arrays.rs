//! A channel block's part of the call's per-channel arrays, as slices.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use batchnorm_core::{Access, Arg, Call, GradSums, Moments, Param, SavedArray};

/// Each method gives `None` for an array that the call lacks, or does not use in that way.
pub(super) struct Arrays<'a, P> {
    call: &'a Call<'a>,
    channels: Range<usize>,
    /// Whether this thread writes them. In a fork that shares a channel block, only one does.
    is_writer: bool,
    param: PhantomData<P>,
}

impl<'a, P: Param> Arrays<'a, P> {
    /// # Safety
    ///
    /// `P` must be the call's parameter type. The channels must exist, and have no other writer.
    pub(super) unsafe fn new(call: &'a Call, channels: Range<usize>, is_writer: bool) -> Self {
        Self { call, channels, is_writer, param: PhantomData }
    }

    /// Where the channels start in the `index`th array of an argument.
    #[inline(always)]
    fn start<T>(&self, arg: Arg, index: usize) -> *mut T {
        let first = index * self.call.problem().channels() + self.channels.start;
        self.call.address::<T>(arg).wrapping_add(first)
    }

    /// `T` must be the argument's type, and `index` one of its arrays.
    #[inline(always)]
    fn input<T>(&self, arg: Arg, index: usize) -> Option<&'a [T]> {
        let is_read = self.call.problem().access(arg) == Some(Access::Read);
        // SAFETY: the array has these channels, and the call only reads it.
        is_read.then(|| unsafe { from_raw_parts(self.start(arg, index), self.channels.len()) })
    }

    /// Likewise.
    #[inline(always)]
    fn outputs<T, const N: usize>(&mut self, arg: Arg) -> Option<([&mut [T]; N], Access)> {
        let access =
            self.call.problem().access(arg).filter(|&it| self.is_writer && it != Access::Read)?;
        // SAFETY: the arrays are apart, and these channels of them are this thread's.
        let array =
            |index| unsafe { from_raw_parts_mut(self.start(arg, index), self.channels.len()) };
        Some((std::array::from_fn(array), access))
    }

    /// The scale and the shift.
    #[inline(always)]
    pub(super) fn affine(&self) -> [Option<&'a [P]>; 2] {
        [self.input(Arg::Scale, 0), self.input(Arg::Shift, 0)]
    }

    /// The given mean and variance.
    #[inline(always)]
    pub(super) fn given(&self) -> Option<(&'a [P], &'a [P])> {
        self.input(Arg::Mean, 0).zip(self.input(Arg::Variance, 0))
    }

    #[inline(always)]
    pub(super) fn saved(&self) -> Option<[&'a [P]; SavedArray::COUNT]> {
        let array = |index| self.input(Arg::Saved, index);
        Some([array(0)?, array(1)?, array(2)?, array(3)?])
    }

    #[inline(always)]
    pub(super) fn moments(&self) -> Option<&'a [Moments]> {
        self.input(Arg::Moments, 0)
    }

    #[inline(always)]
    pub(super) fn grad_sums(&self) -> Option<&'a [GradSums]> {
        self.input(Arg::GradSums, 0)
    }

    #[inline(always)]
    pub(super) fn saved_mut(&mut self) -> Option<[&mut [P]; SavedArray::COUNT]> {
        self.outputs(Arg::Saved).map(|(arrays, _)| arrays)
    }

    #[inline(always)]
    pub(super) fn moments_mut(&mut self) -> Option<&mut [Moments]> {
        self.outputs(Arg::Moments).map(|([array], _)| array)
    }

    #[inline(always)]
    pub(super) fn grad_sums_mut(&mut self) -> Option<&mut [GradSums]> {
        self.outputs(Arg::GradSums).map(|([array], _)| array)
    }

    /// `dshift` for 0, and `dscale` for 1.
    #[inline(always)]
    pub(super) fn gradient_mut(&mut self, which: usize) -> Option<(&mut [P], Access)> {
        self.outputs([Arg::DShift, Arg::DScale][which]).map(|([array], access)| (array, access))
    }

    /// Updates the running statistics, if the call does that, from each channel's moments.
    #[inline(always)]
    pub(super) fn update_running(&mut self, batch: impl Fn(usize) -> Moments) {
        if let Some(update) = self.call.running_update::<P>().filter(|_| self.is_writer) {
            // SAFETY: the call is running, and these channels are this thread's.
            unsafe { update.apply(self.channels.clone(), batch) };
        }
    }
}
