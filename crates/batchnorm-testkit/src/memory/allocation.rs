//! The memory that a subject's calls run in.

use std::fmt::Debug;
use std::ops::Range;

use batchnorm_core::{Device, SCRATCH_ALIGN, Stream};

/// Allocates on a subject's device. These methods, and an [`Allocation`]'s, panic on failure.
pub trait Memory: Debug {
    /// Where the memory is.
    fn device(&self) -> Device;

    /// The stream that calls join.
    fn stream(&self) -> Stream {
        Stream::default()
    }

    /// That many bytes, with any content.
    fn allocate(&self, bytes: usize) -> Box<dyn Allocation + '_>;

    /// Like [`Self::allocate`], where calls may touch only the bytes of `argument`. The rest need
    /// only be there for [`Allocation::upload`] and [`Allocation::download`], and the argument need
    /// only be aligned for its values.
    fn allocate_around(&self, bytes: usize, _argument: Range<usize>) -> Box<dyn Allocation + '_> {
        self.allocate(bytes)
    }
}

/// Bytes on a device.
///
/// # Safety
///
/// [`Self::address`] must stay the same, and lead to the bytes that calls may touch, which nothing
/// else uses until this is dropped.
pub unsafe trait Allocation {
    /// Its first byte, which [`Memory::allocate`] aligns to [`SCRATCH_ALIGN`].
    fn address(&self) -> *mut u8;

    /// Copies `bytes` in at `offset`, ahead of any later call.
    fn upload(&mut self, offset: usize, bytes: &[u8]);

    /// Waits for the calls so far, and copies out from `offset`.
    fn download(&self, offset: usize, bytes: &mut [u8]);
}

/// Main memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HostMemory;

impl Memory for HostMemory {
    fn device(&self) -> Device {
        Device::Host
    }

    fn allocate(&self, bytes: usize) -> Box<dyn Allocation> {
        let whole = Box::into_raw(vec![0u8; bytes + SCRATCH_ALIGN].into_boxed_slice());
        let start = whole.cast::<u8>().map_addr(|address| address.next_multiple_of(SCRATCH_ALIGN));
        Box::new(HostAllocation {
            whole,
            aligned: std::ptr::slice_from_raw_parts_mut(start, bytes),
        })
    }
}

/// It holds raw pointers, because calls write through its address while it is shared.
struct HostAllocation {
    whole: *mut [u8],
    aligned: *mut [u8],
}

// SAFETY: `aligned` lies within a box that only `drop` frees.
unsafe impl Allocation for HostAllocation {
    fn address(&self) -> *mut u8 {
        self.aligned.cast()
    }

    fn upload(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: the bytes are initialised, and no host call outlasts `Plan::run`.
        (unsafe { &mut *self.aligned })[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn download(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: as for `upload`.
        bytes.copy_from_slice(&(unsafe { &*self.aligned })[offset..][..bytes.len()]);
    }
}

impl Drop for HostAllocation {
    fn drop(&mut self) {
        // SAFETY: it came from `Box::into_raw`.
        drop(unsafe { Box::from_raw(self.whole) });
    }
}
