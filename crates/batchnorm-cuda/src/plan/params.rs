//! A schedule as the kernel's argument, lacking only what a call adds.

use batchnorm_core::{Access, Activation, Arg, Geometry, Pass, Problem};
use bytemuck::Zeroable;

use super::schedule::Schedule;
use super::shape::{Lanes, THREADS};
use crate::abi::{self, Axis, Params, WARP, Walk};

pub(crate) fn params(problem: &Problem, schedule: &Schedule) -> Params {
    let adds = |arg| problem.access(arg) == Some(Access::Accumulate);
    let flags = [
        (abi::FROZEN, problem.pass() == Pass::FrozenBackward),
        (abi::ADD_TO_DX, adds(Arg::Dx)),
        (abi::ADD_TO_DRESIDUAL, adds(Arg::DResidual)),
        (abi::ADD_TO_DSCALE, adds(Arg::DScale)),
        (abi::ADD_TO_DSHIFT, adds(Arg::DShift)),
        (abi::TWO_STAGES, schedule.two_stages),
    ];
    let (x, count) = (problem.x(), problem.x().values_per_channel());
    let mut others = x.dims().to_vec();
    others.remove(x.channel_axis());
    Params {
        count: count as f64,
        shrink: 1.0 / count.next_power_of_two() as f64,
        epsilon: problem.epsilon(),
        slope: if let Activation::LeakyRelu { slope } = problem.activation() { slope } else { 0.0 },
        flags: flags.into_iter().filter(|&(_, set)| set).map(|(flag, _)| flag).sum(),
        ranks: problem.ranks() as u64,
        line: others[others.len() - 1] as u64,
        sample_positions: (count / others[0].max(1)) as u64,
        walk: walk(problem, schedule),
        ..Params::zeroed()
    }
}

fn walk(problem: &Problem, schedule: &Schedule) -> Walk {
    let (shape, geometry) = (&schedule.shape, Geometry::new(problem, Arg::X));
    let mut axes = [Axis::zeroed(); _];
    for (packed, axis) in axes.iter_mut().zip(&shape.axes) {
        *packed = Axis::new(axis, if shape.uniform { 32 } else { 64 });
    }
    let channel_strides = Arg::TENSORS.map(|arg| geometry.channel_axis(arg).stride as u64);
    let (lanes, x) = (shape.lanes.count(problem.dtype()) as u64, Arg::X as usize);
    let pitch = if shape.lanes == Lanes::Mixed { axes[0].strides[x] } else { channel_strides[x] };
    Walk {
        channels: problem.channels() as u64,
        channel_blocks: schedule.channel_blocks as u64,
        positions: shape.positions() as u64,
        block_channels: shape.block_channels as u32,
        span: shape.span as u32,
        width: shape.width as u32,
        rows: schedule.rows() as u32,
        // The pipeline has twice the threads, and keeps the other half for other work.
        sub_warp: 1 << (THREADS / shape.block_channels).min(WARP).ilog2(),
        team: schedule.team as u32,
        teams: schedule.teams as u32,
        iterations: schedule.iterations as u32,
        kept: schedule.kept as u32,
        axis_count: shape.axes.len() as u32,
        plane: geometry.inner().size as u32,
        pitch: (pitch / lanes) as u32,
        gap: (axes[1].strides[x] / lanes).saturating_sub(axes[0].size) as u32,
        relu_mask_pitch: shape.relu_mask_pitch() as u32,
        coefficients_at: schedule.shared.coefficients_at as u32,
        warp_sums_at: schedule.shared.warp_sums_at as u32,
        slots_at: schedule.shared.slots_at as u32,
        stash_at: schedule.shared.stash_at as u32,
        channel_strides,
        blocking_shifts: Arg::TENSORS.map(|arg| geometry.channel_axis(arg).block.ilog2()),
        axes,
    }
}
