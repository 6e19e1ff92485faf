//! One call to time.

use std::fmt;

use batchnorm::{Activation, DType, Format, Layout, Result};
use batchnorm_core::{Arg, Scalar};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use strum::Display;

/// A pass over one shape, in one layout and type. It has a scale and a shift; forward updates the
/// running statistics and saves its own; backward gives every gradient.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Row {
    /// The kind of network that the shape is from, or what the row varies.
    pub(crate) group: String,
    /// `[N, C, …]`, whatever the layout.
    pub(crate) shape: Vec<usize>,
    pub(crate) epilogue: Epilogue,
    /// How many such layers the network has.
    pub(crate) count: usize,
    pub(crate) layout: Order,
    #[serde(with = "DTypeName")]
    pub(crate) dtype: DType,
    pub(crate) pass: Pass,
    /// Whether the time of a backward pass includes its forward pass.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) with_forward: bool,
    /// Scales in place of a pretrained network's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) scales: Option<Scales>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) variation: Option<Variation>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "DType", rename_all = "lowercase")]
enum DTypeName {
    F32,
    F64,
    F16,
    BF16,
}

/// Declares enums that have the same snake-case names in files and in reports.
macro_rules! named {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[strum(serialize_all = "snake_case")]
        $item
    )*};
}

named! {
    /// What follows the normalisation. Only `AddRelu` has a residual.
    pub(crate) enum Epilogue { None, Relu, AddRelu, Silu, Hardswish, Gelu, GeluTanh, Mish }

    /// A dense layout. Every shape of rank 2 is channels-last.
    pub(crate) enum Order { ChannelsFirst, ChannelsLast, Blocked8, Blocked16 }

    /// `Backward` gives the gradients of `Forward`, and `FrozenBackward` those of `Inference`.
    pub(crate) enum Pass { Inference, Forward, Backward, FrozenBackward }

    /// All 1, or from 1 to 1e4.
    pub(crate) enum Scales { Unit, Large }

    /// A departure from dense, aligned buffers of the caller's and a cached plan.
    pub(crate) enum Variation {
        /// `y` replaces `x`, or `dx` replaces `dy`.
        InPlace,
        /// `y` and `dy` are channels-last if `x` is channels-first, and the reverse.
        MixedLayouts,
        /// `x` is half the channels of a tensor, as after a concatenation.
        ChannelSlice,
        /// `x` lacks the last two positions of its last axis, as after a crop.
        Crop,
        /// Each tensor is aligned to its element and no more.
        Unaligned,
        /// Each tensor starts 16 bytes into a page, where glibc puts a large `Vec`.
        VecAligned,
        /// The `BatchNorm` layer allocates the outputs.
        Allocating,
        /// No plan is cached.
        FirstCall,
        /// Each sample fills from half to all of the last axis.
        Lengths,
        /// The same positions as a mask.
        Mask,
        /// On one rank, so that no network is timed.
        Synchronized,
        /// Forward into a `Population`.
        Recalibrating,
    }
}

impl Epilogue {
    pub(crate) fn activation(self) -> Activation {
        match self {
            Self::None => Activation::Identity,
            Self::AddRelu => Activation::Relu,
            _ => self.to_string().parse().expect("the others are named after activations"),
        }
    }
}

impl Order {
    /// The layouts that frameworks use, and that differ at this rank.
    pub(crate) fn plain(rank: usize) -> &'static [Self] {
        if rank == 2 { &[Self::ChannelsLast] } else { &[Self::ChannelsFirst, Self::ChannelsLast] }
    }

    /// How many channels lie side by side in a tensor that has so many.
    pub(crate) fn block(self, channels: usize) -> usize {
        [1, channels, 8, 16][self as usize]
    }
}

impl Pass {
    /// The passes of the suite.
    pub(crate) const USUAL: [Self; 3] = [Self::Inference, Self::Forward, Self::Backward];

    /// The pass that gives this one's `y`.
    pub(crate) fn forward(self) -> Self {
        match self {
            Self::Inference | Self::FrozenBackward => Self::Inference,
            Self::Forward | Self::Backward => Self::Forward,
        }
    }

    pub(crate) fn is_backward(self) -> bool {
        self != self.forward()
    }
}

impl Row {
    /// A plain row of one layer.
    pub(crate) fn new(group: &str, shape: &[usize], kind: (Order, DType, Pass)) -> Self {
        let ((layout, dtype, pass), group, shape) = (kind, group.into(), shape.into());
        let (epilogue, count, with_forward) = (Epilogue::None, 1, false);
        let (scales, variation) = (None, None);
        Self { group, shape, epilogue, count, layout, dtype, pass, with_forward, scales, variation }
    }

    pub(crate) fn channels(&self) -> usize {
        self.shape[1]
    }

    pub(crate) fn values_per_channel(&self) -> usize {
        self.shape.iter().product::<usize>() / self.channels()
    }

    /// The size of one tensor, without gaps or padding.
    pub(crate) fn tensor_bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    pub(crate) fn is_training(&self) -> bool {
        self.pass != Pass::Inference
    }

    pub(crate) fn is_masked(&self) -> bool {
        matches!(self.variation, Some(Variation::Lengths | Variation::Mask))
    }

    /// The pass, after the forward pass that it needs.
    pub(crate) fn passes(&self) -> impl Iterator<Item = Pass> + use<> {
        [self.pass.forward(), self.pass].into_iter().dedup()
    }

    /// The tensors that any implementation of `pass` must read.
    pub(crate) fn reads(&self, pass: Pass) -> &'static [Arg] {
        match (pass.is_backward(), self.epilogue) {
            (true, _) => &[Arg::X, Arg::Dy],
            (false, Epilogue::AddRelu) => &[Arg::X, Arg::Residual],
            (false, _) => &[Arg::X],
        }
    }

    /// The tensors that `pass` writes.
    pub(crate) fn writes(&self, pass: Pass) -> &'static [Arg] {
        match (pass.is_backward(), self.epilogue) {
            (true, Epilogue::AddRelu) => &[Arg::Dx, Arg::DResidual],
            (true, _) => &[Arg::Dx],
            (false, _) => &[Arg::Y],
        }
    }

    /// The bytes that the timed passes read and write.
    pub(crate) fn traffic(&self) -> usize {
        let timed = self.passes().filter(|&pass| self.with_forward || pass == self.pass);
        let tensors = timed.map(|pass| self.reads(pass).len() + self.writes(pass).len());
        tensors.sum::<usize>() * self.tensor_bytes()
    }

    /// In a call in place, the input that the timed pass finds in an output's buffer, and that
    /// output.
    pub(crate) fn replaced(&self) -> Option<(Arg, Arg)> {
        let pair = if self.pass.is_backward() { (Arg::Dy, Arg::Dx) } else { (Arg::X, Arg::Y) };
        (self.variation == Some(Variation::InPlace)).then_some(pair)
    }

    /// The type of an argument's elements.
    pub(crate) fn scalar_of(&self, arg: Arg) -> Scalar {
        match arg {
            Arg::Mask => Scalar::U8,
            Arg::Lengths | Arg::Batches => Scalar::U64,
            _ if Arg::TENSORS.contains(&arg) => self.dtype.into(),
            _ => self.dtype.param().into(),
        }
    }

    /// The shape and layout of the dense tensor that one of its tensors is the start of.
    pub(crate) fn storage_of(&self, tensor: Arg) -> (Vec<usize>, Order) {
        let (mut shape, mut order) = (self.shape.clone(), self.layout);
        match (self.variation, tensor) {
            (Some(Variation::ChannelSlice), Arg::X) => shape[1] *= 2,
            (Some(Variation::Crop), Arg::X) => shape[self.shape.len() - 1] += 2,
            (Some(Variation::MixedLayouts), Arg::Y | Arg::Dy) => {
                order = Order::plain(4)[usize::from(order == Order::ChannelsFirst)];
            }
            _ => {}
        }
        (shape, order)
    }

    pub(crate) fn layout_of(&self, tensor: Arg) -> Result<Layout> {
        let (shape, order) = self.storage_of(tensor);
        let format = match order {
            Order::ChannelsFirst => Format::ChannelsFirst,
            Order::ChannelsLast => Format::ChannelsLast,
            _ => Format::Blocked(order.block(self.channels())),
        };
        let dense = Layout::dense(&shape, 1, format)?;
        match (0..shape.len()).find(|&axis| shape[axis] != self.shape[axis]) {
            Some(axis) => Ok(dense.slice(axis, 0..self.shape[axis], 1)?.1),
            None => Ok(dense),
        }
    }
}

/// Its name, such as `resnet50 32x64x56x56 relu channels_last bf16 backward`.
impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { group, shape, epilogue, layout, dtype, pass, .. } = self;
        let (shape, with) = (shape.iter().format("x"), self.with_forward.then_some("forward+"));
        write!(f, "{group} {shape} {epilogue} {layout} {dtype} {}{pass}", with.unwrap_or(""))
    }
}

/// A row, and the more ordinary one that its time per byte is compared with. The group of `varied`
/// says what it varies.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Pair {
    pub(crate) plain: Row,
    pub(crate) varied: Row,
}

impl Pair {
    /// Makes `change` to a copy of `plain`.
    pub(crate) fn new(plain: &Row, group: impl ToString, change: impl FnOnce(&mut Row)) -> Self {
        let mut varied = Row { group: group.to_string(), ..plain.clone() };
        change(&mut varied);
        Self { plain: plain.clone(), varied }
    }
}
