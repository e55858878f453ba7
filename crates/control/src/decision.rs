//! The outcome of a shrink, and a rank's vote for one.

use serde::{Deserialize, Serialize};

use crate::RankSet;

/// Who is in a new communicator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    /// How many shrinks of the old communicator have succeeded before. Each has at most one decision that holds.
    pub instance: u32,
    /// By their ranks in the old communicator.
    pub members: RankSet,
}

/// A decision that a rank has voted for, or knows to hold.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vote {
    pub decision: Decision,
    pub is_held: bool,
}
