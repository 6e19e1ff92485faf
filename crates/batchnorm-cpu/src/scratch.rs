//! How a call's scratch is divided. Its size depends on the channels and the workers, and beyond a
//! fixed cap not on the batch, apart from a bit per position if that has padding.

use batchnorm_core::{Arg, DType, PerTensor, Problem};

use crate::kernels::{Coefficients, Family};
use crate::schedule::{Schedule, Sharing};
use crate::tables::TABLE_PADDING;
use crate::tiling::Tiling;
use crate::tuning::CACHE_LINE;
use crate::validity;

/// Hands out consecutive arrays, each on cache lines of its own.
struct Arena {
    base: *mut u8,
    used: usize,
}

impl Arena {
    /// An array of `len` values. It is valid if the arena is as large as all that is taken.
    #[inline(always)]
    fn take<T>(&mut self, len: usize) -> *mut T {
        let array = self.base.wrapping_add(self.used).cast();
        // An odd number of lines keeps equal arrays from meeting in the same cache sets.
        let lines = len.saturating_mul(size_of::<T>()).div_ceil(CACHE_LINE) | 1;
        self.used = self.used.saturating_add(lines.saturating_mul(CACHE_LINE));
        array
    }

    fn bytes_of<T>(carve: impl FnOnce(&mut Self) -> T) -> usize {
        let mut arena = Self { base: std::ptr::null_mut(), used: 0 };
        carve(&mut arena);
        arena.used
    }
}

/// One worker's room for the tiles that it works on. Every array is sized for f64.
#[derive(Clone, Copy)]
pub(crate) struct Workspace {
    pub(crate) tables: Coefficients<*mut u8>,
    pub(crate) picks: *mut u8,
    pub(crate) totals: [*mut f64; 2],
    pub(crate) runs: [*mut u8; 2],
    pub(crate) staging: PerTensor<*mut u8>,
}

/// The room for one group's per-channel numbers.
#[derive(Clone, Copy)]
pub(crate) struct GroupSpace {
    pub(crate) coefficients: Coefficients<*mut f64>,
    /// The remainder, the variance and the inverse deviation.
    pub(crate) statistics: [*mut f64; 3],
    pub(crate) sums: [*mut f64; 2],
    /// Which channels need f64, and which must be swept again.
    pub(crate) flags: [*mut u8; 2],
    /// `chunks × channels` of each sum.
    pub(crate) partials: [*mut f64; 2],
}

/// The workspaces, then the group spaces, then the validity bits of a padded batch.
#[derive(Clone, Debug)]
pub(crate) struct ScratchLayout {
    columns: usize,
    totals: usize,
    staged_values: PerTensor<usize>,
    group: usize,
    chunks: usize,
    workers: usize,
    group_spaces: usize,
    workspace_bytes: usize,
    group_space_bytes: usize,
    validity_bytes: usize,
}

impl ScratchLayout {
    pub(crate) fn new(problem: &Problem, tiling: &Tiling, schedule: &Schedule) -> Self {
        let (columns, totals) = match tiling.family {
            Family::Planar => (0, schedule.widest_strip()),
            Family::Interleaved => {
                let columns = tiling.columns(schedule.widest_strip()) + TABLE_PADDING;
                (columns, columns)
            }
        };
        let (staged_channels, staged_units) = tiling.staged_tile();
        // Any tensor of a narrower type may have to go through f64.
        let may_stage =
            |arg: Arg| tiling.staged[arg] || problem.has(arg) && problem.dtype() != DType::F64;
        let staged_values =
            tiling.columns(staged_channels.min(schedule.widest_strip())) * staged_units;
        let mut layout = Self {
            columns,
            totals,
            staged_values: PerTensor::from_fn(|arg| if may_stage(arg) { staged_values } else { 0 }),
            group: schedule.group,
            chunks: tiling.chunks,
            workers: schedule.workers,
            group_spaces: match schedule.sharing {
                Sharing::WholeGroups => schedule.workers,
                Sharing::EachStep => 1,
                Sharing::WholePass => schedule.workers + 1,
            },
            workspace_bytes: 0,
            group_space_bytes: 0,
            validity_bytes: problem
                .padding()
                .map_or(0, |_| validity::bytes_for(problem.x().values_per_channel())),
        };
        layout.workspace_bytes = Arena::bytes_of(|arena| layout.carve_workspace(arena));
        layout.group_space_bytes = Arena::bytes_of(|arena| layout.carve_group_space(arena));
        layout
    }

    pub(crate) fn bytes(&self) -> usize {
        let workspaces = self.workspace_bytes.saturating_mul(self.workers);
        let group_spaces = self.group_space_bytes.saturating_mul(self.group_spaces);
        workspaces.saturating_add(group_spaces).saturating_add(self.validity_bytes)
    }

    pub(crate) fn validity_bits(&self, scratch: *mut u8) -> *mut [u8] {
        let start = scratch.wrapping_add(self.bytes() - self.validity_bytes);
        std::ptr::slice_from_raw_parts_mut(start, self.validity_bytes)
    }

    #[inline]
    pub(crate) fn workspace(&self, scratch: *mut u8, worker: usize) -> Workspace {
        self.carve_workspace(&mut Arena { base: scratch, used: worker * self.workspace_bytes })
    }

    #[inline]
    pub(crate) fn group_space(&self, scratch: *mut u8, index: usize) -> GroupSpace {
        let used = self.workers * self.workspace_bytes + index * self.group_space_bytes;
        self.carve_group_space(&mut Arena { base: scratch, used })
    }

    /// The partial sums that the members of a [`Sharing::WholePass`] pass to one another.
    pub(crate) fn common_partials(&self, scratch: *mut u8) -> [*mut f64; 2] {
        self.group_space(scratch, self.workers).partials
    }

    #[inline]
    fn carve_workspace(&self, arena: &mut Arena) -> Workspace {
        Workspace {
            tables: Coefficients::from_fn(|| arena.take::<f64>(self.columns).cast()),
            picks: arena.take::<f64>(self.columns).cast(),
            totals: [(); 2].map(|()| arena.take(self.totals)),
            runs: [(); 2].map(|()| arena.take::<f64>(self.columns).cast()),
            staging: PerTensor::from_fn(|arg| arena.take::<f64>(self.staged_values[arg]).cast()),
        }
    }

    #[inline]
    fn carve_group_space(&self, arena: &mut Arena) -> GroupSpace {
        GroupSpace {
            coefficients: Coefficients::from_fn(|| arena.take(self.group)),
            statistics: [(); 3].map(|()| arena.take(self.group)),
            sums: [(); 2].map(|()| arena.take(self.group)),
            flags: [(); 2].map(|()| arena.take(self.group)),
            partials: [(); 2].map(|()| arena.take(self.group.saturating_mul(self.chunks))),
        }
    }
}
