//! Forking, work stealing, and the one barrier that a fork can have.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, PoisonError};

use super::executor::Executor;
use super::sync::{AtomicBool, AtomicUsize, Wait};

/// The order in which a worker goes through a share of the tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    Ascending,
    /// After an ascending sweep, this starts on what the worker's caches still hold.
    Descending,
}

impl Order {
    /// The `n`th of `tasks`.
    pub(super) fn nth(self, mut tasks: Range<usize>, n: usize) -> Option<usize> {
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
pub(crate) struct Pool<'a> {
    pub(crate) executor: &'a dyn Executor,
    pub(crate) workers: usize,
}

/// One thread of a fork.
pub(super) struct Worker<'a> {
    pub(super) index: usize,
    shares: &'a [Share],
}

/// A fork can share out tasks twice.
#[derive(Clone, Copy)]
pub(super) enum Round {
    Awaited,
    Last,
}

/// What is known of a worker's consecutive part of the tasks.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    worker_started: AtomicBool,
    /// In each [`Round`].
    tasks_taken: [AtomicUsize; 2],
    /// The awaited tasks that the worker did, from any share, once it has found no more.
    tasks_done: AtomicUsize,
}

impl Pool<'_> {
    /// Calls `work` at most once per worker. Worker 0 runs even if the executor leaves it out. A
    /// panic goes round the executor, which may be written in C.
    pub(super) fn fork(self, work: &(dyn Fn(Worker) + Sync)) {
        let shares: Vec<Share> = (0..self.workers).map(|_| Share::default()).collect();
        let first_panic = Mutex::new(None);
        let start = |index: usize| {
            if shares.get(index).is_none_or(|share| share.worker_started.swap(true, Relaxed)) {
                return;
            }
            let worker = Worker { index, shares: &shares };
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(worker))) {
                first_panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(panic);
                // More than there are, so that nobody waits for the tasks or trusts their results.
                shares[index].tasks_done.store(usize::MAX, Release);
            }
        };
        self.executor.run(self.workers, &start);
        start(0);
        if let Some(panic) = first_panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(panic);
        }
    }
}

impl Worker<'_> {
    /// First its own share of `0..tasks`, then what is left of the others'. If all workers ask for the
    /// same in a round, each task goes to exactly one.
    pub(super) fn take(
        &self,
        round: Round,
        tasks: usize,
        order: Order,
    ) -> impl Iterator<Item = usize> {
        let (shares, workers) = (self.shares, self.shares.len());
        (self.index..workers).chain(0..self.index).flat_map(move |owner| {
            let taken = &shares[owner].tasks_taken[round as usize];
            let own = part(tasks, workers, owner);
            // Looking first keeps finished shares' cache lines from bouncing between cores.
            std::iter::from_fn(move || match taken.load(Relaxed) < own.len() {
                true => order.nth(own.clone(), taken.fetch_add(1, Relaxed)),
                false => None,
            })
        })
    }

    /// Reports the awaited tasks that this worker has `done`, and waits for the rest of `tasks`. Each
    /// was taken by a running worker, so the wait needs nothing of the executor.
    pub(super) fn barrier(&self, done: usize, tasks: usize) {
        self.shares[self.index].tasks_done.store(done, Release);
        let mut wait = Wait::default();
        loop {
            let counts = self.shares.iter().map(|share| share.tasks_done.load(Acquire));
            let total = counts.fold(0, usize::saturating_add);
            if total >= tasks {
                return assert_eq!(total, tasks, "another worker panicked");
            }
            wait.pause();
        }
    }
}
