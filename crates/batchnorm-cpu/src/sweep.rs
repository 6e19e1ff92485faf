//! One step over some channels: from tasks to strips, with their tables and partial sums.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use batchnorm_core::{Arg, DType};

use crate::backend::Recipe;
use crate::job::Job;
use crate::kernels::{Family, Step};
use crate::schedule::Grid;
use crate::scratch::{GroupSpace, Workspace};
use crate::simd::{Float, fence_streams};
use crate::tables::TABLE_PADDING;
use crate::team::{Team, part};
use crate::visit::Visit;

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
pub(crate) struct Strip {
    pub(crate) channels: Range<usize>,
    pub(crate) dtype: DType,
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
        let Grid { strip, parts, order } = schedule.grid(self.step);
        let tasks = channels.len().div_ceil(strip) * parts;
        team.share(tasks, order, &|worker, tasks| {
            let workspace =
                scratch.workspace(self.job.call.address(Arg::Scratch), first_worker + worker);
            let mut worker = Worker { sweep: self, workspace, in_tables: None };
            for task in tasks {
                let (start, chunk) = (channels.start + task / parts * strip, task % parts);
                let whole = start..channels.end.min(start + strip);
                let width = if self.any_wide(&whole) { tiling.quantum } else { strip };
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
        let columns = job.recipe.tiling.entries(strip.channels.len());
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
        let units = part(tiling.units, job.recipe.schedule.grid(*step).parts, chunk);
        let mut unit = units.start;
        while unit < units.end {
            let rest = unit..units.end.min(unit.saturating_add(height));
            let (mut region, count) = tiling.region(strip.channels.clone(), rest);
            for start in strip.channels.clone().step_by(width) {
                region.channels = start..strip.channels.end.min(start + width);
                let visit =
                    Visit { sweep: self.sweep, workspace: &self.workspace, strip, region: &region };
                // SAFETY: the region is part of the caller's, and fits the staging buffers.
                unsafe { visit.run() };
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
        let columns = job.recipe.tiling.entries(strip.channels.len());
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
}
