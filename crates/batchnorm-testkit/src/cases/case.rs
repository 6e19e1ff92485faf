//! A test case as data: a forward pass and its backward pass, with every option.

use std::collections::HashMap;

use batchnorm_core::{Access, Activation, Arg, DType, Estimator, Format, Layout, Momentum};
use batchnorm_core::{PerTensor, Result};
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use super::Hazard;
use super::data::{Data, Rng};

pub(crate) const GRADIENTS: [Arg; 4] = [Arg::Dx, Arg::DResidual, Arg::DScale, Arg::DShift];

/// Which passes a case runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    /// Forward, then backward.
    Batch(Handover),
    /// Inference, then frozen backward.
    Given,
    /// The four steps, on shards of axis 0 that are cut at these fractions of its size.
    Steps(&'static [f64]),
}

impl Mode {
    pub(crate) const TRAINING: Self = Self::Batch(Handover::Workspace);
    pub(crate) const EACH: [Self; 3] = [Self::TRAINING, Self::Given, Self::Steps(&[0.4])];
}

/// What backward gets from forward.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Handover {
    /// The statistics and the workspace.
    Workspace,
    /// The statistics alone.
    Statistics,
    /// Both, from a forward call whose tensors were arranged like this.
    From(Arrangement),
    /// The statistics of another backend.
    Foreign,
    /// Nothing is saved, and there is no backward.
    Nothing,
}

/// How a tensor of any shape lies in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Arrangement {
    Dense(Format),
    RowMajor,
    /// Every `step`th index along `axis`, from the inside of a larger tensor.
    Slice {
        of: Format,
        axis: usize,
        step: usize,
    },
    /// The axes in a seeded order, with gaps.
    Scattered(u64),
    /// A stride of 0 along each of these axes that exists.
    Broadcast(&'static [usize]),
}

pub(crate) const FIRST: Arrangement = Arrangement::Dense(Format::ChannelsFirst);
pub(crate) const LAST: Arrangement = Arrangement::Dense(Format::ChannelsLast);
pub(crate) const BLOCKED_8: Arrangement = Arrangement::Dense(Format::Blocked(8));
pub(crate) const BLOCKED_16: Arrangement = Arrangement::Dense(Format::Blocked(16));
pub(crate) const DENSE: [Arrangement; 4] = [FIRST, LAST, BLOCKED_8, BLOCKED_16];

impl Arrangement {
    /// The offset of the first element, and the layout from there.
    pub(crate) fn place(self, dims: &[usize], channel_axis: usize) -> Result<(usize, Layout)> {
        let strides = match self {
            Self::Dense(format) => return Ok((0, Layout::dense(dims, channel_axis, format)?)),
            Self::RowMajor => return Ok((0, Layout::contiguous(dims, channel_axis)?)),
            Self::Slice { of, axis, step } => {
                let (start, step, tail) = match of {
                    Format::Blocked(block) if axis == channel_axis => (block, 1, 0),
                    _ => (1, step, 1),
                };
                let (mut larger, end) = (dims.to_vec(), start + dims[axis] * step);
                larger[axis] = end + tail;
                return Layout::dense(&larger, channel_axis, of)?.slice(axis, start..end, step);
            }
            Self::Scattered(seed) => {
                let mut rng = Rng::seed_from_u64(seed);
                let mut order: Vec<_> = (0..dims.len()).collect();
                order.shuffle(&mut rng);
                let (mut strides, mut stride) = (vec![0; dims.len()], rng.random_range(1..=2));
                for axis in order {
                    strides[axis] = stride;
                    stride = stride * dims[axis].max(1) + rng.random_range(0..=2);
                }
                strides
            }
            Self::Broadcast(axes) => {
                let unless_broadcast = |values: &[usize], instead| -> Vec<_> {
                    let pick = |axis| if axes.contains(&axis) { instead } else { values[axis] };
                    (0..values.len()).map(pick).collect()
                };
                let stored = Layout::contiguous(&unless_broadcast(dims, 1), channel_axis)?;
                unless_broadcast(stored.strides(), 0)
            }
        };
        Ok((0, Layout::strided(dims, &strides, channel_axis)?))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Case {
    pub(crate) name: String,
    pub(crate) hazard: Option<Hazard>,
    pub(crate) seed: u64,
    pub(crate) mode: Mode,
    pub(crate) dtype: DType,
    pub(crate) dims: Vec<usize>,
    pub(crate) channel_axis: usize,
    pub(crate) arrangements: PerTensor<Arrangement>,
    /// Whether each argument starts a few values past an aligned address.
    pub(crate) unaligned: bool,
    /// Whether inference writes over `x`, and backward over `dy`.
    pub(crate) in_place: bool,
    pub(crate) epsilon: f64,
    pub(crate) activation: Activation,
    pub(crate) update: Option<(Momentum, Estimator)>,
    /// The arguments that a pass can do without. [`Arg::UpdatedMean`] stands for separate outputs of
    /// the update.
    pub(crate) optional: HashMap<Arg, Access>,
    /// The inputs that are not ordinary.
    pub(crate) data: HashMap<Arg, Data>,
    /// The one channel that has that data, if not all do.
    pub(crate) only_channel: Option<usize>,
    /// Outputs that are known without the reference, one channel after another.
    pub(crate) answers: Vec<(Arg, &'static [f64])>,
    /// Whether its gradients are also held against finite differences.
    pub(crate) by_differences: bool,
}

impl Case {
    /// Training on ordinary, channels-first f32 data, with a scale, a shift and their gradients.
    pub(crate) fn new(name: impl Into<String>, dims: &[usize]) -> Self {
        let case = Self {
            name: name.into(),
            hazard: None,
            seed: 0,
            mode: Mode::TRAINING,
            dtype: DType::F32,
            dims: dims.to_vec(),
            channel_axis: 1,
            arrangements: PerTensor::from_fn(|_| FIRST),
            unaligned: false,
            in_place: false,
            epsilon: 1e-5,
            activation: Activation::Identity,
            update: None,
            optional: HashMap::new(),
            data: HashMap::new(),
            only_channel: None,
            answers: Vec::new(),
            by_differences: false,
        };
        [Arg::Scale, Arg::Shift, Arg::Dx, Arg::DScale, Arg::DShift]
            .into_iter()
            .fold(case, Self::with)
    }

    pub(crate) fn len(&self) -> usize {
        self.dims.iter().product()
    }

    pub(crate) fn channels(&self) -> usize {
        self.dims[self.channel_axis]
    }

    pub(crate) fn has(&self, arg: Arg) -> bool {
        self.optional.contains_key(&arg)
    }

    /// Whether `dx` takes the place of `dy`.
    pub(crate) fn replaces_dy(&self) -> bool {
        self.in_place && self.optional.get(&Arg::Dx) == Some(&Access::Write)
    }

    /// Whether forward is lent a workspace.
    pub(crate) fn lends_workspace(&self) -> bool {
        matches!(self.mode, Mode::Batch(Handover::Workspace | Handover::From(_)))
    }

    pub(crate) fn access(mut self, arg: Arg, access: Option<Access>) -> Self {
        match access {
            Some(access) => self.optional.insert(arg, access),
            None => self.optional.remove(&arg),
        };
        self
    }

    pub(crate) fn with(self, arg: Arg) -> Self {
        let written = GRADIENTS.contains(&arg) || arg == Arg::UpdatedMean;
        self.access(arg, Some(if written { Access::Write } else { Access::Read }))
    }

    pub(crate) fn without(self, args: &[Arg]) -> Self {
        args.iter().fold(self, |case, &arg| case.access(arg, None))
    }

    /// Adds a residual, and asks for its gradient.
    pub(crate) fn residual(self) -> Self {
        self.with(Arg::Residual).with(Arg::DResidual)
    }

    pub(crate) fn arranged(self, arrangement: Arrangement) -> Self {
        Self { arrangements: PerTensor::from_fn(|_| arrangement), ..self }
    }

    pub(crate) fn tensor(mut self, arg: Arg, arrangement: Arrangement) -> Self {
        self.arrangements[arg] = arrangement;
        self
    }

    pub(crate) fn data(mut self, arg: Arg, data: impl Into<Data>) -> Self {
        self.data.insert(arg, data.into());
        self
    }

    pub(crate) fn answer(mut self, arg: Arg, values: &'static [f64]) -> Self {
        self.answers.push((arg, values));
        self
    }

    pub(crate) fn update(self, momentum: Momentum, estimator: Estimator) -> Self {
        Self { update: Some((momentum, estimator)), ..self }
    }

    /// With PyTorch's running update.
    pub(crate) fn updating(self) -> Self {
        self.update(Momentum::OfNew(0.1), Estimator::Unbiased)
    }

    pub(crate) fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    pub(crate) fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    pub(crate) fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    pub(crate) fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    pub(crate) fn hazard(self, hazard: Hazard) -> Self {
        Self { hazard: Some(hazard), ..self }
    }

    pub(crate) fn in_place(self) -> Self {
        Self { in_place: true, ..self }
    }
}
