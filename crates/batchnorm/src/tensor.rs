//! The owned tensors that the layer returns.

use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};

use batchnorm_core::{BufferMut, Element, Error, Layout, Result, View, ViewMut, try_zeros};

use crate::memory::advise_huge_pages;

/// A dense tensor in host memory. It dereferences to its elements, in memory order.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor<T> {
    data: Vec<T>,
    layout: Layout,
}

impl<T: Element> Tensor<T> {
    /// Zeros in `layout` if that is dense, or else in row-major order.
    pub fn zeros_like(layout: &Layout) -> Result<Self> {
        let layout = dense(layout)?;
        let mut data = try_zeros(layout.span())?;
        advise_huge_pages(data.as_mut_slice());
        Ok(Self { data, layout })
    }

    /// The output of a call, in the layout of [`Self::zeros_like`]. Its memory is not cleared first,
    /// which would take half as long again as inference.
    ///
    /// ```
    /// use batchnorm::{Layout, Op, Tensor, View};
    ///
    /// let layout = Layout::channels_first(&[2, 1])?;
    /// let x = View::new(&[1f32, 3.], &layout)?;
    /// // SAFETY: the view is the output of the call.
    /// let y = unsafe {
    ///     Tensor::<f32>::written_by(&layout, |y| batchnorm::run(Op::forward(x, y).epsilon(0.0)))
    /// }?;
    /// assert_eq!(*y, [-1., 1.]);
    /// # Ok::<(), batchnorm::Error>(())
    /// ```
    ///
    /// # Safety
    ///
    /// `call` must not have the view read, as running in place or accumulating would. If it returns
    /// `Ok`, it must have run an op that has the view as an output.
    pub unsafe fn written_by(
        layout: &Layout,
        call: impl FnOnce(ViewMut) -> Result<()>,
    ) -> Result<Self> {
        let (layout, mut data) = (dense(layout)?, Vec::new());
        let len = layout.span();
        data.try_reserve_exact(len)
            .map_err(|_| Error::OutOfMemory { bytes: len.saturating_mul(size_of::<T>()) })?;
        let room = &mut data.spare_capacity_mut()[..len];
        advise_huge_pages(room);
        if layout.block() > 1 {
            // The padding of the last block is no element, so nothing has to write it.
            room.fill(MaybeUninit::zeroed());
        }
        // SAFETY: nothing else refers to the room. By the caller's word it is not read, and every
        // element is initialised before the vector takes it, whichever backend runs the op.
        unsafe {
            call(ViewMut::new(BufferMut::from_uninit(room), &layout)?)?;
            data.set_len(len);
        }
        Ok(Self { data, layout })
    }

    /// Its shape and strides.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Lends it to a call that reads it.
    pub fn view(&self) -> View<'_> {
        View::new(&self.data, &self.layout).expect("the data spans the layout")
    }

    /// Lends it to a call that writes it.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::new(&mut self.data, &self.layout).expect("the data spans the dense layout")
    }

    /// Its elements, in memory order.
    pub fn into_vec(self) -> Vec<T> {
        self.data
    }
}

fn dense(layout: &Layout) -> Result<Layout> {
    match layout.is_dense() {
        true => Ok(*layout),
        false => Layout::contiguous(layout.dims(), layout.channel_axis()),
    }
}

impl<T> Deref for Tensor<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.data
    }
}

impl<T> DerefMut for Tensor<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.data
    }
}
