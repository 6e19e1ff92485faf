//! NEON. A mask is a register whose lanes are all ones or all zeros.

use std::arch::aarch64::*;

use bytemuck::cast;

use super::{Math, Registers};

#[derive(Clone, Copy)]
pub(crate) struct Neon(());

impl Neon {
    /// # Safety
    ///
    /// The CPU must have the instructions.
    pub(crate) const unsafe fn new() -> Self {
        Self(())
    }

    #[inline(always)]
    fn round_to_bf16(self, singles: uint32x4_t) -> uint16x4_t {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let odd = vandq_u32(vshrq_n_u32::<16>(singles), vdupq_n_u32(1));
            vaddhn_u32(singles, vaddq_u32(odd, vdupq_n_u32(0x7fff)))
        }
    }
}

impl Registers for Neon {
    type Raw = uint32x4_t;

    zip! {
        2 => vzip1q_u16, vzip2q_u16;
        4 => vzip1q_u32, vzip2q_u32;
        _ => vzip1q_u64, vzip2q_u64;
    }

    #[inline(always)]
    fn widen_f16(self, halves: uint32x4_t) -> [uint32x4_t; 2] {
        let [low, high]: [uint16x4_t; 2] = cast(halves);
        // SAFETY: `self` proves the instruction set, which includes these conversions.
        unsafe {
            let low = vcvt_f32_f16(std::mem::transmute::<uint16x4_t, float16x4_t>(low));
            let high = vcvt_f32_f16(std::mem::transmute::<uint16x4_t, float16x4_t>(high));
            [cast(low), cast(high)]
        }
    }

    #[inline(always)]
    fn widen_bf16(self, halves: uint32x4_t) -> [uint32x4_t; 2] {
        let halves: uint16x8_t = cast(halves);
        // SAFETY: `self` proves the instruction set.
        unsafe { [vshll_n_u16::<16>(vget_low_u16(halves)), vshll_high_n_u16::<16>(halves)] }
    }

    #[inline(always)]
    fn narrow_f16(self, [low, high]: [uint32x4_t; 2]) -> uint32x4_t {
        // SAFETY: `self` proves the instruction set, which includes these conversions.
        unsafe {
            let low = std::mem::transmute::<float16x4_t, uint16x4_t>(vcvt_f16_f32(cast(low)));
            let high = std::mem::transmute::<float16x4_t, uint16x4_t>(vcvt_f16_f32(cast(high)));
            cast(vcombine_u16(low, high))
        }
    }

    #[inline(always)]
    fn narrow_bf16(self, [low, high]: [uint32x4_t; 2]) -> uint32x4_t {
        // SAFETY: `self` proves the instruction set.
        cast(unsafe { vcombine_u16(self.round_to_bf16(low), self.round_to_bf16(high)) })
    }
}

const SINGLE_BITS: [[u32; 4]; 2] = [[1, 2, 4, 8], [16, 32, 64, 128]];
const DOUBLE_BITS: [[u64; 2]; 2] = [[1, 2], [4, 8]];

math! {
    impl Math<f32> for Neon {
        type Register = float32x4_t;
        type Mask = uint32x4_t;
        splat(value) = vdupq_n_f32(value);
        add(a, b) = vaddq_f32(a, b);
        sub(a, b) = vsubq_f32(a, b);
        mul(a, b) = vmulq_f32(a, b);
        div(a, b) = vdivq_f32(a, b);
        mul_add(a, b, c) = vfmaq_f32(c, a, b);
        max(bound, value) = vmaxq_f32(bound, value);
        min(bound, value) = vminq_f32(bound, value);
        into_exponent(a) = cast(vshlq_n_u32::<23>(cast(a)));
        sum(a) = vaddvq_f32(a);
        exceeds(a, b) = vmvnq_u32(vcleq_f32(a, b));
        both(a, b) = vandq_u32(a, b);
        select(mask, yes, no) = vbslq_f32(mask, yes, no);
        pack(masks) = {
            let [low, high] = cast(SINGLE_BITS);
            vaddvq_u32(vorrq_u32(vandq_u32(masks[0], low), vandq_u32(masks[1], high)))
        };
        unpack(bits) = {
            let [low, high] = cast(SINGLE_BITS);
            [vtstq_u32(vdupq_n_u32(bits), low), vtstq_u32(vdupq_n_u32(bits), high)]
        };
        picked(bits, picks) = vtstq_u32(vdupq_n_u32(bits), cast(picks));
    }
}

math! {
    impl Math<f64> for Neon {
        type Register = float64x2_t;
        type Mask = uint64x2_t;
        splat(value) = vdupq_n_f64(value);
        add(a, b) = vaddq_f64(a, b);
        sub(a, b) = vsubq_f64(a, b);
        mul(a, b) = vmulq_f64(a, b);
        div(a, b) = vdivq_f64(a, b);
        mul_add(a, b, c) = vfmaq_f64(c, a, b);
        max(bound, value) = vmaxq_f64(bound, value);
        min(bound, value) = vminq_f64(bound, value);
        into_exponent(a) = cast(vshlq_n_u64::<52>(cast(a)));
        sum(a) = vaddvq_f64(a);
        exceeds(a, b) = vceqzq_u64(vcleq_f64(a, b));
        both(a, b) = vandq_u64(a, b);
        select(mask, yes, no) = vbslq_f64(mask, yes, no);
        pack(masks) = {
            let [low, high] = cast(DOUBLE_BITS);
            vaddvq_u64(vorrq_u64(vandq_u64(masks[0], low), vandq_u64(masks[1], high))) as u32
        };
        unpack(bits) = {
            let [low, high] = cast(DOUBLE_BITS);
            [vtstq_u64(vdupq_n_u64(bits.into()), low), vtstq_u64(vdupq_n_u64(bits.into()), high)]
        };
        picked(bits, picks) = vtstq_u64(vdupq_n_u64(bits.into()), cast(picks));
    }
}
