//! One step over some channels: its tasks, and adding up the sums that they leave.

use std::ops::Range;

use batchnorm_core::Arg;

use crate::backend::Recipe;
use crate::job::Job;
use crate::kernels::Step;
use crate::partials::Partials;
use crate::schedule::Grid;
use crate::scratch::GroupSpace;
use crate::simd::fence_streams;
use crate::team::{Crew, Round};
use crate::worker::Worker;

/// A step, and the group whose channels it sweeps.
pub(crate) struct Sweep<'a> {
    pub(crate) job: &'a Job<'a>,
    pub(crate) step: Step,
    /// The group's channels.
    pub(crate) group: Range<usize>,
    pub(crate) space: GroupSpace,
    /// For each of them, nonzero if it needs f64. Its whole quantum is then computed in f64.
    pub(crate) wide: &'a [u8],
    /// As in [`Mode`](crate::kernels::Mode).
    pub(crate) centers_are_zero: bool,
}

// SAFETY: workers only read the group's coefficients, and each task has its own partial sums.
unsafe impl Sync for Sweep<'_> {}

impl Sweep<'_> {
    /// Sweeps `channels`, which are whole quanta. A reducing step fills their sums.
    ///
    /// # Safety
    ///
    /// The group's space must hold the coefficients of the step. These channels of the outputs and of
    /// the space, and the workspaces from `first_worker` on, must be this crew's alone.
    pub(crate) unsafe fn run(&self, channels: Range<usize>, crew: Crew, first_worker: usize) {
        let Recipe { schedule, scratch, .. } = self.job.recipe;
        let grid = schedule.grid(self.step);
        let round = if self.step.reduces() { Round::Awaited } else { Round::Last };
        crew.share(round, grid.tasks(channels.len()), grid.order, &|worker, tasks| {
            let workspace =
                scratch.workspace(self.job.call.address(Arg::Scratch), first_worker + worker);
            let mut worker = Worker::new(self, workspace, self.task_sums(crew));
            for task in tasks {
                let [strip, parts] = grid.task(channels.len(), task);
                // SAFETY: each task is handed out once, and the worker has its workspace alone.
                unsafe {
                    worker.run_task(channels.start + strip.start..channels.start + strip.end, parts)
                };
            }
            if schedule.stream && !self.step.reduces() {
                fence_streams();
            }
        });
        if self.step.reduces() {
            // SAFETY: the tasks are over.
            unsafe { self.finish_sums(self.task_sums(crew), &channels) };
        }
    }

    /// Where each task leaves its sums, in the slot of its first chunk.
    fn task_sums(&self, crew: Crew) -> [*mut f64; 2] {
        match crew {
            Crew::Member(_) => {
                self.job.recipe.scratch.common_partials(self.job.call.address(Arg::Scratch))
            }
            Crew::Team(_) | Crew::Apart => self.space.partials,
        }
    }

    /// Adds up what the tasks left. Sums that other members still need stay as they are.
    ///
    /// # Safety
    ///
    /// These channels of the space must be this thread's, and nobody may write `task_sums`.
    unsafe fn finish_sums(&self, task_sums: [*mut f64; 2], channels: &Range<usize>) {
        let Grid { parts, batch, .. } = self.job.recipe.schedule.grid(self.step);
        let (left, own) =
            (self.partials(task_sums, channels), self.partials(self.space.partials, channels));
        let sums = self.partials(self.space.sums, channels);
        // SAFETY: the caller's.
        unsafe {
            if parts == 0 {
                return sums
                    .slot(0)
                    .into_iter()
                    .for_each(|sums| sums.write_bytes(0, channels.len()));
            }
            let slot = own.add_up(0..parts, batch, 0, &mut |task, free| {
                if left.arrays == own.arrays {
                    return task.start;
                }
                own.fill(free, left.slot(task.start));
                free
            });
            sums.fill(0, own.slot(slot));
        }
    }

    pub(crate) fn partials(&self, arrays: [*mut f64; 2], channels: &Range<usize>) -> Partials {
        Partials {
            isa: self.job.recipe.isa,
            arrays: arrays.map(|array| array.wrapping_add(channels.start - self.group.start)),
            pitch: self.group.len(),
            channels: channels.len(),
        }
    }

    pub(crate) fn any_wide(&self, channels: &Range<usize>) -> bool {
        let flags = &self.wide[channels.start - self.group.start..][..channels.len()];
        flags.iter().fold(0, |any, flag| any | flag) != 0
    }
}
