//! The SIMD kernels: four [steps], two families of loops around them, and the tile that they
//! work on. They know nothing of layouts, threads or statistics.

mod activations;
mod catalogue;
mod interleaved;
mod planar;
mod site;
mod steps;

use batchnorm_core::{Activation, DType, PerTensor};

pub(crate) use catalogue::{Body, Choice, Target, select};
pub(crate) use steps::{Coefficients, folds_gain, is_bound_by_arithmetic};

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
    pub(crate) const fn reduces(self) -> bool {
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
    /// Whether an interleaved tile of a single run leaves its sums in `runs` instead.
    pub(crate) keeps_run: bool,
    /// Room for the same sums over a run of rows, per column.
    pub(crate) runs: [*mut u8; 2],
    /// In a padded batch, the position of the first value, and the positions from row to row.
    pub(crate) position: usize,
    pub(crate) row_positions: usize,
    /// In a padded batch, each column's position within its row, as a [pick](crate::simd::Float::pick).
    pub(crate) picks: *const u8,
}

impl Tile {
    #[inline(always)]
    fn position_of(&self, row: usize) -> usize {
        self.position + row * self.row_positions
    }
}

/// One tensor's part of a tile. Distances count elements.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Operand {
    pub(crate) address: *mut u8,
    pub(crate) row_stride: usize,
    pub(crate) channel_stride: usize,
    /// How far ahead of each access to prefetch.
    pub(crate) ahead: usize,
}

/// The choices that a step makes for each vector.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mode {
    pub(crate) activation: Activation,
    pub(crate) residual: bool,
    /// Whether the statistics are constants, so that `dx` does not depend on `x`.
    pub(crate) frozen: bool,
    /// The call's type, which a tile of f64 may have been widened from.
    pub(crate) data: DType,
    /// Whether the centers need not be subtracted. No bit depends on it.
    pub(crate) centers_are_zero: bool,
    pub(crate) gate_bits: Option<GateBits>,
    pub(crate) validity: Option<ValidityBits>,

    /// How far from each value of `x` and `dy` lies the one to prefetch for the next group, beside
    /// a streamed output.
    pub(crate) next_group: Option<usize>,
    pub(crate) stores: PerTensor<Store>,
}

/// The activation mask: a bit for each value of a dense `x`, set where a ReLU passes its input on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GateBits {
    /// Not `NonNull`: a kernel that is known to have the bits would still test for null.
    pub(crate) address: *mut u8,
    /// The address of the first value of `x`.
    pub(crate) x: usize,
}

/// A bit for each position of a padded batch, set where it is valid, with a word to spare.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ValidityBits(pub(crate) *const u8);

impl ValidityBits {
    /// The most positions that one read covers.
    pub(crate) const REACH: usize = u32::BITS as usize;

    /// The bits from `position` on, the first lowest.
    ///
    /// # Safety
    ///
    /// The position must exist.
    #[inline(always)]
    unsafe fn starting_at(self, position: usize) -> u32 {
        // SAFETY: the caller's.
        let word = unsafe { self.0.add(position / 8).cast::<[u8; 8]>().read() };
        (u64::from_le_bytes(word) >> (position % 8)) as u32
    }
}

/// How an output is written. These are flags because a loop would compile a match to a jump table,
/// which costs more than the tests.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Store {
    pub(crate) wanted: bool,
    pub(crate) accumulate: bool,
    /// Past the caches. Every run must then start and end on a
    /// [`STREAM_ALIGN`](crate::simd::STREAM_ALIGN) boundary.
    pub(crate) stream: bool,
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
