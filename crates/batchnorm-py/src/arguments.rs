//! What Python passes to a call, checked and put in the facade's terms.

use batchnorm::memory::Scalar;
use batchnorm::{Activation, BufferMut, DType, Device, Layout, Momentum, Op, Running, View};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::sync::PyOnceLock;

use crate::error::{Opaque, OrRaise, error};
use crate::sync::Ranks;
use crate::tensor::{Object, Output, Tensor};

/// The tensors that have gradients: the input, the weight, the bias and the residual.
pub(crate) type Inputs<'py> =
    (Object<'py>, Option<Object<'py>>, Option<Object<'py>>, Option<Object<'py>>);

/// Whether nothing else can read a pass's first tensor, so that its result may go there.
#[derive(Clone, Copy, Default, FromPyObject)]
pub(crate) struct Spare(pub(crate) bool);

/// The rest of a call: the Python class of the same name.
#[derive(FromPyObject)]
pub(crate) struct Options<'py> {
    running_mean: Option<Object<'py>>,
    running_var: Option<Object<'py>>,
    num_batches_tracked: Option<Object<'py>>,
    pub(crate) training: bool,
    momentum: Option<f64>,
    eps: f64,
    activation: Option<PyBackedStr>,
    negative_slope: f64,
    mask: Option<Object<'py>>,
    pub(crate) group: Option<Ranks<'py>>,
}

impl<'py> Options<'py> {
    fn activation(&self) -> PyResult<Activation> {
        let named = self.activation.as_deref().map(str::parse).transpose().map_err(error)?;
        Ok(match named.unwrap_or_default() {
            Activation::LeakyRelu { .. } => Activation::LeakyRelu { slope: self.negative_slope },
            activation => activation,
        })
    }

    /// The running mean and variance, if there are any.
    fn running(&self) -> PyResult<Option<[Tensor<'py>; 2]>> {
        let borrow = Tensor::borrow;
        match (&self.running_mean, &self.running_var) {
            (Some(mean), Some(variance)) => {
                Ok(Some([borrow(mean, "running_mean")?, borrow(variance, "running_var")?]))
            }
            (None, None) if self.training => Ok(None),
            (None, None) => Err(error("running_mean must be defined in evaluation mode")),
            _ => Err(error("running_mean and running_var must both be None, or neither")),
        }
    }
}

/// A tensor of the input's shape.
pub(crate) struct Data<'py> {
    pub(crate) tensor: Tensor<'py>,
    pub(crate) layout: Layout,
    pub(crate) dtype: DType,
}

impl<'py> Data<'py> {
    pub(crate) fn borrow(object: &Object<'py>, name: &'static str) -> PyResult<Self> {
        let tensor = Tensor::borrow(object, name)?;
        let Scalar::Float(dtype) = tensor.scalar else {
            return Err(error(format!("{name} cannot be {}", object.getattr("dtype")?)));
        };
        if tensor.dims.len() < 2 && tensor.dims.contains(&0) {
            return Err(Opaque::new_err(format!("{name} is empty and has no channel axis")));
        }
        if !tensor.is_aligned() {
            return Self::borrow(&object.getattr("data")?.call_method0("clone")?, name);
        }
        Ok(Self { layout: tensor.layout()?, tensor, dtype })
    }

    /// It as an output, if it has that output's layout and is apart from the call's `others`.
    pub(crate) fn recycle<'a>(
        &self,
        layout: &Layout,
        others: impl Iterator<Item = &'a Tensor<'py>>,
    ) -> Option<Output<'py>>
    where
        'py: 'a,
    {
        let others = others.filter(|other| !std::ptr::eq(*other, &self.tensor));
        (self.layout == *layout).then(|| Output::claim(self.tensor.clone(), others).ok())?
    }

    pub(crate) fn view(&self) -> PyResult<View<'_>> {
        self.tensor.view(&self.layout)
    }

    /// The layout that PyTorch gives an output: channels-last if the strides are in that order.
    pub(crate) fn output_layout(&self) -> PyResult<Layout> {
        let (dims, strides) = (self.layout.dims(), self.layout.strides());
        let mut fastest_first = [1].into_iter().chain((2..dims.len()).rev()).chain([0]);
        let clear = |least, axis: usize| {
            (strides[axis] >= least).then(|| strides[axis].saturating_mul(dims[axis]))
        };
        let is_channels_last = matches!(dims.len(), 4 | 5)
            && !self.tensor.is_contiguous()
            && (fastest_first.try_fold(1, clear).is_some()
                || Layout::channels_last(dims).is_ok_and(|it| it.same_offsets(&self.layout)));
        if is_channels_last { Layout::channels_last(dims) } else { Layout::channels_first(dims) }
            .or_raise()
    }

    /// Checks a per-channel tensor. Returns a copy if the facade cannot take it as it is: PyTorch
    /// also allows strides, any address, and half precision.
    fn staged(&self, tensor: &Tensor<'py>) -> PyResult<Option<Output<'py>>> {
        let (name, channels, param) = (tensor.name, self.layout.channels(), self.dtype.param());
        if tensor.dims.iter().product::<usize>() != channels {
            let actual = &tensor.dims;
            return Err(error(format!("{name} must hold {channels} values, got shape {actual:?}")));
        }
        if tensor.scalar != param.into() && tensor.scalar != self.dtype.into() {
            let (data, actual) = (self.dtype, tensor.scalar);
            let message = format!("{name} must be {param} for {data} input, got {actual}");
            // PyTorch's CUDA kernels take more mixtures of types than its CPU kernels do.
            let is_final = self.tensor.device == Device::Host;
            return Err(if is_final { error(message) } else { Opaque::new_err(message) });
        }
        if tensor.dims.len() != 1 {
            return Err(Opaque::new_err(format!("{name} is not a vector")));
        }
        let usable = tensor.scalar == param.into() && tensor.is_contiguous() && tensor.is_aligned();
        (!usable).then(|| tensor.packed(param.into())).transpose()
    }

    fn per_channel(&self, tensor: Tensor<'py>) -> PyResult<Tensor<'py>> {
        Ok(self.staged(&tensor)?.map_or(tensor, Output::into_tensor))
    }
}

/// Borrows a mask, in row-major order.
pub(crate) fn borrow_mask<'py>(object: &Object<'py>) -> PyResult<Tensor<'py>> {
    let mask = Tensor::borrow(object, "mask")?;
    Ok(if mask.is_contiguous() { mask } else { mask.packed(mask.scalar)?.into_tensor() })
}

/// All that forward and backward both read.
pub(crate) struct Operands<'py> {
    pub(crate) x: Data<'py>,
    weight: Option<Tensor<'py>>,
    bias: Option<Tensor<'py>>,
    residual: Option<Data<'py>>,
    mask: Option<Tensor<'py>>,
    /// The mean and variance to normalise by, in place of the batch's.
    pub(crate) given: Option<[Tensor<'py>; 2]>,
    epsilon: f64,
    pub(crate) activation: Activation,
}

impl<'py> Operands<'py> {
    pub(crate) fn new(
        (input, weight, bias, residual): &Inputs<'py>,
        options: &Options<'py>,
    ) -> PyResult<Self> {
        let x = Data::borrow(input, "input")?;
        let per_channel = |object: &Option<Object<'py>>, name| {
            object.as_ref().map(|object| x.per_channel(Tensor::borrow(object, name)?)).transpose()
        };
        let given = if options.training { None } else { options.running()? };
        Ok(Self {
            weight: per_channel(weight, "weight")?,
            bias: per_channel(bias, "bias")?,
            residual: residual.as_ref().map(|it| Data::borrow(it, "residual")).transpose()?,
            mask: options.mask.as_ref().map(borrow_mask).transpose()?,
            given: match given {
                Some([mean, variance]) => Some([x.per_channel(mean)?, x.per_channel(variance)?]),
                None => None,
            },
            epsilon: options.eps,
            activation: options.activation()?,
            x,
        })
    }

    /// Adds the mask, if there is one, to an op.
    pub(crate) fn masked<'a>(&'a self, op: Op<'a>) -> Op<'a> {
        op.with(self.mask.as_ref().map(Tensor::buffer), Op::mask)
    }

    /// Adds all the optional ones.
    pub(crate) fn complete<'a>(&'a self, op: Op<'a>) -> PyResult<Op<'a>> {
        let buffer = |tensor: &'a Option<Tensor<'py>>| tensor.as_ref().map(Tensor::buffer);
        Ok((self.masked(op))
            .epsilon(self.epsilon)
            .activation(self.activation)
            .with(buffer(&self.weight), Op::scale)
            .with(buffer(&self.bias), Op::shift)
            .with(self.residual.as_ref().map(Data::view).transpose()?, Op::residual))
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor<'py>> {
        let data = [Some(&self.x), self.residual.as_ref()].into_iter().flatten();
        let others = [&self.weight, &self.bias, &self.mask].into_iter().flatten();
        data.map(|data| &data.tensor).chain(others).chain(self.given.iter().flatten())
    }
}

/// A tensor that a call updates, and perhaps a copy that the facade updates in its place.
struct Updated<'py> {
    own: Output<'py>,
    staged: Option<Output<'py>>,
}

impl Updated<'_> {
    fn buffer_mut(&mut self) -> BufferMut<'_> {
        self.staged.as_mut().unwrap_or(&mut self.own).buffer_mut()
    }
}

/// The running statistics that a training call updates.
pub(crate) struct Update<'py> {
    statistics: [Updated<'py>; 2],
    counter: Option<Updated<'py>>,
    momentum: Momentum,
}

impl<'py> Update<'py> {
    /// Borrows what a forward call updates, if anything.
    pub(crate) fn new(operands: &Operands<'py>, options: &Options<'py>) -> PyResult<Option<Self>> {
        let running = if options.training { options.running()? } else { None };
        let Some([mean, variance]) = running else { return Ok(None) };
        let counter = options.num_batches_tracked.as_ref();
        let counter = counter.map(|it| Tensor::borrow(it, "num_batches_tracked")).transpose()?;

        let staged = [operands.x.staged(&mean)?, operands.x.staged(&variance)?];
        let unaligned = counter.as_ref().filter(|it| !it.is_aligned());
        let staged_counter = unaligned.map(|it| it.packed(it.scalar)).transpose()?;
        let mean = Output::claim(mean, operands.tensors())?;
        let variance = Output::claim(variance, operands.tensors().chain([&*mean]))?;
        let others = || operands.tensors().chain([&*mean, &*variance]);
        let counter = counter.map(|counter| Output::claim(counter, others())).transpose()?;
        let momentum = match (options.momentum, &counter) {
            (Some(weight), _) => Momentum::OfNew(weight),
            (None, Some(_)) => Momentum::Cumulative,
            (None, None) => return Err(error("momentum must be a number, got None")),
        };
        let [staged_mean, staged_variance] = staged;
        let statistics = [(mean, staged_mean), (variance, staged_variance)]
            .map(|(own, staged)| Updated { own, staged });
        let counter = counter.map(|own| Updated { own, staged: staged_counter });
        Ok(Some(Self { statistics, counter, momentum }))
    }

    pub(crate) fn running(&mut self) -> Running<'_> {
        let [mean, variance] = self.statistics.each_mut().map(Updated::buffer_mut);
        let running = Running::new(mean, variance).momentum(self.momentum);
        match &mut self.counter {
            Some(counter) => running.batches(counter.buffer_mut()),
            None => running,
        }
    }

    /// Writes back what was staged, once the call has succeeded.
    pub(crate) fn finish(mut self) -> PyResult<()> {
        // PyTorch's layer tells autograd of the counter's change, though not of the statistics'.
        if let Some(counter) = self.counter.as_ref().map(|it| &it.own.object) {
            static INCREMENT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
            let increment =
                INCREMENT.import(counter.py(), "torch.autograd.graph", "increment_version")?;
            increment.call1((counter,))?;
        }
        let mut all = self.statistics.iter_mut().chain(&mut self.counter);
        all.try_for_each(|it| it.staged.as_ref().map_or(Ok(()), |copy| it.own.copy_from(copy)))
    }
}
