//! Our own kernels, through the public facade, in scratch that is lent as a framework lends it.

use anyhow::Result;
use batchnorm::gpu::{DeviceBuffer, Gpu};
use batchnorm::{BufferMut, ForwardRecord, Op, Plan, SavedMut, SavedRef, Stream};
use batchnorm_core::Arg;
use rayon::prelude::*;

use super::replay::{Launches, Queue};
use crate::contenders::ours::{Kept, op};
use crate::job::{Buffers, Job};
use crate::rows::{Pass, Variation};

pub(crate) struct Planned {
    layer: Layer,
    /// Of the forward pass, and of the backward pass.
    plans: Vec<Plan>,
    scratch: DeviceBuffer<u8>,
}

struct Layer {
    buffers: Buffers,
    stream: Stream,
    saved: BufferMut<'static>,
    workspace: DeviceBuffer<u8>,
    record: ForwardRecord,
}

impl Layer {
    fn new(buffers: Buffers, stream: Stream) -> Result<Self> {
        let (it, workspace) = (buffers.read(Arg::Saved), Gpu::new(0)?.zeros(0)?);
        // SAFETY: it lives beside the buffers, whose ops do not name it.
        let saved = unsafe {
            BufferMut::from_raw_parts(it.address().cast_mut(), it.len(), it.scalar(), it.device())
        };
        Ok(Self { buffers, stream, saved, workspace, record: ForwardRecord::default() })
    }

    fn op(&mut self, pass: Pass) -> batchnorm::Result<Op<'_>> {
        let Self { buffers, saved, workspace, record, .. } = self;
        let activation = buffers.row.epilogue.activation();
        let op = if pass.is_backward() {
            let saved = SavedRef::new(saved.as_buffer(), record).with_workspace(&*workspace);
            op(buffers, activation, pass, Kept::From(saved))?
        } else {
            let saved = SavedMut::lent(saved.reborrow()).with_workspace(workspace);
            op(buffers, activation, pass, Kept::Into(saved))?.record(record)
        };
        Ok(op.stream(self.stream))
    }

    fn plan(&mut self) -> Result<Vec<Plan>> {
        let (pass, gpu) = (self.buffers.row.pass, Gpu::new(0)?);
        let mut plans = vec![batchnorm::plan(&self.op(pass.forward())?)?];
        self.workspace = gpu.zeros(plans[0].attachment_bytes())?;
        if pass.is_backward() {
            self.record = self.op(pass.forward())?.planned_record()?;
            plans.push(batchnorm::plan(&self.op(pass)?)?);
        }
        Ok(plans)
    }
}

impl Launches for Planned {
    type Way = ();
    const WAYS: &[()] = &[()];

    fn new(buffers: Buffers, (): (), queue: &Queue) -> Result<Option<Self>> {
        // These are the host's work, which a graph leaves out.
        if matches!(buffers.row.variation, Some(Variation::Allocating | Variation::FirstCall)) {
            return Ok(None);
        }
        let mut layer = Layer::new(buffers, queue.stream())?;
        let plans = layer.plan()?;
        let bytes = plans.iter().map(Plan::scratch_bytes).fold(0, usize::max);
        Ok(Some(Self { layer, plans, scratch: Gpu::new(0)?.zeros(bytes)? }))
    }

    fn run(&mut self, pass: Pass) -> Result<()> {
        let plan = &self.plans[usize::from(pass.is_backward())];
        Ok(plan.run(self.layer.op(pass)?, &mut self.scratch)?)
    }

    fn implementation(&self, pass: Pass) -> String {
        let plan = &self.plans[usize::from(pass.is_backward())];
        format!("{} {}", plan.backend(), plan.kernel())
    }
}

/// Compiles the jobs' kernels side by side. The contender's process finds them in the disk cache.
pub(crate) fn compile(jobs: &[Job]) -> Result<()> {
    let (gpu, layers) = (Gpu::new(0)?, jobs.iter().filter_map(|job| job.on_gpu.as_ref()));
    let layers = Vec::from_iter(layers.map(|replica| &replica.layer));
    let memory = gpu.zeros::<u8>(layers.iter().map(|layer| layer.end).fold(0, usize::max))?;
    layers.into_par_iter().try_for_each(|layer| {
        // SAFETY: the memory is large enough, and planning does not touch it.
        let buffers = unsafe { Buffers::new(layer, memory.address(), gpu.device()) }?;
        Layer::new(buffers, Stream::default())?.plan().map(drop)
    })
}
