//! What pretrained networks produce takes no slow path: no second sweep, and none in f64. Either
//! would load the tensors more often than ordinary data does.

use batchnorm::backend::Arg;
use batchnorm::gpu::{Cuda, Gpu};
use batchnorm::{Activation, Element, Layout, Op, View, ViewMut, bf16};
use batchnorm_gpu_tests::{Machine, skip, trace};

use crate::layer::{Layer, layouts};
use crate::on_gpu;

const DIMS: [usize; 4] = [4, 32, 12, 12];

type Change<T> = fn(&mut Layer<T>, usize);

/// A spike at about one position in `period`, which differ from channel to channel.
fn is_spike(channel: usize, position: usize, period: u64) -> bool {
    let mixed = ((position + 1000 * channel) as u64).wrapping_mul(0x2545_f491_4f6c_dd1d);
    mixed.swap_bytes().is_multiple_of(period)
}

fn real_channels<T: Element<Param = f32>>() -> [(&'static str, Change<T>); 9] {
    [
        ("large scales", |it, channel| it.scale[channel] = [3.5, 12.7, -200., 1e4][channel % 4]),
        ("vanishing scales", |it, channel| {
            it.scale[channel] = [0., 1e-8, 1e-20, 1e-36][channel % 4]
        }),
        ("dead channels", |it, channel| it.change(Arg::X, channel, |_, _| 0.0)),
        ("constant channels", |it, channel| {
            it.change(Arg::X, channel, |_, _| 0.3 + channel as f64)
        }),
        ("nearly dead channels", |it, channel| {
            let size = [1e-8, 1e-18, 1e-25, 1e-33][channel % 4];
            it.change(Arg::X, channel, |_, x| x * size);
            it.change(Arg::Dy, channel, |_, dy| dy * 1e-20);
        }),
        ("inputs behind a ReLU", |it, channel| {
            it.change(Arg::X, channel, |_, x| (x - 0.5).max(0.0))
        }),
        ("sparse inputs", |it, channel| {
            let keep = |position| is_spike(channel, position, [50, 250][channel % 2]);
            it.change(Arg::X, channel, |position, x| if keep(position) { x.abs() } else { 0.0 });
        }),
        ("tiny gradients", |it, channel| {
            it.change(Arg::Dy, channel, |_, dy| dy * [1e-8, 1e-20, 1e-30][channel % 3]);
        }),
        ("no gradients", |it, channel| it.change(Arg::Dy, channel, |_, _| 0.0)),
    ]
}

/// The loads of a training step, and of the first step of a synchronised one.
fn loads<T: Element>(gpu: &'static Gpu, backend: Cuda, layer: &Layer<T>) -> [u64; 2] {
    let x = gpu.upload(&layer.x).unwrap();
    let mut moments = gpu.zeros::<f64>(4 * layer.layout.channels()).unwrap();
    let measure = Op::moments(View::new(&x, &layer.layout).unwrap(), &mut moments);
    [trace(|| drop(layer.train(gpu, backend))), trace(|| batchnorm::run(measure).unwrap())]
        .map(|it| it.loads)
}

fn check<T: Element<Param = f32>>(gpu: &'static Gpu, backend: Cuda, layout: Layout) {
    let ordinary = Layer::<T>::ordinary(layout, Activation::Relu);
    let expected = loads(gpu, backend, &ordinary);
    for (name, change) in real_channels() {
        let mut layer = ordinary.clone();
        (0..layout.channels()).for_each(|channel| change(&mut layer, channel));
        assert_eq!(loads(gpu, backend, &layer), expected, "{name}: {} {layout}", T::DTYPE);
    }
    // The count does show a slow path.
    let mut layer = ordinary;
    layer.change(Arg::X, 3, |_, x| x * 1e30);
    assert!(loads(gpu, backend, &layer).iter().zip(expected).all(|(&slow, usual)| slow > usual));
}

#[test]
fn real_channels_take_no_slow_path() {
    on_gpu(|machine, gpu| {
        if machine == Machine::Real {
            return skip("only the emulator counts loads");
        }
        let [first, last] = layouts(&DIMS);
        for backend in [Cuda::new(), Cuda::new().pipelined()] {
            check::<f32>(gpu, backend, first);
            check::<bf16>(gpu, backend, last);
        }
    });
}

/// Their squares vanish in f32, and all the samples are zeros, but the channel is not dead.
#[test]
fn a_few_tiny_values_among_zeros_have_their_variance() {
    on_gpu(|_, gpu| {
        let (layout, mut x) = (Layout::channels_first(&[1, 1, 1024]).unwrap(), [0f32; 1024]);
        x[..2].copy_from_slice(&[1e-37, -1e-37]);
        let (x, mut y) = (gpu.upload(&x).unwrap(), gpu.zeros::<f32>(1024).unwrap());
        let op =
            Op::forward(View::new(&x, &layout).unwrap(), ViewMut::new(&mut y, &layout).unwrap());
        batchnorm::run(op.epsilon(0.0)).unwrap();
        assert!((y.to_vec().unwrap()[0] - 512f32.sqrt()).abs() < 1e-4);
    });
}

/// PyTorch gives 1 / sqrt(-6e-6 + 1e-5), and NaN once the sum is negative.
#[test]
fn a_slightly_negative_variance_gives_pytorchs_results() {
    on_gpu(|_, gpu| {
        let layout = Layout::channels_first(&[1, 2]).unwrap();
        let [ones, mean, variance] =
            [[1f32, 1.], [0., 0.], [-6e-6, -2e-5]].map(|it| gpu.upload(&it).unwrap());
        let [mut y, mut dx, mut dscale] = [(); 3].map(|()| gpu.zeros::<f32>(2).unwrap());
        let x = View::new(&ones, &layout).unwrap();
        batchnorm::run(Op::inference(x, ViewMut::new(&mut y, &layout).unwrap(), &mean, &variance))
            .unwrap();
        let backward = Op::frozen_backward(x, x, &mean, &variance).dscale(&mut dscale);
        batchnorm::run(backward.dx(ViewMut::new(&mut dx, &layout).unwrap())).unwrap();
        for values in [y, dx, dscale].map(|it| it.to_vec().unwrap()) {
            assert!((values[0] - 500.0).abs() < 1e-3 && values[1].is_nan(), "{values:?}");
        }
    });
}
