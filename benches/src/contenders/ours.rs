//! This library, through its public facade with the default settings.

use anyhow::Result;
use batchnorm::{Collective, Context, Dy, ExchangeError, Op, Population, Running, Saved};
use batchnorm::{SavedMut, SavedRef, SyncGroup};
use batchnorm_core::Arg;

use super::calls::{self, Calls, Prepared};
use super::layer;
use crate::job::{Arena, Buffers, EPSILON, Job};
use crate::rows::{Epilogue, Pass, Variation};

pub(super) fn prepare(job: &Job, arena: Arena) -> Result<Option<Box<dyn Prepared>>> {
    match job.layers[0].row.variation {
        Some(Variation::Allocating) => layer::prepare(job, arena),
        _ => calls::prepare::<Ours>(job, arena),
    }
}

/// What training keeps between its passes: where forward leaves it, or where backward finds it.
pub(super) enum Kept<'a> {
    Into(SavedMut<'a>),
    From(SavedRef<'a>),
}

/// The whole call of a pass. It makes its views anew, as a framework would.
#[inline]
pub(super) fn op<'a>(
    buffers: &'a mut Buffers,
    activation: batchnorm::Activation,
    pass: Pass,
    kept: Kept<'a>,
) -> batchnorm::Result<Op<'a>> {
    let (it, row) = (&*buffers, &buffers.row);
    // SAFETY: the buffers are borrowed alone, and the op names none that it writes a second time.
    let (write, output) = (|arg| unsafe { it.write(arg) }, |arg| unsafe { it.view_mut(arg) });
    let in_place = row.variation == Some(Variation::InPlace) && pass == row.pass;
    let (x, mean, variance) = (it.view(Arg::X)?, it.read(Arg::Mean), it.read(Arg::Variance));
    let dy = || match in_place {
        true => output(Arg::Dx).map(Dy::ReplaceWithDx),
        false => it.view(Arg::Dy).map(Dy::Keep),
    };
    let mut op = match (pass, kept) {
        (Pass::Inference, _) if in_place => Op::inference_in_place(output(Arg::Y)?, mean, variance),
        (Pass::Inference, _) => Op::inference(x, output(Arg::Y)?, mean, variance),
        (Pass::FrozenBackward, _) => Op::frozen_backward(x, dy()?, mean, variance),
        (_, Kept::From(saved)) => Op::backward(x, dy()?, saved),
        (_, Kept::Into(saved)) => {
            let running = Running::new(write(Arg::RunningMean), write(Arg::RunningVariance));
            Op::forward(x, output(Arg::Y)?).update(running.batches(write(Arg::Batches))).save(saved)
        }
    };
    if pass.is_backward() {
        op = op.output(it.view(Arg::Y)?).dscale(write(Arg::DScale)).dshift(write(Arg::DShift));
        if !in_place {
            op = op.dx(output(Arg::Dx)?);
        }
        if row.epilogue == Epilogue::AddRelu {
            op = op.dresidual(output(Arg::DResidual)?);
        }
    } else if row.epilogue == Epilogue::AddRelu {
        op = op.residual(it.view(Arg::Residual)?);
    }
    match row.variation {
        Some(Variation::Mask) => op = op.mask(it.read(Arg::Mask)),
        Some(Variation::Lengths) => op = op.lengths(it.read(Arg::Lengths)),
        _ => {}
    }
    let op = op.scale(it.read(Arg::Scale)).shift(it.read(Arg::Shift));
    Ok(op.epsilon(EPSILON).activation(activation))
}

/// A layer on the host.
pub(super) struct Host {
    buffers: Buffers,
    activation: batchnorm::Activation,
    saved: Saved,
}

impl Host {
    pub(super) fn new(buffers: Buffers) -> Self {
        Self { activation: buffers.row.epilogue.activation(), buffers, saved: Saved::new() }
    }

    #[inline]
    pub(super) fn op(&mut self, pass: Pass) -> batchnorm::Result<Op<'_>> {
        let kept = match pass.is_backward() {
            true => Kept::From((&self.saved).into()),
            false => Kept::Into((&mut self.saved).into()),
        };
        op(&mut self.buffers, self.activation, pass, kept)
    }
}

pub(super) struct Ours {
    layer: Host,
    group: SyncGroup<Alone>,
    population: Population,
}

impl Calls for Ours {
    fn new(buffers: Buffers) -> Result<Option<Self>> {
        let channels = buffers.row.channels();
        let (group, population) =
            (SyncGroup::connect(Alone, channels)?, Population::new(channels)?);
        Ok(Some(Self { layer: Host::new(buffers), group, population }))
    }

    fn run(&mut self, pass: Pass) -> Result<()> {
        let variation = self.layer.buffers.row.variation;
        if variation == Some(Variation::FirstCall) {
            Context::global()?.clear_cache();
        }
        Ok(match variation {
            Some(Variation::Synchronized) => self.group.run(self.layer.op(pass)?),
            Some(Variation::Recalibrating) => self.population.run(self.layer.op(pass)?),
            _ => batchnorm::run(self.layer.op(pass)?),
        }?)
    }

    fn implementation(&mut self, pass: Pass) -> Result<String> {
        if self.layer.buffers.row.variation == Some(Variation::Synchronized) {
            return Ok("the four steps".into());
        }
        let plan = batchnorm::plan(&self.layer.op(pass)?)?;
        Ok(format!("{} {}", plan.backend(), plan.kernel()))
    }
}

/// A group of one rank.
#[derive(Debug)]
struct Alone;

impl Collective for Alone {
    fn ranks(&self) -> usize {
        1
    }

    fn all_gather(&self, own: &[f64], all: &mut [f64]) -> Result<(), ExchangeError> {
        all.copy_from_slice(own);
        Ok(())
    }
}
