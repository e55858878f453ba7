//! From a rank in a communicator to the rank in the job, and back.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A process or thread's number in one communicator, from zero.
pub type Rank = u32;

/// A rank's number in the job's first communicator. Addresses and deaths are known by it. A [`Rank`] is a number in one
/// communicator, which a [`RankMap`] turns into this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WorldRank(pub u32);

impl WorldRank {
    /// For a table with an entry for each rank of the job.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for WorldRank {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// The members of a communicator.
#[derive(Clone, Default)]
pub struct RankMap {
    /// How many there are.
    pub size: u32,
    /// Each one's world rank; empty if that is its rank here.
    pub world_ranks: Arc<[WorldRank]>,
}

impl RankMap {
    /// The world rank of a member.
    pub fn world_rank(&self, rank: Rank) -> WorldRank {
        self.world_ranks.get(rank as usize).copied().unwrap_or(WorldRank(rank))
    }

    /// The rank here of `world_rank`, if it is a member.
    pub fn rank(&self, world_rank: WorldRank) -> Option<Rank> {
        if self.world_ranks.is_empty() {
            return (world_rank.0 < self.size).then_some(world_rank.0);
        }
        // The members are mostly in the job's order.
        let in_order =
            self.world_ranks.binary_search(&world_rank).ok().filter(|&at| self.world_ranks[at] == world_rank);
        in_order.or_else(|| self.world_ranks.iter().position(|&member| member == world_rank)).map(|rank| rank as Rank)
    }
}
