//! Forward and backward on `flex` tensors, as calls of `batchnorm`.

use batchnorm::{Activation, Derivative, Dy, Estimator, Momentum, Op, Result, Running, Saved};
use batchnorm::{ViewMut, bf16, f16, run};
use burn::backend::flex::FlexTensor;
use burn::tensor::DType;

use crate::tensor::{Float, Operand, from_array, to_array, written_by};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    pub(crate) epsilon: f64,
    pub(crate) activation: Activation,
    /// In training alone.
    pub(crate) momentum: Option<f64>,
}

/// A layer as one call finds it.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub(crate) scale: FlexTensor,
    pub(crate) shift: FlexTensor,
    pub(crate) mean: FlexTensor,
    pub(crate) variance: FlexTensor,
    pub(crate) options: Options,
}

/// What forward leaves for backward.
#[derive(Clone, Debug, Default)]
pub(crate) struct Kept {
    saved: Saved,
    y: Option<FlexTensor>,
}

/// The gradients that backward is to give.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub(crate) dx: bool,
    pub(crate) dresidual: bool,
    pub(crate) dscale: bool,
    pub(crate) dshift: bool,
}

/// Calls a method for the type of `x` and its parameter type. burn reports errors by panicking.
macro_rules! for_type_of {
    ($x:ident, $layer:ident.$method:ident $arguments:tt) => {
        match $x.dtype() {
            DType::F64 => $layer.$method::<f64, f64> $arguments,
            DType::F16 => $layer.$method::<f16, f32> $arguments,
            DType::BF16 => $layer.$method::<bf16, f32> $arguments,
            _ => $layer.$method::<f32, f32> $arguments,
        }
        .unwrap_or_else(|error| panic!("batch norm: {error}"))
    };
}

impl Layer {
    /// Returns `y`. In training it also replaces the running statistics.
    pub(crate) fn forward(
        &mut self,
        x: FlexTensor,
        residual: Option<FlexTensor>,
        mut kept: Option<&mut Kept>,
    ) -> FlexTensor {
        let saved = kept.as_mut().map(|kept| &mut kept.saved);
        let y = for_type_of!(x, self.forward_as(x, residual, saved));
        if let Some(kept) = kept {
            let reads_y = self.options.activation.derivative() == Derivative::FromOutput;
            kept.y = reads_y.then(|| y.clone());
        }
        y
    }

    /// Returns the gradients in the order of [`Wanted`].
    pub(crate) fn backward(
        &self,
        x: FlexTensor,
        residual: Option<FlexTensor>,
        dy: FlexTensor,
        kept: &Kept,
        wanted: Wanted,
    ) -> [Option<FlexTensor>; 4] {
        for_type_of!(x, self.backward_as(x, residual, dy, kept, wanted))
    }

    fn arrays<P: Float>(&self) -> [Vec<P>; 4] {
        [&self.scale, &self.shift, &self.mean, &self.variance].map(to_array)
    }

    fn forward_as<T: Float, P: Float>(
        &mut self,
        x: FlexTensor,
        residual: Option<FlexTensor>,
        saved: Option<&mut Saved>,
    ) -> Result<FlexTensor> {
        let (mut x, residual) = (Operand::new(x)?, residual.map(Operand::new).transpose()?);
        let residual = residual.as_ref().map(Operand::view::<T>).transpose()?;
        let [scale, shift, mut mean, mut variance] = self.arrays::<P>();
        let Options { epsilon, activation, momentum } = self.options;
        let complete = |op: Op| {
            let op = op.scale(&scale).shift(&shift).with(residual, Op::residual);
            run(op.epsilon(epsilon).activation(activation))
        };

        if momentum.is_none() && x.is_spare() {
            complete(Op::inference_in_place(x.view_mut::<T>()?, &mean, &variance))?;
            return Ok(x.into_tensor());
        }
        let forward = |y: ViewMut| match momentum {
            None => complete(Op::inference(x.view::<T>()?, y, &mean, &variance)),
            Some(weight) => {
                let running = Running::new(&mut mean, &mut variance);
                let running =
                    running.momentum(Momentum::OfNew(weight)).estimator(Estimator::Biased);
                complete(Op::forward(x.view::<T>()?, y).update(running).with(saved, Op::save))
            }
        };
        // SAFETY: the view is the op's output.
        let y = unsafe { written_by::<T>(&x.layout, forward) }?;
        if momentum.is_some() {
            self.mean = from_array(mean, &self.mean);
            self.variance = from_array(variance, &self.variance);
        }
        Ok(y)
    }

    fn backward_as<T: Float, P: Float>(
        &self,
        x: FlexTensor,
        residual: Option<FlexTensor>,
        dy: FlexTensor,
        kept: &Kept,
        wanted: Wanted,
    ) -> Result<[Option<FlexTensor>; 4]> {
        let (x, mut dy) = (Operand::new(x)?, Operand::new(dy)?);
        let [residual, y] = [residual, kept.y.clone()].map(|it| it.map(Operand::new).transpose());
        let (residual, y) = (residual?, y?);
        let [scale, shift, mean, variance] = self.arrays::<P>();
        let [mut dscale, mut dshift] =
            [wanted.dscale, wanted.dshift].map(|wanted| wanted.then(|| scale.clone()));
        let replaces_dy = wanted.dx && dy.is_spare() && dy.layout.same_offsets(&x.layout);

        let mut backward = |dx: Option<ViewMut>, dresidual: Option<ViewMut>| {
            let dy = match replaces_dy {
                true => Dy::ReplaceWithDx(dy.view_mut::<T>()?),
                false => Dy::Keep(dy.view::<T>()?),
            };
            let op = match self.options.momentum {
                Some(_) => Op::backward(x.view::<T>()?, dy, &kept.saved),
                None => Op::frozen_backward(x.view::<T>()?, dy, &mean, &variance),
            };
            let op = op.epsilon(self.options.epsilon).activation(self.options.activation);
            let op = op.with(residual.as_ref().map(Operand::view::<T>).transpose()?, Op::residual);
            let op = op.with(y.as_ref().map(Operand::view::<T>).transpose()?, Op::output);
            let op = op.scale(&scale).shift(&shift).with(dx, Op::dx).with(dresidual, Op::dresidual);
            run(op.with(dscale.as_mut(), Op::dscale).with(dshift.as_mut(), Op::dshift))
        };
        let like_x =
            |wanted: bool, call: &mut dyn FnMut(Option<ViewMut>) -> Result<()>| match wanted {
                // SAFETY: both calls below make the view an output of the op.
                true => unsafe { written_by::<T>(&x.layout, |view| call(Some(view))) }.map(Some),
                false => call(None).map(|()| None),
            };
        let mut dresidual = None;
        let dx = like_x(wanted.dx && !replaces_dy, &mut |mut dx| {
            let with_dx = &mut |it: Option<ViewMut>| backward(dx.take(), it);
            like_x(wanted.dresidual, with_dx).map(|tensor| dresidual = tensor)
        })?;
        Ok([
            if replaces_dy { Some(dy.into_tensor()) } else { dx },
            dresidual,
            dscale.map(|values| from_array(values, &self.scale)),
            dshift.map(|values| from_array(values, &self.shift)),
        ])
    }
}
