//! Who works on which tiles, and when. Nothing here changes a result.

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
    /// Whether each worker's share of all tensors is about its private cache, or less.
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
            only_writes: matches!(problem.pass(), Pass::Inference | Pass::Apply | Pass::GradApply),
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
        let keeps_inputs =
            !problem.in_place() || problem.pass() == Pass::Inference && !problem.updates();
        let is_brief = load.workers <= MAX_MEMBERS && traffic <= MEMBER_CACHES * caches.private;
        let sharing = match sharing {
            Sharing::EachStep if group >= channels && keeps_inputs && is_brief => {
                Sharing::WholePass
            }
            _ => sharing,
        };
        let shared = load.shared_bytes();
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
    fn shared_bytes(&self) -> usize {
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
        let cached = self.shared_bytes() / self.bytes_of(grain);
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
        Grid { strip, parts, batch, order: Order::Ascending }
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
        Grid { strip, parts: each.saturating_mul(team).min(most), batch: 1, order }
    }
}

#[cfg(test)]
mod tests {
    use batchnorm_core::{Buffer, BufferMut, DType, Device, Format, Layout, Op, View, ViewMut};

    use super::*;
    use crate::team::part;

    const THREADS: usize = 64;

    fn problems(layout: &Layout, dtype: DType) -> [Problem; 3] {
        let nowhere = std::ptr::dangling_mut::<f64>().cast();
        // SAFETY: these ops are never run.
        let (read, write) = unsafe {
            let read =
                |len, dtype: DType| Buffer::from_raw_parts(nowhere, len, dtype, Device::Host);
            (read, || BufferMut::from_raw_parts(nowhere, layout.span(), dtype, Device::Host))
        };
        let x = View::new(read(layout.span(), dtype), layout).unwrap();
        let y = || ViewMut::new(write(), layout).unwrap();
        let arrays = |count: usize| read(count * layout.channels(), dtype.param());
        let saved = batchnorm_core::SavedRef::lent(arrays(4));
        [
            Op::inference(x, y(), arrays(1), arrays(1)),
            Op::forward(x, y()),
            Op::backward(x, x, saved).dx(y()),
        ]
        .map(|op| op.problem().unwrap())
    }

    /// The values that the busiest worker gets over the mean, if nobody takes another's tasks.
    fn imbalance(problem: &Problem, step: Step, lanes: usize, caches: Caches) -> f64 {
        let tiling = Tiling::new(problem, lanes);
        let schedule = Schedule::new(problem, &tiling, THREADS, caches);
        let grid = schedule.grid(step);
        let values_in = |index| {
            let (mut units, mut values) = (part(tiling.units, grid.parts, index), 0);
            while !units.is_empty() {
                let (region, count) = tiling.region(0..1, units.clone());
                values += region.rows * region.fold * region.inner.len();
                units.start += count;
            }
            values
        };
        let parts: Vec<usize> = (0..grid.parts).map(values_in).collect();
        let chunks: Vec<usize> = parts.chunks(grid.batch).map(|batch| batch.iter().sum()).collect();
        let cut = |len: usize, width: usize| {
            (0..len).step_by(width).map(move |start| width.min(len - start))
        };
        let busiest = |tasks: Vec<usize>| {
            let workers = schedule.workers.min(tasks.len());
            (0..workers)
                .map(|worker| tasks[part(tasks.len(), workers, worker)].iter().sum::<usize>())
                .max()
                .unwrap()
        };
        let groups = cut(tiling.channels, schedule.group);
        let load: usize = match schedule.sharing {
            Sharing::WholeGroups => busiest(groups.collect()) * chunks.iter().sum::<usize>(),
            Sharing::EachStep | Sharing::WholePass => {
                let tasks = |strip| chunks.iter().map(move |values| strip * values);
                groups.map(|group| busiest(cut(group, grid.strip).flat_map(tasks).collect())).sum()
            }
        };
        (load * THREADS) as f64 / problem.x().len() as f64
    }

    #[test]
    fn large_problems_keep_64_threads_evenly_busy() {
        let suite =
            include_str!("../suite.tsv").lines().filter(|line| !line.starts_with('#')).skip(1);
        let shapes = suite.map(|line| line.split('\t').nth(1).unwrap());
        let extremes = ["1,1,3000000", "1,3,1500,1500", "3000000,1", "1,2048,33,33", "700,4096"];
        let server = Caches { private: 2 << 20, shared: 256 << 20, sharers: 128 };
        let (mut checked, mut uneven) = (0, Vec::new());
        for shape in shapes.chain(extremes) {
            let dims: Vec<usize> = shape.split(',').map(|dim| dim.parse().unwrap()).collect();
            for (format, dtype) in [Format::ChannelsFirst, Format::ChannelsLast]
                .into_iter()
                .flat_map(|it| [(it, DType::F32), (it, DType::BF16)])
            {
                let layout = Layout::dense(&dims, 1, format).unwrap();
                for problem in problems(&layout, dtype)
                    .iter()
                    .filter(|_| layout.len() * dtype.size() > 4_000_000)
                {
                    for (lanes, caches) in
                        [(32, Caches::TYPICAL), (32, server), (16, server), (8, Caches::TYPICAL)]
                    {
                        let [reducing, writing] = [Step::Moments, Step::Apply]
                            .map(|step| imbalance(problem, step, lanes, caches));
                        let imbalance = reducing.max(writing);
                        checked += 1;
                        if imbalance > 1.25 {
                            uneven.push(format!("{problem}, {lanes} lanes: {imbalance:.2}"));
                        }
                    }
                }
            }
        }
        assert!(checked > 1000 && uneven.is_empty(), "{checked} checked: {uneven:#?}");
    }
}
