//! Any floating-point argument as a list of values for each channel.

use batchnorm_core::{Arg, DType, Element, GradSums, Layout, Moments, SavedArray, with_element};

/// Where an argument keeps each channel's values. Parameters, saved statistics and entries are
/// small tensors here, so that one piece of code reads and writes them all.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Array {
    pub(crate) dtype: DType,
    pub(crate) layout: Layout,
}

impl Array {
    /// An argument that is not a tensor, in a call on `dtype` data.
    pub(crate) fn per_channel(arg: Arg, dtype: DType, channels: usize) -> Self {
        let entries =
            |bytes| (DType::F64, Layout::contiguous(&[channels, bytes / size_of::<f64>()], 0));
        let (dtype, layout) = match arg {
            Arg::Moments => entries(size_of::<Moments>()),
            Arg::GradSums => entries(size_of::<GradSums>()),
            Arg::Saved => (dtype.param(), Layout::contiguous(&[SavedArray::COUNT, channels], 1)),
            _ => (dtype.param(), Layout::contiguous(&[1, channels], 1)),
        };
        Self { dtype, layout: layout.expect("a few values per channel fit in memory") }
    }

    /// An argument of `problem`.
    pub(crate) fn of(problem: &batchnorm_core::Problem, arg: Arg) -> Self {
        match problem.layout(arg) {
            Some(&layout) => Self { dtype: problem.dtype(), layout },
            None => Self::per_channel(arg, problem.dtype(), problem.channels()),
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.layout.span() * self.dtype.size()
    }

    /// The lanes that fill the last block. They are read and written like channels.
    pub(crate) fn padding(&self) -> std::ops::Range<usize> {
        let channels = self.layout.channels();
        channels..channels.next_multiple_of(self.layout.block())
    }

    /// Visits the offsets of a channel's values, in the row-major order of the other axes. It
    /// shares no code with `Geometry`, which the backends use.
    #[inline]
    pub(crate) fn for_each_offset(&self, channel: usize, mut visit: impl FnMut(usize)) {
        let layout = &self.layout;
        let (dims, strides, skipped) = (layout.dims(), layout.strides(), layout.channel_axis());
        if layout.is_empty() {
            return;
        }
        let fastest = (0..dims.len()).rfind(|&axis| axis != skipped).expect("the rank is over 1");
        let first = channel / layout.block() * strides[skipped] + channel % layout.block();
        for mut line in 0..layout.values_per_channel() / dims[fastest] {
            let mut start = first;
            for axis in (0..fastest).rev().filter(|&axis| axis != skipped) {
                start += line % dims[axis] * strides[axis];
                line /= dims[axis];
            }
            (0..dims[fastest]).for_each(|index| visit(start + index * strides[fastest]));
        }
    }

    pub(crate) fn read(&self, bytes: &[u8], channel: usize) -> Vec<f64> {
        let mut values = Vec::with_capacity(self.layout.values_per_channel());
        with_element!(self.dtype, T => self.for_each_offset(channel, |offset| {
            let place = &bytes[offset * size_of::<T>()..][..size_of::<T>()];
            values.push(Element::to_f64(bytemuck::pod_read_unaligned::<T>(place)));
        }));
        values
    }

    /// Rounds `values` into a channel.
    pub(crate) fn write(&self, bytes: &mut [u8], channel: usize, values: &[f64]) {
        let mut next = 0;
        with_element!(self.dtype, T => self.for_each_offset(channel, |offset| {
            let value = <T as Element>::from_f64(values[next]);
            bytes[offset * size_of::<T>()..][..size_of::<T>()]
                .copy_from_slice(bytemuck::bytes_of(&value));
            next += 1;
        }));
    }
}
