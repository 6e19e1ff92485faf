//! Choosing an instruction set at run time.

use std::fmt;
use std::str::FromStr;

use batchnorm_core::{DType, Error, Invalid, with_element};

use super::catalogue::{Body, Target, select};
use super::tile::{KernelFn, Mode, Tile};
use crate::simd::{self, Float, Math, Registers, Routine};

pub(crate) const ISA_VARIABLE: &str = "BATCHNORM_ISA";

/// An instruction set that the native kernels are compiled for. Results can differ between two of
/// them in the last bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Isa {
    /// x86-64 with AVX-512 F, BW, DQ and VL, and BMI2.
    Avx512,
    /// x86-64 with AVX2, FMA and F16C.
    Avx2,
    /// AArch64.
    Neon,
    /// Any CPU.
    Portable,
}

impl Isa {
    const ALL: [Self; 4] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];

    /// Those that this machine has, the fastest first. The last is always [`Self::Portable`].
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|&isa| Detected::new(isa).is_some())
    }

    /// Its name in `BATCHNORM_ISA`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|isa| isa.name() == name).ok_or_else(|| {
            let expected = Self::ALL.map(Self::name).to_vec();
            Invalid::Name { setting: ISA_VARIABLE, expected, actual: name.to_owned() }.into()
        })
    }
}

/// An instruction set that this machine is known to have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Detected(Isa);

impl Detected {
    pub(crate) fn isa(self) -> Isa {
        self.0
    }
}

/// Defines a module per instruction set, whose functions have its features enabled, and the methods
/// of [`Detected`] that choose among them. Separate modules compile in parallel.
macro_rules! targets {
    ($(
        #[cfg($condition:meta)]
        $isa:ident in $module:ident: $token:ty = $new:expr, if $detected:ident [$($feature:tt),*];
    )*) => {
        $(
            #[cfg($condition)]
            mod $module {
                use super::*;

                pub(super) struct Entries;

                impl Target for Entries {
                    type Simd = $token;
                    // Debug builds are quicker to compile without them.
                    const SPECIALISED: bool = !cfg!(debug_assertions) && !matches!(Isa::$isa, Isa::Portable);

                    fn entry<F: Float, B: Body<F>>() -> KernelFn
                    where
                        $token: Math<F>,
                    {
                        kernel::<F, B>
                    }
                }

                $(#[target_feature(enable = $feature)])*
                unsafe fn kernel<F: Float, B: Body<F>>(tile: &Tile, mode: &Mode)
                where
                    $token: Math<F>,
                {
                    // SAFETY: only a `Detected` hands this out, and a `KernelFn` is given a valid tile.
                    unsafe { B::run($new, tile, mode) }
                }

                $(#[target_feature(enable = $feature)])*
                pub(super) unsafe fn vectorized<R>(work: impl FnOnce() -> R) -> R {
                    work()
                }

                $(#[target_feature(enable = $feature)])*
                pub(super) unsafe fn run(routine: impl Routine) {
                    #[allow(unused_unsafe)]
                    // SAFETY: only a `Detected` calls this.
                    routine.run(unsafe { $new })
                }
            }
        )*

        impl Detected {
            pub(crate) fn new(isa: Isa) -> Option<Self> {
                let present = match isa {
                    $(#[cfg($condition)] Isa::$isa => true $(&& std::arch::$detected!($feature))*,)*
                    _ => false,
                };
                present.then_some(Self(isa))
            }

            /// The values in a kernel's vector.
            pub(crate) fn lanes(self, dtype: DType) -> usize {
                let register_bytes = match self.0 {
                    $(#[cfg($condition)] Isa::$isa => size_of::<<$token as Registers>::Raw>(),)*
                    _ => unreachable!("never detected on this architecture"),
                };
                2 * register_bytes / dtype.param().size()
            }

            pub(crate) fn kernel(self, dtype: DType, mode: &Mode) -> KernelFn {
                match self.0 {
                    $(#[cfg($condition)] Isa::$isa => {
                        with_element!(dtype, T => select::<$module::Entries, _, T>(mode))
                    })*
                    _ => unreachable!("never detected on this architecture"),
                }
            }

            pub(crate) fn run(self, routine: impl Routine) {
                match self.0 {
                    // SAFETY: the instruction set was detected.
                    $(#[cfg($condition)] Isa::$isa => unsafe { $module::run(routine) },)*
                    _ => unreachable!("never detected on this architecture"),
                }
            }

            /// Runs plain loops with this instruction set, if `work` is `#[inline(always)]`. Rust
            /// never reorders or fuses arithmetic, so only their speed changes.
            #[inline(always)]
            pub(crate) fn vectorized<R>(self, work: impl FnOnce() -> R) -> R {
                match self.0 {
                    // SAFETY: the instruction set was detected.
                    $(#[cfg($condition)] Isa::$isa => unsafe { $module::vectorized(work) },)*
                    _ => unreachable!("never detected on this architecture"),
                }
            }
        }
    };
}

targets! {
    #[cfg(target_arch = "x86_64")]
    Avx512 in avx512: simd::avx512::Avx512 = simd::avx512::Avx512::new(),
        if is_x86_feature_detected ["avx512f", "avx512bw", "avx512dq", "avx512vl", "bmi2"];
    #[cfg(target_arch = "x86_64")]
    Avx2 in avx2: simd::avx2::Avx2 = simd::avx2::Avx2::new(),
        if is_x86_feature_detected ["avx2", "fma", "f16c"];
    #[cfg(target_arch = "aarch64")]
    Neon in neon: simd::neon::Neon = simd::neon::Neon::new(),
        if is_aarch64_feature_detected ["neon"];
    #[cfg(all())]
    Portable in portable: simd::portable::Portable = simd::portable::Portable, if always [];
}
