//! `ndarray` arrays as the tensors of a call.

use batchnorm_core::{Buffer, BufferMut, Device, Element, Layout, Param, Result, View, ViewMut};
use ndarray::{Array, ArrayD, ArrayRef, ArrayView, ArrayViewMut, Axis, CowArray, Dimension, IxDyn};
use ndarray::{ShapeBuilder, StrideShape};

use crate::{BatchNorm, Gradients, Tensor, Trained, run};

/// An array that a call reads. It is borrowed, whatever its order, gaps and broadcast axes, unless
/// an axis is reversed: then it is copied.
///
/// ```
/// use batchnorm::{ArrayInput, ArrayOutput, Op};
/// use ndarray::{Array2, Axis, array, s};
///
/// let (x, mut wide) = (array![[1f32, 3.]], Array2::<f32>::zeros((2, 2)));
/// let input = ArrayInput::new(x.t(), Axis(1))?;
/// let mut output = ArrayOutput::new(wide.slice_mut(s![.., 1..]), Axis(1))?;
/// batchnorm::run(Op::forward(input.view(), output.view_mut()).epsilon(0.0))?;
/// drop(output);
/// assert_eq!(wide, array![[0., -1.], [0., 1.]]);
/// # Ok::<(), batchnorm::Error>(())
/// ```
#[derive(Debug)]
pub struct ArrayInput<'a, T> {
    array: CowArray<'a, T, IxDyn>,
    layout: Layout,
}

impl<'a, T: Element> ArrayInput<'a, T> {
    /// Takes an array with its channels on this axis.
    pub fn new(array: ArrayView<'a, T, impl Dimension>, channels: Axis) -> Result<Self> {
        let array = array.into_dyn();
        let array = unreversed(&array).map_or(array.into(), CowArray::from);
        Ok(Self { layout: layout_of(&array, channels)?, array })
    }

    /// Lends it to a call.
    pub fn view(&self) -> View<'_> {
        let (first, span) = (self.array.as_ptr().cast(), self.layout.span());
        // SAFETY: the layout names the array's own elements, which are borrowed with `self`.
        let buffer = unsafe { Buffer::from_raw_parts(first, span, T::DTYPE, Device::Host) };
        View::new(buffer, &self.layout).expect("the buffer spans the layout")
    }
}

/// An array that a call writes in place. If an axis is reversed, calls work on a copy, which is
/// written back when this is dropped.
#[derive(Debug)]
pub struct ArrayOutput<'a, T: Element> {
    array: ArrayViewMut<'a, T, IxDyn>,
    copy: Option<ArrayD<T>>,
    layout: Layout,
}

impl<'a, T: Element> ArrayOutput<'a, T> {
    /// Takes an array with its channels on this axis.
    pub fn new(array: ArrayViewMut<'a, T, impl Dimension>, channels: Axis) -> Result<Self> {
        let array = array.into_dyn();
        let copy = unreversed(&array);
        let layout = layout_of(copy.as_deref().unwrap_or(&array), channels)?;
        let mut output = Self { array, copy, layout };
        output.try_view_mut()?;
        Ok(output)
    }

    /// Lends it to a call.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        self.try_view_mut().expect("`new` has tried it")
    }

    fn try_view_mut(&mut self) -> Result<ViewMut<'_>> {
        let first = self.copy.as_deref_mut().unwrap_or(&mut self.array).as_mut_ptr().cast();
        let span = self.layout.span();
        // SAFETY: the layout names the array's own elements, which are borrowed with `self`.
        let buffer = unsafe { BufferMut::from_raw_parts(first, span, T::DTYPE, Device::Host) };
        ViewMut::new(buffer, &self.layout)
    }
}

impl<T: Element> Drop for ArrayOutput<'_, T> {
    fn drop(&mut self) {
        if let Some(copy) = &self.copy {
            self.array.assign(copy);
        }
    }
}

/// A row-major copy, if the array steps backwards along an axis.
fn unreversed<T: Element>(array: &ArrayRef<T, IxDyn>) -> Option<ArrayD<T>> {
    let is_reversed = array.axes().any(|axis| axis.len > 1 && axis.stride < 0);
    is_reversed.then(|| array.as_standard_layout().into_owned())
}

fn layout_of<T>(array: &ArrayRef<T, IxDyn>, channels: Axis) -> Result<Layout> {
    // A stride that is still negative is never stepped.
    let strides: Vec<_> = array.strides().iter().map(|stride| stride.unsigned_abs()).collect();
    Layout::strided(array.shape(), &strides, channels.index())
}

impl<T: Element> Tensor<T> {
    /// It as an array. Only a blocked tensor is copied.
    pub fn as_array(&self) -> CowArray<'_, T, IxDyn> {
        let layout = self.layout();
        let element =
            |index: IxDyn| self[layout.offset(index.slice()).expect("it is in the shape")];
        match self.strided_shape() {
            Some(shape) => ArrayView::from_shape(shape, self).expect("it is dense").into(),
            None => Array::from_shape_fn(layout.dims(), element).into(),
        }
    }

    /// Turns it into an array. Only a blocked tensor is copied.
    pub fn into_array(self) -> ArrayD<T> {
        match self.strided_shape() {
            Some(shape) => Array::from_shape_vec(shape, self.into_vec()).expect("it is dense"),
            None => self.as_array().into_owned(),
        }
    }

    fn strided_shape(&self) -> Option<StrideShape<IxDyn>> {
        let layout = self.layout();
        let shape = IxDyn(layout.dims()).strides(IxDyn(layout.strides()));
        (layout.block() == 1 && !layout.is_empty()).then_some(shape)
    }
}

impl<P: Param> BatchNorm<P> {
    /// [`Self::train`] on an array. [`Tensor::as_array`] gives its `y` as one.
    pub fn train_array<T: Element<Param = P>>(
        &mut self,
        x: &ArrayRef<T, impl Dimension>,
        channels: Axis,
    ) -> Result<Trained<T>> {
        self.train_by(run, ArrayInput::new(x.view(), channels)?.view())
    }

    /// The gradients of [`Self::train_array`]. `dy` may have any strides.
    pub fn backward_array<T: Element<Param = P>>(
        &self,
        x: &ArrayRef<T, impl Dimension>,
        dy: &ArrayRef<T, impl Dimension>,
        trained: &Trained<T>,
    ) -> Result<Gradients<T>> {
        let channels = Axis(trained.y.layout().channel_axis());
        let (x, dy) = (ArrayInput::new(x.view(), channels)?, ArrayInput::new(dy.view(), channels)?);
        self.backward_by(run, [x.view(), dy.view()], trained)
    }

    /// [`Self::infer`] on an array. The result is in the memory order of `x`, if that has no gaps.
    pub fn infer_array<T: Element<Param = P>, D: Dimension>(
        &self,
        x: &ArrayRef<T, D>,
        channels: Axis,
    ) -> Result<Array<T, D>> {
        let y = self.infer_view(ArrayInput::new(x.view(), channels)?.view())?;
        Ok(y.into_array().into_dimensionality().expect("y has the shape of x"))
    }
}
