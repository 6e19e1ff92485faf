//! All that a primitive bakes in.

use std::fmt;

use batchnorm_core::{Access, Activation, DType, Format, Pass};

/// What identifies a primitive in the [cache](crate::OneDnn::cached_primitives).
///
/// For batch normalization that is the dimensions, the exact bits of epsilon, the flags, whether it
/// trains and the format, as in Paddle's cache, and also the type, the pass and the thread count. It
/// displays as one line, such as `forward eps=1e-5 relu f32 32x64x3136 channels_last threads=2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PrimitiveKey {
    #[doc(hidden)]
    pub operation: Operation,
    #[doc(hidden)]
    pub tensor: Tensor,
    #[doc(hidden)]
    pub threads: usize,
}

/// A dense tensor. oneDNN's kernels flatten all axes after the channels, so three describe any rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tensor {
    /// The batch, the channels, and the positions in a plane.
    pub dims: [usize; 3],
    /// Their order in memory.
    pub format: Format,
    /// The element type.
    pub dtype: DType,
}

/// The positions in a plane below which oneDNN spends longer on starting a sample than on its values.
const SHORT_PLANE: usize = 8;

/// The most samples for each thread when they cannot be shared evenly. More balance the threads
/// better, and make planes shorter.
const UNEVEN_SAMPLES: usize = 16;

impl Tensor {
    /// The same memory, cut into samples as batch normalization is quickest on `threads`.
    ///
    /// In channels-last memory any divisor of the rows can be the batch. oneDNN shares samples among
    /// threads and has a cost for each, so `[N, C]` as it stands takes up to 25 times as long.
    #[must_use]
    pub fn rebatched(self, threads: usize) -> Self {
        let [batch, _, plane] = self.dims;
        if self.format != Format::ChannelsLast || (batch >= threads && plane >= SHORT_PLANE) {
            return self;
        }
        let uneven = (1..=(UNEVEN_SAMPLES * threads).min(batch * plane / SHORT_PLANE)).rev();
        [threads]
            .into_iter()
            .chain(uneven)
            .chain([1])
            .find_map(|it| self.with_batch(it))
            .unwrap_or(self)
    }

    /// The same channels-last memory as `batch` samples, if that divides its rows.
    pub fn with_batch(self, batch: usize) -> Option<Self> {
        let (rows, channels) = (self.dims[0] * self.dims[2], self.dims[1]);
        let divides = self.format == Format::ChannelsLast && rows.is_multiple_of(batch);
        divides.then(|| Self { dims: [batch, channels, rows / batch], ..self })
    }
}

/// What a primitive computes. Each variant lists the addresses that it is bound to, in order. The
/// scratchpad follows them.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Operation {
    /// Forward: x, mean, variance, scale, shift, y, workspace.
    /// Backward: x, mean, variance, scale, dy, dx, dscale, dshift, workspace.
    BatchNorm {
        /// One of the four whole passes.
        pass: Pass,
        /// The bits of the `f32` that oneDNN is given.
        epsilon: u32,
        /// Nothing, ReLU, or in inference leaky ReLU. Only ReLU in training has a workspace.
        fused: Activation,
    },
    /// `y = activation(a + b)`: a, b, y.
    Add(Activation),
    /// `y = activation(z)`: z, y.
    Activate(Activation),
    /// `g = dy × activation′`: y or z as its derivative needs, dy, g.
    ActivationBackward(Activation),
    /// Copies or adds a tensor into one of another format: source, destination.
    Reorder {
        /// The destination's format.
        to: Format,
        /// Whether it is written or added to.
        access: Access,
    },
}

// A valid problem has no NaN for a slope.
impl Eq for Operation {}

impl fmt::Display for PrimitiveKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |format| match format {
            Format::ChannelsFirst => "channels_first".to_owned(),
            Format::ChannelsLast => "channels_last".to_owned(),
            Format::Blocked(block) => format!("blocked{block}"),
        };
        let then = |activation| match activation {
            Activation::Identity => String::new(),
            _ => format!(" {activation}"),
        };
        match self.operation {
            Operation::BatchNorm { pass, epsilon, fused } => {
                write!(f, "{pass} eps={:e}{}", f32::from_bits(epsilon), then(fused))
            }
            Operation::Add(activation) => write!(f, "add{}", then(activation)),
            Operation::Activate(activation) => write!(f, "{activation}"),
            Operation::ActivationBackward(activation) => write!(f, "{activation} backward"),
            Operation::Reorder { to, access: Access::Accumulate } => {
                write!(f, "accumulate into {} from", name(to))
            }
            Operation::Reorder { to, .. } => write!(f, "reorder to {} from", name(to)),
        }?;
        let Tensor { dims: [batch, channels, plane], format, dtype } = self.tensor;
        write!(f, " {dtype} {batch}x{channels}x{plane} {} threads={}", name(format), self.threads)
    }
}
