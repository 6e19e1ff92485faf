//! The activations and their derivatives in f64, straight from their definitions.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, TAU};

use batchnorm_core::Activation;

use super::contract::Expected;

const GELU_CUBIC: f64 = 0.044715;

pub(crate) fn activate(activation: Activation, z: f64) -> f64 {
    match activation {
        Activation::Identity => z,
        Activation::Relu => z.clamp(0.0, f64::INFINITY),
        Activation::Relu6 => z.clamp(0.0, 6.0),
        Activation::LeakyRelu { slope } => z * if z > 0.0 { 1.0 } else { slope },
        Activation::Silu => z / (1.0 + (-z).exp()),
        Activation::Hardswish => z * ((z + 3.0).clamp(0.0, 6.0) / 6.0),
        Activation::Gelu => z * normal_distribution(z),
        Activation::GeluTanh => z * (0.5 + 0.5 * gelu_tanh(z)),
        Activation::Mish => z * z.exp().ln_1p().tanh(),
    }
}

/// `dy` times the derivative. `at` is `y` or `z`, as [`Activation::derivative`] says, and
/// `tolerance` is the fraction of its size by which a backend's `z` may be off.
pub(crate) fn gradient(activation: Activation, dy: f64, at: Expected, tolerance: f64) -> Expected {
    let z = at.value;
    let sigmoid = || 1.0 / (1.0 + (-z).exp());
    // The derivative, and a bound on the second one, through which an error in `z` comes.
    let (value, curvature) = match activation {
        Activation::Identity => return Expected::term(dy),
        Activation::Relu => return piecewise(dy, at.value, f64::NAN, 0.0),
        Activation::Relu6 => return piecewise(dy, at.value, 6.0, 0.0),
        Activation::LeakyRelu { slope } => return piecewise(dy, at.value, f64::NAN, slope),
        Activation::Silu => (sigmoid() * (1.0 + z * (1.0 - sigmoid())), 0.5),
        // The limit and NaN are both in use.
        _ if z.is_infinite() => return Expected::ANY,
        // Within the error of a `z` that is not on a kink exactly, either side is right.
        Activation::Hardswish if (z.abs() - 3.0).abs() <= tolerance * at.size && z.abs() != 3.0 => {
            return Expected { value: 0.5 + 0.25 * z, size: 1.0 + 0.25 / tolerance } * dy;
        }
        Activation::Hardswish if z <= -3.0 => (0.0, 0.0),
        Activation::Hardswish if z >= 3.0 => (1.0, 0.0),
        Activation::Hardswish => (z / 3.0 + 0.5, 1.0 / 3.0),
        Activation::Gelu => (normal_distribution(z) + z * (-0.5 * z * z).exp() / TAU.sqrt(), 0.8),
        Activation::GeluTanh => {
            let (tanh, inner) = (gelu_tanh(z), FRAC_2_PI.sqrt() * (1.0 + 3.0 * GELU_CUBIC * z * z));
            (0.5 * (1.0 + tanh + z * (1.0 - tanh * tanh) * inner), 0.8)
        }
        Activation::Mish => {
            let tanh = z.exp().ln_1p().tanh();
            (tanh + z * sigmoid() * (1.0 - tanh * tanh), 0.65)
        }
    };
    // Far out, all of them are straight.
    let from_z = if z.abs() < 40.0 { curvature * at.size } else { 0.0 };
    Expected { value, size: 1.0 + from_z } * dy
}

/// `dy`, times `slope` where `y` is not between 0 and `top`.
fn piecewise(dy: f64, y: f64, top: f64, slope: f64) -> Expected {
    let outside = (y <= 0.0) | (y >= top);
    let g = dy * if outside { slope } else { 1.0 };
    // PyTorch's own kernels differ on the side that a NaN is on, and a flat side may select or
    // multiply.
    let flat_on_nan = g.is_nan() && slope == 0.0 && outside;
    if y.is_nan() || flat_on_nan { Expected::ANY } else { Expected::term(g) }
}

fn normal_distribution(z: f64) -> f64 {
    0.5 * libm::erfc(-z * FRAC_1_SQRT_2)
}

fn gelu_tanh(z: f64) -> f64 {
    (FRAC_2_PI.sqrt() * (z + GELU_CUBIC * z * z * z)).tanh()
}
