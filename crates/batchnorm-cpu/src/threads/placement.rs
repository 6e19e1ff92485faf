//! Getting a helper off its caller's core.
//!
//! Linux can wake a thread on the core of the thread that woke it, though others are idle, and take
//! many milliseconds to part them. A call is over long before that.

/// The core that a thread was on.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Core(#[cfg(target_os = "linux")] libc::c_int);

#[cfg(target_os = "linux")]
impl Core {
    pub(super) fn current() -> Self {
        // SAFETY: it has no preconditions.
        Self(unsafe { libc::sched_getcpu() })
    }

    /// Moves this thread elsewhere, if it is on that core and may. Its affinity ends as it was.
    pub(super) fn leave(self) {
        if self != Self::current() || !(0..libc::CPU_SETSIZE).contains(&self.0) {
            return;
        }
        let size = size_of::<libc::cpu_set_t>();
        // SAFETY: zeros are an empty set, the sets have the size given, and the core is within them.
        unsafe {
            let mut allowed: libc::cpu_set_t = std::mem::zeroed();
            if libc::sched_getaffinity(0, size, &mut allowed) == 0 {
                let mut others = allowed;
                libc::CPU_CLR(self.0 as usize, &mut others);
                if libc::sched_setaffinity(0, size, &others) == 0 {
                    libc::sched_setaffinity(0, size, &allowed);
                }
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
impl Core {
    pub(super) fn current() -> Self {
        Self()
    }

    pub(super) fn leave(self) {}
}
