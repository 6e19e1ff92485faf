#![doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]

mod extension;
mod layer;
mod passes;
mod tensor;

pub use batchnorm::Activation;
pub use layer::{BatchNorm, BatchNormConfig};
