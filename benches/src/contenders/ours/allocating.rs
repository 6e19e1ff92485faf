//! This library through the `BatchNorm` layer, which allocates what it returns.

use anyhow::{Context, Result, bail};
use batchnorm::{Arg, BatchNorm, Config, Element, Gradients, Layout, RunningStatistics};
use batchnorm::{Stored, Tensor, Trained};

use crate::arena::Memory;
use crate::contenders::Calls;
use crate::job::{EPSILON, Layer};
use crate::row::Pass;

pub(super) struct Allocating<'m, T: Element> {
    places: Layer,
    memory: &'m Memory,
    layer: BatchNorm<T::Param>,
    layout: Layout,
    x: &'m [T],
    dy: &'m [T],
    inferred: Option<Tensor<T>>,
    trained: Option<Trained<T>>,
    gradients: Option<Gradients<T>>,
}

/// One of the layer's inputs, or nothing if it lacks it.
fn input<'m, T: Stored>(layer: &Layer, memory: &'m Memory, arg: Arg) -> &'m [T] {
    layer.place(arg).map_or(&[], |place| {
        // SAFETY: it is mapped for `'m`, and no contender writes an input.
        bytemuck::cast_slice(unsafe {
            std::slice::from_raw_parts(memory.address(place), place.bytes)
        })
    })
}

impl<T: Element> Allocating<'_, T> {
    fn copy_out<U: Stored>(&self, arg: Arg, values: Option<&[U]>) {
        if let (Some(place), Some(values)) = (self.places.place(arg), values) {
            // SAFETY: it is mapped, and nothing else refers to an output.
            let output =
                unsafe { std::slice::from_raw_parts_mut(self.memory.address(place), place.bytes) };
            output.copy_from_slice(bytemuck::cast_slice(values));
        }
    }
}

impl<'m, T: Element> Calls<'m> for Allocating<'m, T> {
    fn new(places: &Layer, memory: &'m Memory) -> Result<Option<Self>> {
        let activation = places.row.epilogue.activation();
        let config = Config { activation, epsilon: EPSILON, ..Config::default() };
        let mut layer = BatchNorm::with_config(places.row.channels(), config)?;
        let [scale, shift, mean, variance] = [Arg::Scale, Arg::Shift, Arg::Mean, Arg::Variance]
            .map(|arg| input(places, memory, arg).to_vec());
        (layer.scale, layer.shift) = (Some(scale), Some(shift));
        layer.running = Some(RunningStatistics { mean, variance, batches: 0 });
        Ok(Some(Self {
            places: places.clone(),
            memory,
            layer,
            layout: places.row.layout_of(Arg::X)?,
            x: input(places, memory, Arg::X),
            dy: input(places, memory, Arg::Dy),
            inferred: None,
            trained: None,
            gradients: None,
        }))
    }

    fn run(&mut self, pass: Pass) -> Result<()> {
        match pass {
            Pass::Inference => self.inferred = Some(self.layer.infer(self.x, &self.layout)?),
            Pass::Forward => self.trained = Some(self.layer.train(self.x, &self.layout)?),
            Pass::Backward => {
                let trained = self.trained.as_ref().context("backward before forward")?;
                self.gradients = Some(self.layer.backward(self.x, self.dy, trained)?);
            }
            Pass::FrozenBackward => bail!("the layer has no frozen backward that allocates"),
        }
        Ok(())
    }

    fn implementation(&mut self, _: Pass) -> Result<String> {
        Ok("BatchNorm layer".into())
    }

    fn publish(&mut self) {
        let trained = self.trained.as_ref().map(|trained| &trained.y);
        self.copy_out(Arg::Y, trained.or(self.inferred.as_ref()).map(|y| &y[..]));
        if let Some(gradients) = &self.gradients {
            self.copy_out(Arg::Dx, Some(&gradients.dx));
            self.copy_out(Arg::DScale, gradients.dscale.as_deref());
            self.copy_out(Arg::DShift, gradients.dshift.as_deref());
        }
    }
}
