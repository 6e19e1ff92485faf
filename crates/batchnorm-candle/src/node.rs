//! One call of the layer, as a custom op in candle's graph.

use std::sync::{Arc, OnceLock};

use batchnorm::{Activation, ForwardRecord, Layout, Momentum, Op, Running, SavedArray};
use batchnorm::{SavedMut, SavedRef, View, ViewMut};
use candle_core::{CpuStorage, CustomOp3, DType, Result, Shape, Storage, Tensor, Var, bail};

use crate::memory::{CHANNEL_AXIS, Input, Output, Source, lock, wrap};
use crate::threads::context;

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

/// Runs the op with the variables and options of `layer`, and updates its running statistics.
pub(crate) fn apply(
    layer: &candle_nn::BatchNorm,
    activation: Activation,
    x: &Tensor,
    residual: Option<&Tensor>,
    mode: Mode,
) -> Result<Tensor> {
    // Joining copies, so backward has the values that forward had, whatever becomes of the variables.
    let dtype = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let join =
        |(a, b): (&Tensor, &Tensor)| Tensor::cat(&[a.to_dtype(dtype)?, b.to_dtype(dtype)?], 0);
    let parameters = layer.weight_and_bias().map(join).transpose()?;
    let running = [layer.running_mean(), layer.running_var()];
    let kept = Arc::new(OnceLock::new());
    let node = Node {
        mode,
        activation,
        epsilon: layer.eps(),
        momentum: Momentum::OfNew(layer.momentum()),
        statistics: join((&running[0].detach(), &running[1].detach()))?,
        dtype: x.dtype(),
        has_parameters: parameters.is_some(),
        has_residual: residual.is_some(),
        kept: Arc::clone(&kept),
    };
    let absent = x.detach();
    let y =
        x.apply_op3(parameters.as_ref().unwrap_or(&absent), residual.unwrap_or(&absent), node)?;
    if let Some(Kept { training: Some(training), .. }) = kept.get() {
        for (variable, values) in running.into_iter().zip(training.updated.chunk(2, 0)?) {
            Var::from_tensor(variable)?.set(&values.to_dtype(variable.dtype())?)?;
        }
    }
    Ok(y)
}

/// A custom op has three inputs. They are `x`, the scale joined to the shift, and the residual.
struct Node {
    mode: Mode,
    activation: Activation,
    epsilon: f64,
    momentum: Momentum,
    /// The running mean joined to the running variance, from before the call.
    statistics: Tensor,
    dtype: DType,
    has_parameters: bool,
    has_residual: bool,
    /// A custom op has one output, so forward leaves the rest here.
    kept: Arc<OnceLock<Kept>>,
}

struct Kept {
    record: ForwardRecord,
    training: Option<Training<Tensor>>,
}

/// What only training writes.
struct Training<T> {
    /// The new value of [`Node::statistics`].
    updated: T,
    saved: T,
    workspace: T,
}

/// What a custom op returns is row-major.
fn output_layout(x: &Layout) -> Result<Layout> {
    wrap(Layout::contiguous(x.dims(), CHANNEL_AXIS))
}

impl Node {
    /// Adds what forward and backward have in common.
    fn complete<'a>(&self, op: Op<'a>, parameters: &'a Input, residual: View<'a>) -> Op<'a> {
        let [scale, shift] = parameters.halves();
        let op = if self.has_parameters { op.scale(scale).shift(shift) } else { op };
        let op = op.with(self.has_residual.then_some(residual), Op::residual);
        op.epsilon(self.epsilon).activation(self.activation).stream(parameters.source.stream())
    }

    fn forward(&self, [x, parameters, residual]: [Input; 3]) -> Result<(Storage, Shape)> {
        let [statistics] = lock([&self.statistics]);
        let (statistics, channels) = (statistics.input()?, self.statistics.elem_count() / 2);
        let (x_layout, residual_layout) = (x.layout()?, residual.layout()?);
        let (input, added) = (x.view(&x_layout)?, residual.view(&residual_layout)?);
        let (layout, mut record) = (output_layout(&x_layout)?, ForwardRecord::default());
        let mut y = Output::new(x.source, self.dtype, layout.span())?;
        // SAFETY: it is the output of the op.
        let mut output = wrap(ViewMut::new(unsafe { y.buffer() }?, &layout))?;
        let mut training = None;
        if self.mode == Mode::Eval {
            let [mean, variance] = statistics.halves();
            let op = Op::inference(input, output, mean, variance).record(&mut record);
            wrap(context()?.run(self.complete(op, &parameters, added)))?;
        } else {
            let arrays = |count| Output::new(x.source, self.statistics.dtype(), count * channels);
            let bytes = |len| Output::new(x.source, DType::U8, len);
            let (updated, saved) = (arrays(2)?, arrays(SavedArray::COUNT)?);
            let mut it = Training { updated, saved, workspace: bytes(0)? };
            let op = it.receive(Op::forward(input, output.reborrow()), self, &statistics)?;
            let plan = wrap(context()?.plan(&self.complete(op, &parameters, added)))?;
            it.workspace = bytes(plan.attachment_bytes())?;
            let op = it.receive(Op::forward(input, output), self, &statistics)?;
            wrap(context()?.run(self.complete(op.record(&mut record), &parameters, added)))?;
            let [updated, saved, workspace] = [it.updated, it.saved, it.workspace].map(|it| {
                let len = it.len;
                // SAFETY: it was cleared.
                unsafe { it.into_tensor(len) }
            });
            training = Some(Training { updated: updated?, saved: saved?, workspace: workspace? });
        }
        if self.kept.set(Kept { record, training }).is_err() {
            bail!("a batch-norm op runs once")
        }
        // SAFETY: the op has succeeded.
        Ok((unsafe { y.into_storage() }?, layout.dims().into()))
    }
}

impl Training<Output> {
    fn receive<'a>(&'a mut self, op: Op<'a>, node: &Node, old: &'a Input) -> Result<Op<'a>> {
        let ([mean, variance], [old_mean, old_variance]) = (self.updated.halves()?, old.halves());
        let running = Running::new(mean, variance).starting_from(old_mean, old_variance);
        let saved = SavedMut::lent(self.saved.cleared()?).with_workspace(self.workspace.cleared()?);
        Ok(op.update(running.momentum(node.momentum)).save(saved))
    }
}

impl CustomOp3 for Node {
    fn name(&self) -> &'static str {
        "batchnorm"
    }

    fn cpu_fwd(
        &self,
        x: &CpuStorage,
        x_layout: &candle_core::Layout,
        parameters: &CpuStorage,
        parameters_layout: &candle_core::Layout,
        residual: &CpuStorage,
        residual_layout: &candle_core::Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let inputs = [(x, x_layout), (parameters, parameters_layout), (residual, residual_layout)];
        let [x, parameters, residual] = inputs.map(|it| Input::new(Source::Cpu(it.0), it.1));
        match self.forward([x?, parameters?, residual?])? {
            (Storage::Cpu(y), shape) => Ok((y, shape)),
            _ => unreachable!("the output is beside x"),
        }
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        x: &candle_core::CudaStorage,
        x_layout: &candle_core::Layout,
        parameters: &candle_core::CudaStorage,
        parameters_layout: &candle_core::Layout,
        residual: &candle_core::CudaStorage,
        residual_layout: &candle_core::Layout,
    ) -> Result<(candle_core::CudaStorage, Shape)> {
        let inputs = [(x, x_layout), (parameters, parameters_layout), (residual, residual_layout)];
        let [x, parameters, residual] = inputs.map(|it| Input::new(Source::Cuda(it.0), it.1));
        match self.forward([x?, parameters?, residual?])? {
            (Storage::Cuda(y), shape) => Ok((y, shape)),
            _ => unreachable!("the output is beside x"),
        }
    }

    fn bwd(
        &self,
        x: &Tensor,
        parameters: &Tensor,
        residual: &Tensor,
        y: &Tensor,
        dy: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let Some(Kept { record, training }) = self.kept.get() else {
            bail!("the backward pass of a batch-norm op came before its forward pass")
        };
        let statistics = training.as_ref().map_or(&self.statistics, |it| &it.saved);
        let workspace = training.as_ref().map_or(statistics, |it| &it.workspace);
        let locked = lock([x, residual, y, dy, parameters, statistics, workspace]);
        let inputs = locked.iter().map(|it| it.input()).collect::<Result<Vec<_>>>()?;
        let layouts = inputs[..4].iter().map(Input::layout).collect::<Result<Vec<_>>>()?;
        let [input, added, output, dy] = [0, 1, 2, 3].map(|at| inputs[at].view(&layouts[at]));
        let [mean, variance] = inputs[5].halves();

        let op = match training {
            Some(_) => {
                let saved = SavedRef::new(inputs[5].buffer, record);
                Op::backward(input?, dy?, saved.with_workspace(inputs[6].buffer))
            }
            None => Op::frozen_backward(input?, dy?, mean, variance).matching(record),
        };
        let mut op = self.complete(op.output(output?), &inputs[4], added?);

        let (source, layout) = (inputs[0].source, output_layout(&layouts[0])?);
        let room =
            |it: &Tensor| it.track_op().then(|| Output::new(source, it.dtype(), it.elem_count()));
        let [dx, dparameters, dresidual] = [x, parameters, residual].map(|it| room(it).transpose());
        let (mut dx, mut dparameters, mut dresidual) = (dx?, dparameters?, dresidual?);
        if let Some([dscale, dshift]) = dparameters.as_mut().map(Output::halves).transpose()? {
            op = op.dscale(dscale).dshift(dshift);
        }
        let [to_dx, to_dresidual] = [&mut dx, &mut dresidual].map(|it| {
            // SAFETY: it is an output of the op.
            it.as_mut().map(|it| wrap(ViewMut::new(unsafe { it.buffer() }?, &layout))).transpose()
        });
        wrap(context()?.run(op.with(to_dx?, Op::dx).with(to_dresidual?, Op::dresidual)))?;

        let gradient = |it: Option<Output>, of: &Tensor| {
            // SAFETY: the op has succeeded.
            it.map(|it| unsafe { it.into_tensor(of.shape()) }).transpose()
        };
        Ok((gradient(dx, x)?, gradient(dparameters, parameters)?, gradient(dresidual, residual)?))
    }
}
