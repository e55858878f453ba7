//! 256-bit registers. In the split order, one has the even elements and the other the odd ones.

use std::arch::x86_64::*;

use super::{Vector, methods};

// SAFETY: both types are plain bits.
unsafe impl Vector for __m256i {
    type Half = __m128i;

    methods! {
        fn has_nan([a, b]: [Self; 2]) -> bool {
            _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(_mm256_castsi256_ps(a), _mm256_castsi256_ps(b))) != 0
        }

        fn widen_bf16(self) -> [Self; 2] {
            [_mm256_slli_epi32::<16>(self), _mm256_and_si256(self, _mm256_set1_epi32(!0xffff))]
        }

        fn round_bf16([even, odd]: [Self; 2]) -> Self {
            // Gathering the kept and the dropped halves first lets each later instruction round sixteen values.
            let kept = _mm256_blend_epi16::<0xaa>(_mm256_srli_epi32::<16>(even), odd);
            let dropped = _mm256_blend_epi16::<0xaa>(even, _mm256_slli_epi32::<16>(odd));
            // Round up from the midpoint on, after moving an even result's tie just below it.
            let tipped = _mm256_subs_epu16(dropped, _mm256_andnot_si256(kept, _mm256_set1_epi16(1)));
            _mm256_sub_epi16(kept, _mm256_cmpgt_epi16(_mm256_setzero_si256(), tipped))
        }

        fn split([low, high]: [Self; 2]) -> [Self; 2] {
            let a = _mm256_castsi256_ps(_mm256_permute2x128_si256::<0x20>(low, high));
            let b = _mm256_castsi256_ps(_mm256_permute2x128_si256::<0x31>(low, high));
            [_mm256_castps_si256(_mm256_shuffle_ps::<0x88>(a, b)), _mm256_castps_si256(_mm256_shuffle_ps::<0xdd>(a, b))]
        }

        fn join([even, odd]: [Self; 2]) -> [Self; 2] {
            let a = _mm256_unpacklo_epi32(even, odd);
            let b = _mm256_unpackhi_epi32(even, odd);
            [_mm256_permute2x128_si256::<0x20>(a, b), _mm256_permute2x128_si256::<0x31>(a, b)]
        }

        fn widen_f16(half: __m128i) -> Self {
            _mm256_castps_si256(_mm256_cvtph_ps(half))
        }

        fn round_f16(self) -> __m128i {
            _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_castsi256_ps(self))
        }

        fn halves(self) -> [__m128i; 2] {
            [_mm256_castsi256_si128(self), _mm256_extracti128_si256::<1>(self)]
        }

        fn extend_bytes(bytes: __m128i) -> Self {
            _mm256_cvtepi8_epi16(bytes)
        }

        fn pack_bytes([low, high]: [Self; 2]) -> __m128i {
            let [a, b] = _mm256_packus_epi32(low, high).halves();
            _mm_shuffle_epi32::<0b11_01_10_00>(_mm_packus_epi16(a, b))
        }
    }
}
