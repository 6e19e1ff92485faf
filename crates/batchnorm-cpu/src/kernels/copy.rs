//! Strided copies of up to four dimensions.

use std::cmp::Reverse;

use bytemuck::Zeroable;

use super::isa::Detected;
use crate::simd::portable::Portable;
use crate::simd::{CACHE_LINE, CacheLevel, Math, PIECE, Registers, Routine, prefetch};

/// One dimension of a copy, with its steps in elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Loop {
    pub(crate) count: usize,
    pub(crate) from: usize,
    pub(crate) to: usize,
}

pub(crate) type Loops = [Loop; 4];

/// Which side of a copy is the tensor.
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Gather,
    Scatter,
    /// A scatter that goes past the caches where it transposes into whole lines.
    Stream,
}

/// Merges the loops that continue one another on both sides, and orders them so that the innermost
/// writes the closest values.
fn simplify(mut loops: Loops) -> Loops {
    let order = |it: &Loop| (it.count > 1, Reverse(it.to));
    loops.sort_unstable_by_key(order);
    for index in 1..loops.len() {
        let (outer, inner) = (loops[index - 1], loops[index]);
        if (outer.from, outer.to)
            == (inner.from.wrapping_mul(inner.count), inner.to.wrapping_mul(inner.count))
        {
            loops[index].count *= outer.count;
            loops[index - 1].count = 1;
        }
    }
    loops.sort_unstable_by_key(order);
    loops
}

/// The offsets that two loops reach on each side.
fn offsets([outer, inner]: [Loop; 2]) -> impl Iterator<Item = (usize, usize)> {
    (0..outer.count).flat_map(move |i| {
        (0..inner.count)
            .map(move |j| (i * outer.from + j * inner.from, i * outer.to + j * inner.to))
    })
}

/// # Safety
///
/// All that the loops reach must be readable from `from` and writable from `to`, and apart.
pub(crate) unsafe fn convert<A: Copy, B>(
    from: *const A,
    to: *mut B,
    loops: Loops,
    convert: impl Fn(A) -> B,
) {
    let [first, second, rows, row] = simplify(loops);
    for (from_offset, to_offset) in offsets([first, second]) {
        let copy_rows = |from_step: usize, to_step: usize| {
            for i in 0..rows.count {
                for j in 0..row.count {
                    // SAFETY: both offsets are among those that the loops reach.
                    unsafe {
                        let value = from.add(from_offset + i * rows.from + j * from_step).read();
                        to.add(to_offset + i * rows.to + j * to_step).write(convert(value));
                    }
                }
            }
        };
        // Constant steps let the compiler vectorise the common cases.
        match (row.from, row.to) {
            (0, 1) => copy_rows(0, 1),
            (1, 1) => copy_rows(1, 1),
            (from_step, to_step) => copy_rows(from_step, to_step),
        }
    }
}

/// [`convert`] within one type, which can transpose in registers. The tensor's next tile lies
/// `ahead` elements further on.
///
/// # Safety
///
/// As for [`convert`].
pub(crate) unsafe fn copy<T: Copy>(
    isa: Detected,
    from: *const T,
    to: *mut T,
    loops: Loops,
    (direction, ahead): (Direction, usize),
) {
    let side = PIECE / size_of::<T>();
    let mut loops = simplify(loops);
    let reads_along = loops[..3].iter().position(|it| it.from == 1 && it.count >= side);
    let Some(index) = reads_along.filter(|_| loops[3].to == 1 && loops[3].count >= side) else {
        // SAFETY: these are the same loops, in another order.
        return unsafe { convert(from, to, loops, |value| value) };
    };
    loops.swap(index, 2);
    let [first, second, read, written] = loops;
    for (from_offset, to_offset) in offsets([first, second]) {
        let (from, to) = (from.wrapping_add(from_offset), to.wrapping_add(to_offset));
        isa.run(Matrix { from, to, read, written, direction, ahead });
    }
}

/// The two innermost loops of a [`copy`], each at least a piece long. The source is adjacent along
/// `read`, and the target along `written`.
struct Matrix<T> {
    from: *const T,
    to: *mut T,
    read: Loop,
    written: Loop,
    direction: Direction,
    ahead: usize,
}

impl<T> Routine for Matrix<T> {
    #[inline(always)]
    fn run<S: Math<f32>>(self, simd: S) {
        match self.written.count * size_of::<T>() >= size_of::<S::Raw>() {
            true => self.transpose(simd),
            false => self.transpose(Portable),
        }
    }
}

impl<T> Matrix<T> {
    const SIDE: usize = PIECE / size_of::<T>();

    /// Goes along the tensor's runs, in blocks of a piece along `read` and a register along `written`.
    /// A ragged last block moves back over the one before.
    #[inline(always)]
    fn transpose<S: Registers>(&self, simd: S) {
        let Self { from, to, read, written, direction, ahead } = *self;
        let (side, width) = (Self::SIDE, size_of::<S::Raw>() / size_of::<T>());
        assert!(read.count >= side && written.count >= width);
        let starts = |count: usize, each: usize| {
            (0..count.div_ceil(each)).map(move |it| (it * each).min(count - each))
        };
        // The runs are too many for a hardware prefetcher.
        let prefetch_runs = |first: *const T, stride: usize| {
            (0..side).for_each(|run| {
                prefetch(first.wrapping_add(run * stride).cast(), CacheLevel::Second)
            });
        };
        let source = |r: usize, w: usize| from.wrapping_add(r + w * written.from);
        let target = |r: usize, w: usize| to.wrapping_add(w + r * read.to);
        let bytes = to.addr() | ((read.to | written.count) * size_of::<T>());
        let streams = matches!(direction, Direction::Stream) && bytes.is_multiple_of(CACHE_LINE);
        // SAFETY: each block ends within the loops, whose values `copy` was promised, and streamed
        // ones are aligned.
        unsafe {
            if let Direction::Gather = direction {
                for w in starts(written.count, width) {
                    for r in starts(read.count, side) {
                        prefetch_runs(source(r, w + r % width).wrapping_add(ahead), written.from);
                        self.transpose_block(simd, source(r, w), target(r, w), false);
                    }
                }
                return;
            }
            for r in starts(read.count, side) {
                for w in starts(written.count, width) {
                    if !streams {
                        prefetch_runs(target(r, w).wrapping_add(ahead), read.to);
                    }
                    self.transpose_block(simd, source(r, w), target(r, w), streams);
                }
            }
        }
    }

    /// Transposes a square in each piece of the registers, and so writes whole registers. Smaller stores
    /// would come back to each line after strides of a power of two had pushed it out of the cache.
    ///
    /// # Safety
    ///
    /// The block must be readable and writable, and aligned if it streams.
    #[inline(always)]
    unsafe fn transpose_block<S: Registers>(
        &self,
        simd: S,
        from: *const T,
        to: *mut T,
        streams: bool,
    ) {
        let (side, stride) = (Self::SIDE, self.written.from);
        let mut rows = [S::Raw::zeroed(); PIECE / 2];
        for (index, row) in rows[..side].iter_mut().enumerate() {
            // SAFETY: the block has this row of each square.
            *row = unsafe { simd.load_pieces(from.add(index * stride).cast(), stride * PIECE) };
        }
        // Each perfect shuffle moves one bit of the row index into the column index.
        for _ in 0..side.ilog2() {
            let before = rows;
            for index in 0..side / 2 {
                [rows[2 * index], rows[2 * index + 1]] =
                    simd.zip::<T>(before[index], before[index + side / 2]);
            }
        }
        for (index, &row) in rows[..side].iter().enumerate() {
            let to = to.wrapping_add(index * self.read.to).cast();
            // SAFETY: the block has this row.
            unsafe {
                if streams { simd.stream(to, row, size_of_val(&row)) } else { simd.store(to, row) }
            };
        }
    }
}
