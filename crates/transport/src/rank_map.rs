//! From a rank in a communicator to the rank in the job, and back.

use std::sync::Arc;

use tutti_plan::Rank;

/// Ranks of the job in a ring: all of them, or a communicator's.
#[derive(Clone, Default)]
pub struct RankMap {
    pub size: u32,
    /// Each one's world rank; empty if that is its rank here.
    pub world_ranks: Arc<[Rank]>,
}

impl RankMap {
    pub fn world_rank(&self, rank: Rank) -> Rank {
        self.world_ranks.get(rank as usize).copied().unwrap_or(rank)
    }

    pub fn rank(&self, world_rank: Rank) -> Option<Rank> {
        match self.world_ranks.is_empty() {
            true => (world_rank < self.size).then_some(world_rank),
            false => self.world_ranks.iter().position(|&member| member == world_rank).map(|rank| rank as Rank),
        }
    }
}
