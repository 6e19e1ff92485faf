//! A row in the memory of the first GPU, timed as replays of a CUDA graph, so that no contender
//! pays for its launches.

use std::ptr::null_mut;

use anyhow::{Context, Result};
use batchnorm::gpu::{DeviceBuffer, Gpu};
use batchnorm::{Buffer, Layout, Moments, Op, Stream, View};
use batchnorm_core::Arg;
use cudarc::driver::result::{self, event, graph, stream};
use cudarc::driver::sys::{self, CUevent_flags, CUstreamCaptureMode};
use itertools::Itertools;

use crate::contenders::calls::Prepared;
use crate::job::{Arena, Buffers, Job};
use crate::rows::Pass;
use crate::timing::Turn;

/// One layer's calls on one copy of its buffers.
pub(crate) trait Launches: Sized + 'static {
    type Way: Copy;
    /// The ways in which the contender may run a row.
    const WAYS: &[Self::Way];

    /// Takes the buffers, or declines them with `None`.
    fn new(buffers: Buffers, way: Self::Way, queue: &Queue) -> Result<Option<Self>>;

    /// Queues one pass. A backward pass comes after its forward pass.
    fn run(&mut self, pass: Pass) -> Result<()>;

    /// What runs that pass, in a few words.
    fn implementation(&self, pass: Pass) -> String;
}

/// A stream that lasts as long as the process. It is ordered with the default stream, on which
/// memory is cleared and copied.
#[derive(Clone, Copy)]
pub(crate) struct Queue(sys::CUstream);

impl Queue {
    /// It leaves the GPU's context current for good.
    fn get() -> Result<Self> {
        thread_local!(static QUEUE: std::cell::Cell<Option<Queue>> = Default::default());
        if QUEUE.get().is_none() {
            std::mem::forget(Gpu::new(0)?.enter()?);
            QUEUE.set(Some(Self(stream::create(stream::StreamKind::Default)?)));
        }
        QUEUE.get().context("it was just made")
    }

    pub(super) fn raw(self) -> sys::CUstream {
        self.0
    }

    pub(super) fn stream(self) -> Stream {
        // SAFETY: it is never destroyed, and dropping a buffer waits for the GPU.
        unsafe { Stream::from_raw(self.0.cast()) }
    }

    fn capture(self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mut executable = null_mut();
        // SAFETY: the stream is live, and the graph is used only while it is.
        unsafe {
            stream::begin_capture(self.0, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
            work()?;
            let captured = stream::end_capture(self.0)?;
            sys::cuGraphInstantiateWithFlags(&mut executable, captured, 0).result()?;
            graph::destroy(captured)?;
        }
        Ok(Graph(executable))
    }
}

struct Graph(sys::CUgraphExec);

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver lets its replays finish.
        let _ = unsafe { graph::exec_destroy(self.0) };
    }
}

struct OnGpu<L> {
    job: Job,
    repeats: usize,
    host: Buffers,
    /// The first copy, whose outputs are checked.
    first: Buffers,
    /// For each way, its calls on each copy, and their graph.
    ways: Vec<(Vec<L>, Option<Graph>)>,
    memory: DeviceBuffer<u8>,
}

pub(crate) fn prepare<L: Launches>(job: &Job, arena: Arena) -> Result<Option<Box<dyn Prepared>>> {
    let replica = job.on_gpu.as_ref().context("the job is for the host")?;
    let (gpu, queue, bytes) = (Gpu::new(0)?, Queue::get()?, replica.layer.end);
    let memory = gpu.zeros::<u8>(replica.copies * bytes)?;
    let start = memory.address();
    // SAFETY: the copy is within the memory, which outlives it. The ways take turns.
    let copy = |at| unsafe { Buffers::new(&replica.layer, start.add(at * bytes), gpu.device()) };
    // SAFETY: the processes take turns, and each has one job at a time.
    let (host, first) = (unsafe { arena.bind(&job.layers[0]) }?, copy(0)?);
    let (job, repeats) = (job.clone(), replica.repeats);
    let mut it = OnGpu { job, repeats, host, first, ways: Vec::new(), memory };
    for &way in L::WAYS {
        let copies = (0..replica.copies).map(|at| L::new(copy(at)?, way, &queue));
        it.ways.extend(copies.collect::<Result<Option<_>>>()?.map(|copies| (copies, None)));
    }
    Ok(Some(Box::new(it)))
}

/// Repeats the first `part` bytes from `start` on until there are `all`.
///
/// # Safety
///
/// They are device memory that only this thread's queued work uses.
unsafe fn repeat(start: *mut u8, mut part: usize, all: usize) -> Result<()> {
    while part < all {
        let (from, bytes) = (start as u64, part.min(all - part));
        // SAFETY: both ranges are within the caller's.
        unsafe { result::memcpy_dtod_async(from + part as u64, from, bytes, Queue::get()?.0) }?;
        part += bytes;
    }
    Ok(())
}

impl<L> OnGpu<L> {
    fn upload(&self) -> Result<()> {
        for &arg in Arg::ALL.iter().filter(|&&arg| !self.host.address(arg).is_null()) {
            let (bytes, start) = (self.host.values::<u8>(arg), self.first.address(arg));
            let repeats = if Arg::TENSORS.contains(&arg) { self.repeats } else { 1 };
            // SAFETY: the buffer on the GPU is that many times the host's.
            unsafe {
                result::memcpy_htod_sync(start as u64, bytes)?;
                repeat(start, bytes.len(), repeats * bytes.len())?;
            }
        }
        let copy = self.job.on_gpu.as_ref().map_or(0, |replica| replica.layer.end);
        // SAFETY: it is the whole of our memory.
        unsafe { repeat(self.memory.address(), copy, self.memory.len()) }
    }

    /// Whether each repeat of a tensor has the mean and the variance of the first, as the GPU
    /// measures them. A value that was not written is a NaN, and spoils both.
    fn repeats(&self, tensor: Arg) -> Result<bool> {
        let (gpu, values): (_, Buffer) = (Gpu::new(0)?, self.first.read(tensor));
        let layout = Layout::contiguous(&[1, self.repeats, values.len() / self.repeats], 1)?;
        let mut moments = gpu.zeros::<Moments>(self.repeats)?;
        batchnorm::run(Op::moments(View::new(values, &layout)?, &mut moments))?;
        let moments = moments.to_vec()?;
        let Moments { mean, variance, .. } = moments[0];
        Ok(moments.iter().all(|it| {
            (it.mean - mean).abs() <= 1e-4 * variance.sqrt()
                && (it.variance - variance).abs() <= 1e-4 * variance
        }))
    }
}

impl<L: Launches> Prepared for OnGpu<L> {
    fn ways(&self) -> usize {
        self.ways.len()
    }

    fn once(&mut self, way: usize) -> Result<String> {
        self.upload()?;
        let (copies, graph) = &mut self.ways[way];
        let mut run = |calls: &[(usize, Pass)]| {
            copies.iter_mut().try_for_each(|it| calls.iter().try_for_each(|call| it.run(call.1)))
        };
        run(&self.job.calls().collect_vec())?;
        *graph = Some(Queue::get()?.capture(|| run(&self.job.timed))?);
        Gpu::new(0)?.synchronize()?;
        for arg in [Arg::Y, Arg::Dx, Arg::DResidual, Arg::DScale, Arg::DShift] {
            let from = self.first.address(arg) as u64;
            let is_whole = self.repeats == 1 || !Arg::TENSORS.contains(&arg);
            if from != 0 && (is_whole || self.repeats(arg)?) {
                // SAFETY: the buffer on the GPU is at least as large as the host's.
                unsafe { result::memcpy_dtoh_sync(self.host.values_mut::<u8>(arg), from) }?;
            }
        }
        Ok(self.ways[way].0[0].implementation(self.host.row.pass))
    }

    fn time(&mut self, way: usize, turn: Turn) -> Result<Vec<f64>> {
        let (graph, queue) = (self.ways[way].1.as_ref().context("it has not run")?, Queue::get()?);
        let create = |_| event::create(CUevent_flags::CU_EVENT_DEFAULT);
        let events: Vec<_> = (0..=turn.bursts).map(create).try_collect()?;
        // SAFETY: the graph, its memory and the stream are live, and so are the events until the end.
        unsafe {
            // An untimed replay keeps the GPU busy while the first timed one is queued.
            for (index, &end) in events.iter().enumerate() {
                let calls = if index == 0 { 1 } else { turn.calls };
                (0..calls).try_for_each(|_| graph::launch(graph.0, queue.0))?;
                event::record(end, queue.0)?;
            }
            Gpu::new(0)?.synchronize()?;
            let seconds = |it: &[_]| event::elapsed(it[0], it[1]).map(|ms| f64::from(ms) / 1e3);
            let seconds = events.windows(2).map(seconds).try_collect()?;
            events.into_iter().try_for_each(|it| event::destroy(it))?;
            Ok(seconds)
        }
    }
}
