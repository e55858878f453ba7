//! How to read the arguments of an MPI function, each of which comes as one word.

use std::ffi::c_int;

use super::report::Reason;
use crate::native::abi::Word;

/// What an argument is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// A datatype, an operation or a communicator.
    Handle,
    /// An array of datatypes.
    Handles,
    /// The receive buffer, or the only one.
    Receive,
    Root,
    /// The send buffer, which may be `MPI_IN_PLACE`.
    Send,
    Count,
    /// An array that every rank gives, with an entry for each rank of the other group if there is one.
    Array,
    /// The same, unless the call is in place.
    SendArray,
    /// The same on the root alone.
    RootArray,
    /// An array with an entry for each rank of the caller's group.
    LocalArray,
}

/// Whether a function's counts and displacements are `int`, or have 64 bits as in the forms whose names end in `_c`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Width {
    Int,
    Large,
}

impl Width {
    #[inline]
    pub fn value(self, argument: Word) -> isize {
        if self == Self::Int { argument as c_int as isize } else { argument as isize }
    }

    /// # Safety
    /// `array` must be null, or have more than `index` entries.
    #[inline]
    pub unsafe fn entry(self, array: Word, index: usize) -> Result<isize, Reason> {
        // SAFETY: passed on from the caller.
        unsafe {
            match self {
                _ if array == 0 => Err(Reason::BadArgument),
                Self::Int => Ok(*(array as *const c_int).add(index) as isize),
                Self::Large => Ok(*(array as *const isize).add(index)),
            }
        }
    }
}
