//! Choosing a backend and a GPU, and what goes wrong in doing so.

use batchnorm::backend::Arg;
use batchnorm::gpu::Gpu;
use batchnorm::{
    Buffer, Context, DType, Device, Error, Invalid, Layout, Op, Reason, Stream, View, ViewMut,
};
use batchnorm_gpu_tests::{Machine, skip, trace};
use cudarc::driver::result::ctx;

use crate::on_gpu;
use crate::step::{Step, contexts};

#[test]
fn our_kernels_come_first_and_take_what_a_preferred_cudnn_refuses_but_not_a_named_one() {
    on_gpu(|_, gpu| {
        let layout = Layout::channels_first(&[2, 1]).unwrap();
        let (x, mut y) = (gpu.upload(&[0f32, 1., 3.]).unwrap(), gpu.zeros::<f32>(2).unwrap());
        let two = gpu.upload(&[2f32]).unwrap();
        // SAFETY: these are the buffer's last two values.
        let unaligned = unsafe {
            Buffer::from_raw_parts(x.address().add(1).cast(), 2, DType::F32, gpu.device())
        };
        let [context, preferring, naming] = [
            Context::builder(),
            Context::builder().prefer("cudnn"),
            Context::builder().only("cudnn"),
        ]
        .map(|it| it.build().unwrap());
        let mut run = |context: &Context| {
            let x = View::new(unaligned, &layout).unwrap();
            let op = Op::forward(x, ViewMut::new(&mut y, &layout).unwrap());
            let op = op.scale(&two).shift(&two).epsilon(3.0);
            (context.plan(&op).unwrap().backend(), context.run(op), y.to_vec().unwrap())
        };
        let (_, refused, untouched) = run(&naming);
        assert!(refused.unwrap_err().to_string().contains("x is not aligned to 16 bytes"));
        assert_eq!(untouched, [0., 0.]);
        assert_eq!(run(&preferring), ("cudnn", Ok(()), vec![1., 3.]));
        assert_eq!(run(&context), ("cuda", Ok(()), vec![1., 3.]));
        let versions = context.backends().into_iter().filter(|it| it.name.starts_with("cud"));
        assert_eq!(versions.map(|it| println!("{}", it.version.unwrap())).count(), 2);
    });
}

#[test]
fn host_memory_in_a_gpu_call_is_an_error() {
    on_gpu(|_, gpu| {
        let layout = Layout::channels_first(&[2, 1]).unwrap();
        let (x, mut y) = (gpu.upload(&[1f32, 3.]).unwrap(), gpu.zeros::<f32>(2).unwrap());
        let x = View::new(&x, &layout).unwrap();
        let outcome =
            batchnorm::run(Op::forward(x, ViewMut::new(&mut y, &layout).unwrap()).scale(&[1f32]));
        let (expected, actual) = (gpu.device(), Device::Host);
        assert_eq!(outcome, Err(Invalid::Device { arg: Arg::Scale, expected, actual }.into()));
        assert_eq!(y.to_vec().unwrap(), [0., 0.]);
    });
}

/// The first GPU has cuDNN's fused kernels, and the second only its plain calls.
#[test]
fn cudnn_gets_each_tensor_in_its_role() {
    on_gpu(|machine, _| {
        if machine == Machine::Real {
            return skip("only the emulator lists the arguments that it gets");
        }
        let [.., cudnn] = contexts();
        for mut step in [0, 1].map(|gpu| Step::new(Gpu::new(gpu).unwrap(), 1)) {
            let given = trace(|| step.run(&cudnn, Stream::default()).unwrap()).cudnn_arguments;
            for (role, allowed) in step.cudnn_arguments() {
                let actual = Vec::from_iter(given.iter().filter(|it| it.0 == role).map(|it| it.1));
                assert!(actual.contains(&allowed[0]), "{role}");
                assert!(actual.iter().all(|it| allowed.contains(it)), "{role}");
            }
            assert!(!given.iter().any(|it| it.0 == "added to"));
        }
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
