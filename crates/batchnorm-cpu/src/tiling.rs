//! How a problem is cut into tiles.
//!
//! Channels come in *quanta*: the fewest that can be worked on apart from the rest. Each channel's
//! values come in *units* (a kernel row, or a segment of a plane), and units in *chunks*, each with
//! partial sums of its own. All this follows from the layouts, the type and the vector length alone,
//! and fixes the order of every addition. Threads and caches only decide who works on what.

use std::ops::Range;

use batchnorm_core::{Arg, Axis, ChannelAxis, Geometry, PerTensor, Problem};

use crate::kernels::{Family, ValidityBits};
use crate::tables::Columns;
use crate::tuning::*;

#[derive(Clone, Debug)]
pub(crate) struct Tiling {
    pub(crate) geometry: Geometry,
    pub(crate) family: Family,
    /// The tensors that kernels cannot address, which are repacked through scratch.
    pub(crate) staged: PerTensor<bool>,
    pub(crate) any_staged: bool,
    /// The lead's channel block, or 1.
    pub(crate) block: usize,
    /// The channels, with the lead's padding.
    pub(crate) channels: usize,
    pub(crate) quantum: usize,
    /// How many adjacent rows make one kernel row, so that it is a whole number of vectors.
    pub(crate) fold: usize,
    /// The values of a plane in a unit.
    segment: usize,
    /// The units in a plane (planar), or along the last outer axis (interleaved).
    units_per_line: usize,
    /// The kernel rows that lie at a constant distance, and each tensor's distance.
    pub(crate) kernel_rows: Axis,
    pub(crate) units: usize,
    pub(crate) chunks: usize,
    /// The fewest channels, in whole quanta, that memory delivers at full speed apart from the rest.
    pub(crate) grain: usize,
}

/// A box of the index space that one kernel call covers.
#[derive(Clone, Debug)]
pub(crate) struct Region {
    /// The first row of the geometry.
    pub(crate) row: usize,
    /// The kernel rows, each of `fold` rows of the geometry.
    pub(crate) rows: usize,
    pub(crate) fold: usize,
    pub(crate) channels: Range<usize>,
    pub(crate) inner: Range<usize>,
}

/// The smallest factor that makes `len` a multiple of `lanes`, a power of two.
fn factor_to_whole(len: usize, lanes: usize) -> usize {
    lanes >> len.trailing_zeros().min(lanes.trailing_zeros())
}

/// Whether a tensor's planes follow one another, channel after channel.
fn planes_adjacent(geometry: &Geometry, tensor: Arg) -> bool {
    geometry.channels() <= 1 || geometry.channel_axis(tensor).stride == geometry.inner().size
}

fn choose_family(problem: &Problem, geometry: &Geometry, lead: Arg, lanes: usize) -> Family {
    let plane = geometry.inner().size;
    let interleaved = if !planes_adjacent(geometry, lead) {
        // They would have to be repacked, which only the shortest planes repay.
        plane == 1 || plane < lanes / 8
    } else {
        let longest = if plane.is_multiple_of(lanes) { MIN_COLUMNS / 2 } else { SHORT_PLANE };
        let tables_pay = geometry.rows() >= MIN_TABLE_ROWS
            && plane <= longest
            && factor_to_whole(plane, lanes).min(geometry.channels()) * plane <= MAX_COLUMNS;
        plane < lanes / 2 || tables_pay && problem.padding().is_none()
    };
    if interleaved { Family::Interleaved } else { Family::Planar }
}

/// Making one.
impl Tiling {
    /// The tiling that repacks the fewest tensors. Between equals, interleaved tiles transpose faster.
    pub(crate) fn new(problem: &Problem, lanes: usize) -> Self {
        let cost = |tiling: &Self| {
            let staged = Arg::TENSORS.iter().filter(|&&arg| tiling.staged[arg]).count();
            (staged, tiling.family == Family::Planar && tiling.quantum > 1)
        };
        let leads = problem.tensors().take(if problem.is_uniform() { 1 } else { usize::MAX });
        let tilings = leads.map(|(lead, _)| Self::led_by(problem, lead, lanes));
        let mut tiling = tilings.min_by_key(cost).expect("every problem has x");
        tiling.chunks = tiling.choose_chunks(problem.x().len() * problem.dtype().size());
        tiling
    }

    fn led_by(problem: &Problem, lead: Arg, lanes: usize) -> Self {
        let geometry = Geometry::new(problem, lead);
        let (inner, ChannelAxis { stride, block }) =
            (*geometry.inner(), geometry.channel_axis(lead));
        let family = choose_family(problem, &geometry, lead, lanes);
        let staged = PerTensor::from_fn(|arg| {
            let direct = geometry.channel_axis(arg).block == block
                && (inner.size == 1 || inner.strides[arg] == 1)
                && (family == Family::Planar || block > 1 || planes_adjacent(&geometry, arg));
            problem.has(arg) && !direct
        });
        let channel_bytes = stride.max(inner.size).saturating_mul(problem.dtype().size());
        let mut tiling = Self {
            family,
            staged,
            any_staged: Arg::TENSORS.iter().any(|&arg| staged[arg]),
            block,
            channels: geometry.channels().next_multiple_of(block),
            quantum: 1,
            fold: 1,
            segment: inner.size,
            units_per_line: 1,
            kernel_rows: geometry.outer()[geometry.outer().len() - 1],
            units: 0,
            chunks: 0,
            grain: if block > 1 || geometry.rows() <= 1 {
                1
            } else {
                MIN_RUN_BYTES.div_ceil(channel_bytes)
            },
            geometry,
        };
        match family {
            Family::Planar => tiling.cut_planes(lanes),
            Family::Interleaved => tiling.fold_rows(problem, lanes),
        }
        tiling.grain = tiling.grain.next_multiple_of(tiling.quantum);
        tiling
    }

    fn cut_planes(&mut self, lanes: usize) {
        let inner = self.geometry.inner();
        let transposed = |arg| {
            self.staged[arg] && self.geometry.channel_axis(arg).offset(1) < inner.strides[arg]
        };
        if Arg::TENSORS.into_iter().any(transposed) {
            self.quantum = STAGED_CHANNELS.min(self.channels);
        }
        let longest = SEGMENT.min(STAGED_VALUES / self.quantum);
        self.segment = inner.size.div_ceil(inner.size.div_ceil(longest)).next_multiple_of(lanes);
        self.units_per_line = inner.size.div_ceil(self.segment);
        self.units = self.geometry.rows() * self.units_per_line;
    }

    fn fold_rows(&mut self, problem: &Problem, lanes: usize) {
        let (line, rows, plane) = (self.kernel_rows, self.geometry.rows(), self.segment);
        // The channels whose addresses step evenly.
        let band = if self.block > 1 { self.block } else { self.channels.max(1) };
        let width = band * plane;
        if problem.tensors().all(|(arg, _)| self.staged[arg] || line.strides[arg] == width) {
            // One read of a padded batch's validity bits must cover a kernel row.
            let reach = problem.padding().map_or(usize::MAX, |_| ValidityBits::REACH / plane);
            let most = line.size.min(rows / MIN_TABLE_ROWS).min(MAX_COLUMNS / width).min(reach);
            self.fold = choose_fold(width, line.size, most, lanes);
        }
        self.quantum = match self.fold > 1 || self.block > 1 {
            true => band,
            false => factor_to_whole(plane, lanes).min(band),
        };
        self.units_per_line = line.size.div_ceil(self.fold).max(1);
        self.units = rows.checked_div(line.size).unwrap_or(0) * self.units_per_line;
        self.kernel_rows = match self.geometry.outer() {
            [.., next, _] if self.units_per_line == 1 => *next,
            _ => Axis {
                size: self.units_per_line,
                strides: PerTensor::from_fn(|arg| line.strides[arg] * self.fold),
            },
        };
    }

    /// The fewest chunks that give a large machine's workers even loads.
    fn choose_chunks(&self, bytes: usize) -> usize {
        let workers = design_workers(bytes);
        let strip = self.strip_choices(self.channels).last().unwrap_or(1);
        let imbalance = |&chunks: &usize| self.imbalance(self.channels, strip, chunks, workers);
        // Narrow strips serve many workers, but a few do better on whole rows.
        let fewest = if self.channels < 2 * TASKS_PER_WORKER * self.grain {
            workers.min(TASKS_PER_WORKER)
        } else {
            1
        };
        let choices = fewest.min(self.units).max(1)..=self.units.min(MAX_CHUNKS);
        // A power of two of them falls into even subtrees, so a few workers exchange only a few sums.
        let powers = choices.clone().filter(|chunks| chunks.is_power_of_two());
        let good =
            powers.chain(choices.clone()).find(|chunks| imbalance(chunks) <= TILING_IMBALANCE);
        good.or_else(|| choices.min_by(|a, b| imbalance(a).total_cmp(&imbalance(b)))).unwrap_or(0)
    }
}

/// Using one.
impl Tiling {
    /// The busiest worker's load over the mean, when a task is a strip of channels in one chunk.
    pub(crate) fn imbalance(
        &self,
        channels: usize,
        strip: usize,
        chunks: usize,
        workers: usize,
    ) -> f64 {
        let tasks = (channels.div_ceil(strip) * chunks).div_ceil(workers);
        let busiest =
            tasks as f64 * strip.min(channels) as f64 * self.units.div_ceil(chunks) as f64;
        busiest * workers as f64 / (channels as f64 * self.units as f64)
    }

    /// The most channels of a tile.
    pub(crate) fn max_strip(&self) -> usize {
        match self.family {
            Family::Planar => self.channels.max(1).next_multiple_of(self.quantum),
            Family::Interleaved if self.block > 1 => self.block,
            Family::Interleaved => self.quantum * (MAX_COLUMNS / self.columns(self.quantum)).max(1),
        }
    }

    /// The widths of the even strips that `channels` can be cut into, from wide to narrow.
    pub(crate) fn strip_choices(&self, channels: usize) -> impl Iterator<Item = usize> {
        let narrowest = match self.family {
            Family::Planar => 1,
            Family::Interleaved => (MIN_COLUMNS / self.columns(self.quantum)).max(1),
        };
        let quanta = channels.div_ceil(self.quantum).max(1);
        let widest = quanta.div_ceil(quanta.div_ceil(self.max_strip() / self.quantum));
        let narrower = move |&width: &usize| {
            Some(width.div_ceil(2)).filter(|&half| half < width && half >= narrowest)
        };
        std::iter::successors(Some(widest), narrower).map(|width| width * self.quantum)
    }

    /// The values in one unit of some channels: the columns of an interleaved tile.
    pub(crate) fn columns(&self, channels: usize) -> usize {
        self.fold * channels * self.segment
    }

    /// What some channels have an entry for in a tile's coefficients and totals.
    pub(crate) fn entries(&self, channels: usize) -> Columns {
        match self.family {
            Family::Planar => Columns { fold: 1, channels, plane: 1 },
            Family::Interleaved => Columns { fold: self.fold, channels, plane: self.segment },
        }
    }

    /// The channels and the units of the largest repacked tile.
    pub(crate) fn staged_tile(&self) -> (usize, usize) {
        let channels = match self.family {
            Family::Planar => self.quantum,
            Family::Interleaved => {
                self.quantum * (STAGED_COLUMNS / self.columns(self.quantum)).max(1)
            }
        };
        (channels, (STAGED_VALUES / self.columns(channels)).clamp(1, self.units.max(1)))
    }

    /// Whether neighbouring values belong to different channels throughout.
    pub(crate) fn is_channels_last(&self) -> bool {
        self.block == 1 && self.geometry.inner().size == 1
    }

    /// Whether one kernel call sums all columns of these units, in a single run.
    pub(crate) fn is_one_run(&self, units: Range<usize>) -> bool {
        self.family == Family::Interleaved && units.len() <= INTERLEAVED_RUN && {
            let (region, count) = self.region(0..0, units.clone());
            count == units.len() && region.fold == self.fold
        }
    }

    /// The longest region that starts with the first of `units` and stays within them, and the
    /// number of units in it.
    pub(crate) fn region(&self, channels: Range<usize>, units: Range<usize>) -> (Region, usize) {
        let plane = self.geometry.inner().size;
        let (line, position) =
            (units.start / self.units_per_line, units.start % self.units_per_line);
        let evenly_spaced = |first: usize| self.kernel_rows.size - first % self.kernel_rows.size;
        let region = Region { row: line, rows: 1, fold: 1, channels, inner: 0..plane };
        if self.family == Family::Planar {
            if position == 0 && units.len() >= self.units_per_line {
                let rows = (units.len() / self.units_per_line).min(evenly_spaced(line));
                return (Region { rows, ..region }, rows * self.units_per_line);
            }
            let count = units.len().min(self.units_per_line - position);
            let inner = position * self.segment..plane.min((position + count) * self.segment);
            return (Region { inner, ..region }, count);
        }

        let line_rows = self.geometry.outer().last().map_or(1, |axis| axis.size);
        let row = line * line_rows + position * self.fold;
        let rows_left = line_rows - position * self.fold;
        if rows_left < self.fold {
            return (Region { row, fold: rows_left, ..region }, 1);
        }
        let whole =
            if self.units_per_line == 1 { evenly_spaced(line) } else { rows_left / self.fold };
        let rows = units.len().min(whole);
        (Region { row, rows, fold: self.fold, ..region }, rows)
    }
}

/// How many of the `line` adjacent rows of `width` values to treat as one: at most `most`.
fn choose_fold(width: usize, line: usize, most: usize, lanes: usize) -> usize {
    if line <= most {
        return line.max(1);
    }
    let whole = factor_to_whole(width, lanes);
    if whole > most {
        return (MIN_COLUMNS / width).clamp(1, most.max(1));
    }
    // A fold that divides the line spares each line a second kernel call for what is left over.
    let widest = MIN_COLUMNS.div_ceil(whole * width).min(most / whole);
    let mut near = (widest * 3 / 4 + 1..=widest).rev().map(|multiple| multiple * whole);
    near.find(|&fold| line.is_multiple_of(fold)).unwrap_or(widest * whole)
}
