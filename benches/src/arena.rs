//! The memory that all contenders share, so that they run on the very same data and pages.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};

use anyhow::{Context, Result};
use batchnorm::{Arg, DType, Element};
use batchnorm_core::with_element;
use fastrand::Rng;
use memmap2::MmapRaw;
use rustix::io::{FdFlags, fcntl_setfd};

use crate::job::{Job, PER_CHANNEL, Place, Pool};

/// The inputs repeat after this many random values, since copying is much quicker than drawing. It
/// is a prime, so that no channel or tensor lines up with another.
const PERIOD: usize = 1_000_003;

/// The range of the inputs. It is off centre, so that leaving out a mean gives a wrong result.
const INPUTS: Range<f64> = -1.5..2.5;

/// A process's mapping of the two pools.
///
/// The processes take turns, so while one runs, no other touches the memory.
#[derive(Debug)]
pub struct Memory([MmapRaw; 2]);

impl Memory {
    /// Maps the pools that [`Arena::descriptors`] names.
    pub fn map([inputs, outputs]: [RawFd; 2]) -> Result<Self> {
        let map = |descriptor: RawFd| {
            let map = MmapRaw::map_raw(descriptor)?;
            // PyTorch allocates some outputs itself, so only small pages can be the same for all. A
            // kernel without huge pages refuses the advice.
            #[cfg(target_os = "linux")]
            let _ = map.advise(memmap2::Advice::NoHugePage);
            anyhow::Ok(map)
        };
        Ok(Self([map(inputs)?, map(outputs)?]))
    }

    /// The address of a buffer, which is valid as long as this mapping is.
    pub fn address(&self, place: Place) -> *mut u8 {
        let pool = &self.0[place.pool as usize];
        assert!(place.offset + place.bytes <= pool.len(), "{place:?} is outside its pool");
        pool.as_mut_ptr().wrapping_add(place.offset)
    }
}

/// The owner of the pools. A page of them takes no memory until it is first used.
#[derive(Debug)]
pub struct Arena {
    files: [File; 2],
    memory: Memory,
    /// The type of the random values in the input pool, and how many bytes of it hold them.
    filled: (DType, usize),
}

impl Arena {
    /// Makes room for any one of `jobs`.
    pub fn new<'a>(jobs: impl Iterator<Item = &'a Job> + Clone) -> Result<Self> {
        let pool = |pool: Pool| {
            let bytes = jobs.clone().map(|job| job.extent[pool as usize]).max().unwrap_or(0);
            let file = anonymous_file()?;
            // A whole period fits in the widest type.
            file.set_len(bytes.max(PERIOD * size_of::<f64>()) as u64)?;
            // The workers inherit it.
            fcntl_setfd(&file, FdFlags::empty())?;
            anyhow::Ok(file)
        };
        let files = [pool(Pool::Inputs)?, pool(Pool::Outputs)?];
        let memory =
            Memory::map(files.each_ref().map(File::as_raw_fd)).context("cannot map the buffers")?;
        Ok(Self { files, memory, filled: (DType::F32, 0) })
    }

    /// The file descriptors that a child process maps.
    pub fn descriptors(&self) -> [RawFd; 2] {
        self.files.each_ref().map(File::as_raw_fd)
    }

    /// This process's mapping.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The content of a buffer.
    pub(crate) fn read(&self, place: Place) -> &[u8] {
        // SAFETY: as in `write`.
        unsafe { std::slice::from_raw_parts(self.memory.address(place), place.bytes) }
    }

    /// The content of a buffer, to change.
    pub(crate) fn write<T: bytemuck::Pod>(&mut self, place: Place) -> &mut [T] {
        // SAFETY: the place is inside the mapping, whose bytes are all initialised. No contender
        // runs while this process looks at the memory.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(self.memory.address(place), place.bytes) };
        bytemuck::cast_slice_mut(bytes)
    }

    /// Gives `job` its inputs and parameters, the same each time. Going from one element type to
    /// another writes all the inputs again.
    pub fn load(&mut self, job: &Job) {
        with_element!(job.dtype(), T => self.load_as::<T>(job));
    }

    fn load_as<T: Element>(&mut self, job: &Job) {
        self.fill_inputs::<T>(job.extent[Pool::Inputs as usize]);
        let mut rng = Rng::with_seed(1);
        let deviation = (INPUTS.end - INPUTS.start) / 12f64.sqrt();
        for layer in &job.layers {
            for (arg, place) in PER_CHANNEL.iter().filter_map(|&arg| Some((arg, layer.place(arg)?)))
            {
                // Calls in place feed on their own output. It must neither grow to infinity nor, in
                // backward, which has no shift, decay to subnormal numbers.
                let (low, high) = match arg {
                    Arg::Scale if matches!(layer.original, Some((Arg::Dy, _))) => {
                        (deviation, deviation)
                    }
                    Arg::Scale => (0.75, 1.0),
                    Arg::Variance | Arg::RunningVariance => (1.0, 2.0),
                    _ => (-0.5, 0.5),
                };
                let draw = || T::Param::from_f64(uniform(&mut rng, low..high));
                self.write(place).fill_with(draw);
            }
            if let Some((input, original)) = layer.original {
                let place = layer.place(input).expect("a layer has its inputs");
                let [from, to] = [original, place].map(|place| self.memory.address(place));
                // SAFETY: they are of one size and in different pools, and `self` is borrowed.
                unsafe { to.copy_from_nonoverlapping(from, place.bytes) };
            }
        }
    }

    fn fill_inputs<T: Element>(&mut self, bytes: usize) {
        let bytes = bytes.max(PERIOD * size_of::<T>());
        let filled = if self.filled.0 == T::DTYPE { self.filled.1 } else { 0 };
        let values = self.write::<T>(Place { pool: Pool::Inputs, offset: 0, bytes });
        let mut done = filled / size_of::<T>();
        if done == 0 {
            let mut rng = Rng::with_seed(0);
            values[..PERIOD].fill_with(|| T::from_f64(uniform(&mut rng, INPUTS)));
            done = PERIOD;
        }
        while done < values.len() {
            let (phase, left) = (done % PERIOD, values.len() - done);
            let len = left.min(PERIOD - phase);
            values.copy_within(phase..phase + len, done);
            done += len;
        }
        self.filled = (T::DTYPE, filled.max(bytes));
    }
}

fn uniform(rng: &mut Rng, range: Range<f64>) -> f64 {
    range.start + (range.end - range.start) * rng.f64()
}

/// A file in memory, outside `/dev/shm`, which containers keep small.
#[cfg(target_os = "linux")]
fn anonymous_file() -> std::io::Result<File> {
    Ok(rustix::fs::memfd_create("batchnorm-bench", rustix::fs::MemfdFlags::empty())?.into())
}

#[cfg(not(target_os = "linux"))]
use tempfile::tempfile as anonymous_file;
