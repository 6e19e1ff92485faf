//! The planar family: each run of a tile lies within one channel.

use batchnorm_core::{Arg, Element, PerTensor};

use super::access::{Run, VectorAccess};
use super::steps::{Map, Reduce, add_terms};
use super::tile::{Coefficients, Mode, Tile};
use crate::simd::{Float, Mask, Math, Vector};

// Both constants shape the order of additions, so they must not depend on the machine.

/// Vectors of a plane that are summed in two sets of lanes: an even number. Longer pieces are merged
/// less often and round more.
const PIECE_VECTORS: usize = 56;

/// Pieces that are summed before they are merged in f64. The trade is the same.
const SUBTOTAL_PIECES: usize = 8;

/// # Safety
///
/// The tile must have this channel.
#[inline(always)]
unsafe fn coefficients<S: Math<F>, F: Float>(
    simd: S,
    tile: &Tile,
    channel: usize,
) -> Coefficients<Vector<S, F>> {
    // SAFETY: a planar tile has an f64 per channel in each array.
    tile.coefficients.map(
        #[inline(always)]
        |array| Vector::splat(simd, unsafe { *array.cast::<f64>().add(channel) }),
    )
}

/// A run of a tile, and the position of its first value.
struct Plane<'a, S, T> {
    simd: S,
    tile: &'a Tile,
    mode: &'a Mode,
    run: Run<T>,
    position: usize,
}

impl<S: Math<F>, F: Float, T: Element<Param = F>> Plane<'_, S, T> {
    /// The first `count` values of one of its vectors.
    ///
    /// # Safety
    ///
    /// They must lie in a tile that is valid for the mode.
    #[inline(always)]
    unsafe fn access(&self, vector: usize, count: usize) -> VectorAccess<'_, S, F, T> {
        let column = vector * Vector::<S, F>::LANES;
        // SAFETY: the values are in the tile, and so their positions are in the mask.
        unsafe {
            let valid = self.mode.masked.then(
                #[inline(always)]
                || Mask::from_bits(self.simd, self.tile.valid.starting_at(self.position + column)),
            );
            VectorAccess::new(self.simd, (self.tile, self.mode), &self.run, [vector, count], valid)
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
    // Runs are taken in the order in which `x` has them: in a crop, a channel's rows are closer
    // together than the channels.
    let x = tile.strides[Arg::X];
    let by_rows = x.row >= x.channel;
    let order = |row, channel| if by_rows { [row, channel] } else { [channel, row] };
    let strides = PerTensor::from_fn(|arg| order(tile.strides[arg].row, tile.strides[arg].channel));
    let [outer_count, inner_count] = order(tile.shape.rows, tile.shape.channels);
    let mut first = Run::<T>::first(tile);
    for outer in 0..outer_count {
        let mut run = first;
        for inner in 0..inner_count {
            let [row, channel] = order(outer, inner);
            let plane = Plane { simd, tile, mode, run, position: tile.position_of(row) };
            // SAFETY: the channel and every vector are in the tile.
            unsafe {
                let channel = coefficients(simd, tile, channel);
                for vector in 0..vectors {
                    Step::write(&plane.access(vector, lanes), &channel);
                }
                if rest > 0 {
                    Step::write(&plane.access(vectors, rest), &channel);
                }
            }
            run = run.moved(|arg| strides[arg][1]);
        }
        first = first.moved(|arg| strides[arg][0]);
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
    let zeros = [Vector::splat(simd, 0.0); 2];
    let mut run = Run::<T>::first(tile);
    for index in 0..tile.shape.channels {
        // SAFETY: the channel is in the tile.
        let channel = unsafe { coefficients(simd, tile, index) };
        let mut sums = Sums { totals: [0.0; 2], lanes: zeros, pieces: 0 };
        let mut plane = Plane { simd, tile, mode, run, position: 0 };
        for row in 0..tile.shape.rows {
            plane.position = tile.position_of(row);
            let mut vector = 0;
            // Two sets of sums take turns, to hide the latency of the additions.
            let [mut even, mut odd] = [zeros; 2];
            // SAFETY: every vector is in the tile.
            unsafe {
                loop {
                    let end = (vectors & !1).min(vector + PIECE_VECTORS);
                    while vector < end {
                        even = add_terms(
                            even,
                            Step::valid_terms(&plane.access(vector, lanes), &channel),
                        );
                        odd = add_terms(
                            odd,
                            Step::valid_terms(&plane.access(vector + 1, lanes), &channel),
                        );
                        vector += 2;
                    }
                    if vector + 1 >= vectors {
                        break;
                    }
                    sums.add_piece(even, odd);
                    [even, odd] = [zeros; 2];
                }
                if vector < vectors {
                    even =
                        add_terms(even, Step::valid_terms(&plane.access(vector, lanes), &channel));
                }
                if rest > 0 {
                    let [u, d] = Step::valid_terms(&plane.access(vectors, rest), &channel);
                    odd =
                        add_terms(odd, [in_rest.select(u, zeros[0]), in_rest.select(d, zeros[0])]);
                }
            }
            sums.add_piece(even, odd);
            plane.run = plane.run.moved(|arg| tile.strides[arg].row);
        }
        sums.end_subtotal();
        for (total, sum) in tile.totals.into_iter().zip(sums.totals) {
            // SAFETY: a planar tile has an f64 per channel in each total.
            unsafe { *total.add(index) += sum };
        }
        run = run.moved(|arg| tile.strides[arg].channel);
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
