//! The functions that can be fused after the normalisation and the residual add.

use std::fmt;
use std::hash::{Hash, Hasher};

/// The last step of the epilogue: `y = activation(z)`, where `z = scale × x̂ + shift + residual`.
///
/// NaN passes through each of them. At a kink the derivative is that of the flat side (the slope,
/// for leaky ReLU), as in PyTorch.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Activation {
    /// `z`.
    #[default]
    Identity,
    /// `max(z, 0)`.
    Relu,
    /// `min(max(z, 0), 6)`.
    Relu6,
    /// `z` where it is positive, else `slope × z`. The slope is finite and not negative, so that
    /// the sign of `y` tells the side.
    LeakyRelu {
        /// The factor on the negative side.
        slope: f64,
    },
    /// `z / (1 + exp(-z))`.
    Silu,
}

impl Activation {
    /// Whether backward reads the derivative off `y`. Otherwise it is 1, or backward recomputes `z`.
    pub fn gates_from_output(self) -> bool {
        match self {
            Self::Relu | Self::Relu6 | Self::LeakyRelu { .. } => true,
            Self::Identity | Self::Silu => false,
        }
    }

    /// Whether backward recomputes `z`, and so needs the forward call's shift and residual.
    pub fn recomputes_input(self) -> bool {
        self != Self::Identity && !self.gates_from_output()
    }
}

impl Hash for Activation {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::mem::discriminant(self).hash(state);
        if let Self::LeakyRelu { slope } = self {
            // The two zeros are equal, so they must hash alike.
            slope.abs().to_bits().hash(state);
        }
    }
}

impl fmt::Display for Activation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Identity => f.write_str("identity"),
            Self::Relu => f.write_str("relu"),
            Self::Relu6 => f.write_str("relu6"),
            Self::LeakyRelu { slope } => write!(f, "leaky_relu({slope})"),
            Self::Silu => f.write_str("silu"),
        }
    }
}
