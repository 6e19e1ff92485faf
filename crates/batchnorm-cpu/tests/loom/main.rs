//! The mailbox, the work stealing and the barrier under loom, which tries their interleavings and the
//! stale values that the memory model allows. The modules are the library's own source.

#![allow(dead_code, unreachable_pub, reason = "the models use part of each module")]

#[path = "../../src/threads/executor.rs"]
mod executor;
#[path = "../../src/threads/mailbox.rs"]
mod mailbox;
#[path = "../../src/threads/parallelism.rs"]
mod parallelism;
#[path = "../../src/threads/pool.rs"]
mod pool;
mod sync;

use std::cell::RefCell;

use executor::Executor;
use mailbox::Mailboxes;
use parallelism::{Parallelism, TaskMemory};
use pool::{Order, Pool};

/// Plain memory. Loom fails the model if two accesses race.
#[derive(Default)]
struct Counter(loom::cell::Cell<usize>);

// SAFETY: loom runs one thread at a time, and reports the accesses that would have raced.
unsafe impl Sync for Counter {}

impl Counter {
    fn add(&self) {
        self.0.set(self.0.get() + 1);
    }

    fn get(&self) -> usize {
        self.0.get()
    }
}

/// The library's executor, on loom's threads.
#[derive(Debug)]
struct Helpers;

impl Executor for Helpers {
    fn workers(&self) -> usize {
        unreachable!("the models say how many")
    }

    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
        Mailboxes::default()
            .run(workers, work, |helper| drop(loom::thread::spawn(|| helper.help())));
    }
}

fn model(preemptions: usize, run: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(run);
}

/// The second offer meets a helper that is late, idle, leaving or gone.
#[test]
fn a_helper_works_only_while_its_caller_waits() {
    model(4, || {
        let (mut mailboxes, helpers) = (Mailboxes::default(), RefCell::new(Vec::new()));
        let calls = [Counter::default(), Counter::default()];
        let mut after_offer = Vec::new();
        for _ in 0..2 {
            calls[1].0.set(0);
            mailboxes.run(2, &|worker| calls[worker].add(), |helper| {
                helpers.borrow_mut().push(loom::thread::spawn(|| helper.help()));
            });
            after_offer.push(calls[1].get());
        }
        helpers.take().into_iter().for_each(|helper| helper.join().unwrap());
        assert_eq!((calls[0].get(), calls[1].get()), (2, after_offer[1]));
        assert!(after_offer.iter().all(|&calls| calls <= 1));
    });
}

fn hands_out_each_task_once(workers: usize) {
    let (pool, done) = (Pool { executor: &Helpers, workers }, [(); 3].map(|()| Counter::default()));
    let memory = TaskMemory { workers: &mut [], results: &mut [], result_len: 0 };
    Parallelism::new(pool, memory).for_each(done.len(), Order::Descending, &|_, tasks| {
        tasks.for_each(|task| done[task.index].add());
    });
    assert_eq!(done.each_ref().map(Counter::get), [1; 3]);
}

#[test]
fn two_workers_steal_each_task_once() {
    model(4, || hands_out_each_task_once(2));
}

#[test]
fn three_workers_steal_each_task_once() {
    model(2, || hands_out_each_task_once(3));
}

#[test]
fn past_the_barrier_each_worker_sees_every_result() {
    model(3, || {
        let pool = Pool { executor: &Helpers, workers: 2 };
        let [summed, written] = [(); 2].map(|()| [Counter::default(), Counter::default()]);
        let memory = TaskMemory { workers: &mut [], results: &mut [0.0; 2], result_len: 1 };
        pool.each_worker(2, memory, &|forked, workers| {
            let own = TaskMemory { workers, results: &mut [], result_len: 0 };
            let mut threads = Parallelism::forked(forked, own);
            let results = threads.map(2, &|_, tasks| {
                for task in tasks {
                    task.result[0] = 1.0 + task.index as f64;
                    summed[task.index].add();
                }
            });
            assert_eq!((results, summed.each_ref().map(Counter::get)), (&[1.0, 2.0][..], [1, 1]));
            threads.for_each(2, Order::Ascending, &|_, tasks| {
                tasks.for_each(|task| written[task.index].add());
            });
        });
        assert_eq!(written.each_ref().map(Counter::get), [1, 1]);
    });
}
