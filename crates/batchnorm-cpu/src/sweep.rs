//! One step over some channels: from tasks to tiles to kernel calls.

use std::ops::Range;
use std::ptr::NonNull;
use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use batchnorm_core::{Access, Arg, Call, DType, Pass, PerTensor};

use crate::backend::Recipe;
use crate::kernels::{Choice, Family, GateBits, Mode, Operand, Step, Store, Tile, ValidityBits};
use crate::pivots::Samples;
use crate::scratch::{GroupSpace, Workspace};
use crate::simd::{Float, STREAM_ALIGN, fence_streams};
use crate::staging::{Packed, Repack};
use crate::tables::{Columns, TABLE_PADDING};
use crate::team::{Order, Team};
use crate::tiling::Region;
use crate::tuning::*;

/// A call in progress. Only `passes::run` makes one, from a call that fits the recipe.
pub(crate) struct Job<'a> {
    pub(crate) recipe: &'a Recipe,
    pub(crate) call: &'a Call<'a>,
    /// The values in each channel, without padding.
    pub(crate) values: usize,
    pub(crate) samples: &'a Samples,
    pub(crate) validity: Option<ValidityBits>,
    /// Set when a tile went through f64, whose kernels leave no activation mask.
    pub(crate) gate_bits_incomplete: AtomicBool,
}

// SAFETY: the validity bits are only read once the job has been set up.
unsafe impl Sync for Job<'_> {}

/// A step, and the group whose channels it sweeps.
pub(crate) struct Sweep<'a> {
    pub(crate) job: &'a Job<'a>,
    pub(crate) step: Step,
    /// The group's channels.
    pub(crate) group: Range<usize>,
    pub(crate) space: GroupSpace,
    /// For each of them, nonzero if it needs f64. Its whole quantum is then computed in f64.
    pub(crate) wide: &'a [u8],
}

// SAFETY: workers only read the group's coefficients, and each task has its own partial sums.
unsafe impl Sync for Sweep<'_> {}

/// Some channels of one tile's width, and the type that their kernel reads.
#[derive(Clone, PartialEq)]
struct Strip {
    channels: Range<usize>,
    dtype: DType,
}

impl Sweep<'_> {
    /// Sweeps `channels`, which are whole quanta. A reducing step fills their partial sums.
    ///
    /// # Safety
    ///
    /// The group's space must hold the coefficients of the step. These channels of the outputs and of
    /// the partial sums, and the workspaces from `first_worker` on, must be this team's alone.
    pub(crate) unsafe fn run(&self, channels: Range<usize>, team: Team, first_worker: usize) {
        let Recipe { tiling, schedule, scratch, dtype, .. } = self.job.recipe;
        let follows_a_sweep = matches!(
            self.job.call.problem().pass(),
            Pass::Forward | Pass::Backward | Pass::FrozenBackward
        );
        let order = match follows_a_sweep && !self.step.reduces() && !schedule.prefetch_next_group {
            true => Order::Descending,
            false => Order::Ascending,
        };
        let tasks = channels.len().div_ceil(schedule.strip) * tiling.chunks;
        team.share(tasks, order, &|worker, tasks| {
            let workspace =
                scratch.workspace(self.job.call.address(Arg::Scratch), first_worker + worker);
            let mut worker = Worker { sweep: self, workspace, in_tables: None };
            for task in tasks {
                let (start, chunk) =
                    (channels.start + task / tiling.chunks * schedule.strip, task % tiling.chunks);
                let whole = start..channels.end.min(start + schedule.strip);
                let width = if self.any_wide(&whole) { tiling.quantum } else { schedule.strip };
                for start in whole.clone().step_by(width) {
                    let channels = start..whole.end.min(start + width);
                    let dtype = if self.any_wide(&channels) { DType::F64 } else { *dtype };
                    // SAFETY: each task is handed out once, and the worker has its workspace alone.
                    unsafe { worker.run(&Strip { channels, dtype }, chunk) };
                }
            }
            if schedule.stream && !self.step.reduces() {
                fence_streams();
            }
        });
    }

    fn any_wide(&self, channels: &Range<usize>) -> bool {
        let flags = &self.wide[channels.start - self.group.start..][..channels.len()];
        flags.iter().fold(0, |any, flag| any | flag) != 0
    }

    /// What this step does with a tensor.
    fn access(&self, tensor: Arg) -> Option<Access> {
        self.job.call.problem().access(tensor).filter(|&access| match self.step {
            Step::Moments => tensor == Arg::X,
            Step::GradSums => access == Access::Read,
            Step::Apply | Step::GradApply => true,
        })
    }
}

struct Worker<'a> {
    sweep: &'a Sweep<'a>,
    workspace: Workspace,
    in_tables: Option<Strip>,
}

impl Worker<'_> {
    /// # Safety
    ///
    /// The strip's values in this chunk, its partial sums and the workspace must be this thread's.
    unsafe fn run(&mut self, strip: &Strip, chunk: usize) {
        let Sweep { job, step, group, space, .. } = self.sweep;
        let Recipe { tiling, isa, .. } = job.recipe;
        let columns = self.columns(strip.channels.len());
        if tiling.family == Family::Interleaved && self.in_tables.as_ref() != Some(strip) {
            // SAFETY: the caller's.
            unsafe {
                match strip.dtype {
                    DType::F64 => self.fill_tables::<f64>(strip),
                    _ => self.fill_tables::<f32>(strip),
                }
            }
            self.in_tables = Some(strip.clone());
        }
        if step.reduces() {
            // SAFETY: the totals have room for the widest strip.
            self.workspace
                .totals
                .into_iter()
                .for_each(|total| unsafe { total.write_bytes(0, columns.len()) });
        }

        let repacks = tiling.any_staged || strip.dtype != job.recipe.dtype;
        let (width, height) =
            if repacks { tiling.staged_tile() } else { (strip.channels.len(), usize::MAX) };
        let units = tiling.units_of(chunk);
        let mut unit = units.start;
        while unit < units.end {
            let rest = unit..units.end.min(unit.saturating_add(height));
            let (mut region, count) = tiling.region(strip.channels.clone(), rest);
            for start in strip.channels.clone().step_by(width) {
                region.channels = start..strip.channels.end.min(start + width);
                // SAFETY: the region is part of the caller's, and fits the staging buffers.
                unsafe { self.run_region(strip, &region) };
            }
            unit += count;
        }

        if step.reduces() {
            let place = chunk * group.len() + strip.channels.start - group.start;
            for (totals, partials) in self.workspace.totals.into_iter().zip(space.partials) {
                // SAFETY: the caller's.
                let (totals, partials) = unsafe {
                    (
                        from_raw_parts_mut(totals, columns.len()),
                        from_raw_parts_mut(partials.add(place), columns.channels),
                    )
                };
                isa.vectorized(
                    #[inline(always)]
                    || columns.gather(totals, partials),
                );
            }
        }
    }

    /// What some channels have an entry for in a tile's coefficients and totals.
    fn columns(&self, channels: usize) -> Columns {
        let tiling = &self.sweep.job.recipe.tiling;
        match tiling.family {
            Family::Planar => Columns { fold: 1, channels, plane: 1 },
            Family::Interleaved => {
                Columns { fold: tiling.fold, channels, plane: tiling.geometry.inner().size }
            }
        }
    }

    /// # Safety
    ///
    /// The workspace must be this thread's.
    unsafe fn fill_tables<F: Float>(&self, strip: &Strip) {
        let Sweep { job, step, group, space, .. } = self.sweep;
        let (from, to) = (space.coefficients, self.workspace.tables);
        let needs_z = *step == Step::Apply
            || *step != Step::Moments && job.call.problem().activation().recomputes_input();
        let tables = [
            (true, from.center, to.center),
            (needs_z || *step == Step::GradApply, from.gain, to.gain),
            (needs_z, from.offset, to.offset),
            (*step == Step::GradApply, from.tilt, to.tilt),
            (*step == Step::GradApply, from.bias, to.bias),
        ];
        let columns = self.columns(strip.channels.len());
        if job.validity.is_some() {
            // SAFETY: the picks are a table like the others.
            columns.pick_positions(unsafe {
                from_raw_parts_mut(self.workspace.picks.cast::<F>(), columns.len())
            });
        }
        for (_, values, table) in tables.into_iter().filter(|&(needed, ..)| needed) {
            // SAFETY: the group has the strip's channels, and a table has room for the widest strip.
            let (values, table) = unsafe {
                let values = from_raw_parts(
                    values.add(strip.channels.start - group.start),
                    columns.channels,
                );
                (values, from_raw_parts_mut(table.cast::<F>(), columns.len() + TABLE_PADDING))
            };
            job.recipe.isa.vectorized(
                #[inline(always)]
                || columns.spread(values, table),
            );
        }
    }

    /// Repacks what must be, and calls the kernel.
    ///
    /// # Safety
    ///
    /// As for [`Self::run`], whose tables and totals must be ready.
    unsafe fn run_region(&self, strip: &Strip, region: &Region) {
        let Sweep { job, step, .. } = self.sweep;
        let (Recipe { tiling, isa, dtype, schedule, .. }, call) = (job.recipe, job.call);
        let widened = strip.dtype != *dtype;
        let mut tile = self.empty_tile(strip, region);
        let mut mode = self.mode(strip);
        let row_offsets = tiling.geometry.row_offsets(region.row);
        let repack = |tensor| Repack {
            tiling,
            region,
            tensor,
            address: call.address(tensor),
            dtype: *dtype,
        };
        let packed =
            |tensor| Packed { address: self.workspace.staging[tensor], dtype: strip.dtype };

        for tensor in Arg::TENSORS {
            let Some(access) = self.sweep.access(tensor) else { continue };
            let mut streams = false;
            tile.operands[tensor] = if widened || tiling.staged[tensor] {
                if access != Access::Write {
                    // SAFETY: the caller's.
                    unsafe { repack(tensor).gather(packed(tensor)) };
                }
                let (address, row_stride) = (packed(tensor).address, tile.channels * tile.len);
                Operand { address, row_stride, channel_stride: tile.len, ahead: 0 }
            } else {
                let channel_axis = tiling.geometry.channel_axis(tensor);
                let offset = row_offsets[tensor]
                    + channel_axis.offset(region.channels.start)
                    + region.inner.start;
                let mut operand = Operand {
                    address: call.address::<u8>(tensor).wrapping_add(offset * dtype.size()),
                    row_stride: tiling.kernel_rows.strides[tensor],
                    channel_stride: channel_axis.stride,
                    ahead: 0,
                };
                if access == Access::Read {
                    operand.ahead = self.prefetch_distance(tensor, &operand, &tile);
                } else {
                    streams = schedule.stream
                        && can_stream(&operand, &tile, *dtype)
                        && repack(tensor).padding().is_empty();
                }
                operand
            };
            mode.stores[tensor] = Store {
                wanted: access != Access::Read,
                accumulate: access == Access::Accumulate,
                stream: streams && access == Access::Write,
            };
        }

        let kernel =
            isa.kernel(strip.dtype, Choice { family: tiling.family, step: *step, mode: &mode });
        // SAFETY: each operand is the region itself or a buffer that holds it.
        unsafe { kernel(&tile, &mode) };

        for tensor in Arg::TENSORS.into_iter().filter(|&tensor| mode.stores[tensor].wanted) {
            // SAFETY: the caller's.
            unsafe {
                if widened || tiling.staged[tensor] {
                    repack(tensor).scatter(packed(tensor));
                }
                if !repack(tensor).padding().is_empty() {
                    repack(tensor).zero_padding();
                }
            }
        }
    }

    /// A region's tile, without its operands.
    fn empty_tile(&self, strip: &Strip, region: &Region) -> Tile {
        let Sweep { job, group, space, .. } = self.sweep;
        let plane = job.recipe.tiling.geometry.inner().size;
        let column = self.columns(region.channels.start - strip.channels.start).len();
        let (channels, len, coefficients) = match job.recipe.tiling.family {
            Family::Planar => {
                let first = |array: *mut f64| {
                    array.wrapping_add(region.channels.start - group.start).cast()
                };
                (region.channels.len(), region.inner.len(), space.coefficients.map(first))
            }
            Family::Interleaved => {
                let first =
                    |table: *mut u8| table.wrapping_add(column * strip.dtype.param().size());
                (
                    1,
                    region.fold * region.channels.len() * region.inner.len(),
                    self.workspace.tables.map(first),
                )
            }
        };
        Tile {
            operands: PerTensor::default(),
            rows: region.rows,
            channels,
            len,
            coefficients: coefficients.map(<*mut u8>::cast_const),
            totals: self.workspace.totals.map(|total| total.wrapping_add(column)),
            runs: self.workspace.runs,
            row_block: if self.sweep.step.reduces() {
                ROW_BLOCK
            } else {
                job.recipe.schedule.row_block
            },
            position: region.row * plane + region.inner.start,
            row_positions: region.fold * plane,
            picks: self.workspace.picks.wrapping_add(column * strip.dtype.param().size()),
        }
    }

    /// A strip's mode, without its stores.
    fn mode(&self, strip: &Strip) -> Mode {
        let Sweep { job, step, .. } = self.sweep;
        let problem = job.call.problem();
        let mut gate_bits = NonNull::new(job.call.address(Arg::Attachment));
        if strip.dtype != problem.dtype() && gate_bits.take().is_some() && *step == Step::Apply {
            job.gate_bits_incomplete.store(true, Relaxed);
        }
        Mode {
            activation: problem.activation(),
            residual: problem.has(Arg::Residual),
            frozen: *step == Step::GradApply
                && (problem.pass() == Pass::FrozenBackward || !problem.has(Arg::Dx)),
            gate_bits: gate_bits
                .map(|address| GateBits { address, x: job.call.address::<u8>(Arg::X).addr() }),
            validity: job.validity,
            stores: PerTensor::default(),
        }
    }

    /// How far ahead of a read lies what this worker will want soonest and is not cached yet.
    fn prefetch_distance(&self, tensor: Arg, operand: &Operand, tile: &Tile) -> usize {
        let Sweep { job, step, .. } = self.sweep;
        let Recipe { tiling, schedule, dtype, .. } = job.recipe;
        if schedule.prefetch_next_group
            && !step.reduces()
            && (tensor != Arg::Residual || *step == Step::GradApply)
        {
            return tiling.geometry.channel_axis(tensor).offset(schedule.group);
        }
        let near = PREFETCH_BYTES / dtype.size();
        let (run, rows_at_once) = match (tiling.family, step.reduces()) {
            (Family::Interleaved, _) => (tile.len, tile.row_block),
            (Family::Planar, false) if operand.channel_stride == tile.len => {
                (tile.channels * tile.len, 1)
            }
            _ => (tile.len, 1),
        };
        let sequential =
            tile.rows == 1 || operand.row_stride == run || run * dtype.size() > SHORT_RUN_BYTES;
        match sequential && rows_at_once == 1 {
            true => near,
            false => {
                near.div_ceil(run).next_multiple_of(rows_at_once).wrapping_mul(operand.row_stride)
            }
        }
    }
}

/// Whether every run of an output is aligned for streaming, and long enough to gain from it.
fn can_stream(operand: &Operand, tile: &Tile, dtype: DType) -> bool {
    let used = |count: usize, stride: usize| if count > 1 { stride } else { 0 };
    let steps = tile.len
        | used(tile.rows, operand.row_stride)
        | used(tile.channels, operand.channel_stride);
    let adjacent =
        if operand.channel_stride == tile.len { tile.channels * tile.len } else { tile.len };
    let adjacent = if operand.row_stride == adjacent { tile.rows * adjacent } else { adjacent };
    (operand.address.addr() | (steps * dtype.size())).is_multiple_of(STREAM_ALIGN)
        && adjacent * dtype.size() >= MIN_STREAM_BYTES
}
