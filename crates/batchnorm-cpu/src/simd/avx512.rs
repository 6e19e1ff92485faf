//! AVX-512 (F, BW, DQ and VL).

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Math, Registers, stream_pieces};

#[derive(Clone, Copy)]
pub(crate) struct Avx512 {
    // Two constants that the compiler must not see: it would split each masked instruction that
    // uses one into two plain ones, and the bf16 kernels are bound by their instruction count.
    high_words: __mmask32,
    one: i16,
    /// Whether the CPU has AVX512-BF16 too.
    converts_bf16: bool,
}

impl Avx512 {
    /// # Safety
    ///
    /// The CPU must have the instructions.
    #[inline(always)]
    pub(crate) unsafe fn new() -> Self {
        let (high_words, one) = std::hint::black_box((0xaaaa_aaaa, 1));
        Self { high_words, one, converts_bf16: is_x86_feature_detected!("avx512bf16") }
    }
}

/// The indices `first`, `first + 1`, … for a word permutation, spaced by `step / 2`.
const fn word_indices(first: usize, step: usize) -> [u16; 32] {
    let mut indices = [0; 32];
    let mut word = 0;
    while word < 32 {
        indices[word] = (first + word * step / 2) as u16;
        word += 1;
    }
    indices
}

/// A bit for each 16-bit word in the first `bytes` of a register.
#[inline(always)]
fn first_words(bytes: usize) -> __mmask32 {
    ((1u64 << (bytes / 2)) - 1) as u32
}

/// In assembly, because the intrinsic could only be inlined into a second copy of every kernel.
///
/// # Safety
///
/// The CPU must have AVX512-BF16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn convert_to_bf16([low, high]: [__m512i; 2]) -> __m512i {
    let halves;
    // SAFETY: the CPU has the instruction, which touches no memory.
    unsafe {
        std::arch::asm!(
            "vcvtne2ps2bf16 {}, {}, {}",
            lateout(zmm_reg) halves, in(zmm_reg) high, in(zmm_reg) low,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    halves
}

impl Registers for Avx512 {
    type Raw = __m512i;

    out_of_line!("avx512f,avx512bw,avx512dq,avx512vl");

    zip! {
        2 => _mm512_unpacklo_epi16, _mm512_unpackhi_epi16;
        4 => _mm512_unpacklo_epi32, _mm512_unpackhi_epi32;
        _ => _mm512_unpacklo_epi64, _mm512_unpackhi_epi64;
    }

    #[inline(always)]
    unsafe fn load_pieces(self, from: *const u8, stride: usize) -> __m512i {
        // SAFETY: each piece is readable.
        unsafe {
            let piece = |index: usize| _mm_loadu_si128(from.add(index * stride).cast());
            let raw = _mm512_inserti32x4::<1>(_mm512_castsi128_si512(piece(0)), piece(1));
            _mm512_inserti32x4::<3>(_mm512_inserti32x4::<2>(raw, piece(2)), piece(3))
        }
    }

    #[inline(always)]
    unsafe fn store_halves(self, to: *mut u8, raw: __m512i) {
        // SAFETY: both halves of a register's bytes are writable.
        unsafe {
            _mm256_storeu_si256(to.cast(), _mm512_castsi512_si256(raw));
            _mm256_storeu_si256(to.add(32).cast(), _mm512_extracti64x4_epi64::<1>(raw));
        }
    }

    #[inline(always)]
    unsafe fn load_first(self, from: *const u8, bytes: usize) -> __m512i {
        // SAFETY: the first bytes are valid, and masked words are not accessed.
        unsafe { _mm512_maskz_loadu_epi16(first_words(bytes), from.cast()) }
    }

    #[inline(always)]
    unsafe fn load_words(self, from: *const u8, bits: u32) -> Option<__m512i> {
        // SAFETY: these words are readable, and the others are not accessed.
        Some(unsafe { _mm512_maskz_loadu_epi16(bits, from.cast()) })
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut u8, raw: __m512i, bytes: usize) {
        // SAFETY: the first bytes are valid, and masked words are not accessed.
        unsafe { _mm512_mask_storeu_epi16(to.cast(), first_words(bytes), raw) }
    }

    #[inline(always)]
    unsafe fn stream(self, to: *mut u8, raw: __m512i, bytes: usize) {
        // SAFETY: the bytes are writable and aligned for pieces, and the wide store's is checked.
        unsafe {
            if bytes == size_of::<__m512i>() && to.cast::<__m512i>().is_aligned() {
                _mm512_stream_si512(to.cast(), raw);
            } else {
                stream_pieces::<4>(to, cast(raw), bytes);
            }
        }
    }

    #[inline(always)]
    fn widen_f16(self, halves: __m512i) -> [__m512i; 2] {
        let [low, high]: [__m256i; 2] = cast(halves);
        // SAFETY: `self` proves the instruction set.
        unsafe {
            // Unlike `_mm512_cvtph_ps`, this form can take its operand from memory.
            [
                cast(_mm512_cvt_roundph_ps::<_MM_FROUND_CUR_DIRECTION>(low)),
                cast(_mm512_cvt_roundph_ps::<_MM_FROUND_CUR_DIRECTION>(high)),
            ]
        }
    }

    #[inline(always)]
    fn widen_bf16(self, halves: __m512i) -> [__m512i; 2] {
        let (low, high) = const { (word_indices(0, 1), word_indices(16, 1)) };
        // SAFETY: `self` proves the instruction set.
        unsafe {
            [
                _mm512_maskz_permutexvar_epi16(self.high_words, cast(low), halves),
                _mm512_maskz_permutexvar_epi16(self.high_words, cast(high), halves),
            ]
        }
    }

    #[inline(always)]
    fn narrow_f16(self, [low, high]: [__m512i; 2]) -> __m512i {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let low = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(low));
            let high = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(high));
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high)
        }
    }

    #[inline(always)]
    fn narrow_bf16(self, [low, high]: [__m512i; 2]) -> __m512i {
        let (even, odd) = const { (word_indices(0, 4), word_indices(1, 4)) };
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let dropped = _mm512_permutex2var_epi16(low, cast(even), high);
            let kept = _mm512_permutex2var_epi16(low, cast(odd), high);
            let one = _mm512_set1_epi16(self.one);
            // An odd kept part tips a tie upwards.
            let tipped = _mm512_or_si512(dropped, _mm512_and_si512(kept, one));
            let up = _mm512_cmpgt_epu16_mask(tipped, _mm512_set1_epi16(i16::MIN));
            _mm512_mask_add_epi16(kept, up, kept, one)
        }
    }

    #[inline(always)]
    fn narrow_bf16_any_ties(self, [low, high]: [__m512i; 2]) -> __m512i {
        let odd = const { word_indices(1, 4) };
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let half = _mm512_set1_epi32(0x8000);
            let (low, high) = (_mm512_add_epi32(low, half), _mm512_add_epi32(high, half));
            _mm512_permutex2var_epi16(low, cast(odd), high)
        }
    }

    #[inline(always)]
    fn knowing_bf16(self, kernel: impl Fn(Self)) {
        match self.converts_bf16 {
            true => kernel(Self { converts_bf16: true, ..self }),
            false => kernel(Self { converts_bf16: false, ..self }),
        }
    }

    #[inline(always)]
    fn flushes_bf16(self) -> bool {
        self.converts_bf16
    }

    #[inline(always)]
    fn narrow_bf16_fast(self, singles: [__m512i; 2]) -> __m512i {
        if self.converts_bf16 {
            // SAFETY: the instruction was detected.
            unsafe { convert_to_bf16(singles) }
        } else {
            self.narrow_bf16(singles)
        }
    }
}

math! {
    impl Math<f32> for Avx512 {
        type Register = __m512;
        type Mask = __mmask16;
        splat(value) = _mm512_set1_ps(value);
        add(a, b) = _mm512_add_ps(a, b);
        sub(a, b) = _mm512_sub_ps(a, b);
        mul(a, b) = _mm512_mul_ps(a, b);
        div(a, b) = _mm512_div_ps(a, b);
        mul_add(a, b, c) = _mm512_fmadd_ps(a, b, c);
        max(bound, value) = _mm512_max_ps(bound, value);
        min(bound, value) = _mm512_min_ps(bound, value);
        into_exponent(a) = cast(_mm512_slli_epi32::<23>(cast(a)));
        sum(a) = _mm512_reduce_add_ps(a);
        exceeds(a, b) = _mm512_cmp_ps_mask::<_CMP_NLE_UQ>(a, b);
        both(a, b) = a & b;
        select(mask, yes, no) = _mm512_mask_blend_ps(mask, no, yes);
        pack(masks) = _mm512_kunpackw(masks[1].into(), masks[0].into());
        unpack(bits) = [bits as u16, (bits >> 16) as u16];
        picked(bits, picks) = _mm512_test_epi32_mask(_mm512_set1_epi32(bits as i32), cast(picks));
    }
}

math! {
    impl Math<f64> for Avx512 {
        type Register = __m512d;
        type Mask = __mmask8;
        splat(value) = _mm512_set1_pd(value);
        add(a, b) = _mm512_add_pd(a, b);
        sub(a, b) = _mm512_sub_pd(a, b);
        mul(a, b) = _mm512_mul_pd(a, b);
        div(a, b) = _mm512_div_pd(a, b);
        mul_add(a, b, c) = _mm512_fmadd_pd(a, b, c);
        max(bound, value) = _mm512_max_pd(bound, value);
        min(bound, value) = _mm512_min_pd(bound, value);
        into_exponent(a) = cast(_mm512_slli_epi64::<52>(cast(a)));
        sum(a) = _mm512_reduce_add_pd(a);
        exceeds(a, b) = _mm512_cmp_pd_mask::<_CMP_NLE_UQ>(a, b);
        both(a, b) = a & b;
        select(mask, yes, no) = _mm512_mask_blend_pd(mask, no, yes);
        pack(masks) = u16::from_le_bytes(masks).into();
        unpack(bits) = (bits as u16).to_le_bytes();
        picked(bits, picks) = _mm512_test_epi64_mask(_mm512_set1_epi64(bits.into()), cast(picks));
    }
}
