//! The layer, with the interface of candle's.

use std::ops::Deref;
use std::sync::LazyLock;

use batchnorm::Activation;
use batchnorm::memory::MAX_RANK;
use candle_core::{DType, ModuleT, Result, Tensor};
use candle_nn::{BatchNormConfig, VarBuilder};

use crate::node::{self, Mode};
use crate::stock;

/// Whether candle is set to differentiate gradients again, which it can do only for its own ops.
static TRACKS_GRADIENTS: LazyLock<bool> = LazyLock::new(|| {
    std::env::var("CANDLE_GRAD_DO_NOT_DETACH").is_ok_and(|value| !value.is_empty() && value != "0")
});

/// Batch norm over axis 1, as [`candle_nn::BatchNorm`].
///
/// It holds that layer, and so has the same variables. That layer also runs what this one does not
/// cover: Metal, CUDA without the `cuda` feature, `remove_mean: false`, and second derivatives.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    stock: candle_nn::BatchNorm,
    remove_mean: bool,
    activation: Activation,
}

/// Makes or loads a layer, with the variables `weight`, `bias`, `running_mean` and `running_var`.
pub fn batch_norm<C: Into<BatchNormConfig>>(
    num_features: usize,
    config: C,
    vb: VarBuilder,
) -> Result<BatchNorm> {
    let config = config.into();
    let layer = BatchNorm::around(candle_nn::batch_norm(num_features, config, vb)?);
    Ok(BatchNorm { remove_mean: config.remove_mean, ..layer })
}

/// The interface of [`candle_nn::BatchNorm`].
impl BatchNorm {
    /// A layer with these tensors and a momentum of 0.1.
    pub fn new(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new(num_features, running_mean, running_var, weight, bias, eps)
            .map(Self::around)
    }

    /// [`Self::new`] with neither weight nor bias.
    pub fn new_no_bias(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new_no_bias(num_features, running_mean, running_var, eps)
            .map(Self::around)
    }

    /// [`Self::new`] with this weight of each batch in the running statistics.
    pub fn new_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        let new = candle_nn::BatchNorm::new_with_momentum;
        new(num_features, running_mean, running_var, weight, bias, eps, momentum).map(Self::around)
    }

    /// [`Self::new_with_momentum`] with neither weight nor bias.
    pub fn new_no_bias_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        let new = candle_nn::BatchNorm::new_no_bias_with_momentum;
        new(num_features, running_mean, running_var, eps, momentum).map(Self::around)
    }

    /// The running mean.
    pub fn running_mean(&self) -> &Tensor {
        self.stock.running_mean()
    }

    /// The running variance.
    pub fn running_var(&self) -> &Tensor {
        self.stock.running_var()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.stock.eps()
    }

    /// The scale and the shift, if it has them.
    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.stock.weight_and_bias()
    }

    /// The weight of each batch in the running statistics.
    pub fn momentum(&self) -> f64 {
        self.stock.momentum()
    }

    /// Normalises `x` by its own statistics, and updates the running ones.
    pub fn forward_train(&self, x: &Tensor) -> Result<Tensor> {
        self.run(x, None, Mode::Train)
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.run(x, None, train.into())
    }
}

/// Lets it go to a function that takes candle's layer, such as [`candle_nn::Conv2d::absorb_bn`].
/// That layer has the same variables, and no activation.
impl Deref for BatchNorm {
    type Target = candle_nn::BatchNorm;

    fn deref(&self) -> &Self::Target {
        &self.stock
    }
}

/// The fused epilogues.
impl BatchNorm {
    /// Ends the layer with this function, at no further pass over the tensor.
    #[must_use]
    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// [`ModuleT::forward_t`] that adds `residual`, which has the shape and type of `x`, before the
    /// activation.
    pub fn forward_residual_t(&self, x: &Tensor, residual: &Tensor, train: bool) -> Result<Tensor> {
        self.run(x, Some(residual), train.into())
    }
}

impl BatchNorm {
    fn around(stock: candle_nn::BatchNorm) -> Self {
        Self { stock, remove_mean: true, activation: Activation::Identity }
    }

    fn run(&self, x: &Tensor, residual: Option<&Tensor>, mode: Mode) -> Result<Tensor> {
        if self.covers(x) {
            return node::apply(&self.stock, self.activation, x, residual, mode);
        }
        stock::apply(x, || self.stock.forward_t(x, mode == Mode::Train), residual, self.activation)
    }

    fn covers(&self, x: &Tensor) -> bool {
        let has_kernels = match x.device() {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(device) => crate::cuda::is_supported(device),
            device => device.is_cpu(),
        };
        has_kernels
            && matches!(x.dtype(), DType::F32 | DType::F64 | DType::F16 | DType::BF16)
            && x.rank() <= MAX_RANK
            && self.remove_mean
            && !*TRACKS_GRADIENTS
    }
}
