//! The constants of MPItrampoline's ABI. Each is a variable of a pointer's size, whose lower half serves as an `int`.

use std::ffi::c_int;

use tutti_core::DataType::{F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
use tutti_core::Operation::{Max, Min, Product, Sum};

use crate::element::Element::{self, Byte, Complex, Integer, Real};
use crate::element::Op;

pub const COMM_WORLD: usize = 1;
pub const IN_PLACE: usize = 1;
pub const THREAD_MULTIPLE: c_int = 3;

macro_rules! export {
    ($($name:expr => $value:expr),* $(,)?) => {
        $(const _: () = {
            #[unsafe(export_name = $name)]
            static VALUE: isize = $value as isize;
        };)*
    };
}

export! {
    "mpiabi_version_major" => 2,
    "mpiabi_version_minor" => 10,
    "mpiabi_version_patch" => 0,
    // The release of MPIwrapper that has this version of the ABI. It is only ever printed.
    "mpiwrapper_version_major" => 2,
    "mpiwrapper_version_minor" => 11,
    "mpiwrapper_version_patch" => 0,
    "MPIABI_COMM_WORLD" => COMM_WORLD,
    "MPIABI_IN_PLACE" => IN_PLACE,
    "MPIABI_THREAD_MULTIPLE" => THREAD_MULTIPLE,
    // Negative, so that a call refuses them.
    "MPIABI_ANY_SOURCE" => -1,
    "MPIABI_ANY_TAG" => -1,
    "MPIABI_PROC_NULL" => -2,
    "MPIABI_UNDEFINED" => -3,
}

/// Exports handles, and a function from a handle to what it stands for.
macro_rules! handles {
    ($function:ident -> $type:ty { $($name:literal = $handle:literal => $meaning:expr,)* }) => {
        export!($(concat!("MPIABI_", $name) => $handle),*);

        pub fn $function(handle: usize) -> Option<$type> {
            match handle {
                $($handle => Some($meaning),)*
                _ => None,
            }
        }
    };
}

handles! {
    element -> Element {
        "BYTE" = 1 => Byte,
        "INT8_T" = 2 => Integer(I8),
        "UINT8_T" = 3 => Integer(U8),
        "INT16_T" = 4 => Integer(I16),
        "UINT16_T" = 5 => Integer(U16),
        "INT32_T" = 6 => Integer(I32),
        "UINT32_T" = 7 => Integer(U32),
        "INT64_T" = 8 => Integer(I64),
        "UINT64_T" = 9 => Integer(U64),
        "FLOAT" = 10 => Real(F32),
        "DOUBLE" = 11 => Real(F64),
        "C_COMPLEX" = 12 => Complex(F32),
        "C_FLOAT_COMPLEX" = 13 => Complex(F32),
        "C_DOUBLE_COMPLEX" = 14 => Complex(F64),
    }
}

handles! {
    op -> Op {
        "SUM" = 1 => Op::Arithmetic(Sum),
        "PROD" = 2 => Op::Arithmetic(Product),
        "MIN" = 3 => Op::Arithmetic(Min),
        "MAX" = 4 => Op::Arithmetic(Max),
    }
}

macro_rules! zeros {
    ($($name:literal)*) => { export!($(concat!("MPIABI_", $name) => 0),*); };
}

// Zero is right for `MPI_SUCCESS`, the null handles and `MPI_STATUS_IGNORE`. No supported call accepts the others.
zeros! {
    "2DOUBLE_PRECISION" "2INT" "2INTEGER" "2REAL" "AINT" "APPNUM" "ARGVS_NULL" "ARGV_NULL" "BAND" "BOR" "BOTTOM"
    "BSEND_OVERHEAD" "BXOR" "CART" "CHAR" "CHARACTER" "COMBINER_CONTIGUOUS" "COMBINER_DARRAY" "COMBINER_DUP"
    "COMBINER_F90_COMPLEX" "COMBINER_F90_INTEGER" "COMBINER_F90_REAL" "COMBINER_HINDEXED" "COMBINER_HINDEXED_BLOCK"
    "COMBINER_HVECTOR" "COMBINER_INDEXED" "COMBINER_INDEXED_BLOCK" "COMBINER_NAMED" "COMBINER_RESIZED" "COMBINER_STRUCT"
    "COMBINER_SUBARRAY" "COMBINER_VECTOR" "COMM_DUP_FN" "COMM_NULL" "COMM_NULL_COPY_FN" "COMM_NULL_DELETE_FN"
    "COMM_SELF" "COMM_TYPE_SHARED" "COMPLEX" "COMPLEX16" "COMPLEX32" "COMPLEX8" "CONGRUENT" "CONVERSION_FN_NULL" "COUNT"
    "CXX_BOOL" "CXX_DOUBLE_COMPLEX" "CXX_FLOAT_COMPLEX" "CXX_LONG_DOUBLE_COMPLEX" "C_BOOL" "C_LONG_DOUBLE_COMPLEX"
    "DATATYPE_NULL" "DISPLACEMENT_CURRENT" "DISTRIBUTE_BLOCK" "DISTRIBUTE_CYCLIC" "DISTRIBUTE_DFLT_DARG"
    "DISTRIBUTE_NONE" "DIST_GRAPH" "DOUBLE_COMPLEX" "DOUBLE_INT" "DOUBLE_PRECISION" "DUP_FN" "ERRCODES_IGNORE"
    "ERRHANDLER_NULL" "ERRORS_ARE_FATAL" "ERRORS_RETURN" "ERR_ACCESS" "ERR_AMODE" "ERR_ARG" "ERR_ASSERT" "ERR_BAD_FILE"
    "ERR_BASE" "ERR_BUFFER" "ERR_COMM" "ERR_CONVERSION" "ERR_COUNT" "ERR_DIMS" "ERR_DISP" "ERR_DUP_DATAREP" "ERR_FILE"
    "ERR_FILE_EXISTS" "ERR_FILE_IN_USE" "ERR_GROUP" "ERR_INFO" "ERR_INFO_KEY" "ERR_INFO_NOKEY" "ERR_INFO_VALUE"
    "ERR_INTERN" "ERR_IN_STATUS" "ERR_IO" "ERR_KEYVAL" "ERR_LASTCODE" "ERR_LOCKTYPE" "ERR_NAME" "ERR_NOT_SAME"
    "ERR_NO_MEM" "ERR_NO_SPACE" "ERR_NO_SUCH_FILE" "ERR_OP" "ERR_OTHER" "ERR_PENDING" "ERR_PORT" "ERR_QUOTA" "ERR_RANK"
    "ERR_READ_ONLY" "ERR_REQUEST" "ERR_RMA_ATTACH" "ERR_RMA_CONFLICT" "ERR_RMA_FLAVOR" "ERR_RMA_RANGE" "ERR_RMA_SHARED"
    "ERR_RMA_SYNC" "ERR_ROOT" "ERR_SERVICE" "ERR_SIZE" "ERR_SPAWN" "ERR_TAG" "ERR_TOPOLOGY" "ERR_TRUNCATE" "ERR_TYPE"
    "ERR_UNKNOWN" "ERR_UNSUPPORTED_DATAREP" "ERR_UNSUPPORTED_OPERATION" "ERR_WIN" "FILE_NULL" "FLOAT_INT"
    "F_STATUSES_IGNORE" "F_STATUS_IGNORE" "GRAPH" "GROUP_EMPTY" "GROUP_NULL" "HOST" "IDENT" "INFO_ENV" "INFO_NULL" "INT"
    "INTEGER" "INTEGER1" "INTEGER2" "INTEGER4" "INTEGER8" "IO" "KEYVAL_INVALID" "LAND" "LASTUSEDCODE" "LOCK_EXCLUSIVE"
    "LOCK_SHARED" "LOGICAL" "LONG" "LONG_DOUBLE" "LONG_DOUBLE_INT" "LONG_INT" "LONG_LONG" "LONG_LONG_INT" "LOR" "LXOR"
    "MAXLOC" "MESSAGE_NO_PROC" "MESSAGE_NULL" "MINLOC" "MODE_APPEND" "MODE_CREATE" "MODE_DELETE_ON_CLOSE" "MODE_EXCL"
    "MODE_NOCHECK" "MODE_NOPRECEDE" "MODE_NOPUT" "MODE_NOSTORE" "MODE_NOSUCCEED" "MODE_RDONLY" "MODE_RDWR"
    "MODE_SEQUENTIAL" "MODE_UNIQUE_OPEN" "MODE_WRONLY" "NO_OP" "NULL_COPY_FN" "NULL_DELETE_FN" "OFFSET" "OP_NULL"
    "ORDER_C" "ORDER_FORTRAN" "PACKED" "REAL" "REAL16" "REAL4" "REAL8" "REPLACE" "REQUEST_NULL" "ROOT" "SEEK_CUR"
    "SEEK_END" "SEEK_SET" "SHORT" "SHORT_INT" "SIGNED_CHAR" "SIMILAR" "STATUSES_IGNORE" "STATUS_IGNORE" "SUCCESS"
    "TAG_UB" "THREAD_FUNNELED" "THREAD_SERIALIZED" "THREAD_SINGLE" "TYPECLASS_COMPLEX" "TYPECLASS_INTEGER"
    "TYPECLASS_REAL" "TYPE_DUP_FN" "TYPE_NULL_COPY_FN" "TYPE_NULL_DELETE_FN" "UNEQUAL" "UNIVERSE_SIZE" "UNSIGNED"
    "UNSIGNED_CHAR" "UNSIGNED_LONG" "UNSIGNED_LONG_LONG" "UNSIGNED_SHORT" "UNWEIGHTED" "WCHAR" "WEIGHTS_EMPTY"
    "WIN_BASE" "WIN_CREATE_FLAVOR" "WIN_DISP_UNIT" "WIN_DUP_FN" "WIN_FLAVOR_ALLOCATE" "WIN_FLAVOR_CREATE"
    "WIN_FLAVOR_DYNAMIC" "WIN_FLAVOR_SHARED" "WIN_MODEL" "WIN_NULL" "WIN_NULL_COPY_FN" "WIN_NULL_DELETE_FN"
    "WIN_SEPARATE" "WIN_SIZE" "WIN_UNIFIED" "WTIME_IS_GLOBAL"
}

#[unsafe(no_mangle)]
extern "C" fn mpiwrapper_export_fortran_constants_() {}

/// No kind of GPU memory is accepted.
macro_rules! without_support {
    ($($name:ident)*) => {
        $(#[unsafe(no_mangle)]
        extern "C" fn $name() -> c_int {
            0
        })*
    };
}

without_support!(MPIXABI_Query_cuda_support MPIXABI_Query_hip_support MPIXABI_Query_ze_support);
