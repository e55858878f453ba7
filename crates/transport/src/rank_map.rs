//! From a rank in a communicator to the rank in the job, and back.

use std::sync::Arc;

use tutti_plan::Rank;

/// Ranks of the job in a ring: all of them, or a communicator's.
#[derive(Clone, Default)]
pub struct Seating {
    pub size: u32,
    /// Each one's place in the job; empty if that is its rank here.
    pub places: Arc<[Rank]>,
}

impl Seating {
    pub fn place(&self, rank: Rank) -> Rank {
        self.places.get(rank as usize).copied().unwrap_or(rank)
    }

    pub fn rank(&self, place: Rank) -> Option<Rank> {
        match self.places.is_empty() {
            true => (place < self.size).then_some(place),
            false => self.places.iter().position(|&seated| seated == place).map(|rank| rank as Rank),
        }
    }
}
