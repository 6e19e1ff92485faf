//! The forward and backward passes.

use batchnorm::{Derivative, Native, Op, Saved, SavedArray, SavedMut, SavedRef, Scalar, Tag};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::arguments::{Data, Inputs, Object, Operands, Options, Update};
use crate::error::{OrRaise, error};
use crate::libtorch::TorchThreads;
use crate::tensor::{Output, Tensor};

/// The backends and their plans, on PyTorch's threads.
#[pyclass(frozen, module = "batchnorm._native")]
pub(crate) struct Context(pub(crate) batchnorm::Context);

/// What a synchronised forward call saves: more than fits the four arrays of a tensor.
#[pyclass(frozen, module = "batchnorm._native")]
struct Joined(Saved);

/// What backward takes from forward: the output, the statistics, the attachment and its tag.
type Kept<T> = (Option<T>, Option<T>, Option<T>, u64);

/// A forward call that has been checked, and its output.
struct Forward {
    operands: Operands,
    update: Option<Update>,
    layout: batchnorm::Layout,
    y: Output,
}

impl Forward {
    fn new(inputs: &Inputs, options: &Options) -> PyResult<Self> {
        let (update, operands) = Update::with_operands(inputs, options)?;
        let x = &operands.x;
        if options.training && options.group.is_none() && x.layout.values_per_channel() == 1 {
            // PyTorch's own words, which programs look for.
            return Err(error(format!(
                "Expected more than 1 value per channel when training, got input size {:?}",
                x.layout.dims()
            )));
        }
        let layout = x.output_layout()?;
        Ok(Self { y: Output::new(&layout, x.dtype)?, layout, update, operands })
    }

    fn op(&mut self) -> PyResult<Op<'_>> {
        let (x, y) = (self.operands.x.view()?, self.y.view_mut(&self.layout)?);
        let op = match &self.operands.given {
            Some([mean, variance]) => Op::inference(x, y, mean.buffer(), variance.buffer()),
            None => Op::forward(x, y).with(self.update.as_mut().map(Update::running), Op::update),
        };
        self.operands.complete(op)
    }

    fn finish(self, options: &Options) -> PyResult<Output> {
        self.update.map_or(Ok(()), |update| update.finish(options)).map(|()| self.y)
    }
}

impl Context {
    fn run(&self, py: Python, op: Op, options: &Options) -> PyResult<()> {
        let group = options.group.as_ref().map(|group| &group.get().0);
        py.detach(|| match group {
            Some(group) => group.run_on(&self.0, op),
            None => self.0.run(op),
        })
        .or_raise()
    }
}

#[pymethods]
impl Context {
    /// Uses the named backend alone, or else the default ones.
    #[new]
    fn new(backend: Option<String>) -> PyResult<Self> {
        let native = Native::from_env().or_raise()?.with_executor(TorchThreads);
        let builder = batchnorm::Context::builder().backend(native);
        backend.into_iter().fold(builder, |it, name| it.only(name)).build().map(Self).or_raise()
    }

    /// Returns the output, and keeps nothing for backward.
    fn forward(&self, py: Python, inputs: Inputs, options: Options) -> PyResult<Output> {
        let mut forward = Forward::new(&inputs, &options)?;
        self.run(py, forward.op()?, &options)?;
        forward.finish(&options)
    }

    /// Returns the output, and the statistics, attachment and tag that backward takes.
    fn forward_saving<'py>(
        &self,
        py: Python<'py>,
        inputs: Inputs,
        options: Options,
    ) -> PyResult<(Output, Option<Object<'py>>, Option<Output>, u64)> {
        if !options.training {
            return Ok((self.forward(py, inputs, options)?, None, None, Tag::NONE.0));
        }
        let mut forward = Forward::new(&inputs, &options)?;
        let (mut attachment, mut tag) = (None, Tag::NONE);
        let statistics = if options.group.is_some() {
            let mut saved = Saved::new();
            self.run(py, forward.op()?.save(&mut saved), &options)?;
            Joined(saved).into_bound_py_any(py)?
        } else {
            let Data { layout, dtype, .. } = &forward.operands.x;
            let mut arrays = Output::vector(SavedArray::COUNT * layout.channels(), dtype.param())?;
            if forward.operands.activation.derivative() == Derivative::FromOutput {
                let op = forward.op()?.save(SavedMut::lent(arrays.buffer_mut()));
                let bytes = self.0.plan(&op).or_raise()?.attachment_bytes();
                attachment = (bytes > 0).then(|| Output::vector(bytes, Scalar::U8)).transpose()?;
            }
            let saved = match &mut attachment {
                Some(bytes) => SavedMut::lent_with_attachment(
                    arrays.buffer_mut(),
                    bytes.buffer_mut(),
                    &mut tag,
                ),
                None => SavedMut::lent(arrays.buffer_mut()),
            };
            self.run(py, forward.op()?.save(saved), &options)?;
            arrays.into_pyobject(py)?
        };
        Ok((forward.finish(&options)?, Some(statistics), attachment, tag.0))
    }

    /// Returns the gradient of each of the inputs that is `wanted`.
    fn backward(
        &self,
        dy: Object,
        inputs: Inputs,
        options: Options,
        kept: Kept<Object>,
        wanted: [bool; 4],
    ) -> PyResult<[Option<Output>; 4]> {
        let (py, (y, statistics, attachment, tag)) = (dy.py(), kept);
        let operands = Operands::new(&inputs, &options)?;
        let (x, dy) = (&operands.x, Data::borrow(&dy, "the output's gradient")?);
        let y = y.map(|y| Data::borrow(&y, "the output")).transpose()?;
        let attachment = attachment.map(|it| Tensor::borrow(&it, "the attachment")).transpose()?;

        let arrays;
        let op = match (&operands.given, &statistics) {
            (Some([mean, variance]), _) => {
                Op::frozen_backward(x.view()?, dy.view()?, mean.buffer(), variance.buffer())
            }
            (None, Some(joined)) if options.group.is_some() => {
                Op::backward(x.view()?, dy.view()?, &joined.cast::<Joined>()?.get().0)
            }
            (None, Some(statistics)) => {
                arrays = Tensor::borrow(statistics, "the saved statistics")?;
                let saved = match &attachment {
                    Some(it) => {
                        SavedRef::lent_with_attachment(arrays.buffer(), it.buffer(), Tag(tag))
                    }
                    None => SavedRef::lent(arrays.buffer()),
                };
                Op::backward(x.view()?, dy.view()?, saved)
            }
            (None, None) => return Err(error("backward needs the statistics that forward saved")),
        };

        let layout = x.output_layout()?;
        let tensor =
            |index: usize| wanted[index].then(|| Output::new(&layout, x.dtype)).transpose();
        let vector = |index: usize| {
            wanted[index].then(|| Output::vector(layout.channels(), x.dtype.param())).transpose()
        };
        let mut gradients = [tensor(0)?, vector(1)?, vector(2)?, tensor(3)?];
        let [dx, dweight, dbias, dresidual] = gradients.each_mut().map(Option::as_mut);
        let op = (operands.complete(op)?)
            .with(y.as_ref().map(Data::view).transpose()?, Op::output)
            .with(dx.map(|dx| dx.view_mut(&layout)).transpose()?, Op::dx)
            .with(dweight.map(Output::buffer_mut), Op::dscale)
            .with(dbias.map(Output::buffer_mut), Op::dshift)
            .with(dresidual.map(|it| it.view_mut(&layout)).transpose()?, Op::dresidual);
        self.run(py, op, &options)?;
        Ok(gradients)
    }
}
