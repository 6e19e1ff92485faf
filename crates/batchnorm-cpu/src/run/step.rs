//! One step over some channels: its tasks, their tiles, and adding up the sums that they leave.

use std::ops::Range;

use batchnorm_core::DType;
use bytemuck::cast_slice_mut;

use super::context::Context;
use super::scratch::{Scratch, TileScratch};
use super::tile::TileCall;
use crate::kernels::{Centering, Coefficients, Family, Step};
use crate::plan::{CpuPlan, StepPlan};
use crate::simd::{Float, fence_streams};
use crate::stats::{Gather, Sums, add_pairwise, halves};
use crate::threads::{Parallelism, part};

/// A step, and the channels that it sweeps. Ranges of them count from the first.
pub(super) struct Sweep<'a> {
    pub(super) step: &'a StepPlan,
    /// The first channel's index in the tensor.
    pub(super) first: usize,
    pub(super) coefficients: Coefficients<&'a [f64]>,
    /// Nonzero where a channel needs f64. Those that share its vectors then go through f64 too.
    pub(super) needs_f64: &'a [u8],
    pub(super) centering: Centering,
}

/// The channels of some tiles, and the type that their kernel reads.
#[derive(Clone, PartialEq)]
struct TileChannels {
    range: Range<usize>,
    dtype: DType,
}

/// A worker's scratch, and whose coefficients its tables hold.
struct WorkerState<'a> {
    scratch: TileScratch<'a>,
    in_tables: Option<TileChannels>,
}

impl<'a> WorkerState<'a> {
    /// Also returns the room for a task's pending sums.
    #[inline]
    fn new(plan: &CpuPlan, memory: &'a mut [f64]) -> (Self, &'a mut [f64]) {
        let (scratch, pending_sums) = Scratch::from(memory).for_a_worker(&plan.scratch);
        (Self { scratch, in_tables: None }, pending_sums)
    }
}

impl Sweep<'_> {
    /// Runs a writing step.
    ///
    /// # Safety
    ///
    /// The channels must lie in one channel block that these threads have alone, and start and end
    /// where the plan's tiles may.
    pub(super) unsafe fn write(&self, context: &Context, threads: &mut Parallelism) {
        let (grid, len) = (self.step.grid, self.needs_f64.len());
        threads.for_each(grid.tasks(len), grid.order, &|memory, tasks| {
            let (mut worker, _) = WorkerState::new(context.plan, memory);
            for task in tasks {
                let [channels, parts] = grid.task(len, task.index);
                for part in parts {
                    // SAFETY: tasks do not overlap, and each is handed out once.
                    unsafe { self.run_part(context, &mut worker, channels.clone(), part, None) };
                }
            }
            if context.plan.schedule.stream {
                fence_streams();
            }
        });
    }

    /// Runs a reducing step, which fills `sums`.
    ///
    /// # Safety
    ///
    /// As for [`Self::write`].
    pub(super) unsafe fn sum(
        &self,
        context: &Context,
        threads: &mut Parallelism,
        pending_sums: &mut [f64],
        mut sums: Sums,
    ) {
        let (isa, grid, len) = (context.plan.isa, self.step.grid, self.needs_f64.len());
        if grid.parts == 0 {
            return sums.into_iter().for_each(|sums| sums.fill(0.0));
        }
        let results = threads.map(grid.tasks(len), &|memory, tasks| {
            let (mut worker, pending_sums) = WorkerState::new(context.plan, memory);
            for task in tasks {
                let [channels, chunks] = grid.task(len, task.index);
                let sums = halves(task.result, channels.len());
                // SAFETY: a reducing step writes no tensor, and nobody writes these channels meanwhile.
                add_pairwise(isa, (chunks, 1), sums, pending_sums, &mut |chunk, sums| unsafe {
                    self.run_part(context, &mut worker, channels.clone(), chunk.start, Some(sums));
                });
            }
        });
        for start in (0..len).step_by(grid.width) {
            let width = grid.width.min(len - start);
            let (tree, sums) =
                ((0..grid.parts, grid.parts_per_task), within(&mut sums, start..start + width));
            add_pairwise(isa, tree, sums, pending_sums, &mut |chunks, [first, second]| {
                let task = grid.task_with(len, start, chunks.start);
                let result = &results[task * context.plan.scratch.result..];
                first.copy_from_slice(&result[..width]);
                second.copy_from_slice(&result[width..2 * width]);
            });
        }
    }

    /// Runs a task's channels in one of the grid's parts, apart from any that need f64.
    ///
    /// # Safety
    ///
    /// No other thread may use what this writes, or write what it reads.
    unsafe fn run_part(
        &self,
        context: &Context,
        worker: &mut WorkerState,
        channels: Range<usize>,
        index: usize,
        mut sums: Option<Sums>,
    ) {
        let tiling = &context.plan.tiling;
        let units = part(tiling.units, self.step.grid.parts, index);
        let needs_f64 =
            |range: Range<usize>| self.needs_f64[range].iter().fold(0, |any, flag| any | flag) != 0;
        let is_split = needs_f64(channels.clone());
        let width = if is_split { tiling.channel_align } else { channels.len() };
        for start in channels.clone().step_by(width) {
            let range = start..channels.end.min(start + width);
            let in_task = range.start - channels.start..range.end - channels.start;
            let sums = sums.as_mut().map(|sums| within(sums, in_task));
            let widens = is_split && needs_f64(range.clone());
            let dtype = if widens { DType::F64 } else { context.problem().dtype() };
            let (channels, units) = (TileChannels { range, dtype }, units.clone());
            // SAFETY: these values are among this thread's, and `F` is what the kernel computes in.
            unsafe {
                match dtype {
                    DType::F64 => self.run_tiles::<f64>(context, worker, channels, units, sums),
                    _ => self.run_tiles::<f32>(context, worker, channels, units, sums),
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::run_part`].
    unsafe fn run_tiles<F: Float>(
        &self,
        context: &Context,
        WorkerState { scratch, in_tables }: &mut WorkerState,
        channels: TileChannels,
        units: Range<usize>,
        sums: Option<Sums>,
    ) {
        let CpuPlan { isa, tiling, .. } = context.plan;
        let TileChannels { range, dtype } = channels.clone();
        let columns = tiling.entries(range.len());
        if in_tables.as_ref() != Some(&channels) {
            self.fill_tables::<F>(context, scratch, range.clone());
            *in_tables = Some(channels);
        }
        let repacks = self.step.repacks || dtype != context.problem().dtype();
        // With so few rows, going through the totals would be much of the work.
        let keeps_subtotals = sums.is_some() && !repacks && tiling.is_one_subtotal(units.clone());
        if sums.is_some() && !keeps_subtotals {
            scratch.totals.iter_mut().for_each(|totals| totals[..columns.len()].fill(0.0));
        }

        let (width, height) =
            if repacks { tiling.repacked_tile() } else { (range.len(), usize::MAX) };
        let mut unit = units.start;
        while unit < units.end {
            let (mut region, count) =
                tiling.region(0..0, unit..units.end.min(unit.saturating_add(height)));
            for start in range.clone().step_by(width) {
                let end = range.end.min(start + width);
                region.channels = self.first + start..self.first + end;
                let tile = TileCall {
                    step: self.step,
                    region: &region,
                    dtype,
                    first_entry: tiling.entries(start - range.start).len(),
                    centering: self.centering,
                    keeps_subtotals,
                };
                // SAFETY: the region is among this thread's values. The tiling cut it, to the size of
                // the scratch if it is repacked.
                unsafe { tile.run(context, scratch) };
            }
            unit += count;
        }

        if let Some(sums) = sums {
            let (from, dtype) = match keeps_subtotals {
                true => (&mut scratch.subtotals, F::DTYPE),
                false => (&mut scratch.totals, DType::F64),
            };
            let from = (from.each_mut().map(|it| &mut **it), dtype);
            isa.run(Gather { columns, from, weight: context.count.weight, sums });
        }
    }

    /// Gives each entry of a tile the coefficients that the step reads.
    fn fill_tables<F: Float>(
        &self,
        context: &Context,
        scratch: &mut TileScratch,
        range: Range<usize>,
    ) {
        let (mode, from, to) = (&self.step.mode, &self.coefficients, &mut scratch.tables);
        let (needs_z, needs_dx) = (mode.computes_z(), mode.step == Step::GradApply);
        let tables = [
            (true, from.center, &mut to.center),
            (
                needs_z || needs_dx || self.centering == Centering::Magnified,
                from.y_scale,
                &mut to.y_scale,
            ),
            (needs_z, from.y_shift, &mut to.y_shift),
            (needs_dx, from.dx_slope, &mut to.dx_slope),
            (needs_dx, from.dx_offset, &mut to.dx_offset),
        ];
        let columns = context.plan.tiling.entries(range.len());
        if mode.masked && mode.family == Family::Interleaved {
            columns.pick_positions::<F>(cast_slice_mut(scratch.picks));
        }
        for (_, values, table) in tables.into_iter().filter(|&(needed, ..)| needed) {
            context.plan.isa.vectorized(
                #[inline(always)]
                || columns.spread::<F>(&values[range.clone()], cast_slice_mut(table)),
            );
        }
    }
}

/// Some channels of both sums.
fn within<'a>([first, second]: &'a mut Sums, channels: Range<usize>) -> Sums<'a> {
    [&mut first[channels.clone()], &mut second[channels]]
}
