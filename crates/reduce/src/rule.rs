//! The arithmetic of each operation, on one lane. None of it branches, so that it vectorises.

use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::ops::{BitAnd, BitOr, BitXor};

use crate::float::Float;
use crate::format::{BitsOf, Format};

/// The accumulator type of a rule.
pub(crate) type Lane<R> = <<R as Rule>::Format as Format>::Wide;

/// An operation on one format.
pub(crate) trait Rule {
    type Format: Format;
    /// Whether `prepare` or `finish` does anything.
    const USES_FACTORS: bool = false;

    /// Turns a widened input into a running result.
    #[inline(always)]
    fn prepare(input: Lane<Self>, _scale: Lane<Self>) -> Lane<Self> {
        input
    }

    fn combine(a: Lane<Self>, b: Lane<Self>) -> Lane<Self>;

    /// Turns a running result into the value to round.
    #[inline(always)]
    fn finish(result: Lane<Self>, _divisor: NonZeroU32) -> Lane<Self> {
        result
    }
}

pub(crate) trait Arithmetic: Copy {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn over(self, divisor: NonZeroU32) -> Self;
}

macro_rules! arithmetic {
    ($($lane:ty),+: $plus:path, $times:path, |$sum:ident, $divisor:ident| $over:expr) => {$(
        impl Arithmetic for $lane {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }

            #[inline(always)]
            fn over(self, divisor: NonZeroU32) -> Self {
                let $sum = self;
                let $divisor = divisor.get();
                $over
            }
        }
    )+};
}

// Vectors cannot divide integers, but they can divide floats. A quotient that is not whole is further than one part in
// `sum` from the next integer, so a float with more digits than `sum` cannot round up to it.
arithmetic!(i8, u8, i16, u16: Self::wrapping_add, Self::wrapping_mul, |sum, divisor| {
    // SAFETY: the divisor is at least one, so the quotient lies between zero and `sum`.
    unsafe { (f32::from(sum) / divisor as f32).to_int_unchecked() }
});
arithmetic!(i32, u32: Self::wrapping_add, Self::wrapping_mul, |sum, divisor| {
    // SAFETY: as above.
    unsafe { (f64::from(sum) / f64::from(divisor)).to_int_unchecked() }
});
arithmetic!(i64, u64: Self::wrapping_add, Self::wrapping_mul, |sum, divisor| sum / Self::from(divisor));
arithmetic!(f32, f64: std::ops::Add::add, std::ops::Mul::mul, |sum, divisor| sum / divisor as Self);

/// Declares rules that have nothing but `combine`.
macro_rules! plain_rules {
    ($(
        $(#[$doc:meta])*
        $name:ident<F: $bound:path> on $format:ty where [$($lane:tt)*] |$a:ident, $b:ident| $combine:expr;
    )+) => {$(
        $(#[$doc])*
        pub(crate) struct $name<F>(PhantomData<F>);

        impl<F: $bound> Rule for $name<F> where $($lane)* {
            type Format = $format;

            #[inline(always)]
            fn combine($a: Lane<Self>, $b: Lane<Self>) -> Lane<Self> {
                $combine
            }
        }
    )+};
}

plain_rules! {
    Sum<F: Format> on F where [F::Wide: Arithmetic] |a, b| a.plus(b);
    Product<F: Format> on F where [F::Wide: Arithmetic] |a, b| a.times(b);
    /// Nine e5m2 factors can overflow `f32`. The infinity would be taken for an input's, or make NaN of a later zero,
    /// so the running product stops at the largest `f32` instead.
    SaturatingProduct<F: Format<Wide = f32>> on F where [] |a, b| {
        let product = a * b;
        let overflowed = product.is_infinite() & a.is_finite() & b.is_finite();
        f32::from_bits(product.to_bits().wrapping_sub(overflowed.into()))
    };
    Min<F: Format> on F where [F::Wide: Ord] |a, b| a.min(b);
    Max<F: Format> on F where [F::Wide: Ord] |a, b| a.max(b);
    FloatMin<F: Float> on BitsOf<F> where [] |a, b| F::extreme::<false>(a, b);
    FloatMax<F: Float> on BitsOf<F> where [] |a, b| F::extreme::<true>(a, b);
    And<F: Format> on F where [F::Wide: BitAnd<Output = F::Wide>] |a, b| a & b;
    Or<F: Format> on F where [F::Wide: BitOr<Output = F::Wide>] |a, b| a | b;
    Xor<F: Format> on F where [F::Wide: BitXor<Output = F::Wide>] |a, b| a ^ b;
}

pub(crate) struct Average<F>(PhantomData<F>);

impl<F: Format<Wide: Arithmetic>> Rule for Average<F> {
    type Format = F;
    const USES_FACTORS: bool = true;

    #[inline(always)]
    fn combine(a: F::Wide, b: F::Wide) -> F::Wide {
        a.plus(b)
    }

    #[inline(always)]
    fn finish(sum: F::Wide, divisor: NonZeroU32) -> F::Wide {
        sum.over(divisor)
    }
}

pub(crate) struct PremulSum<F>(PhantomData<F>);

impl<F: Format<Wide: Arithmetic>> Rule for PremulSum<F> {
    type Format = F;
    const USES_FACTORS: bool = true;

    #[inline(always)]
    fn prepare(input: F::Wide, scale: F::Wide) -> F::Wide {
        input.times(scale)
    }

    #[inline(always)]
    fn combine(a: F::Wide, b: F::Wide) -> F::Wide {
        a.plus(b)
    }
}
