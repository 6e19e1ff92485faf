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
    /// The rows of an interleaved tile that are written at once.
    pub(crate) row_block: usize,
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
        let workers = (traffic / MIN_WORKER_BYTES).clamp(1, threads.max(1));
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
        let row_block = 4;
        if whole_groups {
            let group = group.min(channels.next_multiple_of(tiling.quantum));
            let fits =
                channel_input.saturating_mul(group) <= caches.shared_by(workers) / workers / 4;
            return Self {
                workers,
                group,
                sharing: Sharing::WholeGroups,
                row_block,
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
            row_block,
            strip,
            stream,
            prefetch_next_group: false,
        }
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
    fn imbalance(problem: &Problem, lanes: usize, caches: Caches) -> f64 {
        let tiling = Tiling::new(problem, lanes);
        let schedule = Schedule::new(problem, &tiling, THREADS, caches);
        let values_in = |chunk| {
            let (mut units, mut values) = (tiling.units_of(chunk), 0);
            while !units.is_empty() {
                let (region, count) = tiling.region(0..1, units.clone());
                values += region.rows * region.fold * region.inner.len();
                units.start += count;
            }
            values
        };
        let chunks: Vec<usize> = (0..tiling.chunks).map(values_in).collect();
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
            Sharing::EachStep => {
                let tasks = |strip| chunks.iter().map(move |values| strip * values);
                groups
                    .map(|group| busiest(cut(group, schedule.strip).flat_map(tasks).collect()))
                    .sum()
            }
        };
        (load * THREADS) as f64 / problem.x().len() as f64
    }

    #[test]
    fn large_problems_keep_64_threads_evenly_busy() {
        let suite = include_str!("../../../benches/suite.tsv")
            .lines()
            .filter(|line| !line.starts_with('#'))
            .skip(1);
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
                        let imbalance = imbalance(problem, lanes, caches);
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
