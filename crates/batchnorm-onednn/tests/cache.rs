//! The primitive cache: its keys, its counts, and what survives eviction and sharing.

mod common;

use std::num::NonZeroUsize;
use std::thread;

use batchnorm_core::{Activation, Backend, Error, Layout, Op, Plan, View, ViewMut, bf16};
use batchnorm_onednn::OneDnn;
use common::{Step, plan, run};

const DIMS: [usize; 4] = [2, 16, 3, 4];
const ONE: NonZeroUsize = NonZeroUsize::MIN;

fn serial() -> OneDnn {
    OneDnn::new().with_threads(ONE)
}

fn step() -> Step {
    Step::new(Layout::channels_last(&DIMS).unwrap())
}

fn keys(onednn: &OneDnn) -> Vec<String> {
    onednn.cached_primitives().iter().map(ToString::to_string).collect()
}

#[test]
fn whatever_varies_gets_its_own_primitive() {
    type Variant = fn(OneDnn) -> Vec<f64>;
    let mut variants: Vec<Variant> = vec![
        |it| step().train(&it),
        |it| Step::<f32>::new(Layout::channels_first(&DIMS).unwrap()).train(&it),
        |it| Step::<f32>::new(Layout::blocked(&DIMS, 8).unwrap()).train(&it),
        |it| Step::<f32>::new(Layout::channels_last(&[3, 16, 3, 4]).unwrap()).train(&it),
        |it| Step { epsilon: 1e-8, ..step() }.train(&it),
        |it| Step { activation: Activation::LeakyRelu { slope: 0.1 }, ..step() }.train(&it),
        |it| Step { activation: Activation::LeakyRelu { slope: 0.2 }, ..step() }.train(&it),
        |it| step().train(&it.with_threads(2.try_into().unwrap())),
        |it| {
            let (layout, mut x) = (step().layout, [1f32; 384]);
            let op = Op::inference_in_place(
                ViewMut::new(&mut x, &layout).unwrap(),
                &[0.5f32; 16],
                &[4f32; 16],
            );
            let op = op.epsilon(1e-7).activation(Activation::Relu);
            run(&plan(&it, &op), op);
            x.map(f64::from).into()
        },
    ];
    match Plan::new(&serial(), &Step::<bf16>::new(step().layout).forward().problem().unwrap()) {
        Ok(_) => variants.push(|it| Step::<bf16>::new(step().layout).train(&it)),
        Err(refusal) => eprintln!("skipped bf16: {refusal}"),
    }
    let shared = serial();
    for (index, variant) in variants.into_iter().enumerate() {
        let before = shared.cache_stats().len;
        assert_eq!(variant(shared.clone()), variant(serial()), "variant {index}");
        assert!(shared.cache_stats().len > before, "variant {index} took another's primitive");
    }
}

#[test]
fn counts_lists_evicts_and_clears() {
    let (onednn, mut step) = (serial(), Step { activation: Activation::Identity, ..step() });
    let forward = plan(&onednn, &step.forward());
    let planned = onednn.cache_stats();
    (0..3).for_each(|_| run(&forward, step.forward()));
    let stats = onednn.cache_stats();
    assert_eq!(
        (stats.hits - planned.hits, stats.misses, stats.len, stats.capacity),
        (3, 1, 1, 1024)
    );

    // The one miss is the backward primitive's own: it found its forward descriptor.
    run(&plan(&onednn, &step.backward()), step.backward());
    assert_eq!(onednn.cache_stats().misses, 2);
    let [backward_key, forward_key] = ["backward", "forward"]
        .map(|pass| format!("{pass} eps=1e-7 f32 2x16x12 channels_last threads=1"));
    assert_eq!(keys(&onednn), [&*backward_key, &forward_key]);

    onednn.set_cache_capacity(ONE);
    assert_eq!((keys(&onednn), onednn.cache_stats().evictions), (vec![backward_key], 1));
    onednn.clear_cache();
    assert_eq!(onednn.cache_stats().len, 0);
    run(&forward, step.forward());
    assert_eq!(keys(&onednn), [forward_key]);
}

#[test]
fn backward_reads_the_workspace_of_a_forward_primitive_that_is_gone() {
    let (onednn, mut step) = (serial(), step());
    run(&plan(&onednn, &step.forward()), step.forward());
    onednn.clear_cache();
    let backward = plan(&onednn, &step.backward());
    run(&backward, step.backward());
    assert!(keys(&onednn)[0].starts_with("backward eps=1e-7 relu"), "{:?}", keys(&onednn));
    assert_eq!(step.outputs(), self::step().train(&serial()));
}

#[test]
fn a_relu_is_fused_only_into_generated_code() {
    let kernel = |layout| plan(&serial(), &Step::<f32>::new(layout).forward()).kernel();
    let (last, first) = (kernel(step().layout), kernel(Layout::channels_first(&DIMS).unwrap()));
    assert!(last.contains("jit") && !last.contains('+'), "{last}");
    assert!(first.starts_with("ncsp_bnorm:any + "), "{first}");
}

#[test]
fn threads_share_plans_and_a_cache_of_one() {
    let layouts = [step().layout, Layout::blocked(&[3, 45, 5], 16).unwrap()];
    let expected = layouts.map(|layout| Step::<f32>::new(layout).train(&serial()));
    let onednn = serial();
    onednn.set_cache_capacity(ONE);
    // The thread that makes the plans is gone before they run.
    let make = |layout| {
        let mut step = Step::<f32>::new(layout);
        let forward = plan(&onednn, &step.forward());
        run(&forward, step.forward());
        (forward, plan(&onednn, &step.backward()))
    };
    let plans = thread::scope(|scope| scope.spawn(|| layouts.map(make)).join().unwrap());
    let work = |first: usize| {
        for which in (first..first + 200).map(|turn| turn % 2) {
            let mut step = Step::<f32>::new(layouts[which]);
            run(&plans[which].0, step.forward());
            run(&plans[which].1, step.backward());
            assert_eq!(step.outputs(), expected[which]);
        }
    };
    thread::scope(|scope| (0..4).for_each(|first| drop(scope.spawn(move || work(first)))));
    assert_eq!(onednn.cache_stats().len, 1);
}

#[test]
fn a_view_of_blocked_memory_is_reordered() {
    let (blocked, plain) =
        (Layout::blocked(&DIMS, 8).unwrap(), Layout::channels_first(&DIMS).unwrap());
    let (x, mut y) = ([0f32; 384], [0f32; 384]);
    let op = Op::forward(View::new(&x, &blocked).unwrap(), ViewMut::new(&mut y, &plain).unwrap());
    let onednn = serial();
    run(&plan(&onednn, &op), op);
    assert_eq!(keys(&onednn)[0], "reorder to channels_first from f32 2x16x12 blocked8 threads=1");
}

/// Inside a parallel region of the caller's, oneDNN gets one thread, and would wait for the others.
#[cfg(target_os = "linux")]
#[test]
fn a_parallel_region_gets_plans_of_one_thread() {
    use std::ffi::{c_uint, c_void};
    type Body<'a> = &'a (dyn Fn() + Sync);
    type Parallel = extern "C" fn(extern "C" fn(&Body), &Body, c_uint, c_uint);
    extern "C" fn call(body: &Body) {
        body()
    }
    // SAFETY: the name is a C string.
    let symbol = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"GOMP_parallel".as_ptr()) };
    if symbol.is_null() {
        return eprintln!("skipped: this oneDNN is not an OpenMP build");
    }
    // SAFETY: it is what a compiler makes of `#pragma omp parallel`, and has this signature.
    let parallel = unsafe { std::mem::transmute::<*mut c_void, Parallel>(symbol) };

    let default = OneDnn::new().threads();
    let onednn = OneDnn::new().with_threads((default + 1).try_into().unwrap());
    let (outside, expected) = (plan(&onednn, &step().forward()), step().train(&serial()));
    assert_eq!(OneDnn::new().threads(), default, "the caller's OpenMP setting was changed");
    let body = || {
        assert_eq!(step().train(&onednn), expected);
        let result = outside.run(step().forward(), &mut vec![0u8; outside.scratch_bytes()]);
        assert!(matches!(result, Err(Error::Backend { backend: "onednn", .. })), "{result:?}");
    };
    parallel(call, &(&body as Body), 2, 0);
}
