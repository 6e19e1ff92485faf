//! What a kernel is given.

use batchnorm_core::{Activation, DType, Derivative, PerTensor};

/// Runs one step over one tile. The tile must be valid for the mode, and the mode one that the kernel
/// was chosen for.
pub(crate) type KernelFn = unsafe fn(&Tile, &Mode);

/// How a tile's values map to channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Family {
    /// `rows × channels` runs of `len` values. Coefficients and totals are per channel.
    Planar,
    /// `rows` runs of `len` columns. Coefficients and totals are per column.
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

/// A box of values in every tensor, with the per-channel numbers that go with it.
///
/// It is *valid* for a [`Mode`] if every tensor that the step reads or writes in that mode has all
/// the values, no other thread touches those that are written, and the arrays are as long as
/// [`Family`] says. Per-column arrays are padded to whole vectors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tile {
    pub(crate) addresses: PerTensor<*mut u8>,
    pub(crate) strides: PerTensor<Strides>,
    pub(crate) shape: Shape,
    /// Tables in the type computed in.
    pub(crate) coefficients: Coefficients<*const u8>,
    /// What a reducing step adds `Σ u` and `Σ u × d` to.
    pub(crate) totals: [*mut f64; 2],
    /// Room for the same sums over some rows, per column, in the type computed in.
    pub(crate) subtotals: [*mut u8; 2],
    /// Whether an interleaved tile, of no more rows than that, leaves its sums there instead.
    pub(crate) keeps_subtotals: bool,
    pub(crate) relu_mask: ReluMask,
    pub(crate) valid: ValidBits,
    /// In a masked call, the position of the first value, and the positions from row to row. In a
    /// planar tile both are multiples of 8.
    pub(crate) position: usize,
    pub(crate) row_positions: usize,
    /// In a masked call, each column's position within its row, as a [pick](crate::simd::Float::pick).
    pub(crate) picks: *const u8,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) rows: usize,
    pub(crate) channels: usize,
    pub(crate) len: usize,
}

/// One tensor's distances in a tile, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Strides {
    pub(crate) row: usize,
    pub(crate) channel: usize,
    /// How far ahead of each access to prefetch.
    pub(crate) ahead: usize,
}

/// What picks a kernel, and the choices that it makes for each vector.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mode {
    pub(crate) step: Step,
    pub(crate) family: Family,
    pub(crate) activation: Activation,
    pub(crate) residual: bool,
    /// Whether the statistics are constants, so that `dx` does not depend on `x`.
    pub(crate) frozen: bool,
    /// The call's type, which a tile of f64 may have been widened from.
    pub(crate) data: DType,
    pub(crate) centering: Centering,
    /// Whether the tile has a [`ReluMask`].
    pub(crate) relu_mask: bool,
    /// Whether it has [`ValidBits`].
    pub(crate) masked: bool,
    /// How far from each value of `x` and `dy` lies the one to prefetch for the next channel block,
    /// beside a streamed output.
    pub(crate) next_block: Option<usize>,
    pub(crate) stores: PerTensor<Store>,
}

impl Mode {
    /// Whether the step needs `z`, and so `y_scale` and `y_shift`.
    #[inline(always)]
    pub(crate) fn computes_z(&self) -> bool {
        match self.step {
            Step::Moments => false,
            Step::Apply => true,
            Step::GradSums | Step::GradApply => {
                self.activation.derivative() == Derivative::FromInput
            }
        }
    }
}

/// How `d` is made from `x`. Each gives a channel the same bits as the more general one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Centering {
    /// `(x - center) × y_scale`, for `moments`.
    Magnified,
    /// `x - center`.
    Subtracted,
    /// `x`, because all centers are zero.
    Absorbed,
}

impl Centering {
    pub(crate) const ALL: [Self; 3] = [Self::Magnified, Self::Subtracted, Self::Absorbed];
}

/// A slot for each vector of a tile, with a bit for each lane: set where a ReLU passes its input on.
/// The slots of a run are adjacent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReluMask {
    pub(crate) address: *mut u8,
    /// In bytes.
    pub(crate) row: usize,
    pub(crate) channel: usize,
}

/// A bit for each position of a masked call, set where it is valid, with a word to spare.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ValidBits(pub(crate) *const u8);

impl ValidBits {
    /// The most positions that one read covers.
    pub(crate) const REACH: usize = u32::BITS as usize;

    /// The same bits, without those before `position`, which is a multiple of 8.
    #[inline(always)]
    pub(super) fn skip(self, position: usize) -> Self {
        Self(self.0.wrapping_add(position / 8))
    }

    /// The bits from `position` on, the first lowest.
    ///
    /// # Safety
    ///
    /// The position must exist.
    #[inline(always)]
    pub(super) unsafe fn starting_at(self, position: usize) -> u32 {
        // SAFETY: the spare word follows the last position.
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

/// What the steps know about each channel. With `d = x - center`:
///
/// ```text
/// z  = d × y_scale + y_shift + residual
/// dx = y_scale × (g + d × dx_slope + dx_offset)
/// ```
///
/// Subtracting first keeps a mean far from zero from swamping the deviation. "The per-channel algebra"
/// in `docs/architecture.md` derives them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Coefficients<V> {
    pub(crate) center: V,
    pub(crate) y_scale: V,
    pub(crate) y_shift: V,
    pub(crate) dx_slope: V,
    pub(crate) dx_offset: V,
}

impl<V> Coefficients<V> {
    pub(crate) const COUNT: usize = 5;

    #[inline(always)]
    pub(crate) fn from_fn(mut make: impl FnMut() -> V) -> Self {
        Self {
            center: make(),
            y_scale: make(),
            y_shift: make(),
            dx_slope: make(),
            dx_offset: make(),
        }
    }

    #[inline(always)]
    pub(crate) fn as_mut(&mut self) -> Coefficients<&mut V> {
        let Self { center, y_scale, y_shift, dx_slope, dx_offset } = self;
        Coefficients { center, y_scale, y_shift, dx_slope, dx_offset }
    }

    #[inline(always)]
    pub(crate) fn map<W>(self, mut convert: impl FnMut(V) -> W) -> Coefficients<W> {
        Coefficients {
            center: convert(self.center),
            y_scale: convert(self.y_scale),
            y_shift: convert(self.y_shift),
            dx_slope: convert(self.dx_slope),
            dx_offset: convert(self.dx_offset),
        }
    }
}
