//! What the failure detectors of two ranks say to each other.

use serde::{Deserialize, Serialize};

use super::charges::Charge;
use crate::health::report::ProcessReport;
use crate::health::snapshot::StatusSnapshot;
use crate::health::whereabouts::Whereabouts;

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
    Insight(Insight),
}

/// What serves only to explain a job. If it cannot be delivered, nothing follows from that.
#[derive(Serialize, Deserialize)]
pub enum Insight {
    /// The sender has waited for the receiver. `sent` is filled in at the last moment.
    Charges {
        sent: u64,
        charges: Vec<Charge>,
    },
    /// Asks for [`Self::Whereabouts`].
    AskWhereabouts {
        context_id: u64,
        is_logged: bool,
    },
    Whereabouts {
        context_id: u64,
        whereabouts: Whereabouts,
    },
    /// Asks for the [`Self::Reports`] of the communicator's members on the receiver's host.
    AskReports {
        context_id: u64,
        survey: u64,
        with_stacks: bool,
    },
    Reports {
        survey: u64,
        reports: Vec<ProcessReport>,
    },
}
