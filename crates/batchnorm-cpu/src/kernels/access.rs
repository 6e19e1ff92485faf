//! One vector's place in each tensor: all the memory that a step can touch.

use batchnorm_core::{Activation, Arg, Element, PerTensor};

use super::tile::{Mode, Tile};
use crate::simd::{CACHE_LINE, CacheLevel, Float, Mask, Math, Rounding, Vector, prefetch};

/// The start of a run of adjacent values in each tensor of a tile.
#[derive(Clone, Copy)]
pub(super) struct Run<T> {
    pub(super) values: PerTensor<*mut T>,
    /// What to prefetch while these are read or written.
    pub(super) ahead: PerTensor<*mut T>,
}

impl<T> Run<T> {
    /// The first run of a tile.
    #[inline(always)]
    pub(super) fn first(tile: &Tile) -> Self {
        let values = PerTensor::from_fn(|arg| tile.addresses[arg].cast::<T>());
        let ahead = PerTensor::from_fn(|arg| values[arg].wrapping_add(tile.strides[arg].ahead));
        Self { values, ahead }
    }

    /// This run, moved on by a number of elements in each tensor.
    #[inline(always)]
    pub(super) fn moved(&self, by: impl Fn(Arg) -> usize) -> Self {
        self.moved_apart(&by, &by)
    }

    /// [`Self::moved`], with another distance for the prefetches.
    #[inline(always)]
    pub(super) fn moved_apart(
        &self,
        values_by: impl Fn(Arg) -> usize,
        ahead_by: impl Fn(Arg) -> usize,
    ) -> Self {
        Self {
            values: PerTensor::from_fn(|arg| self.values[arg].wrapping_add(values_by(arg))),
            ahead: PerTensor::from_fn(|arg| self.ahead[arg].wrapping_add(ahead_by(arg))),
        }
    }
}

/// Up to a vector of values, at the same index in each tensor.
pub(super) struct VectorAccess<'a, S: Math<F>, F: Float, T> {
    simd: S,
    tile: &'a Tile,
    pub(super) mode: &'a Mode,
    run: &'a Run<T>,
    vector: usize,
    count: usize,
    /// The valid lanes, in a masked call.
    valid: Option<Mask<S, F>>,
}

impl<'a, S: Math<F>, F: Float, T: Element<Param = F>> VectorAccess<'a, S, F, T> {
    const LANES: usize = Vector::<S, F>::LANES;

    /// The first `count` values in one of the vectors of `run`.
    ///
    /// # Safety
    ///
    /// They must lie in a tile that is valid for `mode`, as [`Tile`] defines it.
    #[inline(always)]
    pub(super) unsafe fn new(
        simd: S,
        (tile, mode): (&'a Tile, &'a Mode),
        run: &'a Run<T>,
        [vector, count]: [usize; 2],
        valid: Option<Mask<S, F>>,
    ) -> Self {
        Self { simd, tile, mode, run, vector, count, valid }
    }

    /// `value`, with zeros in the lanes that are not valid.
    #[inline(always)]
    pub(super) fn if_valid(&self, value: Vector<S, F>) -> Vector<S, F> {
        match self.valid {
            Some(valid) => valid.select(value, value.constant(0.0)),
            None => value,
        }
    }

    #[inline(always)]
    fn address(&self, tensor: Arg) -> *mut T {
        self.run.values[tensor].wrapping_add(self.vector * Self::LANES)
    }

    #[inline(always)]
    fn prefetch(vector: *const T, cache: CacheLevel) {
        for line in 0..(Self::LANES * size_of::<T>()).div_ceil(CACHE_LINE) {
            prefetch(vector.cast::<u8>().wrapping_add(line * CACHE_LINE), cache);
        }
    }

    #[inline(always)]
    fn prefetch_ahead(&self, tensor: Arg) {
        Self::prefetch(
            self.run.ahead[tensor].wrapping_add(self.vector * Self::LANES),
            CacheLevel::First,
        );
    }

    /// Prefetches what the next channel block's `output` is made from, if the mode asks for that.
    #[inline(always)]
    fn prefetch_next_block(&self, output: Arg) {
        let inputs: &[Arg] = match output {
            Arg::Y => &[Arg::X],
            Arg::Dx => &[Arg::X, Arg::Dy],
            _ => &[],
        };
        if let Some(distance) = self.mode.next_block {
            for &tensor in inputs {
                Self::prefetch(self.address(tensor).wrapping_add(distance), CacheLevel::Second);
            }
        }
    }

    #[inline(always)]
    pub(super) fn read(&self, tensor: Arg) -> Vector<S, F> {
        self.prefetch_ahead(tensor);
        // SAFETY: `new` was promised these values.
        unsafe { Vector::load(self.simd, self.address(tensor), self.count) }
    }

    #[inline(always)]
    pub(super) fn write(&self, tensor: Arg, value: Vector<S, F>) {
        let (to, store) = (self.address(tensor), self.mode.stores[tensor]);
        if tensor != Arg::Y && !store.wanted {
            return;
        }
        let rounding = match tensor {
            // Its error counts against 1, and that of a gradient against its own size.
            Arg::Y => Rounding::Fast,
            // Short sums and products of half values are exact, and often ties.
            _ if store.accumulate || self.mode.frozen => Rounding::Exact,
            Arg::DResidual if matches!(self.mode.activation, Activation::LeakyRelu { .. }) => {
                Rounding::Exact
            }
            _ => Rounding::AnyTies,
        };
        let mut value = self.if_valid(value);
        // SAFETY: `new` was promised these values, aligned if they are streamed.
        unsafe {
            if tensor != Arg::Y && store.accumulate {
                value = value + Vector::load(self.simd, to, self.count);
            }
            if store.stream {
                self.prefetch_next_block(tensor);
                value.stream(to, self.count, rounding)
            } else {
                self.prefetch_ahead(tensor);
                value.store(to, self.count, rounding)
            }
        }
    }

    /// Whether these values have a slot in the ReLU mask. Only whole vectors do: they never
    /// share a slot, wherever they start. For the others, backward reads `y`.
    #[inline(always)]
    pub(super) fn has_relu_mask(&self) -> bool {
        self.count == Self::LANES && self.mode.relu_mask
    }

    #[inline(always)]
    fn relu_mask_slot(&self) -> Option<*mut u8> {
        let bits = self.has_relu_mask().then_some(self.tile.relu_mask)?;
        // In two parts, so that a loop along a run only has to step a pointer.
        let first = (self.run.values[Arg::X].addr() - bits.x) / (Self::LANES * size_of::<T>());
        let slot = |from: *mut u8, vectors: usize| from.wrapping_add(vectors * (Self::LANES / 8));
        Some(slot(slot(bits.address, first), self.vector))
    }

    #[inline(always)]
    pub(super) fn write_relu_mask(&self, on_unit_slope: Mask<S, F>) {
        if let Some(slot) = self.relu_mask_slot() {
            let bytes = on_unit_slope.to_bits().to_le_bytes();
            // SAFETY: the mask has a bit for each value of x, and this slot is this vector's alone.
            unsafe { slot.copy_from_nonoverlapping(bytes.as_ptr(), Self::LANES / 8) };
        }
    }

    #[inline(always)]
    pub(super) fn read_relu_mask(&self) -> Mask<S, F> {
        let mut bytes = [0; 4];
        if let Some(slot) = self.relu_mask_slot() {
            // SAFETY: the mask has a bit for each value of x.
            unsafe { slot.copy_to_nonoverlapping(bytes.as_mut_ptr(), Self::LANES / 8) };
        }
        Mask::from_bits(self.simd, u32::from_le_bytes(bytes))
    }
}
