//! Scheduling the pipeline: which problems it takes, how wide a channel block is, and how many teams
//! there are.

use batchnorm_core::{Access, Arg, Pass, Problem};

use super::planner::Planner;
use super::schedule::{Schedule, Shared};
use super::shape::{Lanes, Shape};
use super::variant::Variant;
use crate::abi::{CHANNEL_BYTES, COEFFICIENTS_BYTES, MOST_COUNTED, MOST_PIPELINED};
use crate::abi::{VECTOR_BYTES, WARP};

/// Below this epsilon, a variance that vanishes in float would show in `y`. Only the general kernel
/// tells such a channel from a dead one.
const LEAST_EPSILON: f64 = 1e-30;

/// The schedule that should be fastest, if the pipeline can run the problem and suits it.
pub(super) fn best(planner: Planner, relu_mask: bool) -> Option<Schedule> {
    let (problem, tuning) = (planner.problem, &planner.tuning.pipeline);
    let shape = shape(planner).filter(|_| takes(problem))?;
    let dresidual = problem.has(Arg::DResidual);
    let variant = Variant { pipeline: true, relu_mask, dresidual, ..Variant::new(problem, &shape) };
    if !variant.exists() || planner.limits.capability < variant.oldest_capability() {
        return None;
    }

    // Two sets of channels, two of their coefficients, and a pair of floats for each warp.
    let channels = shape.block_channels;
    let coefficients_at = 2 * channels * CHANNEL_BYTES;
    let warp_sums_at = coefficients_at + 2 * channels * COEFFICIENTS_BYTES;
    let stash_at = warp_sums_at + variant.threads() / WARP * channels * 2 * size_of::<f32>();
    let budget = planner.limits.shared_bytes_per_block.min(tuning.shared_bytes);
    let room = budget.saturating_sub(stash_at) / variant.kept_row_bytes();
    let lone = Schedule {
        channel_blocks: problem.channels() / channels,
        shared: Shared { coefficients_at, warp_sums_at, slots_at: stash_at, stash_at },
        shape,
        variant,
        team: 1,
        teams: 1,
        iterations: 0,
        kept: 0,
        two_stages: false,
        multiprocessors: planner.cooperating(),
    };
    let sized = |team: usize| {
        let (iterations, limits) = (lone.iterations_of(team), planner.limits);
        let most_blocks = if team > 1 { lone.multiprocessors } else { limits.multiprocessors };
        Schedule {
            team,
            teams: lone.channel_blocks.min(most_blocks / team),
            iterations,
            kept: iterations.min(room),
            two_stages: team * channels > tuning.most_messages,
            ..lone.clone()
        }
    };
    let most_teams = if planner.limits.cooperative { lone.multiprocessors } else { 0 };
    let filling = (1..=most_teams).map(|teams| lone.multiprocessors / teams);
    let teams = [1].into_iter().chain(filling.map(|team| team.min(lone.iterations_of(1))));
    let fits = |it: &Schedule| {
        it.iterations <= MOST_PIPELINED
            && it.shared_bytes() <= planner.limits.shared_bytes_per_block
    };
    teams.map(sized).filter(fits).min_by(|a, b| cost(planner, a).total_cmp(&cost(planner, b)))
}

fn takes(problem: &Problem) -> bool {
    let (x, writes) = (problem.x(), |arg| problem.access(arg) == Some(Access::Write));
    let outputs = match problem.pass() {
        Pass::Forward => problem.epsilon() >= LEAST_EPSILON,
        Pass::Backward => {
            writes(Arg::Dx) && (writes(Arg::DResidual) || !problem.has(Arg::DResidual))
        }
        _ => false,
    };
    let vectors = x.len() * problem.dtype().size() / VECTOR_BYTES;
    outputs && x.is_dense() && x.block() == 1 && (1..MOST_COUNTED).contains(&vectors)
}

/// It depends on `x` alone, so that forward and backward lay the ReLU mask out alike.
fn shape(Planner { problem, tuning, .. }: Planner) -> Option<Shape> {
    let (tuning, dtype) = (&tuning.pipeline, problem.dtype());
    let lanes = Lanes::Alike.count(dtype);
    let small = problem.x().len() * dtype.size() <= tuning.small_bytes;
    let widest = if small { tuning.small_row_bytes } else { tuning.row_bytes } / VECTOR_BYTES;
    let suits = |it: &Shape| {
        let (regular, shortest) = match it.lanes {
            Lanes::Alike => {
                let planar = (it.block_channels, it.width) == (1, 1);
                (planar && it.axes[0].strides[Arg::X] == lanes, tuning.least_plane_bytes)
            }
            Lanes::Mixed => {
                let rows =
                    it.span == 1 && it.axes.len() == 1 && it.block_channels == it.width * lanes;
                let even = problem.channels().is_multiple_of(it.block_channels);
                let width = it.width.is_power_of_two() && it.width <= widest.min(WARP);
                (rows && even && width, tuning.least_row_bytes)
            }
            Lanes::One | Lanes::Ragged => return false,
        };
        it.uniform && regular && (small || it.run_bytes.is_none_or(|run| run >= shortest))
    };
    Shape::all(problem, lanes).into_iter().filter(suits).max_by_key(|it| it.width)
}

/// An estimate of the time, in units of one vector for each thread of a full GPU.
fn cost(planner: Planner, schedule: &Schedule) -> f64 {
    let (tuning, multiprocessors) = (&planner.tuning.pipeline, planner.limits.multiprocessors);
    let (inputs, others) = planner.tensors();
    let unit_bytes = (multiprocessors * schedule.variant.threads() * VECTOR_BYTES) as f64;
    let reread = (schedule.iterations - schedule.kept) as f64 * inputs;
    let uncached = (reread - planner.cached_bytes() / unit_bytes).max(0.0);
    let vectors = schedule.iterations as f64 * (inputs + others) + uncached;
    let round = |teams: usize| {
        let busy = (teams * schedule.team) as f64 / multiprocessors as f64;
        if teams == 0 { 0.0 } else { vectors * busy.max(tuning.saturating_share) + tuning.exchange }
    };
    let Schedule { channel_blocks, teams, .. } = *schedule;
    let start = if schedule.is_cooperative() { tuning.cooperation } else { 0.0 };
    start + (channel_blocks / teams) as f64 * round(teams) + round(channel_blocks % teams)
}
