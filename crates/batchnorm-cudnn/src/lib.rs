//! The cuDNN backend of [`batchnorm`](https://docs.rs/batchnorm). Programs turn on that crate's
//! `cudnn` feature.
//!
//! It builds with no CUDA toolkit, and loads cuDNN 9 when it is first asked about a GPU.

mod api;
mod calls;
mod descriptors;
mod form;
mod kernel;
mod library;

use batchnorm_core::{Backend, Kernel, Problem, Reason, Result};
use batchnorm_cuda::{Cuda, Gpu};

use crate::form::Form;
use crate::kernel::CudnnKernel;
use crate::library::NAME;

/// cuDNN's batch norm: inference, forward and backward, on dense channels-first and channels-last
/// tensors that are aligned to 16 bytes. It has cuDNN's accuracy, and refuses what cuDNN lacks.
///
/// ```
/// use batchnorm_core::Backend;
///
/// match batchnorm_cudnn::Cudnn::new().version() {
///     Ok(version) => println!("cudnn runs on {version}"),
///     Err(reason) => println!("cudnn {reason}"),
/// }
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Cudnn;

impl Cudnn {
    /// The backend. It loads nothing until it is asked about a GPU.
    pub fn new() -> Self {
        Self
    }
}

// SAFETY: each kernel is made from the problem given.
unsafe impl Backend for Cudnn {
    fn name(&self) -> &'static str {
        NAME
    }

    fn version(&self) -> Result<String, Reason> {
        // It needs the driver, and NVRTC for the kernel that records its statistics.
        let (api, ours) = (library::api(), Cuda::new().version());
        // SAFETY: it takes nothing.
        let version = unsafe { ours.and(api)?.cudnnGetVersion() };
        Ok(format!("cuDNN {}.{}.{}", version / 10_000, version / 100 % 100, version % 100))
    }

    fn kernel(&self, problem: &Problem) -> Result<Box<dyn Kernel>> {
        let refuse = |reason: Reason| reason.from_backend(NAME);
        let gpu = Gpu::of(problem.device()).map_err(refuse)?;
        let form = Form::of(problem, gpu.capability()).map_err(refuse)?;
        let api = library::api().map_err(refuse)?;
        Ok(Box::new(CudnnKernel::new(api, gpu, problem, form)?))
    }
}
