//! Takes a photograph's activations through the first batch norm and ReLU of a ResNet-18: inference,
//! a training forward and a backward. It times each, and fails unless the results match PyTorch's.
//!
//!     cargo run --release --example quickstart
//!
//! `README.md` beside this file credits the data.

use std::error::Error;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use batchnorm::{Activation, BatchNorm, Layout, Op, RunningStatistics, Saved, Tensor, View};
use safetensors::{SafeTensorError, SafeTensors};

/// The copies of the fixture's one sample that PyTorch was given.
const BATCH: usize = 32;

/// The largest difference from PyTorch, as a fraction of a result's largest value. It has room for
/// the rounding of both sides' f32 sums.
const TOLERANCE: f32 = 1e-4;

fn main() -> ExitCode {
    let Err(error) = quickstart() else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn quickstart() -> Result<(), Box<dyn Error>> {
    let fixture = SafeTensors::deserialize(include_bytes!("resnet18.safetensors"))?;
    let load = |name| -> Result<Vec<f32>, SafeTensorError> {
        let words = fixture.tensor(name)?.data().as_chunks().0;
        Ok(words.iter().copied().map(f32::from_le_bytes).collect())
    };
    let dims = [&[BATCH], &fixture.tensor("x")?.shape()[1..]].concat();
    let layout = Layout::channels_first(&dims)?;
    // The loss is Σ y² / 2, whose gradient is y.
    let (x, dy) = (load("x")?.repeat(BATCH), load("y")?.repeat(BATCH));
    let (x, dy) = (View::new(&x, &layout)?, View::new(&dy, &layout)?);

    let mut layer = BatchNorm::new(layout.channels())?;
    layer.activation = Activation::Relu;
    (layer.scale, layer.shift) = (Some(load("weight")?), Some(load("bias")?));
    let (mean, variance) = (load("running_mean")?, load("running_var")?);
    let pretrained = Some(RunningStatistics { mean, variance, batches: 0 });
    layer.running.clone_from(&pretrained);

    println!("ResNet-18's bn1 and ReLU on f32 {dims:?}");
    let tensor_bytes = layout.len() * size_of::<f32>();
    let mut agrees = true;
    let mut compare = |name, ours: &[f32]| -> Result<(), SafeTensorError> {
        let error = relative_error(ours, &load(name)?);
        println!("  {name:<18} differs from PyTorch by {error:.1e}");
        agrees &= error <= TOLERANCE;
        Ok(())
    };

    let mut y = Tensor::<f32>::zeros_like(&layout)?;
    time(2 * tensor_bytes, |run| run(layer.infer_op(x, y.view_mut())))?;
    compare("inference", &y)?;

    let mut saved = Saved::new();
    time(2 * tensor_bytes, |run| {
        layer.running.clone_from(&pretrained);
        run(layer.train_op(x, y.view_mut()).save(&mut saved))
    })?;
    let running = layer.running.as_ref().expect("the layer was given running statistics");
    compare("y", &y)?;
    compare("updated_mean", &running.mean)?;
    compare("updated_variance", &running.variance)?;

    let mut dx = Tensor::<f32>::zeros_like(&layout)?;
    let (mut dscale, mut dshift) = (vec![0f32; layout.channels()], vec![0f32; layout.channels()]);
    time(3 * tensor_bytes, |run| {
        let op = layer.backward_op(x, dy, &saved).output(y.view());
        run(op.dx(dx.view_mut()).dscale(&mut dscale).dshift(&mut dshift))
    })?;
    compare("dx", &dx)?;
    compare("dscale", &dscale)?;
    compare("dshift", &dshift)?;

    if !agrees {
        return Err(format!("a result differs from PyTorch by more than {TOLERANCE:e}").into());
    }
    println!("\nAll results agree with PyTorch within {TOLERANCE:e} of their largest value.");
    Ok(())
}

type Runner<'a> = &'a mut dyn FnMut(Op) -> batchnorm::Result<()>;

/// Prints what runs the op that `call` makes, and its median time. `bytes` is the least that it must
/// read and write.
fn time(
    bytes: usize,
    mut call: impl FnMut(Runner) -> batchnorm::Result<()>,
) -> batchnorm::Result<()> {
    call(&mut |op| {
        let plan = batchnorm::plan(&op)?;
        print!("\n{} on {} ({}): ", plan.problem().pass(), plan.backend(), plan.kernel());
        Ok(())
    })?;
    let mut times: Vec<Duration> = Vec::new();
    for _ in 0..51 {
        let start = Instant::now();
        call(&mut batchnorm::run)?;
        times.push(start.elapsed());
    }
    times.sort();
    let median = times[times.len() / 2];
    println!("{} µs, {:.1} GB/s", median.as_micros(), bytes as f64 / median.as_secs_f64() / 1e9);
    Ok(())
}

/// The largest difference over PyTorch's largest value. Its results repeat for each sample.
fn relative_error(ours: &[f32], pytorch: &[f32]) -> f32 {
    let differences = ours.iter().zip(pytorch.iter().cycle()).map(|(ours, theirs)| ours - theirs);
    largest(differences) / largest(pytorch.iter().copied())
}

/// The largest magnitude. In the total order a NaN is the largest of all, so none is overlooked.
fn largest(values: impl Iterator<Item = f32>) -> f32 {
    values.map(f32::abs).max_by(f32::total_cmp).unwrap_or(f32::NAN)
}
