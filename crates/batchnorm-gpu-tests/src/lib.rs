//! An emulated GPU, and the choice between it and a real one.
//!
//! The emulator stands in for NVIDIA's shared libraries, so all of our own code runs as it ships:
//! the driver calls, the launch planner and the kernel's source. It checks what can be known
//! without a GPU: values, bounds, alignment, barriers, contexts, graph capture, and cuDNN's
//! documented rules. It cannot check memory ordering, inline PTX, cuDNN's own kernels or speed.

#[cfg(emulator)]
mod emulator;

use std::cell::RefCell;
use std::io::Write;
use std::sync::OnceLock;

/// What a process's GPU calls run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    /// The emulator, which has two small GPUs. The second lacks what a real one may.
    Emulated,
    /// NVIDIA's own libraries, because `BATCHNORM_TEST_GPU` is set.
    Real,
}

impl Machine {
    /// Sets this process's machine up, before any GPU call. If there is none, it says that the test
    /// is skipped, and why.
    pub fn get() -> Option<Self> {
        static MACHINE: OnceLock<Option<Machine>> = OnceLock::new();
        let machine = *MACHINE.get_or_init(|| {
            if batchnorm_core::setting("BATCHNORM_TEST_GPU").is_some() {
                return Some(Self::Real);
            }
            #[cfg(emulator)]
            emulator::install();
            cfg!(emulator).then_some(Self::Emulated)
        });
        if machine.is_none() {
            skip("the emulator needs GNU/Linux and a C++ compiler");
        }
        machine
    }
}

/// Says that this thread's test is skipped, past the capture of its output.
pub fn skip(why: &str) {
    let thread = std::thread::current();
    let _ = writeln!(std::io::stderr(), "skipped {}: {why}", thread.name().unwrap_or("a test"));
}

/// The names of the emulated libraries' functions that this thread calls during `work`.
pub fn library_calls(work: impl FnOnce()) -> Vec<&'static str> {
    CALLS.set(Some(Vec::new()));
    work();
    CALLS.take().unwrap_or_default()
}

thread_local! {
    static CALLS: RefCell<Option<Vec<&'static str>>> = const { RefCell::new(None) };
}
