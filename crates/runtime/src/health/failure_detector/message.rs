//! What ranks on different hosts say to each other about a job's health. Ranks are named by their world rank.

use serde::{Deserialize, Serialize};
use tutti_transport::rank_map::WorldRank;

use crate::health::snapshot::{ExitReason, StatusSnapshot};

/// A rank has been lost by one that was watching it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct DeathNotice {
    pub world_rank: WorldRank,
    pub exit_reason: ExitReason,
    pub witness: WorldRank,
}

/// The first rank that is known to have given up on a communicator.
#[derive(Clone, Serialize, Deserialize)]
pub struct RevokeNotice {
    pub context_id: u64,
    pub world_rank: WorldRank,
    pub snapshot: Box<StatusSnapshot>,
}

/// The sender's state in a communicator.
#[derive(Clone, Serialize, Deserialize)]
pub struct StatusReport {
    pub context_id: u64,
    /// When it was taken, by the sender's clock.
    pub taken: u64,
    /// Absent if the sender has left too long ago to remember.
    pub snapshot: Option<Box<StatusSnapshot>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Message {
    /// From here on, the end of this connection without a `Goodbye` means that the sender has died.
    Watch,
    Goodbye,
    /// These two are passed on by whoever has not heard them before.
    DeathNotice(DeathNotice),
    RevokeNotice(RevokeNotice),
    /// The sender is in no position to pass this on.
    Bounce(RevokeNotice),
    /// Asks for a status report in return.
    Ask(StatusReport),
    /// With the `taken` of the question that it answers, or zero.
    Tell(StatusReport, u64),
}

impl Message {
    /// Whether a rank that is leaving should stay a moment to deliver it.
    pub fn is_news(&self) -> bool {
        matches!(self, Self::DeathNotice(_) | Self::RevokeNotice(_))
    }
}
