//! The CUDA driver's functions and errors.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null;
use std::sync::OnceLock;

use batchnorm_core::{Error, Reason, Result};
use cudarc::driver::sys::{CUcontext, CUdevice_attribute, CUfunction, CUfunction_attribute};
use cudarc::driver::sys::{CUmodule, CUresult, CUstream, CUstreamCaptureStatus};

use super::library::{Files, Library};

/// The name that selects this crate's backend, and that its errors carry.
pub(crate) const NAME: &str = "cuda";

/// The first CUDA release whose driver has all of [`Api`].
const OLDEST_DRIVER: i32 = 12_000;

crate::functions! {
    /// What every driver has.
    struct Versioned {
        fn cuDriverGetVersion(version: *mut c_int) -> CUresult;
    }
}

crate::functions! {
    /// The driver's functions. Addresses on the GPU are `u64`s.
    pub(crate) struct Api {
        fn cuInit(flags: c_uint) -> CUresult;
        fn cuGetErrorString(error: CUresult, text: *mut *const c_char) -> CUresult;
        fn cuDeviceGetCount(count: *mut c_int) -> CUresult;
        fn cuDeviceGet(device: *mut c_int, ordinal: c_int) -> CUresult;
        fn cuDeviceGetName(name: *mut c_char, bytes: c_int, device: c_int) -> CUresult;
        fn cuDeviceGetAttribute(value: *mut c_int, name: CUdevice_attribute, device: c_int) -> CUresult;
        fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: c_int) -> CUresult;
        fn cuCtxGetCurrent(context: *mut CUcontext) -> CUresult;
        fn cuCtxPushCurrent_v2(context: CUcontext) -> CUresult;
        fn cuCtxPopCurrent_v2(context: *mut CUcontext) -> CUresult;
        fn cuCtxSynchronize() -> CUresult;
        fn cuMemAlloc_v2(address: *mut u64, bytes: usize) -> CUresult;
        fn cuMemFree_v2(address: u64) -> CUresult;
        fn cuMemAllocAsync(address: *mut u64, bytes: usize, stream: CUstream) -> CUresult;
        fn cuMemFreeAsync(address: u64, stream: CUstream) -> CUresult;
        fn cuMemcpyHtoD_v2(to: u64, from: *const c_void, bytes: usize) -> CUresult;
        fn cuMemcpyDtoH_v2(to: *mut c_void, from: u64, bytes: usize) -> CUresult;
        fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: CUstream) -> CUresult;
        fn cuMemsetD8_v2(to: u64, value: u8, bytes: usize) -> CUresult;
        fn cuMemsetD8Async(to: u64, value: u8, bytes: usize, stream: CUstream) -> CUresult;
        fn cuStreamGetId(stream: CUstream, id: *mut u64) -> CUresult;
        fn cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus) -> CUresult;
        fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void) -> CUresult;
        fn cuModuleGetFunction(to: *mut CUfunction, module: CUmodule, name: *const c_char) -> CUresult;
        fn cuFuncSetAttribute(function: CUfunction, name: CUfunction_attribute, value: c_int) -> CUresult;
        fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
            blocks: *mut c_int, function: CUfunction, threads: c_int, shared_bytes: usize,
        ) -> CUresult;
        fn cuLaunchKernel(
            function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint,
            block_y: c_uint, block_z: c_uint, shared_bytes: c_uint, stream: CUstream,
            arguments: *mut *mut c_void, extra: *mut *mut c_void,
        ) -> CUresult;
        fn cuLaunchCooperativeKernel(
            function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint,
            block_y: c_uint, block_z: c_uint, shared_bytes: c_uint, stream: CUstream,
            arguments: *mut *mut c_void,
        ) -> CUresult;
    }
}

crate::functions! {
    /// What drivers have from CUDA 12.5 on, for green contexts.
    pub(crate) struct Green {
        fn cuStreamGetCtx_v2(
            stream: CUstream, context: *mut CUcontext, green: *mut *mut c_void,
        ) -> CUresult;
    }
}

/// The CUDA driver, once it has started.
#[derive(Debug)]
pub(crate) struct Driver {
    pub(crate) api: Api,
    pub(crate) green: Option<Green>,
    /// The newest CUDA release that it runs, as 1000 × major + 10 × minor.
    pub(crate) version: i32,
    pub(crate) gpus: usize,
}

impl Driver {
    pub(crate) fn get() -> Result<&'static Self, Reason> {
        static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
        DRIVER.get_or_init(Self::start).as_ref().map_err(|why| Reason::Unavailable(why.clone()))
    }

    fn start() -> Result<Self, String> {
        let files = Files { main: "libcuda.so.1".into(), landmark: "cuInit", companions: vec![] };
        let (mut version, mut gpus) = (0, 0);
        // SAFETY: this is NVIDIA's driver, with its documented signatures. Each call only writes
        // the number that it is given.
        unsafe {
            let library =
                Library::open(&[files]).map_err(|why| format!("no NVIDIA driver: {why}"))?;
            Versioned::find(library)?.cuDriverGetVersion(&mut version);
            if version < OLDEST_DRIVER {
                return Err(format!("the NVIDIA driver is for CUDA {}, before 12", version / 1000));
            }
            let api = Api::find(library)?;
            let started = api.describe(api.cuInit(0));
            (started.and_then(|()| api.describe(api.cuDeviceGetCount(&mut gpus))))
                .map_err(|why| format!("the NVIDIA driver does not start: {why}"))?;
            Ok(Self { api, green: Green::find(library).ok(), version, gpus: gpus as usize })
        }
    }
}

impl Api {
    /// A failure in the driver's words.
    #[inline]
    pub(crate) fn describe(&self, status: CUresult) -> Result<(), String> {
        if status == CUresult::CUDA_SUCCESS {
            return Ok(());
        }
        let mut text = null();
        // SAFETY: it gives a static string, or leaves the null.
        unsafe {
            self.cuGetErrorString(status, &mut text);
            let text = if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) };
            Err(text.to_string_lossy().into_owned())
        }
    }

    /// Turns a failure while `doing` something into our error.
    #[inline]
    pub(crate) fn check(&self, doing: &str, status: CUresult) -> Result<()> {
        let failed = |why| Error::Backend { backend: NAME, message: format!("{doing}: {why}") };
        self.describe(status).map_err(failed)
    }

    /// [`Self::check`] for an allocation.
    pub(crate) fn check_allocation(&self, bytes: usize, status: CUresult) -> Result<()> {
        match status {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory { bytes }),
            _ => self.check("allocating", status),
        }
    }
}
