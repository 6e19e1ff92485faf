//! The layer does what burn's does.

mod agreement;
mod network;
mod storage;

use burn::module::{Param, RunningState};
use burn::nn;
use burn::tensor::{DType, Device, Tensor, TensorData};

/// Values that look random and are the same on every run, from -2 to 2.
fn noise<const D: usize>(dims: [usize; D], seed: u64, device: &Device) -> Tensor<D> {
    let next =
        |state: &u64| Some(state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(seed << 1 | 1));
    let states = std::iter::successors(Some(seed), next).skip(3).take(dims.iter().product());
    let values: Vec<_> = states.map(|state| (state >> 40) as f32 / (1 << 22) as f32 - 2.).collect();
    Tensor::from_data(TensorData::new(values, dims), device)
}

/// burn's layer, with options and values that are none of the defaults.
fn stock(channels: usize, dtype: DType, device: &Device) -> nn::BatchNorm {
    let array = |seed| noise([channels], seed, device).cast(dtype);
    nn::BatchNorm {
        gamma: Param::from_tensor(array(1)),
        beta: Param::from_tensor(array(2)),
        running_mean: RunningState::new(array(3)),
        running_var: RunningState::new(array(4).abs() + 0.5),
        ..nn::BatchNormConfig::new(channels).with_epsilon(1e-3).with_momentum(0.25).init(device)
    }
}

fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f64> {
    tensor.into_data().iter().collect()
}

#[track_caller]
fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64, what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    let bound = tolerance * expected.iter().fold(1., |most: f64, value| most.max(value.abs()));
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!((actual - expected).abs() <= bound, "{what}[{index}]: {actual}, not {expected}");
    }
}
