//! Choosing the code for a type, an operation and an instruction set.

use half::{bf16, f16};

use crate::format::{BitsOf, Format};
use crate::fp8::{F8E4M3, F8E5M2};
use crate::isa::Isa;
use crate::located::{self, Ranked};
use crate::operands::{Destination, Factors, Source};
use crate::rule::{self, Lane, Rule};
use crate::target::{self, Target};
use crate::types::{DataType, Operation};

/// Why there is no such kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unsupported {
    /// A bitwise operation was asked of a float.
    #[error("the bitwise operation {operation} needs an integer type, and {data_type} is a floating-point type")]
    BitwiseOnFloat {
        /// The float.
        data_type: DataType,
        /// The operation.
        operation: Operation,
    },
    /// The processor lacks the instruction set.
    #[error("this processor lacks the instruction set {0}; the best that it has is {best}", best = Isa::best())]
    IsaAbsent(Isa),
}

/// The code that reduces one type under one operation.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    fold: unsafe fn(&[Source], &[Destination], usize, usize, &Factors),
    pair: Option<unsafe fn(*mut u8, *const u8, *const u8, usize)>,
    element_size: u8,
    wide_size: u8,
}

impl Kernel {
    /// Looks the kernel up, without allocating.
    pub fn new(data_type: DataType, operation: Operation, isa: Isa) -> Result<Self, Unsupported> {
        let kernel = match isa {
            Isa::Scalar => select::<target::Scalar>(data_type, operation),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 if isa.is_available() => select::<target::Avx2>(data_type, operation),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 if isa.is_available() => select::<target::Avx512>(data_type, operation),
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Isa::Neon if isa.is_available() => select::<target::Neon>(data_type, operation),
            _ => return Err(Unsupported::IsaAbsent(isa)),
        };
        kernel.ok_or(Unsupported::BitwiseOnFloat { data_type, operation })
    }

    /// The bytes in an element of a raw input or a finished result.
    #[inline]
    pub fn element_size(&self) -> usize {
        self.element_size.into()
    }

    /// The bytes in an element of a running result: more than [`Self::element_size`] only where a 16- or 8-bit float
    /// is added or multiplied.
    #[inline]
    pub fn wide_size(&self) -> usize {
        self.wide_size.into()
    }

    /// The bytes of a running result for each byte of an element.
    pub fn widening(&self) -> u32 {
        (self.wide_size() / self.element_size()) as u32
    }

    /// Folds `sources` from left to right, and writes the result to every destination.
    ///
    /// # Safety
    ///
    /// Every source must be readable, and every destination writable, for `count` elements of its width. A destination
    /// may be exactly the same memory as another operand with elements of the same size, but must not otherwise
    /// overlap one. Nothing else may write to any of them, or read a destination, meanwhile.
    ///
    /// # Panics
    ///
    /// If there is no source.
    #[inline]
    pub unsafe fn fold(&self, sources: &[Source], destinations: &[Destination], count: usize, factors: &Factors) {
        // SAFETY: `new` checked the instruction set, and the caller vouches for the operands.
        unsafe { (self.fold)(sources, destinations, 0, count, factors) }
    }

    /// The quickest way to fold two raw inputs into one finished result, with the bits and the safety conditions of
    /// [`Self::fold`]. The operations that need [`Factors`] have none.
    #[inline]
    pub fn pair(&self) -> Option<unsafe fn(out: *mut u8, a: *const u8, b: *const u8, count: usize)> {
        self.pair
    }

    fn of<T: Target, R: Rule>() -> Self {
        Self {
            fold: T::fold::<R>,
            pair: if const { R::USES_FACTORS } { None } else { Some(T::pair::<R>) },
            element_size: size_of::<<R::Format as Format>::Narrow>() as u8,
            wide_size: size_of::<Lane<R>>() as u8,
        }
    }

    fn located<F: Ranked, const GREATEST: bool>() -> Self {
        Self {
            fold: located::fold::<F, GREATEST>,
            pair: Some(located::pair::<F, GREATEST>),
            element_size: located::SIZE as u8,
            wide_size: located::SIZE as u8,
        }
    }
}

/// The kernel, unless the operation is bitwise and the type a float.
fn select<T: Target>(data_type: DataType, operation: Operation) -> Option<Kernel> {
    // Where the sign makes no difference to the bits, a signed type shares the code of the unsigned one.
    macro_rules! integer {
        ($integer:ty, $unsigned:ty) => {
            match operation {
                Operation::Sum => Kernel::of::<T, rule::Sum<$unsigned>>(),
                Operation::Product => Kernel::of::<T, rule::Product<$unsigned>>(),
                Operation::Min => Kernel::of::<T, rule::Min<$integer>>(),
                Operation::Max => Kernel::of::<T, rule::Max<$integer>>(),
                Operation::Average => Kernel::of::<T, rule::Average<$integer>>(),
                Operation::PremulSum => Kernel::of::<T, rule::PremulSum<$unsigned>>(),
                Operation::And => Kernel::of::<T, rule::And<$unsigned>>(),
                Operation::Or => Kernel::of::<T, rule::Or<$unsigned>>(),
                Operation::Xor => Kernel::of::<T, rule::Xor<$unsigned>>(),
                Operation::MinLoc => Kernel::located::<$integer, false>(),
                Operation::MaxLoc => Kernel::located::<$integer, true>(),
            }
        };
    }
    macro_rules! float {
        ($float:ty, $product:ident) => {
            match operation {
                Operation::Sum => Kernel::of::<T, rule::Sum<$float>>(),
                Operation::Product => Kernel::of::<T, rule::$product<$float>>(),
                Operation::Min => Kernel::of::<T, rule::FloatMin<$float>>(),
                Operation::Max => Kernel::of::<T, rule::FloatMax<$float>>(),
                Operation::Average => Kernel::of::<T, rule::Average<$float>>(),
                Operation::PremulSum => Kernel::of::<T, rule::PremulSum<$float>>(),
                Operation::And | Operation::Or | Operation::Xor => return None,
                Operation::MinLoc => Kernel::located::<BitsOf<$float>, false>(),
                Operation::MaxLoc => Kernel::located::<BitsOf<$float>, true>(),
            }
        };
    }
    Some(match data_type {
        DataType::I8 => integer!(i8, u8),
        DataType::U8 => integer!(u8, u8),
        DataType::I16 => integer!(i16, u16),
        DataType::U16 => integer!(u16, u16),
        DataType::I32 => integer!(i32, u32),
        DataType::U32 => integer!(u32, u32),
        DataType::I64 => integer!(i64, u64),
        DataType::U64 => integer!(u64, u64),
        DataType::F16 => float!(f16, Product),
        DataType::Bf16 => float!(bf16, Product),
        DataType::F32 => float!(f32, Product),
        DataType::F64 => float!(f64, Product),
        DataType::F8E4M3 => float!(F8E4M3, SaturatingProduct),
        DataType::F8E5M2 => float!(F8E5M2, SaturatingProduct),
    })
}
