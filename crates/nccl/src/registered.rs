//! What a program has registered with one communicator.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use tutti_core::DataType;

/// The factor of a pre-multiplied sum.
#[derive(Clone, Copy)]
pub enum Factor {
    Bits(u64),
    /// The address of memory that is not to be read before the collective runs.
    At(usize),
}

/// A communicator's pre-multiplied sums, by their `ncclRedOp_t`.
#[derive(Default)]
pub struct Scalars(pub Mutex<BTreeMap<c_int, Scalar>>);

#[derive(Clone, Copy)]
pub struct Scalar {
    pub data_type: DataType,
    pub factor: Factor,
}

/// The buffer of each window that a communicator has had, until it is deregistered.
///
/// An `ncclWindow_t` is a place in this list, from 1. A kernel that follows it faults, and reads no garbage.
#[derive(Default)]
pub struct Windows(pub Mutex<Vec<Option<usize>>>);
