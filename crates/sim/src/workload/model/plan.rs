//! A model laid out on GPUs: what each rank holds, and how many tokens pass it.

use std::ops::Range;

use super::shape::{Matrix, weights};
use super::{Model, Precision, Sharding, Training};
use crate::error::ensure;
use crate::{Axis, Gpu, Parallelism, Result};

/// A model, its groups and its training, which are known to fit each other.
#[derive(Clone, Debug)]
pub struct Plan<'a> {
    /// The shape.
    pub model: &'a Model,
    /// The kind of GPU.
    pub gpu: Gpu,
    /// The sizes of the groups.
    pub groups: Parallelism,
    /// The other choices.
    pub training: Training,
    pub(super) microbatches: u32,
    /// The layers of each part. Stages take the parts in turn.
    pub(super) parts: Vec<Range<u32>>,
}

/// A rank's weights that its data group holds too, and those of its experts.
pub(super) type Held = [f64; 2];
/// The groups that hold each of them.
pub(super) const HOLDERS: [Axis; 2] = [Axis::Data, Axis::ExpertData];

/// The first part has the embedding too, and the last the output layer, so they are the last to get a layer more.
fn even_layers(layers: u32, parts: u32) -> Vec<u32> {
    let turn = |at: u32| match at {
        _ if at + 1 == parts => at,
        0 => parts - 2,
        _ => at - 1,
    };
    (0..parts).map(|at| layers / parts + u32::from(turn(at) < layers % parts)).collect()
}

impl<'a> Plan<'a> {
    /// # Errors
    ///
    /// If a size is out of range, or the groups do not divide the model or the batch.
    pub fn new(model: &'a Model, gpu: Gpu, groups: Parallelism, training: Training) -> Result<Self> {
        model.check()?;
        training.check(gpu)?;
        let Model { layers, hidden, experts, sequence, .. } = *model;
        let [tensor, stages, context, expert] =
            [Axis::Tensor, Axis::Pipeline, Axis::Context, Axis::Expert].map(|axis| groups.size(axis));
        let data = groups.replicas();
        let micro = u64::from(training.micro_batch);
        let interleave = training.interleave;
        let global = training.samples(groups.world());
        ensure!(hidden.is_multiple_of(tensor), "tensor {tensor} does not divide the hidden size of {hidden}");
        ensure!(experts.is_multiple_of(expert), "expert {expert} does not divide the {experts} experts");
        ensure!(sequence.is_multiple_of(context), "context {context} does not divide the sequence of {sequence}");
        ensure!(
            stages <= (layers + 2) / interleave,
            "pipeline {stages} x interleave {interleave} is more than the {layers} layers, the embedding and the output"
        );
        ensure!(interleave == 1 || stages > 1, "interleaving needs a pipeline of several stages");
        ensure!(
            global.is_multiple_of(u64::from(data) * micro),
            "data {data} x micro batch {micro} does not divide the global batch of {global}"
        );
        let count = stages * interleave;
        let sizes = training.stage_layers.clone().unwrap_or_else(|| even_layers(layers, count));
        let given = sizes.len();
        ensure!(
            given == count as usize,
            "--stage-layers has {given} numbers, but pipeline {stages} x interleave {interleave} is {count}"
        );
        let sum: u64 = sizes.iter().copied().map(u64::from).sum();
        ensure!(sum == u64::from(layers), "--stage-layers adds up to {sum}, but the model has {layers} layers");
        let mut end = 0;
        let next = |size: u32| {
            end += size;
            end - size..end
        };
        let parts = sizes.into_iter().map(next).collect();
        let microbatches = (global / u64::from(data) / micro) as u32;
        ensure!(
            interleave == 1 || microbatches >= stages,
            "interleaving needs a microbatch for each of the {stages} stages, but a step has {microbatches}; \
             raise the global batch, or do not interleave"
        );
        Ok(Self { model, gpu, groups, training, microbatches, parts })
    }

    /// The flags of `tutti sim model` for what a sweep chooses.
    pub fn flags(&self) -> String {
        let [tensor, stages, context, expert, split] =
            [Axis::Tensor, Axis::Pipeline, Axis::Context, Axis::Expert, Axis::ExpertTensor]
                .map(|it| self.groups.size(it));
        let Training { interleave, micro_batch, recompute, sharding, .. } = self.training;
        let experts = if self.model.experts > 1 { format!(" --ep {expert} --etp {split}") } else { String::new() };
        format!(
            "--tp {tensor} --pp {stages} --cp {context}{experts} --interleave {interleave} --micro-batch {micro_batch} \
             --global-batch {} --recompute {recompute} --sharding {sharding}",
            self.training.samples(self.groups.world())
        )
    }

    /// How many microbatches a step has.
    pub fn microbatches(&self) -> u32 {
        self.microbatches
    }

    /// The layers of each part, in the order that a microbatch passes them.
    pub fn stage_layers(&self) -> Vec<u32> {
        self.parts.iter().map(|part| part.len() as u32).collect()
    }

    /// The GPU's peak rate in the plan's precision, in TFLOP/s.
    pub fn peak_teraflops(&self) -> f64 {
        self.gpu.datasheet().teraflops * if self.is_fp8() { 2.0 } else { 1.0 }
    }

    pub(super) fn is_fp8(&self) -> bool {
        self.training.precision == Precision::Fp8
    }

    /// The bytes of an input of a matrix, and of a weight that is gathered for it.
    pub(super) fn operand_bytes(&self) -> f64 {
        if self.is_fp8() { 1.0 } else { 2.0 }
    }

    /// Whether weights are gathered layer by layer in every pass. In a pipeline, FSDP keeps them for the whole step.
    pub(crate) fn gathers_layers(&self) -> bool {
        self.training.sharding == Sharding::Full && self.groups.size(Axis::Pipeline) == 1
    }

    pub(super) fn size(&self, axis: Axis) -> f64 {
        self.groups.size(axis).into()
    }

    /// The tokens of a microbatch on a rank.
    pub(super) fn tokens(&self) -> f64 {
        f64::from(self.model.sequence) * f64::from(self.training.micro_batch) / self.size(Axis::Context)
    }

    /// The same between the matrices, where the norms are.
    pub(super) fn outer_tokens(&self) -> f64 {
        self.tokens() / if self.training.is_sequence_parallel { self.size(Axis::Tensor) } else { 1.0 }
    }

    /// The copies of tokens that a rank sends to experts.
    pub(super) fn routed_tokens(&self) -> f64 {
        self.tokens() / self.size(Axis::Tensor) * f64::from(self.model.top_k)
    }

    pub(super) fn local_experts(&self) -> f64 {
        f64::from(self.model.experts) / self.size(Axis::Expert)
    }

    /// A rank's part of one expert.
    pub(super) fn expert(&self) -> [Matrix; 2] {
        self.model.block(f64::from(self.model.feed_forward) / self.size(Axis::ExpertTensor))
    }

    /// A rank's part of the block that all of a layer's tokens pass.
    pub(super) fn shared_block(&self, has_experts: bool) -> [Matrix; 2] {
        self.model.block(self.model.shared_width(has_experts) / self.size(Axis::Tensor))
    }

    pub(super) fn held_in_layer(&self, has_experts: bool) -> Held {
        let attention = weights(&self.model.attention(self.groups.size(Axis::Tensor)));
        let shared = attention + weights(&self.shared_block(has_experts));
        if !has_experts {
            return [shared, 0.0];
        }
        [shared + self.model.router().weights(), self.local_experts() * weights(&self.expert())]
    }

    /// A rank's part of the embedding, or of the output layer.
    pub(super) fn embedding(&self) -> f64 {
        self.model.embedding() / self.size(Axis::Tensor)
    }

    /// Whether the output layer's weights are apart from the embedding's on their rank.
    pub(super) fn has_own_output(&self) -> bool {
        !self.model.is_tied || self.groups.size(Axis::Pipeline) > 1
    }

    /// A stage's dense layers, and its layers with experts.
    pub(super) fn layers_of(&self, stage: u32) -> [f64; 2] {
        let parts = self.parts.iter().skip(stage as usize).step_by(self.groups.size(Axis::Pipeline) as usize);
        let mut counts = [0.0; 2];
        for layer in parts.cloned().flatten() {
            counts[usize::from(self.model.has_experts(layer))] += 1.0;
        }
        counts
    }

    /// The weights of each stage's ranks.
    pub(super) fn held_by_stages(&self) -> Vec<Held> {
        let stages = self.groups.size(Axis::Pipeline);
        let [dense, sparse] = [false, true].map(|has_experts| self.held_in_layer(has_experts));
        let held = |stage: u32| {
            let counts = self.layers_of(stage);
            let ends = u32::from(stage == 0) + u32::from(stage + 1 == stages && self.has_own_output());
            [counts[0] * dense[0] + counts[1] * sparse[0] + f64::from(ends) * self.embedding(), counts[1] * sparse[1]]
        };
        (0..stages).map(held).collect()
    }

    /// The weights whose optimiser state is on a rank that holds `held`.
    pub(super) fn owned(&self, held: Held) -> f64 {
        let ranks = |at: usize| if self.training.sharding == Sharding::None { 1.0 } else { self.size(HOLDERS[at]) };
        held[0] / ranks(0) + held[1] / ranks(1)
    }
}
