//! What passes between the nodes of the tree and the ranks, and between a node and its driver.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tutti_sys::error::Report;
use tutti_sys::rank::Rank;

use super::Parent;

/// The driver's name for one connection. It is never used again.
pub type LinkId = u64;

/// Where a relay takes other relays.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Door {
    /// Whether it is for those that reach the root over TCP. Otherwise it is for those on the root's machine.
    pub is_tcp: bool,
    /// Only the driver reads it.
    pub address: String,
}

/// What a rank says first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Arrival {
    /// Its number.
    pub rank: Rank,
    /// How many ranks it takes the job to have.
    pub size: u32,
    /// A digest of all that ranks must agree on.
    pub terms: u64,
    /// It has an error of its own, which is in `part`.
    pub is_faulty: bool,
    /// How long it waits for the others.
    pub timeout: Duration,
    /// When the ranks that have not come are first named, if there is no timeout.
    pub first_warning: Option<Duration>,
    /// What it has to tell the root's owner.
    pub part: Vec<u8>,
    /// The connection on which the rank or its relay first called the root. The rank leaves it out.
    pub via: Option<LinkId>,
}

/// The root's word at the end of a round.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    /// For all ranks.
    pub common: Arc<[u8]>,
    /// For some ranks each. A rank gets only its own.
    pub particular: Vec<(Vec<Rank>, Vec<u8>)>,
    /// How long the ranks get for the next round. After the last answer there is none.
    pub next_round: Option<Duration>,
}

/// What is written on a connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    /// The relay in the process of `rank` asks for a parent. If it `insists`, it is not redirected.
    Relay {
        /// That rank.
        rank: Rank,
        /// Whether it has come over TCP.
        is_tcp: bool,
        /// Absent if it takes no other relays.
        door: Option<Door>,
        /// It has been redirected before.
        insists: bool,
    },
    /// The root has it call the relay of that rank. It also names this connection, for [`Arrival::via`].
    Redirect(Rank, Door, LinkId),
    /// The sender is now the parent.
    Adopted {
        /// Who that is.
        by: Parent,
        /// The root's is zero.
        depth: u32,
        /// Its name for this connection.
        link: LinkId,
    },
    /// These ranks have come.
    Arrivals(Vec<Arrival>),
    /// The parts of all ranks from the sender down, for one round.
    Parts(Vec<(Rank, Vec<u8>)>),
    /// The end of a round.
    Answer(Answer),
    /// The start-up fails. It is sent both up and down.
    Failed(Report),
}

/// What the network has brought.
#[derive(Clone, Debug)]
pub enum Event {
    /// A rank or a relay has connected.
    Accepted(LinkId),
    /// The answer to [`Action::Dial`]: the connection, or why there is none.
    Dialled(Result<LinkId, String>),
    /// A message has come.
    Received(LinkId, Message),
    /// A connection has ended for this reason.
    Closed(LinkId, String),
}

/// What the driver must do, in this order.
#[derive(Clone, Debug)]
pub enum Action {
    /// Sends a message.
    Send(LinkId, Message),
    /// Closes a connection, once all has been sent on it.
    Close(LinkId),
    /// Calls another relay, or else the root.
    Dial(Option<Door>),
    /// Takes no more connections, so that the next start-up at the same place cannot reach this one.
    StopListening,
}
