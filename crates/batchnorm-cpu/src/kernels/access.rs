//! One vector's place in each tensor: all the memory that a step can touch.

use batchnorm_core::{Activation, Arg, Element, PerTensor};

use super::tile::{Mode, Tile};
use crate::simd::{CACHE_LINE, CacheLevel, Float, Mask, Math, Rounding, Vector, opaque, prefetch};

/// The start of a run of adjacent values in each tensor of a tile, and of what goes with them.
#[derive(Clone, Copy)]
pub(super) struct Run<T> {
    values: PerTensor<*mut T>,
    /// How many elements further on to prefetch.
    pub(super) ahead: PerTensor<usize>,
    relu_mask: *mut u8,
    /// In a masked call, the first value's position.
    pub(super) position: usize,
    /// In a planar tile, which of its channels this is.
    pub(super) channel: usize,
}

/// The distance between two runs.
#[derive(Clone, Copy)]
pub(super) struct Distance {
    values: PerTensor<usize>,
    relu_mask: usize,
    position: usize,
    channel: usize,
}

impl Distance {
    #[inline(always)]
    pub(super) fn rows(tile: &Tile, count: usize) -> Self {
        Self {
            values: PerTensor::from_fn(|arg| tile.strides[arg].row.wrapping_mul(count)),
            relu_mask: tile.relu_mask.row.wrapping_mul(count),
            position: tile.row_positions.wrapping_mul(count),
            channel: 0,
        }
    }

    #[inline(always)]
    pub(super) fn channel(tile: &Tile) -> Self {
        let values = PerTensor::from_fn(|arg| tile.strides[arg].channel);
        Self { values, relu_mask: tile.relu_mask.channel, position: 0, channel: 1 }
    }

    /// Within an interleaved row.
    #[inline(always)]
    pub(super) fn columns(count: usize) -> Self {
        Self {
            values: PerTensor::from_fn(|_| count),
            relu_mask: count / 8,
            position: 0,
            channel: 0,
        }
    }
}

impl<T> Run<T> {
    /// The first run of a tile.
    #[inline(always)]
    pub(super) fn first(tile: &Tile) -> Self {
        Self {
            values: PerTensor::from_fn(|arg| tile.addresses[arg].cast()),
            ahead: PerTensor::from_fn(|arg| tile.strides[arg].ahead),
            relu_mask: tile.relu_mask.address,
            position: tile.position,
            channel: 0,
        }
    }

    /// Left to itself, the compiler would keep a pointer for each access of an unrolled loop, and most
    /// of them on the stack.
    #[inline(always)]
    pub(super) fn moved(&self, by: &Distance) -> Self {
        Self {
            values: PerTensor::from_fn(|arg| opaque(self.values[arg].wrapping_add(by.values[arg]))),
            ahead: self.ahead,
            relu_mask: opaque(self.relu_mask.wrapping_add(by.relu_mask)),
            position: self.position.wrapping_add(by.position),
            channel: self.channel + by.channel,
        }
    }
}

/// Up to a vector of values, at the same index in each tensor.
pub(super) struct VectorAccess<'a, S: Math<F>, F: Float, T> {
    simd: S,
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
        mode: &'a Mode,
        run: &'a Run<T>,
        [vector, count]: [usize; 2],
        valid: Option<Mask<S, F>>,
    ) -> Self {
        Self { simd, mode, run, vector, count, valid }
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
        let ahead = self.address(tensor).wrapping_add(self.run.ahead[tensor]);
        Self::prefetch(ahead, CacheLevel::First);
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

    /// [`Self::read`], with zeros in the lanes whose bits are clear.
    #[inline(always)]
    pub(super) fn read_where(&self, tensor: Arg, bits: u32) -> Vector<S, F> {
        self.prefetch_ahead(tensor);
        // SAFETY: `new` was promised these values.
        unsafe { Vector::load_where(self.simd, self.address(tensor), self.count, bits) }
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

    /// This vector's bytes in the ReLU mask, if the mode has one.
    #[inline(always)]
    fn relu_mask_slot(&self) -> Option<*mut u8> {
        self.mode
            .relu_mask
            .then(|| self.run.relu_mask.wrapping_add(self.vector * (Self::LANES / 8)))
    }

    #[inline(always)]
    pub(super) fn write_relu_mask(&self, on_unit_slope: Mask<S, F>) {
        if let Some(slot) = self.relu_mask_slot() {
            let bytes = on_unit_slope.to_bits().to_le_bytes();
            // SAFETY: the mask has a slot for each vector of the tile, which is that vector's alone.
            unsafe { slot.copy_from_nonoverlapping(bytes.as_ptr(), Self::LANES / 8) };
        }
    }

    #[inline(always)]
    pub(super) fn read_relu_mask(&self) -> u32 {
        let mut bytes = [0; 4];
        if let Some(slot) = self.relu_mask_slot() {
            // SAFETY: the mask has a slot for each vector of the tile.
            unsafe { slot.copy_to_nonoverlapping(bytes.as_mut_ptr(), Self::LANES / 8) };
        }
        u32::from_le_bytes(bytes)
    }
}
