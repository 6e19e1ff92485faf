//! Sharing numbered tasks among workers.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::Executor;

/// The order in which a worker goes through a share of the tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    Ascending,
    /// After an ascending sweep, this starts on what the worker's caches still hold.
    Descending,
}

impl Order {
    /// The `n`th of `tasks`.
    pub(crate) fn nth(self, mut tasks: Range<usize>, n: usize) -> Option<usize> {
        match self {
            Self::Ascending => tasks.nth(n),
            Self::Descending => tasks.nth_back(n),
        }
    }
}

/// The `index`th of `parts` nearly equal parts of `0..len`.
pub(crate) fn part(len: usize, parts: usize, index: usize) -> Range<usize> {
    let (each, extra) = (len / parts, len % parts);
    let start = |index: usize| index * each + index * extra / parts;
    start(index)..start(index + 1)
}

/// Some workers of an executor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Team<'a> {
    pub(crate) executor: &'a dyn Executor,
    pub(crate) workers: usize,
}

#[derive(Default)]
#[repr(align(128))]
struct Share {
    worker_started: AtomicBool,
    tasks_taken: AtomicUsize,
}

impl Team<'_> {
    /// Calls `work` at most once per worker, with its index and the tasks that it gets: first its own
    /// consecutive share of `0..tasks`, then what is left of the others'. Whatever the executor
    /// does, each task is handed out exactly once.
    pub(crate) fn share(
        self,
        tasks: usize,
        order: Order,
        work: &(dyn Fn(usize, &mut dyn Iterator<Item = usize>) + Sync),
    ) {
        let workers = self.workers.min(tasks);
        if workers <= 1 {
            return work(0, &mut (0..).map_while(|n| order.nth(0..tasks, n)));
        }
        let shares: Vec<Share> = (0..workers).map(|_| Share::default()).collect();
        let take_from = |owner: usize| {
            let (taken, own) = (&shares[owner].tasks_taken, part(tasks, workers, owner));
            // Looking first keeps finished shares' cache lines from bouncing between cores.
            std::iter::from_fn(move || match taken.load(Relaxed) < own.len() {
                true => order.nth(own.clone(), taken.fetch_add(1, Relaxed)),
                false => None,
            })
        };
        let start = |worker: usize| {
            if shares.get(worker).is_some_and(|share| !share.worker_started.swap(true, Relaxed)) {
                work(worker, &mut (worker..workers).chain(0..worker).flat_map(take_from));
            }
        };
        self.executor.run(workers, &start);
        start(0);
    }
}
