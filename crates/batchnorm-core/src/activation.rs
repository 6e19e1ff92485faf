//! The functions that can be fused after the normalisation and the residual add.

use std::fmt;
use std::hash::{Hash, Hasher};

/// Defines [`Activation`] from one line for each: its name, and what its derivative is read from.
macro_rules! activations {
    ($(
        $(#[$attribute:meta])*
        $variant:ident $({ $(#[$doc:meta])* $field:ident = $default:literal })?: $name:literal, $derivative:ident;
    )*) => {
        /// The last part of the epilogue: `y = activation(z)`, where `z = scale × x̂ + shift + residual`.
        ///
        /// NaN passes through each of them. At a kink the derivative is PyTorch's.
        ///
        /// ```
        /// use batchnorm_core::{Activation, Derivative};
        ///
        /// let activation: Activation = "hardswish".parse()?;
        /// assert_eq!(activation.derivative(), Derivative::FromInput);
        /// # Ok::<(), batchnorm_core::Error>(())
        /// ```
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        pub enum Activation {
            $($(#[$attribute])* $variant $({ $(#[$doc])* $field: f64 })?,)*
        }

        impl Activation {
            /// One of each, with PyTorch's default for a parameter.
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant $({ $field: $default })?),*];

            /// Its name in lower case, without any parameter. [`str::parse`] takes it.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant { .. } => $name,)*
                }
            }

            /// What backward needs to find its derivative.
            pub const fn derivative(self) -> Derivative {
                match self {
                    $(Self::$variant { .. } => Derivative::$derivative,)*
                }
            }
        }
    };
}

activations! {
    /// `z`.
    #[default]
    Identity: "identity", One;
    /// `max(z, 0)`. The derivative at 0 is 0.
    Relu: "relu", FromOutput;
    /// `min(max(z, 0), 6)`. The derivative at 0 and at 6 is 0.
    Relu6: "relu6", FromOutput;
    /// `z` where it is positive, else `slope × z`. The slope is finite and not negative, so that
    /// the sign of `y` tells the side. The derivative at 0 is the slope.
    LeakyRelu {
        /// The factor on the negative side.
        slope = 0.01
    }: "leaky_relu", FromOutput;
    /// `z / (1 + exp(-z))`.
    Silu: "silu", FromInput;
    /// `z × min(max(z + 3, 0), 6) / 6`. The derivative is 0 at -3, and 1 at 3.
    Hardswish: "hardswish", FromInput;
    /// `z × Φ(z)`, where `Φ` is the standard normal distribution function.
    Gelu: "gelu", FromInput;
    /// `z × (1 + tanh(√(2/π) × (z + 0.044715 z³))) / 2`, which approximates GELU.
    GeluTanh: "gelu_tanh", FromInput;
    /// `z × tanh(ln(1 + exp(z)))`.
    Mish: "mish", FromInput;
}

/// Where backward finds an [`Activation`]'s derivative, and so which tensors it reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Derivative {
    /// It is 1, so backward needs nothing for it.
    One,
    /// It takes one of two values, and `y` tells which. A ReLU mask can stand in for `y`.
    FromOutput,
    /// Backward recomputes `z`, so it needs the forward call's shift and residual.
    FromInput,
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
        f.write_str(self.name())?;
        if let Self::LeakyRelu { slope } = self { write!(f, "({slope})") } else { Ok(()) }
    }
}
