//! A call in progress: what its workers share, and handing out its groups.

use std::sync::atomic::AtomicBool;

use batchnorm_core::{Arg, Attached, Call, DType};

use crate::backend::Recipe;
use crate::channels::Count;
use crate::kernels::ValidityBits;
use crate::passes::{Group, Seat};
use crate::pivots::Samples;
use crate::schedule::Sharing;
use crate::team::{Crew, Order, Team};
use crate::validity;

/// Only [`run`] makes one, from a call that fits the recipe.
pub(crate) struct Job<'a> {
    pub(crate) recipe: &'a Recipe,
    pub(crate) call: &'a Call<'a>,
    /// The values in each channel, without padding.
    pub(crate) count: Count,
    pub(crate) samples: &'a Samples,
    pub(crate) validity: Option<ValidityBits>,
    /// Set when a tile went through f64, whose kernels leave no activation mask.
    pub(crate) gate_bits_incomplete: AtomicBool,
}

// SAFETY: the validity bits are only read once the job has been set up.
unsafe impl Sync for Job<'_> {}

/// # Safety
///
/// As for [`Kernel::run`](batchnorm_core::Kernel::run).
pub(crate) unsafe fn run(recipe: &Recipe, call: &Call) -> Attached {
    let Recipe { tiling, schedule, .. } = recipe;
    let mut job = Job {
        recipe,
        call,
        count: Count::new(tiling.geometry.rows() * tiling.geometry.inner().size),
        samples: &recipe.samples,
        validity: None,
        gate_bits_incomplete: AtomicBool::new(false),
    };
    let valid_samples;
    if let Some(given) = call.validity() {
        // SAFETY: this part of the scratch is for these bits, and no worker has started.
        let bits = unsafe { &mut *recipe.scratch.validity_bits(call.address(Arg::Scratch)) };
        validity::fill(bits, given);
        valid_samples =
            Samples::new(&tiling.geometry, |position| validity::next_valid(bits, position));
        (job.count, job.samples) = (Count::new(given.count()), &valid_samples);
        job.validity = Some(ValidityBits(bits.as_ptr()));
    }
    let everyone = Team { executor: &*recipe.executor, workers: schedule.workers };
    let groups = tiling.channels.div_ceil(schedule.group);
    match schedule.sharing {
        Sharing::WholeGroups => everyone.share(groups, Order::Ascending, &|worker, groups| {
            job.run_groups(Crew::Team(Team { workers: 1, ..everyone }), worker, groups);
        }),
        Sharing::EachStep => job.run_groups(Crew::Team(everyone), 0, &mut (0..groups)),
        Sharing::WholePass => everyone.fork(&|member| {
            job.run_groups(Crew::Member(member), member.worker, &mut (0..groups));
        }),
    }
    let attached =
        !call.address::<u8>(Arg::Attachment).is_null() && !job.gate_bits_incomplete.into_inner();
    if attached { Attached::Yes } else { Attached::No }
}

impl Job<'_> {
    fn run_groups(&self, crew: Crew, worker: usize, groups: &mut dyn Iterator<Item = usize>) {
        let Recipe { tiling, schedule, scratch, dtype, .. } = self.recipe;
        let space = scratch.group_space(self.call.address(Arg::Scratch), worker);
        for start in groups.map(|group| group * schedule.group) {
            let seat = Seat { job: self, crew, worker, space };
            let channels = start..tiling.channels.min(start + schedule.group);
            match dtype {
                DType::F64 => Group::<f64>::new(seat, channels).run(),
                _ => Group::<f32>::new(seat, channels).run(),
            }
        }
    }
}
