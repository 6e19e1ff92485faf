//! No executor or thread count changes a bit.

use batchnorm_core::{Activation, Element, Format, Layout, bf16};
use batchnorm_cpu::{Executor, Native, Serial};

use crate::each_isa;
use crate::step::{Inputs, Masking};

/// A thread of its own for each worker.
#[derive(Debug)]
struct Threads(usize);

impl Executor for Threads {
    fn workers(&self) -> usize {
        self.0
    }

    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
        std::thread::scope(|scope| {
            (0..workers).for_each(|worker| drop(scope.spawn(move || work(worker))))
        });
    }
}

/// Starts these workers in turn, whatever it is asked for.
#[derive(Debug)]
struct Wayward(&'static [usize]);

impl Executor for Wayward {
    fn workers(&self) -> usize {
        8
    }

    fn run(&self, _: usize, work: &(dyn Fn(usize) + Sync)) {
        self.0.iter().for_each(|&worker| work(worker));
    }
}

/// Channel 1 needs a second sweep, channel 2 has a far mean, and the last channel needs f64.
fn inputs<T: Element>(dims: &[usize], formats: [Format; 2]) -> Inputs<T> {
    let [layout, other] = formats.map(|format| Layout::dense(dims, 1, format).unwrap());
    let mut inputs = Inputs::<T>::new(layout, other, Activation::Relu);
    let at = |channel: usize, mut position: usize| {
        let mut index = vec![channel; dims.len()];
        for axis in (0..dims.len()).filter(|&axis| axis != 1) {
            (index[axis], position) = (position % dims[axis], position / dims[axis]);
        }
        layout.offset(&index).unwrap()
    };
    if dims[1] > 40 {
        inputs.x[at(1, 0)] = T::from_f64(1e4);
        for offset in (0..layout.values_per_channel()).map(|position| at(2, position)) {
            inputs.x[offset] = T::from_f64(inputs.x[offset].to_f64() + 100.0);
        }
        inputs.x[at(dims[1] - 1, 0)] = T::from_f64(1e30);
    }
    inputs
}

fn same_bits<T: Element>(native: &Native, dims: &[usize], formats: [Format; 2]) {
    assert_same_bits(native, &inputs::<T>(dims, formats));
}

fn assert_same_bits<T: Element>(native: &Native, inputs: &Inputs<T>) {
    let alone = inputs.train(&native.clone().with_executor(Serial), Masking::None).unwrap();
    let counts = [2, 3, 8, 64].map(|threads| native.clone().with_executor(Threads(threads)));
    let wayward =
        [&[][..], &[7, 7, 99, 3]].map(|workers| native.clone().with_executor(Wayward(workers)));
    for native in counts.iter().chain(&wayward).chain([native]) {
        let outputs = inputs.train(native, Masking::None).unwrap();
        assert!(
            outputs.bits() == alone.bits(),
            "{} {:?} {:?} on {native:?}",
            T::DTYPE,
            inputs.layout,
            inputs.other
        );
    }
}

#[test]
fn every_thread_count_gives_the_same_bits() {
    use Format::{Blocked, ChannelsFirst as First, ChannelsLast as Last};
    for native in each_isa() {
        same_bits::<f32>(&native, &[65537, 3], [Last; 2]);
        same_bits::<f32>(&native, &[517, 2050], [Last; 2]);
        same_bits::<f32>(&native, &[3, 1, 400_003], [First; 2]);
        same_bits::<f32>(&native, &[9, 67, 1031], [First; 2]);
        same_bits::<f32>(&native, &[9, 67, 1031], [First, Last]);
        same_bits::<f32>(&native, &[9, 67, 1031], [Last, First]);
        same_bits::<f64>(&native, &[5, 45, 29, 29], [Blocked(16); 2]);
        same_bits::<bf16>(&native, &[33, 500, 7, 7], [First; 2]);
        same_bits::<bf16>(&native, &[1100, 300], [Last; 2]);
    }
}

#[test]
fn a_nan_has_the_same_bits_on_every_thread_count() {
    let mut inputs = inputs::<bf16>(&[33, 301, 49], [Format::ChannelsFirst; 2]);
    let odd = [0x7fff, 0xffff, 0x7f81, 0xffc3, 0x7f80, 0xff80].map(bf16::from_bits);
    for (values, step) in [(&mut inputs.x, 1613), (&mut inputs.dy, 811)] {
        values.iter_mut().step_by(step).zip(odd.iter().cycle()).for_each(|(to, odd)| *to = *odd);
    }
    each_isa().for_each(|native| assert_same_bits(&native, &inputs));
}

/// The first channel's saved statistics underflow, so backward measures its channel block again. The others
/// in that block, however many, must not notice.
#[test]
fn a_channel_that_is_measured_again_leaves_its_block_alone() {
    let layout = Layout::channels_first(&[1, 16, 8192]).unwrap();
    let mut inputs = Inputs::<bf16>::new(layout, layout, Activation::Identity);
    (inputs.epsilon, inputs.scale) = (0.0, vec![1e-20; 16]);
    for (index, (x, dy)) in inputs.x.iter_mut().zip(&mut inputs.dy).enumerate() {
        let [first, second] = [0.618_034, 0.414_214].map(|step| (step * index as f64).fract());
        *x = bf16::from_f64(if index < 8192 { 1e-37 * first } else { 1e-23 * (3.0 + first) });
        *dy = bf16::from_f64(1e-10 * (second - 0.5) + 1e13 * x.to_f64());
    }
    each_isa().for_each(|native| assert_same_bits(&native, &inputs));
}

#[test]
fn callers_inside_a_rayon_pool_neither_block_nor_mix() {
    use rayon::prelude::*;
    let inputs = inputs::<f32>(&[8, 48, 500], [Format::ChannelsLast; 2]);
    let alone = inputs.train(&Native::new().with_executor(Serial), Masking::None).unwrap();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap();
    let same = |_| inputs.train(&Native::new(), Masking::None).unwrap().bits() == alone.bits();
    assert!(pool.install(|| (0..64).into_par_iter().all(same)));
}
