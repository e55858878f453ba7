//! Minimum and maximum with location. An element is two unlike words, so one scalar loop serves every instruction set.

use bytemuck::Pod;

use crate::float::Float;
use crate::format::{BitsOf, Format};
use crate::operands::{Destination, Factors, Source};

/// The element of [`MinLoc`](crate::Operation::MinLoc) and [`MaxLoc`](crate::Operation::MaxLoc): 16 bytes for every
/// element type. Reductions ignore the padding of their inputs and zero that of their results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Located<T> {
    /// What is compared.
    pub value: T,
    /// Where the value came from, in any numbering. The lowest breaks a tie, also among NaNs.
    pub location: u64,
}

pub(crate) const SIZE: usize = size_of::<Located<u64>>();
const LOCATION: usize = std::mem::offset_of!(Located<u64>, location);

/// A format whose values can be ranked.
pub(crate) trait Ranked: Format {
    /// A number that is lower for a value that wins, and equal for values that tie.
    fn rank<const GREATEST: bool>(value: Self::Wide) -> i64;
}

macro_rules! ranked_integers {
    ($($integer:ty),+) => {$(
        impl Ranked for $integer {
            #[inline(always)]
            fn rank<const GREATEST: bool>(value: Self) -> i64 {
                let ascending = (value.abs_diff(Self::MIN) as i64) ^ i64::MIN;
                if GREATEST { !ascending } else { ascending }
            }
        }
    )+};
}

ranked_integers!(i8, u8, i16, u16, i32, u32, i64, u64);

impl<F: Float> Ranked for BitsOf<F> {
    #[inline(always)]
    fn rank<const GREATEST: bool>(bits: F::Bits) -> i64 {
        let signed: i64 = bits.into();
        // Flipping a negative value's magnitude makes the bits ascend with the value. Only NaNs reach either end.
        let ascending = if signed < 0 { signed ^ i64::MAX } else { signed };
        if F::is_nan(bits) { i64::MIN } else { i64::rank::<GREATEST>(ascending) }
    }
}

/// # Safety
/// `data` must be valid for element `at`.
#[inline(always)]
unsafe fn load<T: Pod>(data: *const u8, at: usize) -> Located<T> {
    // SAFETY: the caller vouches for the element. Its padding, which may be uninitialised, is not read.
    unsafe {
        let element = data.add(at * SIZE);
        let location = element.add(LOCATION).cast::<u64>().read_unaligned();
        Located { value: element.cast::<T>().read_unaligned(), location }
    }
}

/// # Safety
///
/// The operands must be as [`crate::Kernel::fold`] describes them, for `end` elements.
#[inline]
pub(crate) unsafe fn fold<F: Ranked, const GREATEST: bool>(
    sources: &[Source],
    destinations: &[Destination],
    at: usize,
    end: usize,
    _: &Factors,
) {
    let (first, rest) = sources.split_first().expect("a fold needs a source");
    let order = |element: Located<F::Wide>| {
        i128::from(F::rank::<GREATEST>(element.value)) << u64::BITS | i128::from(element.location)
    };
    for at in at..end {
        // SAFETY: the caller vouches for every element before `end`.
        let mut best = unsafe { load(first.data, at) };
        for source in rest {
            // SAFETY: as above.
            let next = unsafe { load(source.data, at) };
            best = std::hint::select_unpredictable(order(next) < order(best), next, best);
        }
        let mut padded = [0; LOCATION];
        padded[..size_of::<F::Wide>()].copy_from_slice(bytemuck::bytes_of(&F::canonical(best.value)));
        let words = [padded, best.location.to_ne_bytes()];
        for destination in destinations {
            // SAFETY: as above.
            unsafe { destination.data.add(at * SIZE).cast::<[[u8; LOCATION]; 2]>().write_unaligned(words) };
        }
    }
}

/// # Safety
///
/// The operands must be as [`crate::Kernel::pair`] describes them.
pub(crate) unsafe fn pair<F: Ranked, const GREATEST: bool>(out: *mut u8, a: *const u8, b: *const u8, count: usize) {
    let sources = [a, b].map(|data| Source { data, wide: false });
    // SAFETY: the caller vouches for the operands.
    unsafe { fold::<F, GREATEST>(&sources, &[Destination { data: out, wide: false }], 0, count, &Factors::default()) }
}
