//! Plain arrays, for any CPU. The compiler vectorises what it can.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::array::from_fn;

use batchnorm_core::{bf16, f16};
use bytemuck::cast;

use super::{Math, Registers};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

impl Registers for Portable {
    type Raw = [f32; 4];

    // SSE2 is part of x86-64, and the wider instruction sets come here for narrow matrices.
    #[cfg(target_arch = "x86_64")]
    zip! {
        2 => _mm_unpacklo_epi16, _mm_unpackhi_epi16;
        4 => _mm_unpacklo_epi32, _mm_unpackhi_epi32;
        _ => _mm_unpacklo_epi64, _mm_unpackhi_epi64;
    }

    #[inline]
    fn widen_f16(self, halves: [f32; 4]) -> [[f32; 4]; 2] {
        cast(cast::<_, [f16; 8]>(halves).map(f16::to_f32))
    }

    #[inline]
    fn widen_bf16(self, halves: [f32; 4]) -> [[f32; 4]; 2] {
        cast(cast::<_, [bf16; 8]>(halves).map(bf16::to_f32))
    }

    #[inline]
    fn narrow_f16(self, singles: [[f32; 4]; 2]) -> [f32; 4] {
        cast(cast::<_, [f32; 8]>(singles).map(f16::from_f32))
    }

    #[inline]
    fn narrow_bf16(self, singles: [[f32; 4]; 2]) -> [f32; 4] {
        cast(cast::<_, [f32; 8]>(singles).map(bf16::from_f32))
    }
}

macro_rules! portable {
    ($float:ident, $lanes:literal) => {
        math! {
            impl Math<$float> for Portable {
                type Register = [$float; $lanes];
                type Mask = [bool; $lanes];
                splat(value) = [value; $lanes];
                add(a, b) = from_fn(|i| a[i] + b[i]);
                sub(a, b) = from_fn(|i| a[i] - b[i]);
                mul(a, b) = from_fn(|i| a[i] * b[i]);
                div(a, b) = from_fn(|i| a[i] / b[i]);
                // Without hardware, a fused multiply-add is a slow library call.
                mul_add(a, b, c) = from_fn(|i| a[i] * b[i] + c[i]);
                max(bound, value) = from_fn(|i| if value[i] < bound[i] { bound[i] } else { value[i] });
                min(bound, value) = from_fn(|i| if value[i] > bound[i] { bound[i] } else { value[i] });
                into_exponent(a) =
                    a.map(|lane| $float::from_bits(lane.to_bits() << ($float::MANTISSA_DIGITS - 1)));
                sum(a) = a.into_iter().sum();
                exceeds(a, b) = from_fn(|i| a[i].partial_cmp(&b[i]).is_none_or(|order| order.is_gt()));
                both(a, b) = from_fn(|i| a[i] & b[i]);
                select(mask, yes, no) = from_fn(|i| if mask[i] { yes[i] } else { no[i] });
                pack(masks) =
                    masks.as_flattened().iter().rfold(0, |bits, &set| bits << 1 | u32::from(set));
                unpack(bits) = from_fn(|half| from_fn(|i| bits >> (half * $lanes + i) & 1 == 1));
                picked(bits, picks) = picks.map(|pick| pick.to_bits() as u32 & bits != 0);
            }
        }
    };
}

portable!(f32, 4);
portable!(f64, 2);
