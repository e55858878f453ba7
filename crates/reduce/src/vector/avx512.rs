//! 512-bit registers. In the split order, one has the even elements and the other the odd ones.

use std::arch::x86_64::*;

use super::{Vector, methods};

const ODD_WORDS: __mmask32 = 0xaaaa_aaaa;

// SAFETY: both types are plain bits.
unsafe impl Vector for __m512i {
    type Half = __m256i;

    methods! {
        fn has_nan([a, b]: [Self; 2]) -> bool {
            _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(_mm512_castsi512_ps(a), _mm512_castsi512_ps(b)) != 0
        }

        fn widen_bf16(self) -> [Self; 2] {
            [_mm512_slli_epi32::<16>(self), _mm512_and_si512(self, _mm512_set1_epi32(!0xffff))]
        }

        // The processor's own conversion to bf16 flushes subnormals, so it would give different bits from the rest.
        fn round_bf16([even, odd]: [Self; 2]) -> Self {
            let one = _mm512_set1_epi16(1);
            let kept = _mm512_mask_blend_epi16(ODD_WORDS, _mm512_srli_epi32::<16>(even), odd);
            let dropped = _mm512_mask_blend_epi16(ODD_WORDS, even, _mm512_slli_epi32::<16>(odd));
            // Round up past the midpoint; an odd result tips a tie over it.
            let tipped = _mm512_or_si512(dropped, _mm512_and_si512(kept, one));
            _mm512_mask_add_epi16(kept, _mm512_cmpgt_epu16_mask(tipped, _mm512_set1_epi16(i16::MIN)), kept, one)
        }

        fn split(pair: [Self; 2]) -> [Self; 2] {
            permute(pair, _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30), 1)
        }

        fn join(pair: [Self; 2]) -> [Self; 2] {
            permute(pair, _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23), 8)
        }

        fn widen_f16(half: __m256i) -> Self {
            _mm512_castps_si512(_mm512_cvtph_ps(half))
        }

        fn round_f16(self) -> __m256i {
            _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm512_castsi512_ps(self))
        }

        fn halves(self) -> [__m256i; 2] {
            [_mm512_castsi512_si256(self), _mm512_extracti64x4_epi64::<1>(self)]
        }

        fn extend_bytes(bytes: __m256i) -> Self {
            _mm512_cvtepi8_epi16(bytes)
        }

        fn pack_bytes([low, high]: [Self; 2]) -> __m256i {
            _mm256_set_m128i(_mm512_cvtepi32_epi8(high), _mm512_cvtepi32_epi8(low))
        }
    }
}

/// Takes the pair's lanes at `first`, then those `offset` further on.
#[inline]
#[target_feature(enable = "avx512f")]
fn permute([a, b]: [__m512i; 2], first: __m512i, offset: i32) -> [__m512i; 2] {
    let second = _mm512_add_epi32(first, _mm512_set1_epi32(offset));
    [_mm512_permutex2var_epi32(a, first, b), _mm512_permutex2var_epi32(a, second, b)]
}
