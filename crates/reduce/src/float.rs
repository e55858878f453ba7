//! Floats seen as signed integers, which is enough to order them and to recognise NaN without widening.

use std::ops::{BitAnd, Not};

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use crate::fp8::{F8E4M3, F8E5M2, Fp8};

pub(crate) trait Float: Pod {
    type Bits: Pod + Ord + Into<i64> + BitAnd<Output = Self::Bits> + Not<Output = Self::Bits>;
    /// The one NaN that finished results hold.
    const CANONICAL_NAN: Self::Bits;

    fn is_nan(bits: Self::Bits) -> bool;

    #[inline(always)]
    fn canonical_bits(bits: Self::Bits) -> Self::Bits {
        if Self::is_nan(bits) { Self::CANONICAL_NAN } else { bits }
    }

    /// The greater or the lesser of two values, with -0 below +0; some NaN if either is one.
    #[inline(always)]
    fn extreme<const GREATEST: bool>(a: Self::Bits, b: Self::Bits) -> Self::Bits {
        let zero = Self::Bits::zeroed();
        // Floats order as their bits do, except that two negative ones order the other way round.
        let a_is_less = (a < b) != (a & b < zero);
        let winner = if a_is_less == GREATEST { b } else { a };
        // All ones is a NaN in every format, and is what a vector comparison yields anyway.
        if Self::is_nan(a) | Self::is_nan(b) { !zero } else { winner }
    }
}

macro_rules! floats {
    ($($float:ty: $bits:ty, $nan:expr, |$value:ident| $is_nan:expr;)+) => {$(
        impl Float for $float {
            type Bits = $bits;
            const CANONICAL_NAN: $bits = $nan;

            #[inline(always)]
            fn is_nan($value: $bits) -> bool {
                $is_nan
            }
        }
    )+};
}

floats! {
    F8E4M3: i8, F8E4M3::NAN_BITS.cast_signed(), |bits| bits & i8::MAX == i8::MAX;
    F8E5M2: i8, F8E5M2::NAN_BITS.cast_signed(), |bits| bits & i8::MAX > 0x7c;
    f16: i16, 0x7e00, |bits| bits & i16::MAX > 0x7c00;
    bf16: i16, 0x7fc0, |bits| bits & i16::MAX > 0x7f80;
    f32: i32, 0x7fc0 << 16, |bits| f32::from_bits(bits.cast_unsigned()).is_nan();
    f64: i64, 0x7ff8 << 48, |bits| f64::from_bits(bits.cast_unsigned()).is_nan();
}
