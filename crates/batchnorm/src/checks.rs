//! Checks of per-channel numbers that do not pass through an op.

use batchnorm_core::{Arg, Element, Invalid, Param, Result};

use crate::BatchNorm;

/// `what` says which two things must agree.
pub(crate) fn check_channels(what: &'static str, expected: usize, actual: usize) -> Result<()> {
    if expected == actual {
        Ok(())
    } else {
        Err(Invalid::Channels { what, expected, actual }.into())
    }
}

/// Rounds a value that must stay finite.
pub(crate) fn finite<T: Element>(name: &'static str, channel: usize, actual: f64) -> Result<T> {
    let (rounded, expected) = (T::from_f64(actual), "finite in its type");
    match rounded.to_f64().is_finite() {
        true => Ok(rounded),
        false => Err(Invalid::ChannelValue { name, channel, expected, actual }.into()),
    }
}

impl<P: Param> BatchNorm<P> {
    /// The scale, the shift, the running mean and the running variance.
    pub(crate) fn arrays(&self) -> [Option<&Vec<P>>; 4] {
        let running = self.running.as_ref();
        let (mean, variance) = running.map(|it| (&it.mean, &it.variance)).unzip();
        [self.scale.as_ref(), self.shift.as_ref(), mean, variance]
    }

    /// The fields are public, so they can differ in length, and a variance can be NaN. A negative
    /// one passes, since real checkpoints have some that epsilon outweighs.
    pub(crate) fn check_state(&self) -> Result<(), Invalid> {
        let args = [Arg::Scale, Arg::Shift, Arg::RunningMean, Arg::RunningVariance];
        let mut channels = None;
        for (arg, values) in args.into_iter().zip(self.arrays()) {
            let Some(actual) = values.map(Vec::len) else { continue };
            let expected = *channels.get_or_insert(actual);
            if actual != expected {
                return Err(Invalid::Length { arg, expected, actual });
            }
        }
        let variances = self.running.iter().flat_map(|it| &it.variance).map(|it| it.to_f64());
        match variances.enumerate().find(|&(_, variance)| variance.is_nan()) {
            Some((channel, actual)) => {
                let (name, expected) = ("the running variance", "a number");
                Err(Invalid::ChannelValue { name, channel, expected, actual })
            }
            None => Ok(()),
        }
    }
}
