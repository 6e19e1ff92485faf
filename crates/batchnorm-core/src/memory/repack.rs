//! Element-by-element copies between any two layouts, for views that a kernel cannot address.

use std::cmp::Reverse;
use std::ops::Range;

use super::{ChannelAxis, Layout};
use crate::types::{Access, Element};

/// A copy between a view and a tensor of the same shape in another layout, on one thread, in the
/// view's memory order.
///
/// ```
/// use batchnorm_core::{Layout, Repack};
///
/// let (view, dense) = (Layout::strided(&[2, 2], &[1, 3], 1)?, Layout::channels_last(&[2, 2])?);
/// let (from, mut to) = ([1f32, 3., 0., 2., 4.], [0f32; 4]);
/// // SAFETY: each array spans its layout.
/// unsafe { Repack::elements(&view, &dense).gather(from.as_ptr(), to.as_mut_ptr()) };
/// assert_eq!(to, [1., 2., 3., 4.]);
/// # Ok::<(), batchnorm_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Repack(Vec<(Range<usize>, [ChannelAxis; 2])>);

impl Repack {
    /// Over every element of a view and of its dense twin, which must have the same shape and
    /// channel axis.
    pub fn elements(view: &Layout, dense: &Layout) -> Self {
        assert_eq!((view.dims(), view.channel_axis()), (dense.dims(), dense.channel_axis()));
        Self::new([view, dense], 0..view.channels())
    }

    /// Over the lanes after the last channel of a blocked layout.
    pub fn padding(layout: &Layout) -> Self {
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
    /// The two addresses must hold the repack's layouts, and the second be this call's to write.
    pub unsafe fn gather<T: Element>(&self, view: *const T, dense: *mut T) {
        // SAFETY: the offsets are those of elements of the layouts.
        self.for_each(|[from, to]| unsafe { *dense.add(to) = *view.add(from) });
    }

    /// Writes the dense tensor to the view, or adds it.
    ///
    /// # Safety
    ///
    /// The two addresses must hold the repack's layouts, and the first be this call's to write.
    pub unsafe fn scatter<T: Element>(&self, view: *mut T, dense: *const T, access: Access) {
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
    /// The address must hold the repack's layout, and be this call's to write.
    pub unsafe fn clear<T: Element>(&self, view: *mut T) {
        // SAFETY: the offsets are those of elements or padding of the layout.
        self.for_each(|[at, _]| unsafe { *view.add(at) = T::default() });
    }
}
