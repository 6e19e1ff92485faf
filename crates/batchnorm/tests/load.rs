//! Many mixed calls at once on one context: the results are those of one thread, nothing deadlocks,
//! and memory stays level. `BATCHNORM_CASES` sets the number of calls.
//!
//! It is the only test here, because it watches the memory of the whole process.

use std::alloc::System;
use std::num::NonZeroUsize;

use batchnorm::backend::Arg;
use batchnorm::{Activation, BatchNorm, Config, Context, DType, Element, Executor, Format};
use batchnorm::{Layout, Native, Rayon, Result, Saved, Serial, View, ViewMut};
use batchnorm_core::with_element;
use batchnorm_testkit::{number, ordinary};
use bytemuck::cast_slice;
use cap::Cap;
use itertools::iproduct;
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

#[global_allocator]
static ALLOCATOR: Cap<System> = Cap::new(System, usize::MAX);

const THREADS: usize = 8;
const ROUNDS: usize = 10;
const CALLS_PER_STEP: usize = 3;
/// Less than the number of problems, so that plans are evicted while other threads run them.
const CACHED_PLANS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
/// What the plans that happen to be cached, and rayon's queues, may differ by between rounds.
const SLACK_BYTES: usize = 128 << 10;
/// The last is shared among threads.
const SHAPES: [&[usize]; 5] = [&[2, 3], &[9, 33], &[4, 5, 7, 7], &[3, 20, 37], &[8, 24, 300]];

/// Forward, backward and inference. It returns the bytes of every output.
type Step = Box<dyn Fn(&Context) -> Result<Vec<u8>> + Sync>;

fn step<T: Element>(x_layout: Layout, layout: Layout, activation: Activation) -> Step {
    let (x, dy) = (ordinary::<T>(Arg::X, &x_layout, 0), ordinary::<T>(Arg::Dy, &layout, 0));
    Box::new(move |context| {
        let config = Config { activation, ..Config::default() };
        let mut layer = BatchNorm::<T::Param>::with_config(layout.channels(), config).unwrap();
        let [mut y, mut dx, mut inferred] = [(); 3].map(|()| vec![T::default(); layout.span()]);
        let (mut saved, mut dscale) = (Saved::new(), vec![T::Param::default(); layout.channels()]);
        let (x, dy) = (View::new(&x, &x_layout)?, View::new(&dy, &layout)?);
        context.run(layer.train_op(x, ViewMut::new(&mut y, &layout)?).save(&mut saved))?;
        let backward = layer.backward_op(x, dy, &saved).output(View::new(&y, &layout)?);
        context.run(backward.dx(ViewMut::new(&mut dx, &layout)?).dscale(&mut dscale))?;
        context.run(layer.infer_op(x, ViewMut::new(&mut inferred, &layout)?))?;
        Ok([cast_slice::<_, u8>(&y), cast_slice(&dx), cast_slice(&inferred), cast_slice(&dscale)]
            .concat())
    })
}

fn steps() -> Vec<Step> {
    use Format::{Blocked, ChannelsFirst as First, ChannelsLast as Last};
    let formats = [[First, First], [Last, Last], [Blocked(8), Blocked(8)], [First, Last]];
    let activations = [Activation::Identity, Activation::Relu, Activation::Silu];
    let problems = iproduct!(SHAPES, formats, DType::ALL).zip(activations.into_iter().cycle());
    let steps = problems.map(|((dims, formats, dtype), activation)| {
        let [x, others] = formats.map(|format| Layout::dense(dims, 1, format).unwrap());
        with_element!(dtype, T => step::<T>(x, others, activation))
    });
    steps.collect()
}

fn context(executor: impl Executor + 'static) -> Context {
    let native = Native::new().with_executor(executor);
    Context::builder().backend(native).only("native").cache_capacity(CACHED_PLANS).build().unwrap()
}

#[test]
fn threads_and_a_callers_pool_give_serial_results_in_level_memory() {
    // Their sizes differ, so each side finds the other's plans made for the wrong thread count.
    ThreadPoolBuilder::new().num_threads(3).build_global().unwrap();
    let pool = ThreadPoolBuilder::new().num_threads(THREADS).build().unwrap();
    let (steps, serial, shared) = (steps(), context(Serial), context(Rayon));
    let expected: Vec<_> = steps.iter().map(|step| step(&serial).unwrap()).collect();
    let check = |index: usize| {
        assert!(steps[index](&shared).unwrap() == expected[index], "step {index} differs");
    };
    let check_any = |turn: usize| check((turn.wrapping_mul(0x9e37_79b9) >> 8) % steps.len());

    // Half of the calls come from plain threads, and half from tasks of the pool, all at once.
    let each = number("BATCHNORM_CASES", 6000usize).div_ceil(ROUNDS * CALLS_PER_STEP * 2 * THREADS);
    let round = |round: usize| {
        let share = |index| (round * THREADS + index) * each..(round * THREADS + index + 1) * each;
        std::thread::scope(|scope| {
            let threads = Vec::from_iter(
                (0..THREADS).map(|index| scope.spawn(move || share(index).for_each(check_any))),
            );
            pool.install(|| (0..THREADS).into_par_iter().flat_map(share).for_each(check_any));
            // Only a join waits until a thread has freed its scratch.
            threads.into_iter().for_each(|thread| thread.join().unwrap());
        });
        ALLOCATOR.allocated()
    };

    // Each thread of the pool keeps the largest scratch that it has needed.
    pool.broadcast(|_| (0..steps.len()).for_each(check));
    let allocated: Vec<_> = (0..ROUNDS).map(round).collect();
    println!(
        "{} calls; bytes after each round: {allocated:?}",
        each * ROUNDS * CALLS_PER_STEP * 2 * THREADS
    );
    assert!(allocated[ROUNDS - 1] <= allocated[0] + SLACK_BYTES);
    let stats = shared.cache_stats();
    assert!(stats.hits > 0 && stats.evictions > 0, "{stats:?}");
}
