//! The memory that an operation is given, and how the operation ends.

use std::io;

/// A memory region that is registered with one endpoint.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Region(pub(crate) usize);

/// Bytes within a region.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Buffer {
    pub data: *mut u8,
    pub len: usize,
    pub region: Region,
}

/// The end of an operation.
pub struct Completion {
    /// The token that the operation was started with.
    pub token: u64,
    /// For a receive, how many bytes have come.
    pub outcome: io::Result<usize>,
}

impl Completion {
    /// The token of a failure that belongs to no known operation, as that of an injected message does.
    pub const UNKNOWN: u64 = u64::MAX;
}
