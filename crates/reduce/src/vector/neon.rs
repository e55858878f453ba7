//! 128-bit Arm registers. They widen and narrow in one instruction, so the split order is the order of memory.

use std::arch::aarch64::*;
use std::mem::transmute;

use super::{Vector, methods};

// SAFETY: both types are plain bits.
unsafe impl Vector for uint32x4_t {
    type Half = uint16x4_t;

    methods! {
        fn has_nan([a, b]: [Self; 2]) -> bool {
            // This maximum propagates NaN.
            vmaxvq_f32(vmaxq_f32(vreinterpretq_f32_u32(a), vreinterpretq_f32_u32(b))).is_nan()
        }

        fn widen_bf16(self) -> [Self; 2] {
            let words = vreinterpretq_u16_u32(self);
            [vshll_n_u16::<16>(vget_low_u16(words)), vshll_high_n_u16::<16>(words)]
        }

        fn round_bf16([low, high]: [Self; 2]) -> Self {
            let low = vreinterpretq_u16_u32(low);
            let high = vreinterpretq_u16_u32(high);
            let dropped = vuzp1q_u16(low, high);
            let kept = vuzp2q_u16(low, high);
            // Round up past the midpoint; an odd result tips a tie over it.
            let tipped = vorrq_u16(dropped, vandq_u16(kept, vdupq_n_u16(1)));
            vreinterpretq_u32_u16(vsubq_u16(kept, vcgtq_u16(tipped, vdupq_n_u16(0x8000))))
        }

        fn split(pair: [Self; 2]) -> [Self; 2] {
            pair
        }

        fn join(pair: [Self; 2]) -> [Self; 2] {
            pair
        }

        // `vreinterpret` for f16 asks for the optional FP16 extension, and would stay a call without it.
        fn widen_f16(half: uint16x4_t) -> Self {
            vreinterpretq_u32_f32(vcvt_f32_f16(transmute::<uint16x4_t, float16x4_t>(half)))
        }

        fn round_f16(self) -> uint16x4_t {
            transmute::<float16x4_t, uint16x4_t>(vcvt_f16_f32(vreinterpretq_f32_u32(self)))
        }

        fn halves(self) -> [uint16x4_t; 2] {
            let words = vreinterpretq_u16_u32(self);
            [vget_low_u16(words), vget_high_u16(words)]
        }

        fn extend_bytes(bytes: uint16x4_t) -> Self {
            vreinterpretq_u32_s16(vmovl_s8(vreinterpret_s8_u16(bytes)))
        }

        fn pack_bytes([low, high]: [Self; 2]) -> uint16x4_t {
            vreinterpret_u16_u8(vmovn_u16(vuzp1q_u16(vreinterpretq_u16_u32(low), vreinterpretq_u16_u32(high))))
        }
    }
}
