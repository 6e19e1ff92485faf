//! Lending `flex` tensors to `batchnorm`, and making tensors of its results.

use batchnorm::{Element, Layout, Result, View, ViewMut};
use burn::backend::ops::FloatTensorOps;
use burn::backend::{Flex, flex};
use burn::tensor::Bytes;
use flex::FlexTensor;

/// A type that both libraries compute in.
pub(crate) trait Float: Element + burn::tensor::Element {}

impl<T: Element + burn::tensor::Element> Float for T {}

/// A tensor of shape `[batch, channels, …]`, with its layout in our terms.
pub(crate) struct Operand {
    tensor: FlexTensor,
    pub(crate) layout: Layout,
}

impl Operand {
    /// It copies only a tensor that has a reversed axis.
    pub(crate) fn new(tensor: FlexTensor) -> Result<Self> {
        let strides = tensor.layout().strides().iter().map(|&stride| usize::try_from(stride));
        match strides.collect::<Result<Vec<_>, _>>() {
            Ok(strides) => {
                Ok(Self { layout: Layout::strided(tensor.layout().shape(), &strides, 1)?, tensor })
            }
            Err(_) => Self::new(tensor.to_contiguous()),
        }
    }

    pub(crate) fn view<T: Float>(&self) -> Result<View<'_>> {
        // An empty slice of a tensor may start beyond its end.
        let values = self.tensor.storage::<T>().get(self.tensor.layout().start_offset()..);
        View::new(values.unwrap_or_default(), &self.layout)
    }

    /// Whether a result can take its place: nothing else refers to it, and it has no gaps.
    pub(crate) fn is_spare(&self) -> bool {
        self.tensor.is_unique() && self.layout.is_dense()
    }

    /// Only for one that [is spare](Self::is_spare).
    pub(crate) fn view_mut<T: Float>(&mut self) -> Result<ViewMut<'_>> {
        let start = self.tensor.layout().start_offset();
        let values = self.tensor.storage_mut::<T>().get_mut(start..);
        ViewMut::new(values.unwrap_or_default(), &self.layout)
    }

    pub(crate) fn into_tensor(self) -> FlexTensor {
        self.tensor
    }
}

/// A new tensor that is laid out as `like` is, if that has no gaps.
///
/// # Safety
///
/// That of [`batchnorm::Tensor::written_by`].
pub(crate) unsafe fn written_by<T: Float>(
    like: &Layout,
    call: impl FnOnce(ViewMut) -> Result<()>,
) -> Result<FlexTensor> {
    // SAFETY: the caller's promise is the same.
    let tensor = unsafe { batchnorm::Tensor::<T>::written_by(like, call) }?;
    let strides = tensor.layout().strides().iter().map(|&stride| stride as isize).collect();
    let layout = flex::Layout::new(like.dims().into(), strides, 0);
    Ok(FlexTensor::new(Bytes::from_elems(tensor.into_vec()), layout, T::dtype()))
}

/// A value for each channel, converted to `P`.
pub(crate) fn to_array<P: Float>(tensor: &FlexTensor) -> Vec<P> {
    let converted = Flex::float_cast(tensor.clone(), P::dtype().into());
    converted.to_contiguous().storage().to_vec()
}

/// The inverse of [`to_array`], which gives a tensor of the type of `like`.
pub(crate) fn from_array<P: Float>(values: Vec<P>, like: &FlexTensor) -> FlexTensor {
    let layout = flex::Layout::contiguous([values.len()].into());
    let tensor = FlexTensor::new(Bytes::from_elems(values), layout, P::dtype());
    Flex::float_cast(tensor, like.dtype().into())
}
