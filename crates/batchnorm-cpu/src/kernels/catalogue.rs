//! Which kernels are compiled: one for each family and step that takes any call, and copies for
//! the commonest calls, which are free of the others' branches and keep fewer numbers in registers.
//! Every entry costs compile time for each family, type and instruction set.

use std::marker::PhantomData;

use batchnorm_core::{Activation, Arg, DType, Element, PerTensor};

use super::is_bound_by_arithmetic;
use super::{Family, KernelFn, Mode, Operand, Step, Store, Tile, interleaved, planar, steps};
use crate::simd::{Float, Math, Registers};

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

/// What sets a common call apart, as bits so that they can be a const parameter. Such a call
/// accumulates nothing, and has the same strides in every tensor.
type Traits = u16;

const PLAIN: Traits = 0;
const RELU: Traits = 1 << 0;
const RELU6: Traits = 1 << 1;
const LEAKY: Traits = 1 << 2;
const SILU: Traits = 1 << 3;
const GATE_BITS: Traits = 1 << 4;
const RESIDUAL: Traits = 1 << 5;
const PADDED: Traits = 1 << 6;
const FROZEN: Traits = 1 << 7;
const DRESIDUAL: Traits = 1 << 8;
const UNCENTERED: Traits = 1 << 9;
/// Any call at all.
const ANY: Traits = Traits::MAX;

/// Whether the copy with these traits repays compiling for `T`. Those for f64 mostly wait for memory.
const fn is_compiled<T>(traits: Traits) -> bool {
    size_of::<T>() < 8 || traits & (RELU6 | LEAKY | SILU | FROZEN | PADDED) == 0
}

/// Whether it has a twin that is [`UNCENTERED`]: where that is a good part of what limits it.
const fn has_twin<T: Element>(step: Step, traits: Traits) -> bool {
    is_bound_by_arithmetic(T::DTYPE) && !step.reduces() && traits & (SILU | FROZEN) == 0
}

fn traits(Choice { step, tile, mode, .. }: Choice) -> Traits {
    let padded = if mode.validity.is_some() { PADDED } else { PLAIN };
    if step == Step::Moments {
        return padded;
    }
    let steps = |operand: Operand| (operand.row_stride, operand.channel_stride);
    let uncommon = |tensor: Arg| {
        let operand = tile.operands[tensor];
        mode.stores[tensor].accumulate
            || !operand.address.is_null() && steps(operand) != steps(tile.operands[Arg::X])
    };
    let [dx, dresidual] = [Arg::Dx, Arg::DResidual].map(|tensor| mode.stores[tensor]);
    let lopsided = dresidual.wanted && (!dx.wanted || dresidual.stream != dx.stream);
    if lopsided || Arg::TENSORS.into_iter().any(uncommon) {
        return ANY;
    }
    let activation = match mode.activation {
        Activation::Identity => PLAIN,
        Activation::Relu => RELU,
        Activation::Relu6 => RELU6,
        Activation::LeakyRelu { .. } => LEAKY,
        Activation::Silu => SILU,
        Activation::Hardswish | Activation::Gelu | Activation::GeluTanh | Activation::Mish => {
            return ANY;
        }
    };
    let flags = [
        (mode.gate_bits.is_some(), GATE_BITS),
        (mode.residual, RESIDUAL),
        (dresidual.wanted, DRESIDUAL),
        (mode.frozen, FROZEN),
    ];
    flags.into_iter().filter(|&(has, _)| has).fold(activation | padded, |all, (_, flag)| all | flag)
}

/// The tile and mode of a call that has exactly these traits, with what follows from that as
/// constants. Either way they are copies, which no store through the tile's pointers can change.
///
/// # Safety
///
/// The call must have the traits.
#[inline(always)]
unsafe fn specialised(traits: Traits, tile: &Tile, mode: &Mode) -> (Tile, Mode) {
    if traits == ANY {
        return (*tile, Mode { centers_are_zero: false, ..*mode });
    }
    let has = |flag: Traits| traits & flag != 0;
    let operands = PerTensor::from_fn(|arg| {
        let (own, x) = (tile.operands[arg], tile.operands[Arg::X]);
        let ahead = if arg == Arg::Dy { x.ahead } else { own.ahead };
        Operand { address: own.address, ahead, ..x }
    });
    let store = |arg| Store {
        wanted: arg != Arg::DResidual || has(DRESIDUAL),
        accumulate: false,
        stream: mode.stores[if arg == Arg::DResidual { Arg::Dx } else { arg }].stream,
    };
    let slope = if let Activation::LeakyRelu { slope } = mode.activation { slope } else { 0.0 };
    let mode = Mode {
        activation: match traits & (RELU | RELU6 | LEAKY | SILU) {
            RELU => Activation::Relu,
            RELU6 => Activation::Relu6,
            LEAKY => Activation::LeakyRelu { slope },
            SILU => Activation::Silu,
            _ => Activation::Identity,
        },
        residual: has(RESIDUAL),
        frozen: has(FROZEN),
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

/// Runs a kernel. The commonest that round `y` to bf16 do not ask for each vector how the CPU can.
#[inline(always)]
fn with_constants<const TRAITS: Traits, S: Registers, T: Element>(
    simd: S,
    step: Step,
    kernel: impl Fn(S),
) {
    let is_common =
        const { matches!(T::DTYPE, DType::BF16) && TRAITS != ANY && TRAITS & UNCENTERED != 0 };
    if is_common && step == Step::Apply { simd.knowing_bf16(kernel) } else { kernel(simd) }
}

macro_rules! kernels {
    ($($step:ident by $walk:ident: $($traits:expr),*;)*) => {
        $(
            impl<const PLANAR: bool, const TRAITS: Traits, F: Float, T: Element<Param = F>> Body<F>
                for Instance<steps::$step, PLANAR, TRAITS, T>
            {
                #[inline(always)]
                unsafe fn run<S: Math<F>>(simd: S, tile: &Tile, mode: &Mode) {
                    // SAFETY: the caller's.
                    let (tile, mode) = unsafe { specialised(TRAITS, tile, mode) };
                    with_constants::<TRAITS, S, T>(
                        simd,
                        Step::$step,
                        #[inline(always)]
                        // SAFETY: the caller's.
                        |simd| unsafe {
                            if PLANAR {
                                planar::$walk::<steps::$step, S, F, T>(simd, &tile, &mode)
                            } else {
                                interleaved::$walk::<steps::$step, S, F, T>(simd, &tile, &mode)
                            }
                        },
                    );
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
                        if const { has_twin::<T>(Step::$step, $traits) } {
                            if choice.mode.centers_are_zero {
                                return entry!($step, $traits | UNCENTERED);
                            }
                        }
                        if const { is_compiled::<T>($traits) } {
                            return entry!($step, $traits);
                        }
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

struct Instance<Step, const PLANAR: bool, const TRAITS: Traits, T>(PhantomData<(Step, T)>);

kernels! {
    Moments by reduce: PLAIN, PADDED;
    Apply by map: PLAIN, PADDED, RELU, RELU | RESIDUAL, RELU | GATE_BITS, RELU | GATE_BITS | RESIDUAL,
        RELU | GATE_BITS | PADDED, RELU6, RELU6 | GATE_BITS, LEAKY, LEAKY | GATE_BITS, SILU;
    GradSums by reduce: PLAIN, PADDED, RELU, RELU | GATE_BITS, RELU | GATE_BITS | PADDED,
        RELU6 | GATE_BITS, LEAKY | GATE_BITS, SILU;
    GradApply by map: PLAIN, PADDED, RELU, RELU | GATE_BITS, RELU | GATE_BITS | DRESIDUAL,
        RELU | GATE_BITS | PADDED, RELU6 | GATE_BITS, LEAKY | GATE_BITS, SILU, FROZEN, FROZEN | RELU,
        FROZEN | RELU | DRESIDUAL;
}
