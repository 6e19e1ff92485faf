//! Dividing scratch into pieces.

/// Hands out the offsets of consecutive, aligned pieces of scratch, and adds up their size. Sizes
/// saturate, so an impossible total fails when it is allocated.
///
/// ```
/// let mut scratch = batchnorm_core::Carver::new(64);
/// assert_eq!([scratch.take(10), scratch.take(0), scratch.take(100)], [0, 64, 64]);
/// assert_eq!(scratch.bytes(), 164);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Carver {
    align: usize,
    end: usize,
}

impl Carver {
    /// One whose pieces start at multiples of `align`.
    #[inline]
    pub const fn new(align: usize) -> Self {
        Self { align, end: 0 }
    }

    /// The offset of a new piece of this many bytes.
    #[inline]
    pub fn take(&mut self, bytes: usize) -> usize {
        let start = self.end.checked_next_multiple_of(self.align).unwrap_or(usize::MAX);
        self.end = start.saturating_add(bytes);
        start
    }

    /// The scratch that all the pieces so far need.
    #[inline]
    pub const fn bytes(&self) -> usize {
        self.end
    }
}
