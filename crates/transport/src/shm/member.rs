//! A rank on this host, as its peers in one communicator see it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tutti_plan::Rank;

use super::arena::Record;
use super::lending::Lending;
use super::notifier::{Notifier, SleepingFlag};
use super::process::Process;

/// The start of a rank's status block, which is all that links need of it. The runtime lays out the rest.
#[repr(C)]
pub struct Presence {
    pub buffers: Lending,
    pub sleeping_flag: SleepingFlag,
    /// Tells this use of the memory from later ones; never zero.
    pub id: AtomicU32,
    /// Where the offsets of this rank's outbound rings are, once it has any.
    pub(super) rings: AtomicU32,
    /// The rank will never touch the communicator's memory again.
    left: AtomicU32,
    /// One more than the CPU on which it ran recently, or zero.
    pub(super) cpu: AtomicU32,
}

// SAFETY: atomic integers only.
unsafe impl Record for Presence {}

impl Presence {
    /// Whether the rank has given the communicator up.
    #[inline(always)]
    pub fn has_failed(&self) -> bool {
        self.buffers.is_withdrawn()
    }

    pub(super) fn leave(&self) {
        self.left.store(1, Ordering::Release);
    }

    /// Whether the rank that took this status block as `id` has left.
    pub fn has_left(&self, id: u32) -> bool {
        // In this order: reuse clears `id` before `left`.
        self.left.load(Ordering::Acquire) != 0 || self.id.load(Ordering::Acquire) != id
    }
}

/// A rank of a communicator on this host.
#[derive(Clone)]
pub struct Member {
    pub rank: Rank,
    pub process: Arc<Process>,
    /// Where its status block is in that process's arena.
    pub status_block: u32,
    pub id: u32,
}

impl Member {
    pub fn presence(&self) -> &Presence {
        self.process.arena.record(self.status_block)
    }

    /// Its flag and its notifier, for [`wake_where`](super::notifier::wake_where).
    pub fn sleeper(&self) -> (&SleepingFlag, &Notifier) {
        (&self.presence().sleeping_flag, &self.process.arena.header().notifier)
    }

    /// Whether it will never touch the communicator's memory again.
    pub fn is_out(&self) -> bool {
        self.presence().has_left(self.id) || self.process.is_gone()
    }
}
