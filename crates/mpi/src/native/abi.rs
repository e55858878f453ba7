//! The three binary interfaces that MPIs have, and the values of the constants in each.

use std::ffi::c_int;

use tutti_core::DataType::{F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
use tutti_core::Operation::{And, Max, MaxLoc, Min, MinLoc, Or, Product, Sum, Xor};

use crate::element::Element::{self, Byte, Character, Complex, Integer, Logical, Pair, Real};
use crate::element::Op;

/// Any argument of an MPI function. On x86-64 and AArch64 Linux each one fills a register or a stack slot of this size,
/// and the upper half of an `int` is undefined.
pub type Word = usize;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Abi {
    /// Also Intel MPI, MVAPICH and Cray MPICH. A handle is an `int`.
    Mpich,
    /// A handle is the address of a variable.
    OpenMpi,
    /// That of MPI 5. A handle has the size of a pointer.
    Standard,
}

/// A predefined handle: its variable in Open MPI without `ompi_mpi_`, its value in MPICH, and the standard's value.
#[derive(Clone, Copy)]
pub struct Name(pub &'static str, pub Word, pub Word);

pub const COMM_NULL: Name = Name("comm_null", 0x0400_0000, 0x100);
pub const COMM_WORLD: Name = Name("comm_world", 0x4400_0000, 0x101);
pub const COMM_SELF: Name = Name("comm_self", 0x4400_0001, 0x102);
pub const DATATYPE_NULL: Name = Name("datatype_null", 0x0c00_0000, 0x200);
pub const BYTE: Name = Name("byte", 0x4c00_010d, 0x247);
pub const INT64: Name = Name("int64_t", 0x4c00_083a, 0x258);
pub const MAX: Name = Name("op_max", 0x5800_0001, 0x023);

/// The datatypes that Tutti can reduce, and the most common of the others.
pub const DATATYPES: &[(Name, Element)] = &[
    (Name("char", 0x4c00_0101, 0x243), Character),
    (Name("packed", 0x4c00_010f, 0x207), Character),
    (Name("byte", 0x4c00_010d, 0x247), Byte),
    (Name("signed_char", 0x4c00_0118, 0x244), Integer(I8)),
    (Name("unsigned_char", 0x4c00_0102, 0x245), Integer(U8)),
    (Name("short", 0x4c00_0203, 0x208), Integer(I16)),
    (Name("unsigned_short", 0x4c00_0204, 0x20c), Integer(U16)),
    (Name("int", 0x4c00_0405, 0x209), Integer(I32)),
    (Name("unsigned", 0x4c00_0406, 0x20d), Integer(U32)),
    (Name("long", 0x4c00_0807, 0x20a), Integer(I64)),
    (Name("unsigned_long", 0x4c00_0808, 0x20e), Integer(U64)),
    (Name("long_long_int", 0x4c00_0809, 0x20b), Integer(I64)),
    (Name("unsigned_long_long", 0x4c00_0819, 0x20f), Integer(U64)),
    (Name("int8_t", 0x4c00_0137, 0x240), Integer(I8)),
    (Name("uint8_t", 0x4c00_013b, 0x241), Integer(U8)),
    (Name("int16_t", 0x4c00_0238, 0x248), Integer(I16)),
    (Name("uint16_t", 0x4c00_023c, 0x249), Integer(U16)),
    (Name("int32_t", 0x4c00_0439, 0x250), Integer(I32)),
    (Name("uint32_t", 0x4c00_043d, 0x251), Integer(U32)),
    (Name("int64_t", 0x4c00_083a, 0x258), Integer(I64)),
    (Name("uint64_t", 0x4c00_083e, 0x259), Integer(U64)),
    (Name("aint", 0x4c00_0843, 0x201), Integer(I64)),
    (Name("offset", 0x4c00_0844, 0x203), Integer(I64)),
    (Name("count", 0x4c00_0845, 0x202), Integer(I64)),
    (Name("integer", 0x4c00_041b, 0x219), Integer(I32)),
    (Name("integer1", 0x4c00_012d, 0x2c1), Integer(I8)),
    (Name("integer2", 0x4c00_022f, 0x2c9), Integer(I16)),
    (Name("integer4", 0x4c00_0430, 0x2d1), Integer(I32)),
    (Name("integer8", 0x4c00_0831, 0x2d9), Integer(I64)),
    (Name("float", 0x4c00_040a, 0x210), Real(F32)),
    (Name("double", 0x4c00_080b, 0x214), Real(F64)),
    (Name("real", 0x4c00_041c, 0x21a), Real(F32)),
    (Name("real4", 0x4c00_0427, 0x2d2), Real(F32)),
    (Name("real8", 0x4c00_0829, 0x2da), Real(F64)),
    (Name("dblprec", 0x4c00_081f, 0x21c), Real(F64)),
    (Name("c_float_complex", 0x4c00_0840, 0x212), Complex(F32)),
    (Name("c_double_complex", 0x4c00_1041, 0x216), Complex(F64)),
    (Name("cxx_cplex", 0x4c00_0834, 0x213), Complex(F32)),
    (Name("cxx_dblcplex", 0x4c00_1035, 0x217), Complex(F64)),
    (Name("cplex", 0x4c00_081e, 0x21b), Complex(F32)),
    (Name("dblcplex", 0x4c00_1022, 0x21d), Complex(F64)),
    (Name("complex8", 0x4c00_0828, 0x2db), Complex(F32)),
    (Name("complex16", 0x4c00_102a, 0x2e3), Complex(F64)),
    (Name("c_bool", 0x4c00_013f, 0x238), Logical(U8)),
    (Name("cxx_bool", 0x4c00_0133, 0x239), Logical(U8)),
    (Name("logical", 0x4c00_041d, 0x218), Logical(U32)),
    (Name("short_int", 0x8c00_0003, 0x22c), Pair(I16, I32)),
    (Name("2int", 0x4c00_0816, 0x22b), Pair(I32, I32)),
    (Name("long_int", 0x8c00_0002, 0x22a), Pair(I64, I32)),
    (Name("float_int", 0x8c00_0000, 0x228), Pair(F32, I32)),
    (Name("double_int", 0x8c00_0001, 0x229), Pair(F64, I32)),
    (Name("2integer", 0x4c00_0820, 0x232), Pair(I32, I32)),
    (Name("2real", 0x4c00_0821, 0x230), Pair(F32, F32)),
    (Name("2dblprec", 0x4c00_1023, 0x231), Pair(F64, F64)),
];

pub const OPERATIONS: &[(Name, Op)] = &[
    (Name("op_max", 0x5800_0001, 0x023), Op::Arithmetic(Max)),
    (Name("op_min", 0x5800_0002, 0x022), Op::Arithmetic(Min)),
    (Name("op_sum", 0x5800_0003, 0x021), Op::Arithmetic(Sum)),
    (Name("op_prod", 0x5800_0004, 0x024), Op::Arithmetic(Product)),
    (Name("op_land", 0x5800_0005, 0x030), Op::Logical(And)),
    (Name("op_band", 0x5800_0006, 0x028), Op::Bitwise(And)),
    (Name("op_lor", 0x5800_0007, 0x031), Op::Logical(Or)),
    (Name("op_bor", 0x5800_0008, 0x029), Op::Bitwise(Or)),
    (Name("op_lxor", 0x5800_0009, 0x032), Op::Logical(Xor)),
    (Name("op_bxor", 0x5800_000a, 0x02a), Op::Bitwise(Xor)),
    (Name("op_minloc", 0x5800_000b, 0x038), Op::WithLocation(MinLoc)),
    (Name("op_maxloc", 0x5800_000c, 0x039), Op::WithLocation(MaxLoc)),
];

impl Abi {
    /// The handle that an argument holds.
    #[inline]
    pub fn handle(self, argument: Word) -> Word {
        if self == Self::Mpich { argument as u32 as Word } else { argument }
    }

    /// # Safety
    /// `array` must have more than `index` handles.
    pub unsafe fn handle_at(self, array: Word, index: usize) -> Word {
        // SAFETY: passed on from the caller.
        unsafe {
            if self == Self::Mpich {
                *(array as *const u32).add(index) as Word
            } else {
                *(array as *const Word).add(index)
            }
        }
    }

    /// `MPI_IN_PLACE`.
    #[inline]
    pub fn in_place(self) -> Word {
        if self == Self::Mpich { Word::MAX } else { 1 }
    }

    /// `MPI_ROOT`.
    pub fn root(self) -> c_int {
        if self == Self::Mpich { -3 } else { -4 }
    }

    /// `MPI_STATUS_IGNORE`.
    pub fn status_ignore(self) -> Word {
        (self == Self::Mpich).into()
    }

    /// `MPI_ERR_OTHER`.
    pub fn other_error(self) -> c_int {
        if self == Self::Mpich { 15 } else { 16 }
    }

    /// `MPI_MAX_ERROR_STRING`.
    pub fn longest_error_string(self) -> usize {
        if self == Self::OpenMpi { 256 } else { 512 }
    }

    /// `MPI_COMBINER_NAMED`, which `MPI_COMBINER_DUP` and `MPI_COMBINER_CONTIGUOUS` follow.
    pub fn combiner_named(self) -> c_int {
        match self {
            Self::Mpich => 1,
            Self::OpenMpi => 0,
            Self::Standard => 101,
        }
    }
}
