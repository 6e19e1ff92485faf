//! The part of cuDNN's C interface that is used.
//!
//! cudarc declares it too, but opens an unversioned `libcudnn.so`, which may be another copy than
//! the process has. And beside candle it would make the library a need at link time.

use std::ffi::{c_char, c_int, c_void};

use batchnorm_cuda::vendor::{Files, Library};

pub(crate) type Handle = *mut c_void;
pub(crate) type Tensor = *mut c_void;
pub(crate) type Activation = *mut c_void;
pub(crate) type Status = c_int;
type In = *const c_void;
type Out = *mut c_void;

pub(crate) const SUCCESS: Status = 0;
pub(crate) const DATA_FLOAT: c_int = 0;
pub(crate) const DATA_DOUBLE: c_int = 1;
pub(crate) const DATA_HALF: c_int = 2;
pub(crate) const DATA_BFLOAT16: c_int = 9;
pub(crate) const TENSOR_NCHW: c_int = 0;
pub(crate) const TENSOR_NHWC: c_int = 1;
pub(crate) const BATCHNORM_PER_ACTIVATION: c_int = 0;
pub(crate) const BATCHNORM_SPATIAL: c_int = 1;
pub(crate) const BATCHNORM_SPATIAL_PERSISTENT: c_int = 2;
pub(crate) const OPS_BN: c_int = 0;
pub(crate) const OPS_BN_ACTIVATION: c_int = 1;
pub(crate) const OPS_BN_ADD_ACTIVATION: c_int = 2;
pub(crate) const ACTIVATION_RELU: c_int = 1;
pub(crate) const PROPAGATE_NAN: c_int = 1;

batchnorm_cuda::functions! {
    pub(crate) struct Api {
        fn cudnnGetVersion() -> usize;
        fn cudnnGetErrorString(status: Status) -> *const c_char;
        fn cudnnGetLastErrorString(message: *mut c_char, bytes: usize);
        fn cudnnCreate(handle: *mut Handle) -> Status;
        fn cudnnSetStream(handle: Handle, stream: *mut c_void) -> Status;
        fn cudnnCreateTensorDescriptor(tensor: *mut Tensor) -> Status;
        fn cudnnDestroyTensorDescriptor(tensor: Tensor) -> Status;
        fn cudnnSetTensor4dDescriptor(
            tensor: Tensor, format: c_int, data_type: c_int, n: c_int, c: c_int, h: c_int, w: c_int,
        ) -> Status;
        fn cudnnDeriveBNTensorDescriptor(params: Tensor, x: Tensor, mode: c_int) -> Status;
        fn cudnnCreateActivationDescriptor(activation: *mut Activation) -> Status;
        fn cudnnDestroyActivationDescriptor(activation: Activation) -> Status;
        fn cudnnSetActivationDescriptor(
            activation: Activation, mode: c_int, nan: c_int, coefficient: f64,
        ) -> Status;
        fn cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
            handle: Handle, mode: c_int, ops: c_int, x: Tensor, z: Tensor, y: Tensor, params: Tensor,
            activation: Activation, bytes: *mut usize,
        ) -> Status;
        fn cudnnGetBatchNormalizationBackwardExWorkspaceSize(
            handle: Handle, mode: c_int, ops: c_int, x: Tensor, y: Tensor, dy: Tensor, dz: Tensor,
            dx: Tensor, params: Tensor, activation: Activation, bytes: *mut usize,
        ) -> Status;
        fn cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
            handle: Handle, mode: c_int, ops: c_int, activation: Activation, x: Tensor,
            bytes: *mut usize,
        ) -> Status;
        fn cudnnBatchNormalizationForwardInference(
            handle: Handle, mode: c_int, alpha: In, beta: In, x_shape: Tensor, x: In,
            y_shape: Tensor, y: Out, params: Tensor, scale: In, shift: In, mean: In, variance: In,
            epsilon: f64,
        ) -> Status;
        fn cudnnBatchNormalizationForwardTraining(
            handle: Handle, mode: c_int, alpha: In, beta: In, x_shape: Tensor, x: In,
            y_shape: Tensor, y: Out, params: Tensor, scale: In, shift: In, factor: f64, mean: Out,
            variance: Out, epsilon: f64, saved_mean: Out, saved_inverse: Out,
        ) -> Status;
        fn cudnnBatchNormalizationForwardTrainingEx(
            handle: Handle, mode: c_int, ops: c_int, alpha: In, beta: In, x_shape: Tensor, x: In,
            z_shape: Tensor, z: In, y_shape: Tensor, y: Out, params: Tensor, scale: In, shift: In,
            factor: f64, mean: Out, variance: Out, epsilon: f64, saved_mean: Out,
            saved_inverse: Out, activation: Activation, work: Out, work_bytes: usize, reserve: Out,
            reserve_bytes: usize,
        ) -> Status;
        fn cudnnBatchNormalizationBackward(
            handle: Handle, mode: c_int, alpha: In, beta: In, param_alpha: In, param_beta: In,
            x_shape: Tensor, x: In, dy_shape: Tensor, dy: In, dx_shape: Tensor, dx: Out,
            params: Tensor, scale: In, dscale: Out, dshift: Out, epsilon: f64, mean: In, inverse: In,
        ) -> Status;
        fn cudnnBatchNormalizationBackwardEx(
            handle: Handle, mode: c_int, ops: c_int, alpha: In, beta: In, param_alpha: In,
            param_beta: In, x_shape: Tensor, x: In, y_shape: Tensor, y: In, dy_shape: Tensor, dy: In,
            dz_shape: Tensor, dz: Out, dx_shape: Tensor, dx: Out, params: Tensor, scale: In,
            shift: In, dscale: Out, dshift: Out, epsilon: f64, mean: In, inverse: In,
            activation: Activation, work: Out, work_bytes: usize, reserve: Out, reserve_bytes: usize,
        ) -> Status;
        fn cudnnAddTensor(
            handle: Handle, alpha: In, a_shape: Tensor, a: In, beta: In, c_shape: Tensor, c: Out,
        ) -> Status;
        fn cudnnActivationForward(
            handle: Handle, activation: Activation, alpha: In, x_shape: Tensor, x: In, beta: In,
            y_shape: Tensor, y: Out,
        ) -> Status;
        fn cudnnActivationBackward(
            handle: Handle, activation: Activation, alpha: In, y_shape: Tensor, y: In,
            dy_shape: Tensor, dy: In, x_shape: Tensor, x: In, beta: In, dx_shape: Tensor, dx: Out,
        ) -> Status;
    }
}

/// cuDNN 9. Its main file aborts the process if it cannot find the others, and refuses every call
/// if they are of another release. It opens them by name, so unless they are loaded, a copy on
/// `LD_LIBRARY_PATH` comes before those beside it.
pub(crate) fn library() -> Result<Library, String> {
    let parts = ["graph", "ops", "heuristic*", "engines_*"];
    let companions = parts.map(|part| format!("libcudnn_{part}.so.9")).to_vec();
    let files = Files { main: "libcudnn.so.9".into(), landmark: "cudnnGetVersion", companions };
    // SAFETY: these are NVIDIA's libraries, whose initialisers ask nothing of the caller.
    unsafe { Library::open(&[files]) }
}

impl Api {
    pub(crate) fn load() -> Result<Self, String> {
        // SAFETY: the signatures are those that cuDNN 9 documents.
        unsafe { Self::find(library()?) }
    }
}
