//! The threads that kernels run on.

use std::cell::Cell;
use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use crate::placement::Core;
use crate::tuning::{LINGER, SPIN};

/// Lends threads to the native kernels. A framework implements it to run them on its own pool.
///
/// No implementation can change a result: only how long it takes.
///
/// ```
/// use batchnorm_cpu::{Executor, Native};
///
/// #[derive(Debug)]
/// struct Scoped(usize);
///
/// impl Executor for Scoped {
///     fn workers(&self) -> usize {
///         self.0
///     }
///
///     fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
///         std::thread::scope(|scope| (0..workers).for_each(|i| drop(scope.spawn(move || work(i)))));
///     }
/// }
///
/// let native = Native::new().with_executor(Scoped(4));
/// ```
pub trait Executor: Debug + Send + Sync {
    /// How many threads can work at once. It is asked on every call, so it must be cheap.
    fn workers(&self) -> usize;

    /// Calls `work` with each worker's index in `0..workers`, at once or one after another.
    ///
    /// A worker that finishes its share takes over the others', and none waits for one that has not
    /// started. So once one call has returned, those can be left out. A panic in `work` must reach
    /// the caller.
    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync));
}

/// Runs everything on the calling thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct Serial;

impl Executor for Serial {
    fn workers(&self) -> usize {
        1
    }

    fn run(&self, _: usize, work: &(dyn Fn(usize) + Sync)) {
        work(0);
    }
}

/// Runs on the calling thread and the rayon pool that it belongs to, or else the global pool.
///
/// Waking a sleeping pool thread takes longer than a small call. So the caller starts at once and
/// never waits for a helper that has not arrived, and a helper stays for some tens of microseconds
/// after its work, in case the same caller has more. On Linux, a helper that wakes on its caller's
/// core moves off it, by narrowing its own affinity for a moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rayon;

type Work<'a> = &'a (dyn Fn(usize) + Sync);

/// What a caller and one of its helpers share: one of three states, or the work on offer.
#[derive(Default)]
#[repr(align(128))]
struct Mailbox(AtomicPtr<Work<'static>>);

/// There is no helper.
const ABSENT: *mut Work = null_mut();
/// A helper is waiting, or is on its way.
const IDLE: *mut Work = without_provenance_mut(1);
/// The helper has taken the offer and is working.
const BUSY: *mut Work = without_provenance_mut(2);

thread_local! {
    static HELPERS: Cell<Vec<Arc<Mailbox>>> = const { Cell::new(Vec::new()) };
}

impl Executor for Rayon {
    fn workers(&self) -> usize {
        rayon::current_num_threads()
    }

    fn run(&self, workers: usize, work: Work) {
        // A panic that left a helper would abort the process, or leave its mailbox busy for good.
        let panics = Mutex::new(Vec::new());
        let caught: Work = &|worker| {
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(worker))) {
                panics.lock().unwrap_or_else(PoisonError::into_inner).push(panic);
            }
        };
        let mut offers = Offers(HELPERS.try_with(Cell::take).unwrap_or_default());
        let helpers = workers.saturating_sub(1);
        offers.0.resize_with(offers.0.len().max(helpers), Arc::default);
        let offer = (&raw const caught).cast_mut().cast();
        for (mailbox, worker) in offers.0[..helpers].iter().zip(1..) {
            if mailbox.0.swap(offer, AcqRel) == ABSENT {
                let mailbox = Arc::clone(mailbox);
                let caller = Core::current();
                rayon::spawn(move || {
                    caller.leave();
                    mailbox.help(worker);
                });
            }
        }
        work(0);
        drop(offers);
        if let Some(panic) = panics.into_inner().unwrap_or_else(PoisonError::into_inner).pop() {
            resume_unwind(panic);
        }
    }
}

impl Mailbox {
    fn help(&self, worker: usize) {
        let mut idle_since = Instant::now();
        loop {
            let state = self.0.load(Relaxed);
            let replace = |next| self.0.compare_exchange(state, next, Acquire, Relaxed);
            if state != IDLE {
                // The offer that was loaded may have given way to another at the same address.
                if let Ok(offer) = replace(BUSY) {
                    // SAFETY: `Offers` keeps the caller, who borrows the work, from returning while
                    // the state is busy.
                    let work = unsafe { *offer };
                    work(worker);
                    self.0.store(IDLE, Release);
                    idle_since = Instant::now();
                }
            } else if idle_since.elapsed() > LINGER && replace(ABSENT).is_ok() {
                return;
            } else {
                wait_a_little(idle_since);
            }
        }
    }
}

/// Spins at first. After that, the thread that is waited for may need this very core.
pub(crate) fn wait_a_little(since: Instant) {
    if since.elapsed() < SPIN { std::hint::spin_loop() } else { std::thread::yield_now() }
}

/// A caller's mailboxes during a run. Dropping it, in a panic too, withdraws the offers that no
/// helper took and waits for those that one did.
struct Offers(Vec<Arc<Mailbox>>);

impl Drop for Offers {
    fn drop(&mut self) {
        let since = Instant::now();
        for mailbox in &self.0 {
            loop {
                match mailbox.0.load(Acquire) {
                    ABSENT | IDLE => break,
                    BUSY => wait_a_little(since),
                    offer => drop(mailbox.0.compare_exchange(offer, IDLE, Relaxed, Relaxed)),
                }
            }
        }
        let _ = HELPERS.try_with(|helpers| helpers.set(std::mem::take(&mut self.0)));
    }
}
