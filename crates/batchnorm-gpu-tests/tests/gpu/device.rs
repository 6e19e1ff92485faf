//! Memory, streams and graphs, as a caller would make them.

use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::Mutex;

use batchnorm::gpu::{DeviceBuffer, Gpu};
use batchnorm::{Device, Stream};
use batchnorm_testkit::{Allocation, Memory};
use cudarc::driver::{result, sys};

/// The largest buffers that a queue keeps for its next calls.
const MOST_KEPT_BYTES: usize = 1 << 20;

/// A stream that does not wait for the default stream, so that work on the wrong one shows.
#[derive(Debug)]
pub(crate) struct Queue {
    gpu: &'static Gpu,
    raw: sys::CUstream,
    /// Idle buffers, by their size. Allocating and freeing would stop every other thread's calls.
    idle: Mutex<HashMap<usize, Vec<DeviceBuffer<u8>>>>,
}

// SAFETY: the driver lets threads share a stream.
unsafe impl Sync for Queue {}

impl Queue {
    pub(crate) fn new(gpu: &'static Gpu) -> Self {
        let _current = gpu.enter().unwrap();
        let raw = result::stream::create(result::stream::StreamKind::NonBlocking).unwrap();
        Self { gpu, raw, idle: Mutex::default() }
    }

    /// The graph of what `work` queues here. A call that allocates or waits fails in it.
    pub(crate) fn capture(&self, work: impl FnOnce()) -> Graph {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let (_current, mut executable) = (self.gpu.enter().unwrap(), null_mut());
        // SAFETY: the stream is live, and the graph is used only while it is.
        unsafe {
            result::stream::begin_capture(self.raw, mode).unwrap();
            work();
            let graph = result::stream::end_capture(self.raw).unwrap();
            sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result().unwrap();
            result::graph::destroy(graph).unwrap();
        }
        Graph(executable)
    }

    pub(crate) fn replay(&self, graph: &Graph) {
        let _current = self.gpu.enter().unwrap();
        // SAFETY: both are live, and the tests keep the graph's memory until they have waited.
        unsafe { result::graph::launch(graph.0, self.raw) }.unwrap();
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let _current = self.gpu.enter();
        // SAFETY: it is ours, and the driver lets its work finish.
        let _ = unsafe { result::stream::destroy(self.raw) };
    }
}

pub(crate) struct Graph(sys::CUgraphExec);

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver lets its replays finish.
        let _ = unsafe { result::graph::exec_destroy(self.0) };
    }
}

impl Memory for Queue {
    fn device(&self) -> Device {
        self.gpu.device()
    }

    fn stream(&self) -> Stream {
        // SAFETY: the tests wait for their calls before they drop the queue.
        unsafe { Stream::from_raw(self.raw.cast()) }
    }

    fn allocate(&self, bytes: usize) -> Box<dyn Allocation + '_> {
        let idle = self.idle.lock().unwrap().get_mut(&bytes).and_then(Vec::pop);
        let buffer = idle.unwrap_or_else(|| self.gpu.zeros(bytes.max(1)).unwrap());
        Box::new(Bytes { queue: self, address: buffer.address(), len: bytes, buffer: Some(buffer) })
    }
}

struct Bytes<'a> {
    queue: &'a Queue,
    address: *mut u8,
    len: usize,
    buffer: Option<DeviceBuffer<u8>>,
}

impl Drop for Bytes<'_> {
    fn drop(&mut self) {
        if self.len <= MOST_KEPT_BYTES {
            self.queue.idle.lock().unwrap().entry(self.len).or_default().extend(self.buffer.take());
        }
    }
}

// SAFETY: the buffer owns its bytes, and the driver aligns them to 256.
unsafe impl Allocation for Bytes<'_> {
    fn address(&self) -> *mut u8 {
        self.address
    }

    fn upload(&mut self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len);
        let _current = self.queue.gpu.enter().unwrap();
        // SAFETY: the range was just checked.
        unsafe { result::memcpy_htod_sync(self.address() as u64 + offset as u64, bytes) }.unwrap();
        self.queue.gpu.synchronize().unwrap();
    }

    fn download(&self, offset: usize, bytes: &mut [u8]) {
        assert!(offset + bytes.len() <= self.len);
        let _current = self.queue.gpu.enter().unwrap();
        self.queue.gpu.synchronize().unwrap();
        // SAFETY: the range was just checked.
        unsafe { result::memcpy_dtoh_sync(bytes, self.address() as u64 + offset as u64) }.unwrap();
    }
}
