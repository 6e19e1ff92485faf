//! The operations that an instruction set supplies, and the vector that kernels are written in.
//!
//! A value of a type that implements [`Registers`] proves that the CPU has its instructions. Every
//! method here must be inlined into a function that enables them.

/// Implements [`Math`] from one expression per operation.
macro_rules! math {
    (
        impl Math<$float:ty> for $token:ty {
            type Register = $register:ty;
            type Mask = $mask:ty;
            $($name:ident($($argument:ident),*) = $body:expr;)*
        }
    ) => {
        impl Math<$float> for $token {
            type Register = $register;
            type Mask = $mask;
            $(math!(@signature $name($($argument),*) $float, $register, $mask, $body);)*
        }
    };
    (@signature splat($a:ident) $f:ty, $r:ty, $m:ty, $body:expr) => {
        math!(@method splat($a: $f) -> $r, $body);
    };
    (@signature sum($a:ident) $f:ty, $r:ty, $m:ty, $body:expr) => {
        math!(@method sum($a: $r) -> $f, $body);
    };
    (@signature exceeds($a:ident, $b:ident) $f:ty, $r:ty, $m:ty, $body:expr) => {
        math!(@method exceeds($a: $r, $b: $r) -> $m, $body);
    };
    (@signature both($a:ident, $b:ident) $f:ty, $r:ty, $m:ty, $body:expr) => {
        math!(@method both($a: $m, $b: $m) -> $m, $body);
    };
    (@signature select($a:ident, $b:ident, $c:ident) $f:ty, $r:ty, $m:ty, $body:expr) => {
        math!(@method select($a: $m, $b: $r, $c: $r) -> $r, $body);
    };
    (@signature pack($a:ident) $f:ty, $r:ty, $m:ty, $body:expr) => {
        math!(@method pack($a: [$m; 2]) -> u32, $body);
    };
    (@signature unpack($a:ident) $f:ty, $r:ty, $m:ty, $body:expr) => {
        math!(@method unpack($a: u32) -> [$m; 2], $body);
    };
    (@signature picked($a:ident, $b:ident) $f:ty, $r:ty, $m:ty, $body:expr) => {
        math!(@method picked($a: u32, $b: $r) -> $m, $body);
    };
    (@signature $name:ident($($a:ident),*) $f:ty, $r:ty, $m:ty, $body:expr) => {
        math!(@method $name($($a: $r),*) -> $r, $body);
    };
    (@method $name:ident($($argument:ident: $type:ty),*) -> $result:ty, $body:expr) => {
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            #[allow(unused_unsafe)]
            // SAFETY: `self` proves the instruction set, and no operation here touches memory.
            unsafe { $body }
        }
    };
}

/// Implements [`Registers::out_of_line`] for instructions beyond the architecture's baseline.
#[cfg(target_arch = "x86_64")]
macro_rules! out_of_line {
    ($features:literal) => {
        #[inline(always)]
        fn out_of_line<R>(self, work: impl FnOnce() -> R) -> R {
            // Cold, so that a loop which never comes here keeps its numbers in registers.
            #[cold]
            #[inline(never)]
            #[target_feature(enable = $features)]
            fn call<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            // SAFETY: `self` proves the instruction set.
            unsafe { call(work) }
        }
    };
}

/// Implements [`Registers::zip`] from the instructions for values of 2, 4 and 8 bytes.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! zip {
    ($($bytes:pat => $first:ident, $second:ident;)*) => {
        #[inline(always)]
        fn zip<T>(self, a: Self::Raw, b: Self::Raw) -> [Self::Raw; 2] {
            // SAFETY: `self` proves the instruction set.
            unsafe {
                match size_of::<T>() {
                    $($bytes => cast([$first(cast(a), cast(b)), $second(cast(a), cast(b))]),)*
                }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;
mod vector;

use std::ops::{Add, Mul, Sub};

use batchnorm_core::Param;
use bytemuck::{Pod, Zeroable};

pub(crate) use vector::{Mask, Rounding, Vector};

pub(crate) const CACHE_LINE: usize = 64;

/// The bytes of a register's *piece*: the cheapest shuffles stay within one.
pub(crate) const PIECE: usize = 16;

/// Streaming stores need addresses and lengths that are multiples of this many bytes.
pub(crate) const STREAM_ALIGN: usize = 16;

/// Moving whole registers to and from memory, and converting half-precision values.
///
/// The unsafe methods need the bytes that they name to be valid. Only streaming needs alignment.
pub(crate) trait Registers: Copy {
    /// One register's bytes.
    type Raw: Pod;

    /// Calls `work`, which must be `#[inline(always)]`, as a function that has these instructions.
    #[inline(never)]
    fn out_of_line<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    unsafe fn load(self, from: *const u8) -> Self::Raw {
        // SAFETY: a register's bytes are readable.
        unsafe { from.cast::<Self::Raw>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8, raw: Self::Raw) {
        // SAFETY: a register's bytes are writable.
        unsafe { to.cast::<Self::Raw>().write_unaligned(raw) }
    }

    /// [`Self::store`] for a register that was just joined from two halves, which it need not be.
    #[inline(always)]
    unsafe fn store_halves(self, to: *mut u8, raw: Self::Raw) {
        // SAFETY: a register's bytes are writable.
        unsafe { self.store(to, raw) }
    }

    /// Loads an even number of bytes, up to a register's. The rest are zero.
    #[inline(always)]
    unsafe fn load_first(self, from: *const u8, bytes: usize) -> Self::Raw {
        let mut raw = Self::Raw::zeroed();
        // SAFETY: these bytes are readable, and fit the register.
        unsafe { from.copy_to_nonoverlapping((&raw mut raw).cast(), bytes) };
        raw
    }

    /// Loads a register's 16-bit words whose bits are set, and zeros for the others, if that is one
    /// instruction.
    #[inline(always)]
    unsafe fn load_words(self, _from: *const u8, _bits: u32) -> Option<Self::Raw> {
        None
    }

    /// Stores an even number of bytes, up to a register's.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut u8, raw: Self::Raw, bytes: usize) {
        // SAFETY: these bytes are writable, and the register has them.
        unsafe { to.copy_from_nonoverlapping((&raw const raw).cast(), bytes) };
    }

    /// Stores up to a register's bytes past the caches, in units of [`STREAM_ALIGN`]. The thread
    /// must call [`fence_streams`] before anything else touches them.
    #[inline(always)]
    unsafe fn stream(self, to: *mut u8, raw: Self::Raw, bytes: usize) {
        // SAFETY: these bytes are writable.
        unsafe { self.store_first(to, raw, bytes) }
    }

    /// Loads each [piece](PIECE) of a register from `stride` bytes after the one before.
    #[inline(always)]
    unsafe fn load_pieces(self, from: *const u8, stride: usize) -> Self::Raw {
        let mut raw = Self::Raw::zeroed();
        for (index, piece) in
            bytemuck::bytes_of_mut(&mut raw).as_chunks_mut().0.iter_mut().enumerate()
        {
            // SAFETY: each piece is readable.
            *piece = unsafe { from.add(index * stride).cast::<[u8; PIECE]>().read() };
        }
        raw
    }

    /// In each [piece](PIECE), the values of `T` in `a` and `b`, alternately: from the piece's first
    /// half, and from its second.
    #[inline(always)]
    fn zip<T>(self, a: Self::Raw, b: Self::Raw) -> [Self::Raw; 2] {
        let mut zipped = [Self::Raw::zeroed(); 2];
        for (byte, to) in bytemuck::bytes_of_mut(&mut zipped).iter_mut().enumerate() {
            let (value, within) = (byte / size_of::<T>(), byte % size_of::<T>());
            *to = bytemuck::bytes_of([&a, &b][value % 2])[value / 2 * size_of::<T>() + within];
        }
        zipped
    }

    fn widen_f16(self, halves: Self::Raw) -> [Self::Raw; 2];
    fn widen_bf16(self, halves: Self::Raw) -> [Self::Raw; 2];
    /// Rounds to nearest, ties to even.
    fn narrow_f16(self, singles: [Self::Raw; 2]) -> Self::Raw;
    /// Rounds to nearest, ties to even, keeping subnormals.
    /// A NaN's low 16 bits must be zero, or rounding could carry it into a number. That holds for
    /// what arithmetic makes of bf16 data and canonical coefficients.
    fn narrow_bf16(self, singles: [Self::Raw; 2]) -> Self::Raw;

    /// [`Self::narrow_bf16`], except that ties may go away from zero.
    #[inline(always)]
    fn narrow_bf16_any_ties(self, singles: [Self::Raw; 2]) -> Self::Raw {
        self.narrow_bf16(singles)
    }

    /// Runs `kernel` with [`Self::flushes_bf16`] as a constant, at the price of compiling it for both.
    #[inline(always)]
    fn knowing_bf16(self, kernel: impl Fn(Self)) {
        kernel(self);
    }

    /// Whether [`Self::narrow_bf16_fast`] turns subnormals into zeros.
    #[inline(always)]
    fn flushes_bf16(self) -> bool {
        false
    }

    /// [`Self::narrow_bf16`] for results whose error is measured against 1.
    #[inline(always)]
    fn narrow_bf16_fast(self, singles: [Self::Raw; 2]) -> Self::Raw {
        self.narrow_bf16(singles)
    }
}

/// Lane-wise arithmetic on registers of `F`.
pub(crate) trait Math<F>: Registers {
    type Register: Pod;
    type Mask: Copy;

    fn splat(self, value: F) -> Self::Register;
    fn add(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn sub(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn mul(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn div(self, a: Self::Register, b: Self::Register) -> Self::Register;
    /// `a × b + c`, fused where the instruction set can.
    fn mul_add(self, a: Self::Register, b: Self::Register, c: Self::Register) -> Self::Register;
    /// The larger. A NaN in `value` is kept.
    fn max(self, bound: Self::Register, value: Self::Register) -> Self::Register;
    /// The smaller. A NaN in `value` is kept.
    fn min(self, bound: Self::Register, value: Self::Register) -> Self::Register;
    /// Shifts each lane's low bits up into its exponent field.
    fn into_exponent(self, a: Self::Register) -> Self::Register;
    /// All lanes added, in a fixed order.
    fn sum(self, a: Self::Register) -> F;
    /// `a > b`, or either is NaN.
    fn exceeds(self, a: Self::Register, b: Self::Register) -> Self::Mask;
    fn both(self, a: Self::Mask, b: Self::Mask) -> Self::Mask;
    fn select(self, mask: Self::Mask, yes: Self::Register, no: Self::Register) -> Self::Register;
    /// One bit per lane of two registers, the first lane lowest.
    fn pack(self, masks: [Self::Mask; 2]) -> u32;
    /// The inverse of `pack`. Higher bits are ignored.
    fn unpack(self, bits: u32) -> [Self::Mask; 2];
    /// The lanes whose one bit, with the lane read as an integer, is among `bits`.
    fn picked(self, bits: u32, picks: Self::Register) -> Self::Mask;
}

/// Work outside the kernels that is written once, and compiled for each instruction set.
pub(crate) trait Routine {
    /// It must be `#[inline(always)]`.
    fn run<S: Math<f32> + Math<f64>>(self, simd: S);
}

/// A type that kernels compute in.
pub(crate) trait Float:
    Param + PartialOrd + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self>
{
    /// A lane for [`Math::picked`].
    fn pick(bit: usize) -> Self;
}

impl Float for f32 {
    fn pick(bit: usize) -> Self {
        Self::from_bits(1 << bit)
    }
}

impl Float for f64 {
    fn pick(bit: usize) -> Self {
        Self::from_bits(1 << bit)
    }
}

#[inline(always)]
pub(crate) const fn two_to(power: i64) -> f64 {
    f64::from_bits(((1023 + power) as u64) << 52)
}

/// The same address, but the compiler cannot tell, and so leaves the arithmetic around it as written.
#[inline(always)]
#[allow(unused_mut, clippy::pointers_in_nomem_asm_block)]
pub(crate) fn opaque<T>(mut value: *mut T) -> *mut T {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: the assembly is a comment.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags))
    };
    value
}

/// The cache that a prefetch fills.
#[derive(Clone, Copy)]
pub(crate) enum CacheLevel {
    First,
    Second,
}

/// Starts moving the cache line at `address`, which need not be valid, towards this core.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8, cache: CacheLevel) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match cache {
            CacheLevel::First => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            CacheLevel::Second => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing that the program can see.
    unsafe {
        use std::arch::asm;
        match cache {
            CacheLevel::First => {
                asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly))
            }
            CacheLevel::Second => {
                asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly))
            }
        }
    }
    let _ = (address, cache);
}

/// Orders this thread's streaming stores before all that it does next.
pub(crate) fn fence_streams() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// Streams the first `bytes` of a register in 16-byte pieces. The CPU joins neighbouring pieces
/// into whole lines, so a buffer that is only as aligned as `malloc` makes it streams at full speed.
///
/// # Safety
///
/// As for [`Registers::stream`].
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn stream_pieces<const N: usize>(
    to: *mut u8,
    pieces: [std::arch::x86_64::__m128i; N],
    bytes: usize,
) {
    for (index, piece) in pieces.into_iter().enumerate() {
        if index * STREAM_ALIGN < bytes {
            // SAFETY: the piece is within the writable bytes, and aligned as they are.
            unsafe {
                std::arch::x86_64::_mm_stream_si128(to.add(index * STREAM_ALIGN).cast(), piece)
            };
        }
    }
}
