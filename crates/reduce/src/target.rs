//! The entry points: the generic loops, compiled for each instruction set.

use crate::format::Format;
use crate::loops::{self, Fold, Pair, Window};
use crate::operands::{Destination, Factors, Source};
use crate::rule::Rule;
use crate::single::Single;

/// The methods need the instruction set, and operands as [`crate::Kernel`] describes them.
pub(crate) trait Target {
    /// Folds the elements from `at` to `end`.
    ///
    /// # Safety
    /// Every operand must be valid for the elements that are named, and the processor must have the instructions in
    /// use.
    unsafe fn fold<R: Rule>(sources: &[Source], destinations: &[Destination], at: usize, end: usize, factors: &Factors);
    /// # Safety
    /// Every operand must be valid for the elements that are named, and the processor must have the instructions in
    /// use.
    unsafe fn pair<R: Rule>(out: *mut u8, a: *const u8, b: *const u8, count: usize);
}

type Unit<R, V> = <<R as Rule>::Format as Format>::Unit<V>;

pub(crate) struct Scalar;

impl Target for Scalar {
    unsafe fn fold<R: Rule>(sources: &[Source], outputs: &[Destination], at: usize, end: usize, factors: &Factors) {
        let job = Fold::<R>::new(sources, outputs, factors);
        // SAFETY: the caller vouches for the operands.
        unsafe {
            let at = job.bulk::<Single<R::Format>>(at, end);
            Window::<R, Single<R::Format>>::fold::<true>(&job, at, end);
        }
    }

    unsafe fn pair<R: Rule>(out: *mut u8, a: *const u8, b: *const u8, count: usize) {
        // SAFETY: the caller vouches for the operands.
        unsafe { Window::<R, Single<R::Format>>::pair(Pair { out, a, b }, 0, count) };
    }
}

/// Declares a target that covers any count with one type of register.
macro_rules! vector_target {
    ($(#[$condition:meta])* $name:ident, $features:literal, $vector:ty) => {
        $(#[$condition])*
        pub(crate) struct $name;

        // Never inlined, so that a wider target can leave its remainders here without a second copy of this code.
        $(#[$condition])*
        impl Target for $name {
            /// # Safety
            /// Every operand must be valid for the elements that are named, and the processor must have the
            /// instructions in use.
            #[inline(never)]
            #[target_feature(enable = $features)]
            unsafe fn fold<R: Rule>(
                sources: &[Source],
                destinations: &[Destination],
                at: usize,
                end: usize,
                factors: &Factors,
            ) {
                let job = Fold::<R>::new(sources, destinations, factors);
                // SAFETY: the caller vouches for the instruction set and the operands.
                unsafe {
                    let at = job.bulk::<Unit<R, $vector>>(at, end);
                    let at = Window::<R, Unit<R, $vector>>::fold::<true>(&job, at, end);
                    let at = Window::<R, Unit<R, $vector>, 4>::fold::<true>(&job, at, end);
                    Window::<R, Unit<R, $vector>, 1>::fold::<true>(&job, at, end);
                }
            }

            /// # Safety
            /// Every operand must be valid for the elements that are named, and the processor must have the
            /// instructions in use.
            #[inline(never)]
            #[target_feature(enable = $features)]
            unsafe fn pair<R: Rule>(out: *mut u8, a: *const u8, b: *const u8, count: usize) {
                // SAFETY: the caller vouches for the instruction set and the operands.
                unsafe { loops::pair::<R, Unit<R, $vector>>(Pair { out, a, b }, count) }
            }
        }
    };
}

vector_target!(
    #[cfg(target_arch = "x86_64")]
    Avx2,
    "avx2,f16c",
    std::arch::x86_64::__m256i
);

vector_target!(
    #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
    Neon,
    "neon",
    std::arch::aarch64::uint32x4_t
);

/// Takes whole bodies, and leaves the rest to [`Avx2`].
#[cfg(target_arch = "x86_64")]
pub(crate) struct Avx512;

#[cfg(target_arch = "x86_64")]
impl Target for Avx512 {
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq")]
    unsafe fn fold<R: Rule>(sources: &[Source], outputs: &[Destination], at: usize, end: usize, factors: &Factors) {
        let job = Fold::<R>::new(sources, outputs, factors);
        // SAFETY: the caller vouches for the operands and the instruction set, which includes AVX2's.
        unsafe {
            let at = job.bulk::<Unit<R, std::arch::x86_64::__m512i>>(at, end);
            if at != end {
                Avx2::fold::<R>(sources, outputs, at, end, factors);
            }
        }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq")]
    unsafe fn pair<R: Rule>(out: *mut u8, a: *const u8, b: *const u8, count: usize) {
        // SAFETY: the caller vouches for the operands and the instruction set, which includes AVX2's.
        unsafe {
            let done =
                Window::<R, loops::Body<Unit<R, std::arch::x86_64::__m512i>>>::pair(Pair { out, a, b }, 0, count);
            let bytes = done * size_of::<<R::Format as Format>::Narrow>();
            Avx2::pair::<R>(out.add(bytes), a.add(bytes), b.add(bytes), count - done);
        }
    }
}
