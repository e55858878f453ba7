//! The arithmetic of ranks.

use super::{Axis, narrow, refusal, widen};
use crate::{Result, invalid};

/// The sizes of a job's groups. As in Megatron-LM, a rank is `((stage * expert_data + d) * expert + e) * tensor + t`,
/// and a data group is `expert` x `expert_data`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parallelism(tutti_sim::Parallelism);

impl Parallelism {
    /// Data groups take up the rest of the `world`.
    ///
    /// # Errors
    ///
    /// If a size is zero, or their product does not divide the world.
    pub fn new(world: usize, tensor: usize, pipeline: usize, expert: usize) -> Result<Self> {
        let sizes = tutti_sim::Parallelism::new(narrow(world)?, narrow(tensor)?, narrow(pipeline)?, narrow(expert)?);
        sizes.map(Self).map_err(refusal)
    }

    /// How many ranks the job has.
    pub fn world(&self) -> usize {
        self.0.world() as usize
    }

    /// How many ranks each group of this kind has.
    pub fn size(&self, axis: Axis) -> usize {
        self.0.size(axis.inner()) as usize
    }

    /// A rank's place in its group.
    ///
    /// # Errors
    ///
    /// If the job has no such rank.
    pub fn index(&self, axis: Axis, rank: usize) -> Result<usize> {
        Ok(self.0.index(axis.inner(), self.member(rank)?) as usize)
    }

    /// The ranks of a rank's group, ascending. The first can serve as the colour of a
    /// [`split`](crate::Communicator::split).
    ///
    /// # Errors
    ///
    /// If the job has no such rank.
    pub fn group(&self, axis: Axis, rank: usize) -> Result<Vec<usize>> {
        Ok(widen(self.0.group(axis.inner(), self.member(rank)?)))
    }

    /// All groups of this kind, in the order of their first ranks.
    pub fn groups(&self, axis: Axis) -> Vec<Vec<usize>> {
        self.0.groups(axis.inner(), 0..self.0.world()).into_iter().map(widen).collect()
    }

    fn member(&self, rank: usize) -> Result<u32> {
        let world = self.world();
        if rank < world { narrow(rank) } else { Err(invalid(format_args!("there is no rank {rank} among {world}"))) }
    }
}
