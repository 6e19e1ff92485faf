//! The driver, and a GPU with its primary context.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::OnceLock;

use batchnorm_core::{Device, Error, Reason, Result};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{DriverError, result};

use crate::NAME;
use crate::compile::Functions;
use crate::library::open_libraries;
use crate::scratch::Shelves;

/// The first CUDA release whose driver has every call that is made here.
const OLDEST_DRIVER: i32 = 12_000;

/// The CUDA driver, once it has started.
#[derive(Debug)]
pub(crate) struct Driver {
    /// The newest CUDA release that it runs, as 1000 × major + 10 × minor.
    pub(crate) version: i32,
    gpus: Vec<OnceLock<Gpu>>,
}

impl Driver {
    pub(crate) fn get() -> Result<&'static Self, Reason> {
        static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
        DRIVER.get_or_init(Self::start).as_ref().map_err(|why| Reason::Unavailable(why.clone()))
    }

    fn start() -> Result<Self, String> {
        open_libraries(&["libcuda.so.1"]).map_err(|why| format!("no NVIDIA driver: {why}"))?;
        let failed = |error| format!("the NVIDIA driver does not start: {}", describe(error));
        let mut version = 0;
        // SAFETY: it only writes the version.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(failed)?;
        if version < OLDEST_DRIVER {
            return Err(format!("the NVIDIA driver is for CUDA {}, before 12", version / 1000));
        }
        let count = result::init().and_then(|()| result::device::get_count()).map_err(failed)?;
        Ok(Self { version, gpus: (0..count).map(|_| OnceLock::new()).collect() })
    }
}

/// What planning needs to know of a GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) multiprocessors: usize,
    pub(crate) shared_bytes_per_multiprocessor: usize,
    pub(crate) shared_bytes_per_block: usize,
    pub(crate) l2_bytes: usize,
    /// Whether it can launch blocks that wait for each other.
    pub(crate) cooperative: bool,
}

/// An NVIDIA GPU. All work runs in its primary context, which the CUDA runtime, PyTorch and candle
/// use too, so their memory and streams can be lent to a call.
///
/// ```no_run
/// use batchnorm_cuda::Gpu;
///
/// let values = Gpu::new(0)?.upload(&[1f32, 2., 3.])?;
/// assert_eq!(values.to_vec()?, [1., 2., 3.]);
/// # Ok::<(), batchnorm_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Gpu {
    ordinal: usize,
    name: String,
    capability: u32,
    context: sys::CUcontext,
    pub(crate) limits: Limits,
    /// Whether it can allocate in the order of a stream. Some virtual GPUs cannot.
    pub(crate) has_pools: bool,
    pub(crate) functions: Functions,
    pub(crate) shelves: Shelves,
}

// SAFETY: the driver lets any thread use a context, and this one is never released.
unsafe impl Send for Gpu {}
// SAFETY: as for `Send`.
unsafe impl Sync for Gpu {}

impl Gpu {
    /// The GPU with this ordinal. With no driver or no such GPU, the error is
    /// [`Error::Unsupported`] and says which.
    pub fn new(ordinal: usize) -> Result<&'static Self> {
        Self::of(Device::Cuda(ordinal)).map_err(|reason| reason.from_backend(NAME))
    }

    /// The GPU that `device` names, or a GPU backend's reason to refuse it.
    #[inline]
    pub fn of(device: Device) -> Result<&'static Self, Reason> {
        let Device::Cuda(ordinal) = device else { return Err(Reason::Device(device)) };
        let gpus = &Driver::get()?.gpus;
        let Some(place) = gpus.get(ordinal) else {
            let count = gpus.len();
            return Err(Reason::Unavailable(format!("there is no {device} among {count} GPUs")));
        };
        if let Some(gpu) = place.get() {
            return Ok(gpu);
        }
        let failed = |error| Reason::Unavailable(format!("{device}: {}", describe(error)));
        let gpu = Self::open(ordinal).map_err(failed)?;
        Ok(place.get_or_init(|| gpu))
    }

    fn open(ordinal: usize) -> Result<Self, DriverError> {
        let device = result::device::get(ordinal as i32)?;
        // SAFETY: the driver has just given this device.
        let read =
            |name| unsafe { result::device::get_attribute(device, name) }.map(|it| it as usize);
        let major = read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let limits = Limits {
            multiprocessors: read(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes_per_multiprocessor: read(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
            )?,
            shared_bytes_per_block: read(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )?,
            l2_bytes: read(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            cooperative: read(Attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? != 0,
        };
        Ok(Self {
            ordinal,
            name: result::device::get_name(device)?,
            capability: (10 * major + minor) as u32,
            // SAFETY: as above.
            context: unsafe { result::primary_ctx::retain(device) }?,
            limits,
            has_pools: read(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
            functions: Functions::default(),
            shelves: Shelves::default(),
        })
    }

    /// How buffers and problems name it.
    pub fn device(&self) -> Device {
        Device::Cuda(self.ordinal)
    }

    /// Its product name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its compute capability, as 10 × major + minor.
    pub fn capability(&self) -> u32 {
        self.capability
    }

    /// Waits for all of its work, on every stream. A kernel's failure shows here.
    pub fn synchronize(&self) -> Result<()> {
        let _current = self.enter()?;
        result::ctx::synchronize().map_err(failure("waiting for the GPU"))
    }

    /// Makes its context this thread's current one until the guard is dropped, for driver calls of
    /// your own. Everything in this crate does so itself, and leaves the thread as it found it.
    #[inline]
    pub fn enter(&self) -> Result<Current> {
        let failed = failure("entering the GPU's context");
        let pushed = result::ctx::get_current().map_err(&failed)? != Some(self.context);
        if pushed {
            // SAFETY: the context is retained.
            unsafe { sys::cuCtxPushCurrent_v2(self.context) }.result().map_err(failed)?;
        }
        Ok(Current { pushed, thread: PhantomData })
    }
}

/// While it lives, a [`Gpu`]'s context is this thread's current one.
#[derive(Debug)]
#[must_use]
pub struct Current {
    pushed: bool,
    thread: PhantomData<*const ()>,
}

impl Drop for Current {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: it only writes the context that it pops, which `enter` pushed on this thread.
            unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
        }
    }
}

fn describe(error: DriverError) -> String {
    error.error_string().map_or("unknown error".into(), |text| text.to_string_lossy().into_owned())
}

/// Turns a driver's error while `doing` something into ours.
pub(crate) fn failure(doing: &'static str) -> impl Fn(DriverError) -> Error {
    move |error| Error::Backend { backend: NAME, message: format!("{doing}: {}", describe(error)) }
}

/// [`failure`] for an allocation.
pub(crate) fn allocation_failure(bytes: usize) -> impl Fn(DriverError) -> Error {
    move |error| match error.0 {
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::OutOfMemory { bytes },
        _ => failure("allocating")(error),
    }
}
