//! What is compiled into the kernel.

use batchnorm_core::{Activation, Arg, DType, Pass, Problem};

use crate::shape::{Lanes, Shape};

/// [`Activation`] without its slope, numbered as in `kernels/params.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ActivationKind {
    Identity,
    Relu,
    Relu6,
    LeakyRelu,
    Silu,
}

impl ActivationKind {
    /// As [`Activation::derivative`], and `gated` in `kernels/elements.cuh`.
    fn is_gated(self) -> bool {
        match self {
            Self::Relu | Self::Relu6 | Self::LeakyRelu => true,
            Self::Identity | Self::Silu => false,
        }
    }
}

/// One compilation of the kernel. It holds what its inner loops depend on; all else is an argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    pub(crate) dtype: DType,
    pub(crate) lanes: Lanes,
    /// See [`Shape::uniform`].
    pub(crate) uniform: bool,
    pub(crate) backward: bool,
    /// Whether it sums over each channel before it writes.
    pub(crate) reduces: bool,
    pub(crate) activation: ActivationKind,
    pub(crate) residual: bool,
    /// Whether forward can leave the activation's open lanes in an attachment, or backward reads
    /// them there in place of `y`.
    pub(crate) gates: bool,
}

impl Variant {
    /// The variant for `problem`. A backward one reads `y`.
    pub(crate) fn new(problem: &Problem, shape: &Shape) -> Self {
        let reduces = match problem.pass() {
            Pass::Forward | Pass::Backward | Pass::Moments | Pass::GradSums => true,
            Pass::Apply | Pass::GradApply => false,
            Pass::Inference => problem.updates(),
            Pass::FrozenBackward => problem.has(Arg::DScale) || problem.has(Arg::DShift),
        };
        let activation = match problem.activation() {
            _ if problem.pass() == Pass::Moments => ActivationKind::Identity,
            Activation::Identity => ActivationKind::Identity,
            Activation::Relu => ActivationKind::Relu,
            Activation::Relu6 => ActivationKind::Relu6,
            Activation::LeakyRelu { .. } => ActivationKind::LeakyRelu,
            Activation::Silu => ActivationKind::Silu,
            other => unreachable!("{other} is refused"),
        };
        let variant = Self {
            dtype: problem.dtype(),
            lanes: shape.lanes,
            uniform: shape.uniform,
            backward: problem.pass().is_backward(),
            reduces,
            activation,
            residual: problem.has(Arg::Residual),
            gates: false,
        };
        Self { gates: !variant.backward && variant.can_gate(), ..variant }
    }

    /// Whether there is such a variant with [`Self::gates`].
    pub(crate) fn can_gate(&self) -> bool {
        self.reduces && self.uniform && self.lanes != Lanes::One && self.activation.is_gated()
    }

    /// The bytes of shared memory that a thread keeps a step in.
    pub(crate) fn kept_bytes(&self) -> usize {
        if self.backward { 32 + usize::from(self.activation.is_gated()) } else { 16 }
    }

    /// Whether a thread holds the coefficients of eight channels.
    fn mixes_eight(&self) -> bool {
        self.lanes == Lanes::Mixed && self.dtype.size() == 2
    }

    /// Whether those are backward's, of which there are more.
    fn is_crowded(&self) -> bool {
        self.backward && self.mixes_eight()
    }

    /// The blocks that must fit on a multiprocessor. Two let one block load while the other waits
    /// at a barrier, and leave a thread 128 registers. The plainest variants need fewer, and the
    /// fullest more.
    pub(crate) fn blocks(&self) -> usize {
        let streams = !self.reduces && !self.backward && self.uniform && self.lanes != Lanes::One;
        match self.activation {
            ActivationKind::Silu if self.is_crowded() => 1,
            _ if self.is_crowded() && !self.uniform => 1,
            ActivationKind::Silu => 2,
            _ if streams && !self.residual && !self.mixes_eight() => 3,
            _ => 2,
        }
    }

    /// The steps that a thread loads at once. More hide more latency, until registers spill.
    pub(crate) fn batch(&self) -> usize {
        let reads_y = self.backward && self.activation.is_gated() && !self.gates;
        let tensors =
            1 + [self.backward, self.residual, reads_y].map(usize::from).iter().sum::<usize>();
        let heavy = self.backward && self.activation == ActivationKind::Silu;
        let loads: usize = match self.blocks() {
            1 => 8,
            _ if self.lanes == Lanes::One && self.uniform => 16,
            2 if heavy && !self.uniform => 2,
            2 if !heavy && self.uniform && self.is_crowded() => 6,
            2 if !heavy && self.uniform => 8,
            _ => 4,
        };
        loads.div_ceil(tensors)
    }

    /// The compiler options that define the macros of `kernels/params.cuh`.
    pub(crate) fn definitions(&self) -> impl Iterator<Item = String> {
        let dtype = match self.dtype {
            DType::F32 => 0,
            DType::F64 => 1,
            DType::F16 => 2,
            DType::BF16 => 3,
        };
        let values = [
            ("DTYPE", dtype),
            ("LANES", self.lanes.count(self.dtype)),
            ("MIXED", (self.lanes == Lanes::Mixed).into()),
            ("UNIFORM", self.uniform.into()),
            ("BACKWARD", self.backward.into()),
            ("REDUCES", self.reduces.into()),
            ("ACTIVATION", self.activation as usize),
            ("RESIDUAL", self.residual.into()),
            ("GATES", self.gates.into()),
            ("BATCH", self.batch()),
            ("BLOCKS", self.blocks()),
        ];
        values.into_iter().map(|(name, value)| format!("-D{name}={value}"))
    }
}

#[cfg(test)]
impl Variant {
    /// Every variant that a plan can ask for.
    pub(crate) fn all() -> Vec<Self> {
        use ActivationKind::*;
        let flags = [false, true];
        let lanes = [Lanes::One, Lanes::Alike, Lanes::Mixed];
        let activations = [Identity, Relu, Relu6, LeakyRelu, Silu];
        itertools::iproduct!(DType::ALL, lanes, flags, flags, flags, activations, flags, flags)
            .map(|(dtype, lanes, uniform, backward, reduces, activation, residual, gates)| Self {
                dtype,
                lanes,
                uniform,
                backward,
                reduces,
                activation,
                residual,
                gates,
            })
            .filter(|it| match it.backward {
                true => (!it.residual || it.activation == Silu) && (!it.gates || it.can_gate()),
                false => it.gates == it.can_gate(),
            })
            .collect()
    }
}
