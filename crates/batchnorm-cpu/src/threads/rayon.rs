//! The default executor.

use std::cell::Cell;

use super::executor::Executor;
use super::mailbox::Mailboxes;
use super::placement::Core;

/// Runs on the calling thread and the rayon pool that it belongs to, or else the global pool.
///
/// Waking a sleeping pool thread takes longer than a small call. So the caller starts at once and
/// never waits for a helper that has not arrived, and a helper stays for some tens of microseconds
/// after its work, in case the same caller has more. On Linux, a helper that wakes on its caller's
/// core moves off it, by narrowing its own affinity for a moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rayon;

thread_local! {
    static MAILBOXES: Cell<Mailboxes> = Cell::default();
}

impl Executor for Rayon {
    fn workers(&self) -> usize {
        ::rayon::current_num_threads()
    }

    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
        let mut mailboxes = MAILBOXES.try_with(Cell::take).unwrap_or_default();
        mailboxes.run(workers, work, |helper| {
            let caller = Core::current();
            ::rayon::spawn(move || {
                caller.leave();
                helper.help();
            });
        });
        let _ = MAILBOXES.try_with(|kept| kept.set(mailboxes));
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::Barrier;

    use super::super::pool::{Pool, Worker};
    use super::*;

    #[test]
    fn a_helper_hands_its_panic_to_the_caller_and_helps_again() {
        let threads = ::rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
        let (pool, both) = (Pool { executor: &Rayon, workers: 2 }, Barrier::new(2));
        let fails_in_the_helper = |worker: Worker| {
            both.wait();
            assert_eq!(worker.index, 0, "in the helper");
            worker.barrier(1, 2);
        };
        threads.install(|| {
            for _ in 0..2 {
                let panic = catch_unwind(AssertUnwindSafe(|| pool.fork(&fails_in_the_helper)));
                assert!(panic.unwrap_err().downcast::<String>().unwrap().contains("in the helper"));
            }
        });
    }
}
