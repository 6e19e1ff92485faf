//! Shapes that never repeat. It is the one test of its process, because it watches that process's
//! memory. `cargo xtask test onednn` also runs it under LeakSanitizer.

#![cfg(target_os = "linux")]

mod common;

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;
use std::thread;

use batchnorm_core::{Format, Layout};
use batchnorm_onednn::OneDnn;
use common::Step;

const SHAPES: usize = 10_000;
const THREADS: usize = 8;

/// After these, this crate's cache and oneDNN's own are full, and the allocator has settled.
const WARM_UP: usize = 5_000;

/// A leak of one primitive for each shape would take several times this.
const MOST_GROWTH_KIB: usize = 24 << 10;

/// A hash of the outputs of a training step on the `index`th shape.
fn train(onednn: &OneDnn, index: usize) -> u64 {
    let formats = [Format::ChannelsFirst, Format::ChannelsLast, Format::Blocked(16)];
    let dims = [2 + index % 10, 8 + index / 10 % 10 * 4, 1 + index / 100 * 37 % 100];
    let layout = Layout::dense(&dims, 1, formats[index % 3]).unwrap();
    let mut hasher = DefaultHasher::new();
    Step::<f32>::new(layout).train(onednn).iter().for_each(|it| hasher.write_u64(it.to_bits()));
    hasher.finish()
}

fn resident_kib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split("VmRSS:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn ten_thousand_shapes_from_eight_threads_are_as_serial_in_level_memory() {
    let onednn = &OneDnn::new().with_threads(1.try_into().unwrap());
    let in_parallel = |shapes: Range<usize>| {
        thread::scope(|scope| {
            let share = |thread| {
                let shapes = shapes.clone().skip(thread).step_by(THREADS);
                scope
                    .spawn(|| shapes.map(|index| (index, train(onednn, index))).collect::<Vec<_>>())
            };
            let workers: Vec<_> = (0..THREADS).map(share).collect();
            workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect::<Vec<_>>()
        })
    };
    let mut results = in_parallel(0..WARM_UP);
    let warm = resident_kib();
    results.extend(in_parallel(WARM_UP..SHAPES));
    let (last, stats) = (resident_kib(), onednn.cache_stats());
    println!("{warm} KiB after {WARM_UP} shapes, {last} KiB after {SHAPES}; {stats:?}");
    assert!(last < warm + MOST_GROWTH_KIB, "memory grew from {warm} KiB to {last} KiB");
    assert!(stats.len == stats.capacity && stats.evictions > SHAPES as u64, "{stats:?}");

    let serial = OneDnn::new().with_threads(1.try_into().unwrap());
    assert_eq!(results.len(), SHAPES);
    for (index, parallel) in results {
        assert_eq!(parallel, train(&serial, index), "shape {index}");
    }
}
