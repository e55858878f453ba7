//! What the failure detectors of two ranks say to each other.

use serde::{Deserialize, Serialize};

use crate::health::snapshot::StatusSnapshot;

/// The sender's state in a communicator.
#[derive(Serialize, Deserialize)]
pub struct StatusReport {
    pub context_id: u64,
    /// When it was taken, by the sender's clock.
    pub taken: u64,
    /// Absent if the sender has left too long ago to remember.
    pub snapshot: Option<Box<StatusSnapshot>>,
}

/// What is written on a watch.
#[derive(Serialize, Deserialize)]
pub enum OnWatch {
    Control(tutti_control::WatchMessage),
    /// Why a rank that is leaving gave a communicator up. A stopped rank finds that when it goes on.
    LastWord(StatusReport),
}

/// What is written on the other connections.
#[derive(Serialize, Deserialize)]
pub enum Message {
    /// From one [node](tutti_control::Node) to another.
    Control(tutti_control::Message),
    /// Asks for a status report in return.
    Ask(StatusReport),
    /// With the `taken` of the question, if it answers one.
    Tell(StatusReport, Option<u64>),
}
