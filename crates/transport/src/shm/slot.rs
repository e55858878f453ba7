//! Who may use a slot, the room for one slice in shared memory.
//!
//! A slot has no lasting owner. Whoever finds it idle may claim it, and it is idle again when its last reader is done.
//! So a rank can answer in the slot that it has just read, whose lines are in its cache, and an idle communicator
//! holds none.

use super::sync::{AtomicU64, Ordering};

const READER_BITS: u32 = 16;
const READERS: u64 = (1 << READER_BITS) - 1;

/// A slot's state. The low `READER_BITS` count the readers that have yet to finish, and zero means idle. The bits above
/// name the claimant: the ranks that one communicator has on one host.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Claim(AtomicU64);

impl Claim {
    /// Takes the slot, if it is idle, for one message to `readers` ranks of `claimant`.
    #[inline]
    pub fn take(&self, claimant: u64, readers: u16) -> bool {
        let seen = self.0.load(Ordering::Relaxed);
        let claimed = claimant << READER_BITS | u64::from(readers);
        // Pairs with `release`: every read of the last message precedes our writes.
        seen & READERS == 0 && self.0.compare_exchange(seen, claimed, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    /// A hint, which may be out of date at once.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.0.load(Ordering::Relaxed) & READERS == 0
    }

    /// Says that one of the slot's readers has finished. The only reader needs no atomic subtraction.
    #[inline]
    pub fn release(&self, only_reader: bool) {
        if only_reader {
            self.0.store(0, Ordering::Release);
        } else {
            self.0.fetch_sub(1, Ordering::Release);
        }
    }

    /// Frees the slot if it holds an unread message of `claimant`, all of whose ranks have gone.
    pub fn reclaim(&self, claimant: u64) {
        let seen = self.0.load(Ordering::Relaxed);
        if seen & READERS != 0 && seen & !READERS == claimant << READER_BITS {
            // Failure means that another thread of this process has freed it.
            let _ = self.0.compare_exchange(seen, 0, Ordering::Release, Ordering::Relaxed);
        }
    }
}
