//! Batch normalization for training and inference, fused with a residual add and an activation, on
//! any layout, in f32, f64, f16 and bf16.
//!
//! ```
//! use batchnorm::{BatchNorm, Layout};
//!
//! let (x, layout) = ([1f32, 2., 3., 4.], Layout::channels_first(&[4, 1])?);
//! let mut layer = BatchNorm::new(1)?;
//! let trained = layer.train(&x, &layout)?;
//! let gradients = layer.backward(&x, &[1.; 4], &trained)?;
//! assert_eq!(gradients.dshift, Some(vec![4.]));
//! # Ok::<(), batchnorm::Error>(())
//! ```
//!
//! | To | Start from |
//! |---|---|
//! | Have a layer that owns its parameters | [`BatchNorm`], [`Config`] and [`Preset`] |
//! | Make one call on your own memory | [`Op`], [`Layout`], [`View`] and [`run`] |
//! | Choose a backend, or lend threads | [`Context`], [`explain`] and [`Executor`] |
//! | Spread a batch over machines | [`SyncGroup`] |
//! | Measure a whole data set | [`Population`] |
//! | Merge a layer into a convolution | [`BatchNorm::fold_into`] |
//! | Write a backend | [`backend`] |
//!
//! The manual is the `docs` folder of the package. Its `backends.md` lists the Cargo features.

#[cfg(feature = "ndarray")]
mod arrays;
pub mod backend;
#[cfg(feature = "safetensors")]
mod checkpoint;
mod checks;
mod context;
mod fold;
#[cfg(feature = "cuda")]
pub mod gpu;
mod layer;
#[cfg(doctest)]
mod manual;
pub mod memory;
#[cfg(feature = "mpi")]
mod mpi;
mod population;
mod registry;
mod scratch;
mod sync;
mod tensor;

#[cfg(feature = "ndarray")]
pub use arrays::{ArrayInput, ArrayOutput};
pub use batchnorm_core::{
    Activation, Buffer, BufferMut, CacheStats, DType, Derivative, Device, Dy, Element, Error,
    Estimator, Format, ForwardRecord, Grad, GradSums, Invalid, Layout, Moments, Momentum, Op,
    Param, Pass, Plan, Preset, Problem, Reason, Refusal, Result, Running, Saved, SavedArray,
    SavedMut, SavedRef, Stream, SyncError, View, ViewMut, bf16, f16,
};
pub use batchnorm_cpu::{Executor, Isa, Native, Rayon, Serial};
#[cfg(feature = "onednn")]
pub use batchnorm_onednn::{OneDnn, PrimitiveKey};
#[cfg(feature = "safetensors")]
pub use checkpoint::{Checkpoint, CheckpointError, CheckpointFault, Names};
pub use context::{BackendInfo, Context, ContextBuilder, Explanation};
pub use fold::{Affine, Folded, WeightOrder, Weights};
pub use layer::{BatchNorm, Config, Gradients, RunningStatistics, Trained};
pub use population::Population;
pub use sync::{Collective, ExchangeError, SyncGroup};
pub use tensor::Tensor;

/// Runs a call on the [global context](Context::global).
///
/// ```
/// use batchnorm::{Activation, Layout, Op, Saved, View, ViewMut};
///
/// let layout = Layout::channels_first(&[4, 1])?;
/// let (x, mut y, mut saved) = ([1f32, 1., 3., 3.], [0f32; 4], Saved::new());
/// let x = View::new(&x, &layout)?;
/// let forward = Op::forward(x, ViewMut::new(&mut y, &layout)?).save(&mut saved);
/// batchnorm::run(forward.epsilon(0.0).activation(Activation::Relu))?;
/// assert_eq!(y, [0., 0., 1., 1.]);
///
/// let (dy, mut dshift) = ([1f32; 4], [0f32]);
/// let backward = Op::backward(x, View::new(&dy, &layout)?, &saved);
/// batchnorm::run(backward.output(View::new(&y, &layout)?).dshift(&mut dshift))?;
/// assert_eq!(dshift, [2.]);
/// # Ok::<(), batchnorm::Error>(())
/// ```
#[inline]
pub fn run(op: Op) -> Result<()> {
    Context::global()?.run(op)
}

/// Plans a call on the [global context](Context::global), to run it with scratch of your own.
///
/// ```
/// use batchnorm::{Layout, Op, ViewMut};
///
/// let layout = Layout::channels_first(&[2, 1])?;
/// let (mut x, mean, variance) = ([1f32, 5.], [3f32], [4f32]);
/// let op = Op::inference_in_place(ViewMut::new(&mut x, &layout)?, &mean, &variance).epsilon(0.0);
/// let plan = batchnorm::plan(&op)?;
/// let mut scratch = vec![0u8; plan.scratch_bytes()];
/// plan.run(op, &mut scratch)?;
/// assert_eq!(x, [-1., 1.]);
/// # Ok::<(), batchnorm::Error>(())
/// ```
pub fn plan(op: &Op) -> Result<Plan> {
    Context::global()?.plan(op)
}

/// Says which backend of the [global context](Context::global) would run a call, and why the others
/// would not.
///
/// ```
/// use batchnorm::{Layout, Op, View, ViewMut};
///
/// let layout = Layout::channels_last(&[2, 8, 4, 4])?;
/// let (x, mut y) = ([0f64; 256], [0f64; 256]);
/// let op = Op::forward(View::new(&x, &layout)?, ViewMut::new(&mut y, &layout)?);
/// assert_eq!(batchnorm::explain(&op)?.accepted[0].backend(), "native");
/// # Ok::<(), batchnorm::Error>(())
/// ```
pub fn explain(op: &Op) -> Result<Explanation> {
    Context::global()?.explain(op)
}
