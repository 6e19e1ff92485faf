//! The emulated GPUs' memory, streams and contexts.

use std::alloc::{self, Layout};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use cudarc::driver::sys::CUcontext;
use cudarc::driver::sys::CUresult::{self, *};

use super::require;

pub(super) const GPUS: usize = 2;

/// The GPU that lacks what real ones may: it is newer than NVRTC, it has no memory pools, and
/// cuDNN has no persistent kernels for it.
pub(super) const AWKWARD_GPU: usize = 1;

pub(super) fn capability(gpu: usize) -> u32 {
    if gpu == AWKWARD_GPU { 120 } else { 90 }
}

/// Something that a stream does, once or at each replay of a graph.
pub(super) type Work = Arc<dyn Fn(&State) -> Result<(), CUresult> + Send + Sync>;

pub(super) struct State {
    /// Each allocation's end and GPU, by its start.
    pub(super) allocations: BTreeMap<u64, (u64, usize)>,
    /// By handle, which is also the ID.
    pub(super) streams: BTreeMap<usize, Stream>,
    pub(super) handles_made: usize,
}

pub(super) struct Stream {
    pub(super) gpu: usize,
    pub(super) captured: Option<Vec<Work>>,
}

pub(super) fn state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> = Mutex::new(State {
        allocations: BTreeMap::new(),
        streams: BTreeMap::new(),
        handles_made: 16,
    });
    STATE.lock().expect("no emulated call panics")
}

/// A context's handle is its address.
pub(super) struct Context {
    pub(super) gpu: usize,
    /// How many multiprocessors it has, if it is a green context.
    pub(super) green: Option<u32>,
}

pub(super) static PRIMARY: [Context; GPUS] =
    [Context { gpu: 0, green: None }, Context { gpu: 1, green: None }];

impl Context {
    pub(super) fn handle(&'static self) -> CUcontext {
        std::ptr::from_ref(self).cast_mut().cast()
    }
}

thread_local! {
    /// The contexts that this thread has pushed.
    pub(super) static CONTEXTS: RefCell<Vec<&'static Context>> = const { RefCell::new(Vec::new()) };
    /// How many captures this thread has open.
    pub(super) static CAPTURES: RefCell<usize> = const { RefCell::new(0) };
}

/// This thread's current context.
pub(super) fn context() -> Result<&'static Context, CUresult> {
    let context = CONTEXTS.with_borrow(|stack| stack.last().copied());
    require(context.is_some(), CUDA_ERROR_INVALID_CONTEXT, "it needs a current context")?;
    Ok(context.unwrap_or(&PRIMARY[0]))
}

/// Its GPU.
pub(super) fn current() -> Result<usize, CUresult> {
    Ok(context()?.gpu)
}

/// For the calls that allocate or wait.
pub(super) fn outside_capture() -> Result<usize, CUresult> {
    let open = CAPTURES.with_borrow(|&open| open > 0);
    require(!open, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a capturing thread must not do this")?;
    current()
}

fn layout(bytes: u64) -> Layout {
    Layout::from_size_align(bytes as usize, 256).expect("a size that `allocate` took")
}

impl State {
    pub(super) fn allocate(&mut self, bytes: usize) -> Result<u64, CUresult> {
        const MEMORY_BYTES: usize = 16 << 30;
        let gpu = current()?;
        require(bytes > 0, CUDA_ERROR_INVALID_VALUE, "an allocation must not be empty")?;
        if bytes > MEMORY_BYTES {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        // SAFETY: the size is not zero, and the new memory is filled with NaN only if there is
        // some.
        let start = unsafe {
            let start = alloc::alloc(layout(bytes as u64));
            assert!(!start.is_null());
            start.write_bytes(0xff, bytes);
            start as u64
        };
        self.allocations.insert(start, (start + bytes as u64, gpu));
        Ok(start)
    }

    pub(super) fn free(&mut self, start: u64) -> Result<(), CUresult> {
        let (end, _) = self.allocations.remove(&start).expect("only allocations are freed, once");
        // SAFETY: `allocate` made it with this layout.
        unsafe { alloc::dealloc(start as *mut u8, layout(end - start)) };
        Ok(())
    }

    /// The pointer to `bytes` of device memory.
    pub(super) fn memory(&self, address: u64, bytes: usize) -> Result<*mut u8, CUresult> {
        let holder = self.allocations.range(..=address).next_back();
        let inside = holder.is_some_and(|(_, &(end, _))| address + bytes as u64 <= end);
        require(inside, CUDA_ERROR_INVALID_VALUE, "device memory must lie in an allocation")?;
        Ok(address as *mut u8)
    }

    /// What a stream of the current context has captured, if it is capturing. Null is the default
    /// stream, which cannot.
    pub(super) fn capture(&mut self, stream: usize) -> Result<Option<&mut Vec<Work>>, CUresult> {
        let (gpu, found) = (current()?, self.streams.get_mut(&stream));
        let ours = stream == 0 || found.as_ref().is_some_and(|stream| stream.gpu == gpu);
        require(ours, CUDA_ERROR_INVALID_HANDLE, "the stream must be of the current context")?;
        Ok(found.and_then(|stream| stream.captured.as_mut()))
    }
}

pub(super) fn enqueue(
    stream: usize,
    work: impl Fn(&State) -> Result<(), CUresult> + Send + Sync + 'static,
) -> Result<(), CUresult> {
    let mut state = state();
    let Some(graph) = state.capture(stream)? else { return work(&state) };
    graph.push(Arc::new(work));
    Ok(())
}
