//! Inputs that are made against the way in which these kernels round.

use batchnorm_core::{Activation, Element, Layout, Op, View, ViewMut, bf16};

use crate::each_isa;
use crate::step::{Inputs, Masking, run};

/// Two values take turns, so that each lane's sum rounds the same way at every step. The pivot's
/// samples are as far off as passes unnoticed, and the first value is the mean, whose `y` shows the
/// mean's error times the scale.
#[test]
fn the_mean_stays_accurate_under_every_scale() {
    let (channels, len) = (150, 3584);
    let layout = Layout::channels_first(&[1, channels, len]).unwrap();
    let mean =
        |values: &[f32]| values.iter().map(|&it| f64::from(it)).sum::<f64>() / values.len() as f64;
    for (scale, deviations) in [(1f32, 1.6), (7.9, 0.45), (12.7, 1.6), (1e4, 1.6)] {
        let mut x = vec![0f32; layout.len()];
        for (channel, x) in x.chunks_mut(len).enumerate() {
            let [high, low] = [0.618_034, -0.414_214]
                .map(|step: f32| (step * (channel + 1) as f32).fract() + step.signum());
            x.as_chunks_mut().0.fill([high, low]);
            for sample in 1..=16 {
                let position = (f64::from(sample) * 0.618_033_988_749_895).fract() * len as f64;
                x[position as usize] = (high + low + deviations * (high - low)) / 2.0;
            }
            x[0] = mean(&x[1..]) as f32;
        }
        for native in each_isa() {
            let (mut y, scales) = (x.clone(), vec![scale; channels]);
            let op = Op::forward(
                View::new(&x, &layout).unwrap(),
                ViewMut::new(&mut y, &layout).unwrap(),
            );
            run(&native, op.scale(&scales)).unwrap();
            for (x, y) in x.chunks(len).zip(y.chunks(len)) {
                let deviation = f64::from(x[2] - x[1]) / 2.0;
                let error =
                    f64::from(y[0]) - f64::from(scale) * (f64::from(x[0]) - mean(x)) / deviation;
                assert!(
                    error.abs() <= 1e-5 * f64::from(scale),
                    "{error:e} under scale {scale} on {native:?}"
                );
            }
        }
    }
}

/// Such toy cases are what users check by hand.
#[test]
fn a_value_at_the_mean_of_a_small_batch_is_on_the_kink() {
    let layout = Layout::channels_first(&[3, 1]).unwrap();
    for (native, scale) in
        each_isa().flat_map(|native| [0.3, 0.7, 1.0].map(|it| (native.clone(), it)))
    {
        let inputs = Inputs {
            x: [2.0, 3.0, 4.0].map(bf16::from_f32).into(),
            residual: None,
            scale: vec![scale],
            shift: vec![0.0],
            ..Inputs::new(layout, layout, Activation::Relu)
        };
        assert_eq!(inputs.train(&native, Masking::None).unwrap().tensors[0][1], bf16::ZERO);
    }
}

#[test]
fn a_constant_f32_dy_gives_no_dx() {
    let layout = Layout::channels_first(&[1, 5, 4]).unwrap();
    let mut inputs = Inputs::<f32>::new(layout, layout, Activation::Identity);
    inputs.x = (0..20).map(|index| (index % 4) as f32).collect();
    inputs.dy.fill(0.7);
    for native in each_isa() {
        let [_, dx, _] = inputs.train(&native, Masking::None).unwrap().tensors;
        assert!(dx.iter().all(|dx| dx.to_f64().abs() < 1e-12), "{dx:?} on {native:?}");
    }
}

/// The samples are all tiny, so the channel is magnified, and then its one large value overflows.
#[test]
fn a_tiny_channel_with_an_outlier_is_right_through_f64() {
    for (native, dims) in each_isa().flat_map(|it| [(it.clone(), [64, 1, 1]), (it, [1, 1, 64])]) {
        let layout = Layout::channels_first(&dims).unwrap();
        let mut inputs = Inputs::<f32>::new(layout, layout, Activation::Identity);
        (inputs.x, inputs.scale, inputs.shift) = (vec![1e-12; 64], vec![1.0], vec![0.0]);
        inputs.x[0] = 1.0;
        let y = inputs.train(&native, Masking::None).unwrap().tensors[0][0];
        assert!((y - 7.934_675).abs() < 1e-4, "{y} for {dims:?} on {native:?}");
    }
}

#[test]
fn every_activation_but_the_leaky_one_vanishes_far_below_zero() {
    let layout = Layout::channels_first(&[1, 1, 4]).unwrap();
    let x = [-100.0, -1e20, -1e35, f32::MIN];
    let vanishes =
        |it: &Activation| !matches!(it, Activation::Identity | Activation::LeakyRelu { .. });
    for (native, activation) in
        each_isa().flat_map(|it| Activation::ALL.map(|and| (it.clone(), and)))
    {
        let mut y = x;
        let (from, to) = (View::new(&x, &layout).unwrap(), ViewMut::new(&mut y, &layout).unwrap());
        run(&native, Op::inference(from, to, &[0f32], &[1f32]).activation(activation)).unwrap();
        assert!(!vanishes(&activation) || y == [0.0; 4], "{activation} gives {y:?} on {native:?}");
    }
}
