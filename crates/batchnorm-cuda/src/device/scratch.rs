//! Device scratch for callers who lend none.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, PoisonError};

use batchnorm_core::{BufferMut, Cache, Error, Result, Scalar, Stream};
use cudarc::driver::sys::{CUstream, CUstreamCaptureStatus};

use super::context::Context;
use super::driver::NAME;

/// The streams of a GPU that keep scratch. Making room for one more waits for the GPU.
const MOST_STREAMS: NonZeroUsize = NonZeroUsize::new(256).unwrap();

/// Scratch grows in steps of this. A larger step wastes memory; a smaller one grows more often.
const GRANULE: usize = 1 << 20;

/// Each stream's idle scratch, by the stream's ID, which unlike its handle is never used again.
/// A stream runs its work in order, so it can reuse scratch without waiting. It has more than one
/// piece only if threads have used it at the same time.
#[derive(Debug)]
pub(crate) struct ScratchPool(Cache<u64, Arc<Mutex<Vec<Piece>>>>);

impl Default for ScratchPool {
    fn default() -> Self {
        Self(Cache::new(MOST_STREAMS))
    }
}

struct Piece {
    context: &'static Context,
    address: u64,
    bytes: usize,
}

impl Piece {
    /// Replaces its memory with `bytes` of it: in the order of `stream`, or else after waiting.
    fn resize(&mut self, bytes: usize, stream: CUstream) -> Result<()> {
        let Context { api, has_pools, .. } = *self.context;
        self.bytes = 0;
        match std::mem::take(&mut self.address) {
            address @ 1.. if has_pools => {
                // SAFETY: only this stream has used the memory.
                api.check("freeing scratch", unsafe { api.cuMemFreeAsync(address, stream) })?;
            }
            address => self.context.free(address),
        }
        if bytes > 0 {
            let mut address = 0;
            // SAFETY: `Stream` promises a live stream, and scratch may hold anything.
            api.check_allocation(bytes, unsafe {
                match has_pools {
                    true => api.cuMemAllocAsync(&mut address, bytes, stream),
                    false => api.cuMemAlloc_v2(&mut address, bytes),
                }
            })?;
            (self.address, self.bytes) = (address, bytes);
        }
        Ok(())
    }

    fn lend(&mut self) -> BufferMut<'_> {
        let address = std::ptr::with_exposed_provenance_mut(self.address as usize);
        // SAFETY: the piece owns these bytes, and kernels write scratch before they read it.
        unsafe { BufferMut::from_raw_parts(address, self.bytes, Scalar::U8, self.context.device) }
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        self.context.free(self.address);
    }
}

impl ScratchPool {
    /// See [`Gpu::with_scratch`](crate::Gpu::with_scratch).
    pub(crate) fn lend(
        &self,
        context: &'static Context,
        stream: Stream,
        bytes: usize,
        work: impl FnOnce(BufferMut) -> Result<()>,
    ) -> Result<()> {
        let mut fresh = Piece { context, address: 0, bytes: 0 };
        if bytes == 0 {
            return work(fresh.lend());
        }
        let (_current, stream) = (context.enter()?, stream.as_raw().cast());
        let (api, asking) = (context.api, "asking about the stream");
        let mut capture = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: `Stream` promises a live stream.
        api.check(asking, unsafe { api.cuStreamIsCapturing(stream, &mut capture) })?;
        if capture != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            if !context.has_pools {
                let message = "a graph on this GPU cannot allocate: lend scratch to `Plan::run`";
                return Err(Error::Backend { backend: NAME, message: message.into() });
            }
            fresh.resize(bytes, stream)?;
            let outcome = work(fresh.lend());
            return outcome.and(fresh.resize(0, stream));
        }

        let mut id = 0;
        // SAFETY: as above.
        api.check(asking, unsafe { api.cuStreamGetId(stream, &mut id) })?;
        let pieces = self.0.get_or_try_insert(&id, || Ok::<_, Error>(Arc::default()))?;
        let idle = || pieces.lock().unwrap_or_else(PoisonError::into_inner);
        let mut piece = idle().pop().unwrap_or(fresh);
        if piece.bytes < bytes {
            piece.resize(bytes.checked_next_multiple_of(GRANULE).unwrap_or(bytes), stream)?;
        }
        let outcome = work(piece.lend());
        idle().push(piece);
        outcome
    }
}
