//! What a GPU's memory holds at the peak of a step.
//!
//! Weights have 2 bytes, also as fp8 with a transposed copy. Gradients have 4, and Adam's state with its master weights
//! 12. Attention is fused, so its scores are never stored.

use serde::Serialize;

use super::shape::Matrix;
use super::{Plan, Recompute};
use crate::Axis;
use crate::workload::pipeline::warm_up;

const GIB: f64 = (1_u64 << 30) as f64;
/// For CUDA's context, the collective library's buffers, the kernels' workspaces and fragmentation.
const RESERVE_GIB: f64 = 4.0;

/// The memory of the fullest GPU, in GiB.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Memory {
    /// The stage that it is in.
    pub stage: u32,
    /// Its weights.
    pub weights_gib: f64,
    /// Their gradients.
    pub gradients_gib: f64,
    /// The optimiser's state.
    pub optimizer_gib: f64,
    /// What forward passes keep for backward passes.
    pub activations_gib: f64,
    /// What the libraries take.
    pub reserve_gib: f64,
    /// What the GPU has.
    pub capacity_gib: f64,
}

impl Memory {
    /// All that it needs.
    pub fn total_gib(&self) -> f64 {
        self.weights_gib + self.gradients_gib + self.optimizer_gib + self.activations_gib + self.reserve_gib
    }

    /// Whether the GPU has that much.
    pub fn fits(&self) -> bool {
        self.total_gib() <= self.capacity_gib
    }
}

impl Plan<'_> {
    /// The bytes that one layer keeps for one microbatch.
    fn kept(&self, has_experts: bool, recompute: Recompute) -> f64 {
        let model = self.model;
        let outer = self.outer_tokens() * f64::from(model.hidden);
        if recompute == Recompute::Full {
            return 2.0 * outer;
        }
        // The results of the norms and of the activation function are what selective recomputation drops.
        let cheap_bytes = if recompute == Recompute::None { self.operand_bytes() } else { 0.0 };
        let block = |[up, down]: [Matrix; 2]| 2.0 * up.outputs + cheap_bytes * down.inputs;
        let widths: f64 = model.attention_widths(self.groups.size(Axis::Tensor)).iter().sum();
        let attention = 2.0 * (widths + model.attended() / self.size(Axis::Tensor));
        let shared =
            2.0 * (2.0 + cheap_bytes) * outer + self.tokens() * (attention + block(self.shared_block(has_experts)));
        if !has_experts {
            return shared;
        }
        // An expert keeps its input too, and its result for the router's gradient.
        let received = self.routed_tokens() * self.size(Axis::ExpertTensor);
        let ends = f64::from(model.hidden) * (self.operand_bytes() * received + 2.0 * self.routed_tokens());
        shared + ends + received * block(self.expert())
    }

    /// An estimate for the fullest GPU.
    pub fn memory(&self) -> Memory {
        let stages = self.groups.size(Axis::Pipeline);
        let interleave = self.training.interleave;
        let recompute = self.training.recompute;
        let is_sparse = self.model.experts > 1;
        let kept = [false, true].map(|has_experts| self.kept(has_experts, recompute));
        // The layer that is being computed has all its activations, and about as many gradients of them.
        let working = self.kept(is_sparse, Recompute::None) * if recompute == Recompute::None { 1.0 } else { 2.0 };
        // The loss keeps the logits in bf16 and in f32.
        let logits = 6.0 * self.tokens() * f64::from(self.model.vocabulary) / self.size(Axis::Tensor);
        let largest_layer = self.held_in_layer(is_sparse).iter().sum::<f64>().max(self.embedding());
        let of_stage = |(stage, held): (u32, [f64; 2])| {
            let passes = u64::from(self.microbatches) * u64::from(interleave);
            let in_flight = (warm_up(stage, stages, interleave, self.microbatches) + 1).min(passes) as f64;
            let layers = self.layers_of(stage);
            let stored = in_flight * (layers[0] * kept[0] + layers[1] * kept[1]) / f64::from(interleave);
            let owned = self.owned(held);
            let whole = held[0] + held[1];
            // FSDP has the layer at work and the next one whole, and the gradients of the first.
            let with_gathered = |layers: f64| (owned + layers * largest_layer).min(whole);
            let [weights, gradients] = if self.gathers_layers() { [2.0, 1.0].map(with_gathered) } else { [whole; 2] };
            Memory {
                stage,
                weights_gib: 2.0 * weights / GIB,
                gradients_gib: 4.0 * gradients / GIB,
                optimizer_gib: 12.0 * owned / GIB,
                activations_gib: (stored + if stage + 1 == stages { working.max(logits) } else { working }) / GIB,
                reserve_gib: RESERVE_GIB,
                capacity_gib: self.gpu.datasheet().memory_gib,
            }
        };
        let all = (0..).zip(self.held_by_stages()).map(of_stage);
        all.max_by(|one, other| one.total_gib().total_cmp(&other.total_gib())).unwrap_or_default()
    }
}
