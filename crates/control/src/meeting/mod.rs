//! Start-up: how the ranks of a new communicator exchange what they must know, in a tree over their hosts.
//!
//! 1. The ranks of a host connect to one [`Relay`] there, or to the [`Root`] if that is on their host.
//! 2. Each relay calls the root. The root keeps the first few as its children, and redirects each later one to an earlier
//!    relay. So nobody holds a connection for every rank or for every host.
//! 3. Each rank's [`Arrival`] is passed up. Once all have come, the root's owner gives an [`Answer`], which is passed down.
//! 4. In each further *round* every rank sends a part, and gets an answer. What those mean is the owner's business.
//!
//! The first error goes up to the root, and from there to all. A driver treats both kinds of node as a [`Machine`].

mod message;
mod relay;
mod root;
mod subtree;

use std::time::Duration;

pub use message::{Action, Answer, Arrival, Door, Event, LinkId, Message};
pub use relay::Relay;
pub use root::{Gathering, Progress, Root};
use serde::{Deserialize, Serialize};
use tutti_sys::error::{ErrorKind, Report};
use tutti_sys::rank::Rank;

use crate::Time;

/// The most relays that are children of one node.
pub const FAN_OUT: usize = 16;

/// How long after a fault the root still waits for latecomers to tell, and how much longer than the timeout ranks wait.
pub const GRACE: Duration = Duration::from_secs(1);

/// A node of the tree. Its driver gives it each event, ticks it, and carries out its actions.
pub trait Machine {
    /// Takes in what the network has brought.
    fn handle(&mut self, event: Event, now: Time);

    /// Acts on all that has happened. Returns when to be called again if nothing else does.
    fn tick(&mut self, now: Time) -> Option<Time>;

    /// The next thing to do.
    fn poll(&mut self) -> Option<Action>;

    /// Whether it has given its last answer or an error. The driver then delivers what is left, and drops it.
    fn has_ended(&self) -> bool;
}

/// The node above a rank or a relay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Parent {
    /// It is in the process of rank 0, or of whoever made the unique id.
    Root,
    /// The relay in the process of this rank.
    Relay(Rank),
    /// The relay of the rank's own host, before that has said whose it is.
    UnknownRelay,
}

impl Parent {
    /// The error of rank `own` for losing it. Without a `cause`, it has not answered in time.
    pub fn lost(self, own: Rank, cause: Option<&str>) -> Report {
        let (rank, name) = match self {
            Self::Root => (Some(0), "rank 0, or the maker of its unique id,".into()),
            Self::Relay(rank) => (Some(rank), format!("rank {rank}")),
            Self::UnknownRelay => (None, "another rank of its host".into()),
        };
        let kind = if cause.is_some() { ErrorKind::PeerLost } else { ErrorKind::Timeout };
        Report {
            kind,
            rank,
            message: format!("rank {own} lost {name} during start-up: {}", cause.unwrap_or("timed out")),
        }
    }
}
