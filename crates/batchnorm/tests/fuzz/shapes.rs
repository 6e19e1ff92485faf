//! Shapes and layouts: mostly valid ones, at the edges of what is.

use batchnorm::memory::MAX_RANK;
use batchnorm::{Format, Layout, Result};

use crate::dice::Dice;

#[derive(Clone)]
pub(crate) struct Shape {
    pub(crate) dims: Vec<usize>,
    channel_axis: usize,
}

impl Shape {
    pub(crate) fn new(dice: &mut Dice) -> Self {
        let rank = dice.pick(&[2, 2, 3, 3, 3, 4, 4, 5, MAX_RANK]);
        let rank = dice.size(rank).min(MAX_RANK + 1);
        let mut room: usize = dice.pick(&[1 << 6, 1 << 9, 1 << 9, 1 << 12, 1 << 12, 1 << 16]);
        let mut dims = Vec::new();
        for _ in 0..rank {
            let limit = dice.pick(&[1, 4, 17, 70, 70, room]).min(room);
            let dim = 1 + dice.below(limit);
            room /= dim;
            dims.insert(dice.below(dims.len() + 1), dim);
        }
        if dice.one_in(4) {
            for dim in &mut dims {
                let extreme = dice.extreme();
                *dim = dice.pick(&[0, 1, extreme, *dim, *dim]);
            }
        }
        let channel_axis = if dice.one_in(2) { 1 } else { dice.below(rank.max(1)) };
        Self { dims, channel_axis: dice.size(channel_axis) }
    }

    pub(crate) fn layout(&self, dice: &mut Dice) -> Result<Layout> {
        let layout = match dice.below(5) {
            0 => self.sliced(dice),
            1 => self.strided(dice),
            _ => self.dense(dice),
        }?;
        let last: Vec<_> = layout.dims().iter().map(|dim| dice.size(dim.wrapping_sub(1))).collect();
        assert!(layout.offset(&last).is_none_or(|offset| offset < layout.span()), "{layout:?}");
        Ok(layout)
    }

    pub(crate) fn dense(&self, dice: &mut Dice) -> Result<Layout> {
        let block = dice.pick(&[8, 16]);
        let blocked = Format::Blocked(dice.size(block));
        match dice.pick(&[
            Some(Format::ChannelsFirst),
            Some(Format::ChannelsLast),
            Some(blocked),
            None,
        ]) {
            Some(format) => Layout::dense(&self.dims, self.channel_axis, format),
            None => Layout::contiguous(&self.dims, self.channel_axis),
        }
    }

    /// A part of a longer tensor.
    fn sliced(&self, dice: &mut Dice) -> Result<Layout> {
        let (axis, mut longer) = (dice.below(self.dims.len().max(1)), self.clone());
        let (start, step) = (dice.pick(&[0, 1, 16]), dice.pick(&[1, 1, 2, 3]));
        let end = longer.dims.get_mut(axis).map_or(0, |dim| {
            *dim = dim.saturating_mul(step).saturating_add(start);
            *dim
        });
        let whole = longer.dense(dice)?;
        let range = dice.size(start)..dice.size(end);
        let (offset, part) = whole.slice(dice.size(axis), range, dice.size(step))?;
        assert!(offset + part.span() <= whole.span(), "{part:?} at {offset} of {whole:?}");
        Ok(part)
    }

    /// Broadcast, overlapping, and with any stride on an axis that never steps.
    fn strided(&self, dice: &mut Dice) -> Result<Layout> {
        let dense = Layout::contiguous(&self.dims, self.channel_axis)?;
        let broadcasts = dice.one_in(2);
        let stride = |(&dim, &stride): (&usize, &usize)| match dim {
            _ if dim == 1 || dense.is_empty() => dice.extreme(),
            _ if broadcasts && (dim > 100 || dice.one_in(2)) => dice.pick(&[0, 0, 1]),
            _ => dice.size(stride),
        };
        let mut strides: Vec<_> = self.dims.iter().zip(dense.strides()).map(stride).collect();
        strides.truncate(dice.size(strides.len()));
        Layout::strided(&self.dims, &strides, self.channel_axis)
    }
}
