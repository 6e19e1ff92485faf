//! The floor: a loop that reads each input once and writes each output once, and nothing else.
//! With two sweeps it reads the inputs of a training pass once more beforehand, as the sums must.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use itertools::{Itertools, iproduct};

use self::stream::{Stores, Stream, fence};
use super::calls::Prepared;
use crate::job::{Arena, Job, LINE};
use crate::rows::{Order, Pass};
use crate::timing::Turn;

mod stream;

/// The lines of a block that stays in a core's own cache between two sweeps.
const CACHED_LINES: usize = 1024;

struct Floor {
    /// Each with the first of two sweeps, and the lines that it reads before the second starts.
    streams: Vec<(Stream, Option<(Stream, usize)>)>,
    /// The threads and the kind of store.
    ways: Vec<(usize, Stores)>,
}

pub(super) fn prepare<const SWEEPS: usize>(
    job: &Job,
    arena: Arena,
) -> Result<Option<Box<dyn Prepared>>> {
    let streams = job.timed.iter().map(|&(layer, pass)| {
        // SAFETY: the processes take turns, and each has one job at a time.
        let buffers = unsafe { arena.bind(&job.layers[layer]) }?;
        // The line that holds a buffer's start is in the arena too.
        let first_line = |&arg| buffers.address(arg).map_addr(|at| at / LINE * LINE);
        let (row, lines) = (&buffers.row, buffers.row.tensor_bytes().div_ceil(LINE));
        let inputs = Vec::from_iter(row.reads(pass).iter().map(first_line));
        let summed = inputs[..if pass.is_backward() { 2 } else { 1 }].to_vec();
        // Channels-last, no sum is complete before the last line has been read.
        let is_blocked = row.layout == Order::ChannelsFirst || row.channels() == 1;
        let first = (SWEEPS == 2 && pass != Pass::Inference).then(|| {
            let stream = Stream { inputs: summed, outputs: Vec::new(), lines };
            (stream, if is_blocked { CACHED_LINES } else { lines })
        });
        let outputs = row.writes(pass).iter().map(first_line).collect();
        anyhow::Ok((Stream { inputs, outputs, lines }, first))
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
        for (stream, first) in &self.streams {
            let [start, end] = [0, 1].map(|it| stream.lines * (share.index + it) / share.of);
            let pieces = |lines: Range<usize>, each| {
                lines.clone().step_by(each).map(move |start| start..lines.end.min(start + each))
            };
            // SAFETY: the lines are within the job's buffers, which stay mapped while it is
            // prepared. Each thread has a share of its own, and no two passes write one buffer.
            unsafe {
                let Some((first, block)) = first else {
                    stream.run(start..end, stores);
                    continue;
                };
                for block in pieces(start..end, *block) {
                    first.run(block.clone(), stores);
                    // The end of the block is the likeliest to be cached.
                    pieces(block, 8 * CACHED_LINES).rev().for_each(|it| stream.run(it, stores));
                }
            }
        }
        fence();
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
