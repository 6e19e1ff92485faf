//! Running statistics, and the conventions for updating them.

use crate::{Buffer, BufferMut, Moments, Preset};

/// How much of a batch's statistics goes into the running ones. Frameworks use the one word
/// "momentum" for opposite weights, so here the variant says which is meant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Momentum {
    /// The weight of the batch's value, from 0 to 1 (PyTorch).
    OfNew(f64),
    /// The weight of the running value, from 0 to 1 (Paddle, MXNet, Keras, ONNX).
    OfOld(f64),
    /// Every batch so far weighs the same. It needs [`Running::batches`].
    Cumulative,
}

impl Momentum {
    /// The weight of the new value, when `batches` have gone before it.
    pub fn weight_of_new(self, batches: u64) -> f64 {
        match self {
            Self::OfNew(weight) => weight,
            Self::OfOld(weight) => 1.0 - weight,
            Self::Cumulative => 1.0 / (batches as f64 + 1.0),
        }
    }
}

/// Which variance of a batch goes into the running variance. Normalisation always uses the biased.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Estimator {
    /// Divided by `m`.
    Biased,
    /// Divided by `m - 1`.
    Unbiased,
}

impl Estimator {
    /// The variance of these values. It is not finite if there are too few.
    #[inline(always)]
    pub fn variance(self, values: &Moments) -> f64 {
        let lost_degrees = f64::from(self == Self::Unbiased);
        values.variance * (values.count / (values.count - lost_degrees))
    }
}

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
