//! Choosing a backend, and the plan cache.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use batchnorm::backend::{Arg, Backend, Call, Filled, Kernel};
use batchnorm::{Activation, Context, ContextBuilder, DType, Element, Error, Executor};
use batchnorm::{
    Invalid, Layout, Native, Op, Problem, Reason, Refusal, Result, View, ViewMut, bf16,
};
use batchnorm_testkit::{ReferenceBackend, ordinary};

/// Takes f32, refuses f64 and fails on the half types.
#[derive(Debug)]
struct Picky;

// SAFETY: it passes on the kernel that the reference makes for the same problem.
unsafe impl Backend for Picky {
    fn name(&self) -> &'static str {
        "picky"
    }

    fn version(&self) -> Result<String, Reason> {
        Ok("1".into())
    }

    fn kernel(&self, problem: &Problem) -> Result<Box<dyn Kernel>> {
        match problem.dtype() {
            DType::F32 => ReferenceBackend.kernel(problem),
            DType::F64 => Err(Reason::DType(DType::F64).from_backend("picky")),
            _ => Err(Error::Backend { backend: "picky", message: "broken".into() }),
        }
    }
}

const NO_F64: Refusal = Refusal { backend: "picky", reason: Reason::DType(DType::F64) };

fn with_picky() -> ContextBuilder {
    Context::builder().backend(Picky)
}

/// Hands a small forward op to `ask`.
fn asking<T: Element, R>(ask: impl FnOnce(Op) -> Result<R>) -> Result<R> {
    let (layout, x, mut y) =
        (Layout::channels_first(&[2, 1])?, [T::default(); 2], [T::default(); 2]);
    ask(Op::forward(View::new(&x, &layout)?, ViewMut::new(&mut y, &layout)?))
}

fn chosen<T: Element>(context: &Context) -> Result<&'static str> {
    asking::<T, _>(|op| Ok(context.plan(&op)?.backend()))
}

#[test]
fn the_first_backend_to_accept_runs() -> Result<()> {
    let default = with_picky().build()?;
    assert_eq!(default.backends().last().unwrap().version, Ok("1".into()));
    assert_eq!(chosen::<f32>(&default), Ok("native"));

    let preferring = with_picky().prefer("picky").build()?;
    assert_eq!(
        (chosen::<f32>(&preferring), chosen::<f64>(&preferring)),
        (Ok("picky"), Ok("native"))
    );
    // A failure is not a refusal, so no other backend hides it.
    assert!(matches!(chosen::<bf16>(&preferring), Err(Error::Backend { backend: "picky", .. })));
    Ok(())
}

#[test]
fn a_named_backend_has_no_fall_back() -> Result<()> {
    let context = with_picky().only("picky").build()?;
    assert_eq!(asking::<f64, _>(|op| context.run(op)), Err(Error::Unsupported(vec![NO_F64])));
    assert_eq!(context.cache_stats().len, 0);
    for builder in [with_picky().only("nativ"), with_picky().prefer("nativ")] {
        let Err(Error::Invalid(Invalid::Name { expected, .. })) = builder.build() else { panic!() };
        assert!(expected.contains(&"native") && expected.contains(&"picky"));
    }
    Ok(())
}

#[test]
fn explain_gives_the_choice_and_each_refusal() -> Result<()> {
    let context = with_picky().prefer("picky").build()?;
    let explanation = asking::<f64, _>(|op| context.explain(&op))?;
    assert_eq!(explanation.refused[0], NO_F64);
    let line = explanation.to_string();
    assert!(line.starts_with("forward f64 2x1 channels_last eps=1e-5: native runs it ("), "{line}");
    assert!(line.contains("; picky has no f64 kernels"), "{line}");
    assert!(asking::<f32, _>(|op| context.explain(&op))?.to_string().contains("native could too"));
    assert_eq!(context.cache_stats().len, 0);
    Ok(())
}

/// The result of one call, on values small enough for a tiny epsilon to matter.
fn result<T: Element>(context: &Context, layout: &Layout, make: Make) -> Vec<f64> {
    let small = |value: T| T::from_f64(value.to_f64() * 1e-4);
    let x: Vec<_> = ordinary(Arg::X, layout, 0).into_iter().map(small).collect();
    let (mut y, given) = (x.clone(), ordinary::<T::Param>(Arg::Variance, layout, 0));
    let views = (View::new(&x, layout).unwrap(), ViewMut::new(&mut y, layout).unwrap());
    context.run(make(views.0, views.1, (&given).into())).unwrap();
    y.into_iter().map(T::to_f64).collect()
}

type Make = for<'a> fn(View<'a>, ViewMut<'a>, batchnorm::Buffer<'a>) -> Op<'a>;

const FORWARD: Make = |x, y, _| Op::forward(x, y);

#[test]
fn the_cache_tells_problems_apart() -> Result<()> {
    let (first, last) = (Layout::channels_first(&[4, 3, 5])?, Layout::channels_last(&[4, 3, 5])?);
    let variants: [Make; 9] = [
        FORWARD,
        |x, y, _| Op::forward(x, y).epsilon(1e-7),
        |x, y, _| Op::forward(x, y).epsilon(1e-8),
        |x, y, _| Op::forward(x, y).activation(Activation::LeakyRelu { slope: 0.1 }),
        |x, y, _| Op::forward(x, y).activation(Activation::LeakyRelu { slope: 0.2 }),
        |x, y, _| Op::forward(x, y).residual(x),
        |x, y, given| Op::forward(x, y).scale(given),
        |x, y, given| Op::forward(x, y).shift(given),
        |x, y, given| Op::inference(x, y, given, given),
    ];
    let (shared, fresh) = (Context::builder().build()?, || Context::builder().build().unwrap());
    for _ in 0..2 {
        for (layout, make) in
            [&first, &last].into_iter().flat_map(|it| variants.map(|make| (it, make)))
        {
            assert_eq!(result::<f32>(&shared, layout, make), result::<f32>(&fresh(), layout, make));
            assert_eq!(
                result::<bf16>(&shared, layout, make),
                result::<bf16>(&fresh(), layout, make)
            );
        }
    }
    let stats = shared.cache_stats();
    assert_eq!((stats.len, stats.misses, stats.hits), (36, 36, 36));
    assert!(
        shared.cached_problems()[0].to_string().starts_with("inference bf16 4x3x5 channels_last")
    );
    shared.clear_cache();
    assert_eq!(shared.cached_problems(), []);
    Ok(())
}

#[test]
fn threads_share_a_cache_of_one_plan() -> Result<()> {
    let context = Context::builder().cache_capacity(NonZeroUsize::MIN).build()?;
    let layouts = [Layout::channels_first(&[8, 16, 600])?, Layout::channels_last(&[5, 3, 7])?];
    let serial = layouts.each_ref().map(|layout| result::<f32>(&context, layout, FORWARD));
    let alternate = |thread| {
        for which in (thread..thread + 20).map(|turn: usize| turn % 2) {
            assert!(result::<f32>(&context, &layouts[which], FORWARD) == serial[which]);
        }
    };
    std::thread::scope(|scope| {
        (0..4).for_each(|thread| _ = scope.spawn(move || alternate(thread)))
    });
    assert_eq!(context.cache_stats().len, 1);
    Ok(())
}

#[test]
fn a_plan_outlives_its_context_and_runs_on_several_threads() -> Result<()> {
    let layout = Layout::channels_last(&[8, 16, 600])?;
    let x = ordinary::<f32>(Arg::X, &layout, 0);
    let (x, mut expected) = (View::new(&x, &layout)?, vec![0f32; layout.len()]);
    let op = Op::forward(x, ViewMut::new(&mut expected, &layout)?);
    let plan = Context::builder().build()?.plan(&op)?;
    Context::builder().build()?.run(op)?;
    let run = || {
        let (mut y, mut scratch) = (vec![0f32; layout.len()], vec![0u8; plan.scratch_bytes()]);
        plan.run(Op::forward(x, ViewMut::new(&mut y, &layout).unwrap()), &mut scratch).unwrap();
        assert!(y == expected);
    };
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(run)));
    Ok(())
}

#[test]
fn a_change_in_the_thread_count_plans_again() -> Result<()> {
    #[derive(Debug)]
    struct Resizable(Arc<AtomicUsize>);

    impl Executor for Resizable {
        fn workers(&self) -> usize {
            self.0.load(Relaxed)
        }

        fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
            assert!(workers <= self.workers(), "a stale plan ran");
            (0..workers).for_each(work);
        }
    }

    let workers = Arc::new(AtomicUsize::new(8));
    let native = Native::new().with_executor(Resizable(Arc::clone(&workers)));
    let context = Context::builder().backend(native).build()?;
    let layout = Layout::channels_first(&[8, 64, 1024])?;
    let before = result::<f32>(&context, &layout, FORWARD);
    workers.store(2, Relaxed);
    assert!(result::<f32>(&context, &layout, FORWARD) == before);
    assert_eq!(context.cache_stats().len, 1);
    Ok(())
}

/// Takes every problem, and then gives this outcome without writing anything.
#[derive(Clone, Debug)]
struct Idle(Result<Filled>);

// SAFETY: its kernel touches no memory.
unsafe impl Backend for Idle {
    fn name(&self) -> &'static str {
        "idle"
    }

    fn version(&self) -> Result<String, Reason> {
        Ok("1".into())
    }

    fn kernel(&self, _: &Problem) -> Result<Box<dyn Kernel>> {
        Ok(Box::new(self.clone()))
    }
}

impl Kernel for Idle {
    fn description(&self) -> String {
        String::new()
    }

    fn scratch_bytes(&self) -> usize {
        0
    }

    unsafe fn run(&self, _: &Call) -> Result<Filled> {
        self.0.clone()
    }
}

#[test]
fn a_kernel_that_refuses_a_call_passes_it_on() -> Result<()> {
    let refusal = Reason::Layout(Arg::X).from_backend("idle");
    let builder = || Context::builder().backend(Idle(Err(refusal.clone())));
    let (layout, mut y) = (Layout::channels_first(&[2, 1])?, [0f32; 2]);
    let mut run = |builder: ContextBuilder| {
        let op = Op::forward(View::new(&[1f32, 3.], &layout)?, ViewMut::new(&mut y, &layout)?);
        builder.build()?.run(op.epsilon(0.0))
    };
    assert_eq!(run(builder().only("idle")), Err(refusal.clone()));
    run(builder().prefer("idle"))?;
    assert_eq!(y, [-1., 1.]);
    Ok(())
}

/// The only test here that uses the global context.
#[test]
fn a_backend_that_writes_nothing_exposes_no_uninitialised_memory() -> Result<()> {
    Context::builder().backend(Idle(Ok(Filled::No))).only("idle").build()?.install()?;
    let (layout, x) = (Layout::channels_first(&[64, 4])?, [1f32; 256]);
    let (mut layer, mut population) =
        (batchnorm::BatchNorm::new(4)?, batchnorm::Population::new(4)?);
    // The allocator hands this block out again.
    let dirty = || drop(std::hint::black_box(vec![7f32; 256]));
    dirty();
    let trained = layer.train(&x, &layout)?;
    dirty();
    let dx = layer.backward(&x, &x, &trained)?.dx;
    dirty();
    let inferred = layer.infer(&x, &layout)?;
    dirty();
    let observed = layer.observe(&mut population, &x, &layout)?;
    assert!([trained.y, dx, inferred, observed].iter().all(|output| **output == [0.; 256]));
    assert!(Native::new().writes_every_element(), "its outputs need no zeroing");
    Ok(())
}

#[test]
fn an_executor_that_runs_nothing_leaves_no_output_unwritten() -> Result<()> {
    #[derive(Debug)]
    struct Lazy;

    impl Executor for Lazy {
        fn workers(&self) -> usize {
            4
        }

        fn run(&self, _: usize, _: &(dyn Fn(usize) + Sync)) {}
    }

    let context = Context::builder().backend(Native::new().with_executor(Lazy)).build()?;
    for layout in [Layout::channels_first(&[8, 64, 1024])?, Layout::channels_last(&[8, 64, 64])?] {
        let (x, mut y) = (vec![1f32; layout.len()], vec![7f32; layout.len()]);
        let op = Op::forward(View::new(&x, &layout)?, ViewMut::new(&mut y, &layout)?);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| context.run(op)));
        assert!(!matches!(outcome, Ok(Ok(()))) || y.iter().all(|&y| y == 0.), "{layout:?}");
    }
    Ok(())
}
