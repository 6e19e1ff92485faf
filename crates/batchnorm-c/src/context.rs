//! Contexts, and the host's threads.

use std::ffi::{CStr, c_char, c_void};

use batchnorm::{Executor, Native};

use crate::Status;
use crate::error::guard;
use crate::loans::required;

/// The backends to run on, and a cache of their plans. Threads can share one.
#[derive(Debug)]
pub struct Context(pub(crate) batchnorm::Context);

/// One worker's share of a call.
pub type Work = unsafe extern "C" fn(job: *const c_void, worker: usize);

/// The host's threads, which the native CPU backend then uses in place of its own. The functions are
/// called on whichever threads use the context, and must not throw.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ThreadPool {
    /// The first argument of both functions. It must outlive the context.
    pub state: *mut c_void,
    /// How many threads can work at once. Every call asks, so it must be cheap.
    pub workers: Option<unsafe extern "C" fn(state: *mut c_void) -> usize>,
    /// Calls `work(job, worker)` once for each worker from 0 to `workers - 1`, at once or one after
    /// another, and returns when all of those calls have.
    pub run: Option<
        unsafe extern "C" fn(state: *mut c_void, workers: usize, work: Work, job: *const c_void),
    >,
}

/// A [`ThreadPool`] that has both functions.
#[derive(Debug)]
struct HostThreads {
    state: *mut c_void,
    workers: unsafe extern "C" fn(*mut c_void) -> usize,
    run: unsafe extern "C" fn(*mut c_void, usize, Work, *const c_void),
}

// SAFETY: the host promises that any thread may call the pool.
unsafe impl Send for HostThreads {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostThreads {}

impl Executor for HostThreads {
    fn workers(&self) -> usize {
        // SAFETY: the host promises that the pool outlives the context.
        unsafe { (self.workers)(self.state) }.max(1)
    }

    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
        unsafe extern "C" fn run_worker(job: *const c_void, worker: usize) {
            // SAFETY: the host hands back the job below before its `run` returns. An executor's
            // work never unwinds.
            unsafe { (*job.cast::<&(dyn Fn(usize) + Sync)>())(worker) }
        }
        // SAFETY: as in `workers`.
        unsafe { (self.run)(self.state, workers, run_worker, (&raw const work).cast()) }
    }
}

/// Makes a context, and stores it in `*context`.
///
/// `backend` is NULL to let the library choose for each call, or else the only one to use: "native",
/// "onednn", "cuda" or "cudnn". `pool` is NULL for the library's own threads, and is copied.
///
/// # Safety
///
/// Each pointer is NULL or valid, and the pool does what its fields say.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchnorm_context_create(
    backend: *const c_char,
    pool: *const ThreadPool,
    context: *mut *mut Context,
) -> Status {
    guard(|| {
        let place = required("context", std::ptr::NonNull::new(context))?;
        let mut builder = batchnorm::Context::builder();
        if !backend.is_null() {
            // SAFETY: the caller promises a string.
            builder = builder.only(unsafe { CStr::from_ptr(backend) }.to_string_lossy());
        }
        // SAFETY: the caller promises a pool.
        if let Some(&ThreadPool { state, workers, run }) = unsafe { pool.as_ref() } {
            let (workers, run) = (required("pool.workers", workers)?, required("pool.run", run)?);
            let threads = HostThreads { state, workers, run };
            builder = builder.backend(Native::from_env()?.with_executor(threads));
        }
        let context = Box::new(Context(builder.build()?));
        // SAFETY: the caller promises room for a pointer.
        unsafe { place.write(Box::into_raw(context)) };
        Ok(())
    })
}

/// Frees a context. NULL is ignored.
///
/// # Safety
///
/// It comes from `batchnorm_context_create`, and no call uses it now or later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchnorm_context_destroy(context: *mut Context) {
    if !context.is_null() {
        let _ = guard(|| {
            // SAFETY: the caller gives back the box of `batchnorm_context_create`.
            drop(unsafe { Box::from_raw(context) });
            Ok(())
        });
    }
}
