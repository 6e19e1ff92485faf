//! An argument's bytes on the host, with poison in every place that holds no value.

use std::collections::HashMap;
use std::ops::Range;

use batchnorm_core::{Arg, SCRATCH_ALIGN, Scalar};

use crate::reference::array::Array;

/// The poisoned bytes on each side of an argument. They keep its alignment.
const GUARD: usize = 2 * SCRATCH_ALIGN;

/// The arguments of a call.
pub(crate) type Images = HashMap<Arg, Image>;

#[derive(Clone, Debug)]
pub(crate) struct Image {
    pub(crate) scalar: Scalar,
    /// `None` for plain bytes and for the counter.
    array: Option<Array>,
    /// The argument and its guards.
    pub(crate) whole: Vec<u8>,
    pub(crate) range: Range<usize>,
}

impl Image {
    /// `len` poisoned values, `offset` of them past an aligned address.
    pub(crate) fn flat(arg: Arg, scalar: Scalar, len: usize, offset: usize) -> Self {
        let start = GUARD + offset * scalar.size();
        let range = start..start + len * scalar.size();
        // This is a NaN in every type. Arithmetic keeps a NaN's bits, so neighbouring arguments have
        // different ones: a kernel that runs past the end of both still changes the guard.
        let poison = [0xf8 | (arg as u8 % 8), 0x7f];
        Self { scalar, array: None, whole: poison.repeat((range.end + GUARD).div_ceil(2)), range }
    }

    pub(crate) fn poisoned(arg: Arg, array: Array, offset: usize) -> Self {
        let flat = Self::flat(arg, array.dtype.into(), array.layout.span(), offset);
        Self { array: Some(array), ..flat }
    }

    /// The same memory, with the `values` of each channel.
    pub(crate) fn filled(mut self, mut values: impl FnMut(usize) -> Vec<f64>) -> Self {
        for channel in 0..self.array().layout.channels() {
            self.write(channel, &values(channel));
        }
        self
    }

    pub(crate) fn array(&self) -> &Array {
        self.array.as_ref().expect("the argument holds floating-point values")
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.whole[self.range.clone()]
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.whole[self.range.clone()]
    }

    pub(crate) fn read(&self, channel: usize) -> Vec<f64> {
        self.array().read(self.bytes(), channel)
    }

    pub(crate) fn write(&mut self, channel: usize, values: &[f64]) {
        let array = *self.array();
        array.write(self.bytes_mut(), channel, values);
    }

    /// All the values, one channel after another.
    pub(crate) fn values(&self) -> Vec<f64> {
        (0..self.array().layout.channels()).flat_map(|channel| self.read(channel)).collect()
    }

    /// The counter that it holds.
    pub(crate) fn count(&self) -> u64 {
        bytemuck::pod_read_unaligned(self.bytes())
    }

    /// What is wrong with this output, apart from its values.
    pub(crate) fn damage(&self, before: &Self) -> Option<&'static str> {
        let Range { start, end } = self.range;
        if self.whole[..start] != before.whole[..start] {
            return Some("memory before it was written");
        }
        if self.whole[end..] != before.whole[end..] {
            return Some("memory after it was written");
        }
        let array = self.array.as_ref()?;
        if array.padding().any(|lane| self.read(lane).iter().any(|&value| value != 0.0)) {
            return Some("its padding is not zero");
        }
        if array.layout.is_dense() {
            return None;
        }
        let (mut restored, size) = (self.bytes().to_vec(), array.dtype.size());
        for lane in 0..array.padding().end {
            array.for_each_offset(lane, |offset| {
                let place = offset * size..(offset + 1) * size;
                restored[place.clone()].copy_from_slice(&before.bytes()[place]);
            });
        }
        (restored != before.bytes()).then_some("a gap between its elements was written")
    }
}
