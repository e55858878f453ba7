//! The block of one element, for the ends of a buffer and for processors without vector instructions.

use crate::block::Block;
use crate::format::Format;

/// One element, converted without vector instructions.
pub(crate) struct Single<F: Format>(F::Wide);

impl<F: Format> Copy for Single<F> {}

impl<F: Format> Clone for Single<F> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<F: Format> Block for Single<F> {
    type Lane = F::Wide;
    type Narrow = F::Narrow;
    type Wide = F::Wide;

    #[inline(always)]
    unsafe fn from_narrow(narrow: F::Narrow) -> Self {
        Self(F::widen(narrow))
    }

    #[inline(always)]
    unsafe fn from_wide(wide: F::Wide) -> Self {
        Self(wide)
    }

    #[inline(always)]
    unsafe fn to_narrow(self) -> F::Narrow {
        F::round(self.0)
    }

    #[inline(always)]
    unsafe fn to_wide(self) -> F::Wide {
        self.0
    }

    #[inline(always)]
    fn zip(self, other: Self, f: impl Fn(F::Wide, F::Wide) -> F::Wide + Copy) -> Self {
        Self(f(self.0, other.0))
    }
}
