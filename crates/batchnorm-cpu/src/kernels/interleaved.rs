//! The interleaved family: each column of a tile lies within one channel.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use batchnorm_core::{Arg, Element, PerTensor};

use super::access::{Distance, Run, VectorAccess};
use super::steps::{Map, Reduce, add_terms};
use super::tile::{Coefficients, Mode, Shape, Tile};
use crate::simd::{Float, Mask, Math, Rounding, Vector};

// Both constants shape the order of additions, so they must not depend on the machine.

/// Rows that are summed in registers. They are taken far apart, so that each is one of as many streams
/// in memory order. More load the sums less often, and are more than prefetchers and caches can follow.
pub(crate) const STREAMS: usize = 4;

/// Rows that are summed before they are merged in f64. More are merged less often, and round more.
pub(crate) const SUBTOTAL_ROWS: usize = 32 * STREAMS;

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

    /// These columns in one of the vectors of `run`, whose row has the [`valid_positions`] given.
    ///
    /// # Safety
    ///
    /// That must be their place in a tile that is valid for the mode.
    #[inline(always)]
    unsafe fn access<F: Float, T: Element<Param = F>>(
        self,
        (run, vector): (&'a Run<T>, usize),
        valid: u32,
    ) -> VectorAccess<'a, S, F, T>
    where
        S: Math<F>,
    {
        let Self { simd, tile, mode, count, .. } = self;
        // SAFETY: the values are in the tile, and the picks are a per-column array.
        unsafe {
            let valid = mode.masked.then(
                #[inline(always)]
                || Mask::picked(valid, self.entries(tile.picks)),
            );
            VectorAccess::new(simd, mode, run, [vector, count], valid)
        }
    }
}

/// In a masked call, a bit for each position of a row.
///
/// # Safety
///
/// The tile must be valid for the mode, and have the row.
#[inline(always)]
unsafe fn valid_positions(tile: &Tile, mode: &Mode, row: usize) -> u32 {
    let position = tile.position + row * tile.row_positions;
    // SAFETY: the tile's positions are in the mask.
    if mode.masked { unsafe { tile.valid.starting_at(position) } } else { 0 }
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
        // SAFETY: the row is in the tile.
        let valid = unsafe { valid_positions(tile, mode, row) };
        // SAFETY: every row and column is in the tile.
        Columns::for_each(
            simd,
            tile,
            mode,
            #[inline(always)]
            |columns| unsafe {
                Step::write(
                    &columns.access((&run, columns.vector), valid),
                    &columns.coefficients(),
                );
            },
        );
        run = run.moved(&Distance::rows(tile, 1));
    }
}

/// Adds each column's sums to the tile's totals: a row of each stream in registers, a subtotal of
/// those in `F`, and the subtotals in f64.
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
    let Shape { rows, len, .. } = tile.shape;
    let spacing = rows.div_ceil(STREAMS);
    let apart = Distance::rows(tile, spacing);
    let row_stride = |arg: Arg| tile.strides[arg].row;
    // Prefetches that would pass the end of a row go on in the next.
    let lead = tile.strides[Arg::X].ahead;
    let first_wrapping = if lead < len { (len - lead) / lanes } else { usize::MAX };

    let mut first = Run::<T>::first(tile);
    for first_row in 0..spacing {
        let streams = if first_row + (STREAMS - 1) * spacing < rows {
            STREAMS
        } else {
            (rows - first_row).div_ceil(spacing)
        };
        // SAFETY: the rows are in the tile.
        let valid: [u32; STREAMS] = std::array::from_fn(
            #[inline(always)]
            |stream| unsafe {
                valid_positions(tile, mode, (first_row + stream * spacing).min(rows - 1))
            },
        );
        let mut top = first;
        // SAFETY: every row and column is in the tile, and the subtotals are per-column arrays.
        Columns::for_each(
            simd,
            tile,
            mode,
            #[inline(always)]
            |columns| unsafe {
                if columns.vector == first_wrapping {
                    top.ahead =
                        PerTensor::from_fn(|arg| (lead + row_stride(arg)).wrapping_sub(len));
                }
                let (channel, mut run) = (columns.coefficients(), top);
                let mut sums = [Vector::splat(simd, -0.0); 2];
                let mut add = std::convert::identity(
                    #[inline(always)]
                    |stream: usize| {
                        let at = columns.access((&run, 0), valid[stream]);
                        sums = add_terms(sums, Step::valid_terms(&at, &channel));
                        run = run.moved(&apart);
                        stream + 1 < streams
                    },
                );
                // Hardware prefetchers follow each load instruction, so each stream should have its own.
                if Step::UNROLLS {
                    const { assert!(STREAMS == 4) };
                    _ = add(0) && add(1) && add(2) && add(3);
                } else {
                    for stream in 0..streams {
                        add(stream);
                    }
                }
                for (mut sum, so_far) in sums.into_iter().zip(tile.subtotals) {
                    if !first_row.is_multiple_of(SUBTOTAL_ROWS / STREAMS) {
                        sum = sum + columns.entries(so_far);
                    }
                    sum.store(
                        so_far.cast::<F>().add(columns.vector * lanes),
                        lanes,
                        Rounding::Exact,
                    );
                }
                top = top.moved(&Distance::columns(lanes));
            },
        );
        let done = first_row + 1;
        if !tile.keeps_subtotals
            && (done == spacing || done.is_multiple_of(SUBTOTAL_ROWS / STREAMS))
        {
            for (totals, subtotals) in tile.totals.into_iter().zip(tile.subtotals) {
                // SAFETY: both have an entry per column, and are apart.
                let (totals, subtotals) = unsafe {
                    (from_raw_parts_mut(totals, len), from_raw_parts(subtotals.cast::<F>(), len))
                };
                totals.iter_mut().zip(subtotals).for_each(|(total, more)| *total += more.to_f64());
            }
        }
        first = first.moved(&Distance::rows(tile, 1));
    }
}
