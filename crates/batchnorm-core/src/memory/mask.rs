//! Which values of a batch count.

use std::hash::Hasher;

use super::Layout;
use crate::error::Invalid;
use crate::types::Arg;

/// The [mask](crate::Op::mask) or the [lengths](crate::Op::lengths) of a host call. It covers the
/// *positions*: the indices of the non-channel axes, in row-major order.
#[derive(Clone, Copy, Debug)]
pub enum Validity<'a> {
    /// A byte per position, nonzero where it is valid.
    Flags(&'a [u8]),
    /// The valid prefix of each line of positions.
    Lengths {
        /// One per sample of the batch.
        lengths: &'a [u64],
        /// The lines of a sample: the product of the axes between the batch and the last.
        lines: usize,
        /// The positions of a line: the size of the last non-channel axis.
        line: usize,
    },
}

/// The sizes of the first non-channel axis, of those in the middle together, and of the last.
pub(crate) fn sequence_shape(x: &Layout) -> Result<[usize; 3], Invalid> {
    let axes = x.dims().iter().enumerate().filter(|&(axis, _)| axis != x.channel_axis());
    let mut sizes = axes.map(|(_, &size)| size);
    match (sizes.next(), sizes.next_back()) {
        (Some(batch), Some(line)) => Ok([batch, sizes.product(), line]),
        _ => Err(Invalid::NoSequenceAxis { dims: x.dims().to_vec() }),
    }
}

impl Validity<'_> {
    /// Reads whichever of the two arguments has an address.
    ///
    /// # Safety
    ///
    /// That must be a host address, readable for the result's lifetime, of a buffer that was
    /// validated for `x`.
    pub(crate) unsafe fn read(x: &Layout, address: impl Fn(Arg) -> *const u8) -> Option<Self> {
        let (flags, lengths) = (address(Arg::Mask), address(Arg::Lengths));
        if !flags.is_null() {
            // SAFETY: a validated mask has a byte for each position.
            return Some(Self::Flags(unsafe {
                std::slice::from_raw_parts(flags, x.values_per_channel())
            }));
        }
        if lengths.is_null() {
            return None;
        }
        let [batch, lines, line] = sequence_shape(x).ok()?;
        // SAFETY: validated lengths are an aligned `u64` for each sample.
        let lengths = unsafe { std::slice::from_raw_parts(lengths.cast(), batch) };
        Some(Self::Lengths { lengths, lines, line })
    }

    /// The valid values in each channel.
    pub fn count(&self) -> usize {
        match *self {
            // Short sums fit a byte, so they vectorise a full register at a time.
            Self::Flags(flags) => flags
                .chunks(128)
                .map(|chunk| usize::from(chunk.iter().map(|&flag| u8::from(flag != 0)).sum::<u8>()))
                .sum(),
            Self::Lengths { lengths, lines, .. } => lengths.iter().sum::<u64>() as usize * lines,
        }
    }

    /// Hashes which positions of `x` are valid, alike for a mask and for lengths that agree with it.
    pub(crate) fn hash_positions(&self, x: &Layout, state: &mut impl Hasher) {
        if x.values_per_channel() == 0 {
            return;
        }
        let flags = match *self {
            Self::Lengths { lengths, .. } => {
                return lengths.iter().for_each(|&it| state.write_u64(it));
            }
            Self::Flags(flags) => flags,
        };
        let [_, lines, line] = sequence_shape(x).unwrap_or([1, 1, flags.len()]);
        for sample in flags.chunks(lines * line) {
            // Lines can be short, so no loop here starts again for each.
            let length = Validity::Flags(&sample[..line]).count();
            let stray = sample[length..line].iter().fold(0, |any, flag| any | flag) != 0;
            let differs = |any, (above, flag): (&u8, &u8)| any | ((*above == 0) != (*flag == 0));
            if !sample.iter().zip(&sample[line..]).fold(stray, differs) {
                state.write_u64(length as u64);
                continue;
            }
            // No length is this large.
            state.write_u64(u64::MAX);
            for chunk in sample.chunks(128) {
                let mut valid = [0; 128];
                valid.iter_mut().zip(chunk).for_each(|(it, &flag)| *it = u8::from(flag != 0));
                state.write(&valid[..chunk.len()]);
            }
        }
    }

    pub(crate) fn check(&self) -> Result<(), Invalid> {
        let Self::Lengths { lengths, line, .. } = *self else { return Ok(()) };
        match lengths.iter().position(|&length| length > line as u64) {
            Some(index) => {
                Err(Invalid::SequenceLength { index, limit: line, actual: lengths[index] })
            }
            None => Ok(()),
        }
    }
}
