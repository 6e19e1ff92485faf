//! cuDNN called directly, in whichever of its modes is fastest on the row.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::null_mut;

use anyhow::{Result, bail};
use batchnorm::DType;
use batchnorm::gpu::{self, DeviceBuffer, Gpu};
use batchnorm_core::{Arg, Backend};
use cudarc::cudnn::sys::{self, cudnnBatchNormMode_t as Mode, cudnnBatchNormOps_t as Ops};
use itertools::Itertools;

use super::replay::{Launches, Queue};
use crate::job::{Buffers, EPSILON};
use crate::rows::{Epilogue, Order, Pass, Row};

const MOMENTUM: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Way {
    Spatial,
    Persistent,
    PerActivation,
    /// Persistent, with the epilogue in the same kernel. In the other ways it is calls of its own.
    Fused,
}

pub(crate) struct Cudnn {
    way: Way,
    buffers: Buffers,
    handle: sys::cudnnHandle_t,
    tensor: sys::cudnnTensorDescriptor_t,
    params: sys::cudnnTensorDescriptor_t,
    relu: sys::cudnnActivationDescriptor_t,
    /// The workspace, the reserve, the saved mean and inverse deviation, and `dy` behind the ReLU.
    own: Vec<DeviceBuffer<u8>>,
}

impl Way {
    fn suits(self, row: &Row) -> bool {
        let trains = row.pass != Pass::Inference;
        let plain = row.variation.is_none() && Order::plain(4).contains(&row.layout);
        plain
            && matches!(row.epilogue, Epilogue::None | Epilogue::Relu | Epilogue::AddRelu)
            && row.pass != Pass::FrozenBackward
            && match self {
                Self::Spatial => true,
                Self::Persistent => trains,
                Self::PerActivation => row.shape.len() == 2,
                Self::Fused => {
                    trains && row.epilogue != Epilogue::None && row.layout == Order::ChannelsLast
                }
            }
    }
}

impl Launches for Cudnn {
    type Way = Way;
    const WAYS: &[Way] = &[Way::Spatial, Way::Persistent, Way::PerActivation, Way::Fused];

    /// cuDNN says what it lacks only when it is called, so this makes the calls once.
    fn new(buffers: Buffers, way: Way, queue: &Queue) -> Result<Option<Self>> {
        let row = &buffers.row.clone();
        if !way.suits(row) {
            return Ok(None);
        }
        // This loads the library.
        gpu::Cudnn::new().version()?;
        let mut direct = Self {
            way,
            buffers,
            handle: handle(queue)?,
            tensor: null_mut(),
            params: null_mut(),
            relu: null_mut(),
            own: Vec::new(),
        };
        let Ok([work, reserve]) = direct.describe(row) else { return Ok(None) };
        let array = row.channels() * row.dtype.param().size();
        let masks = row.pass.is_backward() && row.epilogue == Epilogue::Relu && way != Way::Fused;
        let sizes = [work, reserve, array, array, if masks { row.tensor_bytes() } else { 0 }];
        direct.own = sizes.into_iter().map(|bytes| Gpu::new(0)?.zeros(bytes)).try_collect()?;
        Gpu::new(0)?.synchronize()?;
        Ok(row.passes().all(|pass| direct.run(pass).is_ok()).then_some(direct))
    }

    #[rustfmt::skip]
    fn run(&mut self, pass: Pass) -> Result<()> {
        let &mut Self { handle, tensor, params, relu, .. } = self;
        let at = |arg: Arg| self.buffers.address(arg).cast::<c_void>();
        let own = |index: usize| self.own[index].address().cast::<c_void>();
        let (work, reserve) = (self.own[0].len(), self.own[1].len());
        let (one, zero): (*const c_void, *const c_void) = match self.buffers.row.dtype {
            DType::F64 => (std::ptr::from_ref(&1f64).cast(), std::ptr::from_ref(&0f64).cast()),
            _ => (std::ptr::from_ref(&1f32).cast(), std::ptr::from_ref(&0f32).cast()),
        };
        let (mode, ops, [addend, output], activation) = self.options();
        let unfused = if self.way == Way::Fused { Epilogue::None } else { self.buffers.row.epilogue };
        let (x, y, scale, shift) = (at(Arg::X), at(Arg::Y), at(Arg::Scale), at(Arg::Shift));
        let or_null = |descriptor: sys::cudnnTensorDescriptor_t, address| {
            if descriptor.is_null() { null_mut() } else { address }
        };
        // SAFETY: the descriptors are those of the buffers, which outlive the work.
        unsafe {
            match pass {
                Pass::Inference => sys::cudnnBatchNormalizationForwardInference(
                    handle, mode, one, zero, tensor, x, tensor, y, params, scale, shift,
                    at(Arg::Mean), at(Arg::Variance), EPSILON,
                )
                .result()?,
                Pass::Forward => sys::cudnnBatchNormalizationForwardTrainingEx(
                    handle, mode, ops, one, zero, tensor, x, addend,
                    or_null(addend, at(Arg::Residual)), tensor, y, params, scale, shift, MOMENTUM,
                    at(Arg::RunningMean), at(Arg::RunningVariance), EPSILON, own(2), own(3),
                    activation, own(0), work, own(1), reserve,
                )
                .result()?,
                Pass::Backward => {
                    let mut dy = at(Arg::Dy);
                    if unfused != Epilogue::None {
                        let masked =
                            if unfused == Epilogue::AddRelu { at(Arg::DResidual) } else { own(4) };
                        sys::cudnnActivationBackward(
                            handle, relu, one, tensor, y, tensor, dy, tensor, y, zero, tensor,
                            masked,
                        )
                        .result()?;
                        dy = masked;
                    }
                    return Ok(sys::cudnnBatchNormalizationBackwardEx(
                        handle, mode, ops, one, zero, one, zero, tensor, x, output,
                        or_null(output, y), tensor, dy, addend, or_null(addend, at(Arg::DResidual)),
                        tensor, at(Arg::Dx), params, scale, shift, at(Arg::DScale), at(Arg::DShift),
                        EPSILON, own(2), own(3), activation, own(0), work, own(1), reserve,
                    )
                    .result()?);
                }
                Pass::FrozenBackward => bail!("cuDNN has no frozen backward"),
            }
            if unfused == Epilogue::AddRelu {
                sys::cudnnAddTensor(handle, one, tensor, at(Arg::Residual), one, tensor, y)
                    .result()?;
            }
            if unfused != Epilogue::None {
                sys::cudnnActivationForward(handle, relu, one, tensor, y, zero, tensor, y)
                    .result()?;
            }
        }
        Ok(())
    }

    fn implementation(&self, _: Pass) -> String {
        format!("{:?}", self.way)
    }
}

impl Cudnn {
    /// The mode, the fused operations, and the descriptors that only they take: of the residual, of
    /// `y` in backward, and of the activation.
    fn options(
        &self,
    ) -> (Mode, Ops, [sys::cudnnTensorDescriptor_t; 2], sys::cudnnActivationDescriptor_t) {
        let mode = match self.way {
            Way::Spatial => Mode::CUDNN_BATCHNORM_SPATIAL,
            Way::PerActivation => Mode::CUDNN_BATCHNORM_PER_ACTIVATION,
            Way::Persistent | Way::Fused => Mode::CUDNN_BATCHNORM_SPATIAL_PERSISTENT,
        };
        match (self.way, self.buffers.row.epilogue) {
            (Way::Fused, Epilogue::AddRelu) => {
                (mode, Ops::CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION, [self.tensor; 2], self.relu)
            }
            (Way::Fused, _) => {
                (mode, Ops::CUDNN_BATCHNORM_OPS_BN_ACTIVATION, [null_mut(), self.tensor], self.relu)
            }
            _ => (mode, Ops::CUDNN_BATCHNORM_OPS_BN, [null_mut(); 2], null_mut()),
        }
    }

    /// Makes the descriptors. Returns the sizes of the workspace and the reserve.
    #[rustfmt::skip]
    fn describe(&mut self, row: &Row) -> Result<[usize; 2]> {
        use sys::cudnnDataType_t::*;
        let types = [CUDNN_DATA_FLOAT, CUDNN_DATA_DOUBLE, CUDNN_DATA_HALF, CUDNN_DATA_BFLOAT16];
        let format = match row.layout {
            Order::ChannelsLast if self.way != Way::PerActivation => {
                sys::cudnnTensorFormat_t::CUDNN_TENSOR_NHWC
            }
            _ => sys::cudnnTensorFormat_t::CUDNN_TENSOR_NCHW,
        };
        let mut dims = [row.shape[0], row.channels(), 1, 1];
        if let [_, _, middle @ .., last] = &row.shape[..] {
            dims[2..].copy_from_slice(&[middle.iter().product(), *last]);
        } else if self.way != Way::PerActivation {
            // The spatial kernels take far more rows as one image than as a batch.
            dims.swap(0, 2);
        }
        let [n, c, h, w] = dims.map(|dim| dim as i32);
        let mut sizes = [0; 3];
        // SAFETY: each descriptor is created before it is used.
        unsafe {
            sys::cudnnCreateTensorDescriptor(&mut self.tensor).result()?;
            sys::cudnnCreateTensorDescriptor(&mut self.params).result()?;
            sys::cudnnCreateActivationDescriptor(&mut self.relu).result()?;
            let (mode, ops, [addend, _], activation) = self.options();
            let &mut Self { handle, tensor, params, relu, .. } = self;
            sys::cudnnSetTensor4dDescriptor(tensor, format, types[row.dtype as usize], n, c, h, w)
                .result()?;
            sys::cudnnDeriveBNTensorDescriptor(params, tensor, mode).result()?;
            sys::cudnnSetActivationDescriptor(
                relu, sys::cudnnActivationMode_t::CUDNN_ACTIVATION_RELU,
                sys::cudnnNanPropagation_t::CUDNN_PROPAGATE_NAN, 0.0,
            )
            .result()?;
            if row.pass != Pass::Inference {
                sys::cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
                    handle, mode, ops, tensor, addend, tensor, params, activation, &mut sizes[0],
                )
                .result()?;
                sys::cudnnGetBatchNormalizationBackwardExWorkspaceSize(
                    handle, mode, ops, tensor, tensor, tensor, addend, tensor, params, activation,
                    &mut sizes[1],
                )
                .result()?;
                sys::cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
                    handle, mode, ops, activation, tensor, &mut sizes[2],
                )
                .result()?;
            }
        }
        Ok([sizes[0].max(sizes[1]), sizes[2]])
    }
}

impl Drop for Cudnn {
    fn drop(&mut self) {
        // SAFETY: `describe` created them, or they are null, which cuDNN ignores.
        unsafe {
            sys::cudnnDestroyTensorDescriptor(self.tensor);
            sys::cudnnDestroyTensorDescriptor(self.params);
            sys::cudnnDestroyActivationDescriptor(self.relu);
        }
    }
}

/// This thread's handle, which lasts as long as the process, set to the stream.
fn handle(queue: &Queue) -> Result<sys::cudnnHandle_t> {
    thread_local!(static HANDLE: Cell<sys::cudnnHandle_t> = const { Cell::new(null_mut()) });
    if HANDLE.get().is_null() {
        HANDLE.set(cudarc::cudnn::result::create_handle()?);
    }
    // SAFETY: both are live.
    unsafe { cudarc::cudnn::result::set_stream(HANDLE.get(), queue.raw().cast()) }?;
    Ok(HANDLE.get())
}
