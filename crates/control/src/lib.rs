//! Start-up, failure detection and agreement, as state machines with no socket, thread or clock.
//!
//! Start-up is in [`meeting`]. After it, a rank of a job that spans hosts has one [`Node`]. Its driver repeats these steps:
//!
//! 1. It gives the node what the network has brought, by [`Node::handle`].
//! 2. It calls [`Node::tick`], also when the time from the last tick has come.
//! 3. It carries out each [`Action`] from [`Node::poll`], in order.
//!
//! The runtime is one driver, and the simulator in `testing/control-sim` is the other. A communicator whose ranks are
//! all on one host needs only an [`Agreement`], which is driven in the same way.
//!
//! Two rules hold throughout. Only proof makes a death; a reset, a refusal or silence makes a *suspect*. And suspects
//! count against a quorum, so a wrong guess can delay a shrink but never splits a job.
#![forbid(unsafe_code)]

mod agreement;
mod decision;
mod facts;
mod gossip;
pub mod meeting;
mod message;
mod node;
mod rank_set;
mod watch;

pub use agreement::{Agreement, Ballot, Franchise, Hosts, Knowledge, Neighbour, Output, Request, SharedMemory, Wish};
pub use decision::Decision;
pub use facts::{Exit, Fate};
pub use message::{Action, DialError, Ending, Event, Message, WatchId, WatchMessage};
pub use node::{Communicators, Node};
pub use rank_set::RankSet;
pub use watch::Keepalive;

/// How long the process has been running. Time during which it was stopped does not count.
pub type Time = std::time::Duration;

/// The earlier of two times, either of which may be never.
fn earlier(one: Option<Time>, other: Option<Time>) -> Option<Time> {
    one.into_iter().chain(other).min()
}
