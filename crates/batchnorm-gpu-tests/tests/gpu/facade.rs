//! Choosing a backend and a GPU, and what goes wrong in doing so.

use batchnorm::gpu::Gpu;
use batchnorm::{Arg, Context, Device, Error, Invalid, Layout, Op, Reason, Stream, View, ViewMut};
use batchnorm_gpu_tests::skip;
use cudarc::driver::result::ctx;

use crate::on_gpu;
use crate::step::{Step, contexts};

#[test]
fn cudnn_is_asked_first_and_our_kernels_take_the_rest() {
    on_gpu(|_, gpu| {
        let (context, layout) =
            (Context::builder().build().unwrap(), Layout::channels_first(&[2, 1]).unwrap());
        let (x, mut y) = (gpu.upload(&[1f32, 3.]).unwrap(), gpu.zeros::<f32>(2).unwrap());
        let two = gpu.upload(&[2f32]).unwrap();
        for (epsilon, backend, expected) in
            [(3.0, "cudnn", [1., 3.]), (0.0, "cuda", [0., 4.]), (1e-50, "cuda", [0., 4.])]
        {
            let op = Op::forward(
                View::new(&x, &layout).unwrap(),
                ViewMut::new(&mut y, &layout).unwrap(),
            );
            let op = op.scale(&two).shift(&two).epsilon(epsilon);
            assert_eq!(context.plan(&op).unwrap().backend(), backend);
            context.run(op).unwrap();
            let close = |(y, expected): (&f32, f32)| (y - expected).abs() < 1e-5;
            assert!(y.to_vec().unwrap().iter().zip(expected).all(close));
        }
        let versions = context.backends().into_iter().filter(|it| it.name.starts_with("cud"));
        assert_eq!(versions.map(|it| println!("{}", it.version.unwrap())).count(), 2);
    });
}

#[test]
fn host_memory_in_a_gpu_call_is_an_error_and_a_mask_is_refused() {
    on_gpu(|_, gpu| {
        let layout = Layout::channels_first(&[2, 1]).unwrap();
        let (x, mut y) = (gpu.upload(&[1f32, 3.]).unwrap(), gpu.zeros::<f32>(2).unwrap());
        let x = View::new(&x, &layout).unwrap();
        let outcome =
            batchnorm::run(Op::forward(x, ViewMut::new(&mut y, &layout).unwrap()).scale(&[1f32]));
        let (expected, actual) = (gpu.device(), Device::Host);
        assert_eq!(outcome, Err(Invalid::Device { arg: Arg::Scale, expected, actual }.into()));

        let mask = gpu.upload(&[1u8, 1]).unwrap();
        let outcome =
            batchnorm::run(Op::forward(x, ViewMut::new(&mut y, &layout).unwrap()).mask(&mask));
        assert!(outcome.unwrap_err().to_string().contains("cuda cannot take mask"));
        assert_eq!(y.to_vec().unwrap(), [0., 0.]);
    });
}

#[test]
fn a_second_gpu_runs_its_own_calls_and_leaves_the_current_context_alone() {
    on_gpu(|_, first| {
        let Ok(second) = Gpu::new(1) else { return skip("there is one GPU") };
        let _current = first.enter().unwrap();
        let before = ctx::get_current().unwrap();
        for context in contexts() {
            let [expected, actual] = [first, second].map(|gpu| {
                let mut step = Step::new(gpu, 1);
                step.run(&context, Stream::default()).unwrap();
                step.y()
            });
            // Not the gradients: unfused, the sum is rounded, and may fall on the ReLU's other side.
            let close = |(a, b): (&f32, f32)| (a - b).abs() <= 1e-2 * (1.0 + b.abs());
            assert!(actual.iter().zip(expected).all(close));
        }
        assert_eq!(ctx::get_current().unwrap(), before);

        let layout = Layout::channels_first(&[2, 1]).unwrap();
        let (x, mut y) = (first.zeros::<f32>(2).unwrap(), second.zeros::<f32>(2).unwrap());
        let op =
            Op::forward(View::new(&x, &layout).unwrap(), ViewMut::new(&mut y, &layout).unwrap());
        let (expected, actual) = (first.device(), second.device());
        assert_eq!(
            batchnorm::run(op),
            Err(Invalid::Device { arg: Arg::Y, expected, actual }.into())
        );
    });
}

#[test]
fn absent_gpus_and_memory_are_typed_errors() {
    on_gpu(|_, gpu| {
        let Err(Reason::Unavailable(why)) = Gpu::of(Device::Cuda(999)) else {
            panic!("it is there")
        };
        assert!(why.contains("no cuda:999"), "{why}");
        assert_eq!(gpu.zeros::<f32>(1 << 50).unwrap_err(), Error::OutOfMemory { bytes: 4 << 50 });
        assert!(gpu.upload::<f64>(&[]).unwrap().to_vec().unwrap().is_empty());
    });
}
