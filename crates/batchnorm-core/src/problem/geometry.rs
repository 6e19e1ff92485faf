//! Any rank and channel axis, reduced to `outer × channels × inner`.

use std::cmp::Reverse;

use arrayvec::ArrayVec;

use super::Problem;
use crate::MAX_RANK;
use crate::memory::ChannelAxis;
use crate::types::{Arg, PerTensor};

/// A run of indices that all of a problem's tensors step through together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    /// How many indices.
    pub size: usize,
    /// Each tensor's stride: 0 for a tensor that is absent, or if the size is 1.
    pub strides: PerTensor<usize>,
}

/// A problem's index space in the memory order of one of its tensors, the *lead*. Axes of size 1 are
/// dropped, and axes that every tensor steps through as one are merged.
///
/// If all tensors share a dense, unblocked layout, there is one outer axis, and the lead's offset is
/// `(outer × C + channel) × inner.size + inner`. Kernels come in two families by `inner.size`:
/// *planar* for a long one, and *interleaved* for a short one (1 in channels-last and blocked
/// layouts).
///
/// With a [mask](Problem::mask), the axes keep the shape's order, so that `row × inner.size +
/// inner` is the mask's position.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Geometry {
    outer: ArrayVec<Axis, MAX_RANK>,
    channels: usize,
    channel_axes: PerTensor<ChannelAxis>,
    inner: Axis,
}

impl Geometry {
    /// The geometry of `problem`, led by `lead`, or by `x` if the problem lacks that tensor.
    pub fn new(problem: &Problem, lead: Arg) -> Self {
        let lead = if problem.layout(lead).is_some() { lead } else { Arg::X };
        let (dims, channel_axis) = (problem.x().dims(), problem.x().channel_axis());
        let stride = |arg, axis: usize| problem.layout(arg).map_or(0, |it| it.strides()[axis]);
        let channel_axes = PerTensor::from_fn(|arg| ChannelAxis {
            stride: if problem.x().is_empty() { 0 } else { stride(arg, channel_axis) },
            block: problem.layout(arg).map_or(1, |layout| layout.block()),
        });
        let single = Axis { size: 1, strides: PerTensor::default() };

        let mut axes = ArrayVec::<Axis, MAX_RANK>::new();
        if problem.x().is_empty() {
            axes.push(Axis { size: problem.x().values_per_channel(), ..single });
            return Self { outer: axes, channels: problem.channels(), channel_axes, inner: single };
        }
        let mut order: ArrayVec<usize, MAX_RANK> =
            (0..dims.len()).filter(|&axis| axis != channel_axis && dims[axis] > 1).collect();
        if problem.mask().is_none() {
            // A broadcast axis has no place in memory order, so it goes outermost.
            order.sort_by_key(|&axis| Reverse(stride(lead, axis).wrapping_sub(1)));
        }
        for axis in order {
            let next =
                Axis { size: dims[axis], strides: PerTensor::from_fn(|arg| stride(arg, axis)) };
            let continues = |last: &Axis| {
                Arg::TENSORS.iter().all(|&arg| last.strides[arg] == next.strides[arg] * next.size)
            };
            match axes.last_mut() {
                Some(last) if continues(last) => {
                    *last = Axis { size: last.size * next.size, ..next }
                }
                _ => axes.push(next),
            }
        }

        let ChannelAxis { stride: channel_stride, block } = channel_axes[lead];
        let inside_channel = |axis: &Axis| {
            block == 1 && (problem.channels() == 1 || axis.strides[lead] < channel_stride)
        };
        let inner = if axes.last().is_some_and(inside_channel) { axes.pop() } else { None };
        if axes.is_empty() {
            axes.push(single);
        }
        Self {
            outer: axes,
            channels: problem.channels(),
            channel_axes,
            inner: inner.unwrap_or(single),
        }
    }

    /// The axes other than the channel and inner axes, slowest first. There is at least one.
    #[inline]
    pub fn outer(&self) -> &[Axis] {
        &self.outer
    }

    /// The number of channels, without padding.
    #[inline]
    pub fn channels(&self) -> usize {
        self.channels
    }

    /// How a tensor places its channels.
    #[inline]
    pub fn channel_axis(&self, tensor: Arg) -> ChannelAxis {
        self.channel_axes[tensor]
    }

    /// The lead's fastest axis, if it is faster than the channel axis; otherwise an axis of size 1.
    #[inline]
    pub fn inner(&self) -> &Axis {
        &self.inner
    }

    /// The number of *rows*: the indices of all the outer axes together.
    #[inline]
    pub fn rows(&self) -> usize {
        self.outer.iter().map(|axis| axis.size).product()
    }

    /// Each tensor's offset of a row.
    #[inline]
    pub fn row_offsets(&self, mut row: usize) -> PerTensor<usize> {
        let mut offsets = PerTensor::<usize>::default();
        for (depth, axis) in self.outer.iter().enumerate().rev() {
            let index;
            (row, index) = if depth == 0 { (0, row) } else { (row / axis.size, row % axis.size) };
            for arg in Arg::TENSORS {
                offsets[arg] += index * axis.strides[arg];
            }
        }
        offsets
    }
}
