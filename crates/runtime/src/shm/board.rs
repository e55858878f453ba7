//! What a rank publishes about itself in one communicator.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use super::arena::Record;
use super::bell::Doze;
use crate::signature::Signature;

/// How many calls a board remembers; the oldest may be in the midst of being replaced.
const HISTORY: u64 = 4;

/// A rank's public state.
#[repr(C, align(128))]
pub struct Board {
    /// Tells this use of the memory from later ones; never zero.
    pub id: AtomicU32,
    /// Where the offsets of this rank's outbound rings are, once it has any.
    pub directory: AtomicU32,
    /// Where the reason for `failed` is, if there was room for it.
    pub cause: AtomicU32,
    pub doze: Doze,
    /// The rank has given up: buffers that it exposed are no longer to be trusted.
    failed: AtomicU32,
    /// The rank will never touch the communicator's memory again.
    left: AtomicU32,
    busy: Busy,
}

/// The part that changes on every call, apart from the part that peers read on every call.
#[repr(C, align(128))]
struct Busy {
    /// Twice the number of the latest collective, plus one once it has finished.
    position: AtomicU64,
    calls: [[AtomicU64; 2]; HISTORY as usize],
    /// How many threads of the same process are reading this rank's buffers.
    readers: AtomicU32,
}

// SAFETY: atomic integers only.
unsafe impl Record for Board {}

impl Board {
    /// Publishes collective number `sequence`, counted from one.
    #[inline(always)]
    pub fn begin(&self, sequence: u64, call: Signature) {
        // Pairs with the fence in `call`: who sees these words also sees the position that preceded them.
        fence(Ordering::Release);
        let words = &self.busy.calls[(sequence % HISTORY) as usize];
        words[0].store(call.kind, Ordering::Relaxed);
        words[1].store(call.count, Ordering::Relaxed);
        self.busy.position.store(sequence * 2, Ordering::Release);
    }

    #[inline(always)]
    pub fn finish(&self, sequence: u64) {
        self.busy.position.store(sequence * 2 + 1, Ordering::Release);
    }

    /// The number of the latest collective that the rank began; zero before its first.
    pub fn begun(&self) -> u64 {
        self.busy.position.load(Ordering::Acquire) / 2
    }

    pub fn has_finished(&self, sequence: u64) -> bool {
        self.busy.position.load(Ordering::Acquire) > sequence * 2
    }

    /// Collective number `sequence`, if the rank has begun it and still remembers.
    pub fn call(&self, sequence: u64) -> Option<Signature> {
        if sequence == 0 || self.begun() < sequence {
            return None;
        }
        let [kind, count] =
            self.busy.calls[(sequence % HISTORY) as usize].each_ref().map(|at| at.load(Ordering::Relaxed));
        fence(Ordering::Acquire);
        (self.begun() - sequence < HISTORY - 1).then_some(Signature { kind, count })
    }

    /// The numbers of the calls up to `sequence` that boards may still remember.
    pub fn recent(sequence: u64) -> impl Iterator<Item = u64> {
        sequence.saturating_sub(HISTORY - 2)..=sequence
    }

    /// Withdraws the rank's buffers. On return no thread of this process reads them, and no other process trusts them.
    pub fn fail(&self) {
        self.failed.store(1, Ordering::SeqCst);
        fence(Ordering::SeqCst);
        while self.busy.readers.load(Ordering::SeqCst) != 0 {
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
        self.busy.readers.fetch_add(1, Ordering::SeqCst);
        let failed = self.failed.load(Ordering::SeqCst) != 0;
        if failed {
            self.unpin();
        }
        !failed
    }

    pub fn unpin(&self) {
        self.busy.readers.fetch_sub(1, Ordering::Release);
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
