//! The one dense layout that a problem's primitives work in.

use batchnorm_core::{Format, Layout, Problem, Result};

use crate::key::Tensor;

/// The layout of `x` if oneDNN can describe that, or else the named format nearest to it.
#[derive(Clone, Copy)]
pub(crate) struct Working {
    pub(crate) layout: Layout,
    /// The same memory, as oneDNN sees it.
    pub(crate) tensor: Tensor,
}

impl Working {
    pub(crate) fn new(problem: &Problem) -> Result<Self> {
        let x = problem.x();
        let (channel_axis, values) = (x.channel_axis(), x.values_per_channel());
        let inside_channel =
            |&axis: &usize| (1..x.strides()[channel_axis]).contains(&x.strides()[axis]);
        let plane: usize =
            (0..x.rank()).filter(inside_channel).map(|axis| x.dims()[axis]).product();
        let format = match x.block() {
            // With one channel the two are the same memory, and oneDNN is far quicker along planes.
            1 if plane > 1 || x.channels() == 1 => Format::ChannelsFirst,
            1 => Format::ChannelsLast,
            block => Format::Blocked(block),
        };

        // In whatever order a dense tensor has its axes, it is `outer × channels × plane`.
        let own = x.block() == 1 && x.is_dense();
        let layout = if own { *x } else { Layout::dense(x.dims(), channel_axis, format)? };
        let batch = match own && plane > 1 && x.channels() > 1 {
            true => values / plane,
            false => x.dims()[usize::from(channel_axis == 0)],
        };
        let dims = [batch, x.channels(), values / batch.max(1)];
        Ok(Self { layout, tensor: Tensor { dims, format, dtype: problem.dtype() } })
    }

    /// The format of `view`, if it numbers its positions as this does, so that oneDNN can reorder
    /// between the two.
    pub(crate) fn format_of(&self, view: &Layout) -> Option<Format> {
        match view.same_offsets(&self.layout) {
            true => Some(self.tensor.format),
            false => self.layout.format().and(view.format()),
        }
    }
}
