//! What a call computes.

use std::fmt;

/// What a call computes. Each has an [`Op`](crate::Op) constructor of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// `y` from given statistics.
    Inference,
    /// `y` from the batch's statistics.
    Forward,
    /// The gradients of `Forward`.
    Backward,
    /// The gradients of `Inference`.
    FrozenBackward,
    /// The first step of `Forward`.
    Moments,
    /// The second step of `Forward`.
    Apply,
    /// The first step of `Backward`.
    GradSums,
    /// The second step of `Backward`.
    GradApply,
}

impl Pass {
    /// Every pass.
    pub const ALL: [Self; 8] = [
        Self::Inference,
        Self::Forward,
        Self::Backward,
        Self::FrozenBackward,
        Self::Moments,
        Self::Apply,
        Self::GradSums,
        Self::GradApply,
    ];

    /// Whether it takes `dy`.
    #[inline]
    pub const fn is_backward(self) -> bool {
        matches!(self, Self::Backward | Self::FrozenBackward | Self::GradSums | Self::GradApply)
    }
}

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Inference => "inference",
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::FrozenBackward => "frozen_backward",
            Self::Moments => "moments",
            Self::Apply => "apply",
            Self::GradSums => "grad_sums",
            Self::GradApply => "grad_apply",
        })
    }
}
