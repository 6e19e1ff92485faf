//! Our own kernels, through the public facade.

use std::time::Instant;

use anyhow::{Context as _, Result};
use batchnorm::Context;
use batchnorm::gpu::{DeviceBuffer, Gpu};

use super::cudnn::Direct;
use super::{Launches, Mirror, OnGpu};
use crate::arena::Arena;
use crate::contenders::ours::{self, Lent, Ours};
use crate::contenders::{Calls, Contender, Program};
use crate::job::Job;
use crate::overhead::Overhead;
use crate::row::{Pass, Row, Variation};
use crate::timing::median;

pub(super) const OURS: Contender = Contender {
    program: Program::Rust(OnGpu::<Facade>::prepare),
    // By default cuDNN is asked first.
    environment: &[("BATCHNORM_BACKEND", "cuda")],
    ..ours::OURS
};

/// Few enough for the driver's queue to take them without waiting for the GPU.
const QUEUED_CALLS: usize = 100;
const OVERHEAD_ROUNDS: usize = 9;

struct Facade {
    ours: Ours<'static>,
    _lent: (DeviceBuffer<u64>, DeviceBuffer<u8>),
}

impl Facade {
    fn bind(mirror: &Mirror, context: &Context) -> Result<Self> {
        let (gpu, layer) = (mirror.gpu, &mirror.layer);
        let bind = |batches: &DeviceBuffer<u64>, attachment: &DeviceBuffer<u8>| {
            let attachment =
                std::ptr::slice_from_raw_parts_mut(attachment.address(), attachment.len());
            let lent = Lent { batches: batches.address(), attachment, tag: batchnorm::Tag::NONE };
            Ours::on_device(layer, gpu.device(), |place| mirror.address(place), Some(lent))
        };
        let (batches, mut attachment) = (gpu.zeros(1)?, gpu.zeros(0)?);
        if matches!(layer.row.pass, Pass::Forward | Pass::Backward) {
            let plan = context.plan(&bind(&batches, &attachment)?.op(Pass::Forward)?)?;
            attachment = gpu.zeros(plan.attachment_bytes())?;
        }
        Ok(Self { ours: bind(&batches, &attachment)?, _lent: (batches, attachment) })
    }
}

impl Launches for Facade {
    type Way = ();
    const WAYS: &[()] = &[()];

    fn new(mirror: &Mirror, (): ()) -> Result<Option<Self>> {
        // The layer is for the host.
        let runs = mirror.layer.row.variation != Some(Variation::Allocating);
        runs.then(|| Self::bind(mirror, Context::global()?)).transpose()
    }

    fn run(&mut self, pass: Pass) -> Result<()> {
        self.ours.run(pass)
    }

    fn implementation(&mut self, pass: Pass) -> Result<String> {
        self.ours.implementation(pass)
    }
}

/// The host's time for queueing a forward row through the facade's cuDNN backend, and by calling
/// cuDNN directly.
pub fn cudnn_overhead(row: &Row) -> Result<Overhead> {
    let job = Job::row(row)?;
    let mut arena = Arena::new([&job].into_iter())?;
    arena.load(&job);
    let (gpu, context) = (Gpu::new(0)?, Context::builder().only("cudnn").build()?);
    let (_current, mirror) = (gpu.enter()?, Mirror::new(&job.layers[0], arena.memory())?);
    let mut facade = Facade::bind(&mirror, &context)?;
    let mut direct = Direct::new(&mirror, Direct::WAYS[0])?.context("cuDNN declines the row")?;
    let time = |call: &mut dyn FnMut() -> Result<()>| {
        gpu.synchronize()?;
        let start = Instant::now();
        (0..QUEUED_CALLS).try_for_each(|_| call())?;
        anyhow::Ok(start.elapsed().as_secs_f64() * 1e6 / QUEUED_CALLS as f64)
    };
    let (mut facades, mut directs) = (Vec::new(), Vec::new());
    for _ in 0..OVERHEAD_ROUNDS {
        facades.push(time(&mut || Ok(context.run(facade.ours.op(row.pass)?)?))?);
        directs.push(time(&mut || direct.run(row.pass))?);
    }
    Ok(Overhead { facade_us: median(facades), kernel_us: median(directs) })
}
