//! One kernel call: a region as a tile, with repacking around it where that is needed.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use batchnorm_core::{Access, Arg, Pass, PerTensor};

use crate::backend::Recipe;
use crate::kernels::{Choice, Family, GateBits, Mode, Operand, Step, Store, Tile};
use crate::scratch::Workspace;
use crate::simd::STREAM_ALIGN;
use crate::staging::{Packed, Repack};
use crate::sweep::Sweep;
use crate::tiling::Region;
use crate::tuning::*;
use crate::worker::Strip;

pub(crate) struct Visit<'a> {
    pub(crate) sweep: &'a Sweep<'a>,
    /// Its tables and totals are the strip's.
    pub(crate) workspace: &'a Workspace,
    pub(crate) strip: &'a Strip,
    pub(crate) region: &'a Region,
    /// As in [`Tile`].
    pub(crate) keeps_run: bool,
}

impl Visit<'_> {
    /// # Safety
    ///
    /// The region's outputs and the workspace must be this thread's. A region that is repacked must
    /// fit the staging buffers.
    pub(crate) unsafe fn run(&self) {
        let Recipe { tiling, isa, .. } = self.recipe();
        let (mut tile, mut mode) = (self.tile_without_operands(), self.mode_without_stores());
        let row_offsets = tiling.geometry.row_offsets(self.region.row);
        for tensor in Arg::TENSORS {
            let Some(access) = self.access(tensor) else { continue };
            let store = &mut mode.stores[tensor];
            *store = Store {
                wanted: access != Access::Read,
                accumulate: access == Access::Accumulate,
                stream: false,
            };
            if let Some(packed) = self.packed(tensor) {
                if access != Access::Write {
                    // SAFETY: the caller's.
                    unsafe { self.repack(tensor).gather(packed) };
                }
                let row_stride = tile.channels * tile.len;
                tile.operands[tensor] = Operand {
                    address: packed.address,
                    row_stride,
                    channel_stride: tile.len,
                    ahead: 0,
                };
                continue;
            }
            let mut operand = self.direct_operand(tensor, row_offsets[tensor]);
            operand.ahead = match tensor {
                // Only each run's partial vector is read, so the next one is a row away.
                Arg::Y if access == Access::Read && mode.gate_bits.is_some() => operand.row_stride,
                // Beside tables there is no room to prefetch this group too.
                Arg::X | Arg::Dy if tiling.family == Family::Interleaved => {
                    self.next_group().unwrap_or_else(|| self.prefetch_distance(&operand, &tile))
                }
                _ => self.prefetch_distance(&operand, &tile),
            };
            store.stream = access == Access::Write && self.streams(tensor, &operand, &tile);
            tile.operands[tensor] = operand;
        }

        let choice =
            Choice { family: tiling.family, step: self.sweep.step, tile: &tile, mode: &mode };
        // SAFETY: each operand is the region itself or a buffer that holds it.
        unsafe { isa.kernel(self.strip.dtype, choice)(&tile, &mode) };

        for tensor in Arg::TENSORS.into_iter().filter(|&tensor| mode.stores[tensor].wanted) {
            let repack = self.repack(tensor);
            // SAFETY: the caller's.
            unsafe {
                if let Some(packed) = self.packed(tensor) {
                    repack.scatter(packed);
                }
                if !repack.padding().is_empty() {
                    repack.zero_padding();
                }
            }
        }
    }

    fn recipe(&self) -> &Recipe {
        self.sweep.job.recipe
    }

    /// What this step does with a tensor.
    fn access(&self, tensor: Arg) -> Option<Access> {
        self.sweep.job.call.problem().access(tensor).filter(|&access| match self.sweep.step {
            Step::Moments => tensor == Arg::X,
            Step::GradSums => access == Access::Read,
            Step::Apply | Step::GradApply => true,
        })
    }

    fn is_widened(&self) -> bool {
        self.strip.dtype != self.recipe().dtype
    }

    /// The buffer that a tensor goes through, if it does.
    fn packed(&self, tensor: Arg) -> Option<Packed> {
        let packed = Packed { address: self.workspace.staging[tensor], dtype: self.strip.dtype };
        (self.is_widened() || self.recipe().tiling.staged[tensor]).then_some(packed)
    }

    fn repack(&self, tensor: Arg) -> Repack<'_> {
        let Recipe { tiling, dtype, .. } = self.recipe();
        let address = self.sweep.job.call.address(tensor);
        Repack { tiling, region: self.region, tensor, address, dtype: *dtype }
    }

    /// The operand of a tensor that the kernel addresses itself.
    fn direct_operand(&self, tensor: Arg, row_offset: usize) -> Operand {
        let Recipe { tiling, dtype, .. } = self.recipe();
        let channel_axis = tiling.geometry.channel_axis(tensor);
        let offset =
            row_offset + channel_axis.offset(self.region.channels.start) + self.region.inner.start;
        Operand {
            address: self.sweep.job.call.address::<u8>(tensor).wrapping_add(offset * dtype.size()),
            row_stride: tiling.kernel_rows.strides[tensor],
            channel_stride: channel_axis.stride,
            ahead: 0,
        }
    }

    fn tile_without_operands(&self) -> Tile {
        let Self { sweep, workspace, strip, region, keeps_run } = *self;
        let tiling = &self.recipe().tiling;
        let entry = tiling.entries(region.channels.start - strip.channels.start).len();
        let in_table =
            |table: *mut u8| table.wrapping_add(entry * strip.dtype.param().size()).cast_const();
        let in_group = |array: *mut f64| {
            array.wrapping_add(region.channels.start - sweep.group.start).cast_const().cast()
        };
        let (channels, plane) = (region.channels.len(), region.inner.len());
        let (channels, len, coefficients) = match tiling.family {
            Family::Planar => (channels, plane, sweep.space.coefficients.map(in_group)),
            Family::Interleaved => {
                (1, region.fold * channels * plane, workspace.tables.map(in_table))
            }
        };
        let row_positions = tiling.geometry.inner().size;
        Tile {
            operands: PerTensor::default(),
            rows: region.rows,
            channels,
            len,
            coefficients,
            totals: workspace.totals.map(|total| total.wrapping_add(entry)),
            keeps_run,
            runs: workspace.runs,
            position: region.row * row_positions + region.inner.start,
            row_positions: region.fold * row_positions,
            picks: in_table(workspace.picks),
        }
    }

    fn mode_without_stores(&self) -> Mode {
        let Sweep { job, step, .. } = *self.sweep;
        let problem = job.call.problem();
        let mut gate_bits = NonNull::new(job.call.address(Arg::Attachment));
        if self.is_widened() && gate_bits.take().is_some() && step == Step::Apply {
            job.gate_bits_incomplete.store(true, Relaxed);
        }
        let x = job.call.address::<u8>(Arg::X).addr();
        Mode {
            activation: problem.activation(),
            residual: problem.has(Arg::Residual),
            frozen: step == Step::GradApply
                && (problem.pass() == Pass::FrozenBackward || !problem.has(Arg::Dx)),
            data: problem.dtype(),
            centers_are_zero: self.sweep.centers_are_zero,
            gate_bits: gate_bits.map(|bits| GateBits { address: bits.as_ptr(), x }),
            validity: job.validity,
            next_group: self.next_group().filter(|_| job.recipe.tiling.family == Family::Planar),
            stores: PerTensor::default(),
        }
    }

    /// How far from each input value lies the next group's, if this step should prefetch that.
    fn next_group(&self) -> Option<usize> {
        let Recipe { tiling, schedule, .. } = self.recipe();
        (schedule.prefetch_next_group && !self.sweep.step.reduces())
            .then(|| tiling.geometry.channel_axis(Arg::X).offset(schedule.group))
    }

    /// How far ahead of an access lies what the kernel will reach a memory latency later.
    fn prefetch_distance(&self, operand: &Operand, tile: &Tile) -> usize {
        let size = self.recipe().dtype.size();
        // Wide tables leave the first-level cache little room for lines that wait to be used.
        let crowded = self.recipe().tiling.family == Family::Interleaved
            && !self.sweep.step.reduces()
            && tile.len > MAX_COLUMNS / 2;
        let near = if crowded || self.recipe().schedule.fits_privately {
            NEAR_PREFETCH_BYTES
        } else {
            PREFETCH_BYTES
        } / size;
        let rows_ahead = |run: usize, block| {
            near.div_ceil(run).next_multiple_of(block).wrapping_mul(operand.row_stride)
        };
        let run = match (self.recipe().tiling.family, self.sweep.step.reduces()) {
            (Family::Interleaved, true) => {
                let tensors = if self.sweep.step == Step::Moments { 1 } else { 2 };
                return match tensors * tile.len > LONG_ROW_VALUES {
                    true => ROW_PREFETCH_BYTES / size,
                    false => rows_ahead(tile.len, ROW_BLOCK),
                };
            }
            (Family::Planar, true) => tile.len,
            (_, false) => adjacent_in_row(operand, tile),
        };
        let sequential =
            tile.rows == 1 || operand.row_stride == run || run * size > SHORT_RUN_BYTES;
        if sequential { near } else { rows_ahead(run, 1) }
    }

    /// Whether an output goes past the caches: every run must be aligned, and long enough to gain.
    fn streams(&self, tensor: Arg, operand: &Operand, tile: &Tile) -> bool {
        let size = self.recipe().dtype.size();
        let used = |count: usize, stride: usize| if count > 1 { stride } else { 0 };
        let steps = tile.len
            | used(tile.rows, operand.row_stride)
            | used(tile.channels, operand.channel_stride);
        let run = adjacent_in_row(operand, tile);
        let run = if operand.row_stride == run { tile.rows * run } else { run };
        self.recipe().schedule.stream
            && (operand.address.addr() | (steps * size)).is_multiple_of(STREAM_ALIGN)
            && run * size >= MIN_STREAM_BYTES
            && self.repack(tensor).padding().is_empty()
    }
}

/// How many values of a tile's row follow one another in memory.
fn adjacent_in_row(operand: &Operand, tile: &Tile) -> usize {
    if operand.channel_stride == tile.len { tile.channels * tile.len } else { tile.len }
}
