//! NCCL's numbers for types and operations, and the operations that a program creates.

use crate::registered::{Factor, Scalar};
use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};

use tutti_core::{DataType, Error, Operation};
use tutti_cuda::MemoryKind;

use crate::gpu::memory_kind;
use crate::handle::Handle;
use crate::result::{Code, Out, Result, answer, export, invalid, lock, required};

const TYPES: [DataType; 12] = {
    use DataType::*;
    [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8E4M3, F8E5M2]
};

const BUILT_IN: [Operation; 5] =
    [Operation::Sum, Operation::Product, Operation::Max, Operation::Min, Operation::Average];

#[inline(always)]
pub fn data_type(code: c_int) -> Result<DataType> {
    TYPES.get(code as usize).copied().ok_or_else(|| unknown_type(code))
}

#[cold]
fn unknown_type(code: c_int) -> Error {
    invalid(format_args!("datatype is {code}, which is no ncclDataType_t"))
}

#[inline(always)]
pub fn operation(code: c_int, data_type: DataType, comm: Option<Handle>) -> Result<(Operation, Factor)> {
    match BUILT_IN.get(code as usize) {
        Some(&operation) => Ok((operation, Factor::Bits(0))),
        None => Ok((Operation::PremulSum, factor(code, data_type, comm)?)),
    }
}

/// Ordinary host memory is read now, since a GPU could not.
#[inline(never)]
fn factor(code: c_int, data_type: DataType, comm: Option<Handle>) -> Result<Factor> {
    let scalar = lock(&Handle::share(comm)?.scalars.0).get(&code).copied().ok_or_else(|| unknown_operation(code))?;
    if scalar.data_type != data_type {
        return Err(invalid(format_args!("op was created for {}, but datatype is {data_type}", scalar.data_type)));
    }
    let Factor::At(address) = scalar.factor else { return Ok(scalar.factor) };
    let pointer = std::ptr::with_exposed_provenance(address);
    Ok(match memory_kind(pointer)? {
        // SAFETY: the program keeps such a scalar valid for as long as it uses the operation.
        MemoryKind::Pageable => Factor::Bits(unsafe { read(pointer, data_type) }),
        _ => scalar.factor,
    })
}

fn unknown_operation(code: c_int) -> Error {
    invalid(format_args!("op is {code}, which is neither built in nor created on this communicator"))
}

/// # Safety
/// `scalar` points to an element of `data_type`, aligned or not.
unsafe fn read(scalar: *const u8, data_type: DataType) -> u64 {
    // SAFETY: exactly the element's bytes are read.
    unsafe {
        match data_type.size() {
            1 => scalar.read().into(),
            2 => scalar.cast::<u16>().read_unaligned().into(),
            4 => scalar.cast::<u32>().read_unaligned().into(),
            _ => scalar.cast::<u64>().read_unaligned(),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRedOpCreatePreMulSum(
    op: Out<'_, c_int>,
    scalar: Option<NonNull<u8>>,
    datatype: c_int,
    residence: c_int,
    comm: Option<Handle>,
) -> Code {
    /// Counting across communicators is what exposes an operation that is used on the wrong one.
    static CREATED: AtomicU32 = AtomicU32::new(0);
    const FIRST: c_int = BUILT_IN.len() as c_int;

    answer(op, "op", || {
        let comm = Handle::share(comm)?;
        let data_type = data_type(datatype)?;
        let scalar = required(scalar, "scalar")?;
        let factor = match residence {
            0 => Factor::At(scalar.as_ptr().expose_provenance()),
            1 if matches!(memory_kind(scalar.as_ptr())?, MemoryKind::Device(_)) => {
                return Err(invalid(format_args!("scalar is device memory, but residence is ncclScalarHostImmediate")));
            }
            // SAFETY: the scalar is an element of the type given with it.
            1 => Factor::Bits(unsafe { read(scalar.as_ptr(), data_type) }),
            _ => return Err(invalid(format_args!("residence is {residence}, which is no ncclScalarResidence_t"))),
        };
        let mut scalars = lock(&comm.scalars.0);
        loop {
            let code = FIRST + (CREATED.fetch_add(1, Ordering::Relaxed) % (c_int::MAX - FIRST) as u32) as c_int;
            if let std::collections::btree_map::Entry::Vacant(free) = scalars.entry(code) {
                free.insert(Scalar { data_type, factor });
                return Ok(code);
            }
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclRedOpDestroy(op: c_int, comm: Option<Handle>) -> Code {
    export(|| {
        let removed = lock(&Handle::share(comm)?.scalars.0).remove(&op);
        removed.map(drop).ok_or_else(|| invalid(format_args!("op is {op}, which was not created on this communicator")))
    })
}
