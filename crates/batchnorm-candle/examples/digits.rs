//! Trains one small convolutional network twice from one seed: with candle's batch norm, and with
//! this one. It prints both loss curves and the time of a step.
//!
//! ```text
//! cargo run --release --package batchnorm-candle --example digits
//! ```
//!
//! The data are the 1,797 8×8 images of E. Alpaydin and C. Kaynak's *Optical Recognition of
//! Handwritten Digits* (UCI Machine Learning Repository, CC BY 4.0), as the smartcore crate ships them.

use std::time::{Duration, Instant};

use candle_core::{D, DType, Device, Module, ModuleT, Result, Tensor, Var};
use candle_nn::{BatchNormConfig, Conv2d, Conv2dConfig, Linear, Optimizer, SGD};
use candle_nn::{VarBuilder, VarMap};
use indicatif::{ProgressBar, ProgressIterator};

const SEED: u64 = 1;
const EPOCHS: usize = 8;
const BATCH: usize = 100;
/// The images after these are kept for testing.
const TRAINING_IMAGES: usize = 1500;
const WIDTHS: [usize; 3] = [1, 16, 32];
const LEARNING_RATE: f64 = 0.05;

/// `batchnorm_candle::batch_norm` or `candle_nn::batch_norm`.
type MakeNorm<Norm> = fn(usize, BatchNormConfig, VarBuilder) -> Result<Norm>;

struct Network<Norm> {
    blocks: Vec<(Conv2d, Norm)>,
    head: Linear,
}

impl<Norm> Network<Norm> {
    /// Returns the network and its variables.
    fn new(make_norm: MakeNorm<Norm>) -> Result<(Self, Vec<Var>)> {
        // candle's own generator cannot be seeded on the CPU.
        let (mut random, mut variables) = (fastrand::Rng::with_seed(SEED), Vec::new());
        let mut weights = |dims: &[usize]| -> Result<Tensor> {
            let inputs: usize = dims[1..].iter().product();
            let draw = |_| (2.0 * random.f32() - 1.0) / (inputs as f32).sqrt();
            let values = (0..dims[0] * inputs).map(draw).collect();
            let variable = Var::from_vec(values, dims, &Device::Cpu)?;
            variables.push(variable.clone());
            Ok(variable.into_inner())
        };
        let norms = VarMap::new();
        let builder = VarBuilder::from_varmap(&norms, DType::F32, &Device::Cpu);
        let mut blocks = Vec::new();
        for (index, &[inputs, outputs]) in WIDTHS.array_windows().enumerate() {
            let config = Conv2dConfig { padding: 1, ..Default::default() };
            let convolution = Conv2d::new(weights(&[outputs, inputs, 3, 3])?, None, config);
            blocks.push((convolution, make_norm(outputs, Default::default(), builder.pp(index))?));
        }
        let head = Linear::new(weights(&[10, WIDTHS[2] * 8 * 8])?, None);
        Ok((Self { blocks, head }, [variables, norms.all_vars()].concat()))
    }
}

impl<Norm: ModuleT> ModuleT for Network<Norm> {
    fn forward_t(&self, images: &Tensor, train: bool) -> Result<Tensor> {
        let mut x = images.clone();
        for (convolution, norm) in &self.blocks {
            x = x.apply(convolution)?.apply_t(norm, train)?.relu()?;
        }
        self.head.forward(&x.flatten_from(1)?)
    }
}

struct Outcome {
    /// The mean over each epoch.
    losses: Vec<f32>,
    /// The median.
    step: Duration,
    accuracy: f32,
}

fn train<Norm: ModuleT>(
    make_norm: MakeNorm<Norm>,
    images: &Tensor,
    labels: &Tensor,
) -> Result<Outcome> {
    let (network, variables) = Network::new(make_norm)?;
    let mut optimizer = SGD::new(variables, LEARNING_RATE)?;
    let batches = TRAINING_IMAGES / BATCH;
    let (mut losses, mut times) = (vec![0.0; EPOCHS], Vec::new());
    let bar = ProgressBar::new((EPOCHS * batches) as u64);
    for step in (0..EPOCHS * batches).progress_with(bar) {
        let batch = |all: &Tensor| all.narrow(0, step % batches * BATCH, BATCH);
        let start = Instant::now();
        let logits = network.forward_t(&batch(images)?, true)?;
        let loss = candle_nn::loss::cross_entropy(&logits, &batch(labels)?)?;
        optimizer.backward_step(&loss)?;
        times.push(start.elapsed());
        losses[step / batches] += loss.to_scalar::<f32>()? / batches as f32;
    }
    times.sort();

    let rest = |all: &Tensor| all.narrow(0, TRAINING_IMAGES, all.dim(0)? - TRAINING_IMAGES);
    let guesses = network.forward_t(&rest(images)?, false)?.argmax(D::Minus1)?;
    let accuracy = guesses.eq(&rest(labels)?)?.to_dtype(DType::F32)?.mean_all()?.to_scalar()?;
    Ok(Outcome { losses, step: times[times.len() / 2], accuracy })
}

fn main() -> Result<()> {
    let digits = smartcore::dataset::digits::load_dataset();
    let images = (Tensor::from_vec(digits.data, ((), 1, 8, 8), &Device::Cpu)? / 16.0)?;
    let labels = Tensor::new(digits.target, &Device::Cpu)?.to_dtype(DType::U32)?;

    let stock = train(candle_nn::batch_norm, &images, &labels)?;
    let ours = train(batchnorm_candle::batch_norm, &images, &labels)?;

    println!("{:16}{:>12}{:>18}", "", "candle_nn", "batchnorm_candle");
    for (epoch, (stock, ours)) in (1..).zip(stock.losses.iter().zip(&ours.losses)) {
        println!("loss, epoch {epoch:<4}{stock:>12.5}{ours:>18.5}");
    }
    println!("{:16}{:>12.3}{:>18.3}", "test accuracy", stock.accuracy, ours.accuracy);
    println!("{:16}{:>12.1?}{:>18.1?}", "step", stock.step, ours.step);
    Ok(())
}
