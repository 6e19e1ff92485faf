//! This library through the `BatchNorm` layer, which allocates what it returns.

use anyhow::{Context, Result};
use batchnorm::{BatchNorm, Config, Element, Gradients, RunningStatistics, Tensor, Trained};
use batchnorm_core::{Arg, with_element};

use super::calls::{self, Calls, Prepared};
use crate::job::{Arena, Buffers, EPSILON, Job};
use crate::rows::{Epilogue, Pass, Variation};

pub(super) fn prepare(job: &Job, arena: Arena) -> Result<Option<Box<dyn Prepared>>> {
    with_element!(job.layers[0].row.dtype, T => calls::prepare::<Allocating<T>>(job, arena))
}

struct Allocating<T: Element> {
    buffers: Buffers,
    layer: BatchNorm<T::Param>,
    inferred: Option<Tensor<T>>,
    trained: Option<Trained<T>>,
    gradients: Option<Gradients<T>>,
}

impl<T: Element> Calls for Allocating<T> {
    fn new(buffers: Buffers) -> Result<Option<Self>> {
        let row = &buffers.row;
        let can_run = row.variation.is_none_or(|it| it == Variation::Allocating)
            && row.epilogue != Epilogue::AddRelu
            && row.pass != Pass::FrozenBackward;
        let activation = row.epilogue.activation();
        let config = Config { activation, epsilon: EPSILON, ..Config::default() };
        let mut layer = BatchNorm::with_config(row.channels(), config)?;
        let [scale, shift, mean, variance] = [Arg::Scale, Arg::Shift, Arg::Mean, Arg::Variance]
            .map(|arg| buffers.values(arg).to_vec());
        (layer.scale, layer.shift) = (Some(scale), Some(shift));
        layer.running = Some(RunningStatistics { mean, variance, batches: 0 });
        Ok(can_run.then_some(Self {
            buffers,
            layer,
            inferred: None,
            trained: None,
            gradients: None,
        }))
    }

    fn run(&mut self, pass: Pass) -> Result<()> {
        let Self { buffers, layer, .. } = self;
        let (x, layout) = (buffers.values(Arg::X), buffers.layout(Arg::X));
        match pass {
            Pass::Inference => self.inferred = Some(layer.infer(x, layout)?),
            Pass::Forward => self.trained = Some(layer.train(x, layout)?),
            _ => {
                let trained = self.trained.as_ref().context("backward before forward")?;
                self.gradients = Some(layer.backward(x, buffers.values(Arg::Dy), trained)?);
            }
        }
        Ok(())
    }

    fn publish(&mut self) -> Result<()> {
        let y = self.trained.as_ref().map(|trained| &trained.y).or(self.inferred.as_ref());
        self.buffers.values_mut(Arg::Y).copy_from_slice(y.context("nothing has run")?);
        if let Some(Gradients { dx, dscale: Some(dscale), dshift: Some(dshift), .. }) =
            &self.gradients
        {
            self.buffers.values_mut(Arg::Dx).copy_from_slice(dx);
            self.buffers.values_mut(Arg::DScale).copy_from_slice(dscale);
            self.buffers.values_mut(Arg::DShift).copy_from_slice(dshift);
        }
        Ok(())
    }
}
