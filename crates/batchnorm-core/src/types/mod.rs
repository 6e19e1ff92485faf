//! The plain values that everything else is described in.

mod arg;
mod device;
mod element;
mod momentum;
mod pass;
mod statistics;
mod workspace;

pub(crate) use arg::Accesses;
pub use arg::{Access, Arg, PerTensor};
pub use device::{Device, Stream};
pub use element::{DType, Element, Param, Scalar, Stored};
pub use momentum::{Estimator, Momentum};
pub use pass::Pass;
pub use statistics::{GradSums, Mergeable, Moments, SavedArray, inverse_deviation};
pub use workspace::{Tag, Workspace};

/// The most dimensions that a tensor can have.
pub const MAX_RANK: usize = 8;
