//! The structs and constants of a call.

use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};

use batchnorm::{Activation, ForwardRecord, Preset};

use crate::DLTensor;

/// The pass of `batchnorm_inference`.
pub const BATCHNORM_PASS_INFERENCE: u32 = 0;
/// The pass of `batchnorm_forward`.
pub const BATCHNORM_PASS_FORWARD: u32 = 1;
/// The pass of `batchnorm_backward`.
pub const BATCHNORM_PASS_BACKWARD: u32 = 2;
/// The pass of `batchnorm_frozen_backward`.
pub const BATCHNORM_PASS_FROZEN_BACKWARD: u32 = 3;
/// The pass of `batchnorm_backward_from_statistics`.
pub const BATCHNORM_PASS_BACKWARD_FROM_STATISTICS: u32 = 4;

/// The momentum is the weight of the batch's value, as in PyTorch.
pub const BATCHNORM_MOMENTUM_OF_NEW: u32 = 0;
/// The momentum is the weight of the running value, as in Paddle, MXNet, Keras and ONNX.
pub const BATCHNORM_MOMENTUM_OF_OLD: u32 = 1;
/// Every batch so far weighs the same. This needs `batches`, and ignores the momentum.
pub const BATCHNORM_MOMENTUM_CUMULATIVE: u32 = 2;

/// Bytes that the caller lends, on the device of `x`. `data` is NULL if there are none.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    /// The first byte.
    pub data: *mut c_void,
    /// How many there are.
    pub bytes: usize,
}

/// What a forward call did, against which its backward call is checked. It is always in host memory.
/// It may be copied, and is valid within one build of the library.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Record {
    /// Only the library reads these.
    pub words: [u64; 16],
}

impl From<Record> for ForwardRecord {
    fn from(record: Record) -> Self {
        Self::from_words(record.words)
    }
}

/// How many bytes a call can use of each kind of lent memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Sizes {
    /// For `saved`.
    pub saved: usize,
    /// For `workspace`.
    pub workspace: usize,
    /// For `scratch`.
    pub scratch: usize,
}

/// The arguments of every pass. Start from `batchnorm_default_args`, and leave NULL what you do not
/// have. A pass ignores the fields that it has no use for, so one struct can serve both forward and
/// backward.
///
/// Large tensors have the shape and type of `x`, and any strides that are not negative. Per-channel
/// arrays are contiguous float32, or float64 if `x` is. Everything is on the device of `x`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Args {
    /// The input: float32, float64, float16 or bfloat16, with 2 to 8 dimensions.
    pub x: *const DLTensor,
    /// The axis of `x` that holds the channels. A negative one counts from the end. The default is 1.
    pub channel_axis: i32,
    /// The output. In inference it may be `x` itself. Backward reads it if the activation is "relu",
    /// "relu6" or "leaky_relu".
    pub y: *const DLTensor,
    /// The factor of each channel.
    pub scale: *const DLTensor,
    /// The offset of each channel.
    pub shift: *const DLTensor,
    /// A tensor that is added before the activation.
    pub residual: *const DLTensor,
    /// A bool or uint8 for each index of the other axes than the channel axis. Where it is zero, no
    /// input counts and the outputs are zero.
    pub mask: *const DLTensor,
    /// In place of a mask, an int64 for each sample: how many indices of the last of those axes count.
    pub lengths: *const DLTensor,
    /// What is added to the variance. The default is 1e-5.
    pub epsilon: f64,
    /// NULL, "relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu", "gelu_tanh" or "mish".
    pub activation: *const c_char,
    /// The slope of "leaky_relu" below zero. The default is 0.01.
    pub slope: f64,

    /// Inference and frozen backward normalise by this. Forward updates it, if it is given.
    pub running_mean: *const DLTensor,
    /// As `running_mean`.
    pub running_variance: *const DLTensor,
    /// One int64, which forward adds 1 to when it updates the running statistics.
    pub batches: *const DLTensor,
    /// How fast the running statistics move. The default is 0.1.
    pub momentum: f64,
    /// One of the `BATCHNORM_MOMENTUM_` constants. The default is `BATCHNORM_MOMENTUM_OF_NEW`.
    pub momentum_kind: u32,
    /// Whether the running variance divides by the number of values, and not by one less. The default
    /// is false, as in PyTorch.
    pub biased_running_variance: bool,

    /// The gradient of `y`.
    pub dy: *const DLTensor,
    /// Receives the gradient of `x`. It may be `dy` itself.
    pub dx: *const DLTensor,
    /// Receives the gradient of `residual`.
    pub dresidual: *const DLTensor,
    /// Receives the gradient of `scale`.
    pub dscale: *const DLTensor,
    /// Receives the gradient of `shift`.
    pub dshift: *const DLTensor,
    /// Whether the gradient is added to what `dx` holds.
    pub accumulate_dx: bool,
    /// Likewise for `dresidual`.
    pub accumulate_dresidual: bool,
    /// Likewise for `dscale`.
    pub accumulate_dscale: bool,
    /// Likewise for `dshift`.
    pub accumulate_dshift: bool,

    /// Forward and inference fill this, if it is given. Backward and frozen backward need it, and take
    /// the epsilon and the activation from it.
    pub record: *mut Record,
    /// The batch's statistics, which forward writes if it has this or a `record`, and backward reads.
    /// They are four per-channel arrays, one after another: the mean, what rounding left out of the
    /// mean, the biased variance, and 1 / sqrt(variance + epsilon).
    pub saved: Memory,
    /// Optional memory that forward fills beside `saved`, to make backward faster.
    pub workspace: Memory,
    /// The batch's mean, for `batchnorm_backward_from_statistics` alone.
    pub batch_mean: *const DLTensor,
    /// The batch's 1 / sqrt(variance + epsilon), likewise.
    pub batch_inverse_deviation: *const DLTensor,

    /// Memory for the duration of the call. Without it the library uses its own, which it keeps for
    /// each thread or stream.
    pub scratch: Memory,
    /// The `CUstream` or `cudaStream_t` that a call on a GPU is queued on. NULL is the default stream.
    pub stream: *mut c_void,
}

/// Arguments with no tensors, and with PyTorch's options.
#[unsafe(no_mangle)]
pub extern "C" fn batchnorm_default_args() -> Args {
    let slope = Activation::ALL.into_iter().find_map(|activation| match activation {
        Activation::LeakyRelu { slope } => Some(slope),
        _ => None,
    });
    Args {
        x: null(),
        channel_axis: 1,
        y: null(),
        scale: null(),
        shift: null(),
        residual: null(),
        mask: null(),
        lengths: null(),
        epsilon: Preset::PYTORCH.epsilon,
        activation: null(),
        slope: slope.unwrap_or_default(),
        running_mean: null(),
        running_variance: null(),
        batches: null(),
        momentum: Preset::PYTORCH.momentum.weight_of_new(0),
        momentum_kind: BATCHNORM_MOMENTUM_OF_NEW,
        biased_running_variance: false,
        dy: null(),
        dx: null(),
        dresidual: null(),
        dscale: null(),
        dshift: null(),
        accumulate_dx: false,
        accumulate_dresidual: false,
        accumulate_dscale: false,
        accumulate_dshift: false,
        record: null_mut(),
        saved: Memory::default(),
        workspace: Memory::default(),
        batch_mean: null(),
        batch_inverse_deviation: null(),
        scratch: Memory::default(),
        stream: null_mut(),
    }
}
