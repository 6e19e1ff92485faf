//! A grid of blocks, and what each does.

use std::fmt;

use batchnorm_core::{Problem, Tag, Workspace};

use super::shape::{Lanes, Shape};
use super::variant::Variant;
use crate::abi::MOST_COUNTED;

/// Offsets into a block's shared memory, which starts with the channels.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Shared {
    /// The pipeline's coefficients in float.
    pub(crate) coefficients_at: usize,
    /// The pipeline's sums of each warp.
    pub(crate) warp_sums_at: usize,
    /// The general kernel's sums of each lane.
    pub(crate) slots_at: usize,
    /// The kept rows.
    pub(crate) stash_at: usize,
}

/// A grid of `teams × team` blocks. Each team takes every `teams`th channel block.
///
/// With nothing to sum, every channel block has a team, and blocks never meet. Otherwise the blocks
/// of a team wait for each other, so all must be on the GPU at once.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    pub(crate) shape: Shape,
    pub(crate) variant: Variant,
    pub(crate) channel_blocks: usize,
    pub(crate) team: usize,
    pub(crate) teams: usize,
    /// The most rows that a thread takes of one channel block.
    pub(crate) iterations: usize,
    /// How many of them it keeps in shared memory between the two sweeps.
    pub(crate) kept: usize,
    pub(crate) shared: Shared,
    /// Whether a team adds up each channel's partial sums once, and then shares the totals.
    pub(crate) two_stages: bool,
    /// The multiprocessors that its blocks may take, if they wait for each other.
    pub(crate) multiprocessors: usize,
}

impl Schedule {
    pub(crate) fn is_cooperative(&self) -> bool {
        self.variant.reduces && self.team > 1
    }

    pub(crate) fn blocks(&self) -> usize {
        self.teams * self.team
    }

    /// The rows that a block covers in one iteration.
    pub(crate) fn rows(&self) -> usize {
        self.variant.threads() / self.shape.width
    }

    /// The iterations that a team of this size needs.
    pub(super) fn iterations_of(&self, team: usize) -> usize {
        self.shape.positions().div_ceil(self.rows() * team)
    }

    pub(crate) fn shared_bytes(&self) -> usize {
        let slots_end = self.shared.slots_at + self.variant.slots_bytes();
        slots_end.max(self.shared.stash_at + self.kept * self.variant.kept_row_bytes())
    }

    /// The same work for a cooperative grid of half the size. Fewer teams give the same bits, so
    /// those go first. Teams of one block wait for nothing, and all channel blocks get one.
    pub(crate) fn halved(&self) -> Self {
        let (teams, team) = match self.teams {
            1 if self.team < 4 => (self.channel_blocks.min(MOST_COUNTED), 1),
            1 => (1, self.team / 2),
            teams => (teams / 2, self.team),
        };
        Self { teams, team, iterations: self.iterations_of(team), ..self.clone() }
    }

    /// The ReLU mask of a variant that has one: a byte for each vector.
    pub(crate) fn workspace(&self, problem: &Problem) -> Workspace {
        let (shape, x, dtype) = (&self.shape, problem.x(), problem.dtype());
        let by_blocks = self.variant.pipeline || shape.lanes == Lanes::Ragged;
        let order = by_blocks.then(|| (shape.block_channels, shape.relu_mask_pitch()));
        let bytes = match order {
            Some((_, pitch)) => self.channel_blocks * pitch,
            None => x.span() / shape.lanes.count(dtype),
        };
        Workspace { bytes, tag: Tag::of(("cuda", dtype, x, problem.activation(), order)) }
    }
}

/// For example `planar vectors, 64 channel blocks of 1, 8 teams of 29, 24 iterations, 22 kept`.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shape, channel_blocks, teams, team, iterations, kept, .. } = self;
        let design = if self.variant.pipeline { "pipeline, " } else { "" };
        let family = if shape.block_channels == 1 { "planar" } else { "interleaved" };
        let unit = match shape.lanes {
            Lanes::One => "elements",
            Lanes::Alike | Lanes::Mixed => "vectors",
            Lanes::Ragged => "ragged vectors",
        };
        write!(
            f,
            "{design}{family} {unit}, {channel_blocks} channel blocks of {}",
            shape.block_channels
        )?;
        write!(f, ", {teams} teams of {team}, {iterations} iterations, {kept} kept")
    }
}
