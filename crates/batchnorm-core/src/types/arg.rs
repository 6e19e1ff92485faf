//! The names of a call's memory arguments.

use std::fmt;
use std::ops::{Index, IndexMut};

macro_rules! args {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// A piece of memory that a call can take. "Per channel" means `C` values of the parameter
        /// type.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Arg {
            $($(#[$doc])* $variant,)*
        }

        impl Arg {
            /// Every argument, tensors first.
            pub const ALL: &[Self] = &[$(Self::$variant),*];
        }

        impl fmt::Display for Arg {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }
    };
}

args! {
    /// The input tensor.
    X = "x",
    /// The tensor added before the activation.
    Residual = "residual",
    /// The output tensor, which backward reads for the activation's derivative.
    Y = "y",
    /// The gradient of `y`.
    Dy = "dy",
    /// The gradient of `x`.
    Dx = "dx",
    /// The gradient of the residual.
    DResidual = "dresidual",
    /// The factor, per channel.
    Scale = "scale",
    /// The offset, per channel.
    Shift = "shift",
    /// The given mean, per channel.
    Mean = "mean",
    /// The given variance, per channel.
    Variance = "variance",
    /// The four per-channel [`SavedArray`](crate::SavedArray)s, one after another.
    Saved = "saved",
    /// One [`Moments`](crate::Moments) per channel.
    Moments = "moments",
    /// One [`GradSums`](crate::GradSums) per channel.
    GradSums = "grad_sums",
    /// The gradient of the scale, per channel.
    DScale = "dscale",
    /// The gradient of the shift, per channel.
    DShift = "dshift",
    /// The running mean before the update, per channel.
    RunningMean = "running_mean",
    /// The running variance before the update, per channel.
    RunningVariance = "running_variance",
    /// Where the updated mean goes: the same address as the running mean, or apart from it.
    UpdatedMean = "updated_mean",
    /// Where the updated variance goes, likewise.
    UpdatedVariance = "updated_variance",
    /// The number of batches so far: one `u64`.
    Batches = "batches",
    /// A byte for each index of the non-channel axes, nonzero where the values are valid.
    Mask = "mask",
    /// A `u64` for each sample of the batch: how much of the last non-channel axis is valid.
    Lengths = "lengths",
    /// Bytes that a forward kernel leaves for its own backward kernel.
    Workspace = "workspace",
    /// Bytes that a kernel works in.
    Scratch = "scratch",
    /// The batch's `1 / sqrt(variance + epsilon)` as a framework kept it, per channel.
    InverseDeviation = "inverse_deviation",
}

impl Arg {
    pub(crate) const COUNT: usize = Self::ALL.len();

    /// The arguments that have a [`Layout`](crate::Layout).
    pub const TENSORS: [Self; 6] =
        [Self::X, Self::Residual, Self::Y, Self::Dy, Self::Dx, Self::DResidual];
}

/// What a call does with an argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// Reads it.
    Read,
    /// Overwrites it.
    Write,
    /// Adds to it.
    Accumulate,
}

/// Which arguments a call has, and its access to each: two bits an argument. Every call hashes and
/// compares these, so they are one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Accesses(u64);

const _: () = assert!(2 * Arg::COUNT <= u64::BITS as usize);

impl Accesses {
    pub(crate) const NONE: Self = Self(0);

    #[inline(always)]
    pub(crate) fn get(self, arg: Arg) -> Option<Access> {
        match self.0 >> (2 * arg as u32) & 3 {
            0 => None,
            1 => Some(Access::Read),
            2 => Some(Access::Write),
            _ => Some(Access::Accumulate),
        }
    }

    #[inline(always)]
    pub(crate) fn has(self, arg: Arg) -> bool {
        self.0 >> (2 * arg as u32) & 3 != 0
    }

    #[inline(always)]
    pub(crate) const fn set(&mut self, arg: Arg, access: Access) {
        self.remove(arg);
        self.0 |= (access as u64 + 1) << (2 * arg as u32);
    }

    #[inline(always)]
    pub(crate) const fn remove(&mut self, arg: Arg) {
        self.0 &= !(3 << (2 * arg as u32));
    }

    /// Those of these arguments alone.
    #[inline(always)]
    pub(crate) fn among(self, args: &[Arg]) -> Self {
        Self(self.0 & args.iter().fold(0, |bits, &arg| bits | 3 << (2 * arg as u32)))
    }

    /// The arguments with an access that `other` does not cover.
    #[inline(always)]
    pub(crate) fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// The arguments that are there, in the order of [`Arg::ALL`].
    #[inline(always)]
    pub(crate) fn iter(mut self) -> impl Iterator<Item = (Arg, Access)> {
        std::iter::from_fn(move || {
            let (rest, index) = (self, self.0.trailing_zeros() / 2);
            let arg = *Arg::ALL.get(index as usize)?;
            self.0 &= !(3 << (2 * index));
            Some((arg, rest.get(arg)?))
        })
    }
}

/// One value for each of [`Arg::TENSORS`], indexed by [`Arg`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PerTensor<T>([T; Arg::TENSORS.len()]);

impl<T> PerTensor<T> {
    /// Asks `value` for each tensor's entry.
    #[inline(always)]
    pub fn from_fn(mut value: impl FnMut(Arg) -> T) -> Self {
        Self(std::array::from_fn(|index| value(Arg::TENSORS[index])))
    }
}

impl<T> Index<Arg> for PerTensor<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, arg: Arg) -> &T {
        &self.0[arg as usize]
    }
}

impl<T> IndexMut<Arg> for PerTensor<T> {
    #[inline(always)]
    fn index_mut(&mut self, arg: Arg) -> &mut T {
        &mut self.0[arg as usize]
    }
}
