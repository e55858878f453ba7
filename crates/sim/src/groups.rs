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
        /// Ranks that hold the same weights, apart from experts. A context group is part of one.
        Data = "data",
        /// Ranks that hold successive layers.
        Pipeline = "pipeline",
        /// Ranks that share out the experts.
        Expert = "expert",
        /// Ranks that hold the same experts.
        ExpertData = "expert_data",
        /// Ranks that share each sample's tokens.
        Context = "context",
        /// Consecutive ranks that share each expert.
        ExpertTensor = "expert_tensor",
    }
}

/// The sizes of a job's groups.
///
/// A rank is `((stage * data + d) * context + c) * tensor + t`. For the experts the ranks of a stage are divided anew,
/// which Megatron calls folding: the same rank is `((stage * expert_data + d) * expert + e) * expert_tensor + t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Parallelism {
    world: u32,
    tensor: u32,
    data: u32,
    pipeline: u32,
    expert: u32,
    context: u32,
    expert_tensor: u32,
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
        Ok(Self { world, tensor, data: world / tensor / pipeline, pipeline, expert, context: 1, expert_tensor: tensor })
    }

    /// The same with context groups, and with experts that may be split over other ranks than a tensor group's.
    /// `expert_tensor` is by default `tensor`, or its largest divisor that leaves room for the expert groups.
    ///
    /// # Errors
    ///
    /// If a size is zero, or the sizes do not divide the world.
    pub fn folded(
        world: u32,
        [tensor, pipeline, context, expert]: [u32; 4],
        expert_tensor: Option<u32>,
    ) -> Result<Self> {
        let sizes = format!("tensor {tensor} x pipeline {pipeline} x context {context}");
        let product = u128::from(tensor) * u128::from(pipeline) * u128::from(context);
        ensure!(product > 0 && world > 0, "no size may be zero, but they are {sizes} in a world of {world}");
        ensure!(u128::from(world) % product == 0, "{sizes} = {product} does not divide the world of {world} ranks");
        let stage = world / pipeline;
        let fits = |split: &u32| stage.is_multiple_of(split.saturating_mul(expert));
        let usual = || (1..=tensor).rev().filter(|split| tensor.is_multiple_of(*split)).find(fits).unwrap_or(1);
        let expert_tensor = expert_tensor.unwrap_or_else(usual);
        ensure!(
            fits(&expert_tensor),
            "expert {expert} x expert tensor {expert_tensor} does not divide the {stage} ranks of a stage"
        );
        Ok(Self { world, tensor, data: stage / tensor / context, pipeline, expert, context, expert_tensor })
    }

    /// The ranks of a data group that get different samples: all but for context parallelism.
    pub fn replicas(&self) -> u32 {
        self.data
    }

    /// How many ranks there are.
    pub fn world(&self) -> u32 {
        self.world
    }

    /// The ranks in a group.
    pub fn size(&self, axis: Axis) -> u32 {
        match axis {
            Axis::Tensor => self.tensor,
            Axis::Data => self.data * self.context,
            Axis::Pipeline => self.pipeline,
            Axis::Expert => self.expert,
            Axis::ExpertData => self.world / self.pipeline / self.expert / self.expert_tensor,
            Axis::Context => self.context,
            Axis::ExpertTensor => self.expert_tensor,
        }
    }

    fn stride(&self, axis: Axis) -> u32 {
        match axis {
            Axis::Tensor | Axis::ExpertTensor => 1,
            Axis::Data | Axis::Context => self.tensor,
            Axis::Pipeline => self.world / self.pipeline,
            Axis::Expert => self.expert_tensor,
            Axis::ExpertData => self.expert_tensor * self.expert,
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

/// Such as `tensor 8, pipeline 4, data 32`. The other sizes are named where they are used.
impl std::fmt::Display for Parallelism {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "tensor {}, pipeline {}", self.tensor, self.pipeline)?;
        if self.context > 1 {
            write!(out, ", context {}", self.context)?;
        }
        write!(out, ", data {}", self.data)?;
        if self.expert > 1 {
            write!(out, ", expert {}", self.expert)?;
        }
        if self.expert_tensor != self.tensor {
            write!(out, ", expert tensor {}", self.expert_tensor)?;
        }
        Ok(())
    }
}
