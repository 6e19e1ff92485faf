//! One vector's place in each tensor: all the memory that a step can touch.

use batchnorm_core::{Activation, Arg, Element, PerTensor};

use super::{Mode, Tile};
use crate::simd::{Float, Level, Mask, Math, Rounding, Vector, prefetch};
use crate::tuning::CACHE_LINE;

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
        let values = PerTensor::from_fn(|arg| tile.operands[arg].address.cast::<T>());
        let ahead = PerTensor::from_fn(|arg| values[arg].wrapping_add(tile.operands[arg].ahead));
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
pub(super) struct Site<'a, S: Math<F>, F: Float, T> {
    simd: S,
    pub(super) mode: &'a Mode,
    run: &'a Run<T>,
    vector: usize,
    count: usize,
    /// The lanes that are not padding, in a call that has some.
    valid: Option<Mask<S, F>>,
}

impl<'a, S: Math<F>, F: Float, T: Element<Param = F>> Site<'a, S, F, T> {
    const LANES: usize = Vector::<S, F>::LANES;

    /// The first `count` values in one of the vectors of `run`.
    ///
    /// # Safety
    ///
    /// They must lie in a tile that is valid for `mode`, as [`Tile`] defines it.
    #[inline(always)]
    pub(super) unsafe fn new(
        simd: S,
        mode: &'a Mode,
        run: &'a Run<T>,
        [vector, count]: [usize; 2],
        valid: Option<Mask<S, F>>,
    ) -> Self {
        Self { simd, mode, run, vector, count, valid }
    }

    /// `value`, with zeros in the lanes that are padding.
    #[inline(always)]
    pub(super) fn unless_padding(&self, value: Vector<S, F>) -> Vector<S, F> {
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
    fn prefetch(vector: *const T, level: Level) {
        for line in 0..(Self::LANES * size_of::<T>()).div_ceil(CACHE_LINE) {
            prefetch(vector.cast::<u8>().wrapping_add(line * CACHE_LINE), level);
        }
    }

    #[inline(always)]
    fn prefetch_ahead(&self, tensor: Arg) {
        Self::prefetch(
            self.run.ahead[tensor].wrapping_add(self.vector * Self::LANES),
            Level::First,
        );
    }

    /// Prefetches what the next group's `output` is made from, if the mode asks for that.
    #[inline(always)]
    fn prefetch_next_group(&self, output: Arg) {
        let inputs: &[Arg] = match output {
            Arg::Y => &[Arg::X],
            Arg::Dx => &[Arg::X, Arg::Dy],
            _ => &[],
        };
        if let Some(distance) = self.mode.next_group {
            for &tensor in inputs {
                Self::prefetch(self.address(tensor).wrapping_add(distance), Level::Second);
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
        let mut value = self.unless_padding(value);
        // SAFETY: `new` was promised these values, aligned if they are streamed.
        unsafe {
            if tensor != Arg::Y && store.accumulate {
                value = value + Vector::load(self.simd, to, self.count);
            }
            if store.stream {
                self.prefetch_next_group(tensor);
                value.stream(to, self.count, rounding)
            } else {
                self.prefetch_ahead(tensor);
                value.store(to, self.count, rounding)
            }
        }
    }

    /// Whether these values have a slot in the activation mask. Only whole vectors do: they never
    /// share a slot, wherever they start. The others are gated from `y`.
    #[inline(always)]
    pub(super) fn has_gate_bits(&self) -> bool {
        self.count == Self::LANES && self.mode.gate_bits.is_some()
    }

    #[inline(always)]
    fn gate_slot(&self) -> Option<*mut u8> {
        let bits = self.mode.gate_bits.filter(|_| self.count == Self::LANES)?;
        // In two parts, so that a loop along a run only has to step a pointer.
        let first = (self.run.values[Arg::X].addr() - bits.x) / (Self::LANES * size_of::<T>());
        let slot = |from: *mut u8, vectors: usize| from.wrapping_add(vectors * (Self::LANES / 8));
        Some(slot(slot(bits.address, first), self.vector))
    }

    #[inline(always)]
    pub(super) fn write_gate_bits(&self, open: Mask<S, F>) {
        if let Some(slot) = self.gate_slot() {
            let bytes = open.to_bits().to_le_bytes();
            // SAFETY: the mask has a bit for each value of x, and this slot is this vector's alone.
            unsafe { slot.copy_from_nonoverlapping(bytes.as_ptr(), Self::LANES / 8) };
        }
    }

    #[inline(always)]
    pub(super) fn read_gate_bits(&self) -> Mask<S, F> {
        let mut bytes = [0; 4];
        if let Some(slot) = self.gate_slot() {
            // SAFETY: the mask has a bit for each value of x.
            unsafe { slot.copy_to_nonoverlapping(bytes.as_mut_ptr(), Self::LANES / 8) };
        }
        Mask::from_bits(self.simd, u32::from_le_bytes(bytes))
    }
}
