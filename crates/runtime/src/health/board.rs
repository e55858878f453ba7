//! What a rank publishes about itself in one communicator.

use std::sync::atomic::{AtomicU32, AtomicU64};

use tutti_sys::clock::Moment;
use tutti_sys::error::Error;
use tutti_transport::shm::arena::{BOARD_BYTES, Record};
use tutti_transport::shm::directory::Directory;
use tutti_transport::shm::member::{Member, Presence};

use super::track::{Side, Track};

/// A rank's public state, in its arena.
#[repr(C, align(128))]
pub struct Board {
    /// First, since links find it at the board's offset.
    pub presence: Presence,
    /// Where the reason for its failure is, if there was room for it.
    pub cause: AtomicU32,
    /// Where its latest word on shrinking the communicator is, if it has said any.
    pub ballot: AtomicU32,
    /// For `tutti status`. The size is zero until the communicator has been made.
    pub rank: AtomicU32,
    pub size: AtomicU32,
    pub tag: AtomicU64,
    /// The tag of the communicator from which this one descends by splitting and shrinking, or its own.
    pub job: AtomicU64,
    /// Renewed while the rank takes part in shrinking the communicator.
    pub shrinking: Moment,
    /// These change on every call, so they lie apart from what peers read on every call.
    tracks: [Track; 2],
}

const _: () = assert!(size_of::<Board>() == BOARD_BYTES);

// SAFETY: atomic integers only.
unsafe impl Record for Board {}

impl Board {
    #[inline(always)]
    pub fn track(&self, side: Side) -> &Track {
        &self.tracks[side as usize]
    }
}

/// Reads all of a member's board, of which the transport knows only the start.
pub trait HasBoard {
    fn board(&self) -> &Board;
}

impl HasBoard for Member {
    fn board(&self) -> &Board {
        self.process.arena.record(self.board)
    }
}

/// Withdraws this rank's buffers, and tells the members on its host that it has given up because of `error`.
pub fn publish_failure(directory: &Directory, error: &Error) {
    let board = directory.own().board();
    // With no room for the cause, they still learn of the failure.
    let _ = directory.publish(&board.cause, &error.report());
    board.presence.buffers.withdraw();
    directory.wake_all();
}
