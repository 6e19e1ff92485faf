//! The chunks' partial sums, and the one order in which they are added.
//!
//! They are added pairwise, in a tree that depends on the number of chunks alone. A worker adds up
//! the subtree that it was given, so that few sums have to travel between cores, and the rest of the
//! tree is added after the sweep. Where the tree is cut changes no bit.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::isa::Detected;

/// Some channels of a group's two arrays of partial sums. Each has a *slot* per chunk.
#[derive(Clone, Copy)]
pub(crate) struct Partials {
    pub(crate) isa: Detected,
    /// The first of these channels, in slot 0.
    pub(crate) arrays: [*mut f64; 2],
    /// The distance from slot to slot.
    pub(crate) pitch: usize,
    pub(crate) channels: usize,
}

impl Partials {
    pub(crate) fn slot(&self, slot: usize) -> [*mut f64; 2] {
        self.arrays.map(|array| array.wrapping_add(slot * self.pitch))
    }

    /// # Safety
    ///
    /// The slot must be this thread's, and `from` another one with as many channels.
    pub(crate) unsafe fn fill(&self, slot: usize, from: [*mut f64; 2]) {
        for (to, from) in self.slot(slot).into_iter().zip(from) {
            // SAFETY: the caller's.
            unsafe { to.copy_from_nonoverlapping(from, self.channels) };
        }
    }

    /// Adds up `chunks`, which must be a subtree and not empty, and returns the slot of the result.
    ///
    /// `leaf` supplies the sums of a subtree of at most `leaf_len` chunks, a power of two. It is
    /// offered a free slot from `free` on, and returns the slot that it used.
    ///
    /// # Safety
    ///
    /// These channels of the slots that `leaf` returns must be filled, and this thread's.
    pub(crate) unsafe fn add_up(
        &self,
        chunks: Range<usize>,
        leaf_len: usize,
        free: usize,
        leaf: &mut dyn FnMut(Range<usize>, usize) -> usize,
    ) -> usize {
        if chunks.len() <= leaf_len {
            return leaf(chunks, free);
        }
        let middle = chunks.start + chunks.len().next_power_of_two() / 2;
        // SAFETY: the caller's.
        unsafe {
            let left = self.add_up(chunks.start..middle, leaf_len, free, leaf);
            let right = self.add_up(middle..chunks.end, leaf_len, free + 1, leaf);
            for (sums, more) in self.slot(left).into_iter().zip(self.slot(right)) {
                let (sums, more) =
                    (from_raw_parts_mut(sums, self.channels), from_raw_parts(more, self.channels));
                self.isa.vectorized(
                    #[inline(always)]
                    || sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more),
                );
            }
            left
        }
    }
}
