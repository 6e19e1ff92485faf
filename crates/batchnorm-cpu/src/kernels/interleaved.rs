//! The interleaved family: each column of a tile lies within one channel.

use batchnorm_core::{Arg, Element, PerTensor};

use super::access::{Run, VectorAccess};
use super::steps::{Map, Reduce, add_terms};
use super::tile::{Coefficients, Mode, Tile};
use crate::simd::{Float, Mask, Math, Rounding, Vector};

// Both constants shape the order of additions, so they must not depend on the machine.

/// Rows that are summed in registers. More rows load the sums less often, and read more streams at
/// once. One row at a time reads in memory order, but is no faster and rounds more.
pub(crate) const ROW_UNROLL: usize = 8;

/// Rows that are summed before they are merged in f64. More are merged less often, and round more.
pub(crate) const SUBTOTAL_ROWS: usize = 16 * ROW_UNROLL;

/// Up to a vector of a tile's columns.
#[derive(Clone, Copy)]
struct Columns<'a, S> {
    simd: S,
    tile: &'a Tile,
    mode: &'a Mode,
    vector: usize,
    count: usize,
}

impl<'a, S: Copy> Columns<'a, S> {
    /// Goes through all of a tile's. The whole vectors get a loop in which their count is a constant.
    #[inline(always)]
    fn for_each<F: Float>(simd: S, tile: &'a Tile, mode: &'a Mode, mut work: impl FnMut(Self))
    where
        S: Math<F>,
    {
        let lanes = Vector::<S, F>::LANES;
        let (vectors, rest) = (tile.shape.len / lanes, tile.shape.len % lanes);
        for vector in 0..vectors {
            work(Self { simd, tile, mode, vector, count: lanes });
        }
        if rest > 0 {
            work(Self { simd, tile, mode, vector: vectors, count: rest });
        }
    }

    /// # Safety
    ///
    /// `table` must be one of the tile's per-column arrays, which are padded to whole vectors.
    #[inline(always)]
    unsafe fn entries<F: Float>(self, table: *const u8) -> Vector<S, F>
    where
        S: Math<F>,
    {
        // SAFETY: the table has a whole vector for these columns.
        unsafe {
            Vector::load(
                self.simd,
                table.cast::<F>().add(self.vector * Vector::<S, F>::LANES),
                Vector::<S, F>::LANES,
            )
        }
    }

    /// # Safety
    ///
    /// The tile must be valid.
    #[inline(always)]
    unsafe fn coefficients<F: Float>(self) -> Coefficients<Vector<S, F>>
    where
        S: Math<F>,
    {
        // SAFETY: each coefficient is one of the tile's per-column arrays.
        self.tile.coefficients.map(
            #[inline(always)]
            |table| unsafe { self.entries(table) },
        )
    }

    /// # Safety
    ///
    /// The tile must be valid for the mode, and `run` be its `row`th.
    #[inline(always)]
    unsafe fn access<F: Float, T: Element<Param = F>>(
        self,
        run: &'a Run<T>,
        row: usize,
    ) -> VectorAccess<'a, S, F, T>
    where
        S: Math<F>,
    {
        let Self { simd, tile, mode, vector, count } = self;
        // SAFETY: the row and the columns are in the tile, and so their positions are in the mask.
        unsafe {
            let valid = mode.masked.then(
                #[inline(always)]
                || {
                    Mask::picked(
                        tile.valid.starting_at(tile.position_of(row)),
                        self.entries(tile.picks),
                    )
                },
            );
            VectorAccess::new(simd, (tile, mode), run, [vector, count], valid)
        }
    }
}

/// # Safety
///
/// The tile must be valid for the mode.
#[inline(always)]
pub(super) unsafe fn map<Step: Map, S: Math<F>, F: Float, T: Element<Param = F>>(
    simd: S,
    tile: &Tile,
    mode: &Mode,
) {
    let mut run = Run::<T>::first(tile);
    for row in 0..tile.shape.rows {
        // SAFETY: every row and column is in the tile.
        Columns::for_each(
            simd,
            tile,
            mode,
            #[inline(always)]
            |columns| unsafe {
                Step::write(&columns.access(&run, row), &columns.coefficients());
            },
        );
        run = run.moved(|arg| tile.strides[arg].row);
    }
}

/// Adds each column's sums to the tile's totals: a block of rows in registers, a run of blocks in
/// `F`, and the runs in f64.
///
/// # Safety
///
/// The tile must be valid for the mode.
#[inline(always)]
pub(super) unsafe fn reduce<Step: Reduce, S: Math<F>, F: Float, T: Element<Param = F>>(
    simd: S,
    tile: &Tile,
    mode: &Mode,
) {
    let lanes = Vector::<S, F>::LANES;
    let row_stride = |arg: Arg| tile.strides[arg].row;
    // A block is read column by column, which hardware prefetchers follow badly. Where rows are short
    // and adjacent, the prefetches go through a coming block in memory order. A block of long rows
    // would not fit the cache twice, so they run ahead within each row, and on into the next block's.
    let lead = tile.strides[Arg::X].ahead;
    let within_rows = lead < tile.shape.len;
    let in_order = |arg| !within_rows && row_stride(arg) == tile.shape.len;
    let ahead_by_row =
        PerTensor::from_fn(|arg| if in_order(arg) { lanes } else { row_stride(arg) });
    let ahead_by_column =
        PerTensor::from_fn(|arg| if in_order(arg) { (ROW_UNROLL - 1) * lanes } else { 0 });
    let last_before_wrap =
        if within_rows { (tile.shape.len - lead - 1) / lanes * lanes } else { usize::MAX };

    let mut block = Run::<T>::first(tile);
    for first_row in (0..tile.shape.rows).step_by(ROW_UNROLL) {
        let rows = first_row..tile.shape.rows.min(first_row + ROW_UNROLL);
        let mut top = block;
        // SAFETY: every row and column is in the tile, and the subtotals are per-column arrays.
        Columns::for_each(
            simd,
            tile,
            mode,
            #[inline(always)]
            |columns| unsafe {
                let (channel, mut run) = (columns.coefficients(), top);
                let mut sums = [Vector::splat(simd, 0.0); 2];
                for row in rows.clone() {
                    sums = add_terms(sums, Step::valid_terms(&columns.access(&run, row), &channel));
                    run = run.moved_apart(row_stride, |arg| ahead_by_row[arg]);
                }
                for (mut sum, so_far) in sums.into_iter().zip(tile.subtotals) {
                    if !first_row.is_multiple_of(SUBTOTAL_ROWS) {
                        sum = sum + columns.entries(so_far);
                    }
                    sum.store(
                        so_far.cast::<F>().add(columns.vector * lanes),
                        lanes,
                        Rounding::Exact,
                    );
                }
                top = top.moved_apart(|_| 0, |arg| ahead_by_column[arg]);
                if columns.vector * lanes == last_before_wrap {
                    let wrap = |arg| {
                        (ROW_UNROLL * row_stride(arg)).wrapping_sub(last_before_wrap + lanes + lead)
                    };
                    top = top.moved_apart(|_| 0, wrap);
                }
            },
        );
        if !tile.keeps_subtotals
            && (rows.end == tile.shape.rows || rows.end.is_multiple_of(SUBTOTAL_ROWS))
        {
            for (total, run) in tile.totals.into_iter().zip(tile.subtotals) {
                // SAFETY: both have an entry per column, and are apart.
                let (total, run) = unsafe {
                    let total = std::slice::from_raw_parts_mut(total, tile.shape.len);
                    (total, std::slice::from_raw_parts(run.cast::<F>(), tile.shape.len))
                };
                total.iter_mut().zip(run).for_each(|(total, run)| *total += run.to_f64());
            }
        }
        block = block.moved(|arg| ROW_UNROLL * row_stride(arg));
    }
}
