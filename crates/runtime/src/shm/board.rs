//! What a rank publishes about itself in one communicator.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use tutti_sys::clock::Moment;

use super::arena::Record;
use super::bell::Doze;
use super::track::{Side, Track};

/// A rank's public state.
#[repr(C, align(128))]
pub struct Board {
    /// Tells this use of the memory from later ones; never zero.
    pub id: AtomicU32,
    /// Where the offsets of this rank's outbound rings are, once it has any.
    pub directory: AtomicU32,
    /// Where the reason for `failed` is, if there was room for it.
    pub cause: AtomicU32,
    /// Where its latest word on shrinking the communicator is, if it has said any.
    pub ballot: AtomicU32,
    pub doze: Doze,
    /// The rank has given up: buffers that it exposed are no longer to be trusted.
    failed: AtomicU32,
    /// The rank will never touch the communicator's memory again.
    left: AtomicU32,
    /// For onlookers, who have no roster. The size is zero until the rank has its seat.
    pub rank: AtomicU32,
    pub size: AtomicU32,
    pub tag: AtomicU64,
    /// The tag of the communicator from which this one descends by splitting and shrinking, or its own.
    pub job: AtomicU64,
    /// Renewed while the rank takes part in shrinking the communicator.
    pub shrinking: Moment,
    readers: Readers,
    /// These change on every call, so they lie apart from what peers read on every call.
    tracks: [Track; 2],
}

/// How many threads of the same process are reading this rank's buffers.
#[repr(C, align(128))]
struct Readers(AtomicU32);

// SAFETY: atomic integers only.
unsafe impl Record for Board {}

impl Board {
    #[inline(always)]
    pub fn track(&self, side: Side) -> &Track {
        &self.tracks[side as usize]
    }

    /// Withdraws the rank's buffers. On return no thread of this process reads them, and no other process trusts them.
    pub fn fail(&self) {
        self.failed.store(1, Ordering::SeqCst);
        fence(Ordering::SeqCst);
        while self.readers.0.load(Ordering::SeqCst) != 0 {
            std::thread::yield_now();
        }
    }

    #[inline(always)]
    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Acquire) != 0
    }

    /// Starts a read of this rank's buffer from its own process, where freed memory could not be read at all.
    /// If it returns true, `unpin` must follow.
    pub fn pin(&self) -> bool {
        // With the two accesses in `fail`, one side sees the other.
        self.readers.0.fetch_add(1, Ordering::SeqCst);
        let failed = self.failed.load(Ordering::SeqCst) != 0;
        if failed {
            self.unpin();
        }
        !failed
    }

    pub fn unpin(&self) {
        self.readers.0.fetch_sub(1, Ordering::Release);
    }

    pub fn leave(&self) {
        self.left.store(1, Ordering::Release);
    }

    /// Whether the rank that took this board as `id` has left.
    pub fn has_left(&self, id: u32) -> bool {
        // In this order: reuse clears `id` before `left`.
        self.left.load(Ordering::Acquire) != 0 || self.id.load(Ordering::Acquire) != id
    }
}
