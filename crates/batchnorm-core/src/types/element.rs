//! The types that tensors and parameters are stored in.

use std::fmt;

use half::{bf16, f16};

/// An element type, as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
}

impl DType {
    /// Every element type.
    pub const ALL: [Self; 4] = [Self::F32, Self::F64, Self::F16, Self::BF16];

    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::F64 => 8,
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
        }
    }

    /// The type of the parameters and statistics that go with data of this type.
    pub const fn param(self) -> Self {
        match self {
            Self::F64 => Self::F64,
            Self::F32 | Self::F16 | Self::BF16 => Self::F32,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
        })
    }
}

/// Evaluates an expression with a name bound to the [`Element`] type that a [`DType`] stands for.
///
/// ```
/// use batchnorm_core::{DType, with_element};
/// assert_eq!(with_element!(DType::BF16, T => size_of::<T>()), 2);
/// ```
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $name:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F32 => {
                type $name = f32;
                $body
            }
            $crate::DType::F64 => {
                type $name = f64;
                $body
            }
            $crate::DType::F16 => {
                type $name = $crate::f16;
                $body
            }
            $crate::DType::BF16 => {
                type $name = $crate::bf16;
                $body
            }
        }
    };
}

/// A type that tensors are stored in: `f32`, `f64`, [`f16`](struct@f16) or [`bf16`].
pub trait Element: Stored + Default + PartialOrd + fmt::Debug + fmt::Display {
    /// This type, as a value.
    const DTYPE: DType;
    /// The type of the parameters and statistics that go with it.
    type Param: Param;

    /// Widens exactly.
    fn to_f64(self) -> f64;
    /// Rounds to nearest.
    fn from_f64(value: f64) -> Self;
}

/// A type that parameters and statistics are stored in: `f32` or `f64`.
pub trait Param: Element<Param = Self> {}

impl Param for f32 {}
impl Param for f64 {}

macro_rules! element {
    ($type:ty, $dtype:ident, $param:ty, $round:expr) => {
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
            type Param = $param;

            #[inline(always)]
            fn to_f64(self) -> f64 {
                self.into()
            }

            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                $round(value)
            }
        }
    };
}

element!(f32, F32, f32, |value| value as f32);
element!(f64, F64, f64, std::convert::identity);
element!(f16, F16, f32, f16::from_f64);
element!(bf16, BF16, f32, bf16::from_f64);

/// What a [`Buffer`](crate::Buffer) holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scalar {
    /// Tensor elements, parameters or statistics.
    Float(DType),
    /// Scratch, a workspace or a mask.
    U8,
    /// A batch counter or lengths.
    U64,
}

impl Scalar {
    /// Bytes per value, which is also the alignment needed.
    pub const fn size(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.size(),
            Self::U8 => 1,
            Self::U64 => 8,
        }
    }
}

impl From<DType> for Scalar {
    fn from(dtype: DType) -> Self {
        Self::Float(dtype)
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(dtype) => dtype.fmt(f),
            Self::U8 => f.write_str("u8"),
            Self::U64 => f.write_str("u64"),
        }
    }
}

pub(super) mod sealed {
    pub trait Sealed {}
}

/// A type whose slices are buffers: one [`Scalar`], or an entry of several of a kind.
pub trait Stored: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// What it is made of.
    const SCALAR: Scalar;
}

macro_rules! stored {
    ($($type:ty => $scalar:expr,)*) => {$(
        impl $crate::types::element::sealed::Sealed for $type {}
        impl $crate::types::Stored for $type {
            const SCALAR: $crate::types::Scalar = $scalar;
        }
    )*};
}
pub(super) use stored;

stored! {
    f32 => Scalar::Float(DType::F32),
    f64 => Scalar::Float(DType::F64),
    f16 => Scalar::Float(DType::F16),
    bf16 => Scalar::Float(DType::BF16),
    u8 => Scalar::U8,
    u64 => Scalar::U64,
}
