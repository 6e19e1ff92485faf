//! One thread's tasks in a sweep: strips of channels, with their tables and partial sums.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use batchnorm_core::{DType, Derivative};

use crate::backend::Recipe;
use crate::job::Job;
use crate::kernels::{Family, Step};
use crate::scratch::Workspace;
use crate::simd::Float;
use crate::sweep::Sweep;
use crate::tables::TABLE_PADDING;
use crate::team::part;
use crate::visit::Visit;

/// Some channels of one tile's width, and the type that their kernel reads.
#[derive(Clone, PartialEq)]
pub(crate) struct Strip {
    pub(crate) channels: Range<usize>,
    pub(crate) dtype: DType,
}

pub(crate) struct Worker<'a> {
    sweep: &'a Sweep<'a>,
    workspace: Workspace,
    /// The arrays that its tasks' sums go to.
    partials: [*mut f64; 2],
    in_tables: Option<Strip>,
}

impl<'a> Worker<'a> {
    pub(crate) fn new(sweep: &'a Sweep<'a>, workspace: Workspace, partials: [*mut f64; 2]) -> Self {
        Self { sweep, workspace, partials, in_tables: None }
    }

    /// # Safety
    ///
    /// These channels in these parts, their partial sums and the workspace must be this thread's.
    pub(crate) unsafe fn run_task(&mut self, channels: Range<usize>, parts: Range<usize>) {
        let (sweep, partials) = (self.sweep, self.partials);
        let Recipe { tiling, schedule, dtype, .. } = sweep.job.recipe;
        let width = if sweep.any_wide(&channels) { tiling.quantum } else { channels.len() };
        let mut run_part = |index: usize, slot: usize| {
            let units = part(tiling.units, schedule.grid(sweep.step).parts, index);
            for start in channels.clone().step_by(width) {
                let channels = start..channels.end.min(start + width);
                let dtype = if sweep.any_wide(&channels) { DType::F64 } else { *dtype };
                // SAFETY: the caller's.
                unsafe { self.run_strip(&Strip { channels, dtype }, units.clone(), slot) };
            }
            slot
        };
        if sweep.step.reduces() {
            // SAFETY: a subtree uses no more slots than it has chunks, and those are this task's.
            unsafe {
                sweep.partials(partials, &channels).add_up(
                    parts.clone(),
                    1,
                    parts.start,
                    &mut |chunk, slot| run_part(chunk.start, slot),
                )
            };
        } else {
            parts.for_each(|index| _ = run_part(index, 0));
        }
    }

    /// A reducing step leaves its sums in `slot`.
    ///
    /// # Safety
    ///
    /// As for [`Self::run_task`].
    unsafe fn run_strip(&mut self, strip: &Strip, units: Range<usize>, slot: usize) {
        let Sweep { job, step, .. } = self.sweep;
        let tiling = &job.recipe.tiling;
        let columns = tiling.entries(strip.channels.len());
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
        let repacks = tiling.any_staged || strip.dtype != job.recipe.dtype;
        // With so few rows, going through the totals would be much of the work.
        let keeps_run = step.reduces() && !repacks && tiling.is_one_run(units.clone());
        if step.reduces() && !keeps_run {
            // SAFETY: the totals have room for the widest strip.
            self.workspace
                .totals
                .into_iter()
                .for_each(|total| unsafe { total.write_bytes(0, columns.len()) });
        }

        let (width, height) =
            if repacks { tiling.staged_tile() } else { (strip.channels.len(), usize::MAX) };
        let mut unit = units.start;
        while unit < units.end {
            let rest = unit..units.end.min(unit.saturating_add(height));
            let (mut region, count) = tiling.region(strip.channels.clone(), rest);
            for start in strip.channels.clone().step_by(width) {
                region.channels = start..strip.channels.end.min(start + width);
                let visit = Visit {
                    sweep: self.sweep,
                    workspace: &self.workspace,
                    strip,
                    region: &region,
                    keeps_run,
                };
                // SAFETY: the region is part of the caller's, and fits the staging buffers.
                unsafe { visit.run() };
            }
            unit += count;
        }

        if step.reduces() {
            let Workspace { totals, runs, .. } = self.workspace;
            // SAFETY: the caller's, and the kernels left their sums there in this type.
            unsafe {
                match (keeps_run, strip.dtype) {
                    (false, _) => self.gather(totals, strip, slot),
                    (true, DType::F64) => {
                        self.gather::<f64>(runs.map(<*mut u8>::cast), strip, slot)
                    }
                    (true, _) => self.gather::<f32>(runs.map(<*mut u8>::cast), strip, slot),
                }
            }
        }
    }

    /// Adds up the two sums of a strip's entries into a slot.
    ///
    /// # Safety
    ///
    /// Both must be this thread's.
    unsafe fn gather<F: Float>(&self, entries: [*mut F; 2], strip: &Strip, slot: usize) {
        let Job { recipe, count, .. } = self.sweep.job;
        let columns = recipe.tiling.entries(strip.channels.len());
        let partials = self.sweep.partials(self.partials, &strip.channels).slot(slot);
        for (entries, partials) in entries.into_iter().zip(partials) {
            // SAFETY: the caller's.
            let (entries, partials) = unsafe {
                (
                    from_raw_parts_mut(entries, columns.len()),
                    from_raw_parts_mut(partials, columns.channels),
                )
            };
            recipe.isa.vectorized(
                #[inline(always)]
                || columns.gather(entries, count.weight, partials),
            );
        }
    }

    /// # Safety
    ///
    /// The workspace must be this thread's.
    unsafe fn fill_tables<F: Float>(&self, strip: &Strip) {
        let Sweep { job, step, group, space, .. } = self.sweep;
        let (from, to) = (space.coefficients, self.workspace.tables);
        let needs_z = *step == Step::Apply
            || *step != Step::Moments
                && job.call.problem().activation().derivative() == Derivative::FromInput;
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
