//! Strided copies of up to four dimensions.

use std::cmp::Reverse;

use crate::simd::{CACHE_LINE, CacheLevel, prefetch, zip};

/// One dimension of a copy, with its steps in elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Loop {
    pub(crate) count: usize,
    pub(crate) from: usize,
    pub(crate) to: usize,
}

pub(crate) type Loops = [Loop; 4];

/// Which side of a copy is the tensor, and how many elements further on its next tile lies.
#[derive(Clone, Copy)]
pub(crate) enum Ahead {
    From(usize),
    To(usize),
}

/// The bytes along each side of a square that is transposed in registers. AVX-512's wider squares
/// are no faster.
const SQUARE_BYTES: usize = 16;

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

/// [`convert`] within one type, which can transpose in registers.
///
/// # Safety
///
/// As for [`convert`].
pub(crate) unsafe fn copy<T: Copy>(from: *const T, to: *mut T, loops: Loops, ahead: Ahead) {
    let side = SQUARE_BYTES / size_of::<T>();
    let mut loops = simplify(loops);
    let reads_along = loops[..3].iter().position(|it| it.from == 1 && it.count >= side);
    let Some(index) = reads_along.filter(|_| loops[3].to == 1 && loops[3].count >= side) else {
        // SAFETY: these are the same loops, in another order.
        return unsafe { convert(from, to, loops, |value| value) };
    };
    loops.swap(index, 2);
    let [first, second, read, written] = loops;
    for (from_offset, to_offset) in offsets([first, second]) {
        // SAFETY: the matrix is the two innermost loops, at an offset of the others.
        unsafe { transpose(from.add(from_offset), to.add(to_offset), [read, written], ahead) };
    }
}

/// Copies a matrix that is adjacent along `read` in the source and along `written` in the target.
///
/// # Safety
///
/// As for [`convert`], and each loop must span a square.
unsafe fn transpose<T>(from: *const T, to: *mut T, [read, written]: [Loop; 2], ahead: Ahead) {
    let side = SQUARE_BYTES / size_of::<T>();
    // A ragged last square moves back over the one before.
    let starts =
        |count: usize| (0..count.div_ceil(side)).map(move |it| (it * side).min(count - side));
    // SAFETY: each square starts at least a side before the loops' ends.
    let square = |r: usize, w: usize| unsafe {
        transpose_square(
            from.add(r + w * written.from),
            written.from,
            to.add(w + r * read.to),
            read.to,
        )
    };
    // The tensor's runs are finished one after another, and are too many for a hardware prefetcher.
    let prefetch_runs = |first: *const T, stride: usize, len: usize| {
        for line in 0..(len * size_of::<T>()).div_ceil(CACHE_LINE) {
            for run in 0..side {
                let run = first.wrapping_add(run * stride).cast::<u8>();
                prefetch(run.wrapping_add(line * CACHE_LINE), CacheLevel::Second);
            }
        }
    };
    match ahead {
        Ahead::From(ahead) => starts(written.count).for_each(|w| {
            prefetch_runs(
                from.wrapping_add(ahead).wrapping_add(w * written.from),
                written.from,
                read.count,
            );
            starts(read.count).for_each(|r| square(r, w));
        }),
        Ahead::To(ahead) => starts(read.count).for_each(|r| {
            prefetch_runs(to.wrapping_add(ahead).wrapping_add(r * read.to), read.to, written.count);
            starts(written.count).for_each(|w| square(r, w));
        }),
    }
}

/// # Safety
///
/// A square of [`SQUARE_BYTES`] a side must be readable and writable at these strides.
#[inline(always)]
unsafe fn transpose_square<T>(from: *const T, from_stride: usize, to: *mut T, to_stride: usize) {
    let side = SQUARE_BYTES / size_of::<T>();
    let mut rows = [[0; SQUARE_BYTES]; SQUARE_BYTES / 2];
    for (index, row) in rows[..side].iter_mut().enumerate() {
        // SAFETY: the square has this row.
        *row = unsafe { from.add(index * from_stride).cast::<[u8; SQUARE_BYTES]>().read() };
    }
    // Each perfect shuffle moves one bit of the row index into the column index.
    for _ in 0..side.ilog2() {
        let before = rows;
        for index in 0..side / 2 {
            [rows[2 * index], rows[2 * index + 1]] =
                zip::<T>(before[index], before[index + side / 2]);
        }
    }
    for (index, &row) in rows[..side].iter().enumerate() {
        // SAFETY: the square has this row.
        unsafe { to.add(index * to_stride).cast::<[u8; SQUARE_BYTES]>().write(row) };
    }
}
