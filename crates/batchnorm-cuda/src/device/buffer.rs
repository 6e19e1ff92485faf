//! Owned memory on a GPU.

use std::marker::PhantomData;

use batchnorm_core::{Buffer, BufferMut, Result, Stored, try_resize};
use cudarc::driver::sys::CUresult;

use super::context::Context;

/// Values in a GPU's memory. References to it convert into buffers, as references to a `Vec` do, so
/// with a layout it makes a tensor: `View::new(&buffer, &layout)`.
///
/// Making, downloading and dropping one wait for the GPU, which spoils any graph that is being
/// captured on it.
#[derive(Debug)]
pub struct DeviceBuffer<T> {
    context: &'static Context,
    /// Zero if it is empty.
    address: u64,
    len: usize,
    values: PhantomData<T>,
}

impl<T: Stored> DeviceBuffer<T> {
    pub(crate) fn upload(context: &'static Context, values: &[T]) -> Result<Self> {
        // SAFETY: the allocation is as long as the slice.
        Self::allocate(context, values.len(), |address, bytes| unsafe {
            context.api.cuMemcpyHtoD_v2(address, values.as_ptr().cast(), bytes)
        })
    }

    pub(crate) fn zeros(context: &'static Context, len: usize) -> Result<Self> {
        // SAFETY: that is the allocation's size.
        Self::allocate(context, len, |address, bytes| unsafe {
            context.api.cuMemsetD8_v2(address, 0, bytes)
        })
    }

    fn allocate(
        context: &'static Context,
        len: usize,
        fill: impl FnOnce(u64, usize) -> CUresult,
    ) -> Result<Self> {
        let (api, mut buffer) =
            (context.api, Self { context, address: 0, len, values: PhantomData });
        if len > 0 {
            let (_current, bytes, mut address) =
                (context.enter_primary()?, len.saturating_mul(size_of::<T>()), 0);
            // SAFETY: nothing reads the memory before it is filled.
            api.check_allocation(bytes, unsafe { api.cuMemAlloc_v2(&mut address, bytes) })?;
            buffer.address = address;
            api.check("filling a new buffer", fill(address, bytes))?;
            // The fill may still be under way, and a non-blocking stream would not wait for it.
            context.synchronize()?;
        }
        Ok(buffer)
    }

    /// Waits for the GPU, and copies the values to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let (api, mut values) = (self.context.api, Vec::<T>::new());
        try_resize(&mut values, self.len)?;
        let _current = self.context.enter()?;
        self.context.synchronize()?;
        if self.len > 0 {
            let (to, bytes) = (values.as_mut_ptr().cast(), self.len * size_of::<T>());
            // SAFETY: both hold `len` values.
            api.check("downloading", unsafe { api.cuMemcpyDtoH_v2(to, self.address, bytes) })?;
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
        let device = buffer.context.device;
        // SAFETY: the memory is initialised, and borrowed for `'a`.
        unsafe {
            Self::from_raw_parts(buffer.address().cast(), buffer.scalars(), T::SCALAR, device)
        }
    }
}

impl<'a, T: Stored> From<&'a mut DeviceBuffer<T>> for BufferMut<'a> {
    fn from(buffer: &'a mut DeviceBuffer<T>) -> Self {
        let device = buffer.context.device;
        // SAFETY: the memory is initialised, and borrowed exclusively for `'a`.
        unsafe {
            Self::from_raw_parts(buffer.address().cast(), buffer.scalars(), T::SCALAR, device)
        }
    }
}

impl<T> Drop for DeviceBuffer<T> {
    fn drop(&mut self) {
        self.context.free(self.address);
    }
}
