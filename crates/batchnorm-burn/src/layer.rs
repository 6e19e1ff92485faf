//! The layer and its config, which mirror burn's.

use batchnorm::{Activation, memory::MAX_RANK};
use burn::backend::Dispatch;
use burn::config::Config;
use burn::module::{Content, DisplaySettings, Flag, Module, ModuleDisplay, Param, RunningState};
use burn::nn;
use burn::tensor::{Device, Tensor, activation, assert_shape};

use crate::extension::{Normalize, Residual};
use crate::passes::Options;

/// The options of a [`BatchNorm`]. They are those of [`nn::BatchNormConfig`], and are stored alike.
#[derive(Config, Debug)]
pub struct BatchNormConfig {
    /// The number of channels.
    pub num_features: usize,
    /// What is added to the variance. The default is 1e-5.
    #[config(default = 1e-5)]
    pub epsilon: f64,
    /// The weight of a batch's statistics in the running ones. The default is 0.1.
    #[config(default = 0.1)]
    pub momentum: f64,
}

impl BatchNormConfig {
    /// A layer with scale 1, shift 0, running mean 0 and running variance 1.
    ///
    /// # Panics
    ///
    /// On the options that [`nn::BatchNormConfig::init`] panics on.
    pub fn init(&self, device: &Device) -> BatchNorm {
        nn::BatchNormConfig::from(self.clone()).init(device).into()
    }
}

/// Batch normalization of a tensor of shape `[batch, channels, …]`, in place of [`nn::BatchNorm`].
// burn's records go by the names of the fields, and its checkpoint adapters by that of the type.
#[derive(Module, Debug)]
#[module(custom_display)]
pub struct BatchNorm {
    /// The scale of each channel.
    pub gamma: Param<Tensor<1>>,
    /// The shift of each channel.
    pub beta: Param<Tensor<1>>,
    /// Whether it trains on an autodiff device. Freezing the layer turns this off.
    pub training: Param<Flag>,
    /// The running mean of each channel.
    pub running_mean: RunningState<Tensor<1>>,
    /// The running biased variance of each channel.
    pub running_var: RunningState<Tensor<1>>,
    /// The weight of a batch's statistics in the running ones.
    pub momentum: f64,
    /// What is added to the variance.
    pub epsilon: f64,
}

/// Converts in both directions between one of these types and burn's of the same name.
macro_rules! mirror {
    ($type:ident { $($field:ident),* }) => {
        impl From<nn::$type> for $type {
            fn from(nn::$type { $($field),* }: nn::$type) -> Self {
                Self { $($field),* }
            }
        }

        impl From<$type> for nn::$type {
            fn from($type { $($field),* }: $type) -> Self {
                Self { $($field),* }
            }
        }
    };
}

mirror!(BatchNormConfig { num_features, epsilon, momentum });
mirror!(BatchNorm { gamma, beta, training, running_mean, running_var, momentum, epsilon });

/// The enum holds burn's own config, and so makes burn's own layer.
impl From<BatchNormConfig> for nn::norm::NormalizationConfig {
    fn from(config: BatchNormConfig) -> Self {
        Self::Batch(config.into())
    }
}

/// The enum holds burn's own layer.
impl From<BatchNorm> for nn::norm::Normalization {
    fn from(layer: BatchNorm) -> Self {
        Self::Batch(layer.into())
    }
}

impl BatchNorm {
    /// Normalises `input`. On an autodiff device, unless the layer is frozen, it uses the batch's
    /// statistics and updates the running ones. Otherwise it uses the running statistics.
    ///
    /// # Panics
    ///
    /// If `input` does not have the layer's channels on its second axis.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.forward_fused(input, None, Activation::Identity)
    }

    /// `activation(self.forward(input) + residual)`, with no tensors in between.
    ///
    /// ```
    /// use batchnorm_burn::{Activation, BatchNormConfig};
    /// use burn::tensor::{Device, Tensor};
    ///
    /// let device = Device::flex();
    /// let layer = BatchNormConfig::new(2).init(&device);
    /// let residual = Tensor::<2>::from_floats([[3., -3.]], &device);
    /// let y = layer.forward_fused(residual.zeros_like(), Some(residual), Activation::Relu);
    /// assert_eq!(y.into_data().iter::<f32>().collect::<Vec<_>>(), [3., 0.]);
    /// ```
    ///
    /// # Panics
    ///
    /// As [`Self::forward`] does, and if `residual` differs from `input` in shape, type or device.
    pub fn forward_fused<const D: usize>(
        &self,
        input: Tensor<D>,
        residual: Option<Tensor<D>>,
        activation: Activation,
    ) -> Tensor<D> {
        let [num_features] = self.gamma.shape().dims();
        assert_shape!(input, [_, num_features, ..]);
        let device = input.device();
        let (input, residual) = (input.dequantize(), residual.map(Tensor::dequantize));
        if let Some(residual) = &residual {
            // Another backend's add would say so too, but after the running statistics had changed.
            assert_eq!(
                (residual.dims(), residual.dtype(), residual.device()),
                (input.dims(), input.dtype(), input.device()),
                "the residual must have the input's shape, type and device"
            );
        }
        if device.clone().without_autodiff() != Device::flex() || D > MAX_RANK {
            let normalized = self.stock().forward(input);
            return activate(residual.into_iter().fold(normalized, Tensor::add), activation);
        }

        let trains = device.is_autodiff() && self.training.is_enabled();
        let running = |state: &RunningState<Tensor<1>>| {
            let value = if trains { state.value_sync() } else { state.value() };
            value.to_device(&device).dequantize().into_dispatch()
        };
        let (y, mean, variance) = Dispatch::normalize(
            input.into_dispatch(),
            residual.map_or(Residual::Absent, |it| Residual::Given(it.into_dispatch())),
            self.gamma.val().dequantize().into_dispatch(),
            self.beta.val().dequantize().into_dispatch(),
            running(&self.running_mean),
            running(&self.running_var),
            Options {
                epsilon: self.epsilon,
                activation,
                momentum: trains.then_some(self.momentum),
            },
        );
        if trains {
            self.running_mean.update(Tensor::from_dispatch(mean));
            self.running_var.update(Tensor::from_dispatch(variance));
        }
        Tensor::from_dispatch(y)
    }

    /// burn's layer, which shares this one's parameters and running statistics.
    fn stock(&self) -> nn::BatchNorm {
        self.clone().into()
    }
}

fn activate<const D: usize>(z: Tensor<D>, function: Activation) -> Tensor<D> {
    match function {
        Activation::Identity => z,
        Activation::Relu => activation::relu(z),
        Activation::Relu6 => activation::relu6(z),
        Activation::LeakyRelu { slope } => activation::leaky_relu(z, slope),
        Activation::Silu => activation::silu(z),
        Activation::Hardswish => activation::hard_swish(z),
        Activation::Gelu => activation::gelu(z),
        Activation::GeluTanh => activation::gelu_approximate(z),
        Activation::Mish => activation::mish(z),
    }
}

impl ModuleDisplay for BatchNorm {
    fn custom_settings(&self) -> Option<DisplaySettings> {
        self.stock().custom_settings()
    }

    fn custom_content(&self, content: Content) -> Option<Content> {
        self.stock().custom_content(content)
    }
}
