//! Which kernels are compiled: each family and step, and for the commonest modes a copy that is
//! free of the others' branches. Every entry costs compile time for each type and instruction set.

use std::marker::PhantomData;

use batchnorm_core::{Activation, Arg, Element, PerTensor};

use super::{Family, KernelFn, Mode, Step, Store, Tile, interleaved, planar, steps};
use crate::simd::{Float, Math};

/// One kernel, for an instruction set to compile with its features enabled.
pub(crate) trait Body<F: Float> {
    /// # Safety
    ///
    /// The tile must be valid for the mode, and the mode be one that [`select`] chose this for.
    unsafe fn run<S: Math<F>>(simd: S, tile: &Tile, mode: &Mode);
}

/// An instruction set's entry points.
pub(crate) trait Target {
    type Simd: Math<f32> + Math<f64>;
    /// Whether it is worth the copies for common modes.
    const SPECIALISED: bool;

    fn entry<F: Float, B: Body<F>>() -> KernelFn
    where
        Self::Simd: Math<F>;
}

/// What picks a kernel, besides the type and the instruction set.
#[derive(Clone, Copy)]
pub(crate) struct Choice<'a> {
    pub(crate) family: Family,
    pub(crate) step: Step,
    pub(crate) mode: &'a Mode,
}

/// A set of modes. `fix` returns a mode of the set with what they share as constants.
trait Modes {
    fn fix(mode: Mode) -> Mode;
}

struct Any;
struct Plain;
struct Padded;
struct Relu;

impl Modes for Any {
    #[inline(always)]
    fn fix(mode: Mode) -> Mode {
        mode
    }
}

impl Modes for Relu {
    #[inline(always)]
    fn fix(mode: Mode) -> Mode {
        let stores = PerTensor::from_fn(|arg| Store { accumulate: false, ..mode.stores[arg] });
        Mode { activation: Activation::Relu, frozen: false, validity: None, stores, ..mode }
    }
}

impl Modes for Padded {
    #[inline(always)]
    fn fix(mode: Mode) -> Mode {
        let (activation, validity) = (Activation::Identity, mode.validity);
        Mode { activation, residual: false, gate_bits: None, validity, ..Relu::fix(mode) }
    }
}

impl Modes for Plain {
    #[inline(always)]
    fn fix(mode: Mode) -> Mode {
        Mode { validity: None, ..Padded::fix(mode) }
    }
}

/// The kernel for data of type `T`.
#[inline]
pub(crate) fn select<I: Target, F: Float, T: Element<Param = F>>(choice: Choice) -> KernelFn
where
    I::Simd: Math<F>,
{
    let mode = choice.mode;
    let accumulates = Arg::TENSORS.iter().any(|&arg| mode.stores[arg].accumulate);
    // Through a constant, so that the copies are not even compiled where they are not wanted.
    if const { I::SPECIALISED } && !mode.frozen && !accumulates {
        match (mode.activation, mode.residual, mode.validity) {
            (Activation::Identity, false, None) => return find::<I, Plain, F, T>(choice),
            (Activation::Identity, false, Some(_)) => return find::<I, Padded, F, T>(choice),
            (Activation::Relu, _, None) => return find::<I, Relu, F, T>(choice),
            _ => {}
        }
    }
    find::<I, Any, F, T>(choice)
}

macro_rules! kernels {
    ($($name:ident: $family:ident, $step:ident => $module:ident::$walk:ident;)*) => {
        $(
            struct $name<M, T>(PhantomData<(M, T)>);

            impl<M: Modes, F: Float, T: Element<Param = F>> Body<F> for $name<M, T> {
                #[inline(always)]
                unsafe fn run<S: Math<F>>(simd: S, tile: &Tile, mode: &Mode) {
                    // Local copies, which no store through the tile's pointers can change.
                    let next_group = mode.next_group.filter(|_| !Step::$step.reduces());
                    let (tile, mode) = (*tile, Mode { next_group, ..M::fix(*mode) });
                    // SAFETY: the caller's.
                    unsafe { $module::$walk::<steps::$step, S, F, T>(simd, &tile, &mode) }
                }
            }
        )*

        fn find<I: Target, M: Modes, F: Float, T: Element<Param = F>>(choice: Choice) -> KernelFn
        where
            I::Simd: Math<F>,
        {
            match (choice.family, choice.step) {
                $((Family::$family, Step::$step) => I::entry::<F, $name<M, T>>(),)*
            }
        }
    };
}

kernels! {
    PlanarMoments: Planar, Moments => planar::reduce;
    PlanarApply: Planar, Apply => planar::map;
    PlanarGradSums: Planar, GradSums => planar::reduce;
    PlanarGradApply: Planar, GradApply => planar::map;
    InterleavedMoments: Interleaved, Moments => interleaved::reduce;
    InterleavedApply: Interleaved, Apply => interleaved::map;
    InterleavedGradSums: Interleaved, GradSums => interleaved::reduce;
    InterleavedGradApply: Interleaved, GradApply => interleaved::map;
}
