//! What ranks say to each other about a shrink: through shared memory within a host, and in messages between hosts.

use std::cmp::Reverse;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tutti_sys::error::Report;
use tutti_sys::rank::Rank;

use crate::RankSet;
use crate::decision::Decision;
use crate::facts::Exit;

/// Whom a program wants in the new communicator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wish {
    /// Every rank that asks in time.
    Survivors,
    /// All ranks but these.
    Without(RankSet),
}

impl Wish {
    pub(super) fn excludes(&self, rank: Rank) -> bool {
        matches!(self, Self::Without(excluded) if excluded.contains(rank))
    }

    /// Whether the shrink needs `rank`, and fails without it.
    pub(super) fn needs(&self, rank: Rank) -> bool {
        matches!(self, Self::Without(excluded) if !excluded.contains(rank))
    }
}

impl fmt::Display for Wish {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Survivors => out.write_str("lets the survivors agree"),
            Self::Without(excluded) => write!(out, "excludes ranks {:?}", Vec::from_iter(excluded.iter())),
        }
    }
}

/// One call of a program's to shrink.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    pub instance: u32,
    /// How many of its calls for this instance have failed before.
    pub attempt: u32,
    pub wish: Wish,
}

impl Call {
    /// Whether both can end with the same decision. Calls with a list match only those of the same attempt.
    pub fn matches(&self, other: &Self) -> bool {
        self.instance == other.instance
            && self.wish == other.wish
            && (self.wish == Wish::Survivors || self.attempt == other.attempt)
    }
}

/// Why a rank's last call has failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub instance: u32,
    pub attempt: u32,
    pub cause: Report,
}

impl Refusal {
    /// Whether its rank will never make a call of that attempt again.
    pub fn covers(&self, call: &Call) -> bool {
        self.instance == call.instance && self.attempt >= call.attempt
    }
}

/// One leader's term. Ranks follow the greatest, so that votes are seldom split. Safety does not depend on that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Term {
    pub number: u32,
    pub leader: Rank,
}

impl Term {
    pub fn outranks(self, other: Self) -> bool {
        (self.number, Reverse(self.leader)) > (other.number, Reverse(other.leader))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// The leader waits for the callers.
    Gather,
    Propose(Decision),
    Commit(Decision),
    /// The calls of these ranks fail with the leader's refusal, and so do all that have its list.
    Fail(RankSet),
}

/// What a leader tells all hosts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    pub term: Term,
    /// The leader's call, and why its last one failed.
    pub call: Call,
    pub refusal: Option<Refusal>,
    pub phase: Phase,
}

/// What a rank shows the other ranks of its host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ballot {
    /// The call in which its program is.
    pub(super) call: Option<Call>,
    pub(super) refusal: Option<Refusal>,
    /// Its latest vote. It has one for each instance, and never takes it back.
    pub(super) vote: Option<Decision>,
    /// The decisions that it knows to hold, by instance.
    pub(super) held: Vec<Decision>,
    /// The order that it passes on to its host.
    pub(super) order: Option<Order>,
}

impl Ballot {
    /// Whether the rank's program is in a call to shrink.
    pub fn is_calling(&self) -> bool {
        self.call.is_some()
    }
}

/// A rank's right to vote. It is one word of shared memory, which any rank of the host can change atomically.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Franchise(pub u32);

impl Franchise {
    /// The rank will never vote again in this communicator, so it no longer counts against any decision.
    pub const BARRED: Self = Self(u32::MAX);

    /// The word once its rank has set out to vote in `instance`, unless it is barred.
    pub(super) fn claimed(self, instance: u32) -> Option<Self> {
        (self != Self::BARRED).then_some(Self(instance + 1))
    }

    /// The word once its rank is barred, unless it has set out to vote in `instance`.
    pub(super) fn barred(self, instance: u32) -> Option<Self> {
        (self.0 <= instance).then_some(Self::BARRED)
    }
}

/// A member of the communicator on this host.
#[derive(Clone, Debug)]
pub struct Neighbour {
    /// Its rank in the communicator.
    pub rank: Rank,
    /// How it has gone, if it has. This must be read first, so that the ballot is then its last.
    pub exit: Option<Exit>,
    /// Its right to vote.
    pub franchise: Franchise,
    /// What it has published.
    pub ballot: Ballot,
    /// How long ago it last showed that it is running.
    pub quiet: Duration,
}

/// The memory that a communicator's members on one host share.
pub trait SharedMemory {
    /// All those members, this rank included.
    fn neighbours(&self) -> Vec<Neighbour>;

    /// Changes a member's franchise atomically, unless `change` returns nothing. Says whether it did.
    fn update(&self, rank: Rank, change: impl Fn(Franchise) -> Option<Franchise>) -> bool;

    /// Shows that this rank is running.
    fn show_life(&self);
}
