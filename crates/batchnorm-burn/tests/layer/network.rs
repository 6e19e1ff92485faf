//! A small network learns the same with either layer.

use batchnorm_burn::{Activation, BatchNorm};
use burn::module::{Module, Param};
use burn::nn::{self, loss::CrossEntropyLossConfig};
use burn::optim::{GradientsParams, SgdConfig};
use burn::tensor::activation::relu;
use burn::tensor::module::conv2d;
use burn::tensor::ops::ConvOptions;
use burn::tensor::{Device, Int, Tensor};

use crate::{assert_close, noise, values};

/// A convolution and a residual block, whose channels' means are the scores of 4 classes.
#[derive(Module, Debug)]
struct Network<Norm> {
    kernels: [Param<Tensor<4>>; 2],
    norms: [Norm; 2],
}

/// `relu(norm(x) + residual)`.
type Block<Norm> = fn(&Norm, Tensor<4>, Option<Tensor<4>>) -> Tensor<4>;

/// Noisy images, in each of which the channel of its class is brighter.
fn batch(seed: u64, device: &Device) -> (Tensor<4>, Tensor<1, Int>) {
    let classes = Tensor::arange(0..8, device) % 4;
    let brighter = classes.clone().one_hot::<2>(4).float().reshape([8, 4, 1, 1]);
    (noise([8, 4, 4, 4], seed, device) + brighter * 2., classes)
}

/// The loss at each step, and then that of inference on other images.
fn losses<Norm>(block: Block<Norm>) -> Vec<f64>
where
    Norm: Module + burn::module::ModuleDisplay + From<nn::BatchNorm>,
{
    let loss = |network: &Network<Norm>, seed, device: &Device| {
        let (x, classes) = batch(seed, device);
        let convolve = |x, index: usize| {
            conv2d(
                x,
                network.kernels[index].val(),
                None,
                ConvOptions::new([1; 2], [1; 2], [1; 2], 1),
            )
        };
        let x = block(&network.norms[0], convolve(x, 0), None);
        let x = block(&network.norms[1], convolve(x.clone(), 1), Some(x));
        let scores = x.reshape([8, 4, 16]).mean_dim(2).reshape([8, 4]);
        CrossEntropyLossConfig::new().init(device).forward(scores, classes)
    };
    let device = Device::flex().autodiff();
    let mut network = Network {
        kernels: [1, 2].map(|seed| Param::from_tensor(noise([4, 4, 3, 3], seed, &device) * 0.1)),
        norms: [(); 2].map(|()| nn::BatchNormConfig::new(4).init(&device).into()),
    };
    let (mut optimizer, mut losses) = (SgdConfig::new().init(), Vec::new());
    for step in 0..40 {
        let loss = loss(&network, 10 + step, &device);
        losses.extend(values(loss.clone()));
        let gradients = GradientsParams::from_grads(loss.backward(), &network);
        network = optimizer.step(0.1, network, gradients);
    }
    [losses, values(loss(&network.valid(), 99, &Device::flex()))].concat()
}

#[test]
fn training_follows_that_with_burns_layer() {
    let expected = losses::<nn::BatchNorm>(|norm, x, residual| {
        relu(residual.into_iter().fold(norm.forward(x), Tensor::add))
    });
    let actual =
        losses::<BatchNorm>(|norm, x, residual| norm.forward_fused(x, residual, Activation::Relu));
    assert_close(&actual, &expected, 1e-4, "loss");
    assert!(actual[40] < actual[0] / 4., "{actual:?}");
}
