//! That a large machine's threads get even work.

use batchnorm_core::{Buffer, BufferMut, DType, Device, Format, Layout, Op, View, ViewMut};

use super::*;
use crate::threads::part;

const THREADS: usize = 64;

fn problems(layout: &Layout, dtype: DType) -> [Problem; 3] {
    let nowhere = std::ptr::dangling_mut::<f64>().cast();
    // SAFETY: these ops are never run.
    let (read, write) = unsafe {
        let read = |len, dtype: DType| Buffer::from_raw_parts(nowhere, len, dtype, Device::Host);
        (read, || BufferMut::from_raw_parts(nowhere, layout.span(), dtype, Device::Host))
    };
    let x = View::new(read(layout.span(), dtype), layout).unwrap();
    let y = || ViewMut::new(write(), layout).unwrap();
    let arrays = |count: usize| read(count * layout.channels(), dtype.param());
    let record = Op::forward(x, y()).planned_record().unwrap();
    let saved = batchnorm_core::SavedRef::new(arrays(4), &record);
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
            values += region.rows * region.merged * region.inner.len();
            units.start += count;
        }
        values
    };
    let parts: Vec<usize> = (0..grid.parts).map(values_in).collect();

    let cut =
        |len: usize, width: usize| (0..len).step_by(width).map(move |start| width.min(len - start));
    let busiest = |tasks: Vec<usize>| {
        let workers = schedule.workers.min(tasks.len());
        (0..workers)
            .map(|worker| tasks[part(tasks.len(), workers, worker)].iter().sum::<usize>())
            .max()
            .unwrap()
    };
    let blocks = cut(tiling.channels, schedule.block);
    let load: usize = match schedule.sharing {
        Sharing::WholeBlocks => busiest(blocks.collect()) * parts.iter().sum::<usize>(),
        Sharing::EachStep | Sharing::WholePass => {
            let values = |[channels, task]: [Range<usize>; 2]| {
                channels.len() * parts[task].iter().sum::<usize>()
            };
            let tasks = |block| {
                (0..grid.tasks(block)).map(|index| values(grid.task(block, index))).collect()
            };
            blocks.map(|block| busiest(tasks(block))).sum()
        }
    };
    (load * THREADS) as f64 / problem.x().len() as f64
}

#[test]
fn large_problems_keep_64_threads_evenly_busy() {
    let suite =
        include_str!("../../../suite.tsv").lines().filter(|line| !line.starts_with('#')).skip(1);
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
            for problem in
                problems(&layout, dtype).iter().filter(|_| layout.len() * dtype.size() > 4_000_000)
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
