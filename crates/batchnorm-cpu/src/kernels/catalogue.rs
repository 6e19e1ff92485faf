//! Which kernels are compiled: one for each family and step that takes any call, and copies for
//! the commonest calls, which are free of the others' branches and keep fewer numbers in registers.
//! Every entry costs compile time for each family, type and instruction set.

use std::marker::PhantomData;

use batchnorm_core::{Activation, Arg, DType, Element, PerTensor};

use super::activations::{self, Any, Formula, is_long, parameter};
use super::steps::is_bound_by_arithmetic;
use super::tile::{Centering, Family, KernelFn, Mode, Step, Store, Tile};
use super::{interleaved, planar, steps};
use crate::simd::{Float, Math};

/// One kernel, for an instruction set to compile with its features enabled.
pub(crate) trait Body<F: Float> {
    /// # Safety
    ///
    /// The tile must be valid for the mode, and both be what [`select`] chose this kernel for.
    unsafe fn run<S: Math<F>>(simd: S, tile: &Tile, mode: &Mode);
}

/// An instruction set's entry points.
pub(crate) trait Target {
    type Simd: Math<f32> + Math<f64>;
    /// Whether it gets the copies for common calls.
    const SPECIALISED: bool;

    fn entry<F: Float, B: Body<F>>() -> KernelFn
    where
        Self::Simd: Math<F>;
}

/// What sets a common call apart, as bits so that they can be a const parameter. Such a call
/// accumulates nothing.
type Traits = u16;

const PLAIN: Traits = 0;
const RELU_MASK: Traits = 1 << 0;
const RESIDUAL: Traits = 1 << 1;
const MASKED: Traits = 1 << 2;
const FROZEN: Traits = 1 << 3;
const DRESIDUAL: Traits = 1 << 4;
const UNCENTERED: Traits = 1 << 5;
/// A call that only the general kernel takes.
const UNCOMMON: Traits = 1 << 6;

/// Whether a copy repays compiling for `T`. Kernels for f64 mostly wait for memory.
const fn is_compiled<A: Formula, T>(traits: Traits) -> bool {
    size_of::<T>() < 8
        || matches!(A::ACTIVATION, Some(Activation::Identity | Activation::Relu))
            && traits & (FROZEN | MASKED) == 0
}

/// Whether it has a twin that is [`UNCENTERED`]: where that is a good part of what limits it.
const fn has_twin<A: Formula, T: Element>(step: Step, traits: Traits) -> bool {
    is_bound_by_arithmetic(T::DTYPE)
        && !step.reduces()
        && traits & FROZEN == 0
        && (!is_long(A::ACTIVATION) || matches!(A::ACTIVATION, Some(Activation::Hardswish)))
}

fn traits(mode: &Mode) -> Traits {
    let masked = if mode.masked { MASKED } else { PLAIN };
    if mode.step == Step::Moments {
        return if mode.centering == Centering::Magnified { UNCOMMON } else { masked };
    }
    let [dx, dresidual] = [Arg::Dx, Arg::DResidual].map(|tensor| mode.stores[tensor]);
    let lopsided = dresidual.wanted && !dx.wanted;
    let accumulates = Arg::TENSORS.into_iter().any(|tensor| mode.stores[tensor].accumulate);
    let flags = [
        (mode.relu_mask, RELU_MASK),
        (mode.residual, RESIDUAL),
        (dresidual.wanted, DRESIDUAL),
        (mode.frozen, FROZEN),
        (lopsided || accumulates, UNCOMMON),
    ];
    flags.into_iter().filter(|&(has, _)| has).fold(masked, |all, (_, flag)| all | flag)
}

/// The tile and mode of a call that has exactly these traits, with what follows from that as
/// constants. Either way they are copies, which no store through the tile's pointers can change.
#[inline(always)]
fn specialised<A: Formula>(traits: Traits, tile: &Tile, mode: &Mode) -> (Tile, Mode) {
    let Some(activation) = A::ACTIVATION else {
        let centering = if mode.centering == Centering::Magnified {
            mode.centering
        } else {
            Centering::Subtracted
        };
        return (*tile, Mode { centering, ..*mode });
    };
    let has = |flag: Traits| traits & flag != 0;
    let store = |arg| Store {
        wanted: arg != Arg::DResidual || has(DRESIDUAL),
        accumulate: false,
        stream: mode.stores[arg].stream,
    };
    let mode = Mode {
        activation: match activation {
            Activation::LeakyRelu { .. } => {
                Activation::LeakyRelu { slope: parameter(mode.activation) }
            }
            _ => activation,
        },
        residual: has(RESIDUAL),
        frozen: has(FROZEN),
        centering: if has(UNCENTERED) { Centering::Absorbed } else { Centering::Subtracted },
        relu_mask: has(RELU_MASK),
        masked: has(MASKED),
        stores: PerTensor::from_fn(store),
        ..*mode
    };
    (*tile, mode)
}

struct Instance<Step, const PLANAR: bool, const TRAITS: Traits, T>(PhantomData<(Step, T)>);

macro_rules! bodies {
    ($($step:ident by $walk:ident,)*) => {
        $(
            impl<A: Formula, const PLANAR: bool, const TRAITS: Traits, F: Float, T: Element<Param = F>> Body<F>
                for Instance<steps::$step<A>, PLANAR, TRAITS, T>
            {
                #[inline(always)]
                unsafe fn run<S: Math<F>>(simd: S, tile: &Tile, mode: &Mode) {
                    let (tile, mode) = specialised::<A>(TRAITS, tile, mode);
                    let kernel = std::convert::identity(
                        #[inline(always)]
                        // SAFETY: `select` chose this copy by the mode's traits, so the tile is valid still.
                        |simd| unsafe {
                            if PLANAR {
                                planar::$walk::<steps::$step<A>, S, F, T>(simd, &tile, &mode)
                            } else {
                                interleaved::$walk::<steps::$step<A>, S, F, T>(simd, &tile, &mode)
                            }
                        },
                    );
                    // The commonest that round `y` to bf16 do not ask for each vector how the CPU can.
                    if const { matches!((Step::$step, T::DTYPE, TRAITS & UNCENTERED), (Step::Apply, DType::BF16, UNCENTERED)) } {
                        simd.knowing_bf16(kernel)
                    } else {
                        kernel(simd)
                    }
                }
            }
        )*
    };
}

bodies! {
    Moments by reduce,
    Apply by map,
    GradSums by reduce,
    GradApply by map,
}

macro_rules! catalogue {
    ($($activation:ident: $($step:ident [$($traits:expr),*]),*;)*) => {
        /// The kernel for data of type `T`.
        pub(crate) fn select<I: Target, F: Float, T: Element<Param = F>>(mode: &Mode) -> KernelFn
        where
            I::Simd: Math<F>,
        {
            macro_rules! entry {
                ($kind:ident, $formula:ty, $set:expr) => {
                    match mode.family {
                        Family::Planar => I::entry::<F, Instance<steps::$kind<$formula>, true, { $set }, T>>(),
                        Family::Interleaved => I::entry::<F, Instance<steps::$kind<$formula>, false, { $set }, T>>(),
                    }
                };
            }
            // Behind a constant, the copies are not even compiled where they are not wanted.
            if const { I::SPECIALISED } {
                let found = (mode.step, traits(mode));
                match if mode.step == Step::Moments { Activation::Identity } else { mode.activation } {
                    $(Activation::$activation { .. } => {
                        type A = activations::$activation;
                        $($(if const { is_compiled::<A, T>($traits) } {
                            if found == (Step::$step, $traits) {
                                if const { has_twin::<A, T>(Step::$step, $traits) } {
                                    if mode.centering == Centering::Absorbed {
                                        return entry!($step, A, $traits | UNCENTERED);
                                    }
                                }
                                return entry!($step, A, $traits);
                            }
                        })*)*
                    })*
                }
            }
            match mode.step {
                Step::Moments => entry!(Moments, Any, UNCOMMON),
                Step::Apply => entry!(Apply, Any, UNCOMMON),
                Step::GradSums => entry!(GradSums, Any, UNCOMMON),
                Step::GradApply => entry!(GradApply, Any, UNCOMMON),
            }
        }
    };
}

catalogue! {
    Identity: Moments [PLAIN, MASKED], Apply [PLAIN, MASKED], GradSums [PLAIN, MASKED],
        GradApply [PLAIN, MASKED, FROZEN];
    Relu: Apply [PLAIN, RESIDUAL, RELU_MASK, RELU_MASK | RESIDUAL, RELU_MASK | MASKED,
            RELU_MASK | RESIDUAL | MASKED],
        GradSums [PLAIN, RELU_MASK, RELU_MASK | MASKED],
        GradApply [PLAIN, RELU_MASK, RELU_MASK | DRESIDUAL, RELU_MASK | MASKED,
            RELU_MASK | DRESIDUAL | MASKED, FROZEN, FROZEN | DRESIDUAL];
    Relu6: Apply [PLAIN, RELU_MASK], GradSums [RELU_MASK], GradApply [RELU_MASK];
    LeakyRelu: Apply [PLAIN, RELU_MASK], GradSums [RELU_MASK], GradApply [RELU_MASK];
    Silu: Apply [PLAIN], GradSums [PLAIN], GradApply [PLAIN];
    Hardswish: Apply [PLAIN], GradSums [PLAIN], GradApply [PLAIN];
    Gelu: Apply [PLAIN], GradSums [PLAIN], GradApply [PLAIN];
    GeluTanh: Apply [PLAIN], GradSums [PLAIN], GradApply [PLAIN];
    Mish: Apply [PLAIN], GradSums [PLAIN], GradApply [PLAIN];
}
