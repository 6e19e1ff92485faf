//! Running our kernels on candle's threads.

use std::sync::LazyLock;

use batchnorm::{Context, Executor, Native};
use candle_core::Result;
use candle_core::utils::barrier_pool;

use crate::memory::wrap;

/// The pool of candle's elementwise ops. Its threads spin after each one, and backward has one just
/// before every layer, so a second pool would get no core.
#[derive(Debug)]
struct CandleThreads;

impl Executor for CandleThreads {
    fn workers(&self) -> usize {
        barrier_pool().n_workers() + 1
    }

    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
        // The calling thread comes last in candle's order, and always starts first.
        let caller = barrier_pool().n_workers();
        barrier_pool().execute(|thread| {
            if caller - thread < workers {
                work(caller - thread);
            }
        });
    }
}

/// The context that the program has installed, or else one on candle's threads.
pub(crate) fn context() -> Result<&'static Context> {
    static OWN: LazyLock<batchnorm::Result<Context>> = LazyLock::new(|| {
        Context::builder().backend(Native::from_env()?.with_executor(CandleThreads)).build()
    });
    Context::installed().map_or_else(|| wrap(OWN.as_ref().map_err(Clone::clone)), Ok)
}
