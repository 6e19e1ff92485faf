//! What can go wrong: the caller's input, a backend's limits, or the backend itself.

use std::str::FromStr;

use crate::MAX_RANK;
use crate::activation::Activation;
use crate::types::{Arg, DType, Device, Pass, Scalar};

/// The result of anything in this library that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call did not run. Only after [`Error::Backend`] may an output have been written.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The arguments are wrong, whatever the backend.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// The arguments are valid, but each backend that was asked refused them.
    #[error("unsupported: {}", .0.iter().map(Refusal::to_string).collect::<Vec<_>>().join("; "))]
    Unsupported(Vec<Refusal>),
    /// A backend accepted the problem and then failed.
    #[error("the {backend} backend failed: {message}")]
    Backend {
        /// The backend's name.
        backend: &'static str,
        /// What it reported.
        message: String,
    },
    /// The ranks of a synchronised call could not merge their statistics.
    #[error(transparent)]
    Sync(#[from] SyncError),
    /// Memory could not be had.
    #[error("cannot allocate {bytes} bytes")]
    OutOfMemory {
        /// The size asked for.
        bytes: usize,
    },
}

/// A mistake in the arguments.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum Invalid {
    #[error(
        "a tensor needs 2 to {MAX_RANK} dimensions, got {actual}: the smallest shape is [N, C]"
    )]
    Rank { actual: usize },
    #[error("expected {expected} strides, one per dimension, got {actual}")]
    StrideCount { expected: usize, actual: usize },
    #[error("axis {axis} does not exist in a tensor of rank {rank}: axes count from 0")]
    Axis { axis: usize, rank: usize },
    #[error("a channel block holds 8 or 16 channels, got {actual}")]
    Block { actual: usize },
    #[error("shape {dims:?} with its strides spans more memory than can be addressed")]
    TooLarge { dims: Vec<usize> },
    #[error("cannot take {start}..{end} in steps of {step} from axis {axis}: {why}")]
    Slice { axis: usize, start: usize, end: usize, step: usize, why: &'static str },
    #[error(
        "the layout spans {expected} elements for shape {dims:?}, but the buffer holds {actual}"
    )]
    ShortBuffer { dims: Vec<usize>, expected: usize, actual: usize },
    #[error("a tensor holds floating-point values, got a buffer of {actual}")]
    NotFloat { actual: Scalar },
    #[error("an output must not overlap itself, but shape {dims:?} with strides {strides:?} may")]
    Overlap { dims: Vec<usize>, strides: Vec<usize> },
    #[error("{arg} must be aligned to {expected} bytes, got address {actual:#x}")]
    Misaligned { arg: Arg, expected: usize, actual: usize },
    #[error("{arg} must have the shape of x, {expected:?}, got {actual:?}")]
    Shape { arg: Arg, expected: Vec<usize>, actual: Vec<usize> },
    #[error("{arg} must have its channels on axis {expected}, as x has, got {actual}")]
    ChannelAxis { arg: Arg, expected: usize, actual: usize },
    #[error("{arg} must hold {}, got {actual}{}", values(*.expected), length_hint(*.arg))]
    Length { arg: Arg, expected: usize, actual: usize },
    #[error(
        "{arg} must hold {}, got {actual}: x has shape {dims:?}, with its channels on axis {axis}{}{}",
        values(*.expected), order_hint(.dims, *.actual), batch_hint(.dims, *.axis, *.actual)
    )]
    PerChannel { arg: Arg, expected: usize, actual: usize, dims: Vec<usize>, axis: usize },
    #[error("{arg} must be {expected}, got {actual}{}", type_hint(*.arg))]
    Type { arg: Arg, expected: Scalar, actual: Scalar },
    #[error("{arg} must be on {expected}, as x is, got {actual}{}", device_hint(*.arg, *.actual))]
    Device { arg: Arg, expected: Device, actual: Device },
    #[error("{arg} is missing: {why}")]
    Missing { arg: Arg, why: &'static str },
    #[error("{pass} takes no {arg}{}", pass_hint(*.arg))]
    Unexpected { arg: Arg, pass: Pass },
    #[error("{pass} cannot be given {option}")]
    Misplaced { option: &'static str, pass: Pass },
    #[error(
        "expected a {expected} op, got {actual}: only a pass that measures its batch can be synchronised or added to a population"
    )]
    Pass { expected: Pass, actual: Pass },
    #[error("expected {expected} channels, got {actual}: {what}")]
    Channels { what: &'static str, expected: usize, actual: usize },
    #[error("{name} must hold {}, got {actual}", values(*.expected))]
    Count { name: &'static str, expected: usize, actual: usize },
    #[error("{name} of channel {channel} must be {expected}, got {actual}")]
    ChannelValue { name: &'static str, channel: usize, expected: &'static str, actual: f64 },
    #[error("{arg} was given twice")]
    Repeated { arg: Arg },
    #[error("give a mask or lengths, not both")]
    MaskAndLengths,
    #[error(
        "lengths need a batch axis and a sequence axis besides the channels, got shape {dims:?}"
    )]
    NoSequenceAxis { dims: Vec<usize> },
    #[error(
        "lengths[{index}] must be at most {limit}, the size of the last non-channel axis, got {actual}"
    )]
    SequenceLength { index: usize, limit: usize, actual: u64 },
    #[error("{name} must be {expected}, got {actual}")]
    Value { name: &'static str, expected: &'static str, actual: f64 },
    #[error(
        "an unbiased running variance needs more than one value per channel, got shape {dims:?} \
         with one valid value in each: use a larger batch, inference, or the biased estimator"
    )]
    OneValue { dims: Vec<usize> },
    #[error(
        "backward differs from its forward call in {what}: forward had {expected}, but backward has {actual}"
    )]
    Saved { what: &'static str, expected: String, actual: String },
    #[error(
        "no forward call has filled the record: give it to forward with `.record`, and see that the call succeeds"
    )]
    NoRecord,
    #[error(
        "{pass} was given forward's output, but not its activation: give that with `.activation`, \
         even if it is `Identity`, or give forward's record with `.matching`"
    )]
    NoActivation { pass: Pass },
    #[error("the plan was made for `{expected}`, got `{actual}`: plan this op anew")]
    Plan { expected: String, actual: String },
    #[error("{setting} must be one of {}, got `{actual}`", .expected.join(", "))]
    Name { setting: &'static str, expected: Vec<&'static str>, actual: String },
    #[error("the {backend} backend is not compiled in: turn on the `{feature}` feature")]
    NotCompiled { backend: &'static str, feature: &'static str },
    #[error("the global context is already in use: install one before the first call")]
    GlobalInUse,
}

// It is here so that `activation`, which the errors name, need not know of them.
impl FromStr for Activation {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|activation| activation.name() == name).ok_or_else(|| {
            let expected = Self::ALL.map(Self::name).to_vec();
            Invalid::Name { setting: "the activation", expected, actual: name.to_owned() }.into()
        })
    }
}

fn values(count: usize) -> String {
    format!("{count} value{}", if count == 1 { "" } else { "s" })
}

fn length_hint(arg: Arg) -> &'static str {
    match arg {
        Arg::Saved => ": it has 4 for each channel",
        Arg::Moments => ": it has a `Moments`, which is 4 values, for each channel and rank",
        Arg::GradSums => ": it has a `GradSums`, which is 3 values, for each channel and rank",
        Arg::Mask => ": it has one for each index of the non-channel axes of x",
        Arg::Lengths => ": it has one for each sample of the batch",
        Arg::Workspace => ": forward's `Plan::attachment_bytes` gives its size",
        Arg::Scratch => ": `Plan::scratch_bytes` gives its size",
        _ => "",
    }
}

/// For the mistake of listing the dims in memory order, which puts the channel count last.
fn order_hint(dims: &[usize], channels: usize) -> &'static str {
    match dims {
        [_, _, .., last] if *last == channels => {
            ". Dims go in N, C, H, W order whatever the layout, channels-last included"
        }
        _ => "",
    }
}

/// For the mistake of giving one sample's dims, which puts the channel count first.
fn batch_hint(dims: &[usize], axis: usize, channels: usize) -> &'static str {
    match axis == 1 && dims.first() == Some(&channels) {
        true => ". If the batch axis is missing, put a 1 before the dims of a single sample",
        false => "",
    }
}

fn type_hint(arg: Arg) -> &'static str {
    match arg {
        _ if Arg::TENSORS.contains(&arg) => ": every tensor has the type of x",
        Arg::Mask => ": give it as `bool`s or bytes",
        Arg::Moments | Arg::GradSums | Arg::Batches | Arg::Lengths => "",
        Arg::Workspace | Arg::Scratch => "",
        _ => ": parameters and statistics are f64 if x is f64, and otherwise f32",
    }
}

fn device_hint(arg: Arg, actual: Device) -> &'static str {
    match (arg, actual) {
        (Arg::Saved, Device::Host) => ": a `Saved` is host memory, so use `SavedMut::lent`",
        _ => "",
    }
}

fn pass_hint(arg: Arg) -> &'static str {
    match arg {
        Arg::Saved | Arg::Workspace => ": only `Op::forward` saves statistics",
        Arg::RunningMean => ": only a pass that gives y can update running statistics",
        Arg::Dx | Arg::DResidual => ": that comes from a backward pass or `grad_apply`",
        Arg::DScale | Arg::DShift => ": that comes from a backward pass or `grad_sums`",
        _ => "",
    }
}

/// Why the ranks of a synchronised call could not go on together.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum SyncError {
    #[error("the exchange between the ranks failed: {message}")]
    Exchange { message: String },
    #[error("rank {rank} has {actual} channels, but this rank has {expected}")]
    Channels { rank: usize, expected: usize, actual: usize },
    #[error("rank {rank} gave this call up: its own error says why")]
    Abandoned { rank: usize },
    #[error(
        "rank {rank} is in another call than this rank: all ranks must make the same calls in the same order"
    )]
    OutOfStep { rank: usize },
}

/// One backend's "no".
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{backend} {reason}")]
pub struct Refusal {
    /// The backend's name.
    pub backend: &'static str,
    /// Its reason.
    pub reason: Reason,
}

/// Why a backend does not take a valid problem.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Reason {
    /// Its library, driver or hardware is missing.
    #[error("is unavailable: {0}")]
    Unavailable(String),
    /// The memory is on a device that it does not drive.
    #[error("does not run on {0}")]
    Device(Device),
    /// It lacks the element type.
    #[error("has no {0} kernels for this pass on this machine")]
    DType(DType),
    /// It lacks the pass.
    #[error("has no {0} pass")]
    Pass(Pass),
    /// It lacks the activation.
    #[error("cannot fuse {0} here")]
    Activation(Activation),
    /// It cannot address this tensor.
    #[error("cannot take the layout of {0}")]
    Layout(Arg),
    /// It cannot read, write or accumulate this argument as asked.
    #[error("{}", match .0 {
        Arg::Mask | Arg::Lengths => "takes no mask or lengths".to_owned(),
        arg => format!("cannot take {arg} as given"),
    })]
    Argument(Arg),
    /// It cannot use this epsilon as given.
    #[error("cannot use epsilon {0:e}")]
    Epsilon(f64),
    /// The problem is past one of its size limits.
    #[error("takes at most {limit} {what}, got {actual}")]
    TooLarge {
        /// What is counted.
        what: &'static str,
        /// The most that it takes.
        limit: usize,
        /// The problem's count.
        actual: usize,
    },
    /// The vendor's library declined, in these words.
    #[error("has no implementation: {0}")]
    Declined(String),
}

impl Reason {
    /// The error that [`Backend::kernel`](crate::Backend::kernel) returns to refuse a problem.
    pub fn from_backend(self, backend: &'static str) -> Error {
        Error::Unsupported(vec![Refusal { backend, reason: self }])
    }
}
