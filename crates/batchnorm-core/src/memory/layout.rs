//! Where each element of a tensor sits in memory.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Range;

use arrayvec::ArrayVec;

use crate::MAX_RANK;
use crate::error::{Invalid, Result};

/// The most elements that a tensor can hold or span: in the widest type, all that a pointer offset
/// can reach.
const MAX_ELEMENTS: usize = isize::MAX as usize / size_of::<f64>();

/// A tensor's shape, its channel axis and its strides, which count elements. Layouts are equal if
/// they have the [same offsets](Self::same_offsets).
///
/// ```
/// use batchnorm_core::Layout;
///
/// let nchw = Layout::channels_first(&[8, 3, 32, 32])?;
/// let nhwc = Layout::channels_last(&[8, 3, 32, 32])?;
/// assert_eq!(nchw.strides(), [3072, 1024, 32, 1]);
/// assert_eq!(nhwc.strides(), [3072, 1, 96, 3]);
/// // The same memory as `nhwc`, with the axes named as Keras names them.
/// assert_eq!(Layout::contiguous(&[8, 32, 32, 3], 3)?.channels(), 3);
/// # Ok::<(), batchnorm_core::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Layout {
    dims: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
    span: usize,
    rank: u8,
    channel_axis: u8,
    block: u8,
    /// Whether two indices may share an address.
    overlaps: bool,
}

/// The gapless layouts that have a name. The batch is the first axis that is not the channel axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// Batch, channel, then the other axes: NCHW.
    ChannelsFirst,
    /// The channel varies fastest: NHWC.
    ChannelsLast,
    /// Batch, channel block, the other axes, then the 8 or 16 channels of the block: nChw16c. The
    /// last block is padded. Padding is ignored in inputs and set to zero in outputs.
    Blocked(usize),
}

impl Layout {
    /// Any strides, zero included.
    pub fn strided(dims: &[usize], strides: &[usize], channel_axis: usize) -> Result<Self> {
        Self::new(dims, strides, channel_axis, 1)
    }

    /// Row-major, with the channels on any axis.
    pub fn contiguous(dims: &[usize], channel_axis: usize) -> Result<Self> {
        check_axes(dims, channel_axis)?;
        Self::packed(dims, channel_axis, 0..dims.len(), 1)
    }

    /// Shape `[N, C, …]`, stored in that order.
    pub fn channels_first(dims: &[usize]) -> Result<Self> {
        Self::dense(dims, 1, Format::ChannelsFirst)
    }

    /// Shape `[N, C, …]`, stored as `[N, …, C]`. The dims still name the channels second; for a shape
    /// that is written `[N, …, C]`, use [`Self::contiguous`].
    pub fn channels_last(dims: &[usize]) -> Result<Self> {
        Self::dense(dims, 1, Format::ChannelsLast)
    }

    /// Shape `[N, C, …]`, stored as `[N, ⌈C / block⌉, …, block]`: see [`Format::Blocked`].
    pub fn blocked(dims: &[usize], block: usize) -> Result<Self> {
        Self::dense(dims, 1, Format::Blocked(block))
    }

    /// A named format, with the channels on any axis of the shape.
    pub fn dense(dims: &[usize], channel_axis: usize, format: Format) -> Result<Self> {
        check_axes(dims, channel_axis)?;
        let mut order: ArrayVec<_, MAX_RANK> =
            (0..dims.len()).filter(|&axis| axis != channel_axis).collect();
        let (position, block) = match format {
            Format::ChannelsFirst => (1, 1),
            Format::ChannelsLast => (order.len(), 1),
            Format::Blocked(block @ (8 | 16)) => (1, block),
            Format::Blocked(actual) => return Err(Invalid::Block { actual }.into()),
        };
        order.insert(position, channel_axis);
        Self::packed(dims, channel_axis, order.into_iter(), block)
    }

    /// Lays the axes out without gaps, the last of `order` varying fastest.
    fn packed(
        dims: &[usize],
        channel_axis: usize,
        order: impl DoubleEndedIterator<Item = usize>,
        block: usize,
    ) -> Result<Self> {
        let mut strides = [0; MAX_RANK];
        let mut stride = block;
        for axis in order.rev() {
            strides[axis] = stride;
            let steps = if axis == channel_axis { dims[axis].div_ceil(block) } else { dims[axis] };
            stride = stride.saturating_mul(steps.max(1));
        }
        Self::new(dims, &strides[..dims.len()], channel_axis, block)
    }

    fn new(dims: &[usize], strides: &[usize], channel_axis: usize, block: usize) -> Result<Self> {
        check_axes(dims, channel_axis)?;
        let rank = dims.len();
        if strides.len() != rank {
            return Err(Invalid::StrideCount { expected: rank, actual: strides.len() }.into());
        }
        let mut layout = Self {
            dims: std::array::from_fn(|axis| dims.get(axis).copied().unwrap_or(0)),
            strides: std::array::from_fn(|axis| strides.get(axis).copied().unwrap_or(0)),
            span: 0,
            rank: rank as u8,
            channel_axis: channel_axis as u8,
            block: block as u8,
            overlaps: false,
        };
        if !dims.contains(&0) {
            layout.measure();
        }
        // An empty tensor's other dimensions count too, so that no product of dimensions overflows.
        let volume = dims.iter().fold(1usize, |volume, &dim| volume.saturating_mul(dim.max(1)));
        if volume.max(layout.span) > MAX_ELEMENTS {
            return Err(Invalid::TooLarge { dims: dims.to_vec() }.into());
        }
        Ok(layout)
    }

    /// Finds the span, and whether each axis steps clear of all the axes with smaller strides.
    fn measure(&mut self) {
        // Taken from the last, the axes of a row-major tensor are already in order.
        let mut axes = ArrayVec::<_, MAX_RANK>::new();
        for axis in (0..self.rank()).rev().filter(|&axis| self.steps(axis) > 1) {
            axes.push((self.strides[axis], self.steps(axis)));
        }
        if !axes.is_sorted() {
            axes.sort_unstable();
        }
        self.span = self.block();
        for (stride, steps) in axes {
            self.overlaps |= stride < self.span;
            self.span = self.span.saturating_add(stride.saturating_mul(steps - 1));
        }
    }

    /// How many positions an axis's stride steps through: blocks, for a blocked channel axis.
    fn steps(&self, axis: usize) -> usize {
        let dim = self.dims[axis];
        if axis == self.channel_axis() && self.block > 1 { dim.div_ceil(self.block()) } else { dim }
    }

    /// Keeps every `step`th index of `range` along `axis`. Returns the offset of the first element
    /// kept, and the layout from there.
    ///
    /// ```
    /// use batchnorm_core::{Layout, View};
    ///
    /// let data = [0f32; 4 * 6];
    /// let (offset, layout) = Layout::channels_first(&[4, 6])?.slice(1, 2..6, 2)?;
    /// assert_eq!((offset, layout.dims()), (2, &[4, 2][..]));
    /// let view = View::new(&data[offset..], &layout)?;
    /// # Ok::<(), batchnorm_core::Error>(())
    /// ```
    pub fn slice(&self, axis: usize, range: Range<usize>, step: usize) -> Result<(usize, Self)> {
        check_axes(self.dims(), axis)?;
        let Range { start, end } = range;
        let refuse = |why| Err(Invalid::Slice { axis, start, end, step, why }.into());
        if step == 0 || start > end || end > self.dims[axis] {
            return refuse("the range must lie within the axis, and the step be at least 1");
        }
        let block = if axis == self.channel_axis() { self.block() } else { 1 };
        let whole_blocks = start % block == 0 && (end % block == 0 || end == self.dims[axis]);
        if block > 1 && (step > 1 || !whole_blocks) {
            return refuse("blocked channels are sliced in whole blocks");
        }
        let (mut dims, mut strides) = (self.dims, self.strides);
        dims[axis] = (end - start).div_ceil(step);
        strides[axis] = strides[axis].saturating_mul(step);
        let rank = self.rank();
        let layout = Self::new(&dims[..rank], &strides[..rank], self.channel_axis(), self.block())?;
        Ok((if layout.is_empty() { 0 } else { start / block * self.strides[axis] }, layout))
    }

    /// The shape.
    #[inline]
    pub fn dims(&self) -> &[usize] {
        &self.dims[..self.rank()]
    }

    /// The strides. On a blocked channel axis, the stride from one block to the next.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank()]
    }

    /// The number of dimensions.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank.into()
    }

    /// The axis that is normalised index by index.
    #[inline]
    pub fn channel_axis(&self) -> usize {
        self.channel_axis.into()
    }

    /// The size of the channel axis, `C`.
    #[inline]
    pub fn channels(&self) -> usize {
        self.dims[self.channel_axis()]
    }

    /// The channels in a block, or 1 if the layout is not blocked.
    #[inline]
    pub fn block(&self) -> usize {
        self.block.into()
    }

    /// The number of values in each channel, `m`.
    pub fn values_per_channel(&self) -> usize {
        let others =
            self.dims().iter().enumerate().filter(|&(axis, _)| axis != self.channel_axis());
        others.map(|(_, dim)| dim).product()
    }

    /// The number of elements, without padding.
    pub fn len(&self) -> usize {
        self.dims().iter().product()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.span == 0
    }

    /// The length of the shortest buffer that holds this layout.
    #[inline]
    pub fn span(&self) -> usize {
        self.span
    }

    /// Whether elements and padding fill the span, each place once.
    pub fn is_dense(&self) -> bool {
        let padded = self.channels().next_multiple_of(self.block());
        !self.overlaps && Some(self.span) == padded.checked_mul(self.values_per_channel())
    }

    #[inline]
    pub(crate) fn may_overlap(&self) -> bool {
        self.overlaps
    }

    /// Whether both put every element at the same offset. Strides that are never used do not count.
    pub fn same_offsets(&self, other: &Self) -> bool {
        let same_stride = |axis| self.steps(axis) <= 1 || self.strides[axis] == other.strides[axis];
        (self.dims(), self.channel_axis, self.block)
            == (other.dims(), other.channel_axis, other.block)
            && (0..self.rank()).all(same_stride)
    }

    /// The named format that this is, if any. A layout that is both channels-first and
    /// channels-last, such as `[N, C]`, counts as channels-last.
    pub fn format(&self) -> Option<Format> {
        [Format::ChannelsLast, Format::ChannelsFirst, Format::Blocked(self.block())]
            .into_iter()
            .find(|&format| {
                Self::dense(self.dims(), self.channel_axis(), format)
                    .is_ok_and(|dense| dense.same_offsets(self))
            })
    }

    /// The offset of the element at `index`, or `None` if there is no such element.
    pub fn offset(&self, index: &[usize]) -> Option<usize> {
        let inside =
            index.len() == self.rank() && index.iter().zip(self.dims()).all(|(i, d)| i < d);
        let along = |(axis, &i): (usize, &usize)| match axis == self.channel_axis() {
            true => i / self.block() * self.strides[axis] + i % self.block(),
            false => i * self.strides[axis],
        };
        inside.then(|| index.iter().enumerate().map(along).sum())
    }
}

/// How one tensor places its channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChannelAxis {
    /// The stride from one block to the next.
    pub stride: usize,
    /// The adjacent channels in a block: 1 unless the layout is blocked.
    pub block: usize,
}

impl ChannelAxis {
    /// The offset of a channel, or of a padding lane after the last.
    #[inline]
    pub fn offset(&self, channel: usize) -> usize {
        // Blocks are powers of two.
        (channel >> self.block.trailing_zeros()) * self.stride + (channel & (self.block - 1))
    }
}

fn check_axes(dims: &[usize], axis: usize) -> Result<(), Invalid> {
    match dims.len() {
        actual if !(2..=MAX_RANK).contains(&actual) => Err(Invalid::Rank { actual }),
        rank if axis >= rank => Err(Invalid::Axis { axis, rank }),
        _ => Ok(()),
    }
}

impl PartialEq for Layout {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        // Every call compares its layout with a plan's, and nearly always they are identical.
        let identical = (self.rank, self.channel_axis, self.block, &self.dims, &self.strides)
            == (other.rank, other.channel_axis, other.block, &other.dims, &other.strides);
        identical || self.same_offsets(other)
    }
}

impl Eq for Layout {}

impl Hash for Layout {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u8(self.channel_axis ^ self.block << 3);
        for (&dim, &stride) in self.dims().iter().zip(self.strides()) {
            // An axis that is no longer than a block may never use its stride.
            let stride = if dim > self.block() { stride } else { 0 };
            state.write_u64((dim as u64).rotate_left(32) ^ stride as u64);
        }
    }
}

/// The arrangement alone, without the shape: a format's name, or else the strides.
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.format(), self.block) {
            (Some(Format::ChannelsFirst), _) => f.write_str("channels_first"),
            (Some(Format::ChannelsLast), _) => f.write_str("channels_last"),
            (Some(Format::Blocked(block)), _) => write!(f, "blocked{block}"),
            (None, 1) => write!(f, "strides({})", joined(self.strides(), ",")),
            (None, block) => write!(f, "blocked{block}({})", joined(self.strides(), ",")),
        }
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Layout({:?}, channel axis {}, {self})", self.dims(), self.channel_axis)
    }
}

pub(crate) fn joined(numbers: &[usize], separator: &str) -> String {
    numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(separator)
}
