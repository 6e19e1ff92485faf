//! AVX2 with FMA and F16C. A mask is a register whose lanes' sign bits count.

use std::arch::x86_64::*;
use std::ptr::without_provenance_mut;

use bytemuck::cast;

use super::{Math, Registers, opaque, stream_pieces};

#[derive(Clone, Copy)]
pub(crate) struct Avx2 {
    /// A byte shuffle. In each 128-bit lane: the low words of its four values, then their high words.
    /// If the compiler saw it, it would turn the one shuffle into four.
    split_words: [u8; 32],
}

impl Avx2 {
    /// # Safety
    ///
    /// The CPU must have the instructions.
    #[inline(always)]
    pub(crate) unsafe fn new() -> Self {
        let lane = [0u8, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15];
        std::hint::black_box(Self { split_words: cast([lane; 2]) })
    }

    /// Selects the whole 32-bit lanes in the first `bytes` of a register.
    #[inline(always)]
    fn first_lanes(self, bytes: usize) -> __m256i {
        let lanes = cast([0, 1, 2, 3, 4, 5, 6, 7]);
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm256_cmpgt_epi32(_mm256_set1_epi32((bytes / 4) as i32), lanes) }
    }
}

/// Swaps the middle two quarters of a register, to undo or prepare a within-lane shuffle.
const SWAP_MIDDLE: i32 = 0b11_01_10_00;

impl Registers for Avx2 {
    type Raw = __m256i;

    out_of_line!("avx2,fma,f16c");

    zip! {
        2 => _mm256_unpacklo_epi16, _mm256_unpackhi_epi16;
        4 => _mm256_unpacklo_epi32, _mm256_unpackhi_epi32;
        _ => _mm256_unpacklo_epi64, _mm256_unpackhi_epi64;
    }

    #[inline(always)]
    unsafe fn load_first(self, from: *const u8, bytes: usize) -> __m256i {
        // SAFETY: the first bytes are valid, and masked lanes are not accessed.
        unsafe {
            let whole = _mm256_maskload_epi32(from.cast(), self.first_lanes(bytes));
            if bytes.is_multiple_of(4) {
                return whole;
            }
            // There are no masked 16-bit accesses, so an odd half goes alone.
            let last = from.add(bytes - 2).cast::<u16>().read_unaligned();
            let place = _mm256_xor_si256(self.first_lanes(bytes), self.first_lanes(bytes + 2));
            _mm256_or_si256(whole, _mm256_and_si256(place, _mm256_set1_epi32(last.into())))
        }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut u8, raw: __m256i, bytes: usize) {
        // SAFETY: the first bytes are valid, and masked lanes are not accessed.
        unsafe {
            _mm256_maskstore_epi32(to.cast(), self.first_lanes(bytes), raw);
            if !bytes.is_multiple_of(4) {
                let last = _mm256_permutevar8x32_epi32(raw, _mm256_set1_epi32((bytes / 4) as i32));
                to.add(bytes - 2).cast::<u16>().write_unaligned(_mm256_cvtsi256_si32(last) as u16);
            }
        }
    }

    #[inline(always)]
    unsafe fn stream(self, to: *mut u8, raw: __m256i, bytes: usize) {
        // SAFETY: the bytes are writable and aligned for pieces, and the wide store's is checked.
        unsafe {
            if bytes == size_of::<__m256i>() && to.cast::<__m256i>().is_aligned() {
                _mm256_stream_si256(to.cast(), raw);
            } else {
                stream_pieces::<2>(to, cast(raw), bytes);
            }
        }
    }

    #[inline(always)]
    fn widen_f16(self, halves: __m256i) -> [__m256i; 2] {
        let [low, high]: [__m128i; 2] = cast(halves);
        // SAFETY: `self` proves the instruction set.
        unsafe { [cast(_mm256_cvtph_ps(low)), cast(_mm256_cvtph_ps(high))] }
    }

    #[inline(always)]
    fn widen_bf16(self, halves: __m256i) -> [__m256i; 2] {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let (zero, halves) =
                (_mm256_setzero_si256(), _mm256_permute4x64_epi64::<SWAP_MIDDLE>(halves));
            [_mm256_unpacklo_epi16(zero, halves), _mm256_unpackhi_epi16(zero, halves)]
        }
    }

    #[inline(always)]
    fn narrow_f16(self, [low, high]: [__m256i; 2]) -> __m256i {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            _mm256_setr_m128i(
                _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(low)),
                _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(high)),
            )
        }
    }

    #[inline(always)]
    fn narrow_bf16(self, [low, high]: [__m256i; 2]) -> __m256i {
        let split = cast(self.split_words);
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let (low, high) = (_mm256_shuffle_epi8(low, split), _mm256_shuffle_epi8(high, split));
            let (dropped, kept) =
                (_mm256_unpacklo_epi64(low, high), _mm256_unpackhi_epi64(low, high));
            // An odd kept part tips a tie upwards. Flipping the top bit makes one half a signed zero.
            let tipped = _mm256_or_si256(dropped, _mm256_and_si256(kept, _mm256_set1_epi16(1)));
            let past_half = _mm256_xor_si256(tipped, _mm256_set1_epi16(i16::MIN));
            let up = _mm256_cmpgt_epi16(past_half, _mm256_setzero_si256());
            _mm256_permute4x64_epi64::<SWAP_MIDDLE>(_mm256_sub_epi16(kept, up))
        }
    }

    #[inline(always)]
    fn narrow_bf16_any_ties(self, [low, high]: [__m256i; 2]) -> __m256i {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let half = _mm256_set1_epi32(0x8000);
            let low = _mm256_srli_epi32::<16>(_mm256_add_epi32(low, half));
            let high = _mm256_srli_epi32::<16>(_mm256_add_epi32(high, half));
            _mm256_permute4x64_epi64::<SWAP_MIDDLE>(_mm256_packus_epi32(low, high))
        }
    }
}

math! {
    impl Math<f32> for Avx2 {
        type Register = __m256;
        type Mask = __m256;
        splat(value) = _mm256_set1_ps(value);
        add(a, b) = _mm256_add_ps(a, b);
        sub(a, b) = _mm256_sub_ps(a, b);
        mul(a, b) = _mm256_mul_ps(a, b);
        div(a, b) = _mm256_div_ps(a, b);
        mul_add(a, b, c) = _mm256_fmadd_ps(a, b, c);
        max(bound, value) = _mm256_max_ps(bound, value);
        min(bound, value) = _mm256_min_ps(bound, value);
        into_exponent(a) = cast(_mm256_slli_epi32::<23>(cast(a)));
        sum(a) = {
            let [a, b, c, d]: [f32; 4] =
                cast(_mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a)));
            (a + c) + (b + d)
        };
        exceeds(a, b) = _mm256_cmp_ps::<_CMP_NLE_UQ>(a, b);
        both(a, b) = _mm256_and_ps(a, b);
        select(mask, yes, no) = _mm256_blendv_ps(no, yes, mask);
        // With a known shift, the compiler would join the two extractions into six instructions.
        pack(masks) = (_mm256_movemask_ps(masks[0]) | _mm256_movemask_ps(masks[1]).wrapping_mul(opaque(without_provenance_mut::<u8>(256)).addr() as i32)) as u32;
        unpack(bits) = {
            let bits = _mm256_set1_epi32(bits as i32);
            let low = _mm256_sllv_epi32(bits, cast([31, 30, 29, 28, 27, 26, 25, 24]));
            let high = _mm256_sllv_epi32(bits, cast([23, 22, 21, 20, 19, 18, 17, 16]));
            [cast(low), cast(high)]
        };
        picked(bits, picks) = {
            let found = _mm256_and_si256(_mm256_set1_epi32(bits as i32), cast(picks));
            cast(_mm256_cmpeq_epi32(found, cast(picks)))
        };
    }
}

math! {
    impl Math<f64> for Avx2 {
        type Register = __m256d;
        type Mask = __m256d;
        splat(value) = _mm256_set1_pd(value);
        add(a, b) = _mm256_add_pd(a, b);
        sub(a, b) = _mm256_sub_pd(a, b);
        mul(a, b) = _mm256_mul_pd(a, b);
        div(a, b) = _mm256_div_pd(a, b);
        mul_add(a, b, c) = _mm256_fmadd_pd(a, b, c);
        max(bound, value) = _mm256_max_pd(bound, value);
        min(bound, value) = _mm256_min_pd(bound, value);
        into_exponent(a) = cast(_mm256_slli_epi64::<52>(cast(a)));
        sum(a) = {
            let [a, b, c, d]: [f64; 4] = cast(a);
            (a + c) + (b + d)
        };
        exceeds(a, b) = _mm256_cmp_pd::<_CMP_NLE_UQ>(a, b);
        both(a, b) = _mm256_and_pd(a, b);
        select(mask, yes, no) = _mm256_blendv_pd(no, yes, mask);
        pack(masks) = (_mm256_movemask_pd(masks[0]) | _mm256_movemask_pd(masks[1]) << 4) as u32;
        unpack(bits) = {
            let bits = _mm256_set1_epi64x(bits.into());
            let low = _mm256_sllv_epi64(bits, cast([63i64, 62, 61, 60]));
            let high = _mm256_sllv_epi64(bits, cast([59i64, 58, 57, 56]));
            [cast(low), cast(high)]
        };
        picked(bits, picks) = {
            let found = _mm256_and_si256(_mm256_set1_epi64x(bits.into()), cast(picks));
            cast(_mm256_cmpeq_epi64(found, cast(picks)))
        };
    }
}
