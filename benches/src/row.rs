//! One call to time.

use std::fmt;

use batchnorm::{Activation, Arg, DType, Format, Layout, Result};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use strum::Display;

/// A pass over one shape, in one layout and type. It has a scale and a shift; forward updates the
/// running statistics and saves its own; backward gives every gradient.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    /// The kind of network that the shape is from.
    pub group: String,
    /// `[N, C, …]`, whatever the layout.
    pub shape: Vec<usize>,
    /// What follows the normalisation.
    pub epilogue: Epilogue,
    /// How many such layers the network has.
    pub count: usize,
    /// The layout of the tensors.
    pub layout: Order,
    /// Their element type.
    #[serde(with = "DTypeName")]
    pub dtype: DType,
    /// What is computed.
    pub pass: Pass,
    /// How the call departs from dense, aligned buffers of the caller's and a cached plan.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub variation: Option<Variation>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "DType", rename_all = "lowercase")]
enum DTypeName {
    F32,
    F64,
    F16,
    BF16,
}

/// Declares an enum that has the same snake-case names in files and in reports.
macro_rules! named {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[strum(serialize_all = "snake_case")]
        $item
    )*};
}

named! {
    /// What follows the normalisation.
    pub enum Epilogue {
        /// Nothing.
        None,
        /// ReLU.
        Relu,
        /// A residual add, then ReLU.
        AddRelu,
        /// SiLU.
        Silu,
    }

    /// A dense layout.
    pub enum Order {
        /// NCHW.
        ChannelsFirst,
        /// NHWC, and every shape of rank 2.
        ChannelsLast,
        /// nChw8c.
        Blocked8,
        /// nChw16c.
        Blocked16,
    }

    /// What is computed.
    pub enum Pass {
        /// `y` from given statistics.
        Inference,
        /// `y` from the batch's statistics.
        Forward,
        /// The gradients of `Forward`.
        Backward,
        /// The gradients of `Inference`.
        FrozenBackward,
    }

    /// A departure from the plain call.
    pub enum Variation {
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
    }
}

impl Epilogue {
    /// The function that it ends with.
    pub fn activation(self) -> Activation {
        match self {
            Self::None => Activation::Identity,
            Self::Relu | Self::AddRelu => Activation::Relu,
            Self::Silu => Activation::Silu,
        }
    }
}

impl Order {
    /// The layouts that frameworks use, and that differ at this rank.
    pub fn plain(rank: usize) -> &'static [Self] {
        if rank == 2 { &[Self::ChannelsLast] } else { &[Self::ChannelsFirst, Self::ChannelsLast] }
    }

    fn format(self) -> Format {
        match self {
            Self::ChannelsFirst => Format::ChannelsFirst,
            Self::ChannelsLast => Format::ChannelsLast,
            Self::Blocked8 => Format::Blocked(8),
            Self::Blocked16 => Format::Blocked(16),
        }
    }
}

impl Pass {
    /// The passes of the suite.
    pub const USUAL: [Self; 3] = [Self::Inference, Self::Forward, Self::Backward];

    /// The pass that this one gives the gradients of, and that must have run before it.
    pub fn differentiates(self) -> Option<Self> {
        match self {
            Self::Inference | Self::Forward => None,
            Self::Backward => Some(Self::Forward),
            Self::FrozenBackward => Some(Self::Inference),
        }
    }

    /// Whether it takes `dy`.
    pub fn is_backward(self) -> bool {
        self.differentiates().is_some()
    }
}

impl Row {
    /// The number of channels.
    pub fn channels(&self) -> usize {
        self.shape[1]
    }

    /// The number of values in each channel.
    pub fn values_per_channel(&self) -> usize {
        self.shape.iter().product::<usize>() / self.channels()
    }

    /// The size of one tensor, without gaps or padding.
    pub fn tensor_bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    /// The tensors that any implementation of `pass` must read.
    pub fn reads(&self, pass: Pass) -> &'static [Arg] {
        match (pass.is_backward(), self.epilogue) {
            (true, _) => &[Arg::X, Arg::Dy],
            (false, Epilogue::AddRelu) => &[Arg::X, Arg::Residual],
            (false, _) => &[Arg::X],
        }
    }

    /// The tensors that `pass` writes.
    pub fn writes(&self, pass: Pass) -> &'static [Arg] {
        match (pass.is_backward(), self.epilogue) {
            (true, Epilogue::AddRelu) => &[Arg::Dx, Arg::DResidual],
            (true, _) => &[Arg::Dx],
            (false, _) => &[Arg::Y],
        }
    }

    /// The bytes of those reads and writes.
    pub fn traffic(&self) -> usize {
        (self.reads(self.pass).len() + self.writes(self.pass).len()) * self.tensor_bytes()
    }

    /// The type of a tensor's elements, or of a per-channel array's.
    pub fn dtype_of(&self, arg: Arg) -> DType {
        if Arg::TENSORS.contains(&arg) { self.dtype } else { self.dtype.param() }
    }

    /// The layout of one of its tensors.
    pub fn layout_of(&self, tensor: Arg) -> Result<Layout> {
        let dense = |shape: &[usize], order: Order| Layout::dense(shape, 1, order.format());
        let part_of_larger = |axis: usize, extra: usize| {
            let mut larger = self.shape.clone();
            larger[axis] += extra;
            Ok(dense(&larger, self.layout)?.slice(axis, 0..self.shape[axis], 1)?.1)
        };
        match (self.variation, tensor, self.layout) {
            (Some(Variation::ChannelSlice), Arg::X, _) => part_of_larger(1, self.channels()),
            (Some(Variation::Crop), Arg::X, _) => part_of_larger(self.shape.len() - 1, 2),
            (Some(Variation::MixedLayouts), Arg::Y | Arg::Dy, Order::ChannelsFirst) => {
                dense(&self.shape, Order::ChannelsLast)
            }
            (Some(Variation::MixedLayouts), Arg::Y | Arg::Dy, _) => {
                dense(&self.shape, Order::ChannelsFirst)
            }
            _ => dense(&self.shape, self.layout),
        }
    }
}

/// Its name, such as `resnet50 32x64x56x56 relu channels_last bf16 backward`.
impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { group, shape, epilogue, layout, dtype, pass, .. } = self;
        write!(f, "{group} {} {epilogue} {layout} {dtype} {pass}", shape.iter().format("x"))?;
        self.variation.map_or(Ok(()), |variation| write!(f, " {variation}"))
    }
}

/// A row, and the more ordinary one that its time per byte is compared with.
#[derive(Clone, Debug, PartialEq)]
pub struct Pair {
    /// The ordinary row.
    pub plain: Row,
    /// The row of interest.
    pub varied: Row,
}
