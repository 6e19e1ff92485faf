//! What every backend of [`batchnorm`](https://docs.rs/batchnorm) shares. Programs depend on that
//! crate; this one is for writing a backend.
//!
//! A call takes this path:
//!
//! 1. The caller describes it as an [`Op`] over borrowed [`View`]s and [`Buffer`]s.
//! 2. [`Op::problem`] validates it into a [`Problem`]: all that decides a plan, and no addresses.
//! 3. A [`Backend`] refuses the problem or makes a [`Kernel`] for it, which a [`Plan`] wraps.
//! 4. [`Plan::run`] hands the kernel a [`Call`]: the addresses, the scratch and the stream.
//!
//! The source is in layers, each of which uses only those before it: `types` and `activation`,
//! `error`, `memory`, `problem`, `op` and `backend`.

mod activation;
mod backend;
mod error;
mod memory;
mod op;
mod problem;
mod types;

pub use activation::{Activation, Derivative};
pub use backend::*;
pub use error::{Error, Invalid, Reason, Refusal, Result, SyncError};
pub use half::{bf16, f16};
pub use memory::*;
pub use op::*;
pub use problem::*;
pub use types::*;
