//! The forward pass.

use batchnorm::memory::Scalar;
use batchnorm::{ForwardRecord, Layout, Moments, Op, SavedArray, SavedMut};
use pyo3::prelude::*;

use crate::arguments::{Inputs, Operands, Options, Spare, Update};
use crate::error::error;
use crate::runner::Runner;
use crate::sync::{DeviceGroup, Ranks};
use crate::tensor::{Object, Output, Tensor};

/// What backward takes from forward besides tensors.
#[pyclass(frozen, module = "batchnorm._native")]
pub(crate) struct Record(pub(crate) Recorded);

pub(crate) enum Recorded {
    /// The record of statistics that are in a tensor.
    Lent(ForwardRecord),
    /// All that a call synchronised on the host saves.
    Joined(batchnorm::Saved),
}

/// What a training call leaves for backward.
pub(crate) struct Saved<'py> {
    pub(crate) statistics: Option<Output<'py>>,
    pub(crate) workspace: Option<Output<'py>>,
    pub(crate) record: Record,
}

impl<'py> Saved<'py> {
    fn lent(
        statistics: Output<'py>,
        workspace: Option<Output<'py>>,
        record: ForwardRecord,
    ) -> Self {
        // Autograd refuses the changes that PyTorch does. It allows those through `.data`.
        let record = Record(Recorded::Lent(record.allow_changed_parameters()));
        Self { statistics: Some(statistics), workspace, record }
    }
}

/// A forward call that has been checked, and its output.
pub(crate) struct Forward<'py> {
    operands: Operands<'py>,
    update: Option<Update<'py>>,
    layout: Layout,
    y: Output<'py>,
    is_in_place: bool,
}

impl<'py> Forward<'py> {
    pub(crate) fn new(
        inputs: &Inputs<'py>,
        options: &Options<'py>,
        spare: Spare,
    ) -> PyResult<Self> {
        let operands = Operands::new(inputs, options)?;
        let (update, x) = (Update::new(&operands, options)?, &operands.x);
        if options.training && options.group.is_none() && x.layout.values_per_channel() == 1 {
            // PyTorch's own words, which programs look for.
            return Err(error(format!(
                "Expected more than 1 value per channel when training, got input size {:?}",
                x.layout.dims()
            )));
        }
        let layout = x.output_layout()?;
        let may_recycle = spare.0 && !options.training;
        let recycled = may_recycle.then(|| x.recycle(&layout, operands.tensors())).flatten();
        let is_in_place = recycled.is_some();
        let y = recycled.map_or_else(|| x.tensor.new_tensor(&layout, x.dtype), Ok)?;
        Ok(Self { y, is_in_place, layout, update, operands })
    }

    /// The whole pass, and its input.
    pub(crate) fn op(&mut self) -> PyResult<(Op<'_>, &Tensor<'py>)> {
        let (x, y) = (&self.operands.x, self.y.view_mut(&self.layout)?);
        let op = match self.operands.given.as_ref().map(|it| it.each_ref().map(Tensor::buffer)) {
            Some([mean, variance]) if self.is_in_place => Op::inference_in_place(y, mean, variance),
            Some([mean, variance]) => Op::inference(x.view()?, y, mean, variance),
            None => Op::forward(x.view()?, y)
                .with(self.update.as_mut().map(Update::running), Op::update),
        };
        Ok((self.operands.complete(op)?, &self.operands.x.tensor))
    }

    pub(crate) fn run(&mut self, runner: &Runner) -> PyResult<()> {
        let (op, x) = self.op()?;
        runner.run(op, x)
    }

    pub(crate) fn run_saving(
        &mut self,
        runner: &Runner,
        with_workspace: bool,
    ) -> PyResult<Saved<'py>> {
        let x = &self.operands.x;
        let len = SavedArray::COUNT * x.layout.channels();
        let (mut statistics, mut workspace) = (x.tensor.new_vector(len, x.dtype.param())?, None);
        if with_workspace {
            let (op, x) = self.op()?;
            let op = op.save(SavedMut::lent(statistics.buffer_mut()));
            let bytes = runner.plan(x.object.py(), &op)?.attachment_bytes();
            workspace = (bytes > 0).then(|| x.new_vector(bytes, Scalar::U8)).transpose()?;
        }
        let (mut record, mut saved) =
            (ForwardRecord::default(), SavedMut::lent(statistics.buffer_mut()));
        if let Some(workspace) = &mut workspace {
            saved = saved.with_workspace(workspace.buffer_mut());
        }
        let (op, x) = self.op()?;
        runner.run(op.save(saved).record(&mut record), x)?;
        Ok(Saved::lent(statistics, workspace, record))
    }

    pub(crate) fn run_synchronized(
        &mut self,
        runner: &Runner,
        ranks: &Ranks,
    ) -> PyResult<Saved<'py>> {
        let group = match ranks {
            Ranks::Host(group) => group,
            Ranks::Device(group) => return self.run_in_steps(runner, group.get()),
        };
        let mut saved = batchnorm::Saved::new();
        group.get().run(group.py(), runner, self.op()?.0.save(&mut saved))?;
        Ok(Saved { statistics: None, workspace: None, record: Record(Recorded::Joined(saved)) })
    }

    /// Saves the moments of every rank.
    fn run_in_steps(&mut self, runner: &Runner, group: &DeviceGroup) -> PyResult<Saved<'py>> {
        let (operands, x) = (&self.operands, &self.operands.x);
        let all = group.gather::<Moments>(x, |own| {
            runner.run(operands.masked(Op::moments(x.view()?, own)), &x.tensor)
        })?;
        let mut record = ForwardRecord::default();
        let apply = Op::apply(x.view()?, self.y.view_mut(&self.layout)?, all.buffer())
            .ranks(group.ranks)
            .with(self.update.as_mut().map(Update::running), Op::update);
        runner.run(operands.complete(apply)?.record(&mut record), &x.tensor)?;
        Ok(Saved::lent(all, None, record))
    }

    /// Completes the running update, and returns the output.
    pub(crate) fn finish(self) -> PyResult<Object<'py>> {
        self.update.map_or(Ok(()), Update::finish).map(|()| self.y.into_object())
    }
}
