//! Running a call. This file hands out its channel blocks, `pass` composes each pass from steps,
//! `step` cuts a step into tasks and tiles, and `tile` calls the kernel.

mod arrays;
mod context;
mod pass;
mod scratch;
mod step;
mod tile;

use std::sync::atomic::AtomicBool;

use batchnorm_core::{Arg, Call, DType, Filled};

use crate::plan::{CpuPlan, Sharing};
use crate::stats::{self, Count, Samples};
use crate::threads::{Executor, Order, Parallelism, Pool, TaskMemory};
use context::Context;
use pass::ChannelBlock;
use scratch::{BlockScratch, Scratch};

/// # Safety
///
/// `call` must be for the plan's problem, with the plan's scratch and any ReLU mask that it names.
pub(crate) unsafe fn run(plan: &CpuPlan, executor: &dyn Executor, call: &Call) -> Filled {
    let CpuPlan { tiling, schedule, scratch: layout, .. } = plan;
    // SAFETY: the call's scratch has the plan's size, and is lent to this call alone.
    let mut scratch = unsafe { Scratch::of(call, layout) };
    let mask = call.validity().map(|validity| {
        let bits = bytemuck::cast_slice_mut(scratch.take(layout.mask));
        stats::fill_mask(bits, validity);
        let samples = Samples::new(&tiling.geometry, |position| stats::next_valid(bits, position));
        let lens = [tiling.geometry.inner().size, tiling.row_positions()];
        stats::spread_rows(bits, tiling.geometry.rows(), lens);
        (validity.count(), samples, &*bits)
    });
    let everything = tiling.geometry.rows() * tiling.geometry.inner().size;
    let (count, samples, valid) = match &mask {
        Some((count, samples, bits)) => (*count, samples, *bits),
        None => (everything, &plan.samples, &[][..]),
    };
    let skipped_relu_mask = AtomicBool::new(false);
    let context =
        Context { plan, call, count: Count::new(count), samples, valid, skipped_relu_mask };

    let pool = Pool { executor, workers: schedule.workers };
    let blocks = tiling.channels.div_ceil(schedule.block);
    match schedule.sharing {
        Sharing::WholeBlocks => {
            let memory = TaskMemory { workers: scratch.rest(), results: &mut [], result_len: 0 };
            Parallelism::new(pool, memory).for_each(blocks, Order::Ascending, &|own, tasks| {
                let (block, memory) = Scratch::from(own).for_a_block(layout);
                let alone = Parallelism::new(Pool { workers: 1, ..pool }, memory);
                // SAFETY: each channel block is one task, which is handed out once.
                unsafe { run_blocks(&context, &mut tasks.map(|task| task.index), block, alone) };
            });
        }
        Sharing::EachStep => {
            let (block, memory) = scratch.for_a_block(layout);
            // SAFETY: this thread takes the channel blocks one after another.
            unsafe {
                run_blocks(&context, &mut (0..blocks), block, Parallelism::new(pool, memory))
            };
        }
        Sharing::WholePass => {
            let results = scratch.take(layout.results);
            let memory = TaskMemory { workers: scratch.rest(), results, result_len: layout.result };
            pool.each_worker(plan.moments.grid.tasks(tiling.channels), memory, &|forked, own| {
                let (block, memory) = Scratch::from(own).for_a_block(layout);
                let forked = Parallelism::forked(forked, memory);
                // SAFETY: the workers of this one fork share the only channel block.
                unsafe { run_blocks(&context, &mut (0..blocks), block, forked) };
            });
        }
    }
    let has_mask = !call.address::<u8>(Arg::Workspace).is_null();
    if has_mask && !context.skipped_relu_mask.into_inner() { Filled::Yes } else { Filled::No }
}

/// # Safety
///
/// These channel blocks must belong to these threads alone.
unsafe fn run_blocks<'a>(
    context: &Context,
    blocks: &mut dyn Iterator<Item = usize>,
    mut scratch: BlockScratch<'a>,
    mut threads: Parallelism<'a>,
) {
    let CpuPlan { tiling, schedule, .. } = context.plan;
    for start in blocks.map(|block| block * schedule.block) {
        let channels = start..tiling.channels.min(start + schedule.block);
        let (scratch, threads) = (&mut scratch, &mut threads);
        // SAFETY: the threads have these channels alone, and `P` is the problem's parameter type.
        unsafe {
            match context.problem().dtype() {
                DType::F64 => {
                    ChannelBlock::<f64>::new(context, channels, scratch, threads).run(context)
                }
                _ => ChannelBlock::<f32>::new(context, channels, scratch, threads).run(context),
            }
        }
    }
}
