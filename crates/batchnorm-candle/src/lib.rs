//! A faster [`candle_nn::BatchNorm`]. Changing one `use` line is the whole migration.
//!
//! ```
//! use batchnorm_candle::{BatchNorm, BatchNormConfig, batch_norm};
//! use candle_core::{DType, Device, ModuleT, Tensor};
//! use candle_nn::{VarBuilder, VarMap};
//!
//! let variables = VarMap::new();
//! let builder = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
//! let layer: BatchNorm = batch_norm(1, BatchNormConfig::default(), builder.pp("bn"))?;
//!
//! let x = Tensor::new(&[[1f32], [2.], [3.], [4.]], &Device::Cpu)?;
//! let gradients = layer.forward_t(&x, true)?.sum_all()?.backward()?;
//! let (_, bias) = layer.weight_and_bias().unwrap();
//! assert_eq!(gradients.get(bias).unwrap().to_vec1::<f32>()?, [4.]);
//! assert_eq!(layer.running_mean().to_vec1::<f32>()?, [0.25]);
//! # Ok::<(), candle_core::Error>(())
//! ```

#[cfg(feature = "cuda")]
mod cuda;
mod layer;
mod memory;
mod node;
mod stock;
mod threads;
mod types;

pub use batchnorm::Activation;
pub use candle_nn::BatchNormConfig;
pub use layer::{BatchNorm, batch_norm};

/// The manual's page, so that its examples run as doctests.
#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Manual;
