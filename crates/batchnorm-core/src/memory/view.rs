//! Borrowed tensors: a buffer that is known to hold a layout.

use super::{Buffer, BufferMut, Layout};
use crate::error::{Invalid, Result};
use crate::types::{DType, Device, Scalar};

/// A tensor that a call reads.
///
/// ```
/// use batchnorm_core::{Layout, View};
///
/// let layout = Layout::channels_first(&[2, 3])?;
/// assert!(View::new(&[0f32; 6], &layout).is_ok());
/// assert!(View::new(&[0f32; 5], &layout).is_err());
/// # Ok::<(), batchnorm_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    pub(crate) buffer: Buffer<'a>,
    layout: &'a Layout,
    dtype: DType,
}

impl<'a> View<'a> {
    /// Reads `data`, which may be longer than needed, through `layout`.
    #[inline]
    pub fn new(data: impl Into<Buffer<'a>>, layout: &'a Layout) -> Result<Self> {
        let buffer = data.into();
        let Scalar::Float(dtype) = buffer.scalar() else {
            return Err(Invalid::NotFloat { actual: buffer.scalar() }.into());
        };
        if buffer.len() < layout.span() {
            return Err(Invalid::ShortBuffer {
                dims: layout.dims().to_vec(),
                expected: layout.span(),
                actual: buffer.len(),
            }
            .into());
        }
        Ok(Self { buffer, layout, dtype })
    }

    /// Its shape and strides.
    pub fn layout(&self) -> &'a Layout {
        self.layout
    }

    /// Its element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where it is.
    pub fn device(&self) -> Device {
        self.buffer.device()
    }
}

/// A tensor that a call writes. Memory between its elements is left alone.
#[derive(Debug)]
pub struct ViewMut<'a>(pub(crate) View<'a>);

impl<'a> ViewMut<'a> {
    /// Writes `data`, which may be longer than needed, through `layout`. In order of stride, each
    /// axis must step clear of those before it, as it does in any slice of a dense tensor.
    #[inline]
    pub fn new(data: impl Into<BufferMut<'a>>, layout: &'a Layout) -> Result<Self> {
        if layout.may_overlap() {
            let (dims, strides) = (layout.dims().to_vec(), layout.strides().to_vec());
            return Err(Invalid::Overlap { dims, strides }.into());
        }
        View::new(data.into().0, layout).map(Self)
    }

    /// The same tensor for a shorter time.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut(self.0)
    }
}
