//! Vector registers. Arithmetic is written lane by lane and left to the compiler; only what changes the width or the
//! order of lanes needs an instruction set's own words.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod neon;

use bytemuck::Pod;
use half::{bf16, f16};

use crate::fp8::Fp8;

/// One register. A pair of them holds as many `f32` as one holds 16-bit floats.
///
/// # Safety
///
/// Every bit pattern must be a valid `Self` and a valid `Half`. Callers of the methods must know that the processor has
/// the register's instruction set.
pub(crate) unsafe trait Vector: Copy {
    /// A register of half the size.
    type Half: Copy;

    /// # Safety
    /// The processor must have the instructions of the vector type.
    unsafe fn has_nan(pair: [Self; 2]) -> bool;

    /// Widens into whichever order of lanes is cheapest, called the *split* order.
    ///
    /// # Safety
    /// The processor must have the instructions of the vector type.
    unsafe fn widen_bf16(self) -> [Self; 2];
    /// Rounds from the split order. Any NaN must be canonical.
    ///
    /// # Safety
    /// The processor must have the instructions of the vector type.
    unsafe fn round_bf16(pair: [Self; 2]) -> Self;
    /// From the order of memory to the split order.
    ///
    /// # Safety
    /// The processor must have the instructions of the vector type.
    unsafe fn split(pair: [Self; 2]) -> [Self; 2];
    /// From the split order to the order of memory.
    ///
    /// # Safety
    /// The processor must have the instructions of the vector type.
    unsafe fn join(pair: [Self; 2]) -> [Self; 2];

    /// # Safety
    /// The processor must have the instructions of the vector type.
    unsafe fn widen_f16(half: Self::Half) -> Self;
    /// # Safety
    /// The processor must have the instructions of the vector type.
    unsafe fn round_f16(self) -> Self::Half;

    /// # Safety
    /// The processor must have the instructions of the vector type.
    unsafe fn halves(self) -> [Self::Half; 2];
    /// Widens bytes to 16 bits with their signs.
    ///
    /// # Safety
    /// The processor must have the instructions of the vector type.
    unsafe fn extend_bytes(bytes: Self::Half) -> Self;
    /// Narrows 32-bit lanes, all below 256, to bytes.
    ///
    /// # Safety
    /// The processor must have the instructions of the vector type.
    unsafe fn pack_bytes(pair: [Self; 2]) -> Self::Half;

    /// Applies `f` to each pair of lanes of type `T`.
    #[inline(always)]
    fn zip<T: Pod>(mut self, other: Self, f: impl Fn(T, T) -> T) -> Self {
        let ours = (&raw mut self).cast::<T>();
        let theirs = (&raw const other).cast::<T>();
        for lane in 0..size_of::<Self>() / size_of::<T>() {
            // SAFETY: the lane is inside both registers, which are aligned for any lane, and all bits are valid.
            unsafe { *ours.add(lane) = f(*ours.add(lane), *theirs.add(lane)) };
        }
        self
    }
}

/// A narrow float's conversions to and from a pair of registers of `f32`.
///
/// Callers of the methods must know that the processor has the instruction set of `V`.
pub(crate) trait Widen: Pod {
    /// The narrow values that fill the pair. Every bit pattern is valid.
    type Packed<V: Vector>: Copy;
    /// Whether the pair is in the split order.
    const SPLIT: bool = false;

    /// # Safety
    /// The processor must have the instructions of the vector type.
    unsafe fn widen<V: Vector>(packed: Self::Packed<V>) -> [V; 2];
    /// # Safety
    /// The processor must have the instructions of the vector type.
    unsafe fn round<V: Vector>(pair: [V; 2]) -> Self::Packed<V>;
}

impl Widen for bf16 {
    type Packed<V: Vector> = V;
    const SPLIT: bool = true;

    #[inline(always)]
    unsafe fn widen<V: Vector>(packed: V) -> [V; 2] {
        // SAFETY: the caller vouches for the instruction set.
        unsafe { packed.widen_bf16() }
    }

    #[inline(always)]
    unsafe fn round<V: Vector>(pair: [V; 2]) -> V {
        // SAFETY: the caller vouches for the instruction set.
        unsafe { V::round_bf16(pair) }
    }
}

impl Widen for f16 {
    type Packed<V: Vector> = [V::Half; 2];

    #[inline(always)]
    unsafe fn widen<V: Vector>([low, high]: [V::Half; 2]) -> [V; 2] {
        // SAFETY: the caller vouches for the instruction set.
        unsafe { [V::widen_f16(low), V::widen_f16(high)] }
    }

    #[inline(always)]
    unsafe fn round<V: Vector>([low, high]: [V; 2]) -> [V::Half; 2] {
        // SAFETY: the caller vouches for the instruction set.
        unsafe { [low.round_f16(), high.round_f16()] }
    }
}

impl<F: Fp8> Widen for F {
    type Packed<V: Vector> = V::Half;

    #[inline(always)]
    unsafe fn widen<V: Vector>(packed: V::Half) -> [V; 2] {
        // SAFETY: the caller vouches for the instruction set.
        let [low, high] = unsafe {
            let bytes = V::extend_bytes(packed);
            f16::widen::<V>(bytes.zip(bytes, |byte, _| F::f16_bits(byte)).halves())
        };
        let scale = |value: f32, _| value * F::F16_FACTOR;
        [low.zip(low, scale), high.zip(high, scale)]
    }

    #[inline(always)]
    unsafe fn round<V: Vector>([low, high]: [V; 2]) -> V::Half {
        // SAFETY: the caller vouches for the instruction set.
        unsafe { V::pack_bytes([low.zip(low, encode::<F>), high.zip(high, encode::<F>)]) }
    }
}

#[inline(always)]
fn encode<F: Fp8>(bits: u32, _: u32) -> u32 {
    F::encode(f32::from_bits(bits))
}

/// Writes the methods of [`Vector`], whose bodies all need the same attribute and have the same reason to be sound.
macro_rules! methods {
    ($(fn $name:ident $arguments:tt -> $result:ty $body:block)+) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        unsafe fn $name $arguments -> $result {
            // SAFETY: the body touches no memory, and the caller vouches for the instruction set.
            unsafe { $body }
        }
    )+};
}
use methods;
