//! Blocks: runs of neighbouring elements, held wide in registers.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use bytemuck::Pod;

use crate::vector::{Vector, Widen};

/// The accumulators of `COUNT` elements.
///
/// The unsafe methods need the block's instruction set. Nothing here may call a closure that holds an intrinsic: a
/// closure lacks the target features of the function that it is inlined into, so the intrinsic would stay a call.
pub(crate) trait Block: Copy {
    type Lane: Pod;
    /// The narrow elements as they lie in memory. Every bit pattern is valid.
    type Narrow: Copy;
    /// The wide elements as they lie in memory. Every bit pattern is valid.
    type Wide: Copy;
    const COUNT: usize = size_of::<Self::Wide>() / size_of::<Self::Lane>();

    /// # Safety
    /// The processor must have the instructions of the vector type.
    unsafe fn from_narrow(narrow: Self::Narrow) -> Self;
    /// # Safety
    /// The processor must have the instructions of the vector type.
    unsafe fn from_wide(wide: Self::Wide) -> Self;
    /// Rounds. Any NaN must be canonical.
    ///
    /// # Safety
    /// The processor must have the instructions of the vector type.
    unsafe fn to_narrow(self) -> Self::Narrow;
    /// # Safety
    /// The processor must have the instructions of the vector type.
    unsafe fn to_wide(self) -> Self::Wide;

    /// Whether there is a NaN, if finding out is cheaper than replacing it.
    ///
    /// # Safety
    /// The processor must have the instructions of the vector type.
    #[inline(always)]
    unsafe fn has_nan(self) -> Option<bool> {
        None
    }

    fn zip(self, other: Self, f: impl Fn(Self::Lane, Self::Lane) -> Self::Lane + Copy) -> Self;

    #[inline(always)]
    fn map(self, f: impl Fn(Self::Lane) -> Self::Lane + Copy) -> Self {
        self.zip(
            self,
            #[inline(always)]
            move |lane, _| f(lane),
        )
    }
}

/// One register of elements that are their own accumulators.
#[derive(Clone, Copy)]
pub(crate) struct Direct<V, T>(V, PhantomData<T>);

impl<V: Vector, T: Pod> Block for Direct<V, T> {
    type Lane = T;
    type Narrow = V;
    type Wide = V;

    #[inline(always)]
    unsafe fn from_narrow(narrow: V) -> Self {
        Self(narrow, PhantomData)
    }

    #[inline(always)]
    unsafe fn from_wide(wide: V) -> Self {
        Self(wide, PhantomData)
    }

    #[inline(always)]
    unsafe fn to_narrow(self) -> V {
        self.0
    }

    #[inline(always)]
    unsafe fn to_wide(self) -> V {
        self.0
    }

    #[inline(always)]
    fn zip(self, other: Self, f: impl Fn(T, T) -> T + Copy) -> Self {
        Self(self.0.zip(other.0, f), PhantomData)
    }
}

/// Two registers of `f32` that stand for the narrower float `F`.
#[derive(Clone, Copy)]
pub(crate) struct Widened<V, F>([V; 2], PhantomData<F>);

impl<V: Vector, F: Widen> Block for Widened<V, F> {
    type Lane = f32;
    type Narrow = F::Packed<V>;
    type Wide = [V; 2];

    #[inline(always)]
    unsafe fn from_narrow(narrow: F::Packed<V>) -> Self {
        // SAFETY: the caller vouches for the instruction set.
        Self(unsafe { F::widen(narrow) }, PhantomData)
    }

    #[inline(always)]
    unsafe fn from_wide(wide: [V; 2]) -> Self {
        // SAFETY: the caller vouches for the instruction set.
        Self(if F::SPLIT { unsafe { V::split(wide) } } else { wide }, PhantomData)
    }

    #[inline(always)]
    unsafe fn to_narrow(self) -> F::Packed<V> {
        // SAFETY: the caller vouches for the instruction set.
        unsafe { F::round(self.0) }
    }

    #[inline(always)]
    unsafe fn to_wide(self) -> [V; 2] {
        // SAFETY: the caller vouches for the instruction set.
        if F::SPLIT { unsafe { V::join(self.0) } } else { self.0 }
    }

    #[inline(always)]
    unsafe fn has_nan(self) -> Option<bool> {
        // SAFETY: the caller vouches for the instruction set.
        Some(unsafe { V::has_nan(self.0) })
    }

    #[inline(always)]
    fn zip(self, other: Self, f: impl Fn(f32, f32) -> f32 + Copy) -> Self {
        Self([self.0[0].zip(other.0[0], f), self.0[1].zip(other.0[1], f)], PhantomData)
    }
}

/// Two blocks side by side.
#[derive(Clone, Copy)]
pub(crate) struct Twice<B>(B, B);

impl<B: Block> Block for Twice<B> {
    type Lane = B::Lane;
    type Narrow = [B::Narrow; 2];
    type Wide = [B::Wide; 2];

    #[inline(always)]
    unsafe fn from_narrow([first, second]: Self::Narrow) -> Self {
        // SAFETY: the caller vouches for the instruction set.
        unsafe { Self(B::from_narrow(first), B::from_narrow(second)) }
    }

    #[inline(always)]
    unsafe fn from_wide([first, second]: Self::Wide) -> Self {
        // SAFETY: the caller vouches for the instruction set.
        unsafe { Self(B::from_wide(first), B::from_wide(second)) }
    }

    #[inline(always)]
    unsafe fn to_narrow(self) -> Self::Narrow {
        // SAFETY: the caller vouches for the instruction set.
        unsafe { [self.0.to_narrow(), self.1.to_narrow()] }
    }

    #[inline(always)]
    unsafe fn to_wide(self) -> Self::Wide {
        // SAFETY: the caller vouches for the instruction set.
        unsafe { [self.0.to_wide(), self.1.to_wide()] }
    }

    #[inline(always)]
    unsafe fn has_nan(self) -> Option<bool> {
        // SAFETY: the caller vouches for the instruction set.
        unsafe { Some(self.0.has_nan()? | self.1.has_nan()?) }
    }

    #[inline(always)]
    fn zip(self, other: Self, f: impl Fn(B::Lane, B::Lane) -> B::Lane + Copy) -> Self {
        Self(self.0.zip(other.0, f), self.1.zip(other.1, f))
    }
}

/// Reads `bytes` bytes into the start of a `T` that is otherwise zero. With a constant size this is one short load.
///
/// # Safety
///
/// `from` must be readable for `bytes`, which must fit in `T`. Every bit pattern must be a valid `T`.
#[inline(always)]
pub(crate) unsafe fn read_prefix<T>(from: *const u8, bytes: usize) -> T {
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: by the contract above.
    unsafe {
        from.copy_to_nonoverlapping(value.as_mut_ptr().cast(), bytes);
        value.assume_init()
    }
}

/// Writes the first `bytes` bytes of `value`.
///
/// # Safety
///
/// `to` must be writable for `bytes`, which must fit in `T`.
#[inline(always)]
pub(crate) unsafe fn write_prefix<T: Copy>(to: *mut u8, value: T, bytes: usize) {
    // SAFETY: by the contract above.
    unsafe { to.copy_from_nonoverlapping((&raw const value).cast(), bytes) };
}
