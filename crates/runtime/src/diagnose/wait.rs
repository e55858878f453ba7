//! What a rank is waiting for.

use std::fmt;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tutti_plan::Rank;
use tutti_sys::error::Error;

use crate::shm::track::Side;

/// All that one track of a rank waits for.
pub struct Wait {
    pub side: Side,
    /// The number of the collective that it is in.
    pub collective: Option<u64>,
    pub awaited: Vec<Awaited>,
    /// The shortest timeout among that work.
    pub timeout: Duration,
    /// The ranks with which it has relayed messages under way. Those have no timeout.
    pub relayed: Vec<Rank>,
    pub breakage: Option<Breakage>,
}

/// A link to another host that has ended, or has brought a wrong message. The peer may not be the one at fault.
#[derive(Clone)]
pub struct Breakage {
    pub peer: Rank,
    /// What to say if nothing better is learned.
    pub error: Error,
    /// When the link was first missed.
    pub since: Option<Instant>,
}

impl Breakage {
    #[cold]
    pub fn new(peer: Rank, error: Error) -> Self {
        Self { peer, error, since: None }
    }

    /// A copy, for a wait that needs the link.
    pub fn felt(&mut self) -> Self {
        self.since.get_or_insert_with(Instant::now);
        self.clone()
    }
}

impl Wait {
    pub fn peers(&self) -> impl Iterator<Item = Rank> {
        self.awaited.iter().filter_map(|it| it.peer())
    }

    /// Whether it has anything that can time out.
    pub fn is_timed(&self) -> bool {
        self.collective.is_some() || !self.awaited.is_empty()
    }
}

/// A transfer, send or receive that is not complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Awaited {
    /// A step of a collective, or of any call on device memory.
    Step {
        with: Rank,
    },
    Send {
        to: Rank,
        tag: u32,
    },
    Receive {
        from: Option<Rank>,
        tag: Option<u32>,
    },
}

/// Packed, the tag is below the peer, which is below these flags and the kind.
const HAS_TAG: u64 = 1 << 56;
const HAS_PEER: u64 = 1 << 57;
const KIND_SHIFT: u32 = 58;

impl Awaited {
    pub fn peer(self) -> Option<Rank> {
        match self {
            Self::Step { with: peer } | Self::Send { to: peer, .. } => Some(peer),
            Self::Receive { from, .. } => from,
        }
    }

    /// In one word, which is not zero.
    pub fn pack(self) -> u64 {
        let (kind, tag) = match self {
            Self::Step { .. } => (1, None),
            Self::Send { tag, .. } => (2, Some(tag)),
            Self::Receive { tag, .. } => (3, tag),
        };
        let peer = self.peer().map_or(0, |peer| HAS_PEER | u64::from(peer) << 32);
        kind << KIND_SHIFT | peer | tag.map_or(0, |tag| HAS_TAG | u64::from(tag))
    }

    pub fn unpack(word: u64) -> Option<Self> {
        let peer = (word & HAS_PEER != 0).then_some(((word % HAS_TAG) >> 32) as Rank);
        let tag = (word & HAS_TAG != 0).then_some(word as u32);
        match word >> KIND_SHIFT {
            1 => Some(Self::Step { with: peer? }),
            2 => Some(Self::Send { to: peer?, tag: tag? }),
            3 => Some(Self::Receive { from: peer, tag }),
            _ => None,
        }
    }
}

impl fmt::Display for Awaited {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peer = self.peer().map_or("any rank".into(), |peer| format!("rank {peer}"));
        match self {
            Self::Step { .. } => out.write_str(&peer),
            Self::Send { tag, .. } => write!(out, "{peer} to receive a message with tag {tag}"),
            Self::Receive { tag: Some(tag), .. } => write!(out, "{peer} to send a message with tag {tag}"),
            Self::Receive { tag: None, .. } => write!(out, "{peer} to send a message"),
        }
    }
}
