//! candle's CUDA storage as the library's buffers.

use std::sync::LazyLock;

use batchnorm::gpu::Gpu;
use batchnorm::memory::Stored;
use batchnorm::{Buffer, BufferMut, Context, Device, Stream};
use candle_core::backend::BackendStorage;
use candle_core::cuda::CudaDType;
use candle_core::cuda::cudarc::driver::{DevicePtr, DevicePtrMut, SyncOnDrop};
use candle_core::{CudaDevice, CudaStorage, DType, Result};

use crate::types::with_type;

/// When it is dropped, it tells candle's other streams of the reads that were queued meanwhile.
pub(crate) type Reading<'a> = SyncOnDrop<'a>;

/// The oldest GPUs that our kernels run on.
const LEAST_CAPABILITY: u32 = 75;

/// Whether our kernels can run there.
pub(crate) fn is_supported(device: &CudaDevice) -> bool {
    static HAS_BACKEND: LazyLock<bool> = LazyLock::new(|| {
        let backends = Context::global().map(Context::backends).unwrap_or_default();
        backends.iter().any(|backend| backend.name == "cuda" && backend.version.is_ok())
    });
    *HAS_BACKEND && Gpu::of(place(device)).is_ok_and(|gpu| gpu.capability() >= LEAST_CAPABILITY)
}

fn place(device: &CudaDevice) -> Device {
    Device::Cuda(device.cuda_stream().context().ordinal())
}

/// It is always named, because candle's default is the thread's own stream, not the null one.
pub(crate) fn stream(storage: &CudaStorage) -> Stream {
    // SAFETY: the storage keeps its device's stream alive, and frees its memory in that stream's
    // order.
    unsafe { Stream::from_raw(storage.device.cuda_stream().cu_stream().cast()) }
}

pub(crate) fn read<'a>(
    storage: &'a CudaStorage,
    reading: &mut Option<Reading<'a>>,
) -> Result<Buffer<'a>> {
    with_type!(storage.dtype(), T => {
        let slice = storage.as_cuda_slice::<T>()?;
        let (address, guard) = slice.device_ptr(slice.stream());
        *reading = Some(guard);
        // SAFETY: it is the slice's memory, which is borrowed for `'a`.
        Ok(unsafe {
            Buffer::from_raw_parts(address as _, slice.len(), T::SCALAR, place(&storage.device))
        })
    })
}

/// It also tells candle's other streams of the writes that have been queued so far.
pub(crate) fn write(storage: &mut CudaStorage) -> Result<BufferMut<'_>> {
    let (device, stream) = (place(&storage.device), storage.device.cuda_stream());
    with_type!(storage.dtype(), T => {
        let slice = T::as_cuda_slice_mut(storage)?;
        let (len, (address, _)) = (slice.len(), slice.device_ptr_mut(&stream));
        // SAFETY: it is the slice's memory, which is borrowed alone.
        Ok(unsafe { BufferMut::from_raw_parts(address as _, len, T::SCALAR, device) })
    })
}

pub(crate) fn allocate(beside: &CudaStorage, dtype: DType, len: usize) -> Result<CudaStorage> {
    let device = beside.device.clone();
    // SAFETY: any bytes are valid values of these types.
    with_type!(dtype, T => Ok(T::wrap_cuda_slice(unsafe { device.alloc::<T>(len) }?, device)))
}
