//! The codecs that compress floats between hosts.
//!
//! The loops are plain Rust that the compiler vectorises. They give the same bytes on every instruction set.

mod int8;
mod lossless;

use half::{bf16, f16};

use crate::{DataType, Isa};

/// Coded bytes do not make up the elements that they should.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the compressed data is malformed")]
pub struct Malformed;

/// One way to compress elements of one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Codec {
    is_int8: bool,
    data_type: DataType,
    /// Whether the processor has AVX2, and it is to be used.
    uses_avx2: bool,
}

/// Calls a generic function of the codec's module, with the codec's type and instruction set.
macro_rules! dispatch {
    ($codec:expr, $int8:ident $int8_arguments:tt, $lossless:ident $arguments:tt) => {
        match ($codec.is_int8, $codec.data_type, $codec.data_type.size()) {
            (true, DataType::F16, _) => $codec.run(#[inline(always)] || int8::$int8::<f16> $int8_arguments),
            (true, DataType::Bf16, _) => $codec.run(#[inline(always)] || int8::$int8::<bf16> $int8_arguments),
            (true, ..) => $codec.run(#[inline(always)] || int8::$int8::<f32> $int8_arguments),
            (false, _, 1) => $codec.run(#[inline(always)] || lossless::$lossless::<u8> $arguments),
            (false, _, 2) => $codec.run(#[inline(always)] || lossless::$lossless::<u16> $arguments),
            (false, _, 4) => $codec.run(#[inline(always)] || lossless::$lossless::<u32> $arguments),
            (false, ..) => $codec.run(#[inline(always)] || lossless::$lossless::<u64> $arguments),
        }
    };
}

impl Codec {
    /// The codec that keeps every bit. Only floats have one.
    pub fn lossless(data_type: DataType, isa: Isa) -> Option<Self> {
        data_type.is_float().then(|| Self::new(false, data_type, isa))
    }

    /// The codec that keeps a byte of each element, and a scale for each block. Only f16, bf16 and f32 have one.
    pub fn int8(data_type: DataType, isa: Isa) -> Option<Self> {
        matches!(data_type, DataType::F16 | DataType::Bf16 | DataType::F32).then(|| Self::new(true, data_type, isa))
    }

    fn new(is_int8: bool, data_type: DataType, isa: Isa) -> Self {
        Self { is_int8, data_type, uses_avx2: matches!(isa, Isa::Avx2 | Isa::Avx512) && Isa::Avx2.is_available() }
    }

    /// How many elements are coded together. Only the last block of some data may be shorter.
    pub fn block(self) -> usize {
        if self.is_int8 { int8::BLOCK } else { lossless::BLOCK }
    }

    /// The most bytes that `count` elements can take once they are coded. In int8 they always take that many.
    pub fn most_bytes(self, count: usize) -> usize {
        if self.is_int8 { int8::bytes(count) } else { lossless::most_bytes(count, self.data_type.size()) }
    }

    /// Codes the elements in `plain`, and returns how many bytes of `coded` that took.
    ///
    /// In int8, each element of a `residual` is added to its element first. It is then replaced by what the coding
    /// lost of that sum. A block's residual is dropped if the block has become far smaller than the one that left it.
    ///
    /// # Panics
    ///
    /// If `coded` is shorter than [`Self::most_bytes`], or `residual` has too few elements.
    pub fn encode(self, plain: &[u8], residual: Option<&mut [f32]>, coded: &mut [u8]) -> usize {
        dispatch!(self, encode(plain, residual, coded), encode(plain, coded))
    }

    /// Fills `plain` with the elements that `coded` stands for.
    ///
    /// # Errors
    ///
    /// If `coded` does not hold exactly that many.
    pub fn decode(self, coded: &[u8], plain: &mut [u8]) -> Result<(), Malformed> {
        dispatch!(self, decode(coded, plain), decode(coded, plain)).ok_or(Malformed)
    }

    #[inline(always)]
    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        if self.uses_avx2 {
            #[target_feature(enable = "avx2")]
            fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            // SAFETY: `new` has checked that the processor has AVX2.
            return unsafe { with_avx2(work) };
        }
        work()
    }
}
