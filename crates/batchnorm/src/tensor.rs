//! The owned tensors that the layer returns.

use std::ops::{Deref, DerefMut};

use batchnorm_core::{Element, Layout, Result, View, ViewMut, try_resize};

/// A dense tensor in host memory. It dereferences to its elements, in memory order.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor<T> {
    data: Vec<T>,
    layout: Layout,
}

impl<T: Element> Tensor<T> {
    /// Zeros in `layout` if that is dense, or else in row-major order.
    pub fn zeros_like(layout: &Layout) -> Result<Self> {
        let layout = match layout.is_dense() {
            true => *layout,
            false => Layout::contiguous(layout.dims(), layout.channel_axis())?,
        };
        let mut data = Vec::new();
        try_resize(&mut data, layout.span())?;
        advise_huge_pages(data.as_mut_slice());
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

/// Asks Linux to back a fresh output with huge pages. Faulting it in 4 KiB at a time costs several
/// times what the kernel that fills it does.
#[cfg(target_os = "linux")]
fn advise_huge_pages<T>(memory: *mut [T]) {
    const HUGE_PAGE: usize = 2 << 20;
    let first = memory.cast::<u8>();
    let start = first.addr().next_multiple_of(HUGE_PAGE);
    let end = (first.addr() + memory.len() * size_of::<T>()) / HUGE_PAGE * HUGE_PAGE;
    if start < end {
        // SAFETY: this advice changes no content, and a refusal does no harm.
        unsafe { libc::madvise(first.with_addr(start).cast(), end - start, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
fn advise_huge_pages<T>(_: *mut [T]) {}
