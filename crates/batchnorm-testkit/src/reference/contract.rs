//! The accuracy contract, as a bound on each value.

use std::ops::{Add, Mul, Sub};

use batchnorm_core::DType;

/// How far a result may be from the reference, by the type of the data: a fraction of the size of
/// the terms that it is made of. One rounding to the stored type is allowed on top.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each field is named after its element type")]
pub struct Tolerance {
    pub f32: f64,
    pub f64: f64,
    pub f16: f64,
    pub bf16: f64,
}

impl Tolerance {
    /// What the native and the CUDA kernels promise.
    pub const CONTRACT: Self = Self { f32: 1e-5, f64: 1e-12, f16: 1e-5, bf16: 1e-5 };

    /// The fraction for data of this type.
    pub fn of(&self, dtype: DType) -> f64 {
        match dtype {
            DType::F32 => self.f32,
            DType::F64 => self.f64,
            DType::F16 => self.f16,
            DType::BF16 => self.bf16,
        }
    }
}

/// A value of the reference, with the size of the terms that it is made of. Arithmetic carries both.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Expected {
    pub(crate) value: f64,
    pub(crate) size: f64,
}

impl Expected {
    /// A value that the contract leaves open.
    pub(crate) const ANY: Self = Self { value: 0.0, size: f64::INFINITY };

    /// A value that is its own only term.
    pub(crate) fn term(value: f64) -> Self {
        Self { value, size: value.abs() }
    }

    /// A value that is copied or counted.
    pub(crate) fn exactly(value: f64) -> Self {
        Self { value, size: 0.0 }
    }

    /// The fraction of the size by which `actual` is off, beyond one rounding. Where the reference is
    /// not finite, any value that is not finite will do.
    #[inline]
    pub(crate) fn error(self, actual: f64, stored: Rounding) -> f64 {
        let excess = match (self.value.is_finite(), actual.is_finite()) {
            (true, true) => (actual - self.value).abs() - stored.half_step(actual),
            (false, false) => 0.0,
            (false, true) => return f64::INFINITY,
            (true, false) if actual.is_nan() => f64::INFINITY,
            (true, false) => stored.overflow - self.value * actual.signum(),
        };
        if excess <= 0.0 || !self.size.is_finite() { 0.0 } else { excess / self.size }
    }
}

impl Add for Expected {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { value: self.value + other.value, size: self.size + other.size }
    }
}

impl Sub for Expected {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + other * -1.0
    }
}

impl Mul for Expected {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        Self { value: self.value * other.value, size: self.size * other.size }
    }
}

impl Mul<f64> for Expected {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        self * Self::term(factor)
    }
}

/// What rounding to nearest can do in a stored type.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rounding {
    /// Half the gap between 1 and the next value.
    unit: f64,
    smallest_normal: f64,
    /// The least magnitude that rounds to infinity.
    overflow: f64,
}

impl Rounding {
    pub(crate) fn to(dtype: DType) -> Self {
        let (digits, top_exponent) = match dtype {
            DType::F64 => (53, 1023),
            DType::F32 => (24, 127),
            DType::F16 => (11, 15),
            DType::BF16 => (8, 127),
        };
        let unit = 2f64.powi(-digits);
        Self {
            unit,
            smallest_normal: 2f64.powi(1 - top_exponent),
            overflow: (2.0 - unit) * 2f64.powi(top_exponent),
        }
    }

    /// Half the gap between the stored values around `value`.
    #[inline]
    fn half_step(self, value: f64) -> f64 {
        let power_of_two = f64::from_bits(value.to_bits() & f64::INFINITY.to_bits());
        power_of_two.max(self.smallest_normal) * self.unit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_rounding_is_free_and_no_more() {
        let subnormal = 2f64.powi(-24);
        for (value, actual, passes) in [
            (1.0004, 1.0, true),
            (1.0006, 1.0, false),
            (0.4 * subnormal, 0.0, true),
            (0.6 * subnormal, 0.0, false),
            (65519.0, 65504.0, true),
            (65519.0, f64::INFINITY, false),
            (65521.0, f64::INFINITY, true),
            (65521.0, 65504.0, false),
            (-65521.0, f64::INFINITY, false),
            (1.0, f64::NAN, false),
            (f64::NAN, 1.0, false),
            (f64::NAN, f64::NAN, true),
        ] {
            let error = Expected::term(value).error(actual, Rounding::to(DType::F16));
            assert_eq!(error <= 1e-5, passes, "{actual} for {value} is off by {error}");
        }
    }
}
