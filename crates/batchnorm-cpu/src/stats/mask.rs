//! A call's mask or lengths as one bit per position, which is the form that kernels read.

use batchnorm_core::Validity;

/// Kernels load a word at the byte of any position.
const SPARE_BYTES: usize = size_of::<u64>();

pub(crate) fn mask_bytes(positions: usize) -> usize {
    positions.div_ceil(8) + SPARE_BYTES
}

/// Sets the bits of the valid positions and clears the rest.
pub(crate) fn fill_mask(bits: &mut [u8], validity: Validity) {
    bits.fill(0);
    match validity {
        Validity::Flags(flags) => {
            let (words, rest) = flags.as_chunks();
            bits.iter_mut().zip(words).for_each(|(byte, &word)| *byte = pack(word));
            bits[words.len()] =
                pack(std::array::from_fn(|index| rest.get(index).map_or(0, |&flag| flag)));
        }
        // No buffer bounds the number of lines that are empty.
        Validity::Lengths { line: 0, .. } => {}
        Validity::Lengths { lengths, lines, line } => {
            let lengths =
                lengths.iter().flat_map(|&length| std::iter::repeat_n(length as usize, lines));
            for (index, length) in lengths.enumerate() {
                // Earlier lines reach this one's first byte at most, and later ones are still zero.
                let (start, end) = (index * line, index * line + length);
                let before = bits[start / 8];
                bits[start / 8..end / 8].fill(u8::MAX);
                bits[end / 8] = (1 << (end % 8)) - 1;
                bits[start / 8] = bits[start / 8] & (u8::MAX << (start % 8)) | before;
            }
        }
    }
}

/// One bit for each byte that is not zero.
fn pack(flags: [u8; 8]) -> u8 {
    const LOW_SEVEN: u64 = u64::from_ne_bytes([0x7f; 8]);
    let word = u64::from_le_bytes(flags);
    let top_bits = (((word & LOW_SEVEN) + LOW_SEVEN) | word) & !LOW_SEVEN;
    // The product's top byte collects the eight top bits, each from a different shift.
    (top_bits.wrapping_mul(0x0002_0408_1020_4081) >> 56) as u8
}

/// Moves `rows` of `len` bits each apart, to a distance that is a whole number of 32-bit words.
pub(crate) fn spread_rows(bits: &mut [u8], rows: usize, [len, distance]: [usize; 2]) {
    for row in (1..rows).rev().take_while(|_| distance > len) {
        for start in (0..len).step_by(32).rev() {
            let (from, to) = (row * len + start, (row * distance + start) / 8);
            let word =
                u64::from_le_bytes(*bits[from / 8..].first_chunk().expect("a word is spare"));
            bits[to..to + 4].copy_from_slice(&((word >> (from % 8)) as u32).to_le_bytes());
        }
    }
}

/// The first valid position at or after `position`, going round to the start.
pub(crate) fn next_valid(bits: &[u8], position: usize) -> Option<usize> {
    let first_from = |start: usize| {
        let first_byte = bits[start / 8] & (u8::MAX << (start % 8));
        let bytes = std::iter::once(first_byte).chain(bits[start / 8 + 1..].iter().copied());
        let (index, byte) = (start / 8..).zip(bytes).find(|&(_, byte)| byte != 0)?;
        Some(index * 8 + byte.trailing_zeros() as usize)
    };
    first_from(position).or_else(|| first_from(0))
}
