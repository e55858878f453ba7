//! One thing that a rank waits for, in a form that fits one word of shared memory.

use std::fmt;

use serde::{Deserialize, Serialize};
use tutti_plan::Rank;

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
