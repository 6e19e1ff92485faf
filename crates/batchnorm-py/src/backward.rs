//! The backward pass.

use batchnorm::{Dy, ForwardRecord, GradSums, Layout, Op, SavedRef};
use pyo3::prelude::*;

use crate::arguments::{Data, Inputs, Operands, Options, Spare};
use crate::error::{OrRaise, error};
use crate::forward::{Record, Recorded};
use crate::runner::Runner;
use crate::sync::Ranks;
use crate::tensor::{Object, Output, Tensor};

/// What backward takes from forward: the output, the statistics, the workspace and the record.
pub(crate) type Kept<'py> =
    (Option<Object<'py>>, Option<Object<'py>>, Option<Object<'py>>, Option<Bound<'py, Record>>);

/// A backward call that has been checked.
pub(crate) struct Backward<'py> {
    operands: Operands<'py>,
    dy: Data<'py>,
    y: Option<Data<'py>>,
    statistics: Option<Tensor<'py>>,
    workspace: Option<Tensor<'py>>,
    record: Option<Bound<'py, Record>>,
    /// That of `dx` and `dresidual`.
    layout: Layout,
}

impl<'py> Backward<'py> {
    pub(crate) fn new(
        dy: &Object<'py>,
        inputs: &Inputs<'py>,
        options: &Options<'py>,
        (y, statistics, workspace, record): Kept<'py>,
    ) -> PyResult<Self> {
        let operands = Operands::new(inputs, options)?;
        let borrow = |it: Option<_>, name| it.map(|it| Tensor::borrow(&it, name)).transpose();
        Ok(Self {
            dy: Data::borrow(dy, "the output's gradient")?,
            y: y.map(|y| Data::borrow(&y, "the output")).transpose()?,
            statistics: borrow(statistics, "the saved statistics")?,
            workspace: borrow(workspace, "the workspace")?,
            record,
            layout: operands.x.output_layout()?,
            operands,
        })
    }

    /// Returns the gradient of each of the inputs that is `wanted`.
    pub(crate) fn run(
        &self,
        runner: &Runner,
        ranks: Option<&Ranks>,
        wanted: [bool; 4],
        spare: Spare,
    ) -> PyResult<[Option<Output<'py>>; 4]> {
        let data = &self.operands.x;
        let (x, input) = (data.view()?, &data.tensor);
        let planned;
        let recorded = match &self.record {
            Some(record) => Some(&record.get().0),
            None if self.operands.given.is_some() => None,
            None => {
                planned = Recorded::Lent(self.planned_record()?);
                Some(&planned)
            }
        };

        let tensor = |index: usize| {
            wanted[index].then(|| input.new_tensor(&self.layout, data.dtype)).transpose()
        };
        let vector = |index: usize| {
            let new = || input.new_vector(self.layout.channels(), data.dtype.param());
            wanted[index].then(new).transpose()
        };
        let mut recycled =
            (spare.0 && wanted[0] && ranks.is_none()).then(|| self.recycle_dy()).flatten();
        let dx = if recycled.is_some() { None } else { tensor(0)? };
        let dy = match &mut recycled {
            Some(dy) => Dy::ReplaceWithDx(dy.view_mut(&self.layout)?),
            None => Dy::Keep(self.dy.view()?),
        };
        let mut gradients = [dx, vector(1)?, vector(2)?, tensor(3)?];
        let [dx, dweight, dbias, dresidual] = gradients.each_mut().map(Option::as_mut);
        let (tensors, vectors) = ([dx, dresidual], [dweight, dbias]);

        match (&self.operands.given, recorded, &self.statistics, ranks) {
            (Some([mean, variance]), ..) => {
                let op = Op::frozen_backward(x, dy, mean.buffer(), variance.buffer());
                runner.run(self.complete(op, tensors, vectors)?, input)?;
            }
            (_, Some(Recorded::Lent(record)), Some(statistics), None) => {
                let mut saved = SavedRef::new(statistics.buffer(), record);
                if let Some(workspace) = &self.workspace {
                    saved = saved.with_workspace(workspace.buffer());
                }
                runner.run(self.complete(Op::backward(x, dy, saved), tensors, vectors)?, input)?;
            }
            (_, Some(Recorded::Joined(saved)), _, Some(Ranks::Host(group))) => {
                let op = self.complete(Op::backward(x, dy, saved), tensors, vectors)?;
                group.get().run(group.py(), runner, op)?;
            }
            (_, Some(Recorded::Lent(record)), Some(moments), Some(Ranks::Device(group))) => {
                let (group, dy) = (group.get(), self.dy.view()?);
                let sums = group.gather::<GradSums>(data, |own| {
                    let op = Op::grad_sums(x, dy, moments.buffer(), own);
                    let op = self.complete(op, [None, None], vectors)?;
                    runner.run(op.ranks(group.ranks).matching(record), input)
                })?;
                let op = Op::grad_apply(x, dy, moments.buffer(), sums.buffer());
                let op = self.complete(op, tensors, [None, None])?;
                runner.run(op.ranks(group.ranks).matching(record), input)?;
            }
            _ => return Err(error("backward needs what the same forward call saved")),
        }
        gradients[0] = gradients[0].take().or(recycled);
        Ok(gradients)
    }

    /// `dy` as the place for `dx`, if it can be.
    fn recycle_dy(&self) -> Option<Output<'py>> {
        let kept = [&self.statistics, &self.workspace].into_iter().flatten();
        let others = self.operands.tensors().chain(self.y.iter().map(|y| &y.tensor)).chain(kept);
        self.dy.recycle(&self.layout, others)
    }

    /// Adds the forward call's arguments, and the gradients that are wanted of this op.
    fn complete<'a>(
        &'a self,
        op: Op<'a>,
        [dx, dresidual]: [Option<&'a mut Output<'py>>; 2],
        [dweight, dbias]: [Option<&'a mut Output<'py>>; 2],
    ) -> PyResult<Op<'a>> {
        Ok((self.operands.complete(op)?)
            .with(self.y.as_ref().map(Data::view).transpose()?, Op::output)
            .with(dx.map(|dx| dx.view_mut(&self.layout)).transpose()?, Op::dx)
            .with(dweight.map(Output::buffer_mut), Op::dscale)
            .with(dbias.map(Output::buffer_mut), Op::dshift)
            .with(dresidual.map(|it| it.view_mut(&self.layout)).transpose()?, Op::dresidual))
    }

    /// The record of the forward call with these arguments. Only tensors pass between the operators
    /// of a compiled graph, and there PyTorch gives backward the very arguments that forward had.
    fn planned_record(&self) -> PyResult<ForwardRecord> {
        let x = &self.operands.x;
        let mut unused = x.tensor.new_tensor(&self.layout, x.dtype)?;
        let forward = Op::forward(x.view()?, unused.view_mut(&self.layout)?);
        self.operands.complete(forward)?.planned_record().or_raise()
    }
}
