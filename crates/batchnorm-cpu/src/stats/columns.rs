//! Between channels and the columns of an interleaved tile: `merged × channels × plane`.

use batchnorm_core::DType;
use bytemuck::cast_slice_mut;

use super::partials::Sums;
use crate::simd::{Float, Math, Routine, Vector};

/// Room past the last column, for a whole vector of any instruction set.
pub(crate) const TABLE_PADDING: usize = 32;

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
    fn gather<F: Float>(self, simd: impl Math<F>, totals: &mut [F], weight: f64, sums: &mut [f64]) {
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
        for (sum, plane) in sums.iter_mut().zip(totals.chunks_exact(self.plane)) {
            *sum = Vector::sum_of(simd, plane) * weight;
        }
    }
}

/// [`Columns::gather`] for both sums, whose columns are of one type.
pub(crate) struct Gather<'a> {
    pub(crate) columns: Columns,
    pub(crate) from: ([&'a mut [f64]; 2], DType),
    pub(crate) weight: f64,
    pub(crate) sums: Sums<'a>,
}

impl Routine for Gather<'_> {
    #[inline(always)]
    fn run<S: Math<f32> + Math<f64>>(self, simd: S) {
        let Self { columns, from: (from, dtype), weight, sums } = self;
        for (from, sums) in from.into_iter().zip(sums) {
            match dtype {
                DType::F32 => columns.gather::<f32>(simd, cast_slice_mut(from), weight, sums),
                _ => columns.gather::<f64>(simd, from, weight, sums),
            }
        }
    }
}
