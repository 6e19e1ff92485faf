//! Layers in candle, with its allocation and its autograd.

use anyhow::{Context, Result};
use batchnorm::DType;
use batchnorm_core::Arg;
use candle_core::{CpuStorage, CustomOp1, Device, ModuleT, Shape, Tensor, Var};

use super::calls::Calls;
use crate::job::{Buffers, EPSILON};
use crate::rows::{Epilogue, Order, Pass, Row};

type Output<T = Tensor> = candle_core::Result<T>;

pub(super) trait Layer: Sized + 'static {
    /// From the mean, the variance, the scale and the shift. `None` if it cannot run the row.
    fn new(row: &Row, parameters: [Tensor; 4]) -> Output<Option<Self>>;

    fn forward(&self, x: &Tensor, residual: Option<&Tensor>, pass: Pass) -> Output;
}

impl Layer for batchnorm_candle::BatchNorm {
    fn new(row: &Row, [mean, variance, scale, shift]: [Tensor; 4]) -> Output<Option<Self>> {
        let layer = Self::new(row.channels(), mean, variance, scale, shift, EPSILON)?;
        Ok(Some(layer.with_activation(row.epilogue.activation())))
    }

    fn forward(&self, x: &Tensor, residual: Option<&Tensor>, pass: Pass) -> Output {
        match residual {
            Some(residual) => self.forward_residual_t(x, residual, pass == Pass::Forward),
            None => self.forward_t(x, pass == Pass::Forward),
        }
    }
}

impl Layer for candle_nn::BatchNorm {
    fn new(row: &Row, [mean, variance, scale, shift]: [Tensor; 4]) -> Output<Option<Self>> {
        let layer = Self::new(row.channels(), mean, variance, scale, shift, EPSILON)?;
        Ok((row.epilogue == Epilogue::None && row.dtype == DType::F32).then_some(layer))
    }

    fn forward(&self, x: &Tensor, _: Option<&Tensor>, pass: Pass) -> Output {
        self.forward_t(x, pass == Pass::Forward)
    }
}

/// A custom op that only copies its tensor, which shows what candle costs any layer.
pub(super) struct CopyOnly;

impl Layer for CopyOnly {
    fn new(row: &Row, _: [Tensor; 4]) -> Output<Option<Self>> {
        Ok((row.layout == Order::ChannelsFirst && row.dtype == DType::F32).then_some(Self))
    }

    fn forward(&self, x: &Tensor, _: Option<&Tensor>, _: Pass) -> Output {
        x.apply_op1(Self)
    }
}

impl CustomOp1 for CopyOnly {
    fn name(&self) -> &'static str {
        "copy"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &candle_core::Layout) -> Output<(CpuStorage, Shape)> {
        let mut copy = Vec::with_capacity(layout.shape().elem_count());
        batchnorm::memory::advise_huge_pages(copy.spare_capacity_mut());
        copy.extend_from_slice(x.as_slice::<f32>()?);
        Ok((CpuStorage::F32(copy), layout.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, dy: &Tensor) -> Output<Option<Tensor>> {
        dy.apply_op1_no_bwd(self).map(Some)
    }
}

pub(super) struct InCandle<L> {
    buffers: Buffers,
    layer: L,
    /// The variables, in the order of their memory, each with the name of its gradient.
    variables: Vec<(Arg, Tensor)>,
    x: Tensor,
    residual: Option<Tensor>,
    y: Option<Tensor>,
}

/// The axes of a tensor in the order of its memory.
fn axes(row: &Row) -> Vec<usize> {
    let mut axes = Vec::from_iter(0..row.shape.len());
    axes[1..].rotate_left(usize::from(row.layout == Order::ChannelsLast));
    axes
}

/// A copy of a buffer, in the order of its memory.
fn stored(buffers: &Buffers, arg: Arg) -> Result<Tensor> {
    let row = &buffers.row;
    let (dtype, shape) = match Arg::TENSORS.contains(&arg) {
        true => (row.dtype, axes(row).iter().map(|&axis| row.shape[axis]).collect()),
        false => (row.dtype.param(), vec![row.channels()]),
    };
    let dtype = dtype.to_string().parse()?;
    Ok(Tensor::from_raw_buffer(buffers.values(arg), dtype, &shape, &Device::Cpu)?)
}

impl<L: Layer> Calls for InCandle<L> {
    fn new(buffers: Buffers) -> Result<Option<Self>> {
        let (row, mut variables) = (&buffers.row, Vec::new());
        if row.variation.is_some() {
            return Ok(None);
        }
        let mut input = |arg, gradient| {
            let mut tensor = stored(&buffers, arg)?;
            if row.pass.is_backward() {
                tensor = Var::from_tensor(&tensor)?.into_inner();
                variables.push((gradient, tensor.clone()));
            }
            let mut back = Vec::from_iter(0..tensor.rank());
            back[1..].rotate_right(usize::from(tensor.rank() > 2));
            let is_permuted = row.layout == Order::ChannelsLast;
            anyhow::Ok(if is_permuted { tensor.permute(back)? } else { tensor })
        };
        let adds = row.epilogue == Epilogue::AddRelu;
        let residual = adds.then(|| input(Arg::Residual, Arg::DResidual)).transpose()?;
        let [mean, variance] = [Arg::Mean, Arg::Variance].map(|arg| stored(&buffers, arg));
        let (scale, shift) = (input(Arg::Scale, Arg::DScale)?, input(Arg::Shift, Arg::DShift)?);
        let (x, layer) = (input(Arg::X, Arg::Dx)?, L::new(row, [mean?, variance?, scale, shift])?);
        Ok(layer.map(|layer| Self { buffers, layer, variables, x, residual, y: None }))
    }

    /// candle's backward always starts from ones.
    fn run(&mut self, pass: Pass) -> Result<()> {
        match self.y.take().filter(|_| pass.is_backward()) {
            Some(y) => drop(y.backward()?),
            None => self.y = Some(self.layer.forward(&self.x, self.residual.as_ref(), pass)?),
        }
        Ok(())
    }

    /// It runs the layer again, so that backward starts from `dy`.
    fn publish(&mut self) -> Result<()> {
        let row = self.buffers.row.clone();
        let y = self.layer.forward(&self.x, self.residual.as_ref(), row.pass.forward())?;
        let mut outputs = vec![(Arg::Y, y.permute(axes(&row))?)];
        if row.pass.is_backward() {
            let gradients = (&outputs[0].1 * stored(&self.buffers, Arg::Dy)?)?.backward()?;
            let gradient = |(arg, it): &(Arg, Tensor)| Some((*arg, gradients.get(it)?.clone()));
            outputs.extend(self.variables.iter().filter_map(gradient));
        }
        outputs.into_iter().try_for_each(|(arg, tensor)| {
            let written = tensor.write_bytes(&mut self.buffers.values_mut::<u8>(arg));
            written.with_context(|| format!("{arg} does not fit"))
        })
    }
}
