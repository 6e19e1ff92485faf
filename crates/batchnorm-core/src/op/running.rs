//! The running statistics that a call updates.

use super::Preset;
use crate::memory::{Buffer, BufferMut};
use crate::types::{Estimator, Momentum};

/// Running statistics for a call to [update](crate::Op::update), by PyTorch's conventions unless
/// told otherwise.
///
/// An empty batch changes nothing, not even the counter. A channel whose batch statistics are not
/// finite in the parameter type keeps its old values.
#[derive(Debug)]
pub struct Running<'a> {
    /// The mean and the variance.
    pub(crate) old: [Buffer<'a>; 2],
    pub(crate) updated: [BufferMut<'a>; 2],
    pub(crate) batches: Option<BufferMut<'a>>,
    pub(crate) momentum: Momentum,
    pub(crate) estimator: Estimator,
}

impl<'a> Running<'a> {
    /// Updates `mean` and `variance` in place.
    pub fn new(mean: impl Into<BufferMut<'a>>, variance: impl Into<BufferMut<'a>>) -> Self {
        let updated = [mean.into(), variance.into()];
        Self {
            old: [updated[0].0, updated[1].0],
            updated,
            batches: None,
            momentum: Preset::default().momentum,
            estimator: Preset::default().estimator,
        }
    }

    /// Takes the old values from here, so that the buffers given to [`Self::new`] are only written.
    #[must_use]
    pub fn starting_from(
        self,
        mean: impl Into<Buffer<'a>>,
        variance: impl Into<Buffer<'a>>,
    ) -> Self {
        Self { old: [mean.into(), variance.into()], ..self }
    }

    /// Counts the batch in this `u64`, which is on the tensors' device.
    #[must_use]
    pub fn batches(self, counter: impl Into<BufferMut<'a>>) -> Self {
        Self { batches: Some(counter.into()), ..self }
    }

    /// Sets the momentum.
    #[must_use]
    pub fn momentum(self, momentum: Momentum) -> Self {
        Self { momentum, ..self }
    }

    /// Sets the variance estimator.
    #[must_use]
    pub fn estimator(self, estimator: Estimator) -> Self {
        Self { estimator, ..self }
    }

    /// Takes a framework's momentum and estimator.
    #[must_use]
    pub fn preset(self, preset: Preset) -> Self {
        self.momentum(preset.momentum).estimator(preset.estimator)
    }
}
