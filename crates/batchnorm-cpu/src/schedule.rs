//! Who works on which tiles, and when. Nothing here changes a result.

use batchnorm_core::{Access, Pass, Problem};

use crate::caches::Caches;
use crate::kernels::Family;
use crate::tiling::Tiling;
use crate::tuning::*;

/// Channels go through a pass in *groups*: a group is reduced, and then written while it is cached.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    pub(crate) workers: usize,
    /// The channels of a group.
    pub(crate) group: usize,
    pub(crate) sharing: Sharing,
    /// The channels of a tile.
    pub(crate) strip: usize,
    /// Whether outputs go past the caches, which they would only flush.
    pub(crate) stream: bool,
    /// Whether writing a group prefetches the next, so that memory reads and writes at once.
    pub(crate) prefetch_next_group: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sharing {
    /// Each worker takes whole groups: one fork in all.
    WholeGroups,
    /// All workers share each step of a group, tile by tile: one fork per step.
    EachStep,
}

impl Schedule {
    pub(crate) fn new(problem: &Problem, tiling: &Tiling, threads: usize, caches: Caches) -> Self {
        let size = problem.dtype().size();
        let channel_bytes = (problem.x().values_per_channel() * size).max(1);
        let traffic =
            channel_bytes.saturating_mul(tiling.channels).saturating_mul(problem.tensors().count());
        let inputs =
            problem.tensors().filter(|&(arg, _)| problem.access(arg) == Some(Access::Read));
        let channel_input = channel_bytes.saturating_mul(inputs.count().min(2));
        let share = (caches.private / WORKER_SHARE_DIVISOR).max(1);
        let workers = (traffic / share).clamp(1, threads.max(1));
        let sweeps_twice =
            matches!(problem.pass(), Pass::Forward | Pass::Backward | Pass::FrozenBackward);

        // The fewest channels that memory delivers at full speed apart from the others.
        let run_bytes = match tiling.geometry.rows() {
            _ if tiling.block > 1 => MIN_RUN_BYTES,
            0 | 1 => MIN_RUN_BYTES,
            _ => tiling.geometry.inner().size * size,
        };
        let grain = MIN_RUN_BYTES.div_ceil(run_bytes).next_multiple_of(tiling.quantum);
        let channels = tiling.channels.max(1);
        let grains = channels.div_ceil(grain);

        let cached = caches.private / GROUP_DIVISOR / channel_input.saturating_mul(grain);
        let spread = if workers == 1 { grains } else { grains / (workers * TASKS_PER_WORKER) };
        let group = grain * cached.min(spread).max(1);
        let imbalance = |group| tiling.imbalance(channels, group, 1, workers);
        let group = if imbalance(group) <= GROUP_IMBALANCE { group } else { grain };
        let side_by_side = tiling.family == Family::Interleaved
            && tiling.block == 1
            && tiling.geometry.inner().size == 1;
        let whole_groups = workers == 1
            || imbalance(group) <= GROUP_IMBALANCE
                && (!side_by_side || grains >= workers * TASKS_PER_WORKER);

        let stream = traffic > caches.shared_by(workers) && !problem.in_place();
        if whole_groups {
            let group = group.min(channels.next_multiple_of(tiling.quantum));
            let fits =
                channel_input.saturating_mul(group) <= caches.shared_by(workers) / workers / 4;
            return Self {
                workers,
                group,
                sharing: Sharing::WholeGroups,
                strip: tiling.strip_choices(group).next().unwrap_or(group),
                stream,
                prefetch_next_group: sweeps_twice && fits && group < channels,
            };
        }

        let cached = caches.shared_by(workers) / 2 / channel_input.saturating_mul(grain);
        let busy = (2 * TASKS_PER_WORKER * workers).div_ceil(tiling.chunks.max(1));
        let per_group = if sweeps_twice && !side_by_side { cached.max(busy) } else { grains };
        let group = (grain * grains.div_ceil(grains.div_ceil(per_group)))
            .min(channels.next_multiple_of(tiling.quantum));
        let imbalance = |&strip: &usize| {
            tiling.imbalance(group.min(channels), strip, tiling.chunks.max(1), workers)
        };
        let enough_tasks = |&strip: &usize| group.div_ceil(strip) * tiling.chunks >= 2 * workers;
        let strip = tiling
            .strip_choices(group)
            .find(|strip| enough_tasks(strip) && imbalance(strip) <= GROUP_IMBALANCE)
            .or_else(|| {
                tiling.strip_choices(group).min_by(|a, b| imbalance(a).total_cmp(&imbalance(b)))
            })
            .unwrap_or(group);
        Self {
            workers,
            group,
            sharing: Sharing::EachStep,
            strip,
            stream,
            prefetch_next_group: false,
        }
    }
}
