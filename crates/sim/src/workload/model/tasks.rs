//! A whole step: the layers of each part, the gradients' calls, and the optimiser.

use std::rc::Rc;

use serde::Serialize;

use super::kernels::Kernels;
use super::layers::{beside, call, compute_us, task};
use super::plan::{HOLDERS, Held};
use super::{Memory, Plan, Sharding};
use crate::Operation::{Allgather, Allreduce, ReduceScatter};
use crate::workload::{Action, Part, Task, Workload};
use crate::{Axis, Constants, Gpu};

/// The bytes that Adam reads and writes for a weight, with the norm of the gradients.
const ADAM_BYTES: f64 = 34.0;

/// What a step's time means for a run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Forecast {
    /// Of all GPUs together.
    pub tokens_per_s: f64,
    /// The rate of the model's operations on each GPU.
    pub teraflops: f64,
    /// That as a share of the GPU's peak in the run's precision.
    pub utilization: f64,
    /// What the fullest GPU needs, and for what.
    pub memory_gib: f64,
    /// See `memory_gib`.
    pub memory: Memory,
    /// The tokens of the whole run.
    pub tokens: f64,
    /// What they take, with no pause for checkpoints or faults.
    pub days: f64,
    /// The same, times the GPUs.
    pub gpu_hours: f64,
}

/// Gradients that wait until there are enough for a call.
struct Buckets<'a> {
    plan: &'a Plan<'a>,
    waiting: Held,
}

impl Buckets<'_> {
    /// As in Megatron-LM, a bucket has 40 million weights, or a million for each rank if that is more.
    fn add(&mut self, held: Held, tasks: &mut Vec<Task>, is_last: bool) {
        let plan = self.plan;
        let operation = if plan.training.sharding == Sharding::None { Allreduce } else { ReduceScatter };
        for (at, axis) in HOLDERS.into_iter().enumerate().filter(|&(_, axis)| plan.groups.size(axis) > 1) {
            self.waiting[at] += held[at];
            let is_due = is_last || self.waiting[at] >= 1e6 * plan.size(axis).max(40.0);
            if is_due && self.waiting[at] > 0.0 && !plan.gathers_layers() {
                let bytes = 4.0 * std::mem::take(&mut self.waiting[at]);
                tasks.push(task("gradients", Action::StartLast(call(axis, operation, bytes))));
            }
        }
    }
}

impl Plan<'_> {
    fn parts(&self, kernels: &Kernels) -> Vec<Rc<Part>> {
        let kinds = [false, self.model.experts > 1];
        let layers = kinds.map(|has_experts| kernels.layer(has_experts));
        let held = kinds.map(|has_experts| self.held_in_layer(has_experts));
        let part = |at: usize| {
            // The passes and the weights of each thing in the part, in order.
            let embedding = (at == 0).then(|| kernels.embedding());
            let output = (at + 1 == self.parts.len()).then(|| kernels.output());
            let mut pieces = Vec::from_iter(embedding.iter().map(|part| (part, [self.embedding(), 0.0])));
            let kinds = self.parts[at].clone().map(|layer| usize::from(self.model.has_experts(layer)));
            pieces.extend(kinds.map(|kind| (&layers[kind], held[kind])));
            let own_output = if self.has_own_output() { self.embedding() } else { 0.0 };
            pieces.extend(output.iter().map(|part| (part, [own_output, 0.0])));

            let forward = pieces.iter().flat_map(|(part, _)| &part[0]).cloned().collect();
            let mut backward = Vec::new();
            let mut buckets = Buckets { plan: self, waiting: [0.0; 2] };
            for (place, (part, held)) in pieces.iter().enumerate().rev() {
                backward.extend_from_slice(&part[1]);
                buckets.add(*held, &mut backward, place == 0);
            }
            Rc::new([forward, backward])
        };
        (0..self.parts.len()).map(part).collect()
    }

    /// The optimiser, and the gathers of its new weights. Those run beside the next step's first forward passes.
    fn update(&self, kernels: &Kernels, parts: &[Rc<Part>]) -> Vec<Task> {
        let held =
            self.held_by_stages().into_iter().fold([0.0_f64; 2], |most, it| [most[0].max(it[0]), most[1].max(it[1])]);
        let update_us = kernels.bytes_us(ADAM_BYTES * self.owned(held));
        let mut tasks = vec![task("optimiser", Action::Join), task("optimiser", Action::Compute(update_us))];
        if self.training.sharding != Sharding::None && !self.gathers_layers() {
            let stages = self.size(Axis::Pipeline);
            let forward_us = parts.iter().map(|part| compute_us(&part[0])).sum::<f64>() / stages;
            // The first microbatch needs a stage's last weights in its last part, after a round in each of the others.
            // The first layer's are needed at once.
            let interleave = f64::from(self.training.interleave);
            let passes = (interleave - 1.0) * stages.min(self.microbatches.into()) + 1.0;
            let layers = (f64::from(self.model.layers) / stages).max(1.0);
            let window_us = forward_us * passes / interleave;
            let calls = [0, 1].map(|at| call(HOLDERS[at], Allgather, 2.0 * held[at]));
            for mut task in beside(self, "weights", &calls, window_us) {
                if let Action::Block(_, overlap) = &mut task.action {
                    overlap.share = 1.0 - 1.0 / layers;
                }
                tasks.push(task);
            }
        }
        tasks
    }

    fn notes(&self) -> Vec<String> {
        let model = self.model;
        let tensor = self.groups.size(Axis::Tensor);
        let mut notes = model.notes.clone();
        if !model.heads.is_multiple_of(tensor) {
            notes.push(format!("tensor {tensor} does not divide the {} heads, which Megatron-LM refuses", model.heads));
        }
        let stages = self.groups.size(Axis::Pipeline);
        if self.training.interleave > 1 && !self.microbatches.is_multiple_of(stages) {
            notes.push(format!(
                "the {stages} stages do not divide the {} microbatches, which Megatron-LM's usual interleaving needs",
                self.microbatches
            ));
        }
        if tensor > model.key_heads() {
            notes.push(format!(
                "tensor {tensor} leaves a rank less than one head of keys, so ranks hold copies of them"
            ));
        }
        if self.gpu == Gpu::A100 && self.training.efficiency.is_none() {
            let note = "the built-in constants of A100 are from runs without FlashAttention, which is faster";
            notes.push(format!("{note}; --efficiency or `tutti sim fit` gives your software's"));
        }
        if self.training.sharding == Sharding::Full && !self.gathers_layers() {
            notes.push("in a pipeline, full sharding keeps whole weights and gradients during a step".into());
        }
        notes
    }

    /// The step. Tokens are spread evenly over the experts.
    pub fn workload(&self, constants: &Constants) -> Workload {
        let kernels = Kernels::new(self, constants);
        let parts = self.parts(&kernels);
        Workload {
            name: self.model.name.clone(),
            parallelism: self.groups,
            notes: self.notes(),
            microbatches: self.microbatches,
            boundary_bytes: (2.0 * self.tokens() * f64::from(self.model.hidden) / self.size(Axis::Tensor)).ceil()
                as u64,
            before: Vec::new(),
            after: self.update(&kernels, &parts),
            parts,
        }
    }

    /// What follows from a step of `total_us`, for a run on so many tokens.
    pub fn forecast(&self, total_us: f64, tokens: f64) -> Forecast {
        let world = self.groups.world();
        let tokens_per_s = self.training.samples(world) as f64 * f64::from(self.model.sequence) * 1e6 / total_us;
        let teraflops = tokens_per_s * self.model.operations() / f64::from(world) / 1e12;
        let hours = tokens / tokens_per_s / 3600.0;
        let memory = self.memory();
        Forecast {
            tokens_per_s,
            teraflops,
            utilization: teraflops / self.peak_teraflops(),
            memory_gib: memory.total_gib(),
            memory,
            tokens,
            days: hours / 24.0,
            gpu_hours: hours * f64::from(world),
        }
    }
}
