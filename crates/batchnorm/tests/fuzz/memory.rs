//! A call's buffers, each against a guard page.

use batchnorm::backend::Arg;
use batchnorm::{Buffer, BufferMut, DType, Device, Layout, Result, View, ViewMut};
use batchnorm_core::with_element;
use batchnorm_testkit::{Fence, Fenced, ordinary};
use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::dice::Dice;

/// The bytes of the largest buffer. One that should be longer comes out short.
const ROOM: usize = 2 << 20;

pub(crate) struct Memory {
    slots: Vec<Fenced>,
    /// Ordinary values of each type.
    contents: [Vec<u8>; DType::ALL.len()],
    /// Each buffer of the current call, and what it held.
    lent: Vec<(Fence, Vec<u8>)>,
}

impl Memory {
    pub(crate) fn new() -> Self {
        let content = |dtype: DType| {
            let layout = Layout::channels_first(&[ROOM / dtype.size(), 1]).unwrap();
            with_element!(dtype, T => cast_slice(&ordinary::<T>(Arg::X, &layout, 0)).to_vec())
        };
        let slots = Arg::ALL.iter().map(|_| Fenced::new(ROOM)).collect();
        Self { slots, contents: DType::ALL.map(content), lent: Vec::new() }
    }

    /// Starts a new call.
    pub(crate) fn forget(&mut self) {
        self.lent.clear();
    }

    pub(crate) fn lender<'a>(&'a mut self, dice: &'a mut Dice) -> Lender<'a> {
        let Self { slots, contents, lent } = self;
        Lender { dice, slots: slots.iter_mut(), contents, lent, has_phantoms: false }
    }

    /// Whether all the buffers of the last call are as they were lent.
    pub(crate) fn is_unchanged(&mut self) -> bool {
        let mut buffers = self.slots.iter_mut().zip(&self.lent);
        buffers.all(|(slot, (fence, before))| slot.beside(*fence, before.len()) == before)
    }
}

/// Lends buffers that mostly have the type and length asked for.
pub(crate) struct Lender<'a> {
    pub(crate) dice: &'a mut Dice,
    slots: std::slice::IterMut<'a, Fenced>,
    contents: &'a [Vec<u8>],
    lent: &'a mut Vec<(Fence, Vec<u8>)>,
    /// Whether a tensor too large to exist was lent. Such a call may be planned, but must not run.
    pub(crate) has_phantoms: bool,
}

impl<'a> Lender<'a> {
    pub(crate) fn filled<T: Pod>(
        &mut self,
        len: usize,
        fill: impl FnOnce(&mut Dice, &mut [T]),
    ) -> &'a mut [T] {
        let bytes = self.dice.size(len).min(ROOM / size_of::<T>()) * size_of::<T>();
        let fence = self.dice.pick(&[Fence::Before, Fence::After, Fence::After]);
        let values = cast_slice_mut(self.slots.next().unwrap().beside(fence, bytes));
        fill(self.dice, values);
        self.lent.push((fence, cast_slice(values).to_vec()));
        values
    }

    /// Read as another type, ordinary values are any bits at all.
    pub(crate) fn values<T: Pod>(&mut self, dtype: DType, len: usize) -> &'a mut [T] {
        let own = DType::ALL.iter().position(|&it| it == dtype).unwrap();
        let content = &self.contents[if self.dice.one_in(16) { self.dice.below(4) } else { own }];
        self.filled(len, |_, values: &mut [T]| {
            let bytes = size_of_val(values);
            cast_slice_mut(values).copy_from_slice(&content[..bytes]);
        })
    }

    pub(crate) fn input(&mut self, dtype: DType, len: usize) -> Buffer<'a> {
        let dtype = self.dtype(dtype);
        with_element!(dtype, T => (&*self.values::<T>(dtype, len)).into())
    }

    pub(crate) fn output(&mut self, dtype: DType, len: usize) -> BufferMut<'a> {
        let dtype = self.dtype(dtype);
        with_element!(dtype, T => self.values::<T>(dtype, len).into())
    }

    pub(crate) fn view(&mut self, dtype: DType, layout: &'a Layout) -> Result<View<'a>> {
        let Some(nowhere) = self.phantom(dtype, layout) else {
            return View::new(self.input(dtype, layout.span()), layout);
        };
        // SAFETY: no call runs with a phantom.
        View::new(
            unsafe { Buffer::from_raw_parts(nowhere, usize::MAX, dtype, Device::Host) },
            layout,
        )
    }

    pub(crate) fn view_mut(&mut self, dtype: DType, layout: &'a Layout) -> Result<ViewMut<'a>> {
        let buffer = match self.phantom(dtype, layout) {
            // SAFETY: no call runs with a phantom.
            Some(nowhere) => unsafe {
                BufferMut::from_raw_parts(nowhere, usize::MAX, dtype, Device::Host)
            },
            None => self.output(dtype, layout.span()),
        };
        ViewMut::new(buffer, layout)
    }

    fn phantom(&mut self, dtype: DType, layout: &Layout) -> Option<*mut u8> {
        let is_phantom = layout.span() > ROOM / dtype.size() && !self.dice.slips();
        self.has_phantoms |= is_phantom;
        is_phantom.then(|| std::ptr::dangling_mut::<f64>().cast())
    }

    fn dtype(&mut self, right: DType) -> DType {
        if self.dice.slips() { self.dice.pick(&DType::ALL) } else { right }
    }
}
