//! The ways to lay a block's threads over a problem's tensors.

use batchnorm_core::{Arg, Axis, DType, Geometry, PerTensor, Problem};

use crate::abi::VECTOR_BYTES;

/// The threads of a block of the general kernel, and so the most vectors in a row.
pub(crate) const THREADS: usize = 256;

/// What a thread moves at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Lanes {
    /// One element.
    One,
    /// A vector of one channel's elements.
    Alike,
    /// A vector of several channels' elements.
    Mixed,
    /// A vector of one channel's elements, in planes that begin and end inside vectors.
    Ragged,
}

impl Lanes {
    pub(crate) fn count(self, dtype: DType) -> usize {
        if self == Self::One { 1 } else { VECTOR_BYTES / dtype.size() }
    }
}

/// A *channel block*, the adjacent channels that are finished together, as a matrix,
/// in which each column belongs to one channel.
///
/// - *Planar*: the block is one channel, a row is one vector, and the plane is an axis of
///   positions.
/// - *Interleaved*: a row is `span` elements of each channel in turn. That is channels-last for a
///   span of 1, and channels-first with a short plane for a longer one. If all the channels do not
///   fill whole vectors, several such rows are folded into one.
#[derive(Clone, Debug)]
pub(crate) struct Shape {
    pub(crate) lanes: Lanes,
    /// The channels in a channel block.
    pub(crate) block_channels: usize,
    /// The adjacent elements of a row that belong to one channel.
    pub(crate) span: usize,
    /// The vectors in a row.
    pub(crate) width: usize,
    /// What the *positions*, or rows, are an index into, the fastest first.
    pub(crate) axes: Vec<Axis>,
    /// The bytes of a channel block that are adjacent in memory, if it is not the whole tensor.
    pub(crate) run_bytes: Option<usize>,
    /// Whether one offset, from two axes in 32-bit arithmetic, serves all the tensors.
    pub(crate) uniform: bool,
}

impl Shape {
    /// Every shape that moves `lanes` elements at once. For one lane there is always one.
    pub(crate) fn all(problem: &Problem, lanes: usize) -> Vec<Self> {
        let survey = Survey { problem, geometry: Geometry::new(problem, Arg::X), lanes };
        let interleaved = (1..=problem.channels().min(THREADS)).map(|it| survey.interleaved(it));
        let shapes: Vec<_> = interleaved.chain([survey.planar()]).flatten().collect();
        if shapes.is_empty() { Vec::from_iter(survey.ragged()) } else { shapes }
    }

    /// The channels of `problem` with none of their values.
    pub(crate) fn channels_only(problem: &Problem) -> Self {
        let channels = problem.channels().min(THREADS);
        let axes = vec![Axis { size: 0, strides: PerTensor::default() }];
        Self {
            lanes: Lanes::One,
            block_channels: channels,
            span: 1,
            width: channels,
            axes,
            run_bytes: None,
            uniform: true,
        }
    }

    pub(crate) fn positions(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product()
    }

    /// The bytes of a channel block's ReLU mask, in whole words.
    pub(crate) fn relu_mask_pitch(&self) -> usize {
        (self.positions() * self.width).next_multiple_of(size_of::<u32>())
    }
}

struct Survey<'a> {
    problem: &'a Problem,
    geometry: Geometry,
    lanes: usize,
}

impl Survey<'_> {
    fn planar(&self) -> Option<Shape> {
        let inner = self.geometry.inner();
        let whole_vectors = inner.size.is_multiple_of(self.lanes)
            && self.every(|arg| inner.strides[arg] == 1 && self.starts_channels_on_vectors(arg, 1));
        if inner.size == 1 || (self.lanes > 1 && !whole_vectors) {
            return None;
        }
        let mut axes = self.outer();
        axes.insert(0, coarser(inner, self.lanes));
        let run = (self.geometry.channels() > 1).then_some(inner.size);
        self.finish(Row { channels: 1, span: self.lanes, width: 1, run }, axes)
    }

    /// Covers each plane with the aligned vectors that it touches. Those at its ends are shared with
    /// its neighbours, so the tensor must be dense and end on a vector.
    fn ragged(&self) -> Option<Shape> {
        let (x, inner, lanes) = (self.problem.x(), self.geometry.inner(), self.lanes);
        let fits = x.is_dense() && x.block() == 1 && x.len().is_multiple_of(lanes);
        let long = (4 * lanes..1 << 30).contains(&inner.size) && x.len() / lanes < 1 << 31;
        if !fits || !long || inner.strides[Arg::X] != 1 || self.problem.mask().is_some() {
            return None;
        }
        let vectors =
            Axis { size: (inner.size + lanes - 1).div_ceil(lanes), ..coarser(inner, lanes) };
        let row = Row { channels: 1, span: lanes, width: 1, run: Some(inner.size) };
        let shape = self.shape(row, [vec![vectors], self.outer()].concat());
        shape.uniform.then_some(Shape { lanes: Lanes::Ragged, ..shape })
    }

    fn interleaved(&self, taken: usize) -> Option<Shape> {
        let (inner, channels) = (self.geometry.inner(), self.geometry.channels());
        let span = inner.size;
        let adjacent = |arg| {
            let axis = self.geometry.channel_axis(arg);
            axis.block == 1
                && (channels == 1 || axis.stride == span)
                && (span == 1 || inner.strides[arg] == 1)
        };
        let in_blocks = |arg| {
            let block = self.geometry.channel_axis(arg).block;
            span == 1 && block > 1 && self.starts_channels_on_vectors(arg, block)
        };
        if span * self.lanes > 1 && !self.every(|arg| adjacent(arg) || in_blocks(arg)) {
            return None;
        }

        let mut axes = self.outer();
        let fold = (1..).find(|fold| (fold * channels * span).is_multiple_of(self.lanes))?;
        if fold > 1 {
            let dense = self.every(|arg| adjacent(arg) && axes[0].strides[arg] == channels * span);
            if taken < channels || !dense || !axes[0].size.is_multiple_of(fold) {
                return None;
            }
            axes[0] = coarser(&axes[0], fold);
        }
        let elements = fold * taken * span;
        if !elements.is_multiple_of(self.lanes) || elements / self.lanes > THREADS {
            return None;
        }
        // A vector's lanes must share one bit of a mask, or have adjacent bits.
        let bitwise = span.is_multiple_of(self.lanes) || (span, fold) == (1, 1);
        if self.problem.mask().is_some() && !bitwise {
            return None;
        }
        let run = (taken < channels).then_some(elements);
        self.finish(Row { channels: taken, span, width: elements / self.lanes, run }, axes)
    }

    /// The shape, if each of its rows starts on a vector.
    fn finish(&self, row: Row, axes: Vec<Axis>) -> Option<Shape> {
        let shape = self.shape(row, axes);
        let on_vectors =
            |arg| shape.axes.iter().all(|it| it.strides[arg].is_multiple_of(self.lanes));
        self.every(on_vectors).then_some(shape)
    }

    fn shape(&self, row: Row, mut axes: Vec<Axis>) -> Shape {
        axes.retain(|axis| axis.size != 1);
        if axes.is_empty() {
            axes.push(Axis { size: 1, strides: PerTensor::default() });
        }
        let x = self.problem.x();
        // Half of the range is left for the rows that a last iteration overshoots by.
        let small = axes.iter().map(|axis| axis.size).product::<usize>() < 1 << 30
            && axes.iter().all(|axis| u32::try_from(axis.strides[Arg::X]).is_ok());
        let padded = !x.channels().is_multiple_of(x.block());
        Shape {
            lanes: match self.lanes {
                1 => Lanes::One,
                lanes if row.span.is_multiple_of(lanes) => Lanes::Alike,
                _ => Lanes::Mixed,
            },
            block_channels: row.channels,
            span: row.span,
            width: row.width,
            run_bytes: row.run.map(|elements| elements * self.problem.dtype().size()),
            uniform: self.problem.is_uniform() && axes.len() <= 2 && small && !padded,
            axes,
        }
    }

    fn outer(&self) -> Vec<Axis> {
        self.geometry.outer().iter().rev().copied().collect()
    }

    fn every(&self, holds: impl Fn(Arg) -> bool) -> bool {
        self.problem.tensors().all(|(arg, _)| holds(arg))
    }

    /// Whether a tensor is blocked by so many channels, and each such block starts on a vector.
    fn starts_channels_on_vectors(&self, tensor: Arg, block: usize) -> bool {
        let axis = self.geometry.channel_axis(tensor);
        axis.block == block
            && (self.geometry.channels() <= block || axis.stride.is_multiple_of(self.lanes))
    }
}

/// The fields of a [`Shape`] that describe one row. Its run counts elements.
struct Row {
    channels: usize,
    span: usize,
    width: usize,
    run: Option<usize>,
}

/// The axis that takes `factor` indices of `axis` at a time.
fn coarser(axis: &Axis, factor: usize) -> Axis {
    Axis { size: axis.size / factor, strides: PerTensor::from_fn(|arg| axis.strides[arg] * factor) }
}
