//! Which ranks of a training job work together, in the order of Megatron-LM and SimAI.

use serde::Serialize;

use crate::Result;
use crate::error::ensure;
use crate::text::named;

named! {
    /// A way in which a job is parallel.
    Axis, "group" {
        /// Consecutive ranks that share each layer.
        Tensor = "tensor",
        /// Ranks that hold the same weights, apart from experts.
        Data = "data",
        /// Ranks that hold successive layers.
        Pipeline = "pipeline",
        /// Part of a data-parallel group that shares out the experts.
        Expert = "expert",
        /// Ranks that hold the same experts.
        ExpertData = "expert_data",
    }
}

/// The sizes of a job's groups. A rank is `((pipeline * expert_data + d) * expert + e) * tensor + t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Parallelism {
    world: u32,
    tensor: u32,
    data: u32,
    pipeline: u32,
    expert: u32,
}

impl Parallelism {
    /// Data parallelism takes up the rest of the world.
    ///
    /// # Errors
    ///
    /// If a size is zero, or the sizes do not divide the world.
    pub fn new(world: u32, tensor: u32, pipeline: u32, expert: u32) -> Result<Self> {
        let sizes = format!("tensor {tensor} x pipeline {pipeline} x expert {expert}");
        let product = u128::from(tensor) * u128::from(pipeline) * u128::from(expert);
        ensure!(product > 0 && world > 0, "no size may be zero, but they are {sizes} in a world of {world}");
        ensure!(u128::from(world) % product == 0, "{sizes} = {product} does not divide the world of {world} ranks");
        Ok(Self { world, tensor, data: world / tensor / pipeline, pipeline, expert })
    }

    /// How many ranks there are.
    pub fn world(&self) -> u32 {
        self.world
    }

    /// The ranks in a group.
    pub fn size(&self, axis: Axis) -> u32 {
        match axis {
            Axis::Tensor => self.tensor,
            Axis::Data => self.data,
            Axis::Pipeline => self.pipeline,
            Axis::Expert => self.expert,
            Axis::ExpertData => self.data / self.expert,
        }
    }

    fn stride(&self, axis: Axis) -> u32 {
        match axis {
            Axis::Tensor => 1,
            Axis::Data | Axis::Expert => self.tensor,
            Axis::Pipeline => self.tensor * self.data,
            Axis::ExpertData => self.tensor * self.expert,
        }
    }

    /// A rank's place in its group.
    pub fn index(&self, axis: Axis, rank: u32) -> u32 {
        rank / self.stride(axis) % self.size(axis)
    }

    /// The group of a rank, in order.
    pub fn group(&self, axis: Axis, rank: u32) -> impl ExactSizeIterator<Item = u32> + use<> {
        let stride = self.stride(axis);
        let first = rank - self.index(axis, rank) * stride;
        (0..self.size(axis)).map(move |index| first + index * stride)
    }

    /// The groups whose first ranks are among `ranks`.
    pub fn groups(&self, axis: Axis, ranks: std::ops::Range<u32>) -> Vec<Vec<u32>> {
        ranks.filter(|&rank| self.index(axis, rank) == 0).map(|rank| self.group(axis, rank).collect()).collect()
    }
}
