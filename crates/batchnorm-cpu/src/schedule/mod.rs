//! Who works on which tiles, and when. Nothing here changes a result.

#[cfg(test)]
mod balance;

use std::ops::Range;

use batchnorm_core::{Access, Pass, Problem};

use crate::caches::Caches;
use crate::kernels::{Family, Step};
use crate::team::Order;
use crate::tiling::Tiling;
use crate::tuning::*;

/// Channels go through a pass in *groups*: a group is reduced, and then written while it is cached.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    pub(crate) workers: usize,
    /// The channels of a group.
    pub(crate) group: usize,
    pub(crate) sharing: Sharing,
    /// A reducing step's parts are the tiling's chunks.
    reducing: Grid,
    writing: Grid,
    /// Whether outputs go past the caches, which they would only flush.
    pub(crate) stream: bool,
    /// Whether each worker's share of all tensors is at most [`SMALL_SHARE_CACHES`] private caches.
    pub(crate) fits_privately: bool,
    /// Whether writing a group prefetches the next, so that memory reads and writes at once.
    pub(crate) prefetch_next_group: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sharing {
    /// Each worker takes whole groups: one fork in all.
    WholeGroups,
    /// All workers share each step of a group, task by task: one fork per step.
    EachStep,
    /// The same for the only group, in one fork: each worker does the algebra between the steps itself.
    WholePass,
}

/// The tasks of a step on a group: each strip of its channels, in each part of the units.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub(crate) strip: usize,
    pub(crate) parts: usize,
    /// How many parts make a task: a power of two.
    pub(crate) batch: usize,
    pub(crate) order: Order,
    /// Whether a part's strips are consecutive tasks. Strips of the same rows share pages, and two
    /// cores on those would draw in each other's lines.
    parts_first: bool,
}

impl Grid {
    /// The tasks for this many channels.
    pub(crate) fn tasks(&self, channels: usize) -> usize {
        channels.div_ceil(self.strip) * self.parts.div_ceil(self.batch)
    }

    /// Which of the channels and of the parts one of them has.
    pub(crate) fn task(&self, channels: usize, index: usize) -> [Range<usize>; 2] {
        let (strips, batches) = (channels.div_ceil(self.strip), self.parts.div_ceil(self.batch));
        let (strip, batch) = match self.parts_first {
            true => (index % strips, index / strips),
            false => (index / batches, index % batches),
        };
        let nth = |n: usize, width: usize, len: usize| n * width..len.min((n + 1) * width);
        [nth(strip, self.strip, channels), nth(batch, self.batch, self.parts)]
    }
}

/// What the choices below depend on.
struct Load<'a> {
    tiling: &'a Tiling,
    caches: Caches,
    workers: usize,
    /// At least one.
    channels: usize,
    /// The bytes of a channel that a reducing step reads, and a writing step then reads again.
    channel_bytes: usize,
    sweeps_twice: bool,
    /// Whether no reducing step, in this call or the one before, has dealt the channels to the cores.
    only_writes: bool,
}

impl Schedule {
    pub(crate) fn new(problem: &Problem, tiling: &Tiling, threads: usize, caches: Caches) -> Self {
        let tensor_bytes = problem.x().len() * problem.dtype().size();
        let traffic = tensor_bytes.saturating_mul(problem.tensors().count());
        let inputs =
            problem.tensors().filter(|&(arg, _)| problem.access(arg) == Some(Access::Read));
        let channels = tiling.channels.max(1);
        // Where all workers share each channel, its sums travel between cores too.
        let worth_sharing = !tiling.is_channels_last()
            || traffic >= caches.private
            || traffic / 2
                >= channels.saturating_mul(SHARED_CHANNEL_BYTES).saturating_add(MIN_WORKER_BYTES);
        let load = Load {
            tiling,
            caches,
            workers: if worth_sharing {
                (traffic / MIN_WORKER_BYTES).clamp(1, threads.max(1))
            } else {
                1
            },
            channels,
            channel_bytes: (tensor_bytes / channels * inputs.count().min(2)).max(1),
            only_writes: problem.pass() == Pass::Inference && !problem.updates(),
            sweeps_twice: matches!(
                problem.pass(),
                Pass::Forward | Pass::Backward | Pass::FrozenBackward
            ),
        };
        let (sharing, group, team) = match load.whole_group() {
            Some(group) => (Sharing::WholeGroups, group, 1),
            None => (Sharing::EachStep, load.shared_group(), load.workers),
        };
        let group = group.min(channels.next_multiple_of(tiling.quantum));
        // A worker that lags behind would find its inputs overwritten.
        let keeps_inputs = !problem.in_place() || load.only_writes;
        let is_brief = load.workers <= MAX_MEMBERS && traffic <= MEMBER_CACHES * caches.private;
        let sharing = match sharing {
            Sharing::EachStep if group >= channels && keeps_inputs && is_brief => {
                Sharing::WholePass
            }
            _ => sharing,
        };
        let shared = load.cache_budget();
        let uncached =
            traffic > shared && load.bytes_of(channels) as f64 > shared as f64 * STREAM_FILL;
        // Prefetching a larger group would push out the one that is being written.
        let is_small = load.bytes_of(group) <= caches.private;
        let prefetch_next_group = load.sweeps_twice
            && uncached
            && sharing == Sharing::WholeGroups
            && group < channels
            && problem.is_uniform()
            && is_small;
        let order = if load.sweeps_twice && !prefetch_next_group {
            Order::Descending
        } else {
            Order::Ascending
        };
        Self {
            workers: load.workers,
            group,
            sharing,
            reducing: load.reducing(group, team),
            writing: load.writing(group, team, order),
            fits_privately: traffic / load.workers <= SMALL_SHARE_CACHES * caches.private,
            stream: uncached && !problem.in_place(),
            prefetch_next_group,
        }
    }

    pub(crate) fn grid(&self, step: Step) -> Grid {
        if step.reduces() { self.reducing } else { self.writing }
    }

    /// The most channels of a task.
    pub(crate) fn widest_strip(&self) -> usize {
        self.reducing.strip.max(self.writing.strip)
    }
}

impl Load<'_> {
    fn bytes_of(&self, channels: usize) -> usize {
        self.channel_bytes.saturating_mul(channels)
    }

    /// Whether workers take whole samples. With nothing to keep in cache, those are longer runs than
    /// groups of planes.
    fn by_samples(&self) -> bool {
        let Self { tiling, workers, .. } = *self;
        self.only_writes
            && tiling.family == Family::Planar
            && !tiling.any_staged
            && tiling.geometry.rows() >= TASKS_PER_WORKER * workers
    }

    /// How much of the shared cache the call counts on.
    fn cache_budget(&self) -> usize {
        self.caches.shared_by(self.workers)
            / if self.sweeps_twice { SHARED_CACHE_DIVISOR } else { 1 }
    }

    /// What each worker reads.
    fn share_bytes(&self) -> usize {
        self.bytes_of(self.channels) / self.workers
    }

    /// `usual` tasks of a step per worker, or just one for a small share: there, taking over part of
    /// another's costs more than waiting for it.
    fn tasks_each(&self, usual: usize) -> usize {
        if self.share_bytes() <= self.caches.private * SMALL_SHARE_CACHES { 1 } else { usual }
    }

    /// The size of a group that fits a private cache, if such groups load the workers evenly.
    fn whole_group(&self) -> Option<usize> {
        let Self { tiling, workers, channels, .. } = *self;
        let (grain, grains) = (tiling.grain, channels.div_ceil(tiling.grain));
        let cached = match self.sweeps_twice {
            true => self.caches.private / GROUP_DIVISOR / self.bytes_of(grain),
            false => grains,
        };
        if workers == 1 {
            return Some(grain * cached.max(1));
        }
        let spread = grains / (workers * TASKS_PER_WORKER);
        if self.by_samples() || spread == 0 && tiling.is_channels_last() {
            return None;
        }
        let even =
            |&group: &usize| tiling.imbalance(channels, group, 1, workers) <= GROUP_IMBALANCE;
        let preferred = match self.share_bytes() <= self.caches.private / ONE_GROUP_DIVISOR {
            true => grains.div_ceil(workers),
            false => cached.min(spread).max(1),
        };
        [grain * preferred, grain].into_iter().find(even)
    }

    /// The size of a group that fits the shared cache, as far as that leaves enough tasks.
    fn shared_group(&self) -> usize {
        let Self { tiling, workers, channels, .. } = *self;
        if !self.sweeps_twice || tiling.is_channels_last() {
            return channels.next_multiple_of(tiling.quantum);
        }
        let (grain, grains) = (tiling.grain, channels.div_ceil(tiling.grain));
        let cached = self.cache_budget() / self.bytes_of(grain);
        let busy = (2 * TASKS_PER_WORKER * workers).div_ceil(tiling.chunks.max(1));
        grain * grains.div_ceil(grains.div_ceil(cached.max(busy)))
    }

    /// The chunks are given, so only narrower strips can make more tasks.
    fn reducing(&self, group: usize, team: usize) -> Grid {
        let (tiling, parts) = (self.tiling, self.tiling.chunks);
        let imbalance =
            |&strip: &usize| tiling.imbalance(group.min(self.channels), strip, parts.max(1), team);
        let choices = || tiling.strip_choices(group);
        let strip = choices()
            .find(|strip| team == 1 || imbalance(strip) <= GROUP_IMBALANCE)
            .or_else(|| choices().min_by(|a, b| imbalance(a).total_cmp(&imbalance(b))))
            .unwrap_or(group);
        // Larger batches leave fewer sums to pass between cores and to add on one.
        let tasks = |batch: usize| group.div_ceil(strip) * parts.div_ceil(batch);
        let busiest = |batch: usize| (tasks(batch).div_ceil(team) * batch) as f64;
        let fewest = team * self.tasks_each(BATCHES_PER_WORKER);
        let even = |&batch: &usize| {
            team == 1 || tasks(batch) >= fewest && busiest(batch) <= busiest(1) * BATCH_IMBALANCE
        };
        let batches = (0..=parts.next_power_of_two().ilog2()).rev().map(|power| 1 << power);
        let batch = batches.clone().find(even).unwrap_or(1);
        Grid {
            strip,
            parts,
            batch,
            order: Order::Ascending,
            parts_first: tiling.is_channels_last(),
        }
    }

    /// Strips stay wide where there are units enough: two cores that write the same page draw each
    /// other's lines in with their prefetchers.
    fn writing(&self, group: usize, team: usize, order: Order) -> Grid {
        let tiling = self.tiling;
        let enough = |&strip: &usize| {
            team == 1 || group.div_ceil(strip) * tiling.units >= 2 * TASKS_PER_WORKER * team
        };
        let choices = || tiling.strip_choices(group);
        let strip = choices().find(enough).or_else(|| choices().last()).unwrap_or(group);
        let by_size = (self.bytes_of(strip) / team).div_ceil(TASK_BYTES);
        let each = match (team, order) {
            (1, Order::Ascending) => 1,
            (1, Order::Descending) => by_size,
            _ => self.tasks_each(by_size.max(TASKS_PER_WORKER)),
        };
        let most = if self.by_samples() { tiling.geometry.rows() } else { tiling.units };
        Grid {
            strip,
            parts: each.saturating_mul(team).min(most),
            batch: 1,
            order,
            parts_first: tiling.is_channels_last(),
        }
    }
}
