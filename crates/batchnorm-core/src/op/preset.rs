//! The frameworks' default conventions.

use crate::error::Result;
use crate::memory::Layout;
use crate::types::{Estimator, Momentum};

/// The numbers that make a batch norm behave as one framework's does. The default is
/// [`Preset::PYTORCH`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Preset {
    /// What is added to the variance.
    pub epsilon: f64,
    /// How fast the running statistics move.
    pub momentum: Momentum,
    /// Which variance they keep.
    pub estimator: Estimator,
    /// Whether there is a scale.
    pub has_scale: bool,
    /// Whether the channels are on the last axis of a shape, and not on axis 1.
    pub channels_on_last_axis: bool,
}

impl Preset {
    /// PyTorch's and candle's.
    pub const PYTORCH: Self = Self {
        epsilon: 1e-5,
        momentum: Momentum::OfNew(0.1),
        estimator: Estimator::Unbiased,
        has_scale: true,
        channels_on_last_axis: false,
    };

    /// Paddle's on the CPU. Its cuDNN kernel keeps the unbiased variance.
    pub const PADDLE: Self =
        Self { momentum: Momentum::OfOld(0.9), estimator: Estimator::Biased, ..Self::PYTORCH };

    /// MXNet's `BatchNorm` operator on the CPU, whose `fix_gamma` leaves out the scale. Gluon's
    /// layer has a scale and an epsilon of 1e-5.
    pub const MXNET: Self = Self { epsilon: 1e-3, has_scale: false, ..Self::PADDLE };

    /// Keras's.
    pub const KERAS: Self = Self {
        epsilon: 1e-3,
        momentum: Momentum::OfOld(0.99),
        channels_on_last_axis: true,
        ..Self::PADDLE
    };

    /// ONNX's `BatchNormalization`, opset 15.
    pub const ONNX: Self = Self::PADDLE;

    /// The layout of a row-major tensor of this framework.
    pub fn layout(&self, dims: &[usize]) -> Result<Layout> {
        let last_axis = dims.len().saturating_sub(1);
        Layout::contiguous(dims, if self.channels_on_last_axis { last_axis } else { 1 })
    }
}

impl Default for Preset {
    fn default() -> Self {
        Self::PYTORCH
    }
}
