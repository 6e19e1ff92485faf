//! Outputs, gradients and running statistics, against burn's layer and activations.

use std::panic::{AssertUnwindSafe, catch_unwind};

use batchnorm_burn::{Activation, BatchNorm, BatchNormConfig};
use burn::module::Module;
use burn::nn;
use burn::tensor::{DType, Device, Tensor, activation, s};

use crate::{assert_close, noise, stock, values};

type Function<const D: usize> = fn(Tensor<D>) -> Tensor<D>;

fn activations<const D: usize>() -> [(Activation, Function<D>); Activation::ALL.len()] {
    [
        (Activation::Identity, |z| z),
        (Activation::Relu, activation::relu),
        (Activation::Relu6, activation::relu6),
        (Activation::LeakyRelu { slope: 0.2 }, |z| activation::leaky_relu(z, 0.2)),
        (Activation::Silu, activation::silu),
        (Activation::Hardswish, activation::hard_swish),
        (Activation::Gelu, activation::gelu),
        (Activation::GeluTanh, activation::gelu_approximate),
        (Activation::Mish, activation::mish),
    ]
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Inference,
    Training,
    /// The layer is frozen, and gradients pass through it.
    Frozen,
    /// As in the first layer of a network.
    ConstantInput,
    /// The running statistics move, but nothing has a gradient.
    NoGradients,
}

const MODES: [Mode; 5] = {
    use Mode::*;
    [Inference, Training, Frozen, ConstantInput, NoGradients]
};

fn checkpointing() -> Device {
    Device::flex().autodiff().gradient_checkpointing()
}

#[allow(deprecated, reason = "it is the one other backend that needs no GPU and no library")]
fn other_backend() -> Device {
    Device::ndarray().autodiff()
}

#[derive(Clone, Copy, Debug)]
struct Case<const D: usize> {
    mode: Mode,
    /// An autodiff device, which inference leaves.
    device: fn() -> Device,
    dims: [usize; D],
    dtype: DType,
    /// Makes the layer's input of a tensor of shape `dims`.
    view: Function<D>,
    activation: (Activation, Function<D>),
    has_residual: bool,
    /// Its sum is the loss.
    loss: Function<D>,
}

impl<const D: usize> Case<D> {
    fn new(mode: Mode, dims: [usize; D]) -> Self {
        let loss = |y: Tensor<D>| noise(y.dims(), 7, &y.device()).cast(y.dtype()) * y;
        let (view, activation) = (|x| x * 2., activations()[0]);
        let (device, dtype) = (|| Device::flex().autodiff(), DType::F32);
        Self { mode, device, dims, dtype, view, activation, has_residual: false, loss }
    }

    /// Everything that two steps give, from our layer or from burn's.
    fn results(&self, ours: bool) -> Vec<(&'static str, Vec<f64>)> {
        let device = match self.mode {
            Mode::Inference => (self.device)().without_autodiff(),
            _ => (self.device)(),
        };
        let tracks = matches!(self.mode, Mode::Training | Mode::Frozen);
        let leaf = |dims, seed| {
            let tensor = noise(dims, seed, &device).cast(self.dtype);
            if tracks { tensor.require_grad() } else { tensor }
        };
        let dims = (self.view)(leaf(self.dims, 0)).dims();
        let layer = match (self.mode, stock(dims[1], self.dtype, &device)) {
            (Mode::Frozen, layer) => layer.freeze(),
            (Mode::NoGradients, layer) => layer.no_grad(),
            (_, layer) => layer,
        };

        let mut results = Vec::new();
        for seed in [10, 20] {
            let (x, residual) = (leaf(self.dims, seed), leaf(dims, seed + 1));
            let input = (self.view)(x.clone());
            let added = self.has_residual.then(|| residual.clone() * 3.);
            let y = match ours {
                true => {
                    BatchNorm::from(layer.clone()).forward_fused(input, added, self.activation.0)
                }
                false => {
                    self.activation.1(added.into_iter().fold(layer.forward(input), Tensor::add))
                }
            };
            assert_eq!((y.dims(), y.dtype()), (dims, self.dtype));
            assert_eq!(y.device().is_autodiff(), device.is_autodiff());
            results.extend([("y", values(y.clone())), ("x afterwards", values(x.clone()))]);
            if tracks || self.mode == Mode::ConstantInput {
                let grads = (self.loss)(y).sum().backward();
                let of_array = |it: Tensor<1>| it.grad(&grads).map_or(Vec::new(), values);
                let of = |it: Tensor<D>| it.grad(&grads).map_or(Vec::new(), values);
                results.extend([("dx", of(x)), ("dresidual", of(residual))]);
                results.push(("dgamma", of_array(layer.gamma.val())));
                results.push(("dbeta", of_array(layer.beta.val())));
            }
        }
        let nn::BatchNorm { running_mean, running_var, .. } = layer.valid();
        assert_eq!(running_var.value().dtype(), self.dtype);
        results.push(("running mean", values(running_mean.value())));
        results.push(("running variance", values(running_var.value())));
        results
    }

    fn check(&self) {
        let (tolerance, dtype) = match self.dtype {
            DType::F64 => (1e-12, DType::F64),
            DType::F32 => (1e-5, DType::F32),
            // burn's layer rounds every intermediate value, so it is compared in f32.
            DType::F16 => (4e-3, DType::F32),
            _ => (3e-2, DType::F32),
        };
        let expected = Self { dtype, ..*self }.results(false);
        for ((what, actual), (_, expected)) in self.results(true).into_iter().zip(expected) {
            assert_close(&actual, &expected, tolerance, &format!("{self:?}: {what}"));
        }
    }
}

#[test]
fn every_mode_activation_and_residual() {
    for mode in MODES {
        for activation in activations() {
            for has_residual in [false, true] {
                let case = Case { activation, has_residual, ..Case::new(mode, [3, 5, 4, 6]) };
                case.check();
                Case { device: checkpointing, ..case }.check();
                Case { device: other_backend, ..case }.check();
            }
        }
    }
}

#[test]
fn every_rank_and_type() {
    for mode in MODES {
        Case::new(mode, [1, 3]).check();
        Case::new(mode, [9, 20]).check();
        Case::new(mode, [1, 1, 33]).check();
        Case::new(mode, [2, 3, 2, 3, 4]).check();
        for dtype in [DType::F64, DType::F16, DType::BF16] {
            Case { dtype, has_residual: true, ..Case::new(mode, [4, 3, 10]) }.check();
        }
    }
}

#[test]
fn any_view_as_input_or_gradient() {
    let views: [Function<4>; 8] = [
        |x| x,
        |x| (x * 2.).permute([0, 3, 1, 2]),
        |x| (x * 2.).swap_dims(0, 1),
        |x| (x * 2.).slice(s![1.., 1..3, .., 2..]),
        |x| (x * 2.).slice(s![1..]),
        |x| (x * 2.).slice(s![..2]),
        |x| (x * 2.).flip([1, 3]),
        |x| (x * 2.).slice(s![.., .., ..1]).expand([3, 5, 7, 6]),
    ];
    for mode in MODES {
        for view in views {
            let case = Case { activation: activations()[1], ..Case::new(mode, [3, 5, 4, 6]) };
            Case { view, has_residual: true, ..case }.check();
            Case { view, has_residual: false, ..case }.check();
            Case { view, device: checkpointing, ..case }.check();
            Case { loss: view, ..case }.check();
        }
    }
}

#[test]
fn burns_own_layer_takes_a_rank_that_ours_cannot() {
    for mode in MODES {
        Case::new(mode, [2, 3, 1, 1, 1, 1, 1, 2, 2]).check();
    }
}

/// The layer is used twice, its input is its residual, and its parameters are made on first use.
#[test]
fn a_new_layer_can_be_shared_within_a_step() {
    for device in [Device::flex().autodiff(), checkpointing(), other_backend()] {
        let (ours, stock) =
            (BatchNormConfig::new(3).init(&device), nn::BatchNormConfig::new(3).init(&device));
        let x = noise([4, 3, 5], 0, &device).require_grad();
        let results = |block: &dyn Fn(Tensor<3>) -> Tensor<3>,
                       layer: &dyn Fn() -> nn::BatchNorm| {
            let grads = block(block(x.clone() * 2.) + 1.).square().sum().backward();
            let nn::BatchNorm { gamma, beta, running_var, .. } = layer();
            let arrays = [gamma, beta].map(|it| values(it.grad(&grads).unwrap())).concat();
            [values(x.grad(&grads).unwrap()), arrays, values(running_var.value_sync())].concat()
        };
        let fused = |x: Tensor<3>| ours.forward_fused(x.clone(), Some(x), Activation::Silu);
        let apart = |x: Tensor<3>| activation::silu(stock.forward(x.clone()) + x);
        let actual = results(&fused, &|| ours.clone().into());
        assert_close(&actual, &results(&apart, &|| stock.clone()), 1e-5, "results");
    }
}

/// Each of the two may be on or off the autodiff device, however the layer got there.
#[test]
fn the_layer_and_its_input_can_differ_in_autodiff() {
    let changes: [fn(nn::BatchNorm) -> nn::BatchNorm; 4] =
        [|it| it, |it| it.valid(), |it| it.valid().train(), |it| it.freeze().valid().train()];
    for (change, tracks) in changes.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let x = noise([4, 3], 0, &Device::flex());
        let x = if tracks { Tensor::from_inner(x).require_grad() } else { x };
        let [actual, expected] = [true, false].map(|ours| {
            let layer = change(stock(3, DType::F32, &Device::flex().autodiff()));
            let y = match ours {
                true => BatchNorm::from(layer.clone()).forward(x.clone()),
                false => layer.forward(x.clone()),
            };
            let grads = y.is_tracked().then(|| y.clone().exp().sum().backward());
            let dx = grads.as_ref().and_then(|grads| x.grad(grads)).map(values);
            let dgamma = grads.as_ref().and_then(|grads| layer.gamma.grad(grads)).map(values);
            let running = values(layer.running_mean.value_sync());
            [values(y), dx.unwrap_or_default(), dgamma.unwrap_or_default(), running].concat()
        });
        assert_close(&actual, &expected, 1e-5, "results");
    }
}

/// burn averages the updates of the threads that share a layer.
#[test]
fn threads_can_share_a_layer() {
    let device = Device::flex().autodiff();
    let (ours, stock) =
        (BatchNorm::from(stock(3, DType::F32, &device)), stock(3, DType::F32, &device));
    std::thread::scope(|scope| {
        for x in [1, 2].map(|seed| noise([4, 3], seed, &device)) {
            scope.spawn(|| [ours.forward(x.clone()), stock.forward(x)]);
        }
    });
    let [actual, expected] = [ours.valid().running_var, stock.valid().running_var];
    assert_close(&values(actual.value()), &values(expected.value()), 1e-6, "running variance");
}

#[test]
fn half_data_can_have_f32_parameters() {
    let device = Device::flex().autodiff();
    let x = noise([8, 3, 5], 0, &device).cast(DType::BF16);
    let (ours, stock) =
        (BatchNorm::from(stock(3, DType::F32, &device)), stock(3, DType::F32, &device));
    let (y, expected) = (ours.forward(x.clone()), stock.forward(x.cast(DType::F32)));
    assert_close(&values(y.clone()), &values(expected), 4e-3, "y");
    assert_eq!(ours.gamma.grad(&y.sum().backward()).unwrap().dtype(), DType::F32);
    let [actual, expected] =
        [ours.running_var, stock.running_var].map(|it| values(it.value_sync()));
    assert_close(&actual, &expected, 1e-6, "running variance");
}

#[test]
fn a_batch_that_is_empty_or_not_finite_leaves_the_running_statistics() {
    let device = Device::flex().autodiff();
    let layer = BatchNormConfig::new(2).init(&device);
    assert_eq!(layer.forward(Tensor::<2>::zeros([0, 2], &device)).dims(), [0, 2]);
    let y = values(layer.forward(Tensor::<2>::from_floats([[f32::NAN, 1.], [0., 3.]], &device)));
    assert!(y[0].is_nan() && y[1].is_finite());
    assert_close(&values(layer.running_mean.value_sync()), &[0., 0.2], 1e-7, "running mean");
}

#[test]
fn a_residual_unlike_the_input_changes_nothing() {
    for device in [Device::flex().autodiff(), other_backend()] {
        let (layer, x) = (BatchNormConfig::new(3).init(&device), noise([4, 3], 0, &device));
        for residual in [noise([1, 3], 0, &device), x.clone().cast(DType::F64)] {
            let call = || layer.forward_fused(x.clone(), Some(residual), Activation::Relu);
            let panic = catch_unwind(AssertUnwindSafe(call)).unwrap_err();
            assert!(panic.downcast::<String>().unwrap().contains("the residual must have"));
        }
        assert_eq!(values(layer.running_mean.value_sync()), [0.; 3]);
    }
}
