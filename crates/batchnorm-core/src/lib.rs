//! What every backend of [`batchnorm`](https://docs.rs/batchnorm) shares. Programs depend on that
//! crate; this one is for writing a backend.
//!
//! A call takes this path:
//!
//! 1. The caller describes it as an [`Op`] over borrowed [`View`]s and [`Buffer`]s.
//! 2. [`Op::problem`] validates it into a [`Problem`]: all that decides a plan, and no addresses.
//! 3. A [`Backend`] refuses the problem or makes a [`Kernel`] for it, which a [`Plan`] wraps.
//! 4. [`Plan::run`] hands the kernel a [`Call`]: the addresses, the scratch and the stream.

mod activation;
mod arg;
mod backend;
mod buffer;
mod cache;
mod call;
mod device;
mod element;
mod error;
mod geometry;
mod layout;
mod mask;
mod op;
mod plan;
mod preset;
mod problem;
mod running;
mod saved;
mod split;
mod statistics;
mod validate;
mod view;

pub use activation::{Activation, Derivative};
pub use arg::{Access, Arg, PerTensor};
pub use backend::{Attached, Attachment, Backend, Kernel, Tag, setting};
pub use buffer::{Buffer, BufferMut, Scalar, Stored, try_resize, try_zeros};
pub use cache::{Cache, CacheStats};
pub use call::{Call, RunningUpdate};
pub use device::{Device, Stream};
pub use element::{DType, Element, Param};
pub use error::{Error, Invalid, Reason, Refusal, Result, SyncError};
pub use geometry::{Axis, ChannelAxis, Geometry};
pub use half::{bf16, f16};
pub use layout::{Format, Layout, MAX_RANK};
pub use mask::Validity;
pub use op::{Dy, Grad, Op};
pub use plan::{Checked, Plan, SCRATCH_ALIGN};
pub use preset::Preset;
pub use problem::{Pass, Problem};
pub use running::{Estimator, Momentum, Running};
pub use saved::{Saved, SavedArray, SavedMut, SavedRef};
pub use split::{Record, Split};
pub use statistics::{GradSums, Moments, inverse_deviation};
pub use view::{View, ViewMut};
