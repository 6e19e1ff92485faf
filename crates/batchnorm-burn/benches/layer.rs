//! Times this layer and burn's on the batch norms of ResNet-50, in f32 at batch 32.
//!
//! Each call gets an input of its own, as it would from a convolution, and a training step gets a
//! gradient of its own. Making those is not timed. The two layers take turns.

use std::time::Instant;

use batchnorm_burn::{Activation, BatchNorm};
use burn::nn;
use burn::tensor::activation::relu;
use burn::tensor::{Device, Distribution, Tensor};

const SUITE: &str = include_str!("../../../benches/suite.tsv");
const ROUNDS: usize = 3;

/// The median times of two functions of `x` and a residual, in milliseconds.
fn time(
    x: &Tensor<4>,
    device: &Device,
    layers: [&dyn Fn(Tensor<4>, Tensor<4>) -> Tensor<4>; 2],
) -> [f64; 2] {
    let trains = device.is_autodiff();
    let shared = if trains { Tensor::from_inner(x.clone()) } else { x.clone() };
    let once = |layer: &dyn Fn(_, _) -> Tensor<4>| {
        let leaf = |it: Tensor<4>| if trains { it.require_grad() } else { it };
        let (input, residual) = (leaf(shared.clone() + 1.), leaf(shared.clone()));
        let start = Instant::now();
        let y = layer(input, residual);
        // Summing gives backward a fresh gradient. Its small cost is in both times.
        let _gradients = trains.then(|| y.clone().sum().backward());
        start.elapsed().as_secs_f64() * 1e3
    };
    let rounds = [(); ROUNDS].map(|()| layers.map(once));
    [0, 1].map(|layer| {
        let mut times = rounds.map(|round| round[layer]);
        times.sort_by(f64::total_cmp);
        times[ROUNDS / 2]
    })
}

fn main() {
    let fuses = std::env::args().any(|argument| argument == "--fused");
    let mut totals = [[0.; 2]; 2];
    println!("{:<16}{:>30}{:>30}", "ms", "inference: burn, ours", "training: burn, ours");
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
            time(&x, &device, [&stock, &ours])
        });
        print(shape, times);
        for (total, time) in totals.as_flattened_mut().iter_mut().zip(times.as_flattened()) {
            *total += time * count.parse::<f64>().unwrap();
        }
    }
    print("all 53 layers", totals);
}

fn print(name: &str, times: [[f64; 2]; 2]) {
    let cells =
        times.map(|[stock, ours]| format!("{stock:>12.2}{ours:>10.2}{:>7.1}x", stock / ours));
    println!("{name:<16}{}", cells.concat());
}
