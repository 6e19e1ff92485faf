//! Host memory next to a guard page, so that a stray read kills the process as a stray write does.

use std::ops::Range;
use std::ptr::null_mut;

use batchnorm_core::{Device, SCRATCH_ALIGN};

use super::{Allocation, Memory};

/// A multiple of the page size of every supported system.
const PAGE: usize = 64 << 10;

/// The side of an argument that touches a guard page. As a [`Memory`], it places each argument so.
#[derive(Clone, Copy, Debug)]
pub enum Fence {
    /// The argument starts where a guard page ends.
    Before,
    /// It ends where one starts.
    After,
}

/// Zeroed pages between two guard pages.
#[derive(Debug)]
pub struct Fenced {
    mapping: *mut u8,
    room: usize,
}

impl Fenced {
    /// Room for at least `bytes`.
    pub fn new(bytes: usize) -> Self {
        use libc::{MAP_ANON, MAP_FAILED, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE};
        let room = bytes.max(1).next_multiple_of(PAGE);
        // SAFETY: the mapping is new, and the pages that are opened lie within it.
        unsafe {
            let flags = MAP_PRIVATE | MAP_ANON;
            let mapping = libc::mmap(null_mut(), room + 2 * PAGE, PROT_NONE, flags, -1, 0);
            let is_open = mapping != MAP_FAILED
                && libc::mprotect(mapping.byte_add(PAGE), room, PROT_READ | PROT_WRITE) == 0;
            assert!(is_open, "cannot map {bytes} bytes: {}", std::io::Error::last_os_error());
            Self { mapping: mapping.cast(), room }
        }
    }

    /// The `bytes` that are next to one of the guard pages.
    pub fn beside(&mut self, fence: Fence, bytes: usize) -> &mut [u8] {
        // SAFETY: these pages are open, initialised, and borrowed with `self`.
        let room = unsafe { std::slice::from_raw_parts_mut(self.mapping.add(PAGE), self.room) };
        match fence {
            Fence::Before => &mut room[..bytes],
            Fence::After => &mut room[self.room - bytes..],
        }
    }
}

impl Drop for Fenced {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows it.
        unsafe { libc::munmap(self.mapping.cast(), self.room + 2 * PAGE) };
    }
}

impl Memory for Fence {
    fn device(&self) -> Device {
        Device::Host
    }

    fn allocate(&self, bytes: usize) -> Box<dyn Allocation + '_> {
        let bytes = bytes.next_multiple_of(SCRATCH_ALIGN);
        self.allocate_around(bytes, 0..bytes)
    }

    fn allocate_around(&self, bytes: usize, argument: Range<usize>) -> Box<dyn Allocation + '_> {
        let (mapped, beyond) = match self {
            Self::Before => (argument.start..bytes, vec![0; argument.start]),
            Self::After => (0..argument.end, vec![0; bytes - argument.end]),
        };
        let mut pages = Fenced::new(mapped.len());
        let memory = &raw mut *pages.beside(*self, mapped.len());
        Box::new(Cut { _pages: pages, fence: *self, memory, beyond })
    }
}

/// An allocation that a guard page cuts in two.
struct Cut {
    _pages: Fenced,
    fence: Fence,
    /// The side with the argument. It is raw because calls write there while this is shared.
    memory: *mut [u8],
    /// Stands in for the other side.
    beyond: Vec<u8>,
}

impl Cut {
    fn whole(&self) -> Vec<u8> {
        // SAFETY: the pages are alive, and no host call outlasts `Plan::run`.
        let memory = unsafe { &*self.memory };
        match self.fence {
            Fence::Before => [&self.beyond, memory].concat(),
            Fence::After => [memory, &self.beyond].concat(),
        }
    }
}

// SAFETY: the argument lies in `memory`, within pages that only `drop` frees.
unsafe impl Allocation for Cut {
    fn address(&self) -> *mut u8 {
        match self.fence {
            Fence::Before => self.memory.cast::<u8>().wrapping_sub(self.beyond.len()),
            Fence::After => self.memory.cast(),
        }
    }

    fn upload(&mut self, offset: usize, bytes: &[u8]) {
        let mut whole = self.whole();
        whole[offset..][..bytes.len()].copy_from_slice(bytes);
        // SAFETY: as in `whole`.
        let memory = unsafe { &mut *self.memory };
        let [first, second] = match self.fence {
            Fence::Before => [&mut self.beyond, memory],
            Fence::After => [memory, &mut self.beyond],
        };
        first.copy_from_slice(&whole[..first.len()]);
        second.copy_from_slice(&whole[first.len()..]);
    }

    fn download(&self, offset: usize, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.whole()[offset..][..bytes.len()]);
    }
}
