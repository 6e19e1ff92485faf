//! NVIDIA GPUs: their memory, and the backends that run on it.
//!
//! A call whose tensors are on a GPU is queued on its [stream](crate::Op::stream), and returns
//! without waiting. Every argument must be on that GPU.
//!
//! ```no_run
//! use batchnorm::gpu::Gpu;
//! use batchnorm::{Layout, Op, View, ViewMut};
//!
//! let (gpu, layout) = (Gpu::new(0)?, Layout::channels_first(&[2, 1])?);
//! let (x, mut y) = (gpu.upload(&[1f32, 3.])?, gpu.zeros::<f32>(2)?);
//! let op = Op::forward(View::new(&x, &layout)?, ViewMut::new(&mut y, &layout)?);
//! batchnorm::run(op.epsilon(0.0))?;
//! assert_eq!(y.to_vec()?, [-1., 1.]);
//! # Ok::<(), batchnorm::Error>(())
//! ```

pub use batchnorm_cuda::{Cuda, Current, DeviceBuffer, Gpu};
#[cfg(feature = "cudnn")]
pub use batchnorm_cudnn::Cudnn;
