//! The same layer from candle's own ops, for what our kernels do not cover.

use batchnorm::Activation;
use candle_core::{Result, Tensor, bail};

/// `activation(normalize() + residual)`.
pub(crate) fn apply(
    x: &Tensor,
    normalize: impl FnOnce() -> Result<Tensor>,
    residual: Option<&Tensor>,
    activation: Activation,
) -> Result<Tensor> {
    // The add would say so too, but only after the running statistics have changed.
    let form = |it: &Tensor| (it.dtype(), it.shape().clone(), it.device().location());
    if let Some(actual) = residual.map(form).filter(|it| *it != form(x)) {
        bail!("the residual must be like x, which is {:?}, got {actual:?}", form(x))
    }
    let z = normalize()?;
    let z = residual.map_or_else(|| Ok(z.clone()), |residual| z.add(residual))?;
    match activation {
        Activation::Identity => Ok(z),
        Activation::Relu => z.relu(),
        Activation::Relu6 => z.clamp(0.0, 6.0),
        Activation::LeakyRelu { slope } => candle_nn::ops::leaky_relu(&z, slope),
        Activation::Silu => z.silu(),
        Activation::Hardswish => z.affine(1.0 / 6.0, 0.5)?.clamp(0.0, 1.0)? * z,
        Activation::Gelu => z.gelu_erf(),
        Activation::GeluTanh => z.gelu(),
        // Softplus in the form whose exponential cannot overflow, even in f16.
        Activation::Mish => {
            let positive = z.maximum(0.0)?;
            let softplus = (((&z - (&positive * 2.0)?)?.exp()? + 1.0)?.log()? + positive)?;
            softplus.tanh()? * z
        }
    }
}
