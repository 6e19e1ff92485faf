//! Scheduling the general kernel: a shape, and how many blocks share each channel block.

use super::planner::{Planner, RESERVED_SHARED_BYTES};
use super::schedule::{Schedule, Shared};
use super::shape::{Lanes, Shape};
use super::variant::{ActivationKind, Variant};
use crate::abi::{CHANNEL_BYTES, MOST_COUNTED, VECTOR_BYTES};

/// The least that memory delivers.
const BURST_BYTES: usize = 64;

/// What reading a byte again from the L2 cache costs, beside reading it from memory.
const L2_COST: f64 = 0.3;

/// The schedule that should be fastest, of those that move `lanes` elements at once.
pub(super) fn best(planner: Planner, lanes: usize) -> Option<Schedule> {
    let mut best: Option<(f64, Schedule)> = None;
    for shape in Shape::all(planner.problem, lanes) {
        let variant = Variant::new(planner.problem, &shape);
        let mut schedule = alone(planner, shape, variant);
        for team in team_sizes(planner, &schedule) {
            resize(planner, &mut schedule, team);
            let cost = microseconds(planner, &schedule);
            if best.as_ref().is_none_or(|(least, _)| cost < *least) {
                best = Some((cost, schedule.clone()));
            }
        }
    }
    best.map(|(_, schedule)| schedule)
}

/// The schedule that does the channels' algebra, and touches none of their values.
pub(crate) fn channels_only(planner: Planner) -> Schedule {
    let shape = Shape::channels_only(planner.problem);
    let variant = Variant {
        reduces: false,
        activation: ActivationKind::default(),
        residual: false,
        ..Variant::new(planner.problem, &shape)
    };
    alone(planner, shape, variant)
}

/// The schedule with one block for each channel block.
fn alone(planner: Planner, shape: Shape, variant: Variant) -> Schedule {
    let slots_at = (shape.block_channels * CHANNEL_BYTES).next_multiple_of(VECTOR_BYTES);
    let mut schedule = Schedule {
        channel_blocks: planner.problem.channels().div_ceil(shape.block_channels),
        shared: Shared {
            slots_at,
            stash_at: slots_at + variant.slots_bytes(),
            ..Shared::default()
        },
        shape,
        variant,
        team: 0,
        teams: 0,
        iterations: 0,
        kept: 0,
        two_stages: false,
        multiprocessors: planner.cooperating(),
    };
    resize(planner, &mut schedule, 1);
    schedule
}

fn team_sizes(planner: Planner, schedule: &Schedule) -> Vec<usize> {
    let room = schedule.multiprocessors * blocks_per_multiprocessor(planner, schedule);
    let all_iterations = schedule.iterations_of(1).max(1);
    let doubling = (0..usize::BITS).map(|power| 1 << power);
    let mut sizes: Vec<usize> = if !schedule.variant.reduces {
        let most = planner.tuning.streaming_iterations.max(1);
        let iterations = doubling.take_while(|&iterations| iterations < most).chain([most]);
        iterations.map(|iterations| all_iterations.div_ceil(iterations)).collect()
    } else if planner.limits.cooperative {
        let filling = (1..=room.min(schedule.channel_blocks)).map(|teams| room / teams);
        filling.chain(doubling.take_while(|&team| team < room)).collect()
    } else {
        vec![1]
    };
    let largest = all_iterations.min(MOST_COUNTED / schedule.rows());
    sizes.iter_mut().for_each(|team| *team = largest.min(*team));
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

fn resize(planner: Planner, schedule: &mut Schedule, team: usize) {
    let (variant, iterations) = (schedule.variant, schedule.iterations_of(team));
    let keeps = variant.reduces && variant.lanes != Lanes::One && planner.tensors().1 > 0.0;
    let room = shared_budget(planner, &variant).saturating_sub(schedule.shared.stash_at);
    let kept = if keeps { iterations.min(room / variant.kept_row_bytes()) } else { 0 };
    schedule.two_stages = team * schedule.shape.block_channels > planner.tuning.most_partials;
    (schedule.team, schedule.iterations, schedule.kept) = (team, iterations, kept);
    let most_blocks = match schedule.is_cooperative() {
        true => schedule.multiprocessors * blocks_per_multiprocessor(planner, schedule),
        false => MOST_COUNTED,
    };
    schedule.teams = schedule.channel_blocks.min(most_blocks / team).max(1);
}

fn shared_budget(Planner { limits, tuning, .. }: Planner, variant: &Variant) -> usize {
    let all = limits.shared_bytes_per_multiprocessor.saturating_sub(tuning.l1_bytes);
    let share = (all / variant.blocks()).saturating_sub(RESERVED_SHARED_BYTES);
    share.min(limits.shared_bytes_per_block)
}

/// What planning expects. The driver has the last word, once the variant is loaded.
fn blocks_per_multiprocessor(planner: Planner, schedule: &Schedule) -> usize {
    let each = schedule.shared.stash_at + RESERVED_SHARED_BYTES;
    schedule.variant.blocks().min(planner.limits.shared_bytes_per_multiprocessor / each).max(1)
}

/// An estimate of the time. The blocks on the GPU take their channel blocks in *rounds*. A round
/// lasts as long as its traffic or one block's chain of loads, whichever is longer, plus fixed costs.
fn microseconds(planner: Planner, schedule: &Schedule) -> f64 {
    let (Schedule { shape, variant, iterations, kept, .. }, tuning) = (schedule, planner.tuning);
    let (inputs, others) = planner.tensors();
    let vector_bytes = shape.lanes.count(variant.dtype) * variant.dtype.size();
    let iteration_bytes = (schedule.rows() * shape.width * vector_bytes) as f64;
    let waste = shape.run_bytes.map_or(1.0, |run| {
        // A run that does not end on a burst straddles one more, on average.
        let straddled = if run.is_multiple_of(BURST_BYTES) { 0 } else { BURST_BYTES };
        ((run + straddled) as f64 + tuning.seek_bytes) / run as f64
    });
    let twice = variant.reduces && others > 0.0;
    let again = if twice { (iterations - kept) as f64 } else { 0.0 };
    let waits = iterations.div_ceil(variant.unrolled()) * (1 + usize::from(twice));
    let barriers = usize::from(schedule.is_cooperative()) * (1 + usize::from(schedule.two_stages));

    let round = |blocks: usize| {
        let bytes = blocks as f64 * iteration_bytes * waste;
        let reread = bytes * again * inputs;
        let cached = reread.min(planner.cached_bytes());
        let once = bytes * *iterations as f64 * (inputs + others);
        let bandwidth = tuning.bytes_per_us * planner.limits.multiprocessors as f64;
        let traffic = (once + reread - cached * (1.0 - L2_COST)) / bandwidth;
        let chain = waits as f64 * tuning.latency_us;
        traffic.max(chain) + tuning.channel_block_us + barriers as f64 * tuning.barrier_us
    };
    let resident = planner.limits.multiprocessors * blocks_per_multiprocessor(planner, schedule);
    let at_once = schedule.blocks().min(resident);
    let blocks = schedule.channel_blocks * schedule.team;
    let last = if blocks.is_multiple_of(at_once) { 0.0 } else { round(blocks % at_once) };
    // The counters of a cooperative launch are cleared first, which takes about a barrier.
    let clearing = if schedule.is_cooperative() { tuning.barrier_us } else { 0.0 };
    (blocks / at_once) as f64 * round(at_once) + last + clearing
}
