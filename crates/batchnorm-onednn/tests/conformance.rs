//! The conformance suite, and what is expected of oneDNN in it.

use std::num::NonZeroUsize;
use std::process::Command;

use batchnorm_core::{
    Activation, Backend, Buffer, BufferMut, DType, Device, Error, Format, Layout,
};
use batchnorm_core::{Moments, Op, Pass, Problem, Reason, View, ViewMut};
use batchnorm_onednn::direct::{Operation, Primitive, Tensor};
use batchnorm_onednn::{OneDnn, PrimitiveKey};
use batchnorm_testkit::{Group, Hazard, Subject, Tolerance};

/// oneDNN adds up in plain f32. In a half type, each primitive of an epilogue rounds its result, which
/// makes two roundings more than the contract allows.
const TOLERANCE: Tolerance = Tolerance { f32: 1e-4, f64: 0.0, f16: 1e-3, bf16: 8e-3 };

fn subject(onednn: &OneDnn) -> Subject<'_> {
    use Pass::{Apply, GradApply, GradSums, Moments};
    Subject::new(onednn)
        .tolerance(TOLERANCE)
        .refuses("f64", |it| it.dtype() == DType::F64)
        .refuses("a single step", |it| matches!(it.pass(), Moments | Apply | GradSums | GradApply))
        .refuses("epsilon below f32's range", |it| it.epsilon() < f32::MIN_POSITIVE.into())
        .refuses("masks", |it| it.mask().is_some())
        .refuses("hardswish's gradient in a half type", |it| {
            it.activation() == Activation::Hardswish
                && it.pass().is_backward()
                && it.dtype().size() == 2
        })
        .refuses("2^31 elements", |it| it.x().len() >= 1 << 31)
        .refuses("a half type that this processor lacks", |it| {
            let trains = it.pass() != Pass::Inference || (it.updates() && !it.x().is_empty());
            !has_kernels(it.dtype(), if trains { Pass::Forward } else { Pass::Inference })
        })
        .deviates(Hazard::Offset)
        .deviates(Hazard::Outlier)
        .deviates(Hazard::LongSum)
        .deviates(Hazard::Range)
        .deviates(Hazard::NotFiniteActivation)
        .deviates(Hazard::RoundedKink)
}

/// Asks the library itself.
fn has_kernels(dtype: DType, pass: Pass) -> bool {
    let operation =
        Operation::BatchNorm { pass, epsilon: 1f32.to_bits(), fused: Activation::Identity };
    let tensor = Tensor { dims: [2, 16, 4], format: Format::ChannelsLast, dtype };
    Primitive::new(&PrimitiveKey { operation, tensor, threads: on(1).threads() }, None).is_ok()
}

fn on(threads: usize) -> OneDnn {
    OneDnn::new().with_threads(NonZeroUsize::new(threads).unwrap())
}

#[test]
fn conforms_on_one_thread() {
    assert!(has_kernels(DType::F32, Pass::Forward));
    subject(&on(1)).run(Group::DEFAULT).assert_passed();
}

/// A sample, because oneDNN's threads spin while they wait for one that has no core.
#[test]
fn conforms_on_three_threads() {
    subject(&on(3)).sampled(24).run(Group::DEFAULT).assert_passed();
}

#[test]
#[ignore = "it takes minutes whenever two spinning OpenMP threads share a core"]
fn conforms_on_the_default_threads() {
    subject(&OneDnn::new()).run(Group::DEFAULT).assert_passed();
}

#[test]
#[ignore = "it takes gigabytes"]
fn conforms_on_huge_tensors() {
    subject(&OneDnn::new()).run(&[Group::Huge]).assert_passed();
}

/// oneDNN and OpenMP read their variables once, so each setting gets a process.
#[test]
fn conforms_with_avx2_and_with_fewer_threads_than_it_asks_for() {
    for (variable, value, test) in [
        ("ONEDNN_MAX_CPU_ISA", "AVX2", "conforms_on_one_thread"),
        ("OMP_THREAD_LIMIT", "1", "conforms_on_three_threads"),
        ("OMP_MAX_ACTIVE_LEVELS", "0", "conforms_on_three_threads"),
        ("OMP_DYNAMIC", "true", "conforms_on_three_threads"),
    ] {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output = command.args(["--exact", test]).env(variable, value).output().unwrap();
        let log = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && log.contains("1 passed"), "{variable}={value}: {log}");
    }
}

#[test]
fn each_refusal_names_its_cause() {
    // SAFETY: these ops are only validated, so the memory is never touched.
    let forward = |dims: &[usize], dtype: DType, device, epsilon| unsafe {
        let (layout, address) =
            (Layout::channels_first(dims).unwrap(), std::ptr::dangling_mut::<u64>());
        let x = Buffer::from_raw_parts(address.cast(), layout.span(), dtype, device);
        let y = BufferMut::from_raw_parts(address.cast(), layout.span(), dtype, device);
        let op = Op::forward(View::new(x, &layout).unwrap(), ViewMut::new(y, &layout).unwrap());
        op.epsilon(epsilon).problem().unwrap()
    };
    let (layout, mut moments) = (Layout::channels_first(&[2, 1]).unwrap(), [Moments::default()]);
    let step =
        Op::moments(View::new(&[0f32; 2], &layout).unwrap(), &mut moments).problem().unwrap();
    let too_large = |what| Reason::TooLarge { what, limit: (1 << 31) - 1, actual: 1 << 31 };

    use {DType::*, Device::*};
    let mut cases: Vec<(Problem, Reason)> = vec![
        (forward(&[2, 3], F64, Host, 1e-5), Reason::DType(F64)),
        (forward(&[2, 3], F32, Cuda(1), 1e-5), Reason::Device(Cuda(1))),
        (forward(&[2, 3], F32, Host, 0.0), Reason::Epsilon(0.0)),
        (forward(&[2, 3], F32, Host, 1e-50), Reason::Epsilon(1e-50)),
        (forward(&[2, 3], F32, Host, 1e50), Reason::Epsilon(1e50)),
        (forward(&[1 << 27, 16], F32, Host, 1e-5), too_large("elements")),
        (forward(&[1, 16, 1 << 25], F32, Host, 1e-5), too_large("bytes in a sample")),
        (step, Reason::Pass(Pass::Moments)),
    ];
    let missing = [F16, BF16].into_iter().filter(|&dtype| !has_kernels(dtype, Pass::Forward));
    cases.extend(missing.map(|dtype| (forward(&[2, 3], dtype, Host, 1e-5), Reason::DType(dtype))));
    for (problem, reason) in cases {
        let refusal: Error = reason.from_backend("onednn");
        assert_eq!(OneDnn::new().kernel(&problem).err(), Some(refusal), "{problem}");
    }
}
