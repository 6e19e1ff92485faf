//! What a Rust program needs without a framework: arrays, checkpoints and folding.

mod arrays;
mod checkpoint;
mod fold;
mod foreign;
mod writing;

use batchnorm::{BatchNorm, Param, RunningStatistics};

/// A layer in which every number differs. Those of up to 4 channels are exact in 8-bit floats.
fn trained_layer<P: Param>(channels: usize) -> BatchNorm<P> {
    let ramp = |first: f64, step: f64| -> Vec<P> {
        (0..channels).map(|channel| P::from_f64(first + step * channel as f64)).collect()
    };
    let mut layer = BatchNorm::new(channels).unwrap();
    (layer.scale, layer.shift) = (Some(ramp(-0.75, 0.5)), Some(ramp(-1.0, -1.0)));
    let (mean, variance) = (ramp(4.0, 1.0), ramp(0.125, 0.375));
    layer.running = Some(RunningStatistics { mean, variance, batches: 12 });
    layer
}
