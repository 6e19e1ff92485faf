//! How a problem is cut into tiles.
//!
//! Each channel's values come in *units* (a kernel row, or a segment of a plane), and units in
//! *chunks*, each with partial sums of its own. All this follows from the layouts, the type and the
//! vector length alone, and fixes the order of every addition. Threads and caches only decide who works
//! on what.

use std::ops::Range;

use batchnorm_core::{Arg, Axis, ChannelAxis, Geometry, Pass, PerTensor, Problem};

use super::tuning::*;
use crate::kernels::{Family, STREAMS, SUBTOTAL_ROWS, Shape, Strides, ValidBits};
use crate::stats::Columns;

#[derive(Clone, Debug)]
pub(crate) struct Tiling {
    pub(crate) geometry: Geometry,
    pub(crate) family: Family,
    /// The values in a vector.
    pub(crate) lanes: usize,
    /// The tensors that kernels cannot address, which are repacked through scratch.
    pub(crate) repacked: PerTensor<bool>,
    pub(crate) any_repacked: bool,
    /// The channels that the lead's layout keeps together: 1 unless it is blocked.
    pub(crate) layout_block: usize,
    /// The channels, with the lead's padding.
    pub(crate) channels: usize,
    /// Tiles start at multiples of this many channels, which share their vectors.
    pub(crate) channel_align: usize,
    /// How many adjacent rows make one kernel row, so that it is a whole number of vectors.
    pub(crate) merged: usize,
    /// The values of a plane in a unit.
    segment: usize,
    /// The units in a plane (planar), or along the last outer axis (interleaved).
    units_per_line: usize,
    /// The kernel rows that lie at a constant distance, and each tensor's distance.
    pub(crate) kernel_rows: Axis,
    pub(crate) units: usize,
    pub(crate) chunks: usize,
    /// The fewest aligned channels that memory delivers at full speed apart from the rest.
    pub(crate) min_block: usize,
}

/// A box of the index space that one kernel call covers.
#[derive(Clone, Debug)]
pub(crate) struct Region {
    /// The first row of the geometry.
    pub(crate) row: usize,
    /// The kernel rows, each of `merged` rows of the geometry.
    pub(crate) rows: usize,
    pub(crate) merged: usize,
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
        plane < lanes / 2 || tables_pay && problem.mask().is_none()
    };
    if interleaved { Family::Interleaved } else { Family::Planar }
}

/// Making one.
impl Tiling {
    /// The tiling that repacks the least. Between equals, interleaved tiles transpose faster.
    pub(crate) fn new(problem: &Problem, lanes: usize) -> Self {
        let sums_first = matches!(problem.pass(), Pass::Forward | Pass::Backward);
        let copies = |tensor| match tensor {
            Arg::X | Arg::Dy if sums_first => 2,
            // The ReLU mask stands in for it.
            Arg::Y if problem.pass() == Pass::Backward => 0,
            // Transposing into an output costs more than out of an input.
            Arg::Y if problem.pass() == Pass::Inference => 2,
            _ => 1,
        };
        let cost = |tiling: &Self| {
            let repacked = Arg::TENSORS.into_iter().filter(|&tensor| tiling.repacked[tensor]);
            (
                repacked.map(copies).sum::<usize>(),
                tiling.family == Family::Planar && tiling.channel_align > 1,
            )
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
        let repacked = PerTensor::from_fn(|arg| {
            let direct = geometry.channel_axis(arg).block == block
                && (inner.size == 1 || inner.strides[arg] == 1)
                && (family == Family::Planar || block > 1 || planes_adjacent(&geometry, arg));
            problem.has(arg) && !direct
        });
        let channel_bytes = stride.max(inner.size).saturating_mul(problem.dtype().size());
        let mut tiling = Self {
            family,
            lanes,
            repacked,
            any_repacked: Arg::TENSORS.iter().any(|&arg| repacked[arg]),
            layout_block: block,
            channels: geometry.channels().next_multiple_of(block),
            channel_align: 1,
            merged: 1,
            segment: inner.size,
            units_per_line: 1,
            kernel_rows: geometry.outer()[geometry.outer().len() - 1],
            units: 0,
            chunks: 0,
            min_block: if block > 1 || geometry.rows() <= 1 {
                1
            } else {
                MIN_RUN_BYTES.div_ceil(channel_bytes)
            },
            geometry,
        };
        match family {
            Family::Planar => tiling.cut_planes(problem),
            Family::Interleaved => tiling.merge_rows(problem),
        }
        tiling.min_block = tiling.min_block.next_multiple_of(tiling.channel_align);
        tiling
    }

    fn cut_planes(&mut self, problem: &Problem) {
        let inner = self.geometry.inner();
        let transposed = |arg| {
            self.repacked[arg] && self.geometry.channel_axis(arg).offset(1) < inner.strides[arg]
        };
        if Arg::TENSORS.into_iter().any(transposed) {
            self.channel_align = TRANSPOSED_CHANNELS.min(self.channels);
            self.min_block = MIN_RUN_BYTES / problem.dtype().size();
        }
        let longest = SEGMENT.min(TRANSPOSED_VALUES / self.channel_align);
        self.segment =
            inner.size.div_ceil(inner.size.div_ceil(longest)).next_multiple_of(self.lanes.max(8));
        self.units_per_line = inner.size.div_ceil(self.segment);
        self.units = self.geometry.rows() * self.units_per_line;
    }

    fn merge_rows(&mut self, problem: &Problem) {
        let lanes = self.lanes;
        let (line, rows, plane) = (self.kernel_rows, self.geometry.rows(), self.segment);
        // The channels whose addresses step evenly.
        let band = if self.layout_block > 1 { self.layout_block } else { self.channels.max(1) };
        let width = band * plane;
        if problem.tensors().all(|(arg, _)| self.repacked[arg] || line.strides[arg] == width) {
            // One read of a mask's bits must cover a kernel row.
            let reach = problem.mask().map_or(usize::MAX, |_| ValidBits::REACH / plane);
            let most = line.size.min(rows / MIN_TABLE_ROWS).min(MAX_COLUMNS / width).min(reach);
            self.merged = rows_to_merge(width, line.size, most, lanes);
        }
        self.channel_align = match self.merged > 1 || self.layout_block > 1 {
            true => band,
            false => factor_to_whole(plane, lanes).min(band),
        };
        self.units_per_line = line.size.div_ceil(self.merged).max(1);
        self.units = rows.checked_div(line.size).unwrap_or(0) * self.units_per_line;
        self.kernel_rows = match self.geometry.outer() {
            [.., next, _] if self.units_per_line == 1 => *next,
            _ => Axis {
                size: self.units_per_line,
                strides: PerTensor::from_fn(|arg| line.strides[arg] * self.merged),
            },
        };
    }

    /// The fewest chunks that give a large machine's workers even loads.
    fn choose_chunks(&self, bytes: usize) -> usize {
        let workers = design_workers(bytes);
        let width = self.width_choices(self.channels).last().unwrap_or(1);
        let imbalance = |&chunks: &usize| self.imbalance(self.channels, width, chunks, workers);
        // Narrow tasks serve many workers, but a few do better on whole rows.
        let fewest = if self.channels < 2 * TASKS_PER_WORKER * self.min_block {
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
    /// The busiest worker's load over the mean, when a task is `width` channels in one chunk.
    pub(crate) fn imbalance(
        &self,
        channels: usize,
        width: usize,
        chunks: usize,
        workers: usize,
    ) -> f64 {
        let tasks = (channels.div_ceil(width) * chunks).div_ceil(workers);
        let busiest =
            tasks as f64 * width.min(channels) as f64 * self.units.div_ceil(chunks) as f64;
        busiest * workers as f64 / (channels as f64 * self.units as f64)
    }

    /// The most channels of a tile.
    pub(crate) fn max_width(&self) -> usize {
        match self.family {
            Family::Planar => self.channels.max(1).next_multiple_of(self.channel_align),
            Family::Interleaved if self.layout_block > 1 => self.layout_block,
            Family::Interleaved => {
                self.channel_align * (MAX_COLUMNS / self.columns(self.channel_align)).max(1)
            }
        }
    }

    /// The even widths that `channels` can be cut into, from wide to narrow.
    pub(crate) fn width_choices(&self, channels: usize) -> impl Iterator<Item = usize> {
        let narrowest = match self.family {
            Family::Planar => 1,
            Family::Interleaved => (MIN_COLUMNS / self.columns(self.channel_align)).max(1),
        };
        let steps = channels.div_ceil(self.channel_align).max(1);
        let widest = steps.div_ceil(steps.div_ceil(self.max_width() / self.channel_align));
        let narrower = move |&width: &usize| {
            Some(width.div_ceil(2)).filter(|&half| half < width && half >= narrowest)
        };
        std::iter::successors(Some(widest), narrower).map(|width| width * self.channel_align)
    }

    /// The values in one unit of some channels: the columns of an interleaved tile.
    pub(crate) fn columns(&self, channels: usize) -> usize {
        self.merged * channels * self.segment
    }

    /// What some channels have an entry for in a tile's coefficients and totals.
    pub(crate) fn entries(&self, channels: usize) -> Columns {
        match self.family {
            Family::Planar => Columns { merged: 1, channels, plane: 1 },
            Family::Interleaved => Columns { merged: self.merged, channels, plane: self.segment },
        }
    }

    /// A region as its kernel sees it.
    pub(crate) fn shape(&self, region: &Region) -> Shape {
        let (rows, channels, len) = (region.rows, region.channels.len(), region.inner.len());
        match self.family {
            Family::Planar => Shape { rows, channels, len },
            Family::Interleaved => Shape { rows, channels: 1, len: region.merged * channels * len },
        }
    }

    /// Those of a tensor that kernels address themselves, with no prefetch distance.
    pub(crate) fn strides(&self, tensor: Arg) -> Strides {
        let channel = self.geometry.channel_axis(tensor).stride;
        Strides { row: self.kernel_rows.strides[tensor], channel, ahead: 0 }
    }

    /// The channels and the units of the largest repacked tile.
    pub(crate) fn repacked_tile(&self) -> (usize, usize) {
        let channels = match self.family {
            Family::Planar => self.channel_align,
            Family::Interleaved => {
                self.channel_align * (REPACKED_COLUMNS / self.columns(self.channel_align)).max(1)
            }
        };
        (channels, (REPACKED_VALUES / self.columns(channels)).clamp(1, self.units.max(1)))
    }

    /// A length such that, if `x` is dense and not repacked, each vector starts a whole number of vectors
    /// after a multiple of it. A tile's rows and channels lie multiples of it apart, or all within one.
    pub(crate) fn run_of_dense_x(&self) -> Option<usize> {
        let (outer, plane) = (self.geometry.outer(), self.geometry.inner().size);
        if self.family == Family::Planar {
            return Some(plane);
        }
        let width = plane * if self.layout_block > 1 { self.layout_block } else { self.channels };
        let (row, line) = (self.merged * width, outer[outer.len() - 1].size * width);
        match (self.layout_block, outer.len()) {
            (1, 1) => Some(row),
            _ if line.is_multiple_of(row) => Some(row),
            _ => row.is_multiple_of(self.lanes).then_some(line),
        }
    }

    /// The positions from one row of the geometry to the next, among a mask's bits. Planar kernels want
    /// each row to start a word.
    pub(crate) fn row_positions(&self) -> usize {
        let plane = self.geometry.inner().size;
        if self.family == Family::Planar { plane.next_multiple_of(ValidBits::REACH) } else { plane }
    }

    /// Whether neighbouring values belong to different channels throughout.
    pub(crate) fn is_channels_last(&self) -> bool {
        self.layout_block == 1 && self.geometry.inner().size == 1
    }

    /// Whether one kernel call sums all columns of these units, in a single subtotal, and adding
    /// up a plane's columns in that type rounds little more than a full subtotal does.
    pub(crate) fn is_one_subtotal(&self, units: Range<usize>) -> bool {
        let rows = units.len() + self.segment / self.lanes * STREAMS;
        self.family == Family::Interleaved && rows <= SUBTOTAL_ROWS && {
            let (region, count) = self.region(0..0, units.clone());
            count == units.len() && region.merged == self.merged
        }
    }

    /// The longest region that starts with the first of `units` and stays within them, and the
    /// number of units in it.
    pub(crate) fn region(&self, channels: Range<usize>, units: Range<usize>) -> (Region, usize) {
        let plane = self.geometry.inner().size;
        let (line, position) =
            (units.start / self.units_per_line, units.start % self.units_per_line);
        let evenly_spaced = |first: usize| self.kernel_rows.size - first % self.kernel_rows.size;
        let region = Region { row: line, rows: 1, merged: 1, channels, inner: 0..plane };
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
        let row = line * line_rows + position * self.merged;
        let rows_left = line_rows - position * self.merged;
        if rows_left < self.merged {
            return (Region { row, merged: rows_left, ..region }, 1);
        }
        let whole =
            if self.units_per_line == 1 { evenly_spaced(line) } else { rows_left / self.merged };
        let rows = units.len().min(whole);
        (Region { row, rows, merged: self.merged, ..region }, rows)
    }
}

/// How many of the `line` adjacent rows of `width` values to treat as one: at most `most`.
fn rows_to_merge(width: usize, line: usize, most: usize, lanes: usize) -> usize {
    if line <= most {
        return line.max(1);
    }
    let whole = factor_to_whole(width, lanes);
    if whole > most {
        return (MIN_COLUMNS / width).clamp(1, most.max(1));
    }
    // A count that divides the line spares each line a second kernel call for what is left over.
    let widest = MIN_COLUMNS.div_ceil(whole * width).min(most / whole);
    let mut near = (widest * 3 / 4 + 1..=widest).rev().map(|multiple| multiple * whole);
    near.find(|&rows| line.is_multiple_of(rows)).unwrap_or(widest * whole)
}
