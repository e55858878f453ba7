//! The two 8-bit floats. Their conversions have no branches, so the same code serves one value and a vector's lanes.

use std::fmt;
use std::hint::select_unpredictable;

use bytemuck::{Pod, Zeroable};
use half::f16;

const SIGN: u32 = 0x80;
const F32_MANTISSA_BITS: u32 = f32::MANTISSA_DIGITS - 1;
const F32_EXPONENT: u32 = f32::INFINITY.to_bits();

/// The layout of an 8-bit float.
pub(crate) trait Fp8: Pod {
    const MANTISSA_BITS: u32;
    const LEAST_NORMAL: f32;
    const LARGEST: f32;
    /// What an infinite `f32` becomes, without its sign.
    const FROM_INFINITY: u8;
    const NAN_BITS: u8;
    /// The value, divided by that of [`Self::f16_bits`].
    const F16_FACTOR: f32;

    /// Moves the fields of a sign-extended byte to their places in an `f16`, which processors can widen.
    fn f16_bits(byte: i16) -> i16;

    /// The bits of the nearest value, in the low byte. Nothing wraps, but overflow checks would stop vectorisation.
    #[inline(always)]
    fn encode(value: f32) -> u32 {
        let dropped = F32_MANTISSA_BITS - Self::MANTISSA_BITS;
        let least = Self::LEAST_NORMAL.to_bits();
        let magnitude = value.abs().to_bits().min(Self::LARGEST.to_bits());
        let binade = (magnitude & F32_EXPONENT).max(least);
        // The last place of `anchor` is worth one step of this binade, so the addition rounds to a whole number of
        // steps. That number includes the leading one, which carries into the exponent field as it should.
        let anchor = binade.wrapping_add(dropped << F32_MANTISSA_BITS);
        let steps = (f32::from_bits(magnitude) + f32::from_bits(anchor)).to_bits().wrapping_sub(anchor);
        let finite = steps.wrapping_add(binade.wrapping_sub(least) >> dropped);
        let unsigned = select_unpredictable(value.is_infinite(), Self::FROM_INFINITY.into(), finite);
        let sign = value.to_bits() >> 24 & SIGN;
        select_unpredictable(value.is_nan(), Self::NAN_BITS.into(), unsigned | sign)
    }
}

impl Fp8 for F8E4M3 {
    const MANTISSA_BITS: u32 = 3;
    const LEAST_NORMAL: f32 = 1.0 / 64.0;
    const LARGEST: f32 = 448.0;
    const FROM_INFINITY: u8 = 0x7e;
    const NAN_BITS: u8 = 0x7f;
    const F16_FACTOR: f32 = 256.0;

    #[inline(always)]
    fn f16_bits(byte: i16) -> i16 {
        const TOP_OF_EXPONENT: i16 = 0x4000;
        let moved = (byte << 7) & !TOP_OF_EXPONENT;
        // Only NaN, being all ones, carries this far; the carry completes an `f16` NaN's exponent.
        moved | (moved.wrapping_add(1 << 7) & TOP_OF_EXPONENT)
    }
}

impl Fp8 for F8E5M2 {
    const MANTISSA_BITS: u32 = 2;
    const LEAST_NORMAL: f32 = 1.0 / 16384.0;
    const LARGEST: f32 = 57344.0;
    const FROM_INFINITY: u8 = 0x7c;
    const NAN_BITS: u8 = 0x7e;
    const F16_FACTOR: f32 = 1.0;

    #[inline(always)]
    fn f16_bits(byte: i16) -> i16 {
        byte << 8
    }
}

macro_rules! fp8 {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        ///
        /// It compares as floats do: NaN equals nothing, and the two zeros are equal.
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        pub struct $name(u8);

        // SAFETY: a transparent wrapper of a byte, with no invalid values.
        unsafe impl Zeroable for $name {}
        // SAFETY: as above.
        unsafe impl Pod for $name {}

        impl $name {
            /// The nearest value, with ties to even. A finite value that is too large gives the largest finite one.
            #[inline]
            pub fn from_f32(value: f32) -> Self {
                Self(Self::encode(value) as u8)
            }

            /// The same value, exactly.
            #[inline]
            pub fn to_f32(self) -> f32 {
                let bits = Self::f16_bits(self.0.cast_signed().into());
                f16::from_bits(bits.cast_unsigned()).to_f32_const() * Self::F16_FACTOR
            }

            /// The value with these bits.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The bits of this value.
            pub const fn to_bits(self) -> u8 {
                self.0
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), formatter)
            }
        }
    };
}

fp8! {
    /// A float with 4 exponent and 3 mantissa bits, in the "fn" variant: it reaches ±448, and has NaN but no
    /// infinities. An infinite `f32` converts to ±448.
    F8E4M3
}

fp8! {
    /// A float with 5 exponent and 2 mantissa bits. It reaches ±57344, and has NaN and infinities.
    F8E5M2
}
