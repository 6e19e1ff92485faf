//! Running tasks that each have memory of their own, on one thread or several.

use std::marker::PhantomData;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::executor::Serial;
use super::pool::{Order, Pool, Round, Worker};

/// Does some tasks in the memory of the worker that it runs on.
pub(crate) type Job<'a> =
    &'a (dyn for<'r> Fn(&mut [f64], &mut dyn Iterator<Item = Task<'r>>) + Sync);

pub(crate) struct Task<'a> {
    pub(crate) index: usize,
    pub(crate) result: &'a mut [f64],
}

/// The memory that tasks run in.
pub(crate) struct TaskMemory<'a> {
    /// An equal part for each worker.
    pub(crate) workers: &'a mut [f64],
    /// `result_len` values for each task.
    pub(crate) results: &'a mut [f64],
    pub(crate) result_len: usize,
}

/// Who does the tasks of a step.
pub(crate) struct Parallelism<'a> {
    threads: Threads<'a>,
    memory: TaskMemory<'a>,
}

enum Threads<'a> {
    /// It forks for each set of tasks, unless it has one worker.
    Pool(Pool<'a>),
    Forked(Forked<'a>),
}

/// One worker's part in a fork whose workers all run the same code.
pub(crate) struct Forked<'a> {
    worker: Worker<'a>,
    /// The tasks that the fork awaits and their results, until this worker has taken part in them.
    awaited: Option<(usize, Pieces<'a>)>,
    /// Whether it has taken part in the last round.
    is_finished: bool,
}

impl Pool<'_> {
    /// Runs `work` on each worker that starts, with its part of `memory.workers`. Between them they
    /// share one [`Parallelism::map`] of this many `tasks`, and one [`Parallelism::for_each`].
    pub(crate) fn each_worker(
        self,
        tasks: usize,
        memory: TaskMemory,
        work: &(dyn Fn(Forked, &mut [f64]) + Sync),
    ) {
        let own = Pieces::new(memory.workers.len() / self.workers, memory.workers);
        let awaited = Some((tasks, Pieces::new(memory.result_len, memory.results)));
        self.fork(&|worker| {
            // SAFETY: each worker starts at most once.
            let own = unsafe { own.piece(worker.index) };
            work(Forked { worker, awaited, is_finished: false }, own);
        });
    }

    /// Hands out each of `0..tasks` exactly once, whatever the executor does.
    fn share(self, tasks: usize, order: Order, workers: &mut [f64], results: Pieces, job: Job) {
        // SAFETY: each task is handed out once, and `results` is borrowed until all are done.
        let task = |index| Task { index, result: unsafe { results.piece(index) } };
        if self.workers.min(tasks) <= 1 {
            return job(workers, &mut (0..).map_while(|n| order.nth(0..tasks, n)).map(task));
        }
        let own = Pieces::new(workers.len() / self.workers, workers);
        Self { workers: self.workers.min(tasks), ..self }.fork(&|worker| {
            // SAFETY: each worker starts at most once.
            let own = unsafe { own.piece(worker.index) };
            job(own, &mut worker.take(Round::Last, tasks, order).map(task));
        });
    }
}

impl<'a> Parallelism<'a> {
    pub(crate) fn new(pool: Pool<'a>, memory: TaskMemory<'a>) -> Self {
        Self { threads: Threads::Pool(pool), memory }
    }

    /// That of a worker in [`Pool::each_worker`], with memory of its own.
    pub(crate) fn forked(forked: Forked<'a>, memory: TaskMemory<'a>) -> Self {
        Self { threads: Threads::Forked(forked), memory }
    }

    /// Whether this is the one thread that should do what only one may.
    pub(crate) fn is_first(&self) -> bool {
        !matches!(&self.threads, Threads::Forked(forked) if forked.worker.index > 0)
    }

    /// Runs the tasks, and returns their results one after another. A fork has only one barrier, so
    /// after its first such call each worker does all the tasks for itself.
    pub(crate) fn map(&mut self, tasks: usize, job: Job) -> &[f64] {
        let TaskMemory { workers, results, result_len } = &mut self.memory;
        let pool = match &mut self.threads {
            Threads::Pool(pool) => *pool,
            Threads::Forked(Forked { worker, awaited, .. }) => match awaited.take() {
                None => Pool { executor: &Serial, workers: 1 },
                Some((expected, shared)) => {
                    assert_eq!(tasks, expected, "a fork's workers await the same tasks");
                    let mut done = 0;
                    let taken = worker.take(Round::Awaited, tasks, Order::Ascending);
                    // SAFETY: each task goes to one worker, and nobody reads before the barrier.
                    let task = |index| Task { index, result: unsafe { shared.piece(index) } };
                    job(workers, &mut taken.inspect(|_| done += 1).map(task));
                    worker.barrier(done, tasks);
                    // SAFETY: every task is done, and there is no second round that writes here.
                    return unsafe { shared.all() };
                }
            },
        };
        pool.share(tasks, Order::Ascending, workers, Pieces::new(*result_len, results), job);
        results
    }

    /// Runs tasks that have no results. In a fork it comes last, and all workers must ask for the same.
    pub(crate) fn for_each(&mut self, tasks: usize, order: Order, job: Job) {
        let workers = &mut *self.memory.workers;
        match &mut self.threads {
            Threads::Pool(pool) => pool.share(tasks, order, workers, Pieces::new(0, &mut []), job),
            Threads::Forked(Forked { worker, is_finished, .. }) => {
                assert!(!std::mem::replace(is_finished, true), "a fork has one last round");
                let taken = worker.take(Round::Last, tasks, order);
                job(workers, &mut taken.map(|index| Task { index, result: &mut [] }));
            }
        }
    }
}

/// A slice whose pieces of equal length go to different threads.
#[derive(Clone, Copy)]
struct Pieces<'a> {
    start: *mut f64,
    len: usize,
    each: usize,
    borrow: PhantomData<&'a mut [f64]>,
}

// SAFETY: the values are reached only through the unsafe methods, whose callers rule out races.
unsafe impl Sync for Pieces<'_> {}

impl<'a> Pieces<'a> {
    fn new(each: usize, values: &'a mut [f64]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), each, borrow: PhantomData }
    }

    /// # Safety
    ///
    /// Nothing else may use this piece while the result does.
    unsafe fn piece(&self, index: usize) -> &'a mut [f64] {
        assert!((index + 1).saturating_mul(self.each) <= self.len);
        // SAFETY: the piece is within the borrowed slice, and the caller has it alone.
        unsafe { from_raw_parts_mut(self.start.add(index * self.each), self.each) }
    }

    /// # Safety
    ///
    /// No piece may be written from now on.
    unsafe fn all(&self) -> &'a [f64] {
        // SAFETY: this is the borrowed slice, which is now only read.
        unsafe { from_raw_parts(self.start, self.len) }
    }
}
