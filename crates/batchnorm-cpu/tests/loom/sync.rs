//! What `src/threads/sync.rs` has, from loom.

pub(crate) use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

/// Counts pauses in place of time.
#[derive(Default)]
pub(crate) struct Wait(usize);

impl Wait {
    pub(crate) fn pause(&mut self) {
        self.0 += 1;
        loom::thread::yield_now();
    }

    pub(crate) fn has_lingered(&self) -> bool {
        self.0 > 0
    }
}
