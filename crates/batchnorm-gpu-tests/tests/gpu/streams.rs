//! Calls on streams, in graphs, and from several threads.

use std::thread;

use batchnorm::gpu::Gpu;
use batchnorm_gpu_tests::{Machine, skip, trace};
use batchnorm_testkit::Memory;

use crate::device::Queue;
use crate::step::{Step, contexts};
use crate::{alone_on_gpu, on_gpu};

#[test]
fn a_captured_step_runs_at_each_replay_on_any_stream_and_not_before() {
    alone_on_gpu(|_, gpu| {
        for context in contexts() {
            let expected = Step::expected(gpu, &context, 1, 3);
            let (queues, mut step) = ([Queue::new(gpu), Queue::new(gpu)], Step::new(gpu, 1));
            let graph = queues[0].capture(|| step.run(&context, queues[0].stream()).unwrap());
            assert!(step.values().iter().all(|&value| value == 0.0));
            for queue in [0, 1, 0] {
                queues[queue].replay(&graph);
                gpu.synchronize().unwrap();
            }
            assert!(step.values() == expected, "{:?}", context.backends());
            assert_eq!(step.batches.to_vec().unwrap(), [3]);
        }
    });
}

/// It runs alone, so that no other test holds the idle cuDNN handles.
#[test]
fn a_warm_call_neither_allocates_nor_waits() {
    alone_on_gpu(|machine, gpu| {
        if machine == Machine::Real {
            return skip("only the emulator lists the calls that it gets");
        }
        for context in contexts() {
            let (queue, mut step) = (Queue::new(gpu), Step::new(gpu, 1));
            let mut calls = || trace(|| step.run(&context, queue.stream()).unwrap()).calls;
            let is_costly = |name: &str| {
                ["Alloc", "Free", "Synchronize", "Create", "Module", "nvrtc"]
                    .iter()
                    .any(|it| name.contains(it))
            };
            assert!(calls().contains(&"cuMemAllocAsync"));
            let warm = calls();
            assert!(warm.iter().any(|name| name.starts_with("cuLaunch")), "{warm:?}");
            assert!(!warm.iter().any(|name| is_costly(name)), "{warm:?}");
        }
    });
}

#[test]
fn threads_share_a_context_and_its_streams() {
    const STEPS: usize = 8;
    on_gpu(|_, gpu| {
        for context in &contexts() {
            let queues = [Queue::new(gpu), Queue::new(gpu)];
            let train = |seed: u64| {
                let (stream, mut step) = (queues[seed as usize % 2].stream(), Step::new(gpu, seed));
                (0..STEPS).for_each(|_| step.run(context, stream).unwrap());
                assert!(step.values() == Step::expected(gpu, context, seed, STEPS));
            };
            thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || train(seed)))));
        }
    });
}

#[test]
fn scratch_grows_and_is_never_lent_twice() {
    let check = |gpu: &'static Gpu| {
        let lend = |queue: &Queue, bytes, inside: &mut dyn FnMut(usize)| {
            let work = |scratch: batchnorm::BufferMut| {
                assert!(scratch.as_buffer().len() >= bytes);
                inside(scratch.as_buffer().address().addr());
                Ok(())
            };
            gpu.with_scratch(queue.stream(), bytes, work).unwrap();
        };
        let (one, other) = (Queue::new(gpu), Queue::new(gpu));
        let mut addresses = Vec::new();
        lend(&one, 100, &mut |outer| {
            lend(&one, 100, &mut |inner| addresses.extend([outer, inner]))
        });
        lend(&other, 100, &mut |address| assert!(!addresses.contains(&address)));
        assert_ne!(addresses[0], addresses[1]);
        lend(&one, 3 << 20, &mut |_| {});
    };
    on_gpu(|_, _| (0..2).flat_map(Gpu::new).for_each(check));
}

#[test]
fn a_gpu_with_no_memory_pools_asks_for_a_graphs_scratch() {
    alone_on_gpu(|machine, _| {
        if machine == Machine::Real {
            return skip("only the emulator is known to have such a GPU");
        }
        let gpu = Gpu::new(1).unwrap();
        let queue = Queue::new(gpu);
        queue.capture(|| {
            let error = gpu.with_scratch(queue.stream(), 1, |_| Ok(())).unwrap_err();
            assert!(error.to_string().contains("lend scratch"), "{error}");
        });
    });
}

/// It runs alone, because it takes the other streams' scratch away.
#[test]
fn the_scratch_of_short_lived_streams_is_freed() {
    alone_on_gpu(|machine, gpu| {
        let lend = |_| gpu.with_scratch(Queue::new(gpu).stream(), 1, |_| Ok(())).unwrap();
        let calls = trace(|| (0..300).for_each(lend)).calls;
        let freed = calls.iter().filter(|&&name| name == "cuMemFree_v2").count();
        assert!(machine == Machine::Real || freed >= 300 - 256, "{freed}");
    });
}
