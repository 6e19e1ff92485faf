//! A key in oneDNN's terms: the primitive descriptor, with the implementation that oneDNN chose.

use std::ffi::{CStr, c_char};
use std::ptr::null;

use batchnorm_core::{Access, Activation, DType, Derivative, Error, Format, Pass, Reason, Result};
use batchnorm_onednn_sys as sys;
use sys::{DNNL_ARG_DIFF_DST as DY, DNNL_ARG_DIFF_SRC as DX, DNNL_ARG_DST as Y, DNNL_ARG_SRC as X};
use sys::{DNNL_ARG_DIFF_SCALE as DSCALE, DNNL_ARG_DIFF_SHIFT as DSHIFT, DNNL_ARG_MEAN as MEAN};
use sys::{DNNL_ARG_SCALE as SCALE, DNNL_ARG_SHIFT as SHIFT, DNNL_ARG_SRC_1 as ADDEND};
use sys::{DNNL_ARG_VARIANCE as VARIANCE, DNNL_ARG_WORKSPACE as WORKSPACE};

use crate::ffi::{Owned, check, engine};
use crate::key::{Operation, Tensor};
use crate::threads::FixedThreads;
use crate::{NAME, PrimitiveKey};

#[derive(Debug)]
pub(crate) struct Descriptor {
    pub(crate) handle: Owned<sys::dnnl_primitive_desc>,
    pub(crate) engine: &'static Owned<sys::dnnl_engine>,
}

impl PrimitiveKey {
    /// The forward primitive that oneDNN wants to see before it describes this backward one.
    pub(crate) fn forward(&self) -> Option<Self> {
        let operation = match self.operation {
            Operation::BatchNorm { pass: Pass::Backward, epsilon, fused } => {
                Operation::BatchNorm { pass: Pass::Forward, epsilon, fused }
            }
            Operation::BatchNorm { pass: Pass::FrozenBackward, epsilon, fused } => {
                Operation::BatchNorm { pass: Pass::Inference, epsilon, fused }
            }
            Operation::ActivationBackward(activation) => Operation::Activate(activation),
            _ => return None,
        };
        Some(Self { operation, ..*self })
    }

    /// Whether this batch normalization, which has an activation fused, runs generated code. oneDNN's
    /// C++ kernels branch on each value's sign, which takes up to 14 times as long as a second
    /// primitive does.
    #[doc(hidden)]
    pub fn fuses_well(&self) -> Result<bool> {
        match Descriptor::new(self, None) {
            Err(Error::Unsupported(_)) => Ok(false),
            descriptor => Ok(descriptor?.implementation()?.contains("jit")),
        }
    }
}

impl Operation {
    /// oneDNN's numbers for the addresses that each variant lists.
    pub(crate) fn arguments(&self) -> &'static [u32] {
        match self {
            Self::BatchNorm { pass, .. } if pass.is_backward() => {
                &[X, MEAN, VARIANCE, SCALE, DY, DX, DSCALE, DSHIFT, WORKSPACE]
            }
            Self::BatchNorm { .. } => &[X, MEAN, VARIANCE, SCALE, SHIFT, Y, WORKSPACE],
            Self::Add(_) => &[X, ADDEND, Y],
            Self::Activate(_) | Self::Reorder { .. } => &[X, Y],
            Self::ActivationBackward(activation)
                if activation.derivative() == Derivative::FromOutput =>
            {
                &[Y, DY, DX]
            }
            Self::ActivationBackward(_) => &[X, DY, DX],
        }
    }
}

impl Descriptor {
    /// Describes `key`. A backward one makes its forward descriptor anew if it is given none.
    pub(crate) fn new(key: &PrimitiveKey, forward: Option<&Self>) -> Result<Self> {
        if let (None, Some(forward)) = (forward, key.forward()) {
            return Self::new(key, Some(&Self::new(&forward, None)?));
        }
        let engine = engine().map_err(|reason| reason.from_backend(NAME))?;
        let (tensor, attributes) = (memory(&key.tensor)?, attributes(&key.operation)?);
        let destination = match key.operation {
            Operation::Reorder { to, .. } => memory(&Tensor { format: to, ..key.tensor })?,
            _ => memory(&key.tensor)?,
        };
        let (cpu, from, to, with) =
            (engine.raw(), tensor.raw(), destination.raw(), attributes.raw());
        let hint = forward.map_or(null(), |forward| forward.handle.raw());

        let _threads = FixedThreads::hold(key.threads)?;
        // SAFETY: each arm creates a primitive descriptor, from live objects that it copies.
        let handle = unsafe {
            Owned::new(|out| match key.operation {
                Operation::BatchNorm { pass, epsilon, fused } => {
                    let (epsilon, flags) = (f32::from_bits(epsilon), flags(pass, fused));
                    let kind = match pass {
                        Pass::Inference => sys::dnnl_forward_inference,
                        Pass::Forward => sys::dnnl_forward_training,
                        _ => sys::dnnl_backward,
                    };
                    match pass.is_backward() {
                        false => sys::dnnl_batch_normalization_forward_primitive_desc_create(
                            out, cpu, kind, from, to, epsilon, flags, with,
                        ),
                        true => sys::dnnl_batch_normalization_backward_primitive_desc_create(
                            out, cpu, kind, to, from, from, epsilon, flags, hint, with,
                        ),
                    }
                }
                Operation::Add(_) => {
                    let add = sys::dnnl_binary_add;
                    sys::dnnl_binary_primitive_desc_create(out, cpu, add, from, from, to, with)
                }
                Operation::Activate(activation) => {
                    let Eltwise { forward, alpha, beta, .. } = activation.into();
                    let kind = sys::dnnl_forward_training;
                    sys::dnnl_eltwise_forward_primitive_desc_create(
                        out, cpu, kind, forward, from, to, alpha, beta, with,
                    )
                }
                Operation::ActivationBackward(activation) => {
                    let Eltwise { backward, alpha, beta, .. } = activation.into();
                    sys::dnnl_eltwise_backward_primitive_desc_create(
                        out, cpu, backward, to, from, from, alpha, beta, hint, with,
                    )
                }
                Operation::Reorder { .. } => {
                    sys::dnnl_reorder_primitive_desc_create(out, from, cpu, to, cpu, with)
                }
            })
        };
        match handle {
            Err(Error::Unsupported(_)) => Err(Reason::Declined(key.to_string()).from_backend(NAME)),
            handle => Ok(Self { handle: handle?, engine }),
        }
    }

    /// The memory descriptor of one of oneDNN's arguments, valid while `self` is.
    pub(crate) fn memory(&self, argument: u32) -> sys::const_dnnl_memory_desc_t {
        let what = sys::dnnl_query_exec_arg_md;
        // SAFETY: the descriptor is live. An argument that it lacks is described as empty.
        unsafe { sys::dnnl_primitive_desc_query_md(self.handle.raw(), what, argument as i32) }
    }

    /// The size of one of oneDNN's arguments.
    pub(crate) fn bytes(&self, argument: u32) -> usize {
        // SAFETY: the memory descriptor is live, or null, which oneDNN takes for an empty one.
        unsafe { sys::dnnl_memory_desc_get_size(self.memory(argument)) }
    }

    pub(crate) fn implementation(&self) -> Result<String> {
        let (what, mut name) = (sys::dnnl_query_impl_info_str, null::<c_char>());
        // SAFETY: this query stores a C string that lives as long as the descriptor.
        unsafe {
            let place = (&raw mut name).cast();
            check(sys::dnnl_primitive_desc_query(self.handle.raw(), what, 0, place), "query")?;
            Ok(CStr::from_ptr(name).to_string_lossy().into_owned())
        }
    }
}

/// Scale and shift are always on, so that backward, which is not told of the shift, can name its
/// forward primitive, and can give the gradient of either.
fn flags(pass: Pass, fused: Activation) -> sys::dnnl_normalization_flags_t {
    let given = matches!(pass, Pass::Inference | Pass::FrozenBackward);
    sys::dnnl_use_scale
        | sys::dnnl_use_shift
        | if given { sys::dnnl_use_global_stats } else { 0 }
        | if fused == Activation::Relu { sys::dnnl_fuse_norm_relu } else { 0 }
}

fn memory(tensor: &Tensor) -> Result<Owned<sys::dnnl_memory_desc>> {
    let dtype = match tensor.dtype {
        DType::F32 => sys::dnnl_f32,
        DType::F16 => sys::dnnl_f16,
        DType::BF16 => sys::dnnl_bf16,
        DType::F64 => return Err(Reason::DType(DType::F64).from_backend(NAME)),
    };
    let tag = match tensor.format {
        Format::ChannelsFirst => sys::dnnl_ncw,
        Format::ChannelsLast => sys::dnnl_nwc,
        Format::Blocked(8) => sys::dnnl_nCw8c,
        Format::Blocked(_) => sys::dnnl_nCw16c,
    };
    let mut dims = sys::dnnl_dims_t::default();
    dims[..3].copy_from_slice(&tensor.dims.map(|dim| dim as sys::dnnl_dim_t));
    // SAFETY: it creates a memory descriptor, from a whole array of dimensions.
    unsafe {
        Owned::new(|out| sys::dnnl_memory_desc_create_with_tag(out, 3, dims.as_ptr(), dtype, tag))
    }
}

fn attributes(operation: &Operation) -> Result<Owned<sys::dnnl_primitive_attr>> {
    // SAFETY: the first two calls create objects, which no one else sees while the others fill them.
    unsafe {
        let attributes = Owned::new(|out| sys::dnnl_primitive_attr_create(out))?;
        let post_ops = Owned::new(|out| sys::dnnl_post_ops_create(out))?;
        let appended = match *operation {
            Operation::Add(Activation::Identity) => sys::dnnl_success,
            Operation::Add(activation)
            | Operation::BatchNorm { fused: activation @ Activation::LeakyRelu { .. }, .. } => {
                let Eltwise { forward, alpha, beta, .. } = activation.into();
                sys::dnnl_post_ops_append_eltwise(post_ops.raw(), forward, alpha, beta)
            }
            Operation::Reorder { access: Access::Accumulate, .. } => {
                sys::dnnl_post_ops_append_sum(post_ops.raw(), 1.0, 0, sys::dnnl_data_type_undef)
            }
            _ => sys::dnnl_success,
        };
        check(appended, "post-op")?;
        check(sys::dnnl_primitive_attr_set_post_ops(attributes.raw(), post_ops.raw()), "post-ops")?;
        // The library's own scratchpad belongs to the thread that made the primitive.
        let mode = sys::dnnl_scratchpad_mode_user;
        check(sys::dnnl_primitive_attr_set_scratchpad_mode(attributes.raw(), mode), "scratchpad")?;
        Ok(attributes)
    }
}

/// An activation as oneDNN's algorithms and their two parameters.
struct Eltwise {
    forward: sys::dnnl_alg_kind_t,
    backward: sys::dnnl_alg_kind_t,
    alpha: f32,
    beta: f32,
}

impl From<Activation> for Eltwise {
    fn from(activation: Activation) -> Self {
        let relu = |alpha| Self {
            forward: sys::dnnl_eltwise_relu,
            backward: sys::dnnl_eltwise_relu_use_dst_for_bwd,
            alpha,
            beta: 0.0,
        };
        let smooth = |kind, alpha, beta| Self { forward: kind, backward: kind, alpha, beta };
        match activation {
            Activation::Identity => relu(1.0),
            Activation::Relu => relu(0.0),
            Activation::LeakyRelu { slope } => relu(slope as f32),
            // The second version of clip has the derivative 0 at both kinks.
            Activation::Relu6 => Self {
                forward: sys::dnnl_eltwise_clip_v2,
                backward: sys::dnnl_eltwise_clip_v2_use_dst_for_bwd,
                alpha: 0.0,
                beta: 6.0,
            },
            Activation::Silu => smooth(sys::dnnl_eltwise_swish, 1.0, 0.0),
            Activation::Hardswish => smooth(sys::dnnl_eltwise_hardswish, 1.0 / 6.0, 0.5),
            Activation::Gelu => smooth(sys::dnnl_eltwise_gelu_erf, 0.0, 0.0),
            Activation::GeluTanh => smooth(sys::dnnl_eltwise_gelu_tanh, 0.0, 0.0),
            Activation::Mish => smooth(sys::dnnl_eltwise_mish, 0.0, 0.0),
        }
    }
}
