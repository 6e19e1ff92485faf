//! The schedules that an H100 would get.

use batchnorm_core::{Buffer, BufferMut, DType, Device, Layout, Op, Pass, SavedRef, View, ViewMut};
use itertools::iproduct;

use super::planner::RESERVED_SHARED_BYTES;
use super::*;
use crate::abi::MOST_COUNTED;

const H100: Limits = Limits {
    capability: 90,
    multiprocessors: 132,
    shared_bytes_per_multiprocessor: 228 << 10,
    shared_bytes_per_block: 227 << 10,
    l2_bytes: 50 << 20,
    cooperative: true,
};

/// Large shapes that are awkward in some way: one channel, one sample, short planes, odd sizes.
const SHAPES: [&[usize]; 14] = [
    &[256, 64, 112, 112],
    &[256, 256, 56, 56],
    &[256, 256, 14, 14],
    &[256, 2048, 7, 7],
    &[256, 144, 28, 28],
    &[256, 3, 224, 224],
    &[128, 96, 35, 35],
    &[128, 192, 17, 17],
    &[64, 1, 512, 512],
    &[1, 45, 64, 80, 80],
    &[256, 80, 1000],
    &[32768, 128, 5],
    &[32768, 1000],
    &[1_000_000, 50],
];

fn schedule(
    layout: &Layout,
    dtype: DType,
    pass: Pass,
    limits: &Limits,
    design: Design,
) -> Schedule {
    let (address, device) = (std::ptr::without_provenance_mut(256), Device::Cuda(0));
    // SAFETY: the op is never run.
    let (x, output, array) = unsafe {
        (
            Buffer::from_raw_parts(address, layout.span(), dtype, device),
            BufferMut::from_raw_parts(address, layout.span(), dtype, device),
            Buffer::from_raw_parts(address, layout.channels(), dtype.param(), device),
        )
    };
    let (x, output) = (View::new(x, layout).unwrap(), ViewMut::new(output, layout).unwrap());
    let op = match pass {
        Pass::Inference => Op::inference(x, output, array, array),
        Pass::Forward => Op::forward(x, output),
        _ => Op::backward(x, x, SavedRef::from_variance(array, array, 1e-5)).dx(output),
    };
    let planner = Planner { problem: &op.problem().unwrap(), limits, tuning: &Tuning::default() };
    Choices::new(planner, design).vectors.expect("it moves vectors")
}

#[test]
fn large_tensors_move_as_vectors_and_fill_all_but_a_margin() {
    let orders = [Layout::channels_first, Layout::channels_last];
    let passes = [Pass::Inference, Pass::Forward, Pass::Backward];
    let designs = [Design::General, Design::Pipeline];
    for (dims, order, dtype, pass, design) in
        iproduct!(SHAPES, orders, [DType::F32, DType::F16], passes, designs)
    {
        let layout = order(dims).unwrap();
        let it = schedule(&layout, dtype, pass, &H100, design);
        let (name, each) = (format!("{pass} {dtype} {dims:?} {layout}: {it}"), it.variant.blocks());
        assert!(
            it.blocks() >= 80 && 2 * it.rows() * it.shape.width > it.variant.threads(),
            "{name}"
        );
        assert!(!it.is_cooperative() || it.blocks() <= each * (132 - 16), "{name}");
        let all = each * (it.shared_bytes() + RESERVED_SHARED_BYTES);
        assert!(all <= H100.shared_bytes_per_multiprocessor, "{name}");
    }
}

#[test]
fn an_iteration_of_the_longest_channel_is_counted_in_32_bits() {
    let layout = Layout::channels_first(&[1, 1, 1 << 40]).unwrap();
    let it = schedule(&layout, DType::F16, Pass::Inference, &H100, Design::General);
    assert!(it.team * it.rows() <= MOST_COUNTED, "{it}");
}

#[test]
fn what_fits_on_chip_is_read_once_and_what_is_tiny_takes_no_barrier() {
    for design in [Design::General, Design::Pipeline] {
        let forward = |dims: &[usize], limits| {
            schedule(
                &Layout::channels_first(dims).unwrap(),
                DType::F32,
                Pass::Forward,
                limits,
                design,
            )
        };
        let fitting = forward(&[32, 64, 32, 32], &H100);
        assert_eq!(fitting.kept, fitting.iterations, "{fitting}");
        for dims in [&[16, 64][..], &[256, 512], &[1, 64, 56, 56]] {
            let tiny = forward(dims, &H100);
            assert!(!tiny.is_cooperative(), "{dims:?}: {tiny}");
            assert_eq!(tiny.variant.pipeline, design == Design::Pipeline);
        }
        assert!(!forward(SHAPES[0], &Limits { cooperative: false, ..H100 }).is_cooperative());
    }
}

#[test]
fn the_pipeline_takes_channels_last_resnets_in_rows_of_128_bytes() {
    for (dims, pass) in iproduct!(&SHAPES[..4], [Pass::Forward, Pass::Backward]) {
        let layout = Layout::channels_last(dims).unwrap();
        let it = schedule(&layout, DType::BF16, pass, &H100, Design::Pipeline);
        assert!(it.variant.pipeline && it.shape.width == 8, "{dims:?}: {it}");
        let turing = Limits { capability: 75, ..H100 };
        assert!(!schedule(&layout, DType::BF16, pass, &turing, Design::Pipeline).variant.pipeline);
    }
}

#[test]
fn halving_a_grid_ends_in_an_ordinary_launch_that_covers_the_tensor() {
    for (dims, design) in iproduct!(SHAPES, [Design::General, Design::Pipeline]) {
        let layout = Layout::channels_first(dims).unwrap();
        let mut it = schedule(&layout, DType::F32, Pass::Forward, &H100, design);
        while it.is_cooperative() {
            let smaller = it.halved();
            assert!(!smaller.is_cooperative() || 2 * smaller.blocks() <= it.blocks(), "{smaller}");
            assert!(smaller.iterations * smaller.team * smaller.rows() >= it.shape.positions());
            it = smaller;
        }
    }
}
