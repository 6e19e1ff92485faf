//! Owned memory on a GPU.

use std::marker::PhantomData;

use batchnorm_core::{Buffer, BufferMut, Result, Stored, try_resize};
use cudarc::driver::{result, sys};

use crate::Gpu;
use crate::gpu::{allocation_failure, failure};

/// Values in a GPU's memory. References to it convert into buffers, as references to a `Vec` do, so
/// with a layout it makes a tensor: `View::new(&buffer, &layout)`.
///
/// Making, downloading and dropping one wait for the GPU, which spoils any graph that is being
/// captured on it.
#[derive(Debug)]
pub struct DeviceBuffer<T> {
    gpu: &'static Gpu,
    /// Zero if it is empty.
    address: sys::CUdeviceptr,
    len: usize,
    values: PhantomData<T>,
}

impl Gpu {
    /// A copy of `values` on this GPU.
    pub fn upload<T: Stored>(&'static self, values: &[T]) -> Result<DeviceBuffer<T>> {
        // SAFETY: the allocation is as long as the slice.
        self.allocate(values.len(), |address| unsafe { result::memcpy_htod_sync(address, values) })
    }

    /// `len` zeros on this GPU.
    pub fn zeros<T: Stored>(&'static self, len: usize) -> Result<DeviceBuffer<T>> {
        // SAFETY: that is the allocation's size.
        self.allocate(len, |address| unsafe {
            result::memset_d8_sync(address, 0, len * size_of::<T>())
        })
    }

    fn allocate<T>(
        &'static self,
        len: usize,
        fill: impl FnOnce(sys::CUdeviceptr) -> Result<(), result::DriverError>,
    ) -> Result<DeviceBuffer<T>> {
        let mut buffer = DeviceBuffer { gpu: self, address: 0, len, values: PhantomData };
        if len > 0 {
            let (_current, bytes) = (self.enter()?, len.saturating_mul(size_of::<T>()));
            // SAFETY: nothing reads the memory before it is filled.
            buffer.address =
                unsafe { result::malloc_sync(bytes) }.map_err(allocation_failure(bytes))?;
            fill(buffer.address).map_err(failure("filling a new buffer"))?;
            // The fill may still be under way, and a non-blocking stream would not wait for it.
            self.synchronize()?;
        }
        Ok(buffer)
    }
}

impl<T: Stored> DeviceBuffer<T> {
    /// Waits for the GPU, and copies the values to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = Vec::new();
        try_resize(&mut values, self.len)?;
        let _current = self.gpu.enter()?;
        self.gpu.synchronize()?;
        if self.len > 0 {
            // SAFETY: both hold `len` values.
            unsafe { result::memcpy_dtoh_sync(&mut values, self.address) }
                .map_err(failure("downloading"))?;
        }
        Ok(values)
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds nothing.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first value's address on the GPU.
    pub fn address(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    fn scalars(&self) -> usize {
        self.len * (size_of::<T>() / T::SCALAR.size())
    }
}

// Work that outlasts these borrows is safe: what else touches the memory either waits for the GPU
// or joins the same default stream. Any other stream is the unsafe caller's to answer for.
impl<'a, T: Stored> From<&'a DeviceBuffer<T>> for Buffer<'a> {
    fn from(buffer: &'a DeviceBuffer<T>) -> Self {
        let device = buffer.gpu.device();
        // SAFETY: the memory is initialised, and borrowed for `'a`.
        unsafe {
            Self::from_raw_parts(buffer.address().cast(), buffer.scalars(), T::SCALAR, device)
        }
    }
}

impl<'a, T: Stored> From<&'a mut DeviceBuffer<T>> for BufferMut<'a> {
    fn from(buffer: &'a mut DeviceBuffer<T>) -> Self {
        let device = buffer.gpu.device();
        // SAFETY: the memory is initialised, and borrowed exclusively for `'a`.
        unsafe {
            Self::from_raw_parts(buffer.address().cast(), buffer.scalars(), T::SCALAR, device)
        }
    }
}

impl<T> Drop for DeviceBuffer<T> {
    fn drop(&mut self) {
        self.gpu.free(self.address);
    }
}

impl Gpu {
    /// Frees an allocation once no work can be using it. If the GPU has failed, there is nothing
    /// left to free.
    pub(crate) fn free(&self, address: sys::CUdeviceptr) {
        if address != 0
            && let Ok(_current) = self.enter()
            && self.synchronize().is_ok()
        {
            // SAFETY: the caller owned the allocation, and the GPU is idle.
            let _ = unsafe { result::free_sync(address) };
        }
    }
}
