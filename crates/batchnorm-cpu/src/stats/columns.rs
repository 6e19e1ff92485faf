//! Between channels and the columns of an interleaved tile: `merged × channels × plane`.

use crate::simd::Float;

/// Room past the last column, for a whole vector of any instruction set.
pub(crate) const TABLE_PADDING: usize = 32;

/// The sums that a plane's columns are added in, side by side.
const LANES: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Columns {
    pub(crate) merged: usize,
    pub(crate) channels: usize,
    pub(crate) plane: usize,
}

impl Columns {
    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.merged * self.channels * self.plane
    }

    /// Gives each column its channel's value. `table` is [`TABLE_PADDING`] longer than the columns.
    #[inline(always)]
    pub(crate) fn spread<F: Float>(self, values: &[f64], table: &mut [F]) {
        const BURST: usize = 16;
        if self.plane == 1 {
            table.iter_mut().zip(values).for_each(|(column, &value)| *column = F::from_f64(value));
        } else {
            // Whole bursts run past the plane's end, where the next channel overwrites them.
            for (channel, &value) in values.iter().enumerate() {
                let plane =
                    &mut table[channel * self.plane..][..self.plane.next_multiple_of(BURST)];
                plane.as_chunks_mut().0.fill([F::from_f64(value); BURST]);
            }
        }
        let mut filled = self.channels * self.plane;
        while filled < self.len() {
            let more = filled.min(self.len() - filled);
            table.copy_within(..more, filled);
            filled += more;
        }
        // Stale subnormals in a partial vector's idle lanes would slow some CPUs.
        table[filled..][..TABLE_PADDING].fill(F::default());
    }

    /// Gives each column the [pick](Float::pick) of its position within the kernel row.
    pub(crate) fn pick_positions<F: Float>(self, table: &mut [F]) {
        for (row, columns) in table[..self.len()].chunks_mut(self.channels * self.plane).enumerate()
        {
            let positions = (row * self.plane..(row + 1) * self.plane).cycle();
            columns
                .iter_mut()
                .zip(positions)
                .for_each(|(column, position)| *column = F::pick(position));
        }
    }

    /// Adds up each channel's columns of `totals`, which it spoils, and multiplies by `weight`.
    #[inline(always)]
    pub(crate) fn gather<F: Float>(self, totals: &mut [F], weight: f64, sums: &mut [f64]) {
        let width = self.channels * self.plane;
        let mut rows = self.merged;
        while rows > 1 {
            let (kept, added) = totals[..rows * width].split_at_mut(rows.div_ceil(2) * width);
            kept.iter_mut().zip(added).for_each(|(kept, added)| *kept = *kept + *added);
            rows = rows.div_ceil(2);
        }
        if self.plane == 1 {
            return sums
                .iter_mut()
                .zip(totals)
                .for_each(|(sum, total)| *sum = total.to_f64() * weight);
        }
        if self.plane < LANES {
            let total = |plane: &[F]| plane.iter().map(|value| value.to_f64()).sum::<f64>();
            let planes = totals.chunks_exact(self.plane);
            return sums
                .iter_mut()
                .zip(planes)
                .for_each(|(sum, plane)| *sum = total(plane) * weight);
        }
        // In two loops, or the last additions would decide how wide the first ones are compiled.
        for (sums, planes) in sums.chunks_mut(LANES).zip(totals.chunks(LANES * self.plane)) {
            let mut lanes = [[0.0; LANES]; LANES];
            for (channel, lanes) in lanes[..sums.len()].iter_mut().enumerate() {
                *lanes = sum_in_lanes(&planes[channel * self.plane..][..self.plane]);
            }
            for (sum, [a, b, c, d, e, f, g, h]) in sums.iter_mut().zip(lanes) {
                *sum = (((a + e) + (c + g)) + ((b + f) + (d + h))) * weight;
            }
        }
    }
}

#[inline(always)]
fn sum_in_lanes<F: Float>(values: &[F]) -> [f64; LANES] {
    let mut lanes = [0.0; LANES];
    let (vectors, rest) = values.as_chunks::<LANES>();
    let last = values.last_chunk::<LANES>().expect("shorter planes are added up one by one");
    for lane in 0..LANES {
        lanes[lane] = if lane + rest.len() >= LANES { last[lane].to_f64() } else { 0.0 };
    }
    for vector in vectors {
        for lane in 0..LANES {
            lanes[lane] += vector[lane].to_f64();
        }
    }
    lanes
}
