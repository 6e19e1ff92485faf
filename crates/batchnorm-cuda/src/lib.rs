//! NVIDIA GPUs for [`batchnorm`](https://docs.rs/batchnorm): devices, their memory, and our own
//! kernels. Programs turn on that crate's `cuda` feature.
//!
//! It builds with no CUDA toolkit. At run time it needs a driver for CUDA 12 or later, and NVRTC,
//! which compiles each variant of the kernel when a plan first needs it. Where either is missing,
//! [`Cuda`] refuses every problem and says why.
//!
//! Each module uses only those above it:
//!
//! | Module | Its job |
//! |---|---|
//! | `abi` | The kernel's argument and constants, from which `kernels/generated.cuh` is made |
//! | `plan` | Chooses a *shape* (how threads lie over a block of channels), a *schedule* (how many thread blocks share it, and what stays on chip) and a *variant* (what is compiled in). It is safe, and needs no GPU |
//! | `device` | NVIDIA's driver, a GPU's context, and its memory |
//! | `compile` | From a variant to a loaded kernel, through NVRTC and a cache on disk |
//! | `gpu`, `launch` | A GPU with all that it keeps, and queueing one launch on it |
//! | `backend`, `vendor` | [`Cuda`], and what a backend on a vendor's library shares with it |
//!
//! To add an activation, give it a formula in `kernels/activations.cuh`. After that, or any change
//! to `abi`, run this crate's tests with `UPDATE_EXPECT=1`, which rewrites `kernels/generated.cuh`.

mod abi;
mod backend;
mod compile;
mod device;
#[cfg(test)]
mod generate;
mod gpu;
mod launch;
mod plan;
pub mod vendor;

pub use backend::Cuda;
pub use device::{Current, DeviceBuffer};
pub use gpu::Gpu;
#[doc(hidden)]
pub use plan::{PipelineTuning, Tuning};
