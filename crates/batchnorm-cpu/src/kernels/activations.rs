//! Each activation and its derivative, for one vector of values.

use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2};

use batchnorm_core::{Activation, DType, Derivative};

use crate::simd::{Float, Mask, Math, Vector};

/// An activation as a type, so that a kernel holds no other's code. Its [`Activation::derivative`]
/// says which of the methods backward uses.
pub(super) trait Formula {
    /// Which one it is, but for the value of a parameter.
    const ACTIVATION: Option<Activation>;

    /// `y`.
    fn value<S: Math<F>, F: Float>(activation: Activation, z: Vector<S, F>) -> Vector<S, F>;

    /// `dy` times the derivative at `z`.
    fn gradient<S: Math<F>, F: Float>(
        activation: Activation,
        dy: Vector<S, F>,
        z: Vector<S, F>,
    ) -> Vector<S, F>;
}

/// Defines a [`Formula`] for each activation, and `with_formula`, which finds it. A derivative that
/// is read from `y` is 1 [on the unit slope](on_unit_slope), and has its formula for the rest.
macro_rules! formulas {
    ($(
        $name:ident $(($parameter:ident))? {
            value($z:ident) = $value:expr;
            gradient($dy:ident, $at:pat) = $gradient:expr;
        }
    )*) => {
        $(
            pub(super) struct $name;

            #[allow(unused_variables)]
            impl Formula for $name {
                const ACTIVATION: Option<Activation> = Some(Activation::$name $({ $parameter: 0.0 })?);

                #[inline(always)]
                fn value<S: Math<F>, F: Float>(activation: Activation, $z: Vector<S, F>) -> Vector<S, F> {
                    $(let $parameter = $z.constant(parameter(activation));)?
                    $value
                }

                #[inline(always)]
                fn gradient<S: Math<F>, F: Float>(
                    activation: Activation,
                    $dy: Vector<S, F>,
                    $at: Vector<S, F>,
                ) -> Vector<S, F> {
                    $(let $parameter = $dy.constant(parameter(activation));)?
                    $gradient
                }
            }
        )*

        macro_rules! with_formula {
            ($activation:expr, $formula:ident => $body:expr) => {
                match $activation {
                    $(Activation::$name { .. } => {
                        type $formula = $name;
                        $body
                    })*
                }
            };
        }
    };
}

formulas! {
    Identity {
        value(z) = z;
        gradient(dy, _) = dy;
    }
    Relu {
        value(z) = z.max(0.0);
        gradient(dy, _) = dy.constant(0.0);
    }
    Relu6 {
        value(z) = z.max(0.0).min(6.0);
        gradient(dy, _) = dy.constant(0.0);
    }
    LeakyRelu(slope) {
        value(z) = z.exceeds(z.constant(0.0)).select(z, z * slope);
        gradient(dy, _) = dy * slope;
    }
    Silu {
        value(z) = z / inverse_sigmoid(z.constant(0.0) - z);
        gradient(dy, z) = {
            let one = z.constant(1.0);
            let s = one / inverse_sigmoid(z.constant(0.0) - z);
            dy * (s * z.mul_add(one - s, one))
        };
    }
    Hardswish {
        value(z) = z * z.polynomial(&[0.5, 1.0 / 6.0]).max(0.0).min(1.0);
        gradient(dy, z) = {
            let above = z.constant(3.0).exceeds(z).select(dy * z.polynomial(&[0.5, 1.0 / 3.0]), dy);
            z.exceeds(z.constant(-3.0)).select(above, z.constant(0.0))
        };
    }
    Gelu {
        value(z) = z * normal_distribution(z, 0.0);
        gradient(dy, z) = dy * normal_distribution(z, FRAC_2_SQRT_PI / SQRT_2 / 2.0);
    }
    GeluTanh {
        value(z) = z / inverse_sigmoid(z * (z * z).polynomial(&GELU_POWER));
        gradient(dy, z) = {
            let (square, [linear, cubic], one) = ((z * z).min(FLAT * FLAT), GELU_POWER, z.constant(1.0));
            let s = one / inverse_sigmoid(z * square.polynomial(&GELU_POWER));
            // It is exactly zero far out, where `z` may be huge.
            let bend = s * (s - one) * square.polynomial(&[linear, 3.0 * cubic]);
            dy * bend.mul_add(z, s)
        };
    }
    Mish {
        value(z) = {
            let excess = mish_excess(z.min(FLAT).exp());
            let factor = excess / (excess + z.constant(2.0));
            z * z.exceeds(z.constant(-2.0 * FLAT)).select(factor, z.constant(0.0))
        };
        gradient(dy, z) = {
            let z = z.max(-2.0 * FLAT).min(FLAT);
            let e = z.exp();
            let excess = mish_excess(e);
            let inverse = z.constant(1.0) / (excess + z.constant(2.0));
            dy * (inverse * (z * z.constant(4.0) * e.mul_add(e, e)).mul_add(inverse, excess))
        };
    }
}

/// Whichever activation the call has. The long formulas are called, and so compiled only once.
pub(super) struct Any;

/// `$body` for the formula of `$activation`.
macro_rules! dispatch {
    ($activation:expr, $vector:expr, $formula:ident => $body:expr) => {
        with_formula!($activation, $formula => match const { is_long($formula::ACTIVATION) } {
            // Without an operation on it, the other arms' results too would go through its memory.
            true => $vector.simd().out_of_line(#[inline(always)] move || $body) * $vector.constant(1.0),
            false => $body,
        })
    };
}

/// Whether a formula is much of a kernel's work.
pub(super) const fn is_long(activation: Option<Activation>) -> bool {
    matches!(activation, Some(it) if matches!(it.derivative(), Derivative::FromInput))
}

impl Formula for Any {
    const ACTIVATION: Option<Activation> = None;

    #[inline(always)]
    fn value<S: Math<F>, F: Float>(activation: Activation, z: Vector<S, F>) -> Vector<S, F> {
        dispatch!(activation, z, A => A::value(activation, z))
    }

    #[inline(always)]
    fn gradient<S: Math<F>, F: Float>(
        activation: Activation,
        dy: Vector<S, F>,
        z: Vector<S, F>,
    ) -> Vector<S, F> {
        dispatch!(activation, z, A => A::gradient(activation, dy, z))
    }
}

#[inline(always)]
pub(super) fn parameter(activation: Activation) -> f64 {
    if let Activation::LeakyRelu { slope } = activation { slope } else { 0.0 }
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

/// The tanh GELU is `z / (1 + exp(z × p(z²)))` with this polynomial.
const GELU_POWER: [f64; 2] = [-FRAC_2_SQRT_PI * SQRT_2, -FRAC_2_SQRT_PI * SQRT_2 * 0.044715];

/// `1 + exp(-z)`. The power stops where it no longer counts, long before it would turn subnormal and slow.
#[inline(always)]
fn inverse_sigmoid<S: Math<F>, F: Float>(minus_z: Vector<S, F>) -> Vector<S, F> {
    minus_z.constant(1.0) + minus_z.max(-2.0 * FLAT).min(Vector::<S, F>::EXP_LIMIT).exp()
}

/// `n = (1 + e)² - 1`. For `e = exp(z)`, Mish is `z × n / (n + 2)`.
#[inline(always)]
fn mish_excess<S: Math<F>, F: Float>(e: Vector<S, F>) -> Vector<S, F> {
    e * (e + e.constant(2.0))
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
    let tail = factor * (z * z * z.constant(-0.5)).exp();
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
