//! Choosing a shape, and how many blocks share each group of channels.

use batchnorm_core::{Access, Arg, Problem};

use crate::Tuning;
use crate::gpu::Limits;
use crate::params::{CHANNEL_BYTES, MOST_COUNTED, THREADS};
use crate::shape::{Lanes, Shape, VECTOR_BYTES};
use crate::variant::Variant;

/// The shared memory that the driver takes for each block.
const RESERVED_SHARED_BYTES: usize = 1024;

/// The least that memory delivers.
const BURST_BYTES: usize = 64;

/// What reading a byte again from the L2 cache costs, beside reading it from memory.
const L2_COST: f64 = 0.3;

/// A grid of `teams × team` blocks. Each team takes every `teams`th group of channels.
///
/// With nothing to sum, every group has a team, and blocks never meet. Otherwise a team of several
/// blocks meets at barriers, so all the blocks must be on the GPU at once.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    pub(crate) shape: Shape,
    pub(crate) variant: Variant,
    pub(crate) groups: usize,
    pub(crate) team: usize,
    pub(crate) teams: usize,
    /// The most vectors that a thread takes of one group.
    pub(crate) steps: usize,
    /// How many of them it keeps in shared memory between the two sweeps.
    pub(crate) kept_steps: usize,
    /// Where shared memory has the lanes' sums, after the channels.
    pub(crate) slots_at: usize,
    /// Where it has the kept steps, after those.
    pub(crate) stash_at: usize,
    /// Whether a team adds up its partial sums once, between two barriers.
    pub(crate) two_stages: bool,
}

impl Schedule {
    pub(crate) fn is_cooperative(&self) -> bool {
        self.variant.reduces && self.team > 1
    }

    pub(crate) fn shared_bytes(&self) -> usize {
        self.stash_at + self.kept_steps * THREADS * self.variant.kept_bytes()
    }
}

/// Schedules one problem on one GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scheduler<'a> {
    pub(crate) problem: &'a Problem,
    pub(crate) limits: &'a Limits,
    pub(crate) tuning: &'a Tuning,
}

impl Scheduler<'_> {
    /// The schedule that should be fastest, of those that move `lanes` elements at once.
    pub(crate) fn best(&self, lanes: usize) -> Option<Schedule> {
        let mut best: Option<(f64, Schedule)> = None;
        for shape in Shape::all(self.problem, lanes) {
            let variant = Variant::new(self.problem, &shape);
            let mut schedule = self.alone(shape, variant);
            for team in self.team_sizes(&schedule) {
                self.resize(&mut schedule, team);
                let cost = self.microseconds(&schedule);
                if best.as_ref().is_none_or(|(least, _)| cost < *least) {
                    best = Some((cost, schedule.clone()));
                }
            }
        }
        best.map(|(_, schedule)| schedule)
    }

    /// The schedule with one block for each group.
    pub(crate) fn alone(&self, shape: Shape, variant: Variant) -> Schedule {
        let slots_at = (shape.group * CHANNEL_BYTES).next_multiple_of(VECTOR_BYTES);
        // Two sums for each lane of a mixed vector, and otherwise two doubles.
        let lane_sums = shape.lanes.count(variant.dtype) * 2 * variant.dtype.param().size();
        let slot_bytes = if shape.lanes == Lanes::Mixed { lane_sums } else { 2 * size_of::<f64>() };
        let mut schedule = Schedule {
            groups: self.problem.channels().div_ceil(shape.group),
            stash_at: slots_at + if variant.reduces { THREADS * slot_bytes } else { 0 },
            slots_at,
            shape,
            variant,
            team: 0,
            teams: 0,
            steps: 0,
            kept_steps: 0,
            two_stages: false,
        };
        self.resize(&mut schedule, 1);
        schedule
    }

    fn team_sizes(&self, schedule: &Schedule) -> Vec<usize> {
        let (shape, slots) = (&schedule.shape, self.resident_blocks(schedule));
        let all_steps = shape.positions().div_ceil(shape.rows()).max(1);
        let doubling = (0..usize::BITS).map(|power| 1 << power);
        let mut sizes: Vec<usize> = if !schedule.variant.reduces {
            let most = self.tuning.streaming_steps.max(1);
            let steps = doubling.take_while(|&steps| steps < most).chain([most]);
            steps.map(|steps| all_steps.div_ceil(steps)).collect()
        } else if self.limits.cooperative {
            let filling = (1..=slots.min(schedule.groups)).map(|teams| slots / teams);
            filling.chain(doubling.take_while(|&team| team < slots)).collect()
        } else {
            vec![1]
        };
        let largest = all_steps.min(MOST_COUNTED / shape.rows());
        sizes.iter_mut().for_each(|team| *team = largest.min(*team));
        sizes.sort_unstable();
        sizes.dedup();
        sizes
    }

    fn resize(&self, schedule: &mut Schedule, team: usize) {
        let Schedule { shape, variant, .. } = &*schedule;
        let steps = shape.positions().div_ceil(shape.rows() * team);
        let keeps = variant.reduces && shape.lanes != Lanes::One && self.tensors().1 > 0.0;
        let room = self.shared_budget(variant).saturating_sub(schedule.stash_at);
        let kept = if keeps { steps.min(room / (THREADS * variant.kept_bytes())) } else { 0 };
        schedule.two_stages = team * shape.group > self.tuning.most_partials;
        (schedule.team, schedule.steps, schedule.kept_steps) = (team, steps, kept);
        let most_blocks =
            if schedule.is_cooperative() { self.resident_blocks(schedule) } else { MOST_COUNTED };
        schedule.teams = schedule.groups.min(most_blocks / team).max(1);
    }

    fn shared_budget(&self, variant: &Variant) -> usize {
        let all = self.limits.shared_bytes_per_multiprocessor.saturating_sub(self.tuning.l1_bytes);
        let share = (all / variant.blocks()).saturating_sub(RESERVED_SHARED_BYTES);
        share.min(self.limits.shared_bytes_per_block)
    }

    /// The blocks that fit on the GPU at once.
    fn resident_blocks(&self, schedule: &Schedule) -> usize {
        let by_memory = self.limits.shared_bytes_per_multiprocessor
            / (schedule.stash_at + RESERVED_SHARED_BYTES);
        self.limits.multiprocessors * schedule.variant.blocks().min(by_memory).max(1)
    }

    /// How many tensors are read to be summed, and how many others are read or written.
    fn tensors(&self) -> (f64, f64) {
        let writes = |arg| self.problem.access(arg) != Some(Access::Read);
        let outputs = self.problem.tensors().filter(|&(arg, _)| writes(arg)).count();
        let others = outputs + usize::from(outputs > 0 && self.problem.has(Arg::Residual));
        (if self.problem.pass().is_backward() { 2.0 } else { 1.0 }, others as f64)
    }

    /// An estimate of the time. The blocks on the GPU take their groups in *rounds*. A round lasts
    /// as long as its traffic or one block's chain of loads, whichever is longer, plus fixed costs.
    fn microseconds(&self, schedule: &Schedule) -> f64 {
        let (Schedule { shape, variant, .. }, tuning) = (schedule, self.tuning);
        let (inputs, others) = self.tensors();
        let vector_bytes = shape.lanes.count(variant.dtype) * variant.dtype.size();
        let step_bytes = (shape.rows() * shape.width * vector_bytes) as f64;
        let waste = shape.run_bytes.map_or(1.0, |run| {
            // A run that does not end on a burst straddles one more, on average.
            let straddled = if run.is_multiple_of(BURST_BYTES) { 0 } else { BURST_BYTES };
            ((run + straddled) as f64 + tuning.seek_bytes) / run as f64
        });
        let twice = variant.reduces && others > 0.0;
        let again = if twice { (schedule.steps - schedule.kept_steps) as f64 } else { 0.0 };
        let batches = schedule.steps.div_ceil(variant.batch()) * (1 + usize::from(twice));
        let barriers =
            usize::from(schedule.is_cooperative()) * (1 + usize::from(schedule.two_stages));

        let round = |blocks: usize| {
            let step_bytes = blocks as f64 * step_bytes * waste;
            let reread = step_bytes * again * inputs;
            let cached = reread.min(self.limits.l2_bytes as f64 * tuning.l2_share);
            let once = step_bytes * schedule.steps as f64 * (inputs + others);
            let bandwidth = tuning.bytes_per_us * self.limits.multiprocessors as f64;
            let traffic = (once + reread - cached * (1.0 - L2_COST)) / bandwidth;
            let chain = batches as f64 * tuning.latency_us;
            traffic.max(chain) + tuning.group_us + barriers as f64 * tuning.barrier_us
        };
        let at_once = (schedule.teams * schedule.team).min(self.resident_blocks(schedule));
        let blocks = schedule.groups * schedule.team;
        let last = if blocks.is_multiple_of(at_once) { 0.0 } else { round(blocks % at_once) };
        // The counters of a cooperative launch are cleared first, which takes about a barrier.
        let clearing = if schedule.is_cooperative() { tuning.barrier_us } else { 0.0 };
        (blocks / at_once) as f64 * round(at_once) + last + clearing
    }
}

#[cfg(test)]
mod tests {
    use batchnorm_core::{
        Buffer, BufferMut, DType, Device, Layout, Op, Pass, SavedRef, View, ViewMut,
    };
    use itertools::iproduct;

    use super::*;

    const H100: Limits = Limits {
        multiprocessors: 132,
        shared_bytes_per_multiprocessor: 228 << 10,
        shared_bytes_per_block: 227 << 10,
        l2_bytes: 50 << 20,
        cooperative: true,
    };

    /// Large shapes that are awkward in some way: one channel, one sample, short planes, odd sizes.
    const SHAPES: [&[usize]; 12] = [
        &[256, 64, 112, 112],
        &[256, 256, 56, 56],
        &[256, 256, 14, 14],
        &[256, 2048, 7, 7],
        &[256, 144, 28, 28],
        &[256, 3, 224, 224],
        &[64, 1, 512, 512],
        &[1, 45, 64, 80, 80],
        &[256, 80, 1000],
        &[32768, 128, 5],
        &[32768, 1000],
        &[1_000_000, 50],
    ];

    fn schedule(layout: &Layout, dtype: DType, pass: Pass, limits: &Limits) -> Schedule {
        let (address, device) = (std::ptr::without_provenance_mut(256), Device::Cuda(0));
        // SAFETY: the op is never run.
        let (x, output, [array, saved]) = unsafe {
            let params = |arrays| {
                Buffer::from_raw_parts(address, arrays * layout.channels(), dtype.param(), device)
            };
            let x = Buffer::from_raw_parts(address, layout.span(), dtype, device);
            (
                x,
                BufferMut::from_raw_parts(address, layout.span(), dtype, device),
                [1, 4].map(params),
            )
        };
        let (x, output) = (View::new(x, layout).unwrap(), ViewMut::new(output, layout).unwrap());
        let op = match pass {
            Pass::Inference => Op::inference(x, output, array, array),
            Pass::Forward => Op::forward(x, output),
            _ => Op::backward(x, x, SavedRef::lent(saved)).dx(output),
        };
        let scheduler =
            Scheduler { problem: &op.problem().unwrap(), limits, tuning: &Tuning::default() };
        scheduler.best(Lanes::Alike.count(dtype)).expect("it moves vectors")
    }

    #[test]
    fn large_tensors_fill_an_h100_with_vectors() {
        let orders = [Layout::channels_first, Layout::channels_last];
        let passes = [Pass::Inference, Pass::Forward, Pass::Backward];
        for (dims, order, dtype, pass) in
            iproduct!(SHAPES, orders, [DType::F32, DType::F16], passes)
        {
            let layout = order(dims).unwrap();
            let it = schedule(&layout, dtype, pass, &H100);
            let name = format!("{pass} {dtype} {dims:?} {layout}: {it}");
            let blocks = it.teams * it.team;
            assert!(blocks >= 120 && it.shape.rows() * it.shape.width > THREADS / 2, "{name}");
            assert!(!it.is_cooperative() || blocks <= 2 * H100.multiprocessors, "{name}");
            let both = 2 * (it.shared_bytes() + RESERVED_SHARED_BYTES);
            assert!(both <= H100.shared_bytes_per_multiprocessor, "{name}");
        }
    }

    #[test]
    fn a_step_of_the_longest_channel_is_counted_in_32_bits() {
        let layout = Layout::channels_first(&[1, 1, 1 << 40]).unwrap();
        let it = schedule(&layout, DType::F16, Pass::Inference, &H100);
        assert!(it.team * it.shape.rows() <= MOST_COUNTED, "{it}");
    }

    #[test]
    fn what_fits_on_chip_is_read_once_and_what_is_tiny_takes_no_barrier() {
        let forward = |dims: &[usize], limits| {
            schedule(&Layout::channels_first(dims).unwrap(), DType::F32, Pass::Forward, limits)
        };
        let fitting = forward(&[64, 64, 32, 32], &H100);
        assert_eq!(fitting.kept_steps, fitting.steps, "{fitting}");
        assert!(!forward(&[16, 64], &H100).is_cooperative());
        assert!(!forward(SHAPES[0], &Limits { cooperative: false, ..H100 }).is_cooperative());
    }
}
