//! The floor: a loop that reads each input once and writes each output once, and nothing else.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use itertools::{Itertools, iproduct};

use self::stream::{Stores, Stream};
use super::calls::Prepared;
use crate::job::{Arena, Job, LINE};
use crate::timing::Turn;

mod stream;

struct Floor {
    streams: Vec<Stream>,
    /// The threads and the kind of store.
    ways: Vec<(usize, Stores)>,
}

pub(super) fn prepare(job: &Job, arena: Arena) -> Result<Option<Box<dyn Prepared>>> {
    let streams = job.timed.iter().map(|&(layer, pass)| {
        // SAFETY: the processes take turns, and each has one job at a time.
        let buffers = unsafe { arena.bind(&job.layers[layer]) }?;
        // The line that holds a buffer's start is in the arena too.
        let first_line = |&arg| buffers.address(arg).map_addr(|at| at / LINE * LINE);
        anyhow::Ok(Stream {
            inputs: buffers.row.reads(pass).iter().map(first_line).collect(),
            outputs: buffers.row.writes(pass).iter().map(first_line).collect(),
            lines: buffers.row.tensor_bytes().div_ceil(LINE),
        })
    });
    let threads = [std::thread::available_parallelism()?.get(), 1].into_iter().dedup();
    let ways = iproduct!(threads, Stores::ALL.iter().copied()).collect();
    Ok(Some(Box::new(Floor { streams: streams.try_collect()?, ways })))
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
            // prepared. Each thread has a share of its own, and no two passes write one buffer.
            unsafe { stream.run(boundary(share.index)..boundary(share.index + 1), stores) };
        }
    }
}

impl Prepared for Floor {
    fn ways(&self) -> usize {
        self.ways.len()
    }

    /// The first way maps the pages, for them all.
    fn once(&mut self, way: usize) -> Result<String> {
        if way == 0 {
            self.run(Share { index: 0, of: 1 }, Stores::Ordinary);
        }
        Ok(format!("{:?}", self.ways[way]))
    }

    /// The other threads spin between calls, so none has to be woken.
    fn time(&mut self, way: usize, turn: Turn) -> Result<Vec<f64>> {
        let (floor, (threads, stores)) = (&*self, self.ways[way]);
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
                        floor.run(Share { index, of: threads }, stores);
                        finished.fetch_add(1, Ordering::Release);
                    }
                });
            }
            let mut calls = 0;
            let seconds = turn.time(|| {
                calls += 1;
                started.store(calls, Ordering::Release);
                floor.run(Share { index: 0, of: threads }, stores);
                wait_for(finished, calls * (threads - 1));
                Ok(())
            });
            started.store(STOP, Ordering::Release);
            seconds
        })
    }
}
