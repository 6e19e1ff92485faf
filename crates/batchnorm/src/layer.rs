//! The layer that owns its parameters and running statistics.

use batchnorm_core::{Activation, Arg, Dy, Element, Estimator, Invalid, Layout, Momentum, Op};
use batchnorm_core::{Param, Preset, Result, Running, Saved, SavedRef, View, ViewMut, try_zeros};

use crate::{Tensor, run};

/// A layer's options. The default is PyTorch's, and any [`Preset`] converts into one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Config {
    /// What is added to the variance.
    pub epsilon: f64,
    /// How fast the running statistics move.
    pub momentum: Momentum,
    /// Which variance they keep.
    pub estimator: Estimator,
    /// The function that the layer ends with.
    pub activation: Activation,
    /// Whether it has a scale.
    pub has_scale: bool,
    /// Whether it has a shift.
    pub has_shift: bool,
    /// Whether it has running statistics. Without them, inference uses the batch's.
    pub has_running: bool,
}

impl From<Preset> for Config {
    fn from(preset: Preset) -> Self {
        Self {
            epsilon: preset.epsilon,
            momentum: preset.momentum,
            estimator: preset.estimator,
            activation: Activation::Identity,
            has_scale: preset.has_scale,
            has_shift: true,
            has_running: true,
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Preset::default().into()
    }
}

/// What a layer has learnt about its input.
#[derive(Clone, Debug, PartialEq)]
pub struct RunningStatistics<P> {
    /// The running mean of each channel.
    pub mean: Vec<P>,
    /// The running variance of each channel.
    pub variance: Vec<P>,
    /// How many batches have gone into them.
    pub batches: u64,
}

/// A batch-norm layer in host memory. `P` is `f32` for f32, f16 and bf16 data, and `f64` for f64.
///
/// [`train`](Self::train), [`backward`](Self::backward) and [`infer`](Self::infer) take slices and
/// return tensors. For your own output buffers, a residual, a layout for each tensor or another
/// [`Context`](crate::Context), the `_op` methods give an [`Op`] that holds the layer's part.
///
/// ```
/// use batchnorm::{Activation, BatchNorm, Config, Layout, Preset};
///
/// let config = Config { activation: Activation::Relu, ..Preset::ONNX.into() };
/// let mut layer = BatchNorm::with_config(1, config)?;
/// let (x, layout) = ([1f32, 2., 3., 4.], Layout::channels_first(&[4, 1])?);
///
/// let trained = layer.train(&x, &layout)?;
/// let gradients = layer.backward(&x, &[1.; 4], &trained)?;
/// assert_eq!(gradients.dshift, Some(vec![2.]));
/// assert_eq!(layer.running.as_ref().unwrap().variance, [1.025]);
/// assert!(layer.infer(&x, &layout)?[0] > 0.);
/// # Ok::<(), batchnorm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BatchNorm<P = f32> {
    /// The learnt factor of each channel.
    pub scale: Option<Vec<P>>,
    /// The learnt offset of each channel.
    pub shift: Option<Vec<P>>,
    /// The statistics that inference uses.
    pub running: Option<RunningStatistics<P>>,
    /// What is added to the variance.
    pub epsilon: f64,
    /// How fast the running statistics move.
    pub momentum: Momentum,
    /// Which variance they keep.
    pub estimator: Estimator,
    /// The function that the layer ends with.
    pub activation: Activation,
}

/// The result of [`BatchNorm::train`], which [`BatchNorm::backward`] takes.
#[derive(Clone, Debug)]
pub struct Trained<T> {
    /// The output: in the layout of `x` if that is dense, or else row-major.
    pub y: Tensor<T>,
    /// The batch's statistics.
    pub saved: Saved,
    x_layout: Layout,
}

impl<T: Element> Trained<T> {
    /// `x` in the layout that it had, and `dy` in that of `y`.
    pub(crate) fn views<'a>(&'a self, x: &'a [T], dy: &'a [T]) -> Result<[View<'a>; 2]> {
        let view = |arg, values: &'a [T], layout: &'a Layout| match (layout.span(), values.len()) {
            (expected, actual) if actual < expected => {
                Err(Invalid::Length { arg, expected, actual }.into())
            }
            _ => View::new(values, layout),
        };
        Ok([view(Arg::X, x, &self.x_layout)?, view(Arg::Dy, dy, self.y.layout())?])
    }
}

/// The result of [`BatchNorm::backward`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gradients<T: Element> {
    /// The gradient of the input, in the layout of the output.
    pub dx: Tensor<T>,
    /// The gradient of the scale, if the layer has one.
    pub dscale: Option<Vec<T::Param>>,
    /// The gradient of the shift, if the layer has one.
    pub dshift: Option<Vec<T::Param>>,
}

impl<P: Param> BatchNorm<P> {
    /// A layer as PyTorch makes it: scale 1, shift 0, running mean 0 and running variance 1.
    pub fn new(channels: usize) -> Result<Self> {
        Self::with_config(channels, Config::default())
    }

    /// A layer with these options, or those of a [`Preset`]. It fails if there is no memory for this
    /// many channels.
    pub fn with_config(channels: usize, config: impl Into<Config>) -> Result<Self> {
        let mut layer = Self::without_channels(config.into());
        let (mean, variance) =
            layer.running.as_mut().map(|it| (&mut it.mean, &mut it.variance)).unzip();
        let arrays = [layer.scale.as_mut(), layer.shift.as_mut(), mean, variance];
        for array in arrays.into_iter().flatten() {
            *array = try_zeros(channels)?;
        }
        // Only now, so that a failure has touched no memory.
        let variance = layer.running.as_mut().map(|running| &mut running.variance);
        layer.scale.iter_mut().chain(variance).for_each(|ones| ones.fill(P::from_f64(1.0)));
        Ok(layer)
    }

    /// Its arrays are empty, and only say which ones `config` asks for.
    pub(crate) fn without_channels(config: Config) -> Self {
        let running = RunningStatistics { mean: Vec::new(), variance: Vec::new(), batches: 0 };
        Self {
            scale: config.has_scale.then(Vec::new),
            shift: config.has_shift.then(Vec::new),
            running: config.has_running.then_some(running),
            epsilon: config.epsilon,
            momentum: config.momentum,
            estimator: config.estimator,
            activation: config.activation,
        }
    }

    /// Normalises `x` by its own statistics, and updates the running ones.
    pub fn train<T: Element<Param = P>>(&mut self, x: &[T], layout: &Layout) -> Result<Trained<T>> {
        self.train_by(run, View::new(x, layout)?)
    }

    pub(crate) fn train_by<T: Element<Param = P>>(
        &mut self,
        run: impl FnOnce(Op) -> Result<()>,
        x: View,
    ) -> Result<Trained<T>> {
        let layout = x.layout();
        let mut saved = Saved::new();
        // SAFETY: it is the output of the op, and `run` succeeds only by running that.
        let y =
            unsafe { Tensor::written_by(layout, |y| run(self.train_op(x, y).save(&mut saved))) }?;
        Ok(Trained { y, saved, x_layout: *layout })
    }

    /// The gradients of [`Self::train`], from its `x`, its result, and `dy` in the layout of its `y`.
    /// They are those of the parameters and options that the layer had then.
    pub fn backward<T: Element<Param = P>>(
        &self,
        x: &[T],
        dy: &[T],
        trained: &Trained<T>,
    ) -> Result<Gradients<T>> {
        self.backward_by(run, trained.views(x, dy)?, trained)
    }

    pub(crate) fn backward_by<T: Element<Param = P>>(
        &self,
        run: impl FnOnce(Op) -> Result<()>,
        [x, dy]: [View; 2],
        trained: &Trained<T>,
    ) -> Result<Gradients<T>> {
        let Trained { y, saved, .. } = trained;
        let zeros = |arg| saved.record().has(arg).then(|| try_zeros::<P>(y.layout().channels()));
        let (mut dscale, mut dshift) =
            (zeros(Arg::Scale).transpose()?, zeros(Arg::Shift).transpose()?);
        let op = self.backward_op(x, dy, saved).output(y.view());
        let op = op.with(dscale.as_mut(), Op::dscale).with(dshift.as_mut(), Op::dshift);
        // SAFETY: as in `train_by`.
        let dx = unsafe { Tensor::written_by(y.layout(), |dx| run(op.dx(dx))) }?;
        Ok(Gradients { dx, dscale, dshift })
    }

    /// Normalises `x` by the running statistics.
    pub fn infer<T: Element<Param = P>>(&self, x: &[T], layout: &Layout) -> Result<Tensor<T>> {
        self.infer_view(View::new(x, layout)?)
    }

    pub(crate) fn infer_view<T: Element<Param = P>>(&self, x: View) -> Result<Tensor<T>> {
        // SAFETY: it is the output of the op.
        unsafe { Tensor::written_by(x.layout(), |y| run(self.infer_op(x, y))) }
    }

    /// [`Op::forward`] with the layer's parameters, options and running update.
    pub fn train_op<'a>(&'a mut self, x: View<'a>, y: ViewMut<'a>) -> Op<'a> {
        let running = self.running.as_mut().map(|running| {
            Running::new(&mut running.mean, &mut running.variance)
                .batches(&mut running.batches)
                .momentum(self.momentum)
                .estimator(self.estimator)
        });
        let op = Op::forward(x, y).epsilon(self.epsilon).activation(self.activation);
        with_affine(op, &self.scale, &self.shift).with(running, Op::update)
    }

    /// [`Op::backward`] with the parameters and options that forward used. A [`Saved`] holds them.
    /// Lent memory holds no parameters, so the layer gives its own, and it is an error if they have
    /// changed.
    pub fn backward_op<'a>(
        &'a self,
        x: View<'a>,
        dy: impl Into<Dy<'a>>,
        saved: impl Into<SavedRef<'a>>,
    ) -> Op<'a> {
        let saved = saved.into();
        let op = Op::backward(x, dy, saved);
        match saved.record() {
            _ if saved.holds_parameters() => op,
            Some(_) => with_affine(op, &self.scale, &self.shift),
            None => with_affine(op.activation(self.activation), &self.scale, &self.shift),
        }
    }

    /// [`Op::inference`] with the layer's parameters, options and running statistics.
    pub fn infer_op<'a>(&'a self, x: View<'a>, y: ViewMut<'a>) -> Op<'a> {
        self.complete(match &self.running {
            Some(running) => Op::inference(x, y, &running.mean, &running.variance),
            None => Op::forward(x, y),
        })
    }

    /// [`Op::inference_in_place`] with the same. The layer must have running statistics.
    pub fn infer_in_place_op<'a>(&'a self, x: ViewMut<'a>) -> Result<Op<'a>> {
        let running = self.required_running()?;
        Ok(self.complete(Op::inference_in_place(x, &running.mean, &running.variance)))
    }

    /// [`Op::frozen_backward`] with the same. The layer must have running statistics.
    pub fn frozen_backward_op<'a>(&'a self, x: View<'a>, dy: impl Into<Dy<'a>>) -> Result<Op<'a>> {
        let running = self.required_running()?;
        Ok(self.complete(Op::frozen_backward(x, dy, &running.mean, &running.variance)))
    }

    pub(crate) fn complete<'a>(&'a self, op: Op<'a>) -> Op<'a> {
        with_affine(op.epsilon(self.epsilon).activation(self.activation), &self.scale, &self.shift)
    }

    pub(crate) fn required_running(&self) -> Result<&RunningStatistics<P>, Invalid> {
        let why = "the layer keeps no running statistics";
        self.running.as_ref().ok_or(Invalid::Missing { arg: Arg::RunningMean, why })
    }
}

/// Takes the fields one by one, so that the running statistics can be borrowed beside them.
fn with_affine<'a, P: Param>(
    op: Op<'a>,
    scale: &'a Option<Vec<P>>,
    shift: &'a Option<Vec<P>>,
) -> Op<'a> {
    op.with(scale.as_ref(), Op::scale).with(shift.as_ref(), Op::shift)
}
