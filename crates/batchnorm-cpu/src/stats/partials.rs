//! The one order in which the chunks' partial sums are added.
//!
//! They are added pairwise, in a tree that depends on the number of chunks alone. A task adds up the
//! subtree that it was given, so that few sums have to travel between cores, and the rest of the tree
//! is added after the sweep. Where the tree is cut changes no bit.

use std::ops::Range;

use crate::kernels::Detected;

/// `Σ u` and `Σ u × d` of some channels.
pub(crate) type Sums<'a> = [&'a mut [f64]; 2];

/// The sums of this many channels, at the start of `memory`.
pub(crate) fn halves(memory: &mut [f64], channels: usize) -> Sums<'_> {
    memory[..2 * channels].split_at_mut(channels).into()
}

/// Adds up `chunks`, which must be a subtree and not empty, into `sums`.
///
/// `leaf` supplies the sums of a subtree of at most `leaf_len` chunks, a power of two. `pending` needs
/// room for one set of sums on each level above those.
pub(crate) fn add_pairwise(
    isa: Detected,
    (chunks, leaf_len): (Range<usize>, usize),
    [first, second]: Sums,
    pending: &mut [f64],
    leaf: &mut dyn FnMut(Range<usize>, Sums),
) {
    if chunks.len() <= leaf_len {
        return leaf(chunks, [first, second]);
    }
    let (middle, channels) = (chunks.start + chunks.len().next_power_of_two() / 2, first.len());
    add_pairwise(isa, (chunks.start..middle, leaf_len), [first, second], pending, leaf);
    let (right, pending) = pending.split_at_mut(2 * channels);
    add_pairwise(isa, (middle..chunks.end, leaf_len), halves(right, channels), pending, leaf);
    for (sums, more) in [first, second].into_iter().zip(halves(right, channels)) {
        isa.vectorized(
            #[inline(always)]
            || sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += *more),
        );
    }
}
