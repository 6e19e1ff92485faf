//! A GPU, with the kernels and the scratch that it keeps.

use std::sync::OnceLock;

use batchnorm_core::{BufferMut, Device, Reason, Result, Stored, Stream};

use crate::compile::Modules;
use crate::device::{Context, Current, DeviceBuffer, Driver, NAME, ScratchPool};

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
    pub(crate) context: Context,
    pub(crate) modules: Modules,
    scratch: ScratchPool,
}

impl Gpu {
    /// The GPU with this ordinal. With no driver or no such GPU, the error is
    /// [`Error::Unsupported`](batchnorm_core::Error::Unsupported) and says which.
    pub fn new(ordinal: usize) -> Result<&'static Self> {
        Self::of(Device::Cuda(ordinal)).map_err(|reason| reason.from_backend(NAME))
    }

    /// The GPU that `device` names, or a GPU backend's reason to refuse it.
    #[inline]
    pub fn of(device: Device) -> Result<&'static Self, Reason> {
        static GPUS: OnceLock<Vec<OnceLock<Gpu>>> = OnceLock::new();
        let Device::Cuda(ordinal) = device else { return Err(Reason::Device(device)) };
        let driver = Driver::get()?;
        let gpus = GPUS.get_or_init(|| (0..driver.gpus).map(|_| OnceLock::new()).collect());
        let Some(place) = gpus.get(ordinal) else {
            let count = gpus.len();
            return Err(Reason::Unavailable(format!("there is no {device} among {count} GPUs")));
        };
        if let Some(gpu) = place.get() {
            return Ok(gpu);
        }
        let failed = |why| Reason::Unavailable(format!("{device}: {why}"));
        let context = Context::open(driver, ordinal).map_err(failed)?;
        let (modules, scratch) = Default::default();
        Ok(place.get_or_init(|| Self { context, modules, scratch }))
    }

    /// How buffers and problems name it.
    pub fn device(&self) -> Device {
        self.context.device
    }

    /// Its product name.
    pub fn name(&self) -> &str {
        &self.context.name
    }

    /// Its compute capability, as 10 × major + minor.
    pub fn capability(&self) -> u32 {
        self.context.limits.capability
    }

    /// Waits for all of its work, on every stream. A kernel's failure shows here.
    pub fn synchronize(&self) -> Result<()> {
        self.context.synchronize()
    }

    /// Makes its context this thread's current one until the guard is dropped, for driver calls of
    /// your own. If a green context of this GPU is current, it stays so. Everything in this crate
    /// does this itself, and leaves the thread as it found it.
    #[inline]
    pub fn enter(&self) -> Result<Current> {
        self.context.enter()
    }

    /// A copy of `values` on this GPU.
    pub fn upload<T: Stored>(&'static self, values: &[T]) -> Result<DeviceBuffer<T>> {
        DeviceBuffer::upload(&self.context, values)
    }

    /// `len` zeros on this GPU.
    pub fn zeros<T: Stored>(&'static self, len: usize) -> Result<DeviceBuffer<T>> {
        DeviceBuffer::zeros(&self.context, len)
    }

    /// Lends `work` at least `bytes` of scratch, for work that it queues on `stream`.
    ///
    /// The scratch is kept for the stream's next call, which so neither allocates nor waits. While
    /// the stream is being captured, the graph gets memory of its own instead, so that it can be
    /// replayed on any stream, beside other calls. CUDA lets such a graph have only one executable
    /// instance at a time, and does not clone or nest it.
    pub fn with_scratch(
        &'static self,
        stream: Stream,
        bytes: usize,
        work: impl FnOnce(BufferMut) -> Result<()>,
    ) -> Result<()> {
        self.scratch.lend(&self.context, stream, bytes, work)
    }
}
