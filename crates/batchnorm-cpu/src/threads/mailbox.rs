//! Offering borrowed work to threads that may arrive late, or never.

use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::sync::{AtomicPtr, Wait};

type Work<'a> = &'a (dyn Fn(usize) + Sync);

/// There is no helper.
const ABSENT: *mut Work = null_mut();
/// A helper is waiting, or is on its way.
const IDLE: *mut Work = without_provenance_mut(1);
/// The helper has taken the offer and is working.
const BUSY: *mut Work = without_provenance_mut(2);

/// What a caller and one of its helpers share: one of three states, or the work on offer.
#[repr(align(128))]
struct Mailbox(AtomicPtr<Work<'static>>);

/// One caller's mailboxes, for its workers from 1 on.
#[derive(Default)]
pub(super) struct Mailboxes(Vec<Arc<Mailbox>>);

impl Mailboxes {
    /// Does worker 0's work, and offers the other workers' meanwhile. `spawn` starts a missing helper.
    pub(super) fn run(&mut self, workers: usize, work: Work, spawn: impl Fn(Helper)) {
        let helpers = workers.saturating_sub(1);
        self.0.resize_with(self.0.len().max(helpers), || Arc::new(Mailbox(AtomicPtr::new(ABSENT))));
        let offers = Offers(&self.0[..helpers]);
        let offer = (&raw const work).cast_mut().cast();
        for (mailbox, worker) in offers.0.iter().zip(1..) {
            if mailbox.0.swap(offer, AcqRel) == ABSENT {
                spawn(Helper { mailbox: Arc::clone(mailbox), worker });
            }
        }
        work(0);
    }
}

/// The other end of a mailbox.
pub(super) struct Helper {
    mailbox: Arc<Mailbox>,
    worker: usize,
}

impl Helper {
    /// Takes offers, until none has come for a while.
    pub(super) fn help(self) {
        let (mailbox, mut idle) = (&self.mailbox.0, Wait::default());
        loop {
            let state = mailbox.load(Relaxed);
            let replace = |next| mailbox.compare_exchange(state, next, Acquire, Relaxed);
            if state != IDLE {
                // The offer that was loaded may have given way to another at the same address.
                if let Ok(offer) = replace(BUSY) {
                    // SAFETY: `Offers` keeps the caller, who borrows the work, from returning while
                    // the state is busy.
                    let work = unsafe { *offer };
                    work(self.worker);
                    mailbox.store(IDLE, Release);
                    idle = Wait::default();
                }
            } else if idle.has_lingered() && replace(ABSENT).is_ok() {
                return;
            } else {
                idle.pause();
            }
        }
    }
}

/// Dropping it, in a panic too, withdraws the offers that no helper took and waits for those that
/// one did.
struct Offers<'a>(&'a [Arc<Mailbox>]);

impl Drop for Offers<'_> {
    fn drop(&mut self) {
        let mut wait = Wait::default();
        for mailbox in self.0 {
            loop {
                match mailbox.0.load(Acquire) {
                    ABSENT | IDLE => break,
                    BUSY => wait.pause(),
                    offer => drop(mailbox.0.compare_exchange(offer, IDLE, Relaxed, Relaxed)),
                }
            }
        }
    }
}
