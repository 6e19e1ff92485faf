//! Walks over views that oneDNN cannot describe: slices, broadcasts and parts of blocked memory.

use std::cmp::Reverse;
use std::ops::Range;

use batchnorm_core::{Access, ChannelAxis, Element, Layout};

/// The same indices in two layouts, in the memory order of the first.
#[derive(Debug)]
pub(crate) struct Walk(Vec<(Range<usize>, [ChannelAxis; 2])>);

impl Walk {
    /// Over every element of a view and of its dense twin.
    pub(crate) fn elements(view: &Layout, dense: &Layout) -> Self {
        Self::new([view, dense], 0..view.channels())
    }

    /// Over the lanes after the last channel of a blocked layout.
    pub(crate) fn padding(layout: &Layout) -> Self {
        let channels = layout.channels();
        Self::new([layout; 2], channels..channels.next_multiple_of(layout.block()))
    }

    fn new(layouts: [&Layout; 2], channels: Range<usize>) -> Self {
        let axis = |axis| {
            let is_channel = axis == layouts[0].channel_axis();
            let steps = layouts.map(|layout| ChannelAxis {
                stride: layout.strides()[axis],
                block: if is_channel { layout.block() } else { 1 },
            });
            (if is_channel { channels.clone() } else { 0..layouts[0].dims()[axis] }, steps)
        };
        let mut axes: Vec<_> = (0..layouts[0].rank()).map(axis).collect();
        // Axes of size 1 and broadcast axes have no place in memory order, so they go outermost.
        axes.sort_by_key(|(range, [lead, _])| {
            (range.len() > 1, Reverse(lead.offset(1).wrapping_sub(1)))
        });
        Self(axes)
    }

    /// Calls `visit` with each index's offsets in the two layouts.
    #[inline]
    fn for_each(&self, mut visit: impl FnMut([usize; 2])) {
        fn from(
            axes: &[(Range<usize>, [ChannelAxis; 2])],
            base: [usize; 2],
            visit: &mut impl FnMut([usize; 2]),
        ) {
            let Some(((range, steps), inner)) = axes.split_first() else { return };
            let offsets = range.clone().map(|i| [0, 1].map(|k| base[k] + steps[k].offset(i)));
            match inner {
                [] => offsets.for_each(visit),
                _ => offsets.for_each(|offsets| from(inner, offsets, visit)),
            }
        }
        from(&self.0, [0, 0], &mut visit);
    }

    /// Copies the view into the dense tensor.
    ///
    /// # Safety
    ///
    /// The two addresses must hold the walk's layouts, and the second be this call's to write.
    pub(crate) unsafe fn gather<T: Element>(&self, view: *const T, dense: *mut T) {
        // SAFETY: the offsets are those of elements of the layouts.
        self.for_each(|[from, to]| unsafe { *dense.add(to) = *view.add(from) });
    }

    /// Writes the dense tensor to the view, or adds it.
    ///
    /// # Safety
    ///
    /// The two addresses must hold the walk's layouts, and the first be this call's to write.
    pub(crate) unsafe fn scatter<T: Element>(&self, view: *mut T, dense: *const T, access: Access) {
        // SAFETY: the offsets are those of elements of the layouts.
        self.for_each(|[to, from]| unsafe {
            let (to, value) = (view.add(to), *dense.add(from));
            *to = match access {
                Access::Accumulate => T::from_f64((*to).to_f64() + value.to_f64()),
                _ => value,
            };
        });
    }

    /// Writes zeros.
    ///
    /// # Safety
    ///
    /// The address must hold the walk's layout, and be this call's to write.
    pub(crate) unsafe fn clear<T: Element>(&self, view: *mut T) {
        // SAFETY: the offsets are those of elements or padding of the layout.
        self.for_each(|[at, _]| unsafe { *view.add(at) = T::default() });
    }
}
