//! The conventions for updating running statistics.

use super::Moments;

/// How much of a batch's statistics goes into the running ones. Frameworks use the one word
/// "momentum" for opposite weights, so here the variant says which is meant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Momentum {
    /// The weight of the batch's value, from 0 to 1 (PyTorch).
    OfNew(f64),
    /// The weight of the running value, from 0 to 1 (Paddle, MXNet, Keras, ONNX).
    OfOld(f64),
    /// Every batch so far weighs the same. It needs [`Running::batches`](crate::Running::batches).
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
