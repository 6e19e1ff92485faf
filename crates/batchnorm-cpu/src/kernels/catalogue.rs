//! Which kernels are compiled: one for each family and step that takes any call, and copies for
//! the commonest calls, which are free of the others' branches and keep fewer numbers in registers.
//! Every entry costs compile time for each family, type and instruction set.

use std::marker::PhantomData;

use batchnorm_core::{Activation, Arg, Element, PerTensor};

use super::{Family, KernelFn, Mode, Operand, Step, Store, Tile, interleaved, planar, steps};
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

/// What picks a kernel, besides the type and the instruction set.
#[derive(Clone, Copy)]
pub(crate) struct Choice<'a> {
    pub(crate) family: Family,
    pub(crate) step: Step,
    pub(crate) tile: &'a Tile,
    pub(crate) mode: &'a Mode,
}

// A common call has the same strides in every tensor, accumulates nothing, is not frozen, and has
// some of these traits. They are bits so that a set of them can be a const parameter.
const PLAIN: u8 = 0;
const RELU: u8 = 1;
const GATE_BITS: u8 = 2;
/// The residual in forward, and its gradient in backward.
const RESIDUAL: u8 = 4;
const PADDED: u8 = 8;
/// Each writing kernel for a half type has a twin with this. Those for wider types wait for memory.
const UNCENTERED: u8 = 16;
/// Any call at all.
const ANY: u8 = u8::MAX;

fn traits(Choice { step, tile, mode, .. }: Choice) -> u8 {
    let padded = if mode.validity.is_some() { PADDED } else { PLAIN };
    if step == Step::Moments {
        return padded;
    }
    let steps = |operand: Operand| (operand.row_stride, operand.channel_stride);
    let uncommon = |tensor: Arg| {
        let operand = tile.operands[tensor];
        !operand.address.is_null() && steps(operand) != steps(tile.operands[Arg::X])
            || mode.stores[tensor].accumulate
            || tensor == Arg::DResidual
                && mode.stores[tensor].wanted
                && mode.stores[tensor].stream != mode.stores[Arg::Dx].stream
    };
    let relu = mode.activation == Activation::Relu;
    if mode.frozen
        || !relu && mode.activation != Activation::Identity
        || Arg::TENSORS.into_iter().any(uncommon)
    {
        return ANY;
    }
    let residual = mode.residual || mode.stores[Arg::DResidual].wanted;
    let flags = [(relu, RELU), (mode.gate_bits.is_some(), GATE_BITS), (residual, RESIDUAL)];
    flags.into_iter().filter(|&(has, _)| has).fold(padded, |all, (_, flag)| all | flag)
}

/// The tile and mode of a call that has exactly these traits, with what follows from that as
/// constants. Either way they are copies, which no store through the tile's pointers can change.
///
/// # Safety
///
/// The call must have the traits.
#[inline(always)]
unsafe fn specialised(traits: u8, tile: &Tile, mode: &Mode) -> (Tile, Mode) {
    if traits == ANY {
        return (*tile, Mode { centers_are_zero: false, ..*mode });
    }
    let has = |flag: u8| traits & flag != 0;
    let operands = PerTensor::from_fn(|arg| {
        let (own, x) = (tile.operands[arg], tile.operands[Arg::X]);
        let ahead = if arg == Arg::Dy { x.ahead } else { own.ahead };
        Operand { address: own.address, ahead, ..x }
    });
    let store = |arg| Store {
        wanted: arg != Arg::DResidual || has(RESIDUAL),
        accumulate: false,
        stream: mode.stores[if arg == Arg::DResidual { Arg::Dx } else { arg }].stream,
    };
    let mode = Mode {
        activation: if has(RELU) { Activation::Relu } else { Activation::Identity },
        residual: has(RESIDUAL),
        frozen: false,
        centers_are_zero: has(UNCENTERED),
        // SAFETY: the caller's.
        gate_bits: has(GATE_BITS).then(|| unsafe { mode.gate_bits.unwrap_unchecked() }),
        // SAFETY: the caller's.
        validity: has(PADDED).then(|| unsafe { mode.validity.unwrap_unchecked() }),
        stores: PerTensor::from_fn(store),
        ..*mode
    };
    (Tile { operands, ..*tile }, mode)
}

macro_rules! kernels {
    ($($step:ident by $walk:ident: $($traits:expr),*;)*) => {
        $(
            impl<const PLANAR: bool, const TRAITS: u8, F: Float, T: Element<Param = F>> Body<F>
                for Instance<steps::$step, PLANAR, TRAITS, T>
            {
                #[inline(always)]
                unsafe fn run<S: Math<F>>(simd: S, tile: &Tile, mode: &Mode) {
                    // SAFETY: the caller's.
                    unsafe {
                        let (tile, mode) = specialised(TRAITS, tile, mode);
                        if PLANAR {
                            planar::$walk::<steps::$step, S, F, T>(simd, &tile, &mode)
                        } else {
                            interleaved::$walk::<steps::$step, S, F, T>(simd, &tile, &mode)
                        }
                    }
                }
            }
        )*

        /// The kernel for data of type `T`.
        pub(crate) fn select<I: Target, F: Float, T: Element<Param = F>>(choice: Choice) -> KernelFn
        where
            I::Simd: Math<F>,
        {
            macro_rules! entry {
                ($kind:ident, $set:expr) => {
                    match choice.family {
                        Family::Planar => I::entry::<F, Instance<steps::$kind, true, { $set }, T>>(),
                        Family::Interleaved => I::entry::<F, Instance<steps::$kind, false, { $set }, T>>(),
                    }
                };
            }
            // Behind a constant, the copies are not even compiled where they are not wanted.
            if const { I::SPECIALISED } {
                match (choice.step, traits(choice)) {
                    $($((Step::$step, found) if found == $traits => {
                        if const { size_of::<T>() == 2 && !Step::$step.reduces() } {
                            if choice.mode.centers_are_zero {
                                return entry!($step, $traits | UNCENTERED);
                            }
                        }
                        return entry!($step, $traits);
                    })*)*
                    _ => {}
                }
            }
            match choice.step {
                $(Step::$step => entry!($step, ANY),)*
            }
        }
    };
}

struct Instance<Step, const PLANAR: bool, const TRAITS: u8, T>(PhantomData<(Step, T)>);

kernels! {
    Moments by reduce: PLAIN, PADDED;
    Apply by map: PLAIN, PADDED, RELU, RELU | RESIDUAL, RELU | GATE_BITS, RELU | GATE_BITS | RESIDUAL,
        RELU | GATE_BITS | PADDED;
    GradSums by reduce: PLAIN, PADDED, RELU | GATE_BITS, RELU | GATE_BITS | PADDED;
    GradApply by map: PLAIN, PADDED, RELU | GATE_BITS, RELU | GATE_BITS | RESIDUAL,
        RELU | GATE_BITS | PADDED;
}
