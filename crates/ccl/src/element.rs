//! What buffers hold, and how it is combined.

use tutti_core::{DataType, Operation};

use crate::{F8E4M3, F8E5M2, Located, Result, bf16, f16, invalid};

/// A type that can be reduced: an [`Element`], or one that is [`Located`].
pub trait Reducible: Copy + Default + Send + Sync + 'static + sealed::Typed {}

/// A type that can be sent: an integer of 8 to 64 bits, `f32`, `f64`, [`f16`](struct@f16), [`bf16`], [`F8E4M3`] or
/// [`F8E5M2`]. Any other plain data can travel as bytes.
pub trait Element: Reducible {}

mod sealed {
    /// The runtime reads and writes memory as this says, and all zeros and any bytes that it writes are a valid
    /// value. That is why no other crate can implement it.
    pub trait Typed {
        const DATA_TYPE: super::DataType;
        const LOCATED: bool;

        /// The value as a factor of a pre-multiplied sum.
        fn bits(self) -> u64;
    }
}

macro_rules! elements {
    ($($type:ty = $name:ident, $bits:ty;)+) => {$(
        impl sealed::Typed for $type {
            const DATA_TYPE: DataType = DataType::$name;
            const LOCATED: bool = false;

            fn bits(self) -> u64 {
                bytemuck::cast::<Self, $bits>(self).into()
            }
        }

        impl Reducible for $type {}
        impl Element for $type {}
    )+};
}

elements! {
    i8 = I8, u8;
    u8 = U8, u8;
    i16 = I16, u16;
    u16 = U16, u16;
    i32 = I32, u32;
    u32 = U32, u32;
    i64 = I64, u64;
    u64 = U64, u64;
    f16 = F16, u16;
    bf16 = Bf16, u16;
    f32 = F32, u32;
    f64 = F64, u64;
    F8E4M3 = F8E4M3, u8;
    F8E5M2 = F8E5M2, u8;
}

impl<T: Element> sealed::Typed for Located<T> {
    const DATA_TYPE: DataType = T::DATA_TYPE;
    const LOCATED: bool = true;

    fn bits(self) -> u64 {
        self.value.bits()
    }
}

impl<T: Element> Reducible for Located<T> {}

/// How a reduction combines the ranks' elements. Every rank gets the same bits.
///
/// Integers wrap. Floats of 16 and 8 bits are accumulated in `f32` and rounded once, or across hosts once for each
/// host and once in all. Those of 8 bits saturate.
///
/// ```
/// use tutti_ccl::{Located, Op, Settings};
///
/// tutti_ccl::threads(3, &Settings::load()?, |comm| {
///     let mut best = [Located { value: [0.7, 0.2, 0.4][comm.rank()], location: comm.rank() as u64 }];
///     comm.allreduce_in_place(&mut best, Op::MinLoc)?;
///     assert_eq!(best, [Located { value: 0.2, location: 1 }]);
///     Ok(())
/// })?;
/// # Ok::<(), tutti_ccl::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Op<T> {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The least value, or NaN if any is.
    Min,
    /// The greatest value, or NaN if any is.
    Max,
    /// The sum divided by the number of inputs; toward zero for integers.
    Average,
    /// The sum, after each rank has multiplied its input by its own factor.
    PremulSum(T),
    /// Bitwise and, of integers.
    And,
    /// Bitwise or, of integers.
    Or,
    /// Bitwise exclusive or, of integers.
    Xor,
    /// The [`Located`] element with the least value; of equals, the one with the lowest location.
    MinLoc,
    /// The [`Located`] element with the greatest value; of equals, the one with the lowest location.
    MaxLoc,
}

/// A type and an operation, with the type erased.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arithmetic {
    pub data_type: DataType,
    pub operation: Operation,
    pub scale: u64,
    /// Whether the elements are [`Located`].
    located: bool,
}

impl Arithmetic {
    #[inline]
    pub fn new<T: Reducible>(op: Op<T>) -> Self {
        let operation = match op {
            Op::Sum => Operation::Sum,
            Op::Product => Operation::Product,
            Op::Min => Operation::Min,
            Op::Max => Operation::Max,
            Op::Average => Operation::Average,
            Op::PremulSum(_) => Operation::PremulSum,
            Op::And => Operation::And,
            Op::Or => Operation::Or,
            Op::Xor => Operation::Xor,
            Op::MinLoc => Operation::MinLoc,
            Op::MaxLoc => Operation::MaxLoc,
        };
        let scale = if let Op::PremulSum(factor) = op { factor.bits() } else { 0 };
        Self { data_type: T::DATA_TYPE, operation, scale, located: T::LOCATED }
    }

    /// The bytes in an element. The runtime infers them from the operation, so the two must agree.
    #[inline]
    pub fn element_size(self) -> Result<usize> {
        let Self { data_type, operation, located, .. } = self;
        match (located, matches!(operation, Operation::MinLoc | Operation::MaxLoc)) {
            (false, false) => Ok(data_type.size()),
            (true, true) => Ok(size_of::<Located<u64>>()),
            (false, true) => Err(invalid(format_args!("op {operation} needs Located elements, not plain {data_type}"))),
            (true, false) => {
                Err(invalid(format_args!("op is {operation}, but Located elements need minloc or maxloc")))
            }
        }
    }
}
