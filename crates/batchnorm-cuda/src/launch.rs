//! One launch of the kernel: its argument, its scratch, and queueing it.

use std::fmt;
use std::sync::OnceLock;

use batchnorm_core::{Access, Activation, Arg, Call, Estimator, Geometry, Momentum, Pass, Problem};
use batchnorm_core::{Reason, Result};
use bytemuck::Zeroable;
use cudarc::driver::result;

use crate::compile::Function;
use crate::gpu::failure;
use crate::params::{self, ARGS, ARRIVALS_BYTES, Flag, MOST_COUNTED, PARTIAL_BYTES, Params};
use crate::params::{THREADS, WARP, Walk};
use crate::schedule::Schedule;
use crate::shape::Lanes;
use crate::variant::Variant;
use crate::{Gpu, NAME};

/// A scheduled launch, lacking only a call's addresses.
///
/// Its scratch holds the copy of the batch counter, each team's counter of arrivals, and each
/// team's two tables of partial sums. Any part may be empty.
#[derive(Debug)]
pub(crate) struct Launch {
    gpu: &'static Gpu,
    pub(crate) schedule: Schedule,
    /// Loaded on first use.
    function: OnceLock<Function>,
    template: Params,
    arrivals_at: usize,
    partials_at: usize,
    pub(crate) scratch_bytes: usize,
}

impl Launch {
    pub(crate) fn new(gpu: &'static Gpu, problem: &Problem, schedule: Schedule) -> Result<Self> {
        let Schedule { teams, team, steps, .. } = schedule;
        if steps > MOST_COUNTED {
            let (what, limit) = ("vectors a thread", MOST_COUNTED);
            return Err(Reason::TooLarge { what, limit, actual: steps }.from_backend(NAME));
        }
        let meeting = if schedule.is_cooperative() { teams } else { 0 };
        let arrivals_at = if problem.has(Arg::Batches) { ARRIVALS_BYTES } else { 0 };
        let partials_at = arrivals_at + meeting * ARRIVALS_BYTES;
        let partials = meeting * 2 * schedule.shape.group * (team + 1);
        Ok(Self {
            gpu,
            function: OnceLock::new(),
            template: template(problem, &schedule),
            arrivals_at,
            partials_at,
            scratch_bytes: partials_at + partials * PARTIAL_BYTES,
            schedule,
        })
    }

    /// The same launch of another variant.
    pub(crate) fn with_variant(&self, variant: Variant) -> Self {
        let schedule = Schedule { variant, ..self.schedule.clone() };
        Self { schedule, function: OnceLock::new(), ..*self }
    }

    /// Compiles and loads the kernel, unless that is done.
    #[inline]
    pub(crate) fn function(&self) -> Result<Function> {
        if let Some(&function) = self.function.get() {
            return Ok(function);
        }
        let function = self.gpu.function(&self.schedule.variant)?;
        Ok(*self.function.get_or_init(|| function))
    }

    /// The kernel's argument for a call.
    pub(crate) fn params(&self, call: &Call) -> Params {
        let address = |arg| call.address::<u8>(arg).expose_provenance() as u64;
        let (mut params, scratch) = (self.template, address(Arg::Scratch));
        params.to.args = ARGS.map(address);
        params.to.gates = address(Arg::Attachment);
        params.to.arrivals = scratch + self.arrivals_at as u64;
        params.to.partials = scratch + self.partials_at as u64;
        if let Some((momentum, estimator)) = call.update() {
            params.weight = momentum.weight_of_new(0);
            params.to.batches_before = if momentum == Momentum::Cumulative { scratch } else { 0 };
            params.flags |=
                if estimator == Estimator::Unbiased { Flag::Unbiased as u64 } else { 0 };
        }
        params
    }

    /// Queues the kernel on the call's stream.
    ///
    /// # Safety
    ///
    /// The addresses in `params` must be valid for the problem and the scratch of this launch, and
    /// its tensors must be aligned to its vectors.
    pub(crate) unsafe fn enqueue(&self, call: &Call, mut params: Params) -> Result<()> {
        let (function, schedule) = (self.function()?.0, &self.schedule);
        let (_current, stream) = (self.gpu.enter()?, call.stream().as_raw().cast());
        let grid = ((schedule.teams * schedule.team) as u32, 1, 1);
        let (block, shared) = ((THREADS as u32, 1, 1), schedule.shared_bytes() as u32);
        let mut to = params.to;
        let arguments = &mut [(&raw mut params).cast()];
        // SAFETY: the caller vouches for the addresses, and the driver copies the argument.
        let mut queue = || unsafe {
            if to.batches_before != 0 {
                let counter = *to.arg(Arg::Batches);
                result::memcpy_dtod_async(to.batches_before, counter, size_of::<u64>(), stream)?;
            }
            if !schedule.is_cooperative() {
                return result::launch_kernel(function, grid, block, shared, stream, arguments);
            }
            result::memset_d8_async(to.arrivals, 0, self.partials_at - self.arrivals_at, stream)?;
            result::launch_cooperative_kernel(function, grid, block, shared, stream, arguments)
        };
        queue().map_err(failure("launching the kernel"))
    }
}

fn template(problem: &Problem, schedule: &Schedule) -> Params {
    let adds = |arg| problem.access(arg) == Some(Access::Accumulate);
    let flags = [
        (Flag::Frozen, problem.pass() == Pass::FrozenBackward),
        (Flag::AddToDx, adds(Arg::Dx)),
        (Flag::AddToDResidual, adds(Arg::DResidual)),
        (Flag::AddToDScale, adds(Arg::DScale)),
        (Flag::AddToDShift, adds(Arg::DShift)),
        (Flag::TwoStages, schedule.two_stages),
    ];
    let count = problem.x().values_per_channel();
    Params {
        count: count as f64,
        shrink: 1.0 / count.next_power_of_two() as f64,
        epsilon: problem.epsilon(),
        slope: if let Activation::LeakyRelu { slope } = problem.activation() { slope } else { 0.0 },
        flags: flags.into_iter().filter(|&(_, set)| set).map(|(flag, _)| flag as u64).sum(),
        walk: walk(problem, schedule),
        ..Params::zeroed()
    }
}

fn walk(problem: &Problem, schedule: &Schedule) -> Walk {
    let (shape, geometry) = (&schedule.shape, Geometry::new(problem, Arg::X));
    let mut axes = [params::Axis::zeroed(); _];
    for (packed, axis) in axes.iter_mut().zip(&shape.axes) {
        *packed = params::Axis::new(axis, if shape.uniform { 32 } else { 64 });
    }
    Walk {
        channels: problem.channels() as u64,
        groups: schedule.groups as u64,
        positions: shape.positions() as u64,
        group: shape.group as u32,
        span: shape.span as u32,
        width: shape.width as u32,
        rows: shape.rows() as u32,
        crew: 1 << (THREADS / shape.group).min(WARP).ilog2(),
        team: schedule.team as u32,
        teams: schedule.teams as u32,
        steps: schedule.steps as u32,
        kept_steps: schedule.kept_steps as u32,
        axis_count: shape.axes.len() as u32,
        slots_at: schedule.slots_at as u32,
        stash_at: schedule.stash_at as u32,
        channel_strides: Arg::TENSORS.map(|arg| geometry.channel_axis(arg).stride as u64),
        block_shifts: Arg::TENSORS.map(|arg| geometry.channel_axis(arg).block.ilog2()),
        axes,
    }
}

/// For example `planar vectors, 64 groups of 1, 8 teams of 33, 24 steps, 22 kept`.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shape, groups, teams, team, steps, kept_steps, .. } = self;
        let family = if shape.group == 1 { "planar" } else { "interleaved" };
        let unit = if shape.lanes == Lanes::One { "elements" } else { "vectors" };
        write!(f, "{family} {unit}, {groups} groups of {}, {teams} teams of {team}", shape.group)?;
        write!(f, ", {steps} steps, {kept_steps} kept")
    }
}
