//! The algebra of per-channel statistics, in f64.

use bytemuck::{Pod, Zeroable};

use super::element::stored;
use super::{Arg, DType, Param, Pass, Scalar, Stored};

/// `1 / sqrt(variance + epsilon)`, or 0 where that sum is 0, which makes `y` the shift.
#[inline(always)]
pub fn inverse_deviation(variance: f64, epsilon: f64) -> f64 {
    let inverse = 1.0 / (variance + epsilon).sqrt();
    if variance + epsilon == 0.0 { 0.0 } else { inverse }
}

/// The first two moments of some of a channel's values. The default describes no values.
///
/// ```
/// use batchnorm_core::Moments;
///
/// let one = Moments { count: 1.0, mean: 1.0, remainder: 0.0, variance: 0.0 };
/// let two_to_four = Moments { count: 3.0, mean: 3.0, remainder: 0.0, variance: 2.0 / 3.0 };
/// let all = one.merge(two_to_four).merge(Moments::default());
/// assert_eq!((all.count, all.mean, all.variance), (4.0, 2.5, 1.25));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Moments {
    /// How many values.
    pub count: f64,
    /// Their mean, rounded.
    pub mean: f64,
    /// What that rounding left out. It matters when the mean is far larger than the deviation.
    pub remainder: f64,
    /// Their biased variance.
    pub variance: f64,
}

impl Moments {
    /// The moments of values whose mean is `pivot + offset`.
    #[inline(always)]
    pub fn around(pivot: f64, offset: f64, variance: f64, count: f64) -> Self {
        // Knuth's two-sum: `mean + remainder` is exactly `pivot + offset`.
        let mean = pivot + offset;
        let taken = mean - pivot;
        let remainder = (pivot - (mean - taken)) + (offset - taken);
        Self { count, mean, remainder, variance }
    }

    /// The moments of both sets of values together.
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        if self.count == 0.0 || other.count == 0.0 {
            return if self.count == 0.0 { other } else { self };
        }
        let count = self.count + other.count;
        let (own_share, other_share) = (self.count / count, other.count / count);
        let gap = (other.mean - self.mean) + (other.remainder - self.remainder);
        let variance = own_share * self.variance
            + other_share * other.variance
            + (own_share * gap) * (other_share * gap);
        Self::around(self.mean, self.remainder + other_share * gap, variance, count)
    }

    /// The mean as the nearest `P`, and what that leaves out.
    #[inline(always)]
    pub fn split_mean<P: Param>(&self) -> (P, f64) {
        let nearest = P::from_f64(self.mean);
        (nearest, (self.mean - nearest.to_f64()) + self.remainder)
    }
}

/// The two sums over some of a channel's values that backward needs. `g` is `dy` times the
/// activation's derivative. The default describes no values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct GradSums {
    /// How many values.
    pub count: f64,
    /// `Σ g`.
    pub dshift: f64,
    /// `Σ g × x̂`.
    pub dscale: f64,
}

impl GradSums {
    /// The sums over both sets of values together.
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            dshift: self.dshift + other.dshift,
            dscale: self.dscale + other.dscale,
        }
    }
}

stored! {
    Moments => Scalar::Float(DType::F64),
    GradSums => Scalar::Float(DType::F64),
}

/// What the first step of a pass finds out about one channel: [`Moments`] or [`GradSums`].
pub trait Mergeable: Stored + Default {
    /// The pass.
    const PASS: Pass;
    /// Its two steps.
    const STEPS: [Pass; 2];
    /// The argument that carries these entries from one step to the other.
    const ARG: Arg;

    /// The entry of both sets of values together.
    #[must_use]
    fn merge(self, other: Self) -> Self;
}

impl Mergeable for Moments {
    const PASS: Pass = Pass::Forward;
    const STEPS: [Pass; 2] = [Pass::Moments, Pass::Apply];
    const ARG: Arg = Arg::Moments;

    fn merge(self, other: Self) -> Self {
        self.merge(other)
    }
}

impl Mergeable for GradSums {
    const PASS: Pass = Pass::Backward;
    const STEPS: [Pass; 2] = [Pass::GradSums, Pass::GradApply];
    const ARG: Arg = Arg::GradSums;

    fn merge(self, other: Self) -> Self {
        self.merge(other)
    }
}

/// The per-channel arrays of saved statistics, in the order in which they are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SavedArray {
    /// The batch mean, rounded to the parameter type.
    Mean,
    /// What that rounding left out. Vendor backends write zeros.
    Remainder,
    /// The biased batch variance.
    Variance,
    /// `1 / sqrt(variance + epsilon)`.
    InverseDeviation,
}

impl SavedArray {
    /// How many there are: lent memory holds `COUNT × C` parameters.
    pub const COUNT: usize = 4;
}
