//! All that is needed to write a backend.
//!
//! A [`Backend`] looks at a validated [`Problem`], and either refuses it or makes a [`Kernel`] for
//! it. The kernel then gets a [`Call`] with the addresses, each time that the problem is run. This one
//! takes plain f32 inference, and leaves the rest to the other backends:
//!
//! ```
//! use batchnorm::backend::{Arg, Backend, Call, Filled, Kernel, Pass, Problem, Reason, inverse_deviation};
//! use batchnorm::{Activation, BatchNorm, Context, DType, Device, Format, Layout, Result, View, ViewMut};
//!
//! #[derive(Debug)]
//! struct Plain;
//!
//! // SAFETY: its kernel takes the sizes from each call.
//! unsafe impl Backend for Plain {
//!     fn name(&self) -> &'static str {
//!         "plain"
//!     }
//!
//!     fn version(&self) -> Result<String, Reason> {
//!         Ok("1".into())
//!     }
//!
//!     fn kernel(&self, problem: &Problem) -> Result<Box<dyn Kernel>> {
//!         let refusal = match problem {
//!             it if it.device() != Device::Host => Reason::Device(it.device()),
//!             it if it.pass() != Pass::Inference || it.updates() => Reason::Pass(it.pass()),
//!             it if it.dtype() != DType::F32 => Reason::DType(it.dtype()),
//!             it if it.activation() != Activation::Identity => Reason::Activation(it.activation()),
//!             it if it.has(Arg::Residual) => Reason::Argument(Arg::Residual),
//!             it if it.x().format() != Some(Format::ChannelsLast) => Reason::Layout(Arg::X),
//!             it if !it.is_uniform() => Reason::Layout(Arg::Y),
//!             _ => return Ok(Box::new(Plain)),
//!         };
//!         Err(refusal.from_backend(self.name()))
//!     }
//! }
//!
//! impl Kernel for Plain {
//!     fn description(&self) -> String {
//!         "one loop".into()
//!     }
//!
//!     fn scratch_bytes(&self) -> usize {
//!         0
//!     }
//!
//!     unsafe fn run(&self, call: &Call) -> Result<Filled> {
//!         let problem = call.problem();
//!         // SAFETY: each index below is that of an element or a channel of an f32 argument.
//!         let read = |arg, index| unsafe { f64::from(*call.address::<f32>(arg).add(index)) };
//!         for index in 0..problem.x().len() {
//!             let channel = index % problem.channels();
//!             let or = |arg, default| if problem.has(arg) { read(arg, channel) } else { default };
//!             let inverse = inverse_deviation(read(Arg::Variance, channel), problem.epsilon());
//!             let normalised = (read(Arg::X, index) - read(Arg::Mean, channel)) * inverse;
//!             let y = or(Arg::Scale, 1.0) * normalised + or(Arg::Shift, 0.0);
//!             // SAFETY: `y` has the layout of `x`, and is the call's to write.
//!             unsafe { call.address::<f32>(Arg::Y).add(index).write(y as f32) };
//!         }
//!         Ok(Filled::No)
//!     }
//! }
//!
//! let context = Context::builder().backend(Plain).prefer("plain").build()?;
//! let (mut layer, layout, mut y) = (BatchNorm::<f32>::new(2)?, Layout::channels_last(&[2, 2])?, [0f32; 4]);
//! (layer.scale, layer.epsilon) = (Some(vec![1., 10.]), 0.);
//! let op = layer.infer_op(View::new(&[1f32, 2., 3., 4.], &layout)?, ViewMut::new(&mut y, &layout)?);
//! assert_eq!(context.plan(&op)?.backend(), "plain");
//! context.run(op)?;
//! assert_eq!(y, [1., 20., 3., 40.]);
//! # Ok::<(), batchnorm::Error>(())
//! ```
//!
//! The `batchnorm-testkit` crate runs the conformance suite on any backend.

pub use batchnorm_core::{
    Access, Arg, Axis, Backend, Cache, Call, Carver, ChannelAxis, Filled, Geometry, Kernel, Pass,
    PerTensor, Problem, Reason, Repack, RunningUpdate, SCRATCH_ALIGN, Tag, Validity, Workspace,
    inverse_deviation, with_element,
};
