//! What a rank publishes about itself in one communicator.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use tutti_control::Ballot;
use tutti_sys::clock::Moment;
use tutti_sys::error::Error;
use tutti_sys::hash::mix;
use tutti_transport::shm::arena::{Arena, Record, STATUS_BLOCK_BYTES};
use tutti_transport::shm::directory::Directory;
use tutti_transport::shm::member::{Member, Presence};

use super::call_kind::{CallKind, WaitingCall};
use super::call_log::{CallLog, Side};
use super::ledger::Ledger;
use super::process_block::{LEDGERS, ProcessBlock};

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
    /// The context id of the job's first communicator.
    pub job: AtomicU64,
    /// The rank's number in that one.
    pub job_rank: AtomicU32,
    /// Which of its process's ledgers is the rank's.
    pub ledger: AtomicU32,
    /// Where the communicator's name is, if the program has given it one.
    pub name: AtomicU32,
    /// Where its [`DelaysByKind`] are, if it keeps metrics.
    pub delays_by_kind: AtomicU32,
    /// The nanoseconds for which it has kept others waiting in this communicator. They add to it.
    delayed_others: AtomicU64,
    /// In the job's first communicator, the same for the others that the rank has left.
    inherited_delay: AtomicU64,
    /// Renewed while the rank takes part in shrinking the communicator.
    pub shrinking: Moment,
    /// These change on every call, so they lie apart from what peers read on every call.
    call_logs: [CallLog; 2],
}

const _: () = assert!(size_of::<StatusBlock>() == STATUS_BLOCK_BYTES);

// SAFETY: atomic integers only.
unsafe impl Record for StatusBlock {}

/// The nanoseconds for which a rank has kept others waiting in each kind of call.
#[repr(C)]
pub struct DelaysByKind(pub [AtomicU64; CallKind::COUNT]);

// SAFETY: atomic integers only.
unsafe impl Record for DelaysByKind {}

/// The methods that take an arena need the one in which the block lies.
impl StatusBlock {
    #[inline(always)]
    pub fn call_log(&self, side: Side) -> &CallLog {
        &self.call_logs[side as usize]
    }

    pub fn name(&self, arena: &Arena) -> Option<String> {
        arena.published(self.name.load(Ordering::Acquire))
    }

    pub fn ledger<'a>(&self, arena: &'a Arena) -> &'a Ledger {
        &ProcessBlock::of(arena).ledgers[self.ledger.load(Ordering::Relaxed) as usize % LEDGERS]
    }

    pub fn delays_by_kind<'a>(&self, arena: &'a Arena) -> Option<&'a DelaysByKind> {
        Some(self.delays_by_kind.load(Ordering::Acquire))
            .filter(|&offset| offset != 0)
            .map(|offset| arena.record(offset))
    }

    pub fn delayed_others(&self) -> Duration {
        Duration::from_nanos(self.delayed_others.load(Ordering::Relaxed))
    }

    /// The same, with that in the job's other communicators which the rank has left, if this is the job's first.
    pub fn delayed_others_with_inherited(&self) -> Duration {
        self.delayed_others() + Duration::from_nanos(self.inherited_delay.load(Ordering::Relaxed))
    }

    /// For a rank that leaves the communicator. Its block in the job's first communicator keeps its delay, so that its
    /// total never falls.
    pub fn bequeath_delay(&self, arena: &Arena) {
        let place = |block: &Self| (block.job.load(Ordering::Relaxed), block.job_rank.load(Ordering::Relaxed));
        let is_first = |block: &Self| block.context_id.load(Ordering::Relaxed) == place(self).0;
        let delay = self.delayed_others.load(Ordering::Relaxed);
        if delay > 0 && !is_first(self) {
            let first = arena.status_blocks::<Self>().filter(|block| is_first(block) && place(block) == place(self));
            first.for_each(|block| _ = block.inherited_delay.fetch_add(delay, Ordering::Relaxed));
        }
    }

    /// What the ledger knows collective number `sequence` by.
    pub fn key_of(&self, sequence: u64) -> u64 {
        mix(self.context_id.load(Ordering::Relaxed), sequence)
    }

    /// Says that another rank was waiting for the owner during `span`, in that `call`.
    pub fn charge(&self, arena: &Arena, call: WaitingCall, span: Range<u64>, now: u64) {
        let ledger = self.ledger(arena);
        let ended = call.sequence.and_then(|sequence| ledger.ended(self.key_of(sequence)));
        let charged = ledger.charge(span.start..span.end.min(ended.unwrap_or(u64::MAX)), now);
        if charged > 0 {
            self.delayed_others.fetch_add(charged, Ordering::Relaxed);
            if let Some(delays) = self.delays_by_kind(arena) {
                delays.0[call.kind.index()].fetch_add(charged, Ordering::Relaxed);
            }
        }
    }

    /// Its owner's latest ballot.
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
