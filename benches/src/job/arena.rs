//! The memory that all contenders share, so that they run on the very same data and pages.

use std::fs::File;
use std::os::fd::RawFd;

use anyhow::{Context, Result};
use batchnorm::{Buffer, BufferMut, Device, Layout, View, ViewMut};
use batchnorm_core::{Arg, Scalar};
use bytemuck::Pod;
use itertools::Itertools;
use memmap2::MmapRaw;
use rustix::io::{FdFlags, fcntl_setfd};

use super::placement::Layer;
use crate::rows::Row;

/// A mapping that lasts as long as the process. A page takes no memory until it is first used.
#[derive(Clone, Copy)]
pub(crate) struct Arena(&'static MmapRaw);

impl Arena {
    /// Makes the file to map, which child processes inherit. On Linux it is in memory, and outside
    /// `/dev/shm`, which containers keep small.
    pub(crate) fn file(bytes: usize) -> Result<File> {
        #[cfg(target_os = "linux")]
        let file = File::from(rustix::fs::memfd_create("bench", rustix::fs::MemfdFlags::empty())?);
        #[cfg(not(target_os = "linux"))]
        let file = tempfile::tempfile()?;
        file.set_len(bytes as u64)?;
        fcntl_setfd(&file, FdFlags::empty())?;
        Ok(file)
    }

    pub(crate) fn map(file: RawFd) -> Result<Self> {
        let map = MmapRaw::map_raw(file).context("cannot map the buffers")?;
        // PyTorch allocates some outputs itself, so only small pages can be the same for all. A
        // kernel without huge pages refuses the advice.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::NoHugePage);
        Ok(Self(Box::leak(Box::new(map))))
    }

    /// # Safety
    ///
    /// While the buffers are in use, no other process or `Buffers` uses the layer's memory.
    pub(crate) unsafe fn bind(self, layer: &Layer) -> Result<Buffers> {
        assert!(layer.end <= self.0.len(), "{} is outside the arena", layer.row);
        // SAFETY: it is mapped for good, and the rest is the caller's promise.
        unsafe { Buffers::new(layer, self.0.as_mut_ptr(), Device::Host) }
    }
}

/// A layer's buffers. One that it lacks is empty, and null.
pub(crate) struct Buffers {
    pub(crate) row: Row,
    pub(crate) device: Device,
    /// The address, length and type of each, at the index of its [`Arg`].
    arrays: Vec<(*mut u8, usize, Scalar)>,
    layouts: Vec<Layout>,
}

impl Buffers {
    /// # Safety
    ///
    /// The layer's bytes from `start` on are initialised memory of `device` that outlives the
    /// buffers, and that nothing else uses while they are in use.
    pub(crate) unsafe fn new(layer: &Layer, start: *mut u8, device: Device) -> Result<Self> {
        let row = layer.row.clone();
        let array = |&arg: &Arg| match (layer.places.get(&arg.to_string()), row.scalar_of(arg)) {
            (Some(at), scalar) => (start.wrapping_add(at.start), at.len() / scalar.size(), scalar),
            (None, scalar) => (std::ptr::null_mut(), 0, scalar),
        };
        let layouts = Arg::TENSORS.iter().map(|&arg| row.layout_of(arg)).try_collect()?;
        Ok(Self { arrays: Arg::ALL.iter().map(array).collect(), layouts, device, row })
    }

    pub(crate) fn address(&self, arg: Arg) -> *mut u8 {
        self.arrays[arg as usize].0
    }

    pub(crate) fn layout(&self, tensor: Arg) -> &Layout {
        &self.layouts[tensor as usize]
    }

    fn on_host(&self, arg: Arg) -> Option<*mut [u8]> {
        assert_eq!(self.device, Device::Host);
        let (address, len, scalar) = self.arrays[arg as usize];
        (len > 0).then(|| std::ptr::slice_from_raw_parts_mut(address, len * scalar.size()))
    }

    pub(crate) fn values<T: Pod>(&self, arg: Arg) -> &[T] {
        // SAFETY: the promise of `new`.
        self.on_host(arg).map_or(&[], |bytes| bytemuck::cast_slice(unsafe { &*bytes }))
    }

    pub(crate) fn values_mut<T: Pod>(&mut self, arg: Arg) -> &mut [T] {
        // SAFETY: the promise of `new`, and `self` is borrowed alone.
        self.on_host(arg).map_or(&mut [], |bytes| bytemuck::cast_slice_mut(unsafe { &mut *bytes }))
    }

    pub(crate) fn read(&self, arg: Arg) -> Buffer<'_> {
        let (address, len, scalar) = self.arrays[arg as usize];
        // SAFETY: the promise of `new`.
        unsafe { Buffer::from_raw_parts(address, len, scalar, self.device) }
    }

    /// # Safety
    ///
    /// Nothing else refers to this buffer while the result lives.
    pub(crate) unsafe fn write(&self, arg: Arg) -> BufferMut<'_> {
        let (address, len, scalar) = self.arrays[arg as usize];
        // SAFETY: the promises of `new` and of the caller.
        unsafe { BufferMut::from_raw_parts(address, len, scalar, self.device) }
    }

    pub(crate) fn view(&self, tensor: Arg) -> batchnorm::Result<View<'_>> {
        View::new(self.read(tensor), self.layout(tensor))
    }

    /// # Safety
    ///
    /// That of [`Self::write`].
    pub(crate) unsafe fn view_mut(&self, tensor: Arg) -> batchnorm::Result<ViewMut<'_>> {
        // SAFETY: the caller's promise.
        ViewMut::new(unsafe { self.write(tensor) }, self.layout(tensor))
    }
}
