//! Lanes that do not count: those that a mask or lengths leave out, and those past an odd plane.

use batchnorm::backend::Arg;
use batchnorm::gpu::{Cuda, Gpu};
use batchnorm::{Activation, Element, Layout, Op, Running, View, ViewMut, bf16, f16};

use crate::layer::{Layer, Valid, layouts};
use crate::{in_teams, on_gpu};

fn masked<T: Element>(gpu: &'static Gpu, activation: Activation) {
    let shapes: [&[usize]; 4] = [&[3, 8, 200], &[5, 3, 2, 7], &[4, 16, 3, 8], &[2, 5, 301]];
    let all =
        shapes.into_iter().flat_map(layouts).chain([Layout::blocked(&[3, 11, 9], 8).unwrap()]);
    for (index, layout) in all.enumerate() {
        let (dims, count) = (layout.dims(), layout.values_per_channel());
        let line = dims[dims.len() - 1] as u64;
        let valids = [
            Valid::Mask((0..count).map(|it| [0, 1, 255, 0, 1][it * it % 7 % 5]).collect()),
            Valid::Mask((0..count).map(|it| u8::from((9..12).contains(&it))).collect()),
            Valid::Lengths([line - 2, 0, line, 1, 3][..dims[0]].to_vec()),
        ];
        for (kind, valid) in valids.into_iter().enumerate() {
            let mut layer =
                Layer::<T> { valid, ..Layer::ordinary(layout, activation).with_residual() };
            // One channel block has to run in f64.
            layer.change(Arg::X, 0, |_, x| {
                x * if kind == 0 && size_of::<T>() > 2 { 1e25 } else { 1.0 }
            });
            let left_out = Vec::from_iter((0..count).map(|it| !layer.is_valid(it)));
            for (arg, channel) in
                (0..layout.channels()).flat_map(|it| [(Arg::X, it), (Arg::Dy, it)])
            {
                layer.change(arg, channel, |at, value| if left_out[at] { f64::NAN } else { value });
            }
            layer.train(gpu, if (index + kind) % 2 == 0 { Cuda::new() } else { in_teams(|_| {}) });
        }
    }
}

#[test]
fn masks_and_lengths_leave_out_even_nan() {
    on_gpu(|_, gpu| {
        masked::<f32>(gpu, Activation::Silu);
        masked::<bf16>(gpu, Activation::Relu);
        masked::<f64>(gpu, Activation::Identity);
    });
}

#[test]
fn the_running_statistics_count_valid_values_and_batches_that_have_any() {
    on_gpu(|_, gpu| {
        let layout = Layout::channels_first(&[2, 1, 3]).unwrap();
        let x = gpu.upload(&[1f32, 2., 3., 4., f32::NAN, f32::NAN]).unwrap();
        let [mut y, mut mean, mut variance] = [6, 1, 1].map(|it| gpu.zeros::<f32>(it).unwrap());
        let mut batches = gpu.zeros::<u64>(1).unwrap();
        // The host cannot see a length that is too long, so it stands for the whole axis.
        for lengths in [[u64::MAX, 1], [0, 0]].map(|it| gpu.upload(&it).unwrap()) {
            let op = Op::forward(
                View::new(&x, &layout).unwrap(),
                ViewMut::new(&mut y, &layout).unwrap(),
            );
            let running = Running::new(&mut mean, &mut variance).batches(&mut batches);
            batchnorm::run(op.lengths(&lengths).update(running)).unwrap();
            assert_eq!([&mean, &variance].map(|it| it.to_vec().unwrap()[0]), [0.25, 1. / 6.]);
            assert_eq!(batches.to_vec().unwrap(), [1]);
        }
        assert_eq!(y.to_vec().unwrap(), [0.; 6]);
    });
}

fn ragged<T: Element>(gpu: &'static Gpu, activation: Activation) {
    for dims in [[2, 4, 35, 35], [1, 8, 17, 17], [8, 3, 1, 1031]] {
        let layout = Layout::channels_first(&dims).unwrap();
        let mut layer = Layer::<T>::ordinary(layout, activation).with_residual();
        // Neither may leak into the neighbours that share its vectors.
        layer.change(Arg::X, 0, |_, x| x * if T::DTYPE == f16::DTYPE { 1e3 } else { 1e25 });
        layer.change(Arg::Dy, 2, |_, _| f64::NAN);
        for backend in [Cuda::new(), in_teams(|_| {})] {
            let kernels = layer.train(gpu, backend).kernels;
            assert!(kernels.iter().all(|it| it.contains("ragged vectors")), "{kernels:?}");
        }
    }
}

#[test]
fn long_odd_planes_move_as_vectors() {
    on_gpu(|_, gpu| {
        ragged::<f32>(gpu, Activation::Relu);
        ragged::<bf16>(gpu, Activation::Relu6);
        ragged::<f16>(gpu, Activation::Mish);
        ragged::<f64>(gpu, Activation::LeakyRelu { slope: 0.1 });
    });
}
