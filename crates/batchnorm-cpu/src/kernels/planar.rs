//! The planar family: each run of a tile lies within one channel.

use batchnorm_core::{Arg, Element, PerTensor};

use super::site::{Run, Site};
use super::steps::{Coefficients, Map, Reduce, add_terms};
use super::{Mode, Tile};
use crate::simd::{Float, Mask, Math, Vector};
use crate::tuning::{PLANAR_PIECE, PLANAR_RUN};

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
    unsafe fn site(&self, vector: usize, count: usize) -> Site<'_, S, F, T> {
        let column = vector * Vector::<S, F>::LANES;
        // SAFETY: the caller's.
        unsafe {
            let valid = self.mode.validity.map(
                #[inline(always)]
                |bits| Mask::from_bits(self.simd, bits.starting_at(self.position + column)),
            );
            Site::new(self.simd, self.mode, &self.run, [vector, count], valid)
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
    let (vectors, rest) = (tile.len / lanes, tile.len % lanes);
    // Runs are taken in the order in which `x` has them: in a crop, a channel's rows are closer
    // together than the channels.
    let x = tile.operands[Arg::X];
    let by_rows = x.row_stride >= x.channel_stride;
    let order = |row, channel| if by_rows { [row, channel] } else { [channel, row] };
    let strides = PerTensor::from_fn(|arg| {
        order(tile.operands[arg].row_stride, tile.operands[arg].channel_stride)
    });
    let [outer_count, inner_count] = order(tile.rows, tile.channels);
    let mut first = Run::<T>::first(tile);
    for outer in 0..outer_count {
        let mut run = first;
        for inner in 0..inner_count {
            let [row, channel] = order(outer, inner);
            let plane = Plane { simd, mode, run, position: tile.position_of(row) };
            // SAFETY: the channel and every site are in the tile.
            unsafe {
                let channel = coefficients(simd, tile, channel);
                for vector in 0..vectors {
                    Step::write(&plane.site(vector, lanes), &channel);
                }
                if rest > 0 {
                    Step::write(&plane.site(vectors, rest), &channel);
                }
            }
            run = run.moved(|arg| strides[arg][1]);
        }
        first = first.moved(|arg| strides[arg][0]);
    }
}

/// Adds each channel's sums to the tile's totals: a piece of a plane in registers, a run of pieces
/// in `F`, and the runs in f64.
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
    let (vectors, rest) = (tile.len / lanes, tile.len % lanes);
    let in_rest = Mask::from_bits(simd, (1 << rest) - 1);
    let zeros = [Vector::splat(simd, 0.0); 2];
    let mut run = Run::<T>::first(tile);
    for index in 0..tile.channels {
        // SAFETY: the channel is in the tile.
        let channel = unsafe { coefficients(simd, tile, index) };
        let mut sums = Sums { totals: [0.0; 2], lanes: zeros, pieces: 0 };
        let mut plane = Plane { simd, mode, run, position: 0 };
        for row in 0..tile.rows {
            plane.position = tile.position_of(row);
            let mut vector = 0;
            // Two sets of sums take turns, to hide the latency of the additions.
            let [mut even, mut odd] = [zeros; 2];
            // SAFETY: every site is in the tile.
            unsafe {
                loop {
                    let end = (vectors & !1).min(vector + PLANAR_PIECE);
                    while vector < end {
                        even = add_terms(
                            even,
                            Step::valid_terms(&plane.site(vector, lanes), &channel),
                        );
                        odd = add_terms(
                            odd,
                            Step::valid_terms(&plane.site(vector + 1, lanes), &channel),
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
                    even = add_terms(even, Step::valid_terms(&plane.site(vector, lanes), &channel));
                }
                if rest > 0 {
                    let [u, d] = Step::valid_terms(&plane.site(vectors, rest), &channel);
                    odd =
                        add_terms(odd, [in_rest.select(u, zeros[0]), in_rest.select(d, zeros[0])]);
                }
            }
            sums.add_piece(even, odd);
            plane.run = plane.run.moved(|arg| tile.operands[arg].row_stride);
        }
        sums.end_run();
        for (total, sum) in tile.totals.into_iter().zip(sums.totals) {
            // SAFETY: a planar tile has an f64 per channel in each total.
            unsafe { *total.add(index) += sum };
        }
        run = run.moved(|arg| tile.operands[arg].channel_stride);
    }
}

/// One channel's two sums.
struct Sums<S: Math<F>, F: Float> {
    totals: [f64; 2],
    /// Those of the current run, which has this many pieces.
    lanes: [Vector<S, F>; 2],
    pieces: usize,
}

impl<S: Math<F>, F: Float> Sums<S, F> {
    #[inline(always)]
    fn add_piece(&mut self, even: [Vector<S, F>; 2], odd: [Vector<S, F>; 2]) {
        self.lanes = [self.lanes[0] + (even[0] + odd[0]), self.lanes[1] + (even[1] + odd[1])];
        self.pieces += 1;
        if self.pieces == PLANAR_RUN {
            self.end_run();
        }
    }

    #[inline(always)]
    fn end_run(&mut self) {
        for (total, lanes) in self.totals.iter_mut().zip(&mut self.lanes) {
            *total += lanes.sum();
            *lanes = lanes.constant(0.0);
        }
        self.pieces = 0;
    }
}
