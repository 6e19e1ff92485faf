//! Host scratch for callers who lend none.

use std::cell::Cell;

use batchnorm_core::{BufferMut, Result, try_zeros};

thread_local! {
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Lends `work` at least `bytes` of this thread's scratch, which is kept for the next call.
///
/// The buffer is taken out meanwhile, so a call that starts on this thread during `work` (a thread
/// pool can do that) gets one of its own.
#[inline]
pub(crate) fn with_host(bytes: usize, work: impl FnOnce(BufferMut) -> Result<()>) -> Result<()> {
    // While a thread exits its buffer may be gone already; then this call has a temporary one.
    let mut scratch = SPARE.try_with(Cell::take).unwrap_or_default();
    if scratch.len() < bytes {
        drop(scratch);
        scratch = try_zeros(bytes)?;
    }
    let result = work((&mut scratch).into());
    let _ = SPARE.try_with(|spare| spare.set(scratch));
    result
}
