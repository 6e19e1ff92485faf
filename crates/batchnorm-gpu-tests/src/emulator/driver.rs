//! The driver's functions.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::time::Instant;

use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::sys::{self, CUcontext, CUdeviceptr, CUevent, CUfunction, CUgraph};
use cudarc::driver::sys::{CUgraphExec, CUmodule, CUstream, CUstreamCaptureStatus};

use super::kernel::{self, Function, Launch, Residency};
use super::require;
use super::state::{AWKWARD_GPU, CAPTURES, CONTEXTS, Context, GPUS, PRIMARY, Stream, Work};
use super::state::{capability, context, current, enqueue, outside_capture, state};

fn with_pools() -> Result<(), CUresult> {
    require(current()? != AWKWARD_GPU, CUDA_ERROR_NOT_SUPPORTED, "the GPU must have memory pools")
}

library! {
    CUresult = CUDA_SUCCESS;

    fn cuInit(_: c_uint) {}

    fn cuDriverGetVersion(version: *mut c_int) {
        *version = sys::CUDA_VERSION as c_int;
    }

    fn cuGetErrorString(error: CUresult, text: *mut *const c_char) {
        *text = format!("{error:?}\0").leak().as_ptr().cast();
    }

    fn cuDeviceGetCount(count: *mut c_int) {
        *count = GPUS as c_int;
    }

    fn cuDeviceGet(device: *mut c_int, ordinal: c_int) {
        require((ordinal as usize) < GPUS, CUDA_ERROR_INVALID_DEVICE, "the GPU must exist")?;
        *device = ordinal;
    }

    fn cuDeviceGetName(name: *mut c_char, _: c_int, _: c_int) {
        let emulated = c"Emulated GPU";
        name.copy_from(emulated.as_ptr(), emulated.count_bytes() + 1);
    }

    fn cuDeviceGetAttribute(value: *mut c_int, attribute: sys::CUdevice_attribute, gpu: c_int) {
        use sys::CUdevice_attribute::*;
        let gpu = gpu as usize;
        *value = match attribute {
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => capability(gpu) / 10,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => capability(gpu) % 10,
            CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED => (gpu != AWKWARD_GPU).into(),
            CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH => 1,
            CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE => 64 << 10,
            CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => kernel::MULTIPROCESSORS,
            CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR => kernel::SHARED_BYTES,
            CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => {
                kernel::SHARED_BYTES - kernel::RESERVED_SHARED_BYTES
            }
            _ => return Err(CUDA_ERROR_NOT_SUPPORTED),
        } as c_int;
    }

    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: c_int) {
        *context = PRIMARY[device as usize].handle();
    }

    fn cuCtxGetCurrent(context: *mut CUcontext) {
        *context = CONTEXTS.with_borrow(|stack| stack.last().map_or(null_mut(), |it| it.handle()));
    }

    fn cuCtxPushCurrent_v2(context: CUcontext) {
        CONTEXTS.with_borrow_mut(|stack| stack.push(&*context.cast()));
    }

    fn cuCtxPopCurrent_v2(popped: *mut CUcontext) {
        *popped = context()?.handle();
        CONTEXTS.with_borrow_mut(Vec::pop);
    }

    fn cuCtxSynchronize() {
        let &Context { gpu, green } = context()?;
        require(green.is_none(), CUDA_ERROR_INVALID_CONTEXT, "it must wait for the whole GPU")?;
        let open = state().streams.values().any(|it| it.gpu == gpu && it.captured.is_some());
        require(!open, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "no stream may be capturing")?;
    }

    fn cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize) {
        outside_capture()?;
        *address = state().allocate(bytes)?;
    }

    fn cuMemFree_v2(address: CUdeviceptr) {
        outside_capture()?;
        state().free(address)?;
    }

    fn cuMemAllocAsync(address: *mut CUdeviceptr, bytes: usize, stream: CUstream) {
        with_pools()?;
        let start = state().allocate(bytes)?;
        *address = start;
        // What a graph's memory held does not last from one replay to the next.
        enqueue(stream.addr(), move |state| {
            state.memory(start, bytes).map(|it| it.write_bytes(0xff, bytes))
        })?;
    }

    fn cuMemFreeAsync(address: CUdeviceptr, stream: CUstream) {
        with_pools()?;
        let mut state = state();
        // A graph keeps the address.
        if state.capture(stream.addr())?.is_none() {
            state.free(address)?;
        }
    }

    fn cuMemcpyHtoD_v2(to: CUdeviceptr, from: *const c_void, bytes: usize) {
        outside_capture()?;
        state().memory(to, bytes)?.copy_from(from.cast(), bytes);
    }

    fn cuMemcpyDtoH_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize) {
        outside_capture()?;
        state().memory(from, bytes)?.copy_to(to.cast(), bytes);
    }

    fn cuMemcpyDtoDAsync_v2(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream) {
        enqueue(stream.addr(), move |state| {
            state.memory(to, bytes)?.copy_from(state.memory(from, bytes)?, bytes);
            Ok(())
        })?;
    }

    fn cuMemsetD8_v2(to: CUdeviceptr, value: u8, bytes: usize) {
        outside_capture()?;
        state().memory(to, bytes)?.write_bytes(value, bytes);
    }

    fn cuMemsetD8Async(to: CUdeviceptr, value: u8, bytes: usize, stream: CUstream) {
        enqueue(stream.addr(), move |state| {
            state.memory(to, bytes).map(|it| it.write_bytes(value, bytes))
        })?;
    }

    fn cuStreamCreate(stream: *mut CUstream, _: c_uint) {
        let mut state = state();
        state.handles_made += 1;
        let handle = state.handles_made;
        state.streams.insert(handle, Stream { gpu: current()?, captured: None });
        *stream = without_provenance_mut(handle);
    }

    fn cuStreamDestroy_v2(stream: CUstream) {
        state().streams.remove(&stream.addr()).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
    }

    fn cuStreamGetId(stream: CUstream, id: *mut u64) {
        state().capture(stream.addr())?;
        *id = stream.addr() as u64;
    }

    fn cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus) {
        *status = match state().capture(stream.addr())? {
            Some(_) => CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE,
            None => CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE,
        };
    }

    fn cuStreamBeginCapture_v2(stream: CUstream, _: sys::CUstreamCaptureMode) {
        state().streams.get_mut(&stream.addr()).ok_or(CUDA_ERROR_INVALID_HANDLE)?.captured =
            Some(vec![]);
        CAPTURES.with_borrow_mut(|open| *open += 1);
    }

    fn cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph) {
        let work = state().streams.get_mut(&stream.addr()).and_then(|it| it.captured.take());
        *graph = Box::into_raw(Box::new(work.ok_or(CUDA_ERROR_ILLEGAL_STATE)?)).cast();
        CAPTURES.with_borrow_mut(|open| *open -= 1);
    }

    fn cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, _: u64) {
        *executable = Box::into_raw(Box::new((*graph.cast::<Vec<Work>>()).clone())).cast();
    }

    fn cuGraphLaunch(executable: CUgraphExec, stream: CUstream) {
        let graph = (*executable.cast::<Vec<Work>>()).clone();
        enqueue(stream.addr(), move |state| graph.iter().try_for_each(|work| work(state)))?;
    }

    fn cuGraphDestroy(graph: CUgraph) {
        drop(Box::<Vec<Work>>::from_raw(graph.cast()));
    }

    fn cuGraphExecDestroy(executable: CUgraphExec) {
        drop(Box::<Vec<Work>>::from_raw(executable.cast()));
    }

    fn cuEventCreate(event: *mut CUevent, _: c_uint) {
        current()?;
        *event = Box::into_raw(Box::new(Instant::now())).cast();
    }

    fn cuEventRecord(event: CUevent, stream: CUstream) {
        state().capture(stream.addr())?;
        *event.cast() = Instant::now();
    }

    fn cuEventSynchronize(_: CUevent) {
        outside_capture()?;
    }

    fn cuEventDestroy_v2(event: CUevent) {
        drop(Box::<Instant>::from_raw(event.cast()));
    }

    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void) {
        let function = Function::load(CStr::from_ptr(image.cast()))?;
        *module = Box::into_raw(Box::new(function)).cast();
    }

    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char) {
        let found = (*module.cast::<Function>()).named(CStr::from_ptr(name))?;
        *function = Box::into_raw(Box::new(found)).cast();
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: *mut c_int, function: CUfunction, _: c_int, shared_bytes: usize,
    ) {
        current()?;
        *blocks = (*function.cast::<Function>()).occupancy(shared_bytes as u32) as c_int;
    }

    fn cuFuncSetAttribute(
        function: CUfunction,
        attribute: sys::CUfunction_attribute,
        value: c_int,
    ) {
        let known =
            attribute == sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let most = kernel::SHARED_BYTES - kernel::RESERVED_SHARED_BYTES;
        require(
            known && value as u32 <= most,
            CUDA_ERROR_INVALID_VALUE,
            "the GPU must have the memory",
        )?;
        (*function.cast::<Function>()).most_shared_bytes = value as u32;
    }

    fn cuLaunchKernel(
        function: CUfunction,
        x: c_uint, y: c_uint, z: c_uint, i: c_uint, j: c_uint, k: c_uint,
        shared_bytes: c_uint,
        stream: CUstream,
        arguments: *mut *mut c_void,
        _: *mut *mut c_void,
    ) {
        let (grid, block, stream) = ([x, y, z], [i, j, k], stream.addr());
        let launch = Launch { grid, block, shared_bytes, stream, residency: Residency::Any };
        (*function.cast::<Function>()).launch(&launch, arguments)?;
    }

    fn cuLaunchCooperativeKernel(
        function: CUfunction,
        x: c_uint, y: c_uint, z: c_uint, i: c_uint, j: c_uint, k: c_uint,
        shared_bytes: c_uint,
        stream: CUstream,
        arguments: *mut *mut c_void,
    ) {
        let (grid, block, stream) = ([x, y, z], [i, j, k], stream.addr());
        let launch =
            Launch { grid, block, shared_bytes, stream, residency: Residency::Cooperative };
        (*function.cast::<Function>()).launch(&launch, arguments)?;
    }
}

/// The functions that depend on the CUDA version that cudarc is built for.
pub(super) fn versioned() -> Vec<(&'static str, *const ())> {
    unsafe extern "C" fn elapsed(
        milliseconds: *mut f32,
        start: &Instant,
        end: &Instant,
    ) -> CUresult {
        *milliseconds = (*end - *start).as_secs_f32() * 1e3;
        CUDA_SUCCESS
    }
    /// It is asked only about the default stream, which is the current context's.
    extern "C" fn contexts(
        _: CUstream,
        primary: &mut CUcontext,
        green: &mut CUcontext,
    ) -> CUresult {
        let Ok(current) = context() else { return CUDA_ERROR_INVALID_CONTEXT };
        *primary = PRIMARY[current.gpu].handle();
        *green = current.green.map_or(null_mut(), |_| current.handle());
        CUDA_SUCCESS
    }
    vec![
        ("cuEventElapsedTime", elapsed as _),
        ("cuEventElapsedTime_v2", elapsed as _),
        ("cuStreamGetCtx_v2", contexts as _),
    ]
}
