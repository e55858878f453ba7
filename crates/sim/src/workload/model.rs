//! A transformer's training step, from its shape, as Megatron-LM runs it.
//!
//! Weights and activations have 16 bits and gradients 32. Tensor groups split the sequence between layers, and data
//! groups share out the optimiser: each layer's gradients are reduce-scattered behind the last backward pass, and the
//! new weights are gathered at the end.

use std::rc::Rc;

use serde::Serialize;

use super::{Action, Call, Part, Task, Workload};
use crate::Operation::{self, Allgather, Alltoall, ReduceScatter};
use crate::cluster::GBYTE;
use crate::error::{ensure, error};
use crate::text::{quoted, same_name};
use crate::{Axis, Gpu, Parallelism, Result};

/// The shape of a decoder, dense or a mixture of experts.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Model {
    /// What reports call it.
    pub name: String,
    /// Each has attention and a feed-forward block.
    pub layers: u32,
    /// The width of the activations.
    pub hidden: u32,
    /// The width of the keys, and of the values.
    pub key_value: u32,
    /// The width of a feed-forward block, or of one expert.
    pub feed_forward: u32,
    /// Whether such a block has three matrices and not two.
    #[serde(rename = "gated")]
    pub is_gated: bool,
    /// One for a dense model.
    pub experts: u32,
    /// The experts that each token goes to.
    pub top_k: u32,
    /// The tokens that it knows.
    pub vocabulary: u32,
    /// The tokens of a sample.
    pub sequence: u32,
}

/// How a model is trained, apart from its groups.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Training {
    /// The samples of a step; a microbatch for each GPU unless given.
    pub global_batch: Option<u32>,
    /// The samples of a microbatch.
    pub micro_batch: u32,
    /// The parts of the model that each stage holds.
    pub interleave: u32,
    /// The share of a GPU's peak rate that its computation reaches.
    pub efficiency: f64,
    /// Whether a backward pass computes the activations again.
    pub recompute: bool,
}

impl Default for Training {
    fn default() -> Self {
        Self { global_batch: None, micro_batch: 1, interleave: 1, efficiency: 0.55, recompute: false }
    }
}

impl Training {
    /// The samples of a step on `world` GPUs.
    pub fn samples(&self, world: u32) -> u64 {
        self.global_batch.map_or(u64::from(world) * u64::from(self.micro_batch), u64::from)
    }
}

/// The width of a head of attention in all known models.
const HEAD: u32 = 128;

/// Layers, hidden, key and value, feed-forward, experts, top k, vocabulary and sequence.
const KNOWN: [(&str, [u32; 8]); 7] = [
    ("gpt3-13b", [40, 5120, 5120, 20480, 1, 1, 50257, 2048]),
    ("gpt3-175b", [96, 12288, 12288, 49152, 1, 1, 50257, 2048]),
    ("llama3-8b", [32, 4096, 1024, 14336, 1, 1, 128_256, 8192]),
    ("llama3-70b", [80, 8192, 1024, 28672, 1, 1, 128_256, 8192]),
    ("llama3-405b", [126, 16384, 1024, 53248, 1, 1, 128_256, 8192]),
    ("mixtral-8x7b", [32, 4096, 1024, 14336, 8, 2, 32000, 4096]),
    ("mixtral-8x22b", [56, 6144, 1024, 16384, 8, 2, 32768, 4096]),
];

impl std::str::FromStr for Model {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = KNOWN.into_iter().find(|(name, _)| same_name(name, text));
        let (name, [layers, hidden, key_value, feed_forward, experts, top_k, vocabulary, sequence]) = known
            .ok_or_else(|| {
                error!(
                    "{} is not a known model; the choices are {}",
                    quoted(text),
                    KNOWN.map(|(name, _)| name).join(", ")
                )
            })?;
        let (name, is_gated) = (name.into(), !name.starts_with("gpt"));
        Ok(Self { name, layers, hidden, key_value, feed_forward, is_gated, experts, top_k, vocabulary, sequence })
    }
}

impl Model {
    /// The weights of a layer's attention, of one of its experts, and of the embedding.
    fn weights(&self) -> [f64; 3] {
        let [hidden, key_value, inner, words] =
            [self.hidden, self.key_value, self.feed_forward, self.vocabulary].map(f64::from);
        [2.0 * (hidden + key_value), if self.is_gated { 3.0 } else { 2.0 } * inner, words].map(|width| width * hidden)
    }

    /// How many weights it has.
    pub fn parameters(&self) -> f64 {
        let [attention, expert, embedding] = self.weights();
        f64::from(self.layers) * (attention + f64::from(self.experts) * expert) + 2.0 * embedding
    }

    /// What a step of `total_us` on `world` GPUs trains on in a second.
    pub fn tokens_per_s(&self, training: &Training, world: u32, total_us: f64) -> f64 {
        training.samples(world) as f64 * f64::from(self.sequence) * 1e6 / total_us
    }

    /// The forward operations for a token in a layer's attention, in its experts, and in the output layer.
    fn operations(&self) -> [f64; 3] {
        let [attention, expert, embedding] = self.weights();
        let scores = f64::from(self.sequence) * f64::from(self.hidden);
        [attention + scores, f64::from(self.top_k) * expert, embedding].map(|products| 2.0 * products)
    }

    /// A rank's weights in a layer: those that all its data group holds, and those of its experts.
    fn held(&self, groups: &Parallelism) -> [(Axis, f64); 2] {
        let [attention, expert, _] = self.weights();
        let tensor = f64::from(groups.size(Axis::Tensor));
        let experts = f64::from(self.experts / groups.size(Axis::Expert)) * expert;
        let [shared, own] = if self.experts > 1 { [attention, experts] } else { [attention + experts, 0.0] };
        [(Axis::Data, shared / tensor), (Axis::ExpertData, own / tensor)]
    }

    pub(super) fn check(&self, training: &Training) -> Result<()> {
        let sizes = [
            ("layers", self.layers, 1 << 12),
            ("hidden", self.hidden, 1 << 20),
            ("key_value", self.key_value, 1 << 20),
            ("feed_forward", self.feed_forward, 1 << 22),
            ("experts", self.experts, 1 << 16),
            ("top_k", self.top_k, self.experts),
            ("vocabulary", self.vocabulary, 1 << 24),
            ("sequence", self.sequence, 1 << 24),
            ("micro_batch", training.micro_batch, 1 << 16),
            ("global_batch", training.global_batch.unwrap_or(1), 1 << 30),
            ("interleave", training.interleave, self.layers),
        ];
        for (name, size, most) in sizes {
            ensure!((1..=most).contains(&size), "{name} must be from 1 to {most}, not {size}");
        }
        ensure!(
            (0.001..=1.0).contains(&training.efficiency),
            "efficiency must be from 0.001 to 1, not {}",
            training.efficiency
        );
        Ok(())
    }

    /// How many microbatches a step has.
    pub(super) fn microbatches(&self, groups: &Parallelism, training: &Training) -> Result<u32> {
        self.check(training)?;
        let [tensor, data, stages, expert] =
            [Axis::Tensor, Axis::Data, Axis::Pipeline, Axis::Expert].map(|it| groups.size(it));
        let micro = u64::from(training.micro_batch);
        let interleave = training.interleave;
        let global = training.samples(groups.world());
        ensure!(
            self.hidden.is_multiple_of(tensor),
            "tensor {tensor} does not divide the hidden size of {}",
            self.hidden
        );
        ensure!(self.experts.is_multiple_of(expert), "expert {expert} does not divide the {} experts", self.experts);
        ensure!(
            stages <= (self.layers + 2) / interleave,
            "pipeline {stages} x interleave {interleave} is more than the {} layers, the embedding and the output",
            self.layers
        );
        ensure!(
            global.is_multiple_of(u64::from(data) * micro),
            "data {data} x micro batch {micro} does not divide the global batch of {global}"
        );
        let count = (global / u64::from(data) / micro) as u32;
        let can_interleave = interleave == 1 || (stages > 1 && count.is_multiple_of(stages));
        ensure!(can_interleave, "interleaving needs several stages that divide the {count} microbatches, not {stages}");
        Ok(count)
    }

    /// An estimate of the first stage's memory: weights, gradients, its share of the optimiser, and activations.
    pub(super) fn memory_gib(&self, groups: &Parallelism, training: &Training, microbatches: u32) -> f64 {
        let [tensor, data, stages] = [Axis::Tensor, Axis::Data, Axis::Pipeline].map(|it| groups.size(it));
        let layers = f64::from(self.layers.div_ceil(stages));
        let state = |(axis, weights): (Axis, f64)| weights * (6.0 + 12.0 / f64::from(groups.size(axis)));
        let embeddings = self.weights()[2] * if stages == 1 { 2.0 } else { 1.0 } / f64::from(tensor)
            * (6.0 + 12.0 / f64::from(data));
        let [hidden, inner] = [f64::from(self.hidden), f64::from(self.feed_forward) * f64::from(self.top_k)];
        let kept = if training.recompute { 2.0 * hidden } else { 18.0 * hidden + 4.0 * inner };
        let tokens = f64::from(self.sequence) * f64::from(training.micro_batch) / f64::from(tensor);
        let extra = if training.interleave > 1 { f64::from(stages - 1) / f64::from(training.interleave) } else { 0.0 };
        let in_flight = (f64::from(stages) + extra).min(microbatches.into());
        (layers * (self.held(groups).map(state).iter().sum::<f64>() + kept * tokens * in_flight) + embeddings)
            / f64::from(1 << 30)
    }

    /// The microseconds of a microbatch's forward and backward passes on one GPU at its peak rate.
    pub(super) fn ideal_us(&self, gpu: Gpu, training: &Training) -> f64 {
        let [attention, experts, output] = self.operations();
        let tokens = f64::from(self.sequence) * f64::from(training.micro_batch);
        3.0 * tokens * (f64::from(self.layers) * (attention + experts) + output) / (gpu.datasheet().teraflops * 1e6)
    }

    /// A step on GPUs of one kind. Tokens are spread evenly over the experts.
    ///
    /// # Errors
    ///
    /// If a size is out of range, or the groups do not divide the model or the batch.
    pub fn workload(&self, gpu: Gpu, groups: Parallelism, training: &Training) -> Result<Workload> {
        let microbatches = self.microbatches(&groups, training)?;
        let sheet = gpu.datasheet();
        let tensor = f64::from(groups.size(Axis::Tensor));
        let stages = groups.size(Axis::Pipeline);
        let tokens = f64::from(self.sequence) * f64::from(training.micro_batch);
        let activations = 2.0 * tokens * f64::from(self.hidden);
        let call = |axis, operation, bytes: f64| Call { axis, operation, bytes: bytes.ceil() as u64 };
        let task = |name: &str, action| Task { name: name.into(), action };

        // A block is the same backward as forward, at twice the computation.
        let block = |name: &str, operations: f64, copies: f64, is_routed: bool, times: f64| {
            let time_us = times * tokens * operations / tensor / (sheet.teraflops * 1e6 * training.efficiency);
            let route = is_routed.then(|| Action::Block(call(Axis::Expert, Alltoall, copies * activations / tensor)));
            let split = |operation: Operation| Some(Action::Block(call(Axis::Tensor, operation, copies * activations)));
            let actions = [route, split(Allgather), Some(Action::Compute(time_us)), split(ReduceScatter), route];
            actions.into_iter().flatten().map(|action| task(name, action)).collect::<Vec<_>>()
        };
        let [attention, experts, output] = self.operations();
        let held = self.held(&groups);
        let blocks = |way: &str, times| {
            let name = if self.experts > 1 { "experts" } else { "feed-forward" };
            let second = block(&format!("{name}{way}"), experts, self.top_k.into(), self.experts > 1, times);
            [block(&format!("attention{way}"), attention, 1.0, false, times), second]
        };
        let sync = |(axis, weights): (Axis, f64)| {
            task("gradients", Action::StartLast(call(axis, ReduceScatter, 4.0 * weights)))
        };
        let forward = blocks("", 1.0).concat();
        let [attention, experts] = blocks(" backward", 2.0);
        let again = if training.recompute { blocks(" again", 1.0).concat() } else { Vec::new() };
        let backward = [again, experts, attention, held.map(sync).into()].concat();

        let count = stages * training.interleave;
        let embedding = (Axis::Data, self.weights()[2] / tensor);
        let part = |at: u32| {
            // The last part has the output layer too, so it is the last to get a layer that is left over. Where two
            // parts get none, the other is the one with the embedding.
            let turn = if count == self.layers + 2 { (at + count - 1) % count } else { at };
            let layers = (self.layers / count + u32::from(turn < self.layers % count)) as usize;
            let mut part: Part =
                [&forward, &backward].map(|tasks| tasks.iter().cycle().take(layers * tasks.len()).cloned().collect());
            if at == 0 {
                part[1].push(sync(embedding));
            }
            if at + 1 == count {
                part[0].extend(block("output", output, 1.0, false, 1.0));
                part[1].splice(
                    ..0,
                    block("output backward", output, 1.0, false, 2.0).into_iter().chain([sync(embedding)]),
                );
            }
            Rc::new(part)
        };
        let mut weights = held.map(|(axis, weights)| (axis, weights * f64::from(self.layers.div_ceil(stages))));
        weights[0].1 += embedding.1 * if stages == 1 { 2.0 } else { 1.0 };
        // Adam reads and writes 30 bytes for each weight.
        let updated: f64 = weights.iter().map(|&(axis, weights)| weights / f64::from(groups.size(axis))).sum();
        let update = [Action::Join, Action::Compute(30.0 * updated / (sheet.memory_gbyte * GBYTE))]
            .map(|it| task("optimiser", it));
        let gather =
            weights.map(|(axis, weights)| task("weights", Action::Block(call(axis, Allgather, 2.0 * weights))));
        let memory_gib = self.memory_gib(&groups, training, microbatches);
        let mut notes = Vec::new();
        if memory_gib > sheet.memory_gib {
            notes.push(format!("a GPU would need about {memory_gib:.0} GiB, and has {}", sheet.memory_gib));
        }
        if groups.size(Axis::Tensor) > (self.key_value / HEAD).max(1) {
            notes.push(format!(
                "tensor {tensor} leaves a rank less than one head of keys, taken as {HEAD} wide; copies of heads are not counted"
            ));
        }
        Ok(Workload {
            name: self.name.clone(),
            parallelism: groups,
            notes,
            microbatches,
            parts: (0..count).map(part).collect(),
            boundary_bytes: (activations / tensor).ceil() as u64,
            before: Vec::new(),
            after: [update, gather].concat(),
        })
    }
}
