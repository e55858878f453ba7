//! Data that one rank writes and many read, behind a stamp that shares its first cache line.

use super::sync::{AtomicU64, Ordering, UnsafeCell};

/// It starts on a pair of cache lines, since processors fetch lines in pairs.
#[repr(C, align(128))]
pub struct Post<const BYTES: usize> {
    stamp: AtomicU64,
    pub data: UnsafeCell<[u8; BYTES]>,
}

impl<const BYTES: usize> Default for Post<BYTES> {
    fn default() -> Self {
        Self { stamp: AtomicU64::new(0), data: UnsafeCell::new([0; BYTES]) }
    }
}

impl<const BYTES: usize> Post<BYTES> {
    /// Shows the data to whoever reads this stamp. It also shows that this rank's earlier reads are over.
    #[inline(always)]
    pub fn publish(&self, stamp: u64) {
        self.stamp.store(stamp, Ordering::Release);
    }

    #[inline(always)]
    pub fn stamp(&self) -> u64 {
        self.stamp.load(Ordering::Acquire)
    }
}
