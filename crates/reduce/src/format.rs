//! How one element passes between its narrow form, in users' buffers, and its wide form, in an accumulator.

use std::marker::PhantomData;

use bytemuck::{Pod, cast};
use half::{bf16, f16};

use crate::block::{Block, Direct, Widened};
use crate::float::Float;
use crate::fp8::{F8E4M3, F8E5M2};
use crate::vector::Vector;

pub(crate) trait Format {
    type Narrow: Pod;
    type Wide: Pod;
    /// The fewest elements that fill whole registers of type `V`.
    type Unit<V: Vector>: Block<Lane = Self::Wide>;

    fn widen(narrow: Self::Narrow) -> Self::Wide;

    /// The nearest narrow value. A NaN must be canonical already.
    fn round(wide: Self::Wide) -> Self::Narrow;

    /// Replaces any NaN with the one that rounds to the canonical NaN.
    fn canonical(wide: Self::Wide) -> Self::Wide;
}

/// The bits of the float `F`, for operations that choose among their inputs and so need no wider form.
pub(crate) struct BitsOf<F>(PhantomData<F>);

/// The items of a [`Format`] whose two forms are the same.
macro_rules! direct {
    ($lane:ty, |$wide:ident| $canonical:expr) => {
        type Narrow = $lane;
        type Wide = $lane;
        type Unit<V: Vector> = Direct<V, $lane>;

        #[inline(always)]
        fn widen(narrow: $lane) -> $lane {
            narrow
        }

        #[inline(always)]
        fn round(wide: $lane) -> $lane {
            wide
        }

        #[inline(always)]
        fn canonical($wide: $lane) -> $lane {
            $canonical
        }
    };
}

impl<F: Float> Format for BitsOf<F> {
    direct!(F::Bits, |bits| F::canonical_bits(bits));
}

impl Format for f32 {
    direct!(f32, |value| cast(Self::canonical_bits(cast(value))));
}

impl Format for f64 {
    direct!(f64, |value| cast(Self::canonical_bits(cast(value))));
}

macro_rules! integers {
    ($($integer:ty),+) => {$(
        impl Format for $integer {
            direct!($integer, |value| value);
        }
    )+};
}

integers!(i8, u8, i16, u16, i32, u32, i64, u64);

macro_rules! widened {
    ($($float:ty: $widen:ident, $round:ident, $canonical:expr;)+) => {$(
        impl Format for $float {
            type Narrow = Self;
            type Wide = f32;
            type Unit<V: Vector> = Widened<V, Self>;

            #[inline(always)]
            fn widen(narrow: Self) -> f32 {
                narrow.$widen()
            }

            #[inline(always)]
            fn round(wide: f32) -> Self {
                Self::$round(wide)
            }

            #[inline(always)]
            fn canonical(wide: f32) -> f32 {
                $canonical(wide)
            }
        }
    )+};
}

// The `const` conversions are the ones that do not ask what the processor has at every call. Rounding to fp8 makes
// NaN canonical by itself.
widened! {
    f16: to_f32_const, from_f32_const, f32::canonical;
    bf16: to_f32_const, from_f32_const, f32::canonical;
    F8E4M3: to_f32, from_f32, std::convert::identity;
    F8E5M2: to_f32, from_f32, std::convert::identity;
}
