//! cuDNN's functions. They compute nothing. Each refuses a call that breaks a rule of cuDNN's API
//! reference, or one of the precautions that we take with it, and notes the addresses that it got.

use std::ffi::{c_char, c_int, c_void};

use batchnorm_core::DType;
use cudarc::cudnn::sys::cudnnBatchNormMode_t::{self as Mode, *};
use cudarc::cudnn::sys::cudnnBatchNormOps_t::{self as Ops, *};
use cudarc::cudnn::sys::cudnnStatus_t::{self as Status, *};
use cudarc::cudnn::sys::{self, cudnnActivationDescriptor_t as Activation, cudnnHandle_t};
use cudarc::cudnn::sys::{cudnnTensorDescriptor_t as Tensor, cudnnTensorFormat_t as Format};

use super::require;
use super::state::{AWKWARD_GPU, current, enqueue, outside_capture};

type In = *const c_void;
type Out = *mut c_void;

/// What the persistent kernels ask for.
const WORKSPACE_BYTES: usize = 1000;

struct Handle {
    gpu: usize,
    stream: usize,
}

fn rule(holds: bool, rule: &str) -> Result<(), Status> {
    require(holds, CUDNN_STATUS_BAD_PARAM, rule)
}

fn passed(status: Status) -> Result<(), Status> {
    if status == CUDNN_STATUS_SUCCESS { Ok(()) } else { Err(status) }
}

/// What a tensor descriptor holds.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Shape {
    dtype: DType,
    format: Format,
    dims: [usize; 4],
}

impl Shape {
    fn len(&self) -> usize {
        self.dims.iter().product()
    }

    fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }
}

/// Notes these addresses, and checks on the handle's stream that each has so many bytes.
unsafe fn within<const N: usize>(
    handle: cudnnHandle_t,
    arguments: [(&'static str, In); N],
    bytes: usize,
) -> Result<(), Status> {
    let (handle, arguments) =
        (&*handle.cast::<Handle>(), arguments.map(|(role, at)| (role, at.addr())));
    rule(current() == Ok(handle.gpu), "the handle's context must be current")?;
    crate::note(|trace| trace.cudnn_arguments.extend(arguments));
    let queued = enqueue(handle.stream, move |state| {
        arguments.iter().try_for_each(|&(_, at)| state.memory(at as u64, bytes).map(drop))
    });
    queued.map_err(|_| CUDNN_STATUS_EXECUTION_FAILED)
}

/// Checks that each of these arguments is an aligned array of a shape.
macro_rules! given {
    ($handle:expr, $shape:expr => $($argument:ident),*) => {
        aligned(&[$($argument as In),*])?;
        within($handle, [$((stringify!($argument), $argument as In)),*], $shape.bytes())?
    };
}

/// The shape that these descriptors share.
unsafe fn shape(tensors: &[Tensor]) -> Result<Shape, Status> {
    let held = |tensor: &Tensor| tensor.cast::<Option<Shape>>().as_ref().copied().flatten();
    let first = held(&tensors[0]);
    rule(first.is_some() && tensors.iter().all(|it| held(it) == first), "descriptors must match")?;
    Ok(first.expect("just checked"))
}

fn derive(x: &Shape, mode: Mode) -> Shape {
    let [_, c, h, w] = x.dims;
    let dims = if mode == CUDNN_BATCHNORM_PER_ACTIVATION { [1, c, h, w] } else { [1, c, 1, 1] };
    Shape { dtype: x.dtype.param(), format: Format::CUDNN_TENSOR_NCHW, dims }
}

/// The shapes of the tensors and of the parameters.
unsafe fn shapes(mode: Mode, tensors: &[Tensor], params: Tensor) -> Result<[Shape; 2], Status> {
    let (x, params) = (shape(tensors)?, shape(&[params])?);
    rule(params == derive(&x, mode) && params.len() == x.dims[1], "a parameter for each channel")?;
    let safe = mode != CUDNN_BATCHNORM_SPATIAL_PERSISTENT || x.format == Format::CUDNN_TENSOR_NHWC;
    rule(safe, "the persistent mode is for channels-last alone")?;
    Ok([x, params])
}

/// Whether a result is added to what is there. The factors are doubles for double data, and
/// otherwise floats.
unsafe fn blends(x: &Shape, alpha: In, beta: In) -> Result<bool, Status> {
    let read =
        |it: In| if x.dtype == DType::F64 { *it.cast() } else { f64::from(*it.cast::<f32>()) };
    rule(read(alpha) == 1.0 && [0.0, 1.0].contains(&read(beta)), "nothing is scaled")?;
    Ok(read(beta) == 1.0)
}

unsafe fn is_relu(activation: Activation) -> bool {
    activation.cast::<bool>().as_ref().is_some_and(|&relu| relu)
}

/// The real library does not check this: its kernels fault.
fn aligned(addresses: &[In]) -> Result<(), Status> {
    rule(addresses.iter().all(|it| it.addr() % 16 == 0), "addresses must be aligned to 16 bytes")
}

/// The workspace and the reserve of an extended call. With no persistent kernel for it they are
/// empty, and only the call itself says that it cannot fuse.
unsafe fn spaces(
    handle: cudnnHandle_t,
    mode: Mode,
    ops: Ops,
    activation: Activation,
    x: &Shape,
) -> Result<[usize; 2], Status> {
    let persistent = mode == CUDNN_BATCHNORM_SPATIAL_PERSISTENT;
    if ops != CUDNN_BATCHNORM_OPS_BN {
        rule(is_relu(activation), "the fused activation is ReLU")?;
        let fuses = persistent && x.dtype == DType::F16 && x.dims[1].is_multiple_of(4);
        require(fuses, CUDNN_STATUS_NOT_SUPPORTED, "fusing needs persistent f16 with C % 4 == 0")?;
    }
    if !persistent || (*handle.cast::<Handle>()).gpu == AWKWARD_GPU {
        return Ok([0; 2]);
    }
    Ok([WORKSPACE_BYTES, if ops == CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION { x.len() } else { 0 }])
}

/// Checks what the extended calls add to the plain ones. `lent` has the workspace and the reserve.
unsafe fn extension(
    handle: cudnnHandle_t,
    mode: Mode,
    ops: Ops,
    activation: Activation,
    x: Tensor,
    lent: [(Out, usize); 2],
) -> Result<(), Status> {
    let needed = spaces(handle, mode, ops, activation, &shape(&[x])?)?;
    let runs = needed[0] > 0 || ops == CUDNN_BATCHNORM_OPS_BN;
    require(runs, CUDNN_STATUS_NOT_SUPPORTED, "only the persistent kernels fuse")?;
    for (((address, bytes), needed), role) in lent.into_iter().zip(needed).zip(["work", "reserve"])
    {
        rule(bytes >= needed && address.is_null() == (bytes == 0), "spaces must be as asked for")?;
        if bytes > 0 {
            aligned(&[address])?;
            within(handle, [(role, address.cast_const())], bytes)?;
        }
    }
    Ok(())
}

library! {
    Status = CUDNN_STATUS_SUCCESS;

    fn cudnnCreate(handle: *mut cudnnHandle_t) {
        let gpu = outside_capture().map_err(|_| CUDNN_STATUS_NOT_INITIALIZED)?;
        *handle = Box::into_raw(Box::new(Handle { gpu, stream: 0 })).cast();
    }

    fn cudnnDestroy(handle: cudnnHandle_t) {
        drop(Box::<Handle>::from_raw(handle.cast()));
    }

    fn cudnnSetStream(handle: cudnnHandle_t, stream: sys::cudaStream_t) {
        (*handle.cast::<Handle>()).stream = stream.addr();
    }

    fn cudnnCreateTensorDescriptor(tensor: *mut Tensor) {
        *tensor = Box::into_raw(Box::new(None::<Shape>)).cast();
    }

    fn cudnnDestroyTensorDescriptor(tensor: Tensor) {
        drop(Box::<Option<Shape>>::from_raw(tensor.cast()));
    }

    fn cudnnSetTensor4dDescriptor(
        tensor: Tensor, format: Format, data_type: sys::cudnnDataType_t, n: c_int, c: c_int,
        h: c_int, w: c_int,
    ) {
        rule([n, c, h, w].iter().all(|&dim| dim > 0), "dimensions must be positive")?;
        let dtype = match data_type {
            sys::cudnnDataType_t::CUDNN_DATA_FLOAT => DType::F32,
            sys::cudnnDataType_t::CUDNN_DATA_DOUBLE => DType::F64,
            sys::cudnnDataType_t::CUDNN_DATA_HALF => DType::F16,
            sys::cudnnDataType_t::CUDNN_DATA_BFLOAT16 => DType::BF16,
            _ => return Err(CUDNN_STATUS_NOT_SUPPORTED),
        };
        *tensor.cast() = Some(Shape { dtype, format, dims: [n, c, h, w].map(|dim| dim as usize) });
    }

    fn cudnnDeriveBNTensorDescriptor(params: Tensor, x: Tensor, mode: Mode) {
        *params.cast() = Some(derive(&shape(&[x])?, mode));
    }

    fn cudnnCreateActivationDescriptor(activation: *mut Activation) {
        *activation = Box::into_raw(Box::new(false)).cast();
    }

    fn cudnnDestroyActivationDescriptor(activation: Activation) {
        drop(Box::<bool>::from_raw(activation.cast()));
    }

    fn cudnnSetActivationDescriptor(
        activation: Activation, mode: sys::cudnnActivationMode_t, _: sys::cudnnNanPropagation_t,
        _: f64,
    ) {
        *activation.cast() = mode == sys::cudnnActivationMode_t::CUDNN_ACTIVATION_RELU;
    }

    fn cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
        handle: cudnnHandle_t, mode: Mode, ops: Ops, x: Tensor, _: Tensor, y: Tensor,
        params: Tensor, activation: Activation, bytes: *mut usize,
    ) {
        let [x, _] = shapes(mode, &[x, y], params)?;
        *bytes = spaces(handle, mode, ops, activation, &x)?[0];
    }

    fn cudnnGetBatchNormalizationBackwardExWorkspaceSize(
        handle: cudnnHandle_t, mode: Mode, ops: Ops, x: Tensor, _: Tensor, dy: Tensor, _: Tensor,
        dx: Tensor, params: Tensor, activation: Activation, bytes: *mut usize,
    ) {
        let [x, _] = shapes(mode, &[x, dy, dx], params)?;
        *bytes = spaces(handle, mode, ops, activation, &x)?[0];
    }

    fn cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
        handle: cudnnHandle_t, mode: Mode, ops: Ops, activation: Activation, x: Tensor,
        bytes: *mut usize,
    ) {
        *bytes = spaces(handle, mode, ops, activation, &shape(&[x])?)?[1];
    }

    fn cudnnBatchNormalizationForwardInference(
        handle: cudnnHandle_t, mode: Mode, alpha: In, beta: In, x_shape: Tensor, x: In,
        y_shape: Tensor, y: Out, params: Tensor, scale: In, shift: In, mean: In, variance: In,
        epsilon: f64,
    ) {
        let [tensor, params] = shapes(mode, &[x_shape, y_shape], params)?;
        rule(epsilon >= 0.0 && !blends(&tensor, alpha, beta)?, "y is overwritten")?;
        given!(handle, tensor => x, y);
        given!(handle, params => scale, shift, mean, variance);
    }

    fn cudnnBatchNormalizationForwardTraining(
        handle: cudnnHandle_t, mode: Mode, alpha: In, beta: In, x_shape: Tensor, x: In,
        y_shape: Tensor, y: Out, params: Tensor, scale: In, shift: In, factor: f64, mean: Out,
        variance: Out, epsilon: f64, saved_mean: Out, saved_inverse: Out,
    ) {
        let [tensor, params] = shapes(mode, &[x_shape, y_shape], params)?;
        rule(epsilon >= 0.0 && !blends(&tensor, alpha, beta)?, "y is overwritten")?;
        rule(x != y, "training is not in place")?;
        rule((0.0..=1.0).contains(&factor), "the running statistics are blended")?;
        given!(handle, tensor => x, y);
        given!(handle, params => scale, shift, saved_mean, saved_inverse);
        if !mean.is_null() || !variance.is_null() {
            given!(handle, params => mean, variance);
        }
    }

    fn cudnnBatchNormalizationForwardTrainingEx(
        handle: cudnnHandle_t, mode: Mode, ops: Ops, alpha: In, beta: In, x_shape: Tensor, x: In,
        z_shape: Tensor, z: In, y_shape: Tensor, y: Out, params: Tensor, scale: In, shift: In,
        factor: f64, mean: Out, variance: Out, epsilon: f64, saved_mean: Out, saved_inverse: Out,
        activation: Activation, work: Out, work_bytes: usize, reserve: Out, reserve_bytes: usize,
    ) {
        let spaces = [(work, work_bytes), (reserve, reserve_bytes)];
        extension(handle, mode, ops, activation, x_shape, spaces)?;
        if ops == CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION {
            given!(handle, shape(&[x_shape, z_shape])? => z);
        }
        passed(cudnnBatchNormalizationForwardTraining(
            handle, mode, alpha, beta, x_shape, x, y_shape, y, params, scale, shift, factor, mean,
            variance, epsilon, saved_mean, saved_inverse,
        ))?;
    }

    fn cudnnBatchNormalizationBackward(
        handle: cudnnHandle_t, mode: Mode, alpha: In, beta: In, param_alpha: In, param_beta: In,
        x_shape: Tensor, x: In, dy_shape: Tensor, dy: In, dx_shape: Tensor, dx: Out, params: Tensor,
        scale: In, dscale: Out, dshift: Out, epsilon: f64, mean: In, inverse: In,
    ) {
        let [tensor, params] = shapes(mode, &[x_shape, dy_shape, dx_shape], params)?;
        rule(epsilon >= 0.0 && dy != dx, "backward is not in place")?;
        given!(handle, tensor => x, dy, dx);
        given!(handle, params => scale, dscale, dshift);
        rule(mean.addr().is_multiple_of(params.dtype.size()), "the statistics are aligned to their type")?;
        within(handle, [("mean", mean), ("inverse", inverse)], params.bytes())?;
        for (address, alpha, beta) in
            [(dx, alpha, beta), (dscale, param_alpha, param_beta)]
        {
            if blends(&tensor, alpha, beta)? {
                within(handle, [("added to", address.cast_const())], 1)?;
            }
        }
    }

    fn cudnnBatchNormalizationBackwardEx(
        handle: cudnnHandle_t, mode: Mode, ops: Ops, alpha: In, beta: In, param_alpha: In,
        param_beta: In, x_shape: Tensor, x: In, y_shape: Tensor, y: In, dy_shape: Tensor, dy: In,
        dz_shape: Tensor, dz: Out, dx_shape: Tensor, dx: Out, params: Tensor, scale: In, shift: In,
        dscale: Out, dshift: Out, epsilon: f64, mean: In, inverse: In, activation: Activation,
        work: Out, work_bytes: usize, reserve: Out, reserve_bytes: usize,
    ) {
        let spaces = [(work, work_bytes), (reserve, reserve_bytes)];
        extension(handle, mode, ops, activation, x_shape, spaces)?;
        aligned(&[mean, inverse])?;
        if ops != CUDNN_BATCHNORM_OPS_BN {
            given!(handle, shape(&[x_shape, y_shape])? => y);
            given!(handle, shape(&[params])? => shift);
        }
        if ops == CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION {
            given!(handle, shape(&[x_shape, dz_shape])? => dz);
        }
        passed(cudnnBatchNormalizationBackward(
            handle, mode, alpha, beta, param_alpha, param_beta, x_shape, x, dy_shape, dy, dx_shape,
            dx, params, scale, dscale, dshift, epsilon, mean, inverse,
        ))?;
    }

    fn cudnnAddTensor(
        handle: cudnnHandle_t, alpha: In, a_shape: Tensor, a: In, beta: In, c_shape: Tensor, c: Out,
    ) {
        let (tensor, z, y) = (shape(&[a_shape, c_shape])?, a, c);
        rule(blends(&tensor, alpha, beta)?, "the residual is added")?;
        given!(handle, tensor => z, y);
    }

    fn cudnnActivationForward(
        handle: cudnnHandle_t, activation: Activation, alpha: In, x_shape: Tensor, x: In, beta: In,
        y_shape: Tensor, y: Out,
    ) {
        let tensor = shape(&[x_shape, y_shape])?;
        rule(is_relu(activation) && x == y && !blends(&tensor, alpha, beta)?, "a ReLU, in place")?;
        given!(handle, tensor => y);
    }

    fn cudnnActivationBackward(
        handle: cudnnHandle_t, activation: Activation, alpha: In, y_shape: Tensor, y: In,
        dy_shape: Tensor, dy: In, x_shape: Tensor, x: In, beta: In, dx_shape: Tensor, dx: Out,
    ) {
        let (tensor, dz) = (shape(&[y_shape, dy_shape, x_shape, dx_shape])?, dx);
        rule(is_relu(activation) && x == y && !blends(&tensor, alpha, beta)?, "a ReLU, from y")?;
        given!(handle, tensor => y, dy, dz);
    }
}

/// The functions that return no status.
pub(super) fn informative() -> Vec<(&'static str, *const ())> {
    extern "C" fn version() -> usize {
        90_000
    }
    extern "C" fn name(status: Status) -> *const c_char {
        format!("{status:?}\0").leak().as_ptr().cast()
    }
    unsafe extern "C" fn detail(message: *mut c_char, _: usize) {
        *message = 0;
    }
    vec![
        ("cudnnGetVersion", version as *const ()),
        ("cudnnGetErrorString", name as *const ()),
        ("cudnnGetLastErrorString", detail as *const ()),
    ]
}
