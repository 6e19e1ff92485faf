//! The planar family: each run of a tile lies within one channel.

use batchnorm_core::{Arg, Element};

use super::access::{Distance, Run, VectorAccess};
use super::steps::{Map, Reduce, add_terms};
use super::tile::{Coefficients, Mode, Tile};
use crate::simd::{Float, Mask, Math, Vector};

// Both constants shape the order of additions, so they must not depend on the machine.

/// Vectors of a channel that are summed in two sets of lanes: an even number. Longer pieces are merged
/// less often and round more.
const PIECE_VECTORS: usize = 56;

/// Pieces that are summed before they are merged in f64. The trade is the same.
const SUBTOTAL_PIECES: usize = 8;

/// A run of a tile.
#[derive(Clone, Copy)]
struct Plane<'a, S, T> {
    simd: S,
    tile: &'a Tile,
    mode: &'a Mode,
    run: Run<T>,
}

impl<S: Math<F>, F: Float, T: Element<Param = F>> Plane<'_, S, T> {
    #[inline(always)]
    fn moved(&self, by: &Distance) -> Self {
        Self { run: self.run.moved(by), ..*self }
    }

    /// # Safety
    ///
    /// The run must lie in a valid tile.
    #[inline(always)]
    unsafe fn coefficients(&self) -> Coefficients<Vector<S, F>> {
        // SAFETY: a planar tile has an entry per channel in each table.
        self.tile.coefficients.map(
            #[inline(always)]
            |table| unsafe {
                Vector::splat(self.simd, (*table.cast::<F>().add(self.run.channel)).to_f64())
            },
        )
    }

    /// The first `count` values of one of its vectors.
    ///
    /// # Safety
    ///
    /// They must lie in a tile that is valid for the mode.
    #[inline(always)]
    unsafe fn access(&self, vector: usize, count: usize) -> VectorAccess<'_, S, F, T> {
        let (column, bits) =
            (vector * Vector::<S, F>::LANES, self.tile.valid.skip(self.run.position));
        // SAFETY: the values are in the tile, and so their positions are in the mask.
        unsafe {
            let valid = self.mode.masked.then(
                #[inline(always)]
                || Mask::from_bits(self.simd, bits.starting_at(column)),
            );
            VectorAccess::new(self.simd, self.mode, &self.run, [vector, count], valid)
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
    let lanes = Vector::<S, F>::LANES;
    let (vectors, rest) = (tile.shape.len / lanes, tile.shape.len % lanes);
    let rows = (tile.shape.rows, Distance::rows(tile, 1));
    let channels = (tile.shape.channels, Distance::channel(tile));
    // Runs are taken in the order in which `x` has them: in a crop, a channel's rows are closer
    // together than the channels.
    let x = tile.strides[Arg::X];
    let (outer, inner) = if x.row >= x.channel { (rows, channels) } else { (channels, rows) };
    let mut first = Plane { simd, tile, mode, run: Run::<T>::first(tile) };
    for _ in 0..outer.0 {
        let mut plane = first;
        for _ in 0..inner.0 {
            // SAFETY: the run and every vector are in the tile.
            unsafe {
                let channel = plane.coefficients();
                for vector in 0..vectors {
                    Step::write(&plane.access(vector, lanes), &channel);
                }
                if rest > 0 {
                    Step::write(&plane.access(vectors, rest), &channel);
                }
            }
            plane = plane.moved(&inner.1);
        }
        first = first.moved(&outer.1);
    }
}

/// Adds each channel's sums to the tile's totals: a piece of a plane in registers, a subtotal of
/// pieces in `F`, and the subtotals in f64.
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
    let (vectors, rest) = (tile.shape.len / lanes, tile.shape.len % lanes);
    let in_rest = Mask::from_bits(simd, (1 << rest) - 1);
    // Long planes are cut into pieces, and short ones share them.
    let piece_rows = (PIECE_VECTORS / tile.shape.len.div_ceil(2 * lanes).max(1) / 2).max(1);
    let (pairs, next_row) = (vectors & !1, Distance::rows(tile, 1));
    let zeros = [Vector::splat(simd, 0.0); 2];
    let mut first = Plane { simd, tile, mode, run: Run::<T>::first(tile) };
    for index in 0..tile.shape.channels {
        // SAFETY: the channel is in the tile.
        let channel = unsafe { first.coefficients() };
        let mut sums = Sums { totals: [0.0; 2], lanes: zeros, pieces: 0 };
        let (mut top, mut rows_left, mut start) = (first, tile.shape.rows, 0);
        while rows_left > 0 {
            let (rows, end) = (rows_left.min(piece_rows), pairs.min(start + PIECE_VECTORS));
            let (has_single, has_rest) =
                (end == pairs && pairs < vectors, end == pairs && rest > 0);
            // Two sets of sums take turns, to hide the latency of the additions.
            let ([mut even, mut odd], mut plane) = ([zeros; 2], top);
            for _ in 0..rows {
                let terms = std::convert::identity(
                    #[inline(always)]
                    |vector, count| {
                        // SAFETY: every vector is in the tile.
                        Step::valid_terms(&unsafe { plane.access(vector, count) }, &channel)
                    },
                );
                let mut vector = start;
                while vector < end {
                    even = add_terms(even, terms(vector, lanes));
                    odd = add_terms(odd, terms(vector + 1, lanes));
                    vector += 2;
                }
                if has_single {
                    even = add_terms(even, terms(pairs, lanes));
                }
                if has_rest {
                    let [u, d] = terms(vectors, rest);
                    odd =
                        add_terms(odd, [in_rest.select(u, zeros[0]), in_rest.select(d, zeros[0])]);
                }
                plane = plane.moved(&next_row);
            }
            sums.add_piece(even, odd);
            (top, rows_left, start) =
                if end == pairs { (plane, rows_left - rows, 0) } else { (top, rows_left, end) };
        }
        sums.end_subtotal();
        for (total, sum) in tile.totals.into_iter().zip(sums.totals) {
            // SAFETY: a planar tile has an f64 per channel in each total.
            unsafe { *total.add(index) += sum };
        }
        first = first.moved(&Distance::channel(tile));
    }
}

/// One channel's two sums.
struct Sums<S: Math<F>, F: Float> {
    totals: [f64; 2],
    /// Those of the current subtotal, which has this many pieces.
    lanes: [Vector<S, F>; 2],
    pieces: usize,
}

impl<S: Math<F>, F: Float> Sums<S, F> {
    #[inline(always)]
    fn add_piece(&mut self, even: [Vector<S, F>; 2], odd: [Vector<S, F>; 2]) {
        self.lanes = [self.lanes[0] + (even[0] + odd[0]), self.lanes[1] + (even[1] + odd[1])];
        self.pieces += 1;
        if self.pieces == SUBTOTAL_PIECES {
            self.end_subtotal();
        }
    }

    #[inline(always)]
    fn end_subtotal(&mut self) {
        for (total, lanes) in self.totals.iter_mut().zip(&mut self.lanes) {
            *total += lanes.sum();
            *lanes = lanes.constant(0.0);
        }
        self.pieces = 0;
    }
}
