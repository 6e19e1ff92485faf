//! Who works on which tiles, and when. Nothing here changes a result.

#[cfg(test)]
mod balance;

use std::ops::Range;

use batchnorm_core::{Access, Arg, Pass, Problem};

use super::caches::Caches;
use super::tiling::Tiling;
use super::tuning::*;
use crate::kernels::{Family, Step};
use crate::threads::Order;

/// Channels go through a pass in *channel blocks*: each is summed, and then written while it is cached.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    pub(crate) workers: usize,
    /// The channels of a block.
    pub(crate) block: usize,
    pub(crate) sharing: Sharing,
    /// A reducing step's parts are the tiling's chunks.
    reducing: Grid,
    writing: Grid,
    /// Whether outputs go past the caches, which they would only flush.
    pub(crate) stream: bool,
    /// Whether each worker's share of all tensors is at most [`SMALL_SHARE_CACHES`] private caches.
    pub(crate) fits_privately: bool,
    /// Whether writing a block prefetches the next, so that memory reads and writes at once. While the
    /// shared cache holds the tensors, overlapping the two gains nothing.
    pub(crate) prefetch_next_block: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sharing {
    /// Each worker takes whole blocks: one fork in all.
    WholeBlocks,
    /// All workers share each step of a block, task by task: one fork per step.
    EachStep,
    /// The same for the only block, in one fork: each worker does the algebra between the steps itself.
    WholePass,
}

/// The tasks of a step on a channel block: `width` channels each, in some parts of the units.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub(crate) width: usize,
    pub(crate) parts: usize,
    /// A power of two.
    pub(crate) parts_per_task: usize,
    pub(crate) order: Order,
    /// Whether consecutive tasks have the same parts. The same rows share pages, and two cores on
    /// those would draw in each other's lines.
    parts_first: bool,
}

impl Grid {
    /// How many tasks there are across this many channels, and along the parts.
    fn counts(&self, channels: usize) -> [usize; 2] {
        [channels.div_ceil(self.width), self.parts.div_ceil(self.parts_per_task)]
    }

    pub(crate) fn tasks(&self, channels: usize) -> usize {
        self.counts(channels).into_iter().product()
    }

    /// Which of the channels and of the parts a task has.
    pub(crate) fn task(&self, channels: usize, index: usize) -> [Range<usize>; 2] {
        let [across, along] = self.counts(channels);
        let (column, row) = match self.parts_first {
            true => (index % across, index / across),
            false => (index / along, index % along),
        };
        let nth = |n: usize, each: usize, len: usize| n * each..len.min((n + 1) * each);
        [nth(column, self.width, channels), nth(row, self.parts_per_task, self.parts)]
    }

    /// The task that has this channel in this part.
    pub(crate) fn task_with(&self, channels: usize, channel: usize, part: usize) -> usize {
        let [across, along] = self.counts(channels);
        let (column, row) = (channel / self.width, part / self.parts_per_task);
        if self.parts_first { row * across + column } else { column * along + row }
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
        let (sharing, block, sharers) = match load.whole_block() {
            Some(block) => (Sharing::WholeBlocks, block, 1),
            None => (Sharing::EachStep, load.shared_block(), load.workers),
        };
        let block = block.min(channels.next_multiple_of(tiling.channel_align));
        // A worker that lags behind would find its inputs overwritten.
        let keeps_inputs = !problem.in_place() || load.only_writes;
        let is_brief =
            load.workers <= MAX_WHOLE_PASS_WORKERS && traffic <= WHOLE_PASS_CACHES * caches.private;
        let sharing = match sharing {
            Sharing::EachStep if block >= channels && keeps_inputs && is_brief => {
                Sharing::WholePass
            }
            _ => sharing,
        };
        let shared = load.cache_budget();
        let uncached =
            traffic > shared && load.bytes_of(channels) as f64 > shared as f64 * STREAM_FILL;
        // Prefetching a larger block would push out the one that is being written.
        let is_small = load.bytes_of(block) <= caches.private;
        let prefetch_next_block = load.sweeps_twice
            && uncached
            && sharing == Sharing::WholeBlocks
            && block < channels
            && problem.is_uniform()
            && is_small;
        let order = if load.sweeps_twice && !prefetch_next_block {
            Order::Descending
        } else {
            Order::Ascending
        };
        Self {
            workers: load.workers,
            block,
            sharing,
            reducing: load.reducing(block, sharers),
            writing: load.writing(block, sharers, order),
            fits_privately: traffic / load.workers <= SMALL_SHARE_CACHES * caches.private,
            stream: uncached,
            prefetch_next_block,
        }
    }

    /// Whether a tensor is an output that should go past the caches. One that is read first is in them.
    pub(crate) fn may_stream(&self, problem: &Problem, tensor: Arg) -> bool {
        let replaces_input = problem.in_place() && tensor != Arg::DResidual;
        self.stream && problem.access(tensor) == Some(Access::Write) && !replaces_input
    }

    pub(crate) fn grid(&self, step: Step) -> Grid {
        if step.reduces() { self.reducing } else { self.writing }
    }

    /// The most channels of a task.
    pub(crate) fn widest_task(&self) -> usize {
        self.reducing.width.max(self.writing.width)
    }
}

impl Load<'_> {
    fn bytes_of(&self, channels: usize) -> usize {
        self.channel_bytes.saturating_mul(channels)
    }

    /// Whether workers take whole samples. With nothing to keep in cache, those are longer runs than
    /// blocks of planes.
    fn by_samples(&self) -> bool {
        let Self { tiling, workers, .. } = *self;
        self.only_writes
            && tiling.family == Family::Planar
            && !tiling.any_repacked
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

    /// The size of a block that fits a private cache, if such blocks load the workers evenly.
    fn whole_block(&self) -> Option<usize> {
        let Self { tiling, workers, channels, .. } = *self;
        let (min_block, most_blocks) = (tiling.min_block, channels.div_ceil(tiling.min_block));
        let cached = match self.sweeps_twice {
            true => self.caches.private / BLOCK_DIVISOR / self.bytes_of(min_block),
            false => most_blocks,
        };
        if workers == 1 {
            return Some(min_block * cached.max(1));
        }
        let spread = most_blocks / (workers * TASKS_PER_WORKER);
        if self.by_samples() || spread == 0 && tiling.is_channels_last() {
            return None;
        }
        let even =
            |&block: &usize| tiling.imbalance(channels, block, 1, workers) <= BLOCK_IMBALANCE;
        let preferred = match self.share_bytes() <= self.caches.private / ONE_BLOCK_DIVISOR {
            true => most_blocks.div_ceil(workers),
            false => cached.min(spread).max(1),
        };
        [min_block * preferred, min_block].into_iter().find(even)
    }

    /// The size of a block that fits the shared cache, as far as that leaves enough tasks.
    fn shared_block(&self) -> usize {
        let Self { tiling, workers, channels, .. } = *self;
        if !self.sweeps_twice || tiling.is_channels_last() {
            return channels.next_multiple_of(tiling.channel_align);
        }
        let (min_block, most_blocks) = (tiling.min_block, channels.div_ceil(tiling.min_block));
        let cached = self.cache_budget() / self.bytes_of(min_block);
        let busy = (2 * TASKS_PER_WORKER * workers).div_ceil(tiling.chunks.max(1));
        min_block * most_blocks.div_ceil(most_blocks.div_ceil(cached.max(busy)))
    }

    /// The chunks are given, so the only way to more tasks is to narrow them.
    fn reducing(&self, block: usize, sharers: usize) -> Grid {
        let (tiling, parts) = (self.tiling, self.tiling.chunks);
        let imbalance = |&width: &usize| {
            tiling.imbalance(block.min(self.channels), width, parts.max(1), sharers)
        };
        let choices = || tiling.width_choices(block);
        let width = choices()
            .find(|width| sharers == 1 || imbalance(width) <= BLOCK_IMBALANCE)
            .or_else(|| choices().min_by(|a, b| imbalance(a).total_cmp(&imbalance(b))))
            .unwrap_or(block);
        // Larger tasks leave fewer sums to pass between cores and to add on one.
        let tasks = |each: usize| block.div_ceil(width) * parts.div_ceil(each);
        let busiest = |each: usize| (tasks(each).div_ceil(sharers) * each) as f64;
        let fewest = sharers * self.tasks_each(REDUCING_TASKS_PER_WORKER);
        let even = |&each: &usize| {
            sharers == 1
                || tasks(each) >= fewest && busiest(each) <= busiest(1) * REDUCING_IMBALANCE
        };
        let mut powers = (0..=parts.next_power_of_two().ilog2()).rev().map(|power| 1 << power);
        let each = powers.find(even).unwrap_or(1);
        Grid {
            width,
            parts,
            parts_per_task: each,
            order: Order::Ascending,
            parts_first: tiling.is_channels_last(),
        }
    }

    /// Tasks stay wide where there are units enough: two cores that write the same page draw each
    /// other's lines in with their prefetchers.
    fn writing(&self, block: usize, sharers: usize, order: Order) -> Grid {
        let tiling = self.tiling;
        let enough = |&width: &usize| {
            sharers == 1 || block.div_ceil(width) * tiling.units >= 2 * TASKS_PER_WORKER * sharers
        };
        let choices = || tiling.width_choices(block);
        let width = choices().find(enough).or_else(|| choices().last()).unwrap_or(block);
        let by_size = (self.bytes_of(width) / sharers).div_ceil(TASK_BYTES);
        let each = match (sharers, order) {
            (1, Order::Ascending) => 1,
            (1, Order::Descending) => by_size,
            _ => self.tasks_each(by_size.max(TASKS_PER_WORKER)),
        };
        let most = if self.by_samples() { tiling.geometry.rows() } else { tiling.units };
        Grid {
            width,
            parts: each.saturating_mul(sharers).min(most),
            parts_per_task: 1,
            order,
            parts_first: tiling.is_channels_last(),
        }
    }
}
