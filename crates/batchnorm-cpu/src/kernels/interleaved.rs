//! The interleaved family: each column of a tile lies within one channel.

use batchnorm_core::{Arg, Element, PerTensor};

use super::site::{Run, Site};
use super::steps::{Coefficients, Map, Reduce};
use super::{Mode, Tile};
use crate::simd::{Float, Math, Vector};
use crate::tuning::{INTERLEAVED_RUN, ROW_BLOCK};

/// # Safety
///
/// The tile must have this column, a multiple of the lanes.
#[inline(always)]
unsafe fn coefficients<S: Math<F>, F: Float>(
    simd: S,
    tile: &Tile,
    column: usize,
) -> Coefficients<Vector<S, F>> {
    let lanes = Vector::<S, F>::LANES;
    // SAFETY: an interleaved tile's tables are padded to whole vectors.
    tile.coefficients.map(
        #[inline(always)]
        |table| unsafe { Vector::load(simd, table.cast::<F>().add(column), lanes) },
    )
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
    let lanes = Vector::<S, F>::LANES;
    let whole = tile.len / lanes * lanes;
    let mut run = Run::<T>::first(tile);
    for _ in 0..tile.rows {
        // SAFETY: every column and site is in the tile.
        unsafe {
            for vector in 0..whole / lanes {
                let at = Site::new(simd, mode, &run, vector * lanes, lanes);
                Step::write(&at, &coefficients(simd, tile, vector * lanes));
            }
            if whole < tile.len {
                let at = Site::new(simd, mode, &run, whole, tile.len % lanes);
                Step::write(&at, &coefficients(simd, tile, whole));
            }
        }
        run = run.moved(|arg| tile.operands[arg].row_stride);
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
    let whole = tile.len / lanes * lanes;
    let row_stride = |arg: Arg| tile.operands[arg].row_stride;
    // A block is read column by column, which hardware prefetchers follow badly. So where rows are
    // adjacent, the prefetches go through the coming block in memory order.
    let adjacent = |arg| row_stride(arg) == tile.len;
    let ahead_by_row =
        PerTensor::from_fn(|arg| if adjacent(arg) { lanes } else { row_stride(arg) });
    let ahead_by_column =
        PerTensor::from_fn(|arg| if adjacent(arg) { ROW_BLOCK * lanes } else { lanes });

    let mut block_start = Run::<T>::first(tile);
    for first_row in (0..tile.rows).step_by(ROW_BLOCK) {
        let rows = ROW_BLOCK.min(tile.rows - first_row);
        let block = Block {
            simd,
            tile,
            mode,
            rows,
            ahead_by_row,
            opens_run: first_row % INTERLEAVED_RUN == 0,
        };
        let mut top = block_start;
        // SAFETY: the block's columns are in the tile.
        unsafe {
            for vector in 0..whole / lanes {
                block.add::<Step, F, T>(top, vector * lanes, lanes);
                top = top.moved_apart(|_| lanes, |arg| ahead_by_column[arg]);
            }
            if whole < tile.len {
                block.add::<Step, F, T>(top, whole, tile.len % lanes);
            }
        }
        if (first_row + rows).is_multiple_of(INTERLEAVED_RUN) || first_row + rows == tile.rows {
            for (total, run) in tile.totals.into_iter().zip(tile.runs) {
                // SAFETY: both have an entry per column, and are apart.
                let (total, run) = unsafe {
                    let total = std::slice::from_raw_parts_mut(total, tile.len);
                    (total, std::slice::from_raw_parts(run.cast::<F>(), tile.len))
                };
                total.iter_mut().zip(run).for_each(|(total, run)| *total += run.to_f64());
            }
        }
        block_start = block_start.moved(|arg| ROW_BLOCK * row_stride(arg));
    }
}

struct Block<'a, S> {
    simd: S,
    tile: &'a Tile,
    mode: &'a Mode,
    rows: usize,
    ahead_by_row: PerTensor<usize>,
    opens_run: bool,
}

impl<S> Block<'_, S> {
    /// Adds `count` columns of the block, from `top` down, to the run's sums.
    ///
    /// # Safety
    ///
    /// `top` must be at `column` of the block's first row.
    #[inline(always)]
    unsafe fn add<Step: Reduce, F: Float, T: Element<Param = F>>(
        &self,
        top: Run<T>,
        column: usize,
        count: usize,
    ) where
        S: Math<F>,
    {
        let Self { simd, tile, mode, .. } = *self;
        let lanes = Vector::<S, F>::LANES;
        let mut sums = [Vector::splat(simd, 0.0); 2];
        let mut run = top;
        // SAFETY: every site is in the tile, and the run's sums are padded to whole vectors.
        unsafe {
            let channel = coefficients(simd, tile, column);
            for _ in 0..self.rows {
                let [u, d] = Step::terms(&Site::new(simd, mode, &run, 0, count), &channel);
                sums = [sums[0] + u, u.mul_add(d, sums[1])];
                run = run
                    .moved_apart(|arg| tile.operands[arg].row_stride, |arg| self.ahead_by_row[arg]);
            }
            for (sum, so_far) in sums.into_iter().zip(tile.runs) {
                let so_far = so_far.cast::<F>().add(column);
                let sum =
                    if self.opens_run { sum } else { sum + Vector::load(simd, so_far, lanes) };
                sum.store(so_far, lanes);
            }
        }
    }
}
