//! The SIMD kernels: four [steps], two families of loops around them, and the tile that they
//! work on. They know nothing of layouts, threads or statistics.

mod interleaved;
mod planar;
mod site;
mod steps;

use std::ptr::NonNull;

use batchnorm_core::{Activation, Element, PerTensor};

pub(crate) use steps::Coefficients;

use crate::simd::{Float, Math};

/// How a tile's values map to channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    /// `rows × channels` runs of `len` values. Coefficients (f64) and totals are per channel.
    Planar,
    /// `rows` runs of `len` columns. Coefficients (in the type computed in) and totals are per column.
    Interleaved,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Moments,
    Apply,
    GradSums,
    GradApply,
}

impl Step {
    pub(crate) fn reduces(self) -> bool {
        matches!(self, Self::Moments | Self::GradSums)
    }
}

/// Runs one step over one tile.
pub(crate) type KernelFn = unsafe fn(&Tile, &Mode);

/// A box of values in every tensor, with the per-channel numbers that go with it.
///
/// It is *valid* for a [`Mode`] if every tensor that the step reads or writes in that mode has all
/// the values, no other thread touches those that are written, and the arrays are as long as
/// [`Family`] says. Per-column arrays are padded to whole vectors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tile {
    pub(crate) operands: PerTensor<Operand>,
    pub(crate) rows: usize,
    pub(crate) channels: usize,
    pub(crate) len: usize,
    pub(crate) coefficients: Coefficients<*const u8>,
    /// What a reducing step adds `Σ u` and `Σ u × d` to.
    pub(crate) totals: [*mut f64; 2],
    /// Room for the same sums over a run of rows, per column.
    pub(crate) runs: [*mut u8; 2],
}

/// One tensor's part of a tile. Distances count elements.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Operand {
    pub(crate) address: *mut u8,
    pub(crate) row_stride: usize,
    pub(crate) channel_stride: usize,
    /// How far ahead of each read to prefetch.
    pub(crate) ahead: usize,
}

/// The choices that a step makes for each vector.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mode {
    pub(crate) activation: Activation,
    pub(crate) residual: bool,
    /// Whether the statistics are constants, so that `dx` does not depend on `x`.
    pub(crate) frozen: bool,
    pub(crate) gate_bits: Option<GateBits>,
    pub(crate) stores: PerTensor<Store>,
}

/// The activation mask: a bit for each value of a dense `x`, set where a ReLU is flat.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GateBits {
    pub(crate) address: NonNull<u8>,
    /// The address of the first value of `x`.
    pub(crate) x: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Store {
    #[default]
    Skip,
    Replace,
    /// Replace, past the caches. Every run must start and end on a
    /// [`STREAM_ALIGN`](crate::simd::STREAM_ALIGN) boundary.
    Stream,
    Accumulate,
}

impl<V> Coefficients<V> {
    #[inline(always)]
    pub(crate) fn from_fn(mut make: impl FnMut() -> V) -> Self {
        Self { center: make(), gain: make(), offset: make(), tilt: make(), bias: make() }
    }

    pub(crate) fn as_mut(&mut self) -> Coefficients<&mut V> {
        let Self { center, gain, offset, tilt, bias } = self;
        Coefficients { center, gain, offset, tilt, bias }
    }

    #[inline(always)]
    pub(crate) fn map<W>(self, mut convert: impl FnMut(V) -> W) -> Coefficients<W> {
        Coefficients {
            center: convert(self.center),
            gain: convert(self.gain),
            offset: convert(self.offset),
            tilt: convert(self.tilt),
            bias: convert(self.bias),
        }
    }
}

/// One kernel, for an instruction set to compile with its features enabled.
pub(crate) trait Body<F: Float> {
    /// # Safety
    ///
    /// The tile must be valid for the mode.
    unsafe fn run<S: Math<F>>(simd: S, tile: &Tile, mode: &Mode);
}

/// An instruction set's entry points.
pub(crate) trait Target {
    type Simd: Math<f32> + Math<f64>;

    fn entry<F: Float, B: Body<F>>() -> KernelFn
    where
        Self::Simd: Math<F>;
}

macro_rules! kernels {
    ($($name:ident: $family_name:ident, $step:ident => $family:ident::$walk:ident;)*) => {
        $(
            struct $name<T>(std::marker::PhantomData<T>);

            impl<F: Float, T: Element<Param = F>> Body<F> for $name<T> {
                #[inline(always)]
                unsafe fn run<S: Math<F>>(simd: S, tile: &Tile, mode: &Mode) {
                    // Local copies, which no store through the tile's pointers can change.
                    let (tile, mode) = (*tile, *mode);
                    let fixed = |activation, residual| Mode { activation, residual, frozen: false, ..mode };
                    // The commonest epilogues get a loop of their own, free of the others' branches.
                    // SAFETY: the caller's.
                    unsafe {
                        match mode {
                            _ if Step::$step == Step::Moments => {
                                $family::$walk::<steps::$step, S, F, T>(simd, &tile, &mode)
                            }
                            Mode { activation: Activation::Identity, residual: false, frozen: false, .. } => {
                                let mode = Mode { gate_bits: None, ..fixed(Activation::Identity, false) };
                                $family::$walk::<steps::$step, S, F, T>(simd, &tile, &mode)
                            }
                            Mode { activation: Activation::Relu, frozen: false, residual, .. } => {
                                let mode = fixed(Activation::Relu, residual);
                                $family::$walk::<steps::$step, S, F, T>(simd, &tile, &mode)
                            }
                            _ => $family::$walk::<steps::$step, S, F, T>(simd, &tile, &mode),
                        }
                    }
                }
            }
        )*

        /// The kernel of a family and step for data of type `T`.
        pub(crate) fn select<I: Target, F: Float, T: Element<Param = F>>(
            family: Family,
            step: Step,
        ) -> KernelFn
        where
            I::Simd: Math<F>,
        {
            match (family, step) {
                $((Family::$family_name, Step::$step) => I::entry::<F, $name<T>>(),)*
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
