//! Sharing numbered tasks among workers.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Instant;

use crate::executor::{Executor, Serial, wait_a_little};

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

/// Does some tasks, as the worker with this index in its crew.
pub(crate) type Work<'a> = &'a (dyn Fn(usize, &mut dyn Iterator<Item = usize>) + Sync);

/// Some workers of an executor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Team<'a> {
    pub(crate) executor: &'a dyn Executor,
    pub(crate) workers: usize,
}

/// One worker of a team that has forked. It can share out one reducing step and one writing step.
#[derive(Clone, Copy)]
pub(crate) struct Member<'a> {
    pub(crate) worker: usize,
    shares: &'a [Share],
}

/// The rounds of tasks within a fork.
#[derive(Clone, Copy)]
pub(crate) enum Round {
    /// A member goes on when all its tasks are done.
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

impl Team<'_> {
    /// Calls `work` at most once per worker. Worker 0 runs even if the executor leaves it out.
    pub(crate) fn fork(self, work: &(dyn Fn(Member) + Sync)) {
        let shares: Vec<Share> = (0..self.workers).map(|_| Share::default()).collect();
        let shares = &shares[..];
        let start = move |worker: usize| {
            if shares.get(worker).is_some_and(|share| !share.worker_started.swap(true, Relaxed)) {
                work(Member { worker, shares });
            }
        };
        self.executor.run(self.workers, &start);
        start(0);
    }

    /// Hands out each of `0..tasks` exactly once, whatever the executor does.
    pub(crate) fn share(self, tasks: usize, order: Order, work: Work) {
        let workers = self.workers.min(tasks);
        if workers <= 1 {
            return work(0, &mut (0..).map_while(|n| order.nth(0..tasks, n)));
        }
        Self { workers, ..self }.fork(&move |member| {
            work(member.worker, &mut member.take(Round::Last, tasks, order));
        });
    }
}

impl Member<'_> {
    /// Takes part in a round, whose tasks and order must be the same for all members. The wait is
    /// only for tasks that a running worker has taken, so it needs nothing of the executor.
    pub(crate) fn share(self, round: Round, tasks: usize, order: Order, work: Work) {
        let mut taken = self.take(round, tasks, order);
        if let Round::Last = round {
            return work(0, &mut taken);
        }
        let mut own = Tally { count: usize::MAX, total: &self.shares[self.worker].tasks_done };
        debug_assert_eq!(own.total.load(Relaxed), 0, "a fork has one such round");
        let mut count = 0;
        work(0, &mut taken.inspect(|_| count += 1));
        own.count = count;
        drop(own);
        let done = || {
            let counts = self.shares.iter().map(|share| share.tasks_done.load(Acquire));
            counts.fold(0, usize::saturating_add)
        };
        let since = Instant::now();
        while done() < tasks {
            wait_a_little(since);
        }
        assert_eq!(done(), tasks, "another worker panicked");
    }

    /// First its own share of `0..tasks`, then what is left of the others'.
    fn take(self, round: Round, tasks: usize, order: Order) -> impl Iterator<Item = usize> {
        let workers = self.shares.len();
        (self.worker..workers).chain(0..self.worker).flat_map(move |owner| {
            let taken = &self.shares[owner].tasks_taken[round as usize];
            let own = part(tasks, workers, owner);
            // Looking first keeps finished shares' cache lines from bouncing between cores.
            std::iter::from_fn(move || match taken.load(Relaxed) < own.len() {
                true => order.nth(own.clone(), taken.fetch_add(1, Relaxed)),
                false => None,
            })
        })
    }
}

/// Publishes a count of tasks when it is dropped. A panic leaves an impossible one, so that nobody
/// waits for the tasks or trusts their results.
struct Tally<'a> {
    count: usize,
    total: &'a AtomicUsize,
}

impl Drop for Tally<'_> {
    fn drop(&mut self) {
        self.total.store(self.count, Release);
    }
}

/// Who does the tasks of a sweep.
#[derive(Clone, Copy)]
pub(crate) enum Crew<'a> {
    /// It is forked for the sweep.
    Team(Team<'a>),
    /// Every member goes through the whole pass, and reaches the same numbers.
    Member(Member<'a>),
    /// This thread alone: a member, on a sweep that each does for itself.
    Apart,
}

impl Crew<'_> {
    pub(crate) fn share(self, round: Round, tasks: usize, order: Order, work: Work) {
        match self {
            Self::Team(team) => team.share(tasks, order, work),
            Self::Member(member) => member.share(round, tasks, order, work),
            Self::Apart => Team { executor: &Serial, workers: 1 }.share(tasks, order, work),
        }
    }

    /// The crew of a sweep beyond a pass's usual ones.
    pub(crate) fn again(self) -> Self {
        match self {
            Self::Member(_) => Self::Apart,
            _ => self,
        }
    }

    /// Whether this thread is the one that writes the call's per-channel outputs.
    pub(crate) fn writes_arrays(self) -> bool {
        matches!(self, Self::Team(_) | Self::Member(Member { worker: 0, .. }))
    }
}
