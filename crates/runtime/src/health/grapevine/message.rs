//! What ranks on different hosts say to each other about a job's health. Ranks are named by their place in the job.

use serde::{Deserialize, Serialize};
use tutti_plan::Rank;

use crate::health::sketch::{Absence, Sketch};

/// A rank has been lost by one that was watching it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Rumor {
    pub place: Rank,
    pub absence: Absence,
    pub witness: Rank,
}

/// The first rank that is known to have given up on a communicator.
#[derive(Clone, Serialize, Deserialize)]
pub struct Alarm {
    pub tag: u64,
    pub place: Rank,
    pub sketch: Box<Sketch>,
}

/// The sender's state in a communicator.
#[derive(Clone, Serialize, Deserialize)]
pub struct Bulletin {
    pub tag: u64,
    /// When it was taken, by the sender's clock.
    pub taken: u64,
    /// Absent if the sender has left too long ago to remember.
    pub sketch: Option<Box<Sketch>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Message {
    /// From here on, the end of this connection without a `Goodbye` means that the sender has died.
    Watch,
    Goodbye,
    /// These two are passed on by whoever has not heard them before.
    Rumor(Rumor),
    Alarm(Alarm),
    /// The sender is in no position to pass this on.
    Bounce(Alarm),
    /// Asks for a bulletin in return.
    Ask(Bulletin),
    /// With the `taken` of the question that it answers, or zero.
    Tell(Bulletin, u64),
}

impl Message {
    /// Whether a rank that is leaving should stay a moment to deliver it.
    pub fn is_news(&self) -> bool {
        matches!(self, Self::Rumor(_) | Self::Alarm(_))
    }
}
