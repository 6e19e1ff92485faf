//! A GPU's primary context, and what the driver says of that GPU.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr::null_mut;

use batchnorm_core::{Device, Result, Stream};
use cudarc::driver::sys::CUcontext;
use cudarc::driver::sys::CUdevice_attribute::*;

use super::driver::{Api, Driver, Green};
use crate::plan::Limits;

#[derive(Debug)]
pub(crate) struct Context {
    pub(crate) api: &'static Api,
    pub(crate) device: Device,
    pub(crate) name: String,
    pub(crate) limits: Limits,
    /// Whether it can allocate in the order of a stream. Some virtual GPUs cannot.
    pub(crate) has_pools: bool,
    green: Option<&'static Green>,
    raw: CUcontext,
}

// SAFETY: the driver lets any thread use a context, and this one is never released.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    /// The error is in the driver's words.
    pub(crate) fn open(driver: &'static Driver, ordinal: usize) -> Result<Self, String> {
        let (api, green) = (&driver.api, driver.green.as_ref());
        let (mut device, mut name, mut raw) = (0, [0u8; 256], null_mut());
        // SAFETY: each only writes what it is given, and the name's last byte stays 0.
        unsafe {
            api.describe(api.cuDeviceGet(&mut device, ordinal as i32))?;
            api.describe(api.cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            api.describe(api.cuDevicePrimaryCtxRetain(&mut raw, device))?;
        }
        let read = |attribute| {
            let mut value = 0;
            // SAFETY: it only writes the value.
            let status = unsafe { api.cuDeviceGetAttribute(&mut value, attribute, device) };
            api.describe(status).map(|()| value as usize)
        };
        let major = read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let limits = Limits {
            capability: (10 * major + read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32,
            multiprocessors: read(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes_per_multiprocessor: read(
                CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
            )?,
            shared_bytes_per_block: read(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            l2_bytes: read(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            cooperative: read(CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? != 0,
        };
        Ok(Self {
            api,
            device: Device::Cuda(ordinal),
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            limits,
            has_pools: read(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
            green,
            raw,
        })
    }

    /// Makes it current for queueing work, unless one of its green contexts is. Such a context has
    /// its own multiprocessors and its own default stream, and the caller's other work is there.
    #[inline]
    pub(crate) fn enter(&self) -> Result<Current> {
        self.enter_unless(|| {
            self.green.is_some_and(|api| {
                let (mut primary, mut green) = (null_mut(), null_mut());
                // SAFETY: it only writes the handles, and a failure leaves them null.
                unsafe { api.cuStreamGetCtx_v2(null_mut(), &mut primary, &mut green) };
                primary == self.raw && !green.is_null()
            })
        })
    }

    /// Makes it current even over a green context, for what concerns or outlasts them all.
    pub(crate) fn enter_primary(&self) -> Result<Current> {
        self.enter_unless(|| false)
    }

    #[inline]
    fn enter_unless(&self, current_will_do: impl FnOnce() -> bool) -> Result<Current> {
        let (api, doing, mut current) = (self.api, "entering the GPU's context", null_mut());
        // SAFETY: it only writes the handle.
        api.check(doing, unsafe { api.cuCtxGetCurrent(&mut current) })?;
        let pushed = current != self.raw && (current.is_null() || !current_will_do());
        if pushed {
            // SAFETY: the context is retained.
            api.check(doing, unsafe { api.cuCtxPushCurrent_v2(self.raw) })?;
        }
        Ok(Current { pushed: pushed.then_some(api), thread: PhantomData })
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        let _current = self.enter_primary()?;
        // SAFETY: it takes nothing.
        self.api.check("waiting for the GPU", unsafe { self.api.cuCtxSynchronize() })
    }

    /// Frees an allocation once no work can be using it. If the GPU has failed, there is nothing
    /// left to free.
    pub(super) fn free(&self, address: u64) {
        if address != 0
            && let Ok(_current) = self.enter_primary()
            && self.synchronize().is_ok()
        {
            // SAFETY: the caller owned the allocation, and the GPU is idle.
            unsafe { self.api.cuMemFree_v2(address) };
        }
    }

    /// Queues the zeroing of some bytes. The context must be current, and the bytes writable.
    pub(crate) unsafe fn clear(&self, to: u64, bytes: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the bytes, and `Stream` promises a live stream.
        let status = unsafe { self.api.cuMemsetD8Async(to, 0, bytes, stream.as_raw().cast()) };
        self.api.check("clearing scratch", status)
    }

    /// Queues a copy on the GPU. The context must be current, and the ranges valid and apart.
    pub(crate) unsafe fn copy(
        &self,
        to: u64,
        from: u64,
        bytes: usize,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the ranges, and `Stream` promises a live stream.
        let status =
            unsafe { self.api.cuMemcpyDtoDAsync_v2(to, from, bytes, stream.as_raw().cast()) };
        self.api.check("copying", status)
    }
}

/// While it lives, a [`Gpu`](crate::Gpu)'s context is this thread's current one.
#[derive(Debug)]
#[must_use]
pub struct Current {
    pushed: Option<&'static Api>,
    thread: PhantomData<*const ()>,
}

impl Drop for Current {
    fn drop(&mut self) {
        if let Some(api) = self.pushed {
            // SAFETY: it only writes the context that it pops, which `enter` pushed on this thread.
            unsafe { api.cuCtxPopCurrent_v2(&mut null_mut()) };
        }
    }
}
