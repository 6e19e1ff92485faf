//! What can be wrong with a checkpoint.

use std::path::Path;

use batchnorm_core::Invalid;

/// Why a checkpoint could not be read or written.
#[derive(Debug, thiserror::Error)]
#[error("{}: {fault}", path.display())]
#[non_exhaustive]
pub struct CheckpointError {
    /// The file.
    pub path: Box<Path>,
    /// What is wrong.
    pub fault: CheckpointFault,
}

/// The cause of a [`CheckpointError`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum CheckpointFault {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("it is not a regular file")]
    NotAFile,
    #[error("it is read-only")]
    ReadOnly,
    #[error(
        "saving would lose {count} of the file's tensors, such as `{key}`: \
         use `Checkpoint::update` to change layers in a model's file, or save to another path"
    )]
    WouldLose { count: usize, key: String },
    #[error(
        "saving would replace a file whose contents are unknown ({cause}): \
         remove it, or save to another path"
    )]
    WouldReplace { cause: Box<CheckpointFault> },
    #[error("not a safetensors file: {why}")]
    Format { why: String },
    #[error("the file is truncated: it needs {expected} bytes, and has {actual}")]
    Truncated { expected: u64, actual: u64 },
    #[error("it has format version {actual}, which needs a later release of batchnorm")]
    Version { actual: String },
    #[error("`{key}` is missing")]
    Missing { key: String },
    #[error("it has `{key}`, but the layer is configured without that")]
    Unexpected { key: String },
    #[error("`{key}` would be written twice")]
    Repeated { key: String },
    #[error("`{key}` {}", wrong_shape(.expected, .actual))]
    Shape { key: String, expected: Vec<usize>, actual: Vec<usize> },
    #[error("`{key}` must hold floating-point values, got {actual}")]
    Type { key: String, actual: String },
    #[error("`{key}` counts batches, so it must be an integer or a float, got {actual}")]
    CounterType { key: String, actual: String },
    #[error("`{key}` is stored as {actual}, and only F64, F32, F16 and BF16 can be written")]
    Unwritable { key: String, actual: String },
    #[error("`{key}` must be {expected}, got {actual:e} at index {index}")]
    Value { key: String, index: usize, expected: &'static str, actual: f64 },
    #[error("`{key}`: {cause}")]
    State { key: String, cause: Invalid },
}

fn wrong_shape(expected: &[usize], actual: &[usize]) -> String {
    match (expected, actual) {
        ([_], [_, _, ..]) => format!(
            "has shape {actual:?}, but a batch norm's arrays have one dimension: \
             the prefix may be that of another layer, such as a convolution"
        ),
        _ => format!("must have shape {expected:?}, got {actual:?}"),
    }
}

impl CheckpointFault {
    pub(super) fn format(why: impl ToString) -> Self {
        Self::Format { why: why.to_string() }
    }
}

/// Does some work on a file, and names the file in its error.
pub(super) fn at<T>(
    path: &Path,
    work: impl FnOnce() -> Result<T, CheckpointFault>,
) -> Result<T, CheckpointError> {
    work().map_err(|fault| CheckpointError { path: path.into(), fault })
}
