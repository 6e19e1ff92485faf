//! What can go wrong: the caller's input, a backend's limits, or the backend itself.

use crate::{Activation, Arg, DType, Device, MAX_RANK, Pass, Scalar};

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
    #[error("a tensor needs 2 to {MAX_RANK} dimensions, got {actual}")]
    Rank { actual: usize },
    #[error("expected {expected} strides, one per dimension, got {actual}")]
    StrideCount { expected: usize, actual: usize },
    #[error("axis {axis} does not exist in a tensor of rank {rank}")]
    Axis { axis: usize, rank: usize },
    #[error("a channel block holds 8 or 16 channels, got {actual}")]
    Block { actual: usize },
    #[error("shape {dims:?} with its strides spans more memory than can be addressed")]
    TooLarge { dims: Vec<usize> },
    #[error("cannot take {start}..{end} in steps of {step} from axis {axis}: {why}")]
    Slice { axis: usize, start: usize, end: usize, step: usize, why: &'static str },
    #[error("the layout spans {expected} elements, but the buffer holds {actual}")]
    ShortBuffer { expected: usize, actual: usize },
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
    #[error("{arg} must hold {expected} values, got {actual}")]
    Length { arg: Arg, expected: usize, actual: usize },
    #[error("{arg} must be {expected}, got {actual}")]
    Type { arg: Arg, expected: Scalar, actual: Scalar },
    #[error("{arg} must be on {expected}, as x is, got {actual}")]
    Device { arg: Arg, expected: Device, actual: Device },
    #[error("{arg} is missing: {why}")]
    Missing { arg: Arg, why: &'static str },
    #[error("{pass} takes no {arg}")]
    Unexpected { arg: Arg, pass: Pass },
    #[error("expected a {expected} op, got {actual}")]
    Pass { expected: Pass, actual: Pass },
    #[error("expected {expected} channels, got {actual}")]
    Channels { expected: usize, actual: usize },
    #[error("{name} must hold {expected} values, got {actual}")]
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
    #[error("lengths[{index}] must be at most the sequence axis's {limit}, got {actual}")]
    SequenceLength { index: usize, limit: usize, actual: u64 },
    #[error("{name} must be {expected}, got {actual}")]
    Value { name: &'static str, expected: &'static str, actual: f64 },
    #[error(
        "an unbiased running variance needs more than one value per channel, got shape {dims:?}"
    )]
    OneValue { dims: Vec<usize> },
    #[error("saved comes from a forward call with {what} {expected}, but this call has {actual}")]
    Saved { what: &'static str, expected: String, actual: String },
    #[error("the plan was made for `{expected}`, got `{actual}`")]
    Plan { expected: String, actual: String },
    #[error("{setting} must be one of {}, got `{actual}`", .expected.join(", "))]
    Name { setting: &'static str, expected: Vec<&'static str>, actual: String },
    #[error("the {backend} backend is not compiled in: turn on the `{feature}` feature")]
    NotCompiled { backend: &'static str, feature: &'static str },
    #[error("the global context is already in use: install one before the first call")]
    GlobalInUse,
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
    #[error("rank {rank} is in another call than this rank")]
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
    #[error("has no {0} kernels")]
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
    #[error("cannot take {0} as given")]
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
