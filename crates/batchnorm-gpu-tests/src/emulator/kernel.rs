//! Running the kernel's source through the shim.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use batchnorm_core::f16;
use cudarc::driver::sys::CUresult::{self, *};

use super::nvrtc::{Code, target};
use super::require;
use super::state::{capability, context, current, enqueue};

/// Few and small, so that small tensors fill them.
pub(super) const MULTIPROCESSORS: u32 = 5;
pub(super) const SHARED_BYTES: u32 = 100 << 10;
pub(super) const RESERVED_SHARED_BYTES: u32 = 1 << 10;

/// What a function gets unless it asks for more.
const DEFAULT_SHARED_BYTES: u32 = 48 << 10;

/// The shim's `Order`s. Their number is a prime, which keeps them out of step with a test's passes.
const ORDERS: [u32; 7] = [0, 1, 2, 3 | 8, 4, 5 | 8, 6];

#[repr(C)]
struct Grid {
    /// The compiler's, which define the variant.
    options: *const c_char,
    /// The kernel's name.
    entry: *const c_char,
    params: *const u8,
    /// The start and end of each allocation that the kernel may touch, in order.
    allocations: *const [u64; 2],
    allocation_count: usize,
    blocks: u32,
    blocks_at_once: u32,
    threads: u32,
    shared_bytes: u32,
    order: u32,
}

unsafe extern "C" {
    safe fn params_bytes() -> usize;
    /// Counts the loads of tensors, and returns what went wrong, or null. One thread at a time may
    /// call it.
    fn emulate(grid: &Grid, loads: &mut u64) -> *const c_char;
}

#[unsafe(no_mangle)]
extern "C" fn f16_to_float(bits: u16) -> f32 {
    f16::from_bits(bits).to_f32()
}

#[unsafe(no_mangle)]
extern "C" fn f16_pair(low: f32, high: f32) -> u32 {
    u32::from(f16::from_f32(low).to_bits()) | u32::from(f16::from_f32(high).to_bits()) << 16
}

/// A loaded variant.
#[derive(Clone, Copy)]
pub(super) struct Function {
    options: &'static CStr,
    entry: &'static CStr,
    gpu: usize,
    pub(super) most_shared_bytes: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Residency {
    /// Nothing is promised, so the blocks run one after another.
    Any,
    Cooperative,
}

pub(super) struct Launch {
    pub(super) grid: [u32; 3],
    pub(super) block: [u32; 3],
    pub(super) shared_bytes: u32,
    pub(super) stream: usize,
    pub(super) residency: Residency,
}

impl Function {
    /// A module is its first kernel. An emulated image is the compiler's options.
    pub(super) fn load(image: &CStr) -> Result<Self, CUresult> {
        let runs = match (target(image.to_bytes()), capability(current()?)) {
            ((Code::Machine, built), gpu) => built / 10 == gpu / 10 && built <= gpu,
            ((Code::Ptx, built), gpu) => built <= gpu,
        };
        require(runs, CUDA_ERROR_NO_BINARY_FOR_GPU, "the image must be for this GPU")?;
        let (options, entry) = (Box::leak(image.into()), c"batchnorm");
        Ok(Self { options, entry, gpu: current()?, most_shared_bytes: DEFAULT_SHARED_BYTES })
    }

    /// Another kernel of the module.
    pub(super) fn named(self, name: &CStr) -> Result<Self, CUresult> {
        let entry = [c"batchnorm", c"pack_mask"].into_iter().find(|&entry| entry == name);
        Ok(Self { entry: entry.ok_or(CUDA_ERROR_NOT_FOUND)?, ..self })
    }

    fn definition(&self, name: &str) -> u32 {
        let (options, prefix) = (self.options.to_string_lossy(), format!("-D{name}="));
        let value = options.split(' ').find_map(|option| option.strip_prefix(&prefix));
        value.and_then(|value| value.parse().ok()).expect("the macro is defined")
    }

    /// How many blocks fit on a multiprocessor.
    pub(super) fn occupancy(&self, shared_bytes: u32) -> u32 {
        (SHARED_BYTES / (shared_bytes + RESERVED_SHARED_BYTES)).min(self.definition("BLOCKS"))
    }

    pub(super) unsafe fn launch(
        self,
        launch: &Launch,
        arguments: *mut *mut c_void,
    ) -> Result<(), CUresult> {
        // Each thread goes through the orders in turn, from a start of its own.
        static THREADS: AtomicU32 = AtomicU32::new(0);
        thread_local!(static LAUNCHES: Cell<u32> = Cell::new(THREADS.fetch_add(1, Relaxed)));
        let &Launch { grid: [blocks, ..], shared_bytes, .. } = launch;
        let threads = self.definition("THREADS");
        let shaped = blocks > 0 && launch.grid[1..] == [1, 1] && launch.block == [threads, 1, 1];
        require(shaped, CUDA_ERROR_INVALID_VALUE, "the grid is a row of the variant's blocks")?;
        require(
            self.gpu == current()?,
            CUDA_ERROR_INVALID_HANDLE,
            "the function is of this context",
        )?;
        let fits = shared_bytes <= self.most_shared_bytes;
        require(
            fits,
            CUDA_ERROR_INVALID_VALUE,
            "shared memory must be within the function's limit",
        )?;
        let blocks_at_once = if launch.residency == Residency::Cooperative { blocks } else { 1 };
        let multiprocessors = context()?.green.unwrap_or(MULTIPROCESSORS);
        let room = self.occupancy(shared_bytes) * multiprocessors;
        if launch.residency == Residency::Cooperative && blocks > room {
            return Err(CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
        }

        let params = std::slice::from_raw_parts((*arguments).cast::<u8>(), params_bytes()).to_vec();
        let order = ORDERS[LAUNCHES.replace(LAUNCHES.get() + 1) as usize % ORDERS.len()];
        enqueue(launch.stream, move |state| {
            let own = state.allocations.iter().filter(|(_, (_, gpu))| *gpu == self.gpu);
            let allocations: Vec<_> = own.map(|(&start, &(end, _))| [start, end]).collect();
            let mut loads = 0;
            let grid = Grid {
                options: self.options.as_ptr(),
                entry: self.entry.as_ptr(),
                params: params.as_ptr(),
                allocations: allocations.as_ptr(),
                allocation_count: allocations.len(),
                blocks,
                blocks_at_once,
                threads,
                shared_bytes,
                order,
            };
            let fault = emulate(&grid, &mut loads);
            crate::note(|trace| trace.loads += loads);
            let why = if fault.is_null() { c"" } else { CStr::from_ptr(fault) };
            require(fault.is_null(), CUDA_ERROR_LAUNCH_FAILED, &why.to_string_lossy())
        })
    }
}
