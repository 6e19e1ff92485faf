//! The interleaved family: each column of a tile lies within one channel.
//!
//! A tile is walked in blocks of rows, and a block a vector of columns at a time, so that its rows
//! share one load of the coefficients and one update of the sums.

use batchnorm_core::{Arg, Element, PerTensor};

use super::site::{Run, Site};
use super::steps::{Coefficients, Map, Reduce};
use super::{Mode, Tile};
use crate::simd::{Float, Mask, Math, Vector};
use crate::tuning::INTERLEAVED_RUN;

/// # Safety
///
/// The tile must be valid for the mode.
#[inline(always)]
pub(super) unsafe fn map<Step: Map, S: Math<F>, F: Float, T: Element<Param = F>>(
    simd: S,
    tile: &Tile,
    mode: &Mode,
) {
    let mut block = Block::<S, T>::first(simd, tile, mode);
    while block.rows > 0 {
        block.for_each_column(
            #[inline(always)]
            |column| {
                // SAFETY: the caller's.
                unsafe {
                    block.for_each_row(
                        column,
                        #[inline(always)]
                        |at, channel| Step::write(at, channel),
                    )
                }
            },
        );
        block.advance();
    }
}

/// Adds each column's sums to the tile's totals: a block in registers, a run of blocks in `F`, and
/// the runs in f64.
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
    let mut block = Block::<S, T>::first(simd, tile, mode);
    while block.rows > 0 {
        let opens_run = block.first_row.is_multiple_of(INTERLEAVED_RUN);
        block.for_each_column(
            #[inline(always)]
            |column| {
                let mut sums = [Vector::splat(simd, 0.0); 2];
                // SAFETY: the caller's; the run's sums are padded to whole vectors.
                unsafe {
                    block.for_each_row(
                        column,
                        #[inline(always)]
                        |at, channel| {
                            let [u, d] = Step::valid_terms(at, channel);
                            sums = [sums[0] + u, u.mul_add(d, sums[1])];
                        },
                    );
                    for (sum, run) in sums.into_iter().zip(tile.runs) {
                        let run = run.cast::<F>().add(column.index);
                        (if opens_run { sum } else { sum + Vector::load(simd, run, lanes) })
                            .store(run, lanes);
                    }
                }
            },
        );
        block.advance();
        if block.rows == 0 || block.first_row.is_multiple_of(INTERLEAVED_RUN) {
            for (total, run) in tile.totals.into_iter().zip(tile.runs) {
                // SAFETY: both have an entry per column, and are apart.
                let (total, run) = unsafe {
                    let total = std::slice::from_raw_parts_mut(total, tile.len);
                    (total, std::slice::from_raw_parts(run.cast::<F>(), tile.len))
                };
                total.iter_mut().zip(run).for_each(|(total, run)| *total += run.to_f64());
            }
        }
    }
}

struct Block<'a, S, T> {
    simd: S,
    tile: &'a Tile,
    mode: &'a Mode,
    start: Run<T>,
    first_row: usize,
    /// Zero past the tile's end.
    rows: usize,
    /// How the prefetches move on from row to row, and from column to column.
    ahead_by_row: PerTensor<usize>,
    ahead_by_column: PerTensor<usize>,
}

/// Up to a vector of a block's columns.
#[derive(Clone, Copy)]
struct Column<T> {
    top: Run<T>,
    index: usize,
    count: usize,
}

impl<'a, S: Math<F>, F: Float, T: Element<Param = F>> Block<'a, S, T> {
    const LANES: usize = Vector::<S, F>::LANES;

    #[inline(always)]
    fn first(simd: S, tile: &'a Tile, mode: &'a Mode) -> Self {
        // Hardware prefetchers follow a walk by columns badly. So where rows are adjacent, the
        // prefetches go through the coming block in memory order.
        let row_stride = |arg: Arg| tile.operands[arg].row_stride;
        let choose =
            |arg, adjacent, apart| if row_stride(arg) == tile.len { adjacent } else { apart };
        Self {
            simd,
            tile,
            mode,
            start: Run::first(tile),
            first_row: 0,
            rows: tile.row_block.min(tile.rows),
            ahead_by_row: PerTensor::from_fn(|arg| choose(arg, Self::LANES, row_stride(arg))),
            ahead_by_column: PerTensor::from_fn(|arg| {
                choose(arg, tile.row_block * Self::LANES, Self::LANES)
            }),
        }
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.start = self.start.moved(|arg| self.rows * self.tile.operands[arg].row_stride);
        self.first_row += self.rows;
        self.rows = self.tile.row_block.min(self.tile.rows - self.first_row);
    }

    #[inline(always)]
    fn for_each_column(&self, mut visit: impl FnMut(Column<T>)) {
        let (vectors, rest) = (self.tile.len / Self::LANES, self.tile.len % Self::LANES);
        let mut top = self.start;
        for vector in 0..vectors {
            visit(Column { top, index: vector * Self::LANES, count: Self::LANES });
            top = top.moved_apart(|_| Self::LANES, |arg| self.ahead_by_column[arg]);
        }
        if rest > 0 {
            visit(Column { top, index: vectors * Self::LANES, count: rest });
        }
    }

    /// # Safety
    ///
    /// `table` must be one of the tile's, and `column` the first of one of its vectors.
    #[inline(always)]
    unsafe fn entries(&self, table: *const u8, column: usize) -> Vector<S, F> {
        // SAFETY: the tables are padded to whole vectors.
        unsafe { Vector::load(self.simd, table.cast::<F>().add(column), Self::LANES) }
    }

    /// # Safety
    ///
    /// The tile must be valid for the mode.
    #[inline(always)]
    unsafe fn for_each_row(
        &self,
        column: Column<T>,
        mut visit: impl FnMut(&Site<S, F, T>, &Coefficients<Vector<S, F>>),
    ) {
        let Self { simd, tile, mode, .. } = *self;
        // SAFETY: the column is in the tile.
        let channel = tile.coefficients.map(
            #[inline(always)]
            |table| unsafe { self.entries(table, column.index) },
        );
        let mut run = column.top;
        for row in self.first_row..self.first_row + self.rows {
            // SAFETY: the row and the column are in the tile.
            unsafe {
                let valid = mode.validity.map(
                    #[inline(always)]
                    |bits| {
                        Mask::picked(
                            bits.from(tile.position_of(row)),
                            self.entries(tile.picks, column.index),
                        )
                    },
                );
                visit(&Site::new(simd, mode, &run, 0..column.count, valid), &channel);
            }
            run =
                run.moved_apart(|arg| tile.operands[arg].row_stride, |arg| self.ahead_by_row[arg]);
        }
    }
}
