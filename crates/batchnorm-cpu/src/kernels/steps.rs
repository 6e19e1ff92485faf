//! The formulas of the four steps, for one vector of values.

use std::marker::PhantomData;

use batchnorm_core::{Arg, DType, Derivative, Element};

use super::activations::{Formula, on_unit_slope};
use super::site::Site;
use crate::simd::{Float, Math, Vector, two_to};

/// What the steps know about each lane's channel. With `d = x - center`:
///
/// ```text
/// z  = d × gain + offset + residual
/// dx = gain × (g + d × tilt + bias)
/// ```
///
/// Subtracting first keeps a mean far from zero from swamping the deviation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Coefficients<V> {
    pub(crate) center: V,
    pub(crate) gain: V,
    pub(crate) offset: V,
    pub(crate) tilt: V,
    pub(crate) bias: V,
}

/// Whether the tilt and the bias for this data hold the gain already. That saves an instruction, which
/// only half types feel, and makes `g` and its mean cancel less exactly, which only they hide.
pub(crate) const fn folds_gain(data: DType) -> bool {
    is_bound_by_arithmetic(data)
}

/// Whether kernels for this data are limited by their instructions rather than by memory.
pub(crate) const fn is_bound_by_arithmetic(data: DType) -> bool {
    matches!(data, DType::F16 | DType::BF16)
}

/// A step that sums: it gives the `u` and `d` of `Σ u` and `Σ u × d`.
pub(super) trait Reduce {
    fn terms<S: Math<F>, F: Float, T: Element<Param = F>>(
        at: &Site<S, F, T>,
        channel: &Coefficients<Vector<S, F>>,
    ) -> [Vector<S, F>; 2];

    /// The terms, with zeros for padding.
    #[inline(always)]
    fn valid_terms<S: Math<F>, F: Float, T: Element<Param = F>>(
        at: &Site<S, F, T>,
        channel: &Coefficients<Vector<S, F>>,
    ) -> [Vector<S, F>; 2] {
        let [u, d] = Self::terms(at, channel);
        [at.unless_padding(u), at.unless_padding(d)]
    }
}

/// `Σ u` and `Σ u × d`, with one more `u` and `d`.
#[inline(always)]
pub(super) fn add_terms<S: Math<F>, F: Float>(
    [first, second]: [Vector<S, F>; 2],
    [u, d]: [Vector<S, F>; 2],
) -> [Vector<S, F>; 2] {
    [first + u, u.mul_add(d, second)]
}

/// A step that writes tensors.
pub(super) trait Map {
    fn write<S: Math<F>, F: Float, T: Element<Param = F>>(
        at: &Site<S, F, T>,
        channel: &Coefficients<Vector<S, F>>,
    );
}

pub(super) struct Moments<A>(PhantomData<A>);
pub(super) struct Apply<A>(PhantomData<A>);
pub(super) struct GradSums<A>(PhantomData<A>);
pub(super) struct GradApply<A>(PhantomData<A>);

impl<A: Formula> Reduce for Moments<A> {
    #[inline(always)]
    fn terms<S: Math<F>, F: Float, T: Element<Param = F>>(
        at: &Site<S, F, T>,
        channel: &Coefficients<Vector<S, F>>,
    ) -> [Vector<S, F>; 2] {
        [at.read(Arg::X) - channel.center; 2]
    }
}

impl<A: Formula> Map for Apply<A> {
    #[inline(always)]
    fn write<S: Math<F>, F: Float, T: Element<Param = F>>(
        at: &Site<S, F, T>,
        channel: &Coefficients<Vector<S, F>>,
    ) {
        let z = before_activation(at, channel);
        if at.has_gate_bits() {
            at.write_gate_bits(on_unit_slope(at.mode.activation, z, rounded_kinks::<S, F, T>(z)));
        }
        at.write(Arg::Y, A::value(at.mode.activation, z));
    }
}

impl<A: Formula> Reduce for GradSums<A> {
    #[inline(always)]
    fn terms<S: Math<F>, F: Float, T: Element<Param = F>>(
        at: &Site<S, F, T>,
        channel: &Coefficients<Vector<S, F>>,
    ) -> [Vector<S, F>; 2] {
        [gradient::<A, S, F, T>(at, channel), at.read(Arg::X) - channel.center]
    }
}

impl<A: Formula> Map for GradApply<A> {
    #[inline(always)]
    fn write<S: Math<F>, F: Float, T: Element<Param = F>>(
        at: &Site<S, F, T>,
        channel: &Coefficients<Vector<S, F>>,
    ) {
        let g = gradient::<A, S, F, T>(at, channel);
        let dx = if at.mode.frozen {
            g * channel.gain
        } else {
            let through_statistics = deviation(at, channel).mul_add(channel.tilt, channel.bias);
            match folds_gain(if T::DTYPE == DType::F64 { at.mode.data } else { T::DTYPE }) {
                true => g.mul_add(channel.gain, through_statistics),
                false => (g + through_statistics) * channel.gain,
            }
        };
        at.write(Arg::Dx, dx);
        at.write(Arg::DResidual, g);
    }
}

/// `d`.
#[inline(always)]
fn deviation<S: Math<F>, F: Float, T: Element<Param = F>>(
    at: &Site<S, F, T>,
    channel: &Coefficients<Vector<S, F>>,
) -> Vector<S, F> {
    let x = at.read(Arg::X);
    if at.mode.centers_are_zero { x } else { x - channel.center }
}

/// `z`.
#[inline(always)]
fn before_activation<S: Math<F>, F: Float, T: Element<Param = F>>(
    at: &Site<S, F, T>,
    channel: &Coefficients<Vector<S, F>>,
) -> Vector<S, F> {
    let mut offset = channel.offset;
    if at.mode.residual {
        offset = offset + at.read(Arg::Residual);
    }
    deviation(at, channel).mul_add(channel.gain, offset)
}

/// `g`: `dy` times the activation's derivative.
#[inline(always)]
fn gradient<A: Formula, S: Math<F>, F: Float, T: Element<Param = F>>(
    at: &Site<S, F, T>,
    channel: &Coefficients<Vector<S, F>>,
) -> Vector<S, F> {
    let (activation, dy) = (at.mode.activation, at.read(Arg::Dy));
    let derivative = activation.derivative();
    let z = if derivative == Derivative::FromInput { before_activation(at, channel) } else { dy };
    let g = A::gradient(activation, dy, z);
    match derivative {
        Derivative::One | Derivative::FromInput => g,
        Derivative::FromOutput if at.has_gate_bits() => at.read_gate_bits().select(dy, g),
        Derivative::FromOutput => {
            on_unit_slope(activation, at.read(Arg::Y), [0.0, 6.0]).select(dy, g)
        }
    }
}

/// Where `z` starts to be stored as 0 and as 6, so that its gate is that of the `y` in memory.
#[inline(always)]
fn rounded_kinks<S: Math<F>, F: Float, T: Element>(z: Vector<S, F>) -> [f64; 2] {
    let half_step = match T::DTYPE {
        DType::F16 => two_to(-9),
        DType::BF16 => two_to(-6),
        DType::F32 | DType::F64 => 0.0,
    };
    [z.largest_stored_as_zero::<T>(), 6.0 - half_step]
}
