//! The native CPU backend of [`batchnorm`](https://docs.rs/batchnorm). Programs use it through that
//! crate.
//!
//! Each module imports only those below it:
//!
//! | Module | Its job |
//! |---|---|
//! | `backend` | [`Native`], which makes a plan for a problem |
//! | `run` | Runs a call: passes, their steps, and each step's tiles |
//! | `plan` | Decides all that does not depend on a call's addresses or data |
//! | `stats` | Pivots, partial sums and the per-channel algebra |
//! | `threads` | Shares numbered tasks among an [`Executor`]'s workers |
//! | `kernels` | The four steps on one tile, for each [`Isa`] |
//! | `simd` | Vectors, and each instruction set's operations on them |

mod backend;
mod kernels;
#[cfg_attr(not(test), forbid(unsafe_code))]
mod plan;
mod run;
mod simd;
#[forbid(unsafe_code)]
mod stats;
mod threads;

pub use backend::Native;
pub use kernels::Isa;
pub use threads::{Executor, Rayon, Serial};
