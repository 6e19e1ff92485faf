//! candle's tensors as the library's views, and its results as candle's tensors.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::rc::Rc;

use batchnorm::{Element, Layout, View, ViewMut};
use candle_core::{Error, Result, Storage, Tensor, WithDType, bail};

/// An element type of both libraries.
pub(crate) trait Float: Element<Param: WithDType> + WithDType {}

impl<T: Element<Param: WithDType> + WithDType> Float for T {}

const CHANNEL_AXIS: usize = 1;

pub(crate) fn wrap<T>(result: batchnorm::Result<T>) -> Result<T> {
    result.map_err(Error::wrap)
}

/// A tensor, locked for reading.
pub(crate) struct Input<Guard> {
    storage: Rc<Guard>,
    offset: usize,
    layout: Layout,
}

/// Locks each storage once. Unlike candle's own ops, a second lock from here would queue behind a
/// waiting `Var::set`, which waits for the first.
pub(crate) fn lock<const N: usize>(
    tensors: [&Tensor; N],
) -> [Result<Input<impl Deref<Target = Storage>>>; N] {
    let mut guards = BTreeMap::new();
    let tensors = tensors.map(|it| (it, std::ptr::from_ref(&*it.storage_and_layout().0)));
    tensors.map(|(tensor, address)| {
        let guard = guards.entry(address).or_insert_with(|| Rc::new(tensor.storage_and_layout().0));
        let layout = wrap(Layout::strided(tensor.dims(), tensor.stride(), CHANNEL_AXIS))?;
        Ok(Input { storage: Rc::clone(guard), offset: tensor.layout().start_offset(), layout })
    })
}

impl<Guard: Deref<Target = Storage>> Input<Guard> {
    pub(crate) fn view<T: Float>(&self) -> Result<View<'_>> {
        let Storage::Cpu(storage) = &**self.storage else {
            bail!("batch-norm tensors must all be on the device of x, which is the CPU")
        };
        // An empty slice of a tensor can start past its end.
        let values = storage.as_slice::<T>()?.get(self.offset..).unwrap_or_default();
        wrap(View::new(values, &self.layout))
    }
}

/// The layout of a result. What a custom op returns is row-major.
pub(crate) fn output_layout(like: &Tensor) -> Result<Layout> {
    wrap(Layout::contiguous(like.dims(), CHANNEL_AXIS))
}

/// Has `call` write the gradient of `input`, if candle tracks one.
///
/// # Safety
///
/// That of [`batchnorm::Tensor::written_by`].
pub(crate) unsafe fn gradient<T: Float>(
    input: &Tensor,
    layout: &Layout,
    call: impl FnOnce(Option<ViewMut>) -> batchnorm::Result<()>,
) -> batchnorm::Result<Option<batchnorm::Tensor<T>>> {
    match input.track_op() {
        // SAFETY: the caller's.
        true => unsafe { batchnorm::Tensor::written_by(layout, |view| call(Some(view))) }.map(Some),
        false => call(None).map(|()| None),
    }
}
