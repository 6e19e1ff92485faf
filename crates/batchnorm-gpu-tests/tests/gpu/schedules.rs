//! The pipeline over many channel blocks, and grids that do not fit.

use batchnorm::backend::Arg;
use batchnorm::gpu::{Cuda, Gpu};
use batchnorm::{Activation, Element, Layout, bf16};
use batchnorm_gpu_tests::{Machine, in_green_context, skip, trace};

use crate::layer::{Layer, layouts};
use crate::{in_teams, on_gpu, pipelined_in_teams};

/// Every way to exchange sums, with all rows kept, some, and none.
fn pipelines() -> [Cuda; 4] {
    [
        pipelined_in_teams(|_| {}),
        pipelined_in_teams(|it| (it.most_messages, it.shared_bytes) = (0, 60 << 10)),
        pipelined_in_teams(|it| it.shared_bytes = 0),
        pipelined_in_teams(|it| (it.exchange, it.cooperation) = (0.0, f64::INFINITY)),
    ]
}

fn check_pipelines<T: Element>(gpu: &'static Gpu, layer: &Layer<T>) {
    for backend in pipelines() {
        let outcome = layer.train(gpu, backend);
        assert!(
            outcome.kernels.iter().all(|it| it.starts_with("pipeline")),
            "{:?}",
            outcome.kernels
        );
        // The emulator goes on to other orders of threads and of copies.
        assert!(outcome == layer.train(gpu, backend), "{:?}", outcome.kernels);
    }
}

#[test]
fn the_pipeline_turns_over_many_channel_blocks() {
    on_gpu(|_, gpu| {
        let planar = Layout::channels_first(&[5, 7, 10_400]).unwrap();
        let interleaved = Layout::channels_last(&[1, 192, 2_701]).unwrap();
        check_pipelines(gpu, &Layer::<f32>::ordinary(planar, Activation::Relu).with_residual());
        check_pipelines(
            gpu,
            &Layer::<bf16>::ordinary(interleaved, Activation::Relu).with_residual(),
        );
    });
}

/// The first, two in a row, and the last of a team's channel blocks each fail a check.
#[test]
fn the_general_kernel_redoes_a_channel_block_that_fails_a_check() {
    on_gpu(|_, gpu| {
        for layout in [layouts(&[2, 7, 2_400])[0], layouts(&[3, 7 * 32, 101])[1]] {
            let (leaky, stride) = (Activation::LeakyRelu { slope: 0.2 }, layout.channels() / 7);
            let mut layer = Layer::<f32>::ordinary(layout, leaky);
            layer.change(Arg::X, 0, |_, x| x * 1e30);
            layer.change(Arg::X, 3 * stride, |at, x| if at == 5 { f64::NAN } else { x });
            layer.change(Arg::Dy, 4 * stride, |_, dy| dy * 1e-40);
            layer.change(Arg::X, 6 * stride, |at, _| 1e6 + [0.0, 0.0625][usize::from(at % 9 == 0)]);
            layer.change(Arg::Dy, 6 * stride, |_, dy| dy * 1e36);
            check_pipelines(gpu, &layer);
        }
    });
}

/// The stamp on a message comes round again after 255 exchanges.
#[test]
fn messages_outlast_their_stamps() {
    on_gpu(|machine, gpu| {
        if machine == Machine::Real {
            return skip("only on the emulator does one team get all of these channels");
        }
        let layer = Layer::<f32>::ordinary(
            Layout::channels_first(&[1, 260, 4_100]).unwrap(),
            Activation::Identity,
        );
        let outcome = layer.train(gpu, pipelined_in_teams(|_| {}));
        assert!(outcome.kernels[0].contains("1 teams of 3"), "{:?}", outcome.kernels);
    });
}

#[test]
fn a_call_stays_in_a_green_context_and_its_grid_shrinks_until_it_runs() {
    on_gpu(|machine, gpu| {
        if machine == Machine::Real {
            return skip("only the emulator can take multiprocessors away");
        }
        let backends = [in_teams(|_| {}), pipelined_in_teams(|_| {})];
        for (backend, layout) in backends.into_iter().zip(layouts(&[4, 4, 3_000])) {
            let layer = Layer::<f32>::ordinary(layout, Activation::Relu);
            let launches = |multiprocessors| {
                let train =
                    || in_green_context(multiprocessors, || drop(layer.train(gpu, backend)));
                let calls = trace(train).calls;
                ["cuLaunchCooperativeKernel", "cuLaunchKernel"]
                    .map(|name| calls.iter().filter(|&&it| it == name).count())
            };
            assert_eq!(launches(5), [2, 0]);
            assert!(launches(2)[0] > 2);
            assert_eq!(launches(0)[1], 2);
        }
    });
}
