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
use indicatif::ProgressIterator;

const SEED: u64 = 1;
const EPOCHS: usize = 8;
const BATCH: usize = 100;
/// The images after so many batches are kept for testing.
const BATCHES: usize = 15;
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

/// Images and their labels.
struct Digits(Tensor, Tensor);

impl Digits {
    fn part(&self, start: usize, len: usize) -> Result<Self> {
        Ok(Self(self.0.narrow(0, start, len)?, self.1.narrow(0, start, len)?))
    }
}

struct Trainer<Norm> {
    network: Network<Norm>,
    optimizer: SGD,
    losses: Vec<f32>,
    times: Vec<Duration>,
}

impl<Norm: ModuleT> Trainer<Norm> {
    fn new(make_norm: MakeNorm<Norm>) -> Result<Self> {
        let (network, variables) = Network::new(make_norm)?;
        let optimizer = SGD::new(variables, LEARNING_RATE)?;
        Ok(Self { network, optimizer, losses: Vec::new(), times: Vec::new() })
    }

    fn step(&mut self, Digits(images, labels): &Digits) -> Result<()> {
        let start = Instant::now();
        let loss = candle_nn::loss::cross_entropy(&self.network.forward_t(images, true)?, labels)?;
        self.optimizer.backward_step(&loss)?;
        self.times.push(start.elapsed());
        self.losses.push(loss.to_scalar()?);
        Ok(())
    }

    fn mean_loss(&self, epoch: usize) -> f32 {
        self.losses[epoch * BATCHES..][..BATCHES].iter().sum::<f32>() / BATCHES as f32
    }

    fn median_step(&mut self) -> Duration {
        self.times.sort();
        self.times[self.times.len() / 2]
    }

    fn accuracy(&self, Digits(images, labels): &Digits) -> Result<f32> {
        let guesses = self.network.forward_t(images, false)?.argmax(D::Minus1)?;
        guesses.eq(labels)?.to_dtype(DType::F32)?.mean_all()?.to_scalar()
    }
}

fn main() -> Result<()> {
    let digits = smartcore::dataset::digits::load_dataset();
    let images = (Tensor::from_vec(digits.data, ((), 1, 8, 8), &Device::Cpu)? / 16.0)?;
    let labels = Tensor::new(digits.target, &Device::Cpu)?.to_dtype(DType::U32)?;
    let all = Digits(images, labels);
    let test = all.part(BATCHES * BATCH, digits.num_samples - BATCHES * BATCH)?;

    let mut stock = Trainer::new(candle_nn::batch_norm)?;
    let mut ours = Trainer::new(batchnorm_candle::batch_norm)?;
    // They take turns, so that both meet the allocator in the same state.
    for step in (0..EPOCHS * BATCHES).progress() {
        let batch = all.part(step % BATCHES * BATCH, BATCH)?;
        stock.step(&batch)?;
        ours.step(&batch)?;
    }

    println!("{:16}{:>12}{:>18}", "", "candle_nn", "batchnorm_candle");
    for epoch in 0..EPOCHS {
        let (stock, ours) = (stock.mean_loss(epoch), ours.mean_loss(epoch));
        println!("loss, epoch {:<4}{stock:>12.5}{ours:>18.5}", epoch + 1);
    }
    println!(
        "{:16}{:>12.3}{:>18.3}",
        "test accuracy",
        stock.accuracy(&test)?,
        ours.accuracy(&test)?
    );
    println!("{:16}{:>12.1?}{:>18.1?}", "step", stock.median_step(), ours.median_step());
    Ok(())
}
