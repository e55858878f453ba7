//! What passes between a [`Node`](crate::Node) and its driver, and between nodes.
//!
//! Nodes have two kinds of connection. [`Message`]s travel on connections that the driver opens and closes as it likes,
//! and may be lost. A *watch* stays open and nearly idle, so that its end says how the other rank ended: a process that
//! is killed with unread data sends a reset, which proves nothing.

use serde::{Deserialize, Serialize};
use tutti_sys::error::Report;
use tutti_sys::rank::WorldRank;

use crate::agreement::{self, Ballot};
use crate::decision::Decision;
use crate::facts::{Departure, News, Recorded};

/// The driver's name for one watch.
pub type WatchId = u64;

/// What one node says to another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message(pub(crate) Body);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Body {
    /// The sender's news up to number `end`.
    News {
        items: Vec<News>,
        end: usize,
    },
    NewsNoted {
        end: usize,
    },
    /// `rank` has given a communicator up. The driver knows what `notice` means.
    Revoke {
        context_id: u64,
        rank: WorldRank,
        notice: Vec<u8>,
    },
    /// Only a member passes a notice on.
    RevokeNoted {
        context_id: u64,
        is_member: bool,
    },
    /// Asks whether that rank has gone. Only a yes is answered.
    Inquiry(WorldRank),
    Departed(Departure),
    Agreement {
        context_id: u64,
        message: agreement::Message,
    },
}

/// What is written on a watch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WatchMessage(pub(crate) WatchBody);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WatchBody {
    /// The first message has all the sender's votes, and each later one a new vote. From the first on, an orderly close
    /// without a goodbye means that the sender has died.
    Votes(Vec<Recorded>),
    Goodbye(Vec<Recorded>),
}

impl WatchMessage {
    /// Whether it says that its sender is leaving.
    pub fn is_goodbye(&self) -> bool {
        matches!(self.0, WatchBody::Goodbye(_))
    }
}

/// Why a connection could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DialError {
    /// Nobody listens there, or a firewall says so.
    Refused,
    /// The host did not answer within a second or so, or there is no route to it.
    Unanswered,
    /// The host answered and the rank did not, or this process lacked the means.
    Inconclusive,
}

/// How a watch has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The other end closed it in order.
    Closed,
    /// By a reset, which may have come from anywhere on the way.
    Reset,
    /// The other host did not answer for as long as [`Keepalive::limit`](crate::Keepalive::limit).
    TimedOut,
}

/// What the network has brought.
#[derive(Clone, Debug)]
pub enum Event {
    /// A message has come.
    Received(WorldRank, Message),
    /// Something that is not for the node shows that this rank is alive, or at least its host.
    Reached(WorldRank),
    /// Messages for this rank have been dropped.
    Undelivered(WorldRank, DialError),
    /// There is a new watch with this rank, whichever of the two asked for it.
    WatchOpened(WatchId, WorldRank),
    /// The answer to [`Action::OpenWatch`] if there is no watch.
    WatchFailed(WorldRank, DialError),
    /// A message has come on a watch.
    WatchReceived(WatchId, WatchMessage),
    /// A watch is no more.
    WatchEnded(WatchId, Ending),
}

/// What the driver must do. Each is done before the next is begun.
#[derive(Clone, Debug)]
pub enum Action {
    /// Sends a message, if it can.
    Send(WorldRank, Message),
    /// Opens a watch, and reports [`Event::WatchOpened`] or [`Event::WatchFailed`].
    OpenWatch(WorldRank),
    /// Hands the message to the kernel. If that fails, the watch must be reset and never closed in order.
    SendOnWatch(WatchId, WatchMessage),
    /// Shows this rank's ballot in a communicator to the other ranks of its host.
    Publish(u64, Box<Ballot>),
    /// Ends the program's call to shrink a communicator.
    Finish(u64, Result<Decision, Report>),
}
