//! The floor: a loop that reads each input once and writes each output once, and nothing else.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use itertools::{Itertools, iproduct};

use super::{Contender, Prepared, Program, Role, threads};
use crate::arena::Memory;
use crate::job::{Job, LINE};
use crate::timing::{Budget, Samples};

use self::stream::{Stores, Stream};

mod stream;

pub(super) const FLOOR: Contender = Contender {
    name: "floor",
    role: Role::Floor,
    program: Program::Rust(prepare),
    environment: &[],
};

/// A way that is this many times slower than the best is not timed again. Closer to 1 saves time,
/// and risks dropping the best way for one disturbed turn.
const HOPELESS: f64 = 1.5;

struct Floor {
    streams: Vec<Stream>,
    /// The ways that may still be the best: threads and kind of store.
    ways: Vec<(usize, Stores)>,
}

fn prepare<'m>(job: &Job, memory: &'m Memory) -> Result<Option<Box<dyn Prepared + 'm>>> {
    let streams = job.steps.iter().map(|step| {
        let layer = &job.layers[step.layer];
        // The line that holds a buffer's start is in its pool too.
        let first_lines = |args: &[_]| {
            let addresses = args.iter().filter_map(|&arg| Some(memory.address(layer.place(arg)?)));
            addresses.map(|address| address.map_addr(|at| at / LINE * LINE)).collect()
        };
        Stream {
            inputs: first_lines(layer.row.reads(step.pass)),
            outputs: first_lines(layer.row.writes(step.pass)),
            lines: layer.row.tensor_bytes().div_ceil(LINE),
        }
    });
    let ways = iproduct!([threads(), 1].into_iter().dedup(), Stores::ALL.iter().copied()).collect();
    let floor = Floor { streams: streams.collect(), ways };
    floor.run(Share { index: 0, of: 1 }, Stores::Ordinary);
    Ok(Some(Box::new(floor)))
}

/// One thread's part of each stream.
#[derive(Clone, Copy)]
struct Share {
    index: usize,
    of: usize,
}

impl Floor {
    fn run(&self, share: Share, stores: Stores) {
        for stream in &self.streams {
            let boundary = |index| stream.lines * index / share.of;
            // SAFETY: the lines are within the job's buffers, which stay mapped while it is
            // prepared. Each thread has a share of its own, and no two steps write one buffer.
            unsafe { stream.run(boundary(share.index)..boundary(share.index + 1), stores) };
        }
    }

    /// Times one way. The other threads spin between calls, so none has to be woken.
    fn sample(&self, threads: usize, stores: Stores, budget: Budget) -> Result<Samples> {
        const STOP: usize = usize::MAX;
        let (started, finished) = (&AtomicUsize::new(0), &AtomicUsize::new(0));
        let wait_for = |counter: &AtomicUsize, target: usize| loop {
            match counter.load(Ordering::Acquire) {
                value if value >= target => break value,
                _ => std::hint::spin_loop(),
            }
        };
        std::thread::scope(|scope| {
            for index in 1..threads {
                scope.spawn(move || {
                    for _ in (1..).take_while(|&call| wait_for(started, call) != STOP) {
                        self.run(Share { index, of: threads }, stores);
                        finished.fetch_add(1, Ordering::Release);
                    }
                });
            }
            let mut calls = 0;
            let samples = budget.sample(|| {
                calls += 1;
                started.store(calls, Ordering::Release);
                self.run(Share { index: 0, of: threads }, stores);
                wait_for(finished, calls * (threads - 1));
                Ok(())
            });
            started.store(STOP, Ordering::Release);
            samples
        })
    }
}

impl Prepared for Floor {
    fn implementation(&mut self) -> Result<String> {
        Ok(String::new())
    }

    fn time(&mut self, mut budget: Budget) -> Result<Samples> {
        budget.seconds /= self.ways.len().min(2) as f64;
        let mut turns = Vec::new();
        for &(threads, stores) in &self.ways {
            turns.push((self.sample(threads, stores, budget)?, (threads, stores)));
        }
        turns.sort_by(|(a, _), (b, _)| a.warm_us().total_cmp(&b.warm_us()));
        let limit = HOPELESS * turns[0].0.warm_us();
        turns.retain(|(samples, _)| samples.warm_us() <= limit);
        self.ways = turns.iter().map(|&(_, way)| way).collect();
        Ok(turns.swap_remove(0).0)
    }
}
