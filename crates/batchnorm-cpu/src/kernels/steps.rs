//! The formulas of the four steps, for one vector of values.

use std::marker::PhantomData;

use batchnorm_core::{Activation, Arg, DType, Derivative, Element};

use super::access::VectorAccess;
use super::activations::{Formula, is_long, on_unit_slope};
use super::tile::{Centering, Coefficients};
use crate::simd::{Float, Mask, Math, Vector, two_to};

/// Whether `dx_slope` and `dx_offset` for this data hold `y_scale` already. That saves an instruction,
/// which only half types feel, and makes `g` and its mean cancel less exactly, which only they hide.
pub(crate) const fn dx_holds_y_scale(data: DType) -> bool {
    is_bound_by_arithmetic(data)
}

/// Whether kernels for this data are limited by their instructions rather than by memory.
pub(crate) const fn is_bound_by_arithmetic(data: DType) -> bool {
    matches!(data, DType::F16 | DType::BF16)
}

/// A step that sums: it gives the `u` and `d` of `Σ u` and `Σ u × d`.
pub(super) trait Reduce {
    /// Whether its code is short enough to repeat.
    const UNROLLS: bool;

    fn terms<S: Math<F>, F: Float, T: Element<Param = F>>(
        at: &VectorAccess<S, F, T>,
        channel: &Coefficients<Vector<S, F>>,
    ) -> [Vector<S, F>; 2];

    /// The terms, with zeros where they are not valid.
    #[inline(always)]
    fn valid_terms<S: Math<F>, F: Float, T: Element<Param = F>>(
        at: &VectorAccess<S, F, T>,
        channel: &Coefficients<Vector<S, F>>,
    ) -> [Vector<S, F>; 2] {
        let [u, d] = Self::terms(at, channel);
        [at.if_valid(u), at.if_valid(d)]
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
        at: &VectorAccess<S, F, T>,
        channel: &Coefficients<Vector<S, F>>,
    );
}

pub(super) struct Moments<A>(PhantomData<A>);
pub(super) struct Apply<A>(PhantomData<A>);
pub(super) struct GradSums<A>(PhantomData<A>);
pub(super) struct GradApply<A>(PhantomData<A>);

impl<A: Formula> Reduce for Moments<A> {
    const UNROLLS: bool = true;

    #[inline(always)]
    fn terms<S: Math<F>, F: Float, T: Element<Param = F>>(
        at: &VectorAccess<S, F, T>,
        channel: &Coefficients<Vector<S, F>>,
    ) -> [Vector<S, F>; 2] {
        let d = at.read(Arg::X) - channel.center;
        [if at.mode.centering == Centering::Magnified { d * channel.y_scale } else { d }; 2]
    }
}

impl<A: Formula> Map for Apply<A> {
    #[inline(always)]
    fn write<S: Math<F>, F: Float, T: Element<Param = F>>(
        at: &VectorAccess<S, F, T>,
        channel: &Coefficients<Vector<S, F>>,
    ) {
        let z = before_activation(at, channel);
        if at.mode.relu_mask {
            at.write_relu_mask(on_unit_slope(at.mode.activation, z, rounded_kinks::<S, F, T>(z)));
        }
        at.write(Arg::Y, A::value(at.mode.activation, z));
    }
}

impl<A: Formula> Reduce for GradSums<A> {
    const UNROLLS: bool = A::ACTIVATION.is_some() && !is_long(A::ACTIVATION);

    #[inline(always)]
    fn terms<S: Math<F>, F: Float, T: Element<Param = F>>(
        at: &VectorAccess<S, F, T>,
        channel: &Coefficients<Vector<S, F>>,
    ) -> [Vector<S, F>; 2] {
        [gradient::<A, S, F, T>(at, channel), at.read(Arg::X) - channel.center]
    }
}

impl<A: Formula> Map for GradApply<A> {
    #[inline(always)]
    fn write<S: Math<F>, F: Float, T: Element<Param = F>>(
        at: &VectorAccess<S, F, T>,
        channel: &Coefficients<Vector<S, F>>,
    ) {
        let g = gradient::<A, S, F, T>(at, channel);
        let dx = if at.mode.frozen {
            g * channel.y_scale
        } else {
            let through_statistics =
                deviation(at, channel).mul_add(channel.dx_slope, channel.dx_offset);
            match dx_holds_y_scale(if T::DTYPE == DType::F64 { at.mode.data } else { T::DTYPE }) {
                true => g.mul_add(channel.y_scale, through_statistics),
                false => (g + through_statistics) * channel.y_scale,
            }
        };
        at.write(Arg::Dx, dx);
        at.write(Arg::DResidual, g);
    }
}

/// `d`.
#[inline(always)]
fn deviation<S: Math<F>, F: Float, T: Element<Param = F>>(
    at: &VectorAccess<S, F, T>,
    channel: &Coefficients<Vector<S, F>>,
) -> Vector<S, F> {
    let x = at.read(Arg::X);
    if at.mode.centering == Centering::Absorbed { x } else { x - channel.center }
}

/// `z`.
#[inline(always)]
fn before_activation<S: Math<F>, F: Float, T: Element<Param = F>>(
    at: &VectorAccess<S, F, T>,
    channel: &Coefficients<Vector<S, F>>,
) -> Vector<S, F> {
    let mut y_shift = channel.y_shift;
    if at.mode.residual {
        y_shift = y_shift + at.read(Arg::Residual);
    }
    deviation(at, channel).mul_add(channel.y_scale, y_shift)
}

/// `g`: `dy` times the activation's derivative.
#[inline(always)]
fn gradient<A: Formula, S: Math<F>, F: Float, T: Element<Param = F>>(
    at: &VectorAccess<S, F, T>,
    channel: &Coefficients<Vector<S, F>>,
) -> Vector<S, F> {
    let activation = at.mode.activation;
    if at.mode.relu_mask && matches!(activation, Activation::Relu | Activation::Relu6) {
        return at.read_where(Arg::Dy, at.read_relu_mask());
    }
    let dy = at.read(Arg::Dy);
    let derivative = activation.derivative();
    let z = if derivative == Derivative::FromInput { before_activation(at, channel) } else { dy };
    let g = A::gradient(activation, dy, z);
    match derivative {
        Derivative::One | Derivative::FromInput => g,
        Derivative::FromOutput if at.mode.relu_mask => {
            Mask::from_bits(dy.simd(), at.read_relu_mask()).select(dy, g)
        }
        Derivative::FromOutput => {
            on_unit_slope(activation, at.read(Arg::Y), [0.0, 6.0]).select(dy, g)
        }
    }
}

/// Where `z` starts to be stored as 0 and as 6, so that its derivative is that of the `y` in memory.
#[inline(always)]
fn rounded_kinks<S: Math<F>, F: Float, T: Element>(z: Vector<S, F>) -> [f64; 2] {
    let half_step = match T::DTYPE {
        DType::F16 => two_to(-9),
        DType::BF16 => two_to(-6),
        DType::F32 | DType::F64 => 0.0,
    };
    [z.largest_stored_as_zero::<T>(), 6.0 - half_step]
}
