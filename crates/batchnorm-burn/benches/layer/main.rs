//! Times this layer and burn's on ResNet-50, in f32 at batch 32. The two take turns.
//!
//! It times the network's batch norms alone, or with `--blocks` its residual blocks, convolutions
//! included. With `--fused`, this layer also takes the residuals and the ReLUs.

mod loss;

use std::time::Instant;

use batchnorm_burn::{Activation, BatchNorm};
use burn::nn::{self, PaddingConfig2d, conv::Conv2dConfig};
use burn::tensor::activation::relu;
use burn::tensor::{Device, Distribution, Tensor};

const SUITE: &str = include_str!("../../../../benches/suite.tsv");

/// The input of each stage's blocks, and how many blocks it has.
const STAGES: [([usize; 4], f64); 4] = [
    ([32, 256, 56, 56], 3.),
    ([32, 512, 28, 28], 4.),
    ([32, 1024, 14, 14], 6.),
    ([32, 2048, 7, 7], 3.),
];

/// A function of `x` and of another tensor like it.
type Model = Box<dyn Fn(Tensor<4>, Tensor<4>) -> Tensor<4>>;

#[derive(Clone, Copy, PartialEq)]
enum Contender {
    Burn,
    Ours,
    OursFused,
}

/// A batch norm, and what the suite calls its `epilogue`.
fn norm(channels: usize, epilogue: &str, contender: Contender, device: &Device) -> Model {
    let (adds, rectifies) = (epilogue == "add_relu", epilogue != "none");
    let stock = nn::BatchNormConfig::new(channels).init(device);
    let ours = BatchNorm::from(stock.clone());
    Box::new(move |x, residual| {
        let residual = adds.then_some(residual);
        let z = match contender {
            Contender::Burn => stock.forward(x),
            Contender::Ours => ours.forward(x),
            Contender::OursFused => {
                let activation = if rectifies { Activation::Relu } else { Activation::Identity };
                return ours.forward_fused(x, residual, activation);
            }
        };
        let z = residual.into_iter().fold(z, Tensor::add);
        if rectifies { relu(z) } else { z }
    })
}

/// A bottleneck block that keeps its input's shape.
fn block(wide: usize, contender: Contender, device: &Device) -> Model {
    let narrow = wide / 4;
    let layers =
        [([wide, narrow], 1, "relu"), ([narrow; 2], 3, "relu"), ([narrow, wide], 1, "add_relu")];
    let layers = layers.map(|(channels, size, epilogue)| {
        let conv = Conv2dConfig::new(channels, [size; 2]).with_padding(PaddingConfig2d::Same);
        (conv.with_bias(false).init(device), norm(channels[1], epilogue, contender, device))
    });
    Box::new(move |x, _| {
        layers.iter().fold(x.clone(), |y, (conv, norm)| norm(conv.forward(y), x.clone()))
    })
}

/// In milliseconds. Each tensor is the call's own, as it is in a network.
fn time(model: &Model, values: &Tensor<4>, device: &Device) -> f64 {
    let trains = device.is_autodiff();
    let [x, residual, dy] = [1., 2., 3.].map(|offset| match trains {
        true => Tensor::from_inner(values.clone() + offset).require_grad(),
        false => values.clone() + offset,
    });
    // Freeing it is no work of a model that does not use it.
    let _residual = residual.clone();
    let start = Instant::now();
    let y = model(x, residual);
    let _gradients = if trains { Some(loss::with_gradient(y, dy).backward()) } else { None };
    start.elapsed().as_secs_f64() * 1e3
}

fn main() {
    let has = |flag| std::env::args().any(|argument| argument == flag);
    let contenders =
        [Contender::Burn, if has("--fused") { Contender::OursFused } else { Contender::Ours }];
    let mut totals = [[0.; 2]; 2];
    let mut row = |dims: [usize; 4], count: f64, make: &dyn Fn(Contender, &Device) -> Model| {
        let values = Tensor::random(dims, Distribution::Default, &Device::flex());
        let times = [Device::flex(), Device::flex().autodiff()].map(|device| {
            let models = contenders.map(|contender| make(contender, &device));
            let rounds = [(); 3].map(|()| models.each_ref().map(|it| time(it, &values, &device)));
            [0, 1].map(|at| *rounds.map(|it| it[at]).select_nth_unstable_by(1, f64::total_cmp).1)
        });
        print(&format!("{dims:?}"), times);
        for (total, time) in totals.as_flattened_mut().iter_mut().zip(times.as_flattened()) {
            *total += time * count;
        }
    };

    println!("{:<20}{:>30}{:>30}", "ms", "inference: burn, ours", "training: burn, ours");
    if has("--blocks") {
        for (dims, count) in STAGES {
            row(dims, count, &|contender, device| block(dims[1], contender, device));
        }
    } else {
        for line in SUITE.lines().filter_map(|line| line.strip_prefix("resnet50\t")) {
            let fields = Vec::from_iter(line.split(['\t', ',']));
            let dims = std::array::from_fn(|axis| fields[axis].parse().unwrap());
            let epilogue = if has("--fused") { fields[4] } else { "none" };
            let count = fields[5].parse().unwrap();
            row(dims, count, &|contender, device| norm(dims[1], epilogue, contender, device));
        }
    }
    print("the whole network", totals);
}

fn print(name: &str, times: [[f64; 2]; 2]) {
    let cells =
        times.map(|[stock, ours]| format!("{stock:>12.2}{ours:>10.2}{:>7.1}x", stock / ours));
    println!("{name:<20}{}", cells.concat());
}
