//! The vector that kernels are written in: two registers, so that half-precision data fills one.

use std::f64::consts::{LN_2, LOG2_E};
use std::ops::{Add, BitAnd, Div, Mul, Sub};

use batchnorm_core::{DType, Element};
use bytemuck::{Zeroable, cast};

use super::{Float, Math, two_to};

/// [`Self::LANES`] values of `F` on the instruction set `S`.
#[derive(Clone, Copy)]
pub(crate) struct Vector<S: Math<F>, F: Float> {
    simd: S,
    registers: [S::Register; 2],
}

/// A truth value for each lane of a [`Vector`].
#[derive(Clone, Copy)]
pub(crate) struct Mask<S: Math<F>, F: Float> {
    simd: S,
    registers: [S::Mask; 2],
}

/// How a store rounds to bf16.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rounding {
    Exact,
    /// Subnormals may become zeros: see [`Vector::largest_stored_as_zero`].
    Fast,
    /// Ties may go away from zero.
    AnyTies,
}

/// Applies an operation of [`Math`] to both registers of its arguments.
macro_rules! each {
    ($simd:expr, $operation:ident($($argument:expr),*)) => {
        [$simd.$operation($($argument.registers[0]),*), $simd.$operation($($argument.registers[1]),*)]
    };
}

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl<S: Math<F>, F: Float> $trait for Vector<S, F> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self { registers: each!(self.simd, $method(self, other)), ..self }
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl<S: Math<F>, F: Float> Vector<S, F> {
    const REGISTER_BYTES: usize = size_of::<S::Raw>();
    pub(crate) const LANES: usize = 2 * Self::REGISTER_BYTES / size_of::<F>();
    pub(crate) const EXP_LIMIT: f64 =
        LN_2 * if size_of::<F>() == 8 { f64::MAX_EXP } else { f32::MAX_EXP } as f64;

    #[inline(always)]
    pub(crate) fn splat(simd: S, value: f64) -> Self {
        Self { simd, registers: [simd.splat(F::from_f64(value)); 2] }
    }

    #[inline(always)]
    pub(crate) fn simd(self) -> S {
        self.simd
    }

    /// `value` in every lane of a vector of this kind.
    #[inline(always)]
    pub(crate) fn constant(self, value: f64) -> Self {
        Self::splat(self.simd, value)
    }

    /// `self × factor + addend`.
    #[inline(always)]
    pub(crate) fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self { registers: each!(self.simd, mul_add(self, factor, addend)), ..self }
    }

    /// The polynomial with these coefficients, the constant one first.
    #[inline(always)]
    pub(crate) fn polynomial(self, coefficients: &[f64]) -> Self {
        let mut value = self.constant(coefficients[coefficients.len() - 1]);
        for &coefficient in coefficients.iter().rev().skip(1) {
            value = value.mul_add(self, self.constant(coefficient));
        }
        value
    }

    /// Raises the lanes below `bound` to it. NaN stays.
    #[inline(always)]
    pub(crate) fn max(self, bound: f64) -> Self {
        Self { registers: each!(self.simd, max(self.constant(bound), self)), ..self }
    }

    /// Lowers the lanes above `bound` to it. NaN stays.
    #[inline(always)]
    pub(crate) fn min(self, bound: f64) -> Self {
        Self { registers: each!(self.simd, min(self.constant(bound), self)), ..self }
    }

    /// `self > other`, or either is NaN.
    #[inline(always)]
    pub(crate) fn exceeds(self, other: Self) -> Mask<S, F> {
        Mask { simd: self.simd, registers: each!(self.simd, exceeds(self, other)) }
    }

    /// All lanes added, in a fixed order.
    #[inline(always)]
    pub(crate) fn sum(self) -> f64 {
        self.simd.sum(self.simd.add(self.registers[0], self.registers[1])).to_f64()
    }

    /// All of `values` added, in a fixed order.
    #[inline(always)]
    pub(crate) fn sum_of(simd: S, values: &[F]) -> f64 {
        let whole = values.chunks_exact(Self::LANES);
        // SAFETY: each chunk has the values that are read.
        let load = std::convert::identity(
            #[inline(always)]
            |chunk: &[F]| unsafe { Self::load(simd, chunk.as_ptr(), chunk.len()) },
        );
        let mut sum = load(whole.remainder());
        for chunk in whole {
            sum = sum + load(chunk);
        }
        sum.sum()
    }

    /// `e` to the power of each lane, to a few roundings. From within a factor of two below the largest
    /// `F`, up to [`Self::EXP_LIMIT`], it is infinite. Lanes past that, or whose result is not a normal
    /// number, hold anything.
    #[inline(always)]
    pub(crate) fn exp(self) -> Self {
        // ln 2 in two parts. The first is short, so that its product with an exponent is exact.
        const LN_2_HEAD: f64 = 0.693_359_375;
        const LN_2_TAIL: f64 = -2.121_944_400_546_905_8e-4;
        let (fraction_bits, bias, degree) = match F::DTYPE {
            DType::F64 => (f64::MANTISSA_DIGITS - 1, f64::from(f64::MAX_EXP - 1), 12),
            _ => (f32::MANTISSA_DIGITS - 1, f64::from(f32::MAX_EXP - 1), 6),
        };
        // Adding this rounds to a whole number, and leaves that plus the bias in the low bits.
        let rounder = self.constant((1u64 << fraction_bits) as f64 + bias);
        let rounded = self.mul_add(self.constant(LOG2_E), rounder);
        let exponent = rounded - rounder;
        let rest = exponent.mul_add(self.constant(-LN_2_HEAD), self);
        let rest = exponent.mul_add(self.constant(-LN_2_TAIL), rest);

        // Two terms a step halve the chain of dependent instructions, which is what limits a kernel.
        let (square, mut series) = (rest * rest, self.constant(INVERSE_FACTORIALS[degree]));
        for &[even, odd] in INVERSE_FACTORIALS[..degree].as_chunks().0.iter().rev() {
            series = series.mul_add(square, rest.mul_add(self.constant(odd), self.constant(even)));
        }
        series * Self { registers: each!(self.simd, into_exponent(rounded)), ..self }
    }

    /// Reads `count` values, at most [`Self::LANES`]. The other lanes are zero.
    ///
    /// # Safety
    ///
    /// The values must be readable.
    #[inline(always)]
    pub(crate) unsafe fn load<T: Element<Param = F>>(
        simd: S,
        from: *const T,
        count: usize,
    ) -> Self {
        let mut raw = [S::Raw::zeroed(); 2];
        for (index, raw) in raw[..Self::registers_of::<T>()].iter_mut().enumerate() {
            let (start, bytes) = Self::share::<T>(index, count);
            let from = from.cast::<u8>().wrapping_add(start);
            // SAFETY: these bytes are among the caller's.
            *raw = unsafe {
                if count == Self::LANES { simd.load(from) } else { simd.load_first(from, bytes) }
            };
        }
        let [low, high] = match T::DTYPE {
            DType::F16 => simd.widen_f16(raw[0]),
            DType::BF16 => simd.widen_bf16(raw[0]),
            DType::F32 | DType::F64 => raw,
        };
        Self { simd, registers: [cast(low), cast(high)] }
    }

    /// [`Self::load`], with zeros in the lanes whose bits are clear.
    ///
    /// # Safety
    ///
    /// As for [`Self::load`].
    #[inline(always)]
    pub(crate) unsafe fn load_where<T: Element<Param = F>>(
        simd: S,
        from: *const T,
        count: usize,
        bits: u32,
    ) -> Self {
        // SAFETY: these are the caller's values.
        unsafe {
            // The instructions that load or widen the other types take a mask themselves.
            if T::DTYPE == DType::BF16
                && let Some(words) = simd.load_words(from.cast(), bits & u32::MAX >> (32 - count))
            {
                return Self { simd, registers: simd.widen_bf16(words).map(cast) };
            }
            let all = Self::load(simd, from, count);
            Mask::from_bits(simd, bits).select(all, all.constant(0.0))
        }
    }

    /// Rounds and writes the first `count` lanes.
    ///
    /// # Safety
    ///
    /// That many values must be writable.
    #[inline(always)]
    pub(crate) unsafe fn store<T: Element<Param = F>>(
        self,
        to: *mut T,
        count: usize,
        rounding: Rounding,
    ) {
        // SAFETY: these bytes are among the caller's.
        self.for_each_share(
            to,
            count,
            rounding,
            #[inline(always)]
            |to, raw, bytes| unsafe {
                match count == Self::LANES {
                    true if T::DTYPE == DType::F16 => self.simd.store_halves(to, raw),
                    true => self.simd.store(to, raw),
                    false => self.simd.store_first(to, raw, bytes),
                }
            },
        );
    }

    /// [`Self::store`], past the caches.
    ///
    /// # Safety
    ///
    /// As for [`Registers::stream`](super::Registers::stream).
    #[inline(always)]
    pub(crate) unsafe fn stream<T: Element<Param = F>>(
        self,
        to: *mut T,
        count: usize,
        rounding: Rounding,
    ) {
        // SAFETY: these bytes are among the caller's, and a register's are a multiple of 16.
        self.for_each_share(
            to,
            count,
            rounding,
            #[inline(always)]
            |to, raw, bytes| unsafe { self.simd.stream(to, raw, bytes) },
        );
    }

    /// Rounds to `T`, and gives `write` each register with its place and its bytes of `count` values.
    #[inline(always)]
    fn for_each_share<T: Element>(
        self,
        to: *mut T,
        count: usize,
        rounding: Rounding,
        write: impl Fn(*mut u8, S::Raw, usize),
    ) {
        for (index, &raw) in
            self.narrow::<T>(rounding)[..Self::registers_of::<T>()].iter().enumerate()
        {
            let (start, bytes) = Self::share::<T>(index, count);
            write(to.cast::<u8>().wrapping_add(start), raw, bytes);
        }
    }

    /// The largest value that a [fast](Rounding::Fast) store to `T` turns into zero.
    #[inline(always)]
    pub(crate) fn largest_stored_as_zero<T: Element>(self) -> f64 {
        match T::DTYPE {
            DType::F16 => two_to(-25),
            DType::BF16 if self.simd.flushes_bf16() => f32::MIN_POSITIVE.next_down().into(),
            DType::BF16 => two_to(-134),
            DType::F32 | DType::F64 => 0.0,
        }
    }

    #[inline(always)]
    fn narrow<T: Element>(self, rounding: Rounding) -> [S::Raw; 2] {
        let raw = [cast(self.registers[0]), cast(self.registers[1])];
        match T::DTYPE {
            DType::F16 => [self.simd.narrow_f16(raw); 2],
            DType::BF16 if rounding == Rounding::Fast => [self.simd.narrow_bf16_fast(raw); 2],
            DType::BF16 if rounding == Rounding::AnyTies => {
                [self.simd.narrow_bf16_any_ties(raw); 2]
            }
            DType::BF16 => [self.simd.narrow_bf16(raw); 2],
            DType::F32 | DType::F64 => raw,
        }
    }

    /// How many registers a vector fills when it is stored as `T`.
    #[inline(always)]
    fn registers_of<T>() -> usize {
        2 * size_of::<T>() / size_of::<F>()
    }

    /// The offset and the length, in bytes, of one register's share of `count` values of `T`.
    #[inline(always)]
    fn share<T>(register: usize, count: usize) -> (usize, usize) {
        let start = register * Self::REGISTER_BYTES;
        (start, (count * size_of::<T>()).saturating_sub(start).min(Self::REGISTER_BYTES))
    }
}

const INVERSE_FACTORIALS: [f64; 13] = {
    let mut values = [1.0; 13];
    let mut n = 1;
    while n < values.len() {
        values[n] = values[n - 1] / n as f64;
        n += 1;
    }
    values
};

impl<S: Math<F>, F: Float> Mask<S, F> {
    /// The mask whose lane `i` is bit `i`.
    #[inline(always)]
    pub(crate) fn from_bits(simd: S, bits: u32) -> Self {
        Self { simd, registers: simd.unpack(bits) }
    }

    /// The mask in which each lane is the one of `bits` that its [pick](Float::pick) names.
    #[inline(always)]
    pub(crate) fn picked(bits: u32, picks: Vector<S, F>) -> Self {
        let Vector { simd, registers: [low, high] } = picks;
        Self { simd, registers: [simd.picked(bits, low), simd.picked(bits, high)] }
    }

    #[inline(always)]
    pub(crate) fn to_bits(self) -> u32 {
        self.simd.pack(self.registers)
    }

    #[inline(always)]
    pub(crate) fn select(self, yes: Vector<S, F>, no: Vector<S, F>) -> Vector<S, F> {
        Vector { simd: self.simd, registers: each!(self.simd, select(self, yes, no)) }
    }
}

impl<S: Math<F>, F: Float> BitAnd for Mask<S, F> {
    type Output = Self;

    #[inline(always)]
    fn bitand(self, other: Self) -> Self {
        Self { registers: each!(self.simd, both(self, other)), ..self }
    }
}
