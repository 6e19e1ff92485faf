//! How many threads oneDNN runs on.
//!
//! A primitive divides its work when it is made, and its threads wait for each other. If OpenMP
//! then grants fewer, part of the output is never written or the call never returns. So the count
//! is part of each key, and is held fixed while a primitive is made or run.

use std::ffi::{CStr, c_int, c_void};
use std::num::NonZeroUsize;
use std::sync::LazyLock;

use batchnorm_core::Result;
use batchnorm_onednn_sys as sys;

use crate::ffi::{failure, version};

type Get = extern "C" fn() -> c_int;
type Set = extern "C" fn(c_int);

/// The OpenMP runtime that oneDNN brought along. Its settings belong to the calling thread.
struct OpenMp {
    in_parallel: Get,
    /// At 0, every parallel region gets one thread.
    max_active_levels: Get,
    thread_limit: Get,
    max_threads: Get,
    set_threads: Set,
    dynamic: Get,
    set_dynamic: Set,
}

static OPENMP: LazyLock<Option<OpenMp>> = LazyLock::new(|| {
    if version().cpu_runtime != sys::DNNL_RUNTIME_OMP {
        return None;
    }
    // SAFETY: the OpenMP standard gives these functions these signatures.
    let get = |name| symbol(name).map(|it| unsafe { std::mem::transmute::<_, Get>(it) });
    // SAFETY: likewise.
    let set = |name| symbol(name).map(|it| unsafe { std::mem::transmute::<_, Set>(it) });
    Some(OpenMp {
        in_parallel: get(c"omp_in_parallel")?,
        max_active_levels: get(c"omp_get_max_active_levels")?,
        thread_limit: get(c"omp_get_thread_limit")?,
        max_threads: get(c"omp_get_max_threads")?,
        set_threads: set(c"omp_set_num_threads")?,
        dynamic: get(c"omp_get_dynamic")?,
        set_dynamic: set(c"omp_set_dynamic")?,
    })
});

/// Looks a function up instead of linking it, because GNU's, LLVM's or Intel's runtime may have it.
fn symbol(name: &CStr) -> Option<*mut c_void> {
    #[cfg(unix)]
    // SAFETY: the name is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    #[cfg(not(unix))]
    let (address, _) = (std::ptr::null_mut::<c_void>(), name);
    (!address.is_null()).then_some(address)
}

/// The threads that a call from this thread can have: those `wanted`, or else the runtime's default.
#[inline]
pub(crate) fn available(wanted: Option<NonZeroUsize>) -> usize {
    static FIXED: LazyLock<usize> = LazyLock::new(|| match version().cpu_runtime {
        sys::DNNL_RUNTIME_SEQ => 1,
        _ => std::thread::available_parallelism().map_or(1, usize::from),
    });
    match &*OPENMP {
        // oneDNN does not nest parallel regions.
        Some(omp) if (omp.in_parallel)() != 0 || (omp.max_active_levels)() == 0 => 1,
        Some(omp) => wanted
            .map_or_else(|| (omp.max_threads)() as usize, usize::from)
            .min((omp.thread_limit)() as usize),
        None => *FIXED,
    }
}

/// Holds this thread's OpenMP thread count fixed, and puts the caller's settings back on drop.
pub(crate) struct FixedThreads {
    /// The caller's thread count and whether it was dynamic, if they had to change.
    previous: Option<(&'static OpenMp, c_int, c_int)>,
}

impl FixedThreads {
    #[inline]
    pub(crate) fn hold(threads: usize) -> Result<Self> {
        let granted = available(NonZeroUsize::new(threads));
        if granted != threads {
            return Err(failure(format!(
                "the plan is for {threads} threads, but this thread can have {granted}: \
                 plan inside the parallel region that runs it"
            )));
        }
        let settings = OPENMP.as_ref().map(|omp| (omp, (omp.max_threads)(), (omp.dynamic)()));
        let previous = settings.filter(|&(_, size, dynamic)| (size, dynamic) != (threads as _, 0));
        if let Some((omp, ..)) = previous {
            (omp.set_threads)(threads as c_int);
            (omp.set_dynamic)(0);
        }
        Ok(Self { previous })
    }
}

impl Drop for FixedThreads {
    #[inline]
    fn drop(&mut self) {
        if let Some((omp, size, dynamic)) = self.previous {
            (omp.set_threads)(size);
            (omp.set_dynamic)(dynamic);
        }
    }
}
