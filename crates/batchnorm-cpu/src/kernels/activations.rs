//! Each activation and its derivative, for one vector of values.

use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2};

use batchnorm_core::{Activation, DType};

use crate::simd::{Float, Mask, Math, Vector};

/// `y`.
#[inline(always)]
pub(super) fn activate<S: Math<F>, F: Float>(
    activation: Activation,
    z: Vector<S, F>,
) -> Vector<S, F> {
    match activation {
        Activation::Identity => z,
        Activation::Relu => z.max(0.0),
        Activation::Relu6 => z.max(0.0).min(6.0),
        Activation::LeakyRelu { slope } => {
            z.exceeds(z.constant(0.0)).select(z, z * z.constant(slope))
        }
        Activation::Silu => z / inverse_sigmoid(z),
        Activation::Hardswish => z * z.polynomial(&[0.5, 1.0 / 6.0]).max(0.0).min(1.0),
        Activation::Gelu => z * normal_distribution(z, 0.0),
        Activation::GeluTanh => z / inverse_sigmoid(z * (z * z).polynomial(&GELU_LOGIT)),
        Activation::Mish => {
            let (_, excess) = mish_terms(z);
            z * (excess / (excess + z.constant(2.0)))
        }
    }
}

/// `g`: `dy` times the derivative. It asks for `z`, or for the lanes on the [unit
/// slope](on_unit_slope), as [`Activation::derivative`] says.
#[inline(always)]
pub(super) fn gradient<S: Math<F>, F: Float>(
    activation: Activation,
    dy: Vector<S, F>,
    z: impl FnOnce() -> Vector<S, F>,
    on_unit_slope: impl FnOnce() -> Mask<S, F>,
) -> Vector<S, F> {
    let (zero, one) = (dy.constant(0.0), dy.constant(1.0));
    match activation {
        Activation::Identity => dy,
        Activation::Relu | Activation::Relu6 => on_unit_slope().select(dy, zero),
        Activation::LeakyRelu { slope } => on_unit_slope().select(dy, dy * dy.constant(slope)),
        Activation::Silu => {
            let z = z();
            let s = one / inverse_sigmoid(z);
            dy * (s * z.mul_add(one - s, one))
        }
        Activation::Hardswish => {
            let z = z();
            let curved = dy * z.polynomial(&[0.5, 1.0 / 3.0]);
            z.exceeds(z.constant(-3.0)).select(z.constant(3.0).exceeds(z).select(curved, dy), zero)
        }
        Activation::Gelu => dy * normal_distribution(z(), FRAC_2_SQRT_PI / SQRT_2 / 2.0),
        Activation::GeluTanh => {
            let z = z().max(-FLAT).min(FLAT);
            let (square, [linear, cubic]) = (z * z, GELU_LOGIT);
            let s = one / inverse_sigmoid(z * square.polynomial(&GELU_LOGIT));
            dy * (s * (z * square.polynomial(&[linear, 3.0 * cubic])).mul_add(one - s, one))
        }
        Activation::Mish => {
            let z = z().max(-2.0 * FLAT).min(FLAT);
            let (e, excess) = mish_terms(z);
            let inverse = one / (excess + z.constant(2.0));
            dy * (inverse * (z * z.constant(4.0) * e.mul_add(e, e)).mul_add(inverse, excess))
        }
    }
}

/// The lanes that are NaN, or between `zero` and `six` on the unit-slope piece of a ReLU.
#[inline(always)]
pub(super) fn on_unit_slope<S: Math<F>, F: Float>(
    activation: Activation,
    value: Vector<S, F>,
    [zero, six]: [f64; 2],
) -> Mask<S, F> {
    let positive = value.exceeds(value.constant(zero));
    match activation {
        Activation::Relu6 => positive & value.constant(six).exceeds(value),
        _ => positive,
    }
}

/// From here on, Mish and the tanh GELU are straight to f64's precision. Stopping here keeps their
/// terms finite.
const FLAT: f64 = 20.0;

/// The tanh GELU is `z × sigmoid(z × p(z²))` with this polynomial.
const GELU_LOGIT: [f64; 2] = [FRAC_2_SQRT_PI * SQRT_2, FRAC_2_SQRT_PI * SQRT_2 * 0.044715];

#[inline(always)]
fn inverse_sigmoid<S: Math<F>, F: Float>(z: Vector<S, F>) -> Vector<S, F> {
    z.constant(1.0) + (z.constant(0.0) - z).exp()
}

/// `e = exp(z)` and `n = (1 + e)² - 1`, with which Mish is `z × n / (n + 2)`.
#[inline(always)]
fn mish_terms<S: Math<F>, F: Float>(z: Vector<S, F>) -> (Vector<S, F>, Vector<S, F>) {
    let e = z.min(FLAT).exp();
    (e, e * (e + z.constant(2.0)))
}

/// `Φ(z) + density × z × exp(-z² / 2)`.
#[inline(always)]
fn normal_distribution<S: Math<F>, F: Float>(z: Vector<S, F>, density: f64) -> Vector<S, F> {
    let Tail { reach, knee, polynomial } = if F::DTYPE == DType::F64 { F64_TAIL } else { F32_TAIL };
    let (zero, positive) = (z.constant(0.0), z.exceeds(z.constant(0.0)));
    let distance = positive.select(z, zero - z);
    let mut factor = (z.constant(knee) / (distance + z.constant(knee))).polynomial(polynomial);
    if density != 0.0 {
        factor = distance.mul_add(z.constant(-density), factor);
    }
    let tail = factor * (z * z * z.constant(-0.5)).exp_in_range();
    let tail = z.constant(reach).exceeds(distance).select(tail, zero);
    positive.select(z.constant(1.0) - tail, tail)
}

/// For `a` from 0 to `reach`, `Φ(-a)` is `exp(-a² / 2) × polynomial(knee / (a + knee))`. Beyond that
/// it is negligible. The polynomials are minimax fits, to 7e-8 and 1e-16 in `Φ`.
struct Tail {
    reach: f64,
    knee: f64,
    polynomial: &'static [f64],
}

const F32_TAIL: Tail = Tail {
    reach: 6.0,
    knee: 3.0,
    polynomial: &[
        -0.000918286665385205,
        0.13026607190745382,
        0.1829282964084845,
        -0.05569123465034955,
        0.34931047820171235,
        -0.10589538982628413,
    ],
};

const F64_TAIL: Tail = Tail {
    reach: 9.0,
    knee: 4.0,
    polynomial: &[
        -4.915192551339806e-06,
        0.09986178230388178,
        0.09824204642807885,
        0.1043023994857102,
        0.027699521946270227,
        0.2537648086758506,
        -0.4620118204141681,
        1.0364170062152958,
        -1.5284904771418937,
        1.7372221766526699,
        -1.4403674304521836,
        0.8093522092605185,
        -0.29130088894341155,
        0.061009443422773264,
        -0.005695862246840816,
    ],
};
