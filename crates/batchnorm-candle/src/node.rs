//! One call of the layer, and its node in candle's graph.

use std::sync::Mutex;

use batchnorm::{Activation, Config, Momentum, Op, RunningStatistics, Saved, ViewMut};
use candle_core::{CpuStorage, CustomOp3, Device, Layout, ModuleT, Result, Shape, Tensor, Var};
use candle_core::{WithDType, bail};

use crate::tensor::{Float, gradient, lock, output_layout, wrap};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    Train,
    Eval,
}

impl From<bool> for Mode {
    fn from(train: bool) -> Self {
        if train { Self::Train } else { Self::Eval }
    }
}

pub(crate) struct Call<'a> {
    pub(crate) stock: &'a candle_nn::BatchNorm,
    pub(crate) activation: Activation,
    pub(crate) x: &'a Tensor,
    pub(crate) residual: Option<&'a Tensor>,
    pub(crate) mode: Mode,
}

impl Call<'_> {
    pub(crate) fn run<T: Float>(&self) -> Result<Tensor> {
        let Self { stock, x, residual, mode, .. } = *self;
        // A custom op has three inputs. With scale and shift as one, the residual can be another.
        let parameters = match stock.weight_and_bias() {
            Some((scale, shift)) => Some(Tensor::stack(&[scale, shift], 0)?),
            None => None,
        };
        let parameters =
            parameters.map(|it| it.to_dtype(<T::Param as WithDType>::DTYPE)).transpose()?;
        let mut layer = self.snapshot::<T>(parameters.as_ref())?;

        let (layout, mut saved) = (output_layout(x)?, Saved::new());
        let y = {
            let [x, added] = lock([x, residual.unwrap_or(x)]);
            let (x, added) = (x?, added?);
            let residual = residual.map(|_| added.view::<T>()).transpose()?;
            let x = x.view::<T>()?;
            let forward = |y: ViewMut| {
                let op = match mode {
                    Mode::Train => layer.train_op(x, y).save(&mut saved),
                    Mode::Eval => layer.infer_op(x, y),
                };
                batchnorm::run(op.with(residual, Op::residual))
            };
            // SAFETY: it is the output of the op.
            wrap(unsafe { batchnorm::Tensor::<T>::written_by(&layout, forward) })?
        };
        if let (Mode::Train, Some(running)) = (mode, &layer.running) {
            store(stock.running_mean(), &running.mean)?;
            store(stock.running_var(), &running.variance)?;
        }

        let y = Mutex::new(Some(y.into_vec()));
        let node = Node { layer, mode, saved, has_residual: residual.is_some(), y };
        let absent = x.detach();
        x.apply_op3(parameters.as_ref().unwrap_or(&absent), residual.unwrap_or(&absent), node)
    }

    /// The same from candle's own ops.
    pub(crate) fn delegate(&self) -> Result<Tensor> {
        // The add would say so too, but only after the running statistics have changed.
        let form = |it: &Tensor| (it.dtype(), it.shape().clone(), it.device().location());
        let expected = form(self.x);
        if let Some(actual) = self.residual.map(form).filter(|it| *it != expected) {
            bail!("the residual must be like x, which is {expected:?}, got {actual:?}")
        }
        let z = self.stock.forward_t(self.x, self.mode == Mode::Train)?;
        let z = self.residual.map_or_else(|| Ok(z.clone()), |residual| z.add(residual))?;
        match self.activation {
            Activation::Identity => Ok(z),
            Activation::Relu => z.relu(),
            Activation::Relu6 => z.clamp(0.0, 6.0),
            Activation::LeakyRelu { slope } => candle_nn::ops::leaky_relu(&z, slope),
            Activation::Silu => z.silu(),
            Activation::Hardswish => z.affine(1.0 / 6.0, 0.5)?.clamp(0.0, 1.0)? * z,
            Activation::Gelu => z.gelu_erf(),
            Activation::GeluTanh => z.gelu(),
            Activation::Mish => (z.minimum(20.0)?.exp()? + 1.0)?.log()?.tanh()? * z,
        }
    }

    /// The layer's numbers as they are now. Backward needs these, whatever happens to the variables.
    fn snapshot<T: Float>(
        &self,
        parameters: Option<&Tensor>,
    ) -> Result<batchnorm::BatchNorm<T::Param>> {
        let Self { stock, activation, .. } = *self;
        let (epsilon, momentum) = (stock.eps(), Momentum::OfNew(stock.momentum()));
        let config = Config { epsilon, momentum, activation, ..Config::default() };
        let mut layer = wrap(batchnorm::BatchNorm::with_config(0, config))?;
        let mut rows = parameters.map(Tensor::to_vec2).transpose()?.into_iter().flatten();
        (layer.scale, layer.shift) = (rows.next(), rows.next());
        let read = |tensor: &Tensor| match tensor.device().is_cpu() {
            true => tensor.to_dtype(<T::Param as WithDType>::DTYPE)?.to_vec1(),
            false => bail!("the batch norm is not on the device of x, which is the CPU"),
        };
        let (mean, variance) = (read(stock.running_mean())?, read(stock.running_var())?);
        layer.running = Some(RunningStatistics { mean, variance, batches: 0 });
        Ok(layer)
    }
}

fn store<P: WithDType>(variable: &Tensor, values: &[P]) -> Result<()> {
    Var::from_tensor(variable)?.set(&Tensor::new(values, &Device::Cpu)?.to_dtype(variable.dtype())?)
}

/// Joins a finished forward pass to the graph, whose inputs are `x`, the parameters and the residual.
struct Node<T: Float> {
    layer: batchnorm::BatchNorm<T::Param>,
    mode: Mode,
    saved: Saved,
    has_residual: bool,
    /// The output, until candle takes it.
    y: Mutex<Option<Vec<T>>>,
}

impl<T: Float> CustomOp3 for Node<T> {
    fn name(&self) -> &'static str {
        "batchnorm"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        x: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let Some(y) = self.y.lock().ok().and_then(|mut y| y.take()) else {
            bail!("a batch-norm node gives its output once")
        };
        Ok((T::to_cpu_storage_owned(y), x.shape().clone()))
    }

    fn bwd(
        &self,
        x: &Tensor,
        parameters: &Tensor,
        residual: &Tensor,
        y: &Tensor,
        dy: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let channels = x.dim(1)?;
        let mut dparameters =
            parameters.track_op().then(|| vec![T::Param::default(); 2 * channels]);
        let (dscale, dshift) = dparameters.as_mut().map(|it| it.split_at_mut(channels)).unzip();

        let [input, added, y, dy] = lock([x, residual, y, dy]);
        let [input, added, y, dy] = [input?, added?, y?, dy?];
        let (input, dy) = (input.view::<T>()?, dy.view::<T>()?);
        let op = match self.mode {
            Mode::Train => self.layer.backward_op(input, dy, &self.saved),
            Mode::Eval => wrap(self.layer.frozen_backward_op(input, dy))?,
        };
        let op = (op.output(y.view::<T>()?))
            .with(self.has_residual.then_some(added.view::<T>()?), Op::residual)
            .with(dscale, Op::dscale)
            .with(dshift, Op::dshift);
        let (layout, mut dresidual) = (output_layout(x)?, None);
        // SAFETY: each view is a gradient that the op writes.
        let dx = wrap(unsafe {
            gradient(x, &layout, |dx| {
                let run = |it: Option<ViewMut>| {
                    batchnorm::run(op.with(dx, Op::dx).with(it, Op::dresidual))
                };
                gradient(residual, &layout, run).map(|it| dresidual = it)
            })
        })?;

        let tensor =
            |it: batchnorm::Tensor<T>| Tensor::from_vec(it.into_vec(), x.shape(), x.device());
        let dparameters = dparameters.map(|it| Tensor::from_vec(it, (2, channels), x.device()));
        Ok((
            dx.map(tensor).transpose()?,
            dparameters.transpose()?,
            dresidual.map(tensor).transpose()?,
        ))
    }
}
