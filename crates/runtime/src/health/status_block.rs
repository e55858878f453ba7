//! What a rank publishes about itself in one communicator.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use tutti_control::Ballot;
use tutti_sys::clock::Moment;
use tutti_sys::error::Error;
use tutti_transport::shm::arena::{Arena, Record, STATUS_BLOCK_BYTES};
use tutti_transport::shm::directory::Directory;
use tutti_transport::shm::member::{Member, Presence};

use super::call_log::{CallLog, Side};

/// A rank's public state, in its arena.
#[repr(C, align(128))]
pub struct StatusBlock {
    /// First, since links find it at the status block's offset.
    pub presence: Presence,
    /// Where the reason for its failure is, if there was room for it.
    pub cause: AtomicU32,
    /// The rank is ending its links to other hosts, and is about to say why.
    pub is_hanging_up: AtomicU32,
    /// Where its latest [`Ballot`] is, if it has set out to shrink the communicator.
    pub ballot: AtomicU32,
    /// Its [right to vote](tutti_control::Franchise) on that.
    pub franchise: AtomicU32,
    /// Where the list of its status blocks in the communicators that come of those shrinks is.
    pub successors: AtomicU32,
    /// For `tutti status`. The size is zero until the communicator has been made.
    pub rank: AtomicU32,
    pub size: AtomicU32,
    pub context_id: AtomicU64,
    /// The context id of the communicator from which this one descends by splitting and shrinking, or its own.
    pub job: AtomicU64,
    /// Renewed while the rank takes part in shrinking the communicator.
    pub shrinking: Moment,
    /// These change on every call, so they lie apart from what peers read on every call.
    call_logs: [CallLog; 2],
}

const _: () = assert!(size_of::<StatusBlock>() == STATUS_BLOCK_BYTES);

// SAFETY: atomic integers only.
unsafe impl Record for StatusBlock {}

impl StatusBlock {
    #[inline(always)]
    pub fn call_log(&self, side: Side) -> &CallLog {
        &self.call_logs[side as usize]
    }

    /// Its owner's latest ballot. It lies in `arena`.
    pub fn ballot(&self, arena: &Arena) -> Ballot {
        arena.published(self.ballot.load(Ordering::Acquire)).unwrap_or_default()
    }
}

/// Reads all of a member's status block, of which the transport knows only the start.
pub trait HasStatusBlock {
    fn status_block(&self) -> &StatusBlock;
}

impl HasStatusBlock for Member {
    fn status_block(&self) -> &StatusBlock {
        self.process.arena.record(self.status_block)
    }
}

/// Withdraws this rank's buffers, and tells the members on its host that it has given up because of `error`.
pub fn publish_failure(directory: &Directory, error: &Error) {
    let status_block = directory.own().status_block();
    // With no room for the cause, they still learn of the failure.
    let _ = directory.publish(&status_block.cause, &error.report());
    status_block.presence.buffers.withdraw();
    directory.wake_all();
}
