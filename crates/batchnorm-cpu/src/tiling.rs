//! How a problem is cut into tiles.
//!
//! Channels come in *quanta*: the fewest that can be worked on apart from the rest. Each channel's
//! values come in *units* (a kernel row, or a segment of a plane), and units in *chunks*, each with
//! partial sums of its own. All this follows from the layouts, the type and the vector length alone,
//! and fixes the order of every addition. Threads and caches only decide who works on what.

use std::ops::Range;

use batchnorm_core::{Arg, Axis, Geometry, PerTensor, Problem};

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

impl Tiling {
    /// The tiling that repacks the fewest tensors.
    pub(crate) fn new(problem: &Problem, lanes: usize) -> Self {
        let leads = problem.tensors().take(if problem.is_uniform() { 1 } else { usize::MAX });
        let staged = |tiling: &Self| Arg::TENSORS.iter().filter(|&&arg| tiling.staged[arg]).count();
        let tilings = leads.map(|(lead, _)| Self::led_by(problem, lead, lanes));
        let mut tiling = tilings
            .min_by_key(|tiling| {
                (
                    staged(tiling),
                    tiling.quantum == STAGED_CHANNELS && tiling.family == Family::Planar,
                )
            })
            .expect("every problem has x");
        let geometry = &tiling.geometry;
        let run = match tiling.block > 1 || geometry.rows() <= 1 {
            true => 1,
            false => MIN_RUN_BYTES.div_ceil(geometry.inner().size * problem.dtype().size()),
        };
        tiling.grain = run.next_multiple_of(tiling.quantum);
        tiling.chunks = tiling.choose_chunks(problem.x().len() * problem.dtype().size());
        tiling
    }

    fn led_by(problem: &Problem, lead: Arg, lanes: usize) -> Self {
        let geometry = Geometry::new(problem, lead);
        let (inner, rows) = (geometry.inner().size, geometry.rows());
        let block = geometry.channel_axis(lead).block;
        let channels = geometry.channels().next_multiple_of(block);
        // The channels whose addresses step evenly.
        let band = if block > 1 { block } else { channels.max(1) };
        let whole_vectors = factor_to_whole(inner, lanes).min(band);

        let planes_adjacent = |arg| band == 1 || geometry.channel_axis(arg).stride == inner;
        let tables_pay = inner < lanes / 2
            || rows >= MIN_TABLE_ROWS
                && problem.padding().is_none()
                && inner <= if inner.is_multiple_of(lanes) { MIN_COLUMNS / 2 } else { SHORT_PLANE }
                && whole_vectors * inner <= MAX_COLUMNS
                && planes_adjacent(lead);
        let family = if tables_pay || inner == 1 { Family::Interleaved } else { Family::Planar };

        let staged = PerTensor::from_fn(|arg| {
            let direct = geometry.channel_axis(arg).block == block
                && (inner == 1 || geometry.inner().strides[arg] == 1)
                && (family == Family::Planar || block > 1 || planes_adjacent(arg));
            problem.has(arg) && !direct
        });
        let any_staged = Arg::TENSORS.iter().any(|&arg| staged[arg]);
        let (&line, outer) = geometry.outer().split_last().expect("there is an outer axis");
        let mut tiling = Self {
            family,
            staged,
            any_staged,
            block,
            channels,
            quantum: 1,
            fold: 1,
            segment: inner,
            units_per_line: 1,
            kernel_rows: line,
            units: 0,
            chunks: 0,
            grain: 0,
            geometry: geometry.clone(),
        };

        if family == Family::Planar {
            let transposes = |arg| {
                staged[arg] && geometry.channel_axis(arg).offset(1) < geometry.inner().strides[arg]
            };
            if Arg::TENSORS.into_iter().any(transposes) {
                tiling.quantum = STAGED_CHANNELS.min(band);
            }
            let longest = SEGMENT.min(STAGED_VALUES / tiling.quantum);
            tiling.segment = inner.div_ceil(inner.div_ceil(longest)).next_multiple_of(lanes);
            tiling.units_per_line = inner.div_ceil(tiling.segment);
            tiling.units = rows * tiling.units_per_line;
            return tiling;
        }

        let width = band * inner;
        let rows_adjacent =
            problem.tensors().all(|(arg, _)| staged[arg] || line.strides[arg] == width);
        if rows_adjacent {
            // One read of a padded batch's validity bits must cover a kernel row.
            let reach = problem.padding().map_or(usize::MAX, |_| ValidityBits::REACH / inner);
            let most =
                line.size.min(rows / MIN_TABLE_ROWS).min(MAX_COLUMNS / width).min(reach).max(1);
            tiling.fold = choose_fold(width, line.size, most, lanes);
        }
        tiling.quantum = if tiling.fold > 1 || block > 1 { band } else { whole_vectors };
        tiling.units_per_line = line.size.div_ceil(tiling.fold).max(1);
        tiling.units = rows.checked_div(line.size).unwrap_or(0) * tiling.units_per_line;
        tiling.kernel_rows = match outer.last() {
            Some(&next) if tiling.units_per_line == 1 => next,
            _ => Axis {
                size: tiling.units_per_line,
                strides: PerTensor::from_fn(|arg| line.strides[arg] * tiling.fold),
            },
        };
        tiling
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
        let good = choices.clone().find(|chunks| imbalance(chunks) <= TILING_IMBALANCE);
        good.or_else(|| choices.min_by(|a, b| imbalance(a).total_cmp(&imbalance(b)))).unwrap_or(0)
    }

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
    if line <= most && line * width <= MAX_COLUMNS {
        return line.max(1);
    }
    match factor_to_whole(width, lanes) {
        whole if whole <= most => whole * MIN_COLUMNS.div_ceil(whole * width).min(most / whole),
        _ => (MIN_COLUMNS / width).clamp(1, most),
    }
}
