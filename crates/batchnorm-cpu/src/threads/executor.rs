//! The threads that kernels run on.

use std::fmt::Debug;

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
    /// started. So once one call has returned, those can be left out. `work` never unwinds, so it
    /// can be called from C.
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
