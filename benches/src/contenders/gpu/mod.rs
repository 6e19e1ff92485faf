//! The contenders on a GPU. Each works on copies of a layer's buffers in the memory of the first
//! GPU, queues its calls on the default stream, and is timed by events there.

mod cudnn;
mod floor;
mod ours;

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result};
use batchnorm::Arg;
use batchnorm::gpu::{DeviceBuffer, Gpu};
use cudarc::driver::result::{self, event};
use cudarc::driver::sys::{CUevent, CUevent_flags};
use itertools::Itertools;

use super::{Contender, Prepared, torch};
use crate::arena::Memory;
use crate::job::{Job, Layer, Place, Pool};
use crate::row::Pass;
use crate::timing::{Budget, Samples};

pub use self::ours::cudnn_overhead;

/// Every contender on a GPU.
pub const ALL: &[Contender] =
    &[ours::OURS, cudnn::CUDNN, torch::EAGER_ON_GPU, torch::COMPILED_ON_GPU, floor::FLOOR];

/// How long each way of a contender is timed, to pick the best.
const TRIAL: Duration = Duration::from_millis(3);

/// The alignment that kernels can tell from a better one. A copy keeps its original's.
const VECTOR: usize = 16;

/// One layer's calls on one copy of its buffers.
trait Launches: Sized + 'static {
    /// One of the ways in which the contender can run a row.
    type Way: Copy + Debug;
    /// It is timed in the fastest of these.
    const WAYS: &[Self::Way];

    /// Binds the buffers, which outlive it, or declines them with `None`.
    fn new(mirror: &Mirror, way: Self::Way) -> Result<Option<Self>>;

    /// Queues one pass. A backward pass comes after its forward pass.
    fn run(&mut self, pass: Pass) -> Result<()>;

    /// What runs that pass, in a few words.
    fn implementation(&mut self, pass: Pass) -> Result<String>;
}

/// A layer's buffers on the GPU.
struct Mirror {
    gpu: &'static Gpu,
    layer: Layer,
    buffers: Vec<(Place, DeviceBuffer<u8>)>,
}

impl Mirror {
    fn new(layer: &Layer, memory: &Memory) -> Result<Self> {
        let gpu = Gpu::new(0)?;
        let mut mirror = Self { gpu, layer: layer.clone(), buffers: Vec::new() };
        for place in Arg::ALL.iter().filter_map(|&arg| layer.place(arg)) {
            // A call in place has two names for one buffer.
            if mirror.buffers.iter().all(|(known, _)| *known != place) {
                let lead = place.offset % VECTOR;
                let start = memory.address(place).wrapping_sub(lead);
                // SAFETY: the lead is in the pool too, and no other process runs now.
                let bytes = unsafe { std::slice::from_raw_parts(start, lead + place.bytes) };
                mirror.buffers.push((place, gpu.upload(bytes)?));
            }
        }
        Ok(mirror)
    }

    fn address(&self, place: Place) -> *mut u8 {
        let (_, buffer) = self.buffers.iter().find(|it| it.0 == place).expect("it is the layer's");
        buffer.address().wrapping_add(place.offset % VECTOR)
    }

    /// An argument's address, or null if the layer lacks it.
    fn find(&self, arg: Arg) -> *mut u8 {
        self.layer.place(arg).map_or(std::ptr::null_mut(), |place| self.address(place))
    }

    /// Copies the outputs back, to be checked.
    fn publish(&self, memory: &Memory) -> Result<()> {
        let _current = self.gpu.enter()?;
        for &(place, _) in self.buffers.iter().filter(|(place, _)| place.pool == Pool::Outputs) {
            // SAFETY: both have the place's size, and no other process runs now.
            unsafe {
                let host = std::slice::from_raw_parts_mut(memory.address(place), place.bytes);
                result::memcpy_dtoh_sync(host, self.address(place) as u64)?;
            }
        }
        Ok(())
    }
}

/// One way's calls on each copy of the buffers. They take turns, so that none finds its inputs in
/// the L2 cache.
struct Rotation<L> {
    copies: Vec<L>,
    next: usize,
}

impl<L: Launches> Rotation<L> {
    /// Binds each copy, and runs the job on it once.
    fn new(job: &Job, mirrors: &[Mirror], way: L::Way) -> Result<Option<Self>> {
        let copies = mirrors.iter().map(|mirror| L::new(mirror, way));
        let Some(copies) = copies.try_collect()? else { return Ok(None) };
        let mut rotation = Self { copies, next: 0 };
        for copy in &mut rotation.copies {
            job.setup.iter().chain(&job.steps).try_for_each(|step| copy.run(step.pass))?;
        }
        Ok(Some(rotation))
    }

    fn time(&mut self, pass: Pass, budget: Budget) -> Result<Samples> {
        let _current = Gpu::new(0)?.enter()?;
        let [start, end] = [Event::new()?, Event::new()?];
        budget.sample_batches(|calls| {
            // An untimed call keeps the GPU busy while the first timed one is queued.
            for call in 0..=calls {
                self.copies[self.next].run(pass)?;
                self.next = (self.next + 1) % self.copies.len();
                if call == 0 {
                    start.record()?;
                }
            }
            end.record()?;
            // SAFETY: both are live and recorded.
            unsafe {
                event::synchronize(end.0)?;
                Ok(f64::from(event::elapsed(start.0, end.0)?) / 1e3)
            }
        })
    }
}

struct Event(CUevent);

impl Event {
    fn new() -> Result<Self> {
        Ok(Self(event::create(CUevent_flags::CU_EVENT_DEFAULT)?))
    }

    fn record(&self) -> Result<()> {
        // SAFETY: the event is live, and null is the default stream.
        Ok(unsafe { event::record(self.0, std::ptr::null_mut()) }?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        let _ = unsafe { event::destroy(self.0) };
    }
}

/// A row that is ready to be timed.
struct OnGpu<L> {
    rotation: Rotation<L>,
    pass: Pass,
    _mirrors: Vec<Mirror>,
}

impl<L: Launches> OnGpu<L> {
    fn new(job: &Job, memory: &Memory) -> Result<Option<Self>> {
        let layer = job.layers.iter().exactly_one().ok().context("a GPU runs no chains")?;
        let (gpu, pass) = (Gpu::new(0)?, layer.row.pass);
        let _current = gpu.enter()?;
        let mirrors: Vec<_> = (0..job.copies).map(|_| Mirror::new(layer, memory)).try_collect()?;
        let mut ways = L::WAYS.to_vec();
        if ways.len() > 1 {
            let mut timed = Vec::new();
            for way in ways {
                if let Some(mut rotation) = Rotation::<L>::new(job, &mirrors, way)? {
                    timed.push((rotation.time(pass, Budget::new(TRIAL))?.warm_us(), way));
                }
            }
            ways = timed
                .into_iter()
                .min_by(|a, b| a.0.total_cmp(&b.0))
                .map(|it| it.1)
                .into_iter()
                .collect();
        }
        let Some(&way) = ways.first() else { return Ok(None) };
        let Some(rotation) = Rotation::new(job, &mirrors, way)? else { return Ok(None) };
        gpu.synchronize()?;
        mirrors[0].publish(memory)?;
        Ok(Some(Self { rotation, pass, _mirrors: mirrors }))
    }

    fn prepare<'m>(job: &Job, memory: &'m Memory) -> Result<Option<Box<dyn Prepared + 'm>>> {
        Ok(Self::new(job, memory)?.map(|prepared| Box::new(prepared) as _))
    }
}

impl<L: Launches> Prepared for OnGpu<L> {
    fn implementation(&mut self) -> Result<String> {
        self.rotation.copies[0].implementation(self.pass)
    }

    fn time(&mut self, budget: Budget) -> Result<Samples> {
        self.rotation.time(self.pass, budget)
    }
}

#[cfg(test)]
mod tests {
    use batchnorm::DType;
    use batchnorm_gpu_tests::Machine;

    use super::*;
    use crate::arena::Arena;
    use crate::check::{Coverage, Verdict, poison};
    use crate::contenders::{Device, Program, Role};
    use crate::overhead::Overhead;
    use crate::row::Row;
    use crate::suite;

    #[test]
    fn each_contender_computes_every_kind_of_row() {
        let Some(_) = Machine::get() else { return };
        let shrink = |row: Row| Row { shape: [3, 8, 5, 4][..row.shape.len()].into(), ..row };
        let kind = |row: &Row| (row.shape.len(), row.epilogue, row.layout, row.dtype, row.pass);
        let rows = suite::standard()
            .into_iter()
            .filter(|row| row.shape.len() < 5 && row.dtype != DType::BF16);
        let job = |row| Job { copies: 2, ..Job::row(&shrink(row)).unwrap() };
        let jobs = rows.unique_by(kind).sorted_by_key(|row| row.dtype as u8).map(job).collect_vec();
        let mut arena = Arena::new(jobs.iter()).unwrap();
        for (job, contender) in jobs.iter().cartesian_product(ALL) {
            let Program::Rust(prepare) = contender.program else { continue };
            poison(&job.layers[0], &mut arena);
            arena.load(job);
            let mut prepared = prepare(job, arena.memory()).unwrap().unwrap();
            assert!(!prepared.time(Budget::new(Duration::ZERO)).unwrap().0.is_empty());
            if contender.role != Role::Floor {
                let verdict = Coverage::All.check(&job.layers[0], &arena, Role::Peer).unwrap();
                assert_eq!(verdict, Verdict::Right, "{}: {}", contender.name, job.name());
            }
        }
        let is_measured = |row: &Row| Overhead::is_measured_on(row, Device::Cuda);
        cudnn_overhead(&suite::standard().into_iter().find(is_measured).unwrap()).unwrap();
    }
}
