//! Times this layer and burn's on the batch norms of ResNet-50, in f32 at batch 32.
//!
//! Each call gets an input of its own, as it would from a convolution. Backward starts by filling a
//! gradient with ones, which is no work of either layer, so the time of a step with no layer is
//! shown beside theirs. The three take turns. `--fused` adds each layer's residual and ReLU.

use std::time::Instant;

use batchnorm_burn::{Activation, BatchNorm};
use burn::nn;
use burn::tensor::activation::relu;
use burn::tensor::{Device, Distribution, Tensor};

const SUITE: &str = include_str!("../../../benches/suite.tsv");
const ROUNDS: usize = 5;

/// A function of `x` and a residual.
type Layer<'a> = &'a dyn Fn(Tensor<4>, Tensor<4>) -> Tensor<4>;

/// The median time of each, in milliseconds.
fn time(x: &Tensor<4>, device: &Device, layers: [Layer; 3]) -> [f64; 3] {
    let trains = device.is_autodiff();
    let shared = if trains { Tensor::from_inner(x.clone()) } else { x.clone() };
    let once = |layer: Layer| {
        let leaf = |it: Tensor<4>| if trains { it.require_grad() } else { it };
        let (input, residual) = (leaf(shared.clone() + 1.), leaf(shared.clone()));
        let start = Instant::now();
        let y = layer(input, residual);
        let _gradients = trains.then(|| y.backward());
        start.elapsed().as_secs_f64() * 1e3
    };
    let rounds = [(); ROUNDS].map(|()| layers.map(once));
    [0, 1, 2].map(|layer| {
        let mut times = rounds.map(|round| round[layer]);
        times.sort_by(f64::total_cmp);
        times[ROUNDS / 2]
    })
}

fn main() {
    let fuses = std::env::args().any(|argument| argument == "--fused");
    let mut totals = [[0.; 3]; 2];
    let columns = "burn, ours, no layer, speed-up, net";
    println!(
        "{:<16}{:>48}{:>48}",
        "ms",
        format!("inference: {columns}"),
        format!("training: {columns}")
    );
    for line in SUITE.lines() {
        let ["resnet50", shape, epilogue, count, ..] = line.split('\t').collect::<Vec<_>>()[..]
        else {
            continue;
        };
        let dims: Vec<usize> = shape.split(',').map(|dim| dim.parse().unwrap()).collect();
        let (adds, rectifies) = (fuses && epilogue == "add_relu", fuses && epilogue != "none");
        let activation = if rectifies { Activation::Relu } else { Activation::Identity };
        let x = Tensor::random(&dims[..], Distribution::Default, &Device::flex());

        let times = [Device::flex(), Device::flex().autodiff()].map(|device| {
            let [stock, ours] = [(); 2].map(|()| nn::BatchNormConfig::new(dims[1]).init(&device));
            let ours = BatchNorm::from(ours);
            let stock = |x, residual| {
                let z = if adds { stock.forward(x) + residual } else { stock.forward(x) };
                if rectifies { relu(z) } else { z }
            };
            let ours = |x, residual| ours.forward_fused(x, adds.then_some(residual), activation);
            time(&x, &device, [&stock, &ours, &|x, _| x])
        });
        print(shape, times);
        for (total, time) in totals.as_flattened_mut().iter_mut().zip(times.as_flattened()) {
            *total += time * count.parse::<f64>().unwrap();
        }
    }
    print("all 53 layers", totals);
}

/// The net speed-up is that of the times less the time with no layer.
fn print(name: &str, times: [[f64; 3]; 2]) {
    let cells = times.map(|[stock, ours, none]| {
        let (gross, net) = (stock / ours, (stock - none) / (ours - none));
        format!("{stock:>14.2}{ours:>9.2}{none:>9.2}{gross:>7.1}x{net:>7.1}x")
    });
    println!("{name:<16}{}", cells.concat());
}
