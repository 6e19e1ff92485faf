//! Both GPU backends, on the emulator or, with `BATCHNORM_TEST_GPU` set, on a real GPU.

mod conformance;
mod device;
mod facade;
mod layer;
mod masks;
mod real_data;
mod schedules;
mod statistics;
mod step;
mod streams;

use std::sync::{PoisonError, RwLock};

use batchnorm::gpu::{Cuda, Gpu};
use batchnorm_cuda::{PipelineTuning, Tuning};
use batchnorm_gpu_tests::Machine;

/// Waiting for a GPU spoils every capture on it, so a test that captures runs alone.
static TURNS: RwLock<()> = RwLock::new(());

/// Runs a test on the first GPU, beside others. Where there is none, it says so.
fn on_gpu(test: impl FnOnce(Machine, &'static Gpu)) {
    let _turn = TURNS.read().unwrap_or_else(PoisonError::into_inner);
    start(test);
}

fn alone_on_gpu(test: impl FnOnce(Machine, &'static Gpu)) {
    let _turn = TURNS.write().unwrap_or_else(PoisonError::into_inner);
    start(test);
}

fn start(test: impl FnOnce(Machine, &'static Gpu)) {
    if let Some(machine) = Machine::get() {
        test(machine, Gpu::new(0).unwrap());
    }
}

/// Our kernels with barriers for free, so that even small tensors are spread over teams of blocks.
fn in_teams(adjust: impl FnOnce(&mut Tuning)) -> Cuda {
    let mut tuning = Tuning::default();
    (tuning.barrier_us, tuning.channel_block_us, tuning.latency_us) = (0.0, 0.0, 1e3);
    adjust(&mut tuning);
    Cuda::new().with_tuning(tuning)
}

/// The pipeline with a reward for each exchange, so that one team takes many channel blocks.
/// Every tensor counts as large, and none as too narrow.
fn pipelined_in_teams(adjust: impl FnOnce(&mut PipelineTuning)) -> Cuda {
    let in_teams = in_teams(|tuning| {
        let it = &mut tuning.pipeline;
        (it.exchange, it.cooperation) = (-1e6, -1e6);
        (it.small_bytes, it.least_row_bytes, it.least_plane_bytes) = (0, 0, 0);
        adjust(it);
    });
    in_teams.pipelined()
}
