//! Atomics, and waiting for another thread.

pub(super) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::time::{Duration, Instant};

/// How long a waiting thread spins before it starts to offer its core. Each offer is a system call,
/// which delays noticing that the wait is over.
const SPIN: Duration = Duration::from_micros(10);

/// How long a rayon thread waits for more work. It bridges a large call's forks and back-to-back
/// calls, and holds up other users of the pool for as long.
const LINGER: Duration = Duration::from_micros(60);

/// A wait, which starts with its first pause.
#[derive(Default)]
pub(super) struct Wait(Option<Instant>);

impl Wait {
    /// Spins at first. After that, the thread that is waited for may need this very core.
    pub(super) fn pause(&mut self) {
        match self.0.get_or_insert_with(Instant::now).elapsed() < SPIN {
            true => std::hint::spin_loop(),
            false => std::thread::yield_now(),
        }
    }

    pub(super) fn has_lingered(&self) -> bool {
        self.0.is_some_and(|since| since.elapsed() > LINGER)
    }
}
