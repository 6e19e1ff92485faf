//! One call, as the caller describes it.

use super::saved::{Destination, Source};
use super::{ForwardRecord, Preset, Running, Saved, SavedMut, SavedRef};
use crate::activation::Activation;
use crate::memory::{Buffer, BufferMut, Layout, View, ViewMut};
use crate::types::{Access, Accesses, Arg, DType, Estimator, Momentum, Pass, PerTensor, Stream};

/// What becomes of a gradient. To skip one, do not name it. A bare output converts to
/// [`Grad::Write`].
#[derive(Debug)]
pub enum Grad<T> {
    /// It replaces what is there.
    Write(T),
    /// It is added to what is there.
    Accumulate(T),
}

impl<T> Grad<T> {
    fn into_parts(self) -> (T, Access) {
        match self {
            Self::Write(output) => (output, Access::Write),
            Self::Accumulate(output) => (output, Access::Accumulate),
        }
    }
}

impl<'a> From<ViewMut<'a>> for Grad<ViewMut<'a>> {
    fn from(view: ViewMut<'a>) -> Self {
        Self::Write(view)
    }
}

impl<'a, T: Into<BufferMut<'a>>> From<T> for Grad<BufferMut<'a>> {
    fn from(buffer: T) -> Self {
        Self::Write(buffer.into())
    }
}

/// The gradient that backward starts from. A [`View`] converts to [`Dy::Keep`].
#[derive(Debug)]
pub enum Dy<'a> {
    /// It is only read.
    Keep(View<'a>),
    /// `dx` takes its place.
    ReplaceWithDx(ViewMut<'a>),
}

impl<'a> From<View<'a>> for Dy<'a> {
    fn from(view: View<'a>) -> Self {
        Self::Keep(view)
    }
}

/// One batch-norm call: a pass, its borrowed memory and its options.
///
/// A constructor takes what the pass cannot do without, and the other methods add to it. Nothing is
/// checked or computed until the op is run. With `x̂ = (x - mean) / sqrt(variance + epsilon)`:
///
/// ```text
/// y      = activation(scale × x̂ + shift + residual)
/// g      = dy × activation′        dresidual = g
/// dshift = Σ g                     dscale    = Σ g × x̂
/// dx     = scale / sqrt(variance + epsilon) × (g - dshift / m - x̂ × dscale / m)
/// ```
///
/// With given statistics, `dx` lacks the last two terms. Parameters and statistics are `f32`, or
/// `f64` for `f64` data.
#[derive(Debug)]
#[must_use = "an op does nothing until it is run"]
pub struct Op<'a> {
    pub(crate) pass: Pass,
    pub(crate) x: View<'a>,
    pub(crate) buffers: [Option<Buffer<'a>>; Arg::COUNT],
    pub(crate) accesses: Accesses,
    pub(crate) layouts: PerTensor<Option<&'a Layout>>,
    pub(crate) repeated: Option<Arg>,
    pub(crate) in_place: bool,
    pub(crate) epsilon: f64,
    pub(crate) activation: Activation,
    /// Whether the caller chose `activation`.
    pub(crate) names_activation: bool,
    pub(crate) update: Option<(Momentum, Estimator)>,
    pub(crate) stream: Stream,
    pub(crate) ranks: usize,
    /// What a forward call fills besides its buffers.
    pub(crate) saves_into: Option<&'a mut Saved>,
    pub(crate) records_into: Option<&'a mut ForwardRecord>,
    /// What a backward call has from forward besides its buffers.
    pub(crate) saved: Option<&'a Saved>,
    pub(crate) forward: Option<&'a ForwardRecord>,
    /// A bit for each argument that is `saved`'s copy, in whose place the caller may give their own.
    pub(crate) inherited: u32,
}

/// The whole passes.
impl<'a> Op<'a> {
    /// Normalises by given statistics.
    #[inline]
    pub fn inference(
        x: View<'a>,
        y: ViewMut<'a>,
        mean: impl Into<Buffer<'a>>,
        variance: impl Into<Buffer<'a>>,
    ) -> Self {
        Self::new(Pass::Inference, x).tensor(Arg::Y, y.0, Access::Write).given(mean, variance)
    }

    /// Normalises by given statistics, replacing `x` with `y`.
    #[inline]
    pub fn inference_in_place(
        x: ViewMut<'a>,
        mean: impl Into<Buffer<'a>>,
        variance: impl Into<Buffer<'a>>,
    ) -> Self {
        Self { in_place: true, ..Self::inference(x.0, x, mean, variance) }
    }

    /// Normalises by the batch's own statistics: the forward pass of training.
    #[inline]
    pub fn forward(x: View<'a>, y: ViewMut<'a>) -> Self {
        Self::new(Pass::Forward, x).tensor(Arg::Y, y.0, Access::Write)
    }

    /// The gradients of [`Self::forward`]. Name each gradient that you want.
    ///
    /// The epsilon and the activation come from forward's record, and a [`Saved`] also brings the
    /// scale and the shift. Give it the rest of what forward had: the mask, and for an activation
    /// the [output](Self::output) or the residual, as its [derivative](Activation::derivative) needs.
    /// What is missing or differs is an error.
    #[inline]
    pub fn backward(x: View<'a>, dy: impl Into<Dy<'a>>, saved: impl Into<SavedRef<'a>>) -> Self {
        let SavedRef { source, workspace } = saved.into();
        let mut op = Self::new(Pass::Backward, x).dy(dy.into());
        match source {
            Source::Owned(saved) => {
                if let Some(statistics) = saved.statistics() {
                    op.bind(Arg::Saved, statistics, Access::Read);
                }
                op.bind(Arg::Workspace, (&saved.workspace).into(), Access::Read);
                for (arg, copy) in saved.parameters() {
                    if let Some(copy) = copy {
                        op.bind(arg, copy, Access::Read);
                        op.inherited |= 1 << arg as u32;
                    }
                }
                op.saved = Some(saved);
                op.follow(&saved.record);
            }
            Source::Lent(statistics, record) => {
                op.bind(Arg::Saved, statistics, Access::Read);
                op.follow(record);
            }
            Source::Separate { mean, spread: (arg, spread), epsilon } => {
                op.bind(Arg::Mean, mean, Access::Read);
                op.bind(arg, spread, Access::Read);
                op.epsilon = epsilon;
            }
        }
        if let Some(workspace) = workspace {
            op.bind(Arg::Workspace, workspace, Access::Read);
        }
        op
    }

    /// The gradients of [`Self::inference`], for training through frozen statistics. Give it that
    /// call's [record](Self::matching), or else its epsilon and activation, and the rest as for
    /// [`Self::backward`].
    #[inline]
    pub fn frozen_backward(
        x: View<'a>,
        dy: impl Into<Dy<'a>>,
        mean: impl Into<Buffer<'a>>,
        variance: impl Into<Buffer<'a>>,
    ) -> Self {
        Self::new(Pass::FrozenBackward, x).dy(dy.into()).given(mean, variance)
    }
}

/// The four steps that the passes are made of. Between two of them, results from several batches or
/// machines can be merged. `moments` and `sums` hold one [`Moments`](crate::Moments) or
/// [`GradSums`](crate::GradSums) per channel.
impl<'a> Op<'a> {
    /// The first half of forward: measures `x`.
    pub fn moments(x: View<'a>, moments: impl Into<BufferMut<'a>>) -> Self {
        Self::new(Pass::Moments, x).buffer(Arg::Moments, moments.into().0, Access::Write)
    }

    /// The second half of forward: normalises by `moments`, which an [update](Self::update) also
    /// takes as the batch's.
    pub fn apply(x: View<'a>, y: ViewMut<'a>, moments: impl Into<Buffer<'a>>) -> Self {
        let op = Self::new(Pass::Apply, x).tensor(Arg::Y, y.0, Access::Write);
        op.buffer(Arg::Moments, moments.into(), Access::Read)
    }

    /// The first half of backward: sums over `x` and `dy`. It can give `dscale` and `dshift` too.
    pub fn grad_sums(
        x: View<'a>,
        dy: View<'a>,
        moments: impl Into<Buffer<'a>>,
        sums: impl Into<BufferMut<'a>>,
    ) -> Self {
        let op = Self::new(Pass::GradSums, x).dy(dy.into());
        let op = op.buffer(Arg::Moments, moments.into(), Access::Read);
        op.buffer(Arg::GradSums, sums.into().0, Access::Write)
    }

    /// The second half of backward: gives `dx` and `dresidual`.
    pub fn grad_apply(
        x: View<'a>,
        dy: impl Into<Dy<'a>>,
        moments: impl Into<Buffer<'a>>,
        sums: impl Into<Buffer<'a>>,
    ) -> Self {
        let op = Self::new(Pass::GradApply, x).dy(dy.into());
        let op = op.buffer(Arg::Moments, moments.into(), Access::Read);
        op.buffer(Arg::GradSums, sums.into(), Access::Read)
    }
}

/// The optional arguments. One that the pass has no use for is an error when the op is run, except
/// that every backward pass accepts all of the forward call's inputs and its output.
impl<'a> Op<'a> {
    /// Multiplies by this, per channel. The default is 1.
    #[inline]
    pub fn scale(self, scale: impl Into<Buffer<'a>>) -> Self {
        self.buffer(Arg::Scale, scale.into(), Access::Read)
    }

    /// Adds this, per channel. The default is 0.
    #[inline]
    pub fn shift(self, shift: impl Into<Buffer<'a>>) -> Self {
        self.buffer(Arg::Shift, shift.into(), Access::Read)
    }

    /// Adds this to the variance, exactly as given. The default is 1e-5.
    #[inline]
    pub fn epsilon(mut self, epsilon: f64) -> Self {
        self.epsilon = epsilon;
        self
    }

    /// Adds this tensor before the activation.
    #[inline]
    pub fn residual(self, residual: View<'a>) -> Self {
        self.tensor(Arg::Residual, residual, Access::Read)
    }

    /// Ends with this function.
    #[inline]
    pub fn activation(mut self, activation: Activation) -> Self {
        (self.activation, self.names_activation) = (activation, true);
        self
    }

    /// Leaves out the positions that are not valid. `mask` has a `bool` (or a byte) for each index of the non-channel axes,
    /// in row-major order. Where it is false, no input counts, even a NaN, and `y`, `dx` and
    /// `dresidual` are zero. Backward needs the forward call's mask.
    #[inline]
    pub fn mask(self, mask: impl Into<Buffer<'a>>) -> Self {
        self.buffer(Arg::Mask, mask.into(), Access::Read)
    }

    /// [`Self::mask`] for sequences. `lengths` has a `u64` for each index of the first non-channel
    /// axis: how many indices of the last non-channel axis are valid.
    #[inline]
    pub fn lengths(self, lengths: impl Into<Buffer<'a>>) -> Self {
        self.buffer(Arg::Lengths, lengths.into(), Access::Read)
    }

    /// Blends the batch's statistics into running ones, whichever statistics normalise.
    #[inline]
    pub fn update(mut self, running: Running<'a>) -> Self {
        self.bind(Arg::RunningMean, running.old[0], Access::Read);
        self.bind(Arg::RunningVariance, running.old[1], Access::Read);
        self.bind(Arg::UpdatedMean, running.updated[0].0, Access::Write);
        self.bind(Arg::UpdatedVariance, running.updated[1].0, Access::Write);
        if let Some(batches) = running.batches {
            self.bind(Arg::Batches, batches.0, Access::Accumulate);
        }
        self.update = Some((running.momentum, running.estimator));
        self
    }

    /// Keeps what [`Self::backward`] needs.
    #[inline]
    pub fn save(mut self, saved: impl Into<SavedMut<'a>>) -> Self {
        let SavedMut { destination, workspace } = saved.into();
        match destination {
            Destination::Owned(saved) => {
                // It has no address until the plan has said how large it must be.
                self.declare(Arg::Saved, Access::Write);
                // It has a workspace of its own.
                self.repeated = self.repeated.or(workspace.is_some().then_some(Arg::Workspace));
                self.saves_into = Some(saved);
            }
            Destination::Lent(statistics) => self.bind(Arg::Saved, statistics.0, Access::Write),
        }
        if let Some(workspace) = workspace {
            self.bind(Arg::Workspace, workspace.0, Access::Write);
        }
        self
    }

    /// Records what this forward, inference or `apply` call does, for its backward call:
    /// see [`SavedRef::new`] and [`Self::matching`]. A [`Saved`] has a record of its own.
    #[inline]
    pub fn record(mut self, record: &'a mut ForwardRecord) -> Self {
        self.records_into = Some(record);
        self
    }

    /// Gives `frozen_backward`, `grad_sums` or `grad_apply` the record of the call whose gradients it
    /// finds. It takes the epsilon and the activation from there, and anything that differs is an
    /// error.
    #[inline]
    pub fn matching(mut self, record: &'a ForwardRecord) -> Self {
        self.follow(record);
        self
    }

    /// Says that the moments and sums which this step reads hold the entries of this many ranks, one
    /// rank's after another's, as an all-gather leaves them. The step merges them in that order, on
    /// the tensors' device.
    #[inline]
    pub fn ranks(mut self, ranks: usize) -> Self {
        self.ranks = ranks;
        self
    }

    /// Gives backward the forward call's `y`, from which it reads a ReLU's derivative. A call that
    /// has no record of forward must then name the [activation](Self::activation) too.
    #[inline]
    pub fn output(self, y: View<'a>) -> Self {
        self.tensor(Arg::Y, y, Access::Read)
    }

    /// Asks for the gradient of `x`.
    #[inline]
    pub fn dx(self, dx: impl Into<Grad<ViewMut<'a>>>) -> Self {
        let (view, access) = dx.into().into_parts();
        self.tensor(Arg::Dx, view.0, access)
    }

    /// Asks for the gradient of the residual.
    #[inline]
    pub fn dresidual(self, dresidual: impl Into<Grad<ViewMut<'a>>>) -> Self {
        let (view, access) = dresidual.into().into_parts();
        self.tensor(Arg::DResidual, view.0, access)
    }

    /// Asks for the gradient of the scale. To accumulate, pass `Grad::Accumulate(slice.into())`.
    #[inline]
    pub fn dscale(self, dscale: impl Into<Grad<BufferMut<'a>>>) -> Self {
        let (buffer, access) = dscale.into().into_parts();
        self.buffer(Arg::DScale, buffer.0, access)
    }

    /// Asks for the gradient of the shift. To accumulate, pass `Grad::Accumulate(slice.into())`.
    #[inline]
    pub fn dshift(self, dshift: impl Into<Grad<BufferMut<'a>>>) -> Self {
        let (buffer, access) = dshift.into().into_parts();
        self.buffer(Arg::DShift, buffer.0, access)
    }

    /// Queues the work on this stream of the tensors' device.
    #[inline]
    pub fn stream(mut self, stream: Stream) -> Self {
        self.stream = stream;
        self
    }

    /// Calls one of these methods if there is a value for it: `op.with(maybe_scale, Op::scale)`.
    #[inline]
    pub fn with<T>(self, value: Option<T>, method: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => method(self, value),
            None => self,
        }
    }
}

impl<'a> Op<'a> {
    #[inline(always)]
    fn new(pass: Pass, x: View<'a>) -> Self {
        let op = Self {
            pass,
            x,
            buffers: [None; Arg::COUNT],
            accesses: Accesses::NONE,
            layouts: PerTensor::default(),
            repeated: None,
            in_place: false,
            epsilon: Preset::default().epsilon,
            activation: Activation::Identity,
            names_activation: false,
            update: None,
            stream: Stream::default(),
            ranks: 1,
            saves_into: None,
            records_into: None,
            saved: None,
            forward: None,
            inherited: 0,
        };
        op.tensor(Arg::X, x, Access::Read)
    }

    #[inline(always)]
    fn follow(&mut self, record: &'a ForwardRecord) {
        if let Some(options) = record.options() {
            (self.epsilon, self.activation) = options;
        }
        self.forward = Some(record);
    }

    #[inline(always)]
    fn declare(&mut self, arg: Arg, access: Access) {
        if self.accesses.has(arg) && !self.inherits(arg) {
            self.repeated = Some(arg);
        }
        self.accesses.set(arg, access);
        self.inherited &= !(1 << arg as u32);
    }

    #[inline(always)]
    pub(crate) fn inherits(&self, arg: Arg) -> bool {
        self.inherited >> arg as u32 & 1 == 1
    }

    #[inline(always)]
    pub(crate) fn bind(&mut self, arg: Arg, buffer: Buffer<'a>, access: Access) {
        self.declare(arg, access);
        self.buffers[arg as usize] = Some(buffer);
    }

    #[inline(always)]
    fn buffer(mut self, arg: Arg, buffer: Buffer<'a>, access: Access) -> Self {
        self.bind(arg, buffer, access);
        self
    }

    #[inline(always)]
    fn tensor(mut self, arg: Arg, view: View<'a>, access: Access) -> Self {
        self.layouts[arg] = Some(view.layout());
        self.buffer(arg, view.buffer, access)
    }

    #[inline(always)]
    fn given(self, mean: impl Into<Buffer<'a>>, variance: impl Into<Buffer<'a>>) -> Self {
        let op = self.buffer(Arg::Mean, mean.into(), Access::Read);
        op.buffer(Arg::Variance, variance.into(), Access::Read)
    }

    #[inline(always)]
    fn dy(mut self, dy: Dy<'a>) -> Self {
        match dy {
            Dy::Keep(dy) => self.tensor(Arg::Dy, dy, Access::Read),
            Dy::ReplaceWithDx(dy) => {
                self.in_place = true;
                self.tensor(Arg::Dy, dy.0, Access::Read).dx(dy)
            }
        }
    }

    /// What it computes.
    pub fn pass(&self) -> Pass {
        self.pass
    }

    pub(crate) fn dtype(&self) -> DType {
        self.x.dtype()
    }
}
