//! NVIDIA GPUs for [`batchnorm`](https://docs.rs/batchnorm): devices, their memory, and our own
//! kernels. Programs turn on that crate's `cuda` feature.
//!
//! It builds with no CUDA toolkit. At run time it needs a driver for CUDA 12 or later, and NVRTC,
//! which compiles each variant of the kernel when a plan first needs it. Where either is missing,
//! [`Cuda`] refuses every problem and says why.
//!
//! There is one kernel, in `kernels/`. Planning a problem chooses a *shape* (how threads lie over a
//! group of channels), a *schedule* (how many blocks share a group, and what stays on chip) and a
//! *variant* (what is compiled in).
//!
//! | To add | Change |
//! |---|---|
//! | An activation | `variant.rs`, the enum in `params.cuh`, the end of `elements.cuh`, and `g` in `steps.cuh` |
//! | An element type | `variant.rs`, the enum in `params.cuh`, and the conversions in `elements.cuh` |

mod backend;
mod buffer;
mod compile;
mod gpu;
mod launch;
mod library;
mod params;
mod schedule;
mod scratch;
mod shape;
mod tuning;
mod variant;
pub mod vendor;

pub use backend::Cuda;
pub use buffer::DeviceBuffer;
pub use gpu::{Current, Gpu};
#[doc(hidden)]
pub use tuning::Tuning;

/// The name that selects [`Cuda`].
const NAME: &str = "cuda";
