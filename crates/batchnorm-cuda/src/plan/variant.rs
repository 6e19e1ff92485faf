//! What is compiled into the kernel.

use batchnorm_core::{Activation, Arg, DType, Derivative, Pass, Problem};

use super::shape::{Lanes, Shape, THREADS};
use crate::abi::{MAX_UNROLLED, VECTOR_BYTES};

/// An [`Activation`] without its parameter: its place in [`Activation::ALL`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ActivationKind(usize);

impl ActivationKind {
    fn of(activation: Activation) -> Self {
        let place = Activation::ALL.iter().position(|it| it.name() == activation.name());
        Self(place.expect("it lists one of each"))
    }

    pub(crate) fn get(self) -> Activation {
        Activation::ALL[self.0]
    }
}

impl Default for ActivationKind {
    fn default() -> Self {
        Self::of(Activation::Identity)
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
    /// Whether it reads a residual.
    pub(crate) residual: bool,
    /// Whether forward can leave a ReLU mask in a workspace, or backward reads it in place of `y`.
    /// The pipeline's forward then always does.
    pub(crate) relu_mask: bool,
    /// Whether a mask or lengths leave positions out.
    pub(crate) masked: bool,
    /// Whether the pipeline goes first, and the general kernel takes only what fails its checks.
    pub(crate) pipeline: bool,
    /// Whether the pipeline writes the residual's gradient.
    pub(crate) dresidual: bool,
}

impl Variant {
    /// The general kernel's variant for `problem`. A backward one reads `y`.
    pub(super) fn new(problem: &Problem, shape: &Shape) -> Self {
        let reduces = match problem.pass() {
            Pass::Forward | Pass::Backward | Pass::Moments | Pass::GradSums => true,
            Pass::Apply | Pass::GradApply => false,
            Pass::Inference => problem.updates(),
            Pass::FrozenBackward => problem.has(Arg::DScale) || problem.has(Arg::DShift),
        };
        let variant = Self {
            dtype: problem.dtype(),
            lanes: shape.lanes,
            uniform: shape.uniform,
            backward: problem.pass().is_backward(),
            reduces,
            activation: match problem.pass() {
                Pass::Moments => ActivationKind::default(),
                _ => ActivationKind::of(problem.activation()),
            },
            residual: problem.has(Arg::Residual),
            relu_mask: false,
            masked: problem.mask().is_some(),
            pipeline: false,
            dresidual: false,
        };
        Self { relu_mask: !variant.backward && variant.can_use_relu_mask(), ..variant }
    }

    fn derivative(&self) -> Derivative {
        self.activation.get().derivative()
    }

    /// Whether there is such a variant with [`Self::relu_mask`].
    pub(super) fn can_use_relu_mask(&self) -> bool {
        let vectors = self.uniform && self.lanes != Lanes::One;
        self.reduces && vectors && self.derivative() == Derivative::FromOutput
    }

    /// Whether the kernel's source has this combination.
    pub(super) fn exists(&self) -> bool {
        let recomputes = self.derivative() == Derivative::FromInput;
        let common = (!self.relu_mask || self.can_use_relu_mask())
            && (!self.backward || !self.residual || recomputes)
            && (self.lanes != Lanes::Ragged || (self.uniform && !self.masked));
        if !self.pipeline {
            let leaves_mask = self.backward || self.relu_mask == self.can_use_relu_mask();
            return common && leaves_mask && !self.dresidual;
        }
        // Backward has no room on chip for `y`, nor registers for two channel blocks' `z`.
        let epilogue = match self.backward {
            true => self.relu_mask || self.derivative() == Derivative::One,
            false => !self.dresidual,
        };
        let plain = self.uniform && self.reduces && !self.masked && self.dtype != DType::F64;
        common && plain && epilogue && matches!(self.lanes, Lanes::Alike | Lanes::Mixed)
    }

    /// The pipeline needs asynchronous copies. Otherwise it is the oldest that every supported NVRTC
    /// compiles for.
    pub(crate) fn oldest_capability(&self) -> u32 {
        if self.pipeline { 80 } else { 75 }
    }

    /// The pipeline copies the ReLU mask by words.
    pub(crate) fn workspace_alignment(&self) -> usize {
        if self.pipeline { size_of::<u32>() } else { 1 }
    }

    /// The threads of a block.
    pub(crate) fn threads(&self) -> usize {
        if self.pipeline { 2 * THREADS } else { THREADS }
    }

    /// The shared memory in which a block keeps one row for each thread.
    pub(super) fn kept_row_bytes(&self) -> usize {
        let has_mask = self.derivative() == Derivative::FromOutput;
        let mask_bytes = usize::from(has_mask) * self.workspace_alignment();
        self.threads() * if self.backward { 2 * VECTOR_BYTES + mask_bytes } else { VECTOR_BYTES }
    }

    /// The shared memory for the lanes' sums: two for each lane of a mixed vector, and otherwise two
    /// doubles for each thread.
    pub(super) fn slots_bytes(&self) -> usize {
        let each = match self.lanes {
            _ if !self.reduces => 0,
            Lanes::Mixed => self.lanes.count(self.dtype) * 2 * self.dtype.param().size(),
            _ => 2 * size_of::<f64>(),
        };
        self.threads() * each
    }

    /// Whether a thread holds the coefficients of eight channels.
    fn mixes_eight(&self) -> bool {
        self.lanes == Lanes::Mixed && self.dtype.size() == 2
    }

    /// Whether those are backward's, of which there are more.
    fn is_crowded(&self) -> bool {
        self.backward && self.mixes_eight()
    }

    /// Whether addresses and valid lanes take few registers.
    fn is_plain(&self) -> bool {
        self.uniform && !self.masked && self.lanes != Lanes::Ragged
    }

    /// The blocks that must fit on a multiprocessor. In the general kernel two let one block load
    /// while the other waits at a barrier, and leave a thread 128 registers. The plainest variants
    /// need fewer, and the fullest more.
    pub(super) fn blocks(&self) -> usize {
        let streams =
            !self.reduces && !self.backward && self.is_plain() && self.lanes != Lanes::One;
        let curved = self.derivative() == Derivative::FromInput;
        // The error function in f64 holds dozens of constants.
        let erf = (self.dtype, self.activation.get()) == (DType::F64, Activation::Gelu);
        if self.pipeline || erf || (self.is_crowded() && (curved || !self.is_plain())) {
            1
        } else if streams && !curved && !self.residual && !self.mixes_eight() {
            3
        } else {
            2
        }
    }

    /// The rows that the general kernel loads at once. More hide more latency, until registers spill.
    pub(super) fn unrolled(&self) -> usize {
        let reads_y =
            self.backward && self.derivative() == Derivative::FromOutput && !self.relu_mask;
        let tensors =
            1 + [self.backward, self.residual, reads_y].into_iter().filter(|&it| it).count();
        let heavy = self.backward && self.derivative() == Derivative::FromInput;
        let loads: usize = match self.blocks() {
            // It only takes over a rare channel block, and small code compiles sooner.
            _ if self.pipeline => 2,
            1 => 8,
            _ if self.lanes == Lanes::One && self.is_plain() => MAX_UNROLLED,
            2 if heavy && !self.is_plain() => 2,
            2 if !heavy && self.is_plain() && self.is_crowded() => 6,
            2 if !heavy && self.is_plain() => 8,
            _ => 4,
        };
        loads.div_ceil(tensors)
    }

    /// The macros that the kernel's source is compiled with.
    pub(crate) fn definitions(&self) -> [(&'static str, usize); 17] {
        [
            ("DTYPE", self.dtype as usize),
            ("LANES", self.lanes.count(self.dtype)),
            ("MIXED", (self.lanes == Lanes::Mixed).into()),
            ("RAGGED", (self.lanes == Lanes::Ragged).into()),
            ("UNIFORM", self.uniform.into()),
            ("BACKWARD", self.backward.into()),
            ("REDUCES", self.reduces.into()),
            ("ACTIVATION", self.activation.0),
            ("DERIVATIVE", self.derivative() as usize),
            ("ADDS_RESIDUAL", self.residual.into()),
            ("RELU_MASK", self.relu_mask.into()),
            ("MASKED", self.masked.into()),
            ("PIPELINE", self.pipeline.into()),
            ("WRITES_DRESIDUAL", self.dresidual.into()),
            ("UNROLLED", self.unrolled()),
            ("THREADS", self.threads()),
            ("BLOCKS", self.blocks()),
        ]
    }

    /// Every variant that a plan can ask for.
    #[cfg(test)]
    pub(crate) fn all() -> Vec<Self> {
        let lanes = [Lanes::One, Lanes::Alike, Lanes::Mixed, Lanes::Ragged];
        let variant = |(dtype, lanes, activation, flags): (_, _, _, u8)| {
            let [uniform, backward, reduces, residual, relu_mask, masked, pipeline, dresidual] =
                std::array::from_fn(|bit| flags >> bit & 1 == 1);
            let activation = ActivationKind::of(activation);
            Self {
                dtype,
                lanes,
                uniform,
                backward,
                reduces,
                activation,
                residual,
                relu_mask,
                masked,
                pipeline,
                dresidual,
            }
        };
        let all = itertools::iproduct!(DType::ALL, lanes, Activation::ALL, 0..=u8::MAX);
        all.map(variant).filter(Self::exists).collect()
    }
}
