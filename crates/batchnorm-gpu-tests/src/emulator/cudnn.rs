//! cuDNN's functions. Each refuses a call that breaks a rule of cuDNN's API reference, or one of
//! the precautions that we take with it.

use std::ffi::{c_char, c_int, c_void};

use batchnorm_core::DType;
use cudarc::cudnn::sys::cudnnBatchNormMode_t::{self as Mode, *};
use cudarc::cudnn::sys::cudnnBatchNormOps_t::{self as Ops, *};
use cudarc::cudnn::sys::cudnnStatus_t::{self as Status, *};
use cudarc::cudnn::sys::{self, cudnnActivationDescriptor_t as Activation, cudnnHandle_t};
use cudarc::cudnn::sys::{cudnnTensorDescriptor_t as Tensor, cudnnTensorFormat_t as Format};
use cudarc::driver::sys::CUresult;

use super::cudnn_math::{Array, Fused, Gradients, Norm, Shape, Statistics};
use super::require;
use super::state::{AWKWARD_GPU, State, current, enqueue, outside_capture};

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

unsafe fn queue(
    handle: cudnnHandle_t,
    work: impl Fn(&State) -> Result<(), CUresult> + Send + Sync + 'static,
) -> Result<(), Status> {
    let handle = &*handle.cast::<Handle>();
    rule(current() == Ok(handle.gpu), "the handle's context must be current")?;
    enqueue(handle.stream, work).map_err(|_| CUDNN_STATUS_EXECUTION_FAILED)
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

/// Alpha and beta, which are doubles for double data and otherwise floats.
unsafe fn factors(x: &Shape, pointers: [In; 2]) -> [f64; 2] {
    pointers.map(|it| if x.dtype == DType::F64 { *it.cast() } else { (*it.cast::<f32>()).into() })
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

/// What the extended calls add to the plain ones.
struct Extension {
    ops: Ops,
    activation: Activation,
    addend: (Tensor, In),
    /// The workspace and the reserve.
    spaces: [(Out, usize); 2],
}

impl Extension {
    /// Checks it, with the call's other device addresses, and spoils the workspace.
    unsafe fn fused(
        &self,
        handle: cudnnHandle_t,
        mode: Mode,
        x: &Shape,
        others: &[In],
    ) -> Result<Fused, Status> {
        let needed = spaces(handle, mode, self.ops, self.activation, x)?;
        let runs = needed[0] > 0 || self.ops == CUDNN_BATCHNORM_OPS_BN;
        require(runs, CUDNN_STATUS_NOT_SUPPORTED, "only the persistent kernels fuse")?;
        for ((address, bytes), needed) in self.spaces.into_iter().zip(needed) {
            rule(
                bytes >= needed && address.is_null() == (bytes == 0),
                "spaces must be as asked for",
            )?;
        }
        let [(work, work_bytes), (reserve, _)] = self.spaces.map(|(at, bytes)| (at as u64, bytes));
        aligned(&[others, &[self.addend.1, work as In, reserve as In]].concat())?;
        if work != 0 {
            queue(handle, move |state| {
                state.memory(work, work_bytes).map(|it| it.write_bytes(0xff, work_bytes))
            })?;
        }
        Ok(match self.ops {
            CUDNN_BATCHNORM_OPS_BN => Fused::Nothing,
            CUDNN_BATCHNORM_OPS_BN_ACTIVATION => Fused::Relu,
            CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION => {
                rule(
                    shape(&[self.addend.0])? == *x && !self.addend.1.is_null(),
                    "z must be like x",
                )?;
                Fused::AddRelu { addend: x.at(self.addend.1), reserve }
            }
        })
    }
}

fn norm([shape, params]: [Shape; 2], [x, scale, shift]: [In; 3], epsilon: f64) -> Norm {
    let (x, scale, shift) = (shape.at(x), params.at(scale), params.at(shift));
    let epsilon = if params.dtype == DType::F64 { epsilon } else { (epsilon as f32).into() };
    Norm { shape, x, scale, shift, epsilon, fused: Fused::Nothing }
}

unsafe fn train(
    handle: cudnnHandle_t,
    norm: Norm,
    y: Array,
    factors: [f64; 2],
    to: Statistics,
) -> Result<(), Status> {
    let paired = [to.running, to.saved].iter().all(|[one, other]| one.is_null() == other.is_null());
    rule(paired && norm.epsilon >= 0.0, "statistics come in pairs, and epsilon is not negative")?;
    rule(y.address != norm.x.address, "training is not in place")?;
    queue(handle, move |state| y.blend(state, &norm.train(state, &to)?, factors))
}

unsafe fn backward(
    handle: cudnnHandle_t,
    norm: Norm,
    saved: [Array; 2],
    to: Gradients,
) -> Result<(), Status> {
    rule(![to.dx, to.dscale, to.dshift].iter().any(Array::is_null), "no gradient may be null")?;
    rule(to.dx.address != to.dy.address, "backward is not in place")?;
    queue(handle, move |state| norm.backward(state, saved, &to))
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
        aligned(&[x, y, scale, shift, mean, variance])?;
        let shapes @ [tensor, params] = shapes(mode, &[x_shape, y_shape], params)?;
        let (norm, factors) =
            (norm(shapes, [x, scale, shift], epsilon), factors(&tensor, [alpha, beta]));
        let (y, mean, variance) = (tensor.at(y), params.at(mean), params.at(variance));
        queue(handle, move |state| {
            y.blend(
                state,
                &norm.output(state, &mean.read(state)?, &variance.read(state)?)?[0],
                factors,
            )
        })?;
    }

    fn cudnnBatchNormalizationForwardTraining(
        handle: cudnnHandle_t, mode: Mode, alpha: In, beta: In, x_shape: Tensor, x: In,
        y_shape: Tensor, y: Out, params: Tensor, scale: In, shift: In, factor: f64, mean: Out,
        variance: Out, epsilon: f64, saved_mean: Out, saved_inverse: Out,
    ) {
        aligned(&[x, y, scale, shift, mean, variance, saved_mean, saved_inverse])?;
        let shapes @ [tensor, params] = shapes(mode, &[x_shape, y_shape], params)?;
        let [running, saved] =
            [[mean, variance], [saved_mean, saved_inverse]].map(|it| it.map(|it| params.at(it)));
        let (norm, factors) =
            (norm(shapes, [x, scale, shift], epsilon), factors(&tensor, [alpha, beta]));
        train(handle, norm, tensor.at(y), factors, Statistics { factor, running, saved })?;
    }

    fn cudnnBatchNormalizationForwardTrainingEx(
        handle: cudnnHandle_t, mode: Mode, ops: Ops, alpha: In, beta: In, x_shape: Tensor, x: In,
        z_shape: Tensor, z: In, y_shape: Tensor, y: Out, params: Tensor, scale: In, shift: In,
        factor: f64, mean: Out, variance: Out, epsilon: f64, saved_mean: Out, saved_inverse: Out,
        activation: Activation, work: Out, work_bytes: usize, reserve: Out, reserve_bytes: usize,
    ) {
        let shapes @ [tensor, params] = shapes(mode, &[x_shape, y_shape], params)?;
        let spaces = [(work, work_bytes), (reserve, reserve_bytes)];
        let addresses = [x, y, scale, shift, mean, variance, saved_mean, saved_inverse];
        let fused = Extension { ops, activation, addend: (z_shape, z), spaces }
            .fused(handle, mode, &tensor, &addresses)?;
        let [running, saved] =
            [[mean, variance], [saved_mean, saved_inverse]].map(|it| it.map(|it| params.at(it)));
        let norm = Norm { fused, ..norm(shapes, [x, scale, shift], epsilon) };
        train(
            handle, norm, tensor.at(y), factors(&tensor, [alpha, beta]),
            Statistics { factor, running, saved },
        )?;
    }

    fn cudnnBatchNormalizationBackward(
        handle: cudnnHandle_t, mode: Mode, alpha: In, beta: In, param_alpha: In, param_beta: In,
        x_shape: Tensor, x: In, dy_shape: Tensor, dy: In, dx_shape: Tensor, dx: Out, params: Tensor,
        scale: In, dscale: Out, dshift: Out, epsilon: f64, mean: In, inverse: In,
    ) {
        aligned(&[x, dy, dx, scale, dscale, dshift])?;
        let shapes @ [tensor, params] = shapes(mode, &[x_shape, dy_shape, dx_shape], params)?;
        let to = Gradients {
            dy: tensor.at(dy),
            dx: tensor.at(dx),
            dscale: params.at(dscale),
            dshift: params.at(dshift),
            data_factors: factors(&tensor, [alpha, beta]),
            param_factors: factors(&tensor, [param_alpha, param_beta]),
        };
        let norm = norm(shapes, [x, scale, std::ptr::null()], epsilon);
        backward(handle, norm, [params.at(mean), params.at(inverse)], to)?;
    }

    fn cudnnBatchNormalizationBackwardEx(
        handle: cudnnHandle_t, mode: Mode, ops: Ops, alpha: In, beta: In, param_alpha: In,
        param_beta: In, x_shape: Tensor, x: In, y_shape: Tensor, y: In, dy_shape: Tensor, dy: In,
        dz_shape: Tensor, dz: Out, dx_shape: Tensor, dx: Out, params: Tensor, scale: In, shift: In,
        dscale: Out, dshift: Out, epsilon: f64, mean: In, inverse: In, activation: Activation,
        work: Out, work_bytes: usize, reserve: Out, reserve_bytes: usize,
    ) {
        let shapes @ [tensor, params] = shapes(mode, &[x_shape, dy_shape, dx_shape], params)?;
        if ops != CUDNN_BATCHNORM_OPS_BN {
            rule(
                shape(&[y_shape])? == tensor && !y.is_null() && !shift.is_null(),
                "a ReLU needs y and the shift",
            )?;
        }
        let spaces = [(work, work_bytes), (reserve, reserve_bytes)];
        let addresses = [x, y, dy, dx, scale, shift, dscale, dshift, mean, inverse];
        let fused = Extension { ops, activation, addend: (dz_shape, dz), spaces }
            .fused(handle, mode, &tensor, &addresses)?;
        let to = Gradients {
            dy: tensor.at(dy),
            dx: tensor.at(dx),
            dscale: params.at(dscale),
            dshift: params.at(dshift),
            data_factors: factors(&tensor, [alpha, beta]),
            param_factors: factors(&tensor, [param_alpha, param_beta]),
        };
        let norm = Norm { fused, ..norm(shapes, [x, scale, shift], epsilon) };
        backward(handle, norm, [params.at(mean), params.at(inverse)], to)?;
    }

    fn cudnnAddTensor(
        handle: cudnnHandle_t, alpha: In, a_shape: Tensor, a: In, beta: In, c_shape: Tensor, c: Out,
    ) {
        aligned(&[a, c])?;
        let tensor = shape(&[a_shape, c_shape])?;
        let (a, c, factors) = (tensor.at(a), tensor.at(c), factors(&tensor, [alpha, beta]));
        queue(handle, move |state| c.blend(state, &a.read(state)?, factors))?;
    }

    fn cudnnActivationForward(
        handle: cudnnHandle_t, activation: Activation, alpha: In, x_shape: Tensor, x: In, beta: In,
        y_shape: Tensor, y: Out,
    ) {
        rule(is_relu(activation), "the activation is ReLU")?;
        let tensor = shape(&[x_shape, y_shape])?;
        let (x, y, factors) = (tensor.at(x), tensor.at(y), factors(&tensor, [alpha, beta]));
        queue(handle, move |state| {
            y.blend(
                state,
                &x.read(state)?.iter().map(|x| x.clamp(0.0, f64::INFINITY)).collect::<Vec<_>>(),
                factors,
            )
        })?;
    }

    fn cudnnActivationBackward(
        handle: cudnnHandle_t, activation: Activation, alpha: In, y_shape: Tensor, y: In,
        dy_shape: Tensor, dy: In, x_shape: Tensor, x: In, beta: In, dx_shape: Tensor, dx: Out,
    ) {
        rule(is_relu(activation) && !y.is_null(), "the activation is ReLU, with its output")?;
        aligned(&[y, dy, x, dx])?;
        let tensor = shape(&[y_shape, dy_shape, x_shape, dx_shape])?;
        let (x, dy, dx, factors) =
            (tensor.at(x), tensor.at(dy), tensor.at(dx), factors(&tensor, [alpha, beta]));
        queue(handle, move |state| {
            let pairs = x.read(state)?.into_iter().zip(dy.read(state)?);
            dx.blend(
                state,
                &pairs.map(|(x, dy)| if x > 0.0 { dy } else { 0.0 }).collect::<Vec<_>>(),
                factors,
            )
        })?;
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
