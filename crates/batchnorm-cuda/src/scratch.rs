//! Device scratch for callers who lend none.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, PoisonError};

use batchnorm_core::{BufferMut, Cache, Error, Result, Scalar, Stream};
use cudarc::driver::{result, sys};

use crate::gpu::{allocation_failure, failure};
use crate::{Gpu, NAME};

/// The streams of a GPU that keep scratch. Making room for one more waits for the GPU.
const MOST_STREAMS: NonZeroUsize = NonZeroUsize::new(256).unwrap();

/// Scratch grows in steps of this. A larger step wastes memory; a smaller one grows more often.
const GRANULE: usize = 1 << 20;

/// Each stream's idle scratch, by the stream's ID, which unlike its handle is never used again.
/// A stream runs its work in order, so it can reuse scratch without waiting. It has more than one
/// block only if threads have used it at the same time.
#[derive(Debug)]
pub(crate) struct Shelves(Cache<u64, Arc<Mutex<Vec<Block>>>>);

impl Default for Shelves {
    fn default() -> Self {
        Self(Cache::new(MOST_STREAMS))
    }
}

struct Block {
    gpu: &'static Gpu,
    address: sys::CUdeviceptr,
    bytes: usize,
}

impl Block {
    /// Replaces its memory with `bytes` of it: in the order of `stream`, or else after waiting.
    fn resize(&mut self, bytes: usize, stream: sys::CUstream) -> Result<()> {
        self.bytes = 0;
        match std::mem::take(&mut self.address) {
            address @ 1.. if self.gpu.has_pools => {
                // SAFETY: only this stream has used the memory.
                let freed = unsafe { result::free_async(address, stream) };
                freed.map_err(failure("freeing scratch"))?;
            }
            address => self.gpu.free(address),
        }
        if bytes > 0 {
            // SAFETY: `Stream` promises a live stream, and scratch may hold anything.
            let address = unsafe {
                match self.gpu.has_pools {
                    true => result::malloc_async(stream, bytes),
                    false => result::malloc_sync(bytes),
                }
            };
            (self.address, self.bytes) = (address.map_err(allocation_failure(bytes))?, bytes);
        }
        Ok(())
    }

    fn lend(&mut self) -> BufferMut<'_> {
        let address = std::ptr::with_exposed_provenance_mut(self.address as usize);
        // SAFETY: the block owns these bytes, and kernels write scratch before they read it.
        unsafe { BufferMut::from_raw_parts(address, self.bytes, Scalar::U8, self.gpu.device()) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.gpu.free(self.address);
    }
}

impl Gpu {
    /// Lends `work` at least `bytes` of scratch, for work that it queues on `stream`.
    ///
    /// The scratch is kept for the stream's next call, which so neither allocates nor waits. While
    /// the stream is being captured, the graph gets memory of its own instead, so that it can be
    /// replayed on any stream, beside other calls.
    pub fn with_scratch(
        &'static self,
        stream: Stream,
        bytes: usize,
        work: impl FnOnce(BufferMut) -> Result<()>,
    ) -> Result<()> {
        let mut fresh = Block { gpu: self, address: 0, bytes: 0 };
        if bytes == 0 {
            return work(fresh.lend());
        }
        let (_current, stream) = (self.enter()?, stream.as_raw().cast());
        let failed = failure("asking about the stream");
        // SAFETY: `Stream` promises a live stream.
        let capture = unsafe { result::stream::is_capturing(stream) }.map_err(&failed)?;
        if capture != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            if !self.has_pools {
                let message = "a graph on this GPU cannot allocate: lend scratch to `Plan::run`";
                return Err(Error::Backend { backend: NAME, message: message.into() });
            }
            fresh.resize(bytes, stream)?;
            let outcome = work(fresh.lend());
            return outcome.and(fresh.resize(0, stream));
        }

        let mut id = 0;
        // SAFETY: as above.
        unsafe { sys::cuStreamGetId(stream, &mut id) }.result().map_err(failed)?;
        let shelf = self.shelves.0.get_or_try_insert(&id, || Ok::<_, Error>(Arc::default()))?;
        let idle = || shelf.lock().unwrap_or_else(PoisonError::into_inner);
        let mut block = idle().pop().unwrap_or(fresh);
        if block.bytes < bytes {
            block.resize(bytes.checked_next_multiple_of(GRANULE).unwrap_or(bytes), stream)?;
        }
        let outcome = work(block.lend());
        idle().push(block);
        outcome
    }
}
