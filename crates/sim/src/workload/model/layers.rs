//! The kernels and the calls of one layer, for one microbatch on one rank.

use super::kernels::{Kernels, Work};
use super::plan::{HOLDERS, Held};
use super::shape::Matrix;
use super::{Plan, Recompute};
use crate::Axis;
use crate::Operation::{self, Allgather, Allreduce, Alltoall, ReduceScatter};
use crate::workload::{Action, Call, Overlap, Part, Task};

/// The share of a layer's launches that are in its forward pass.
const FORWARD_LAUNCHES: f64 = 0.4;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Attention,
    FeedForward,
    Experts,
    Output,
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Forward,
    /// Forward again, before the backward pass.
    Again,
    Backward,
}

pub(super) fn call(axis: Axis, operation: Operation, bytes: f64) -> Call {
    Call { axis, operation, bytes: bytes.ceil() as u64 }
}

pub(super) fn task(name: &str, action: Action) -> Task {
    Task { name: name.into(), action }
}

pub(super) fn compute_us(tasks: &[Task]) -> f64 {
    tasks.iter().map(|task| if let Action::Compute(time_us) = task.action { time_us } else { 0.0 }).sum()
}

/// Calls that take turns beside the same computation, each for its share of the bytes.
pub(super) fn beside(plan: &Plan, name: &str, calls: &[Call], window_us: f64) -> Vec<Task> {
    let needed = || calls.iter().filter(|call| call.bytes > 0 && plan.groups.size(call.axis) > 1);
    let bytes: f64 = needed().map(|call| call.bytes as f64).sum();
    let overlap = |call: &Call| Overlap { share: 1.0, window_us: window_us * call.bytes as f64 / bytes, idle_us: 0.0 };
    needed().map(|call| task(name, Action::Block(*call, overlap(call)))).collect()
}

impl Kernels<'_> {
    /// A block's norm, and the sum with its residual.
    fn around_block(&self) -> Work {
        let elements = self.plan.outer_tokens() * f64::from(self.plan.model.hidden);
        self.cheap(4.0 * elements) + self.streaming(6.0 * elements)
    }

    fn attention_block(&self) -> Work {
        let plan = self.plan;
        let tensor = plan.groups.size(Axis::Tensor);
        // Queries, keys and values are read and written once, to be laid out by head and to get their positions.
        let layout = self.streaming(4.0 * plan.tokens() * plan.model.attention_widths(tensor).iter().sum::<f64>());
        let products =
            plan.model.attention(tensor).into_iter().map(|it| self.product(plan.tokens(), it, plan.is_fp8()));
        products.fold(self.around_block() + layout + self.attention(), |sum, work| sum + work)
    }

    fn experts_block(&self) -> Work {
        let plan = self.plan;
        let received = plan.routed_tokens() * plan.size(Axis::ExpertTensor);
        let router = self.product(plan.tokens() / plan.size(Axis::Tensor), plan.model.router(), false);
        // Tokens are sorted by rank and then by expert, and both are undone. Each sort reads and writes them.
        let sorts = self.streaming(8.0 * (plan.routed_tokens() + received) * f64::from(plan.model.hidden));
        let experts = self.block(received / plan.local_experts(), plan.expert()) * plan.local_experts();
        self.around_block() + router + sorts + experts
    }

    /// The tensor group's calls before and after a block.
    fn tensor_calls(&self, kind: Kind, way: Way) -> [Option<Call>; 2] {
        let plan = self.plan;
        let elements = plan.tokens() * f64::from(plan.model.hidden);
        let gathered = elements * if kind == Kind::Output { 2.0 } else { plan.operand_bytes() };
        let calls = match plan.training.is_sequence_parallel {
            true => [Some((Allgather, gathered)), Some((ReduceScatter, 2.0 * elements))],
            false => [None, Some((Allreduce, 2.0 * elements))],
        };
        let [before, after] = calls.map(|it| it.map(|(operation, bytes)| call(Axis::Tensor, operation, bytes)));
        // The logits stay split, so the output layer has only the calls of its input.
        match (kind, way) {
            (Kind::Output, Way::Backward) => [None, after],
            (Kind::Output, _) => [before, None],
            _ => [before, after],
        }
    }

    fn block_tasks(&self, kind: Kind, way: Way, work: Work) -> Vec<Task> {
        let plan = self.plan;
        let block = ["attention", "feed-forward", "experts", "output"][kind as usize];
        let name = &format!("{block}{}", ["", " again", " backward"][way as usize]);
        let compute = Some(Action::Compute(work.total_us()));
        let actions = if kind == Kind::Experts {
            let routed = 2.0 * plan.routed_tokens() * f64::from(plan.model.hidden);
            let wait = |axis, operation, bytes| Some(Action::Block(call(axis, operation, bytes), Overlap::default()));
            let route = wait(Axis::Expert, Alltoall, routed);
            let split = |operation| wait(Axis::ExpertTensor, operation, routed * plan.size(Axis::ExpertTensor));
            vec![route, split(Allgather), compute, split(ReduceScatter), route]
        } else {
            let overlap =
                Overlap { share: self.constants.tensor_overlap, window_us: work.matrices_us / 2.0, idle_us: 0.0 };
            let [before, after] = self.tensor_calls(kind, way).map(|it| it.map(|call| Action::Block(call, overlap)));
            vec![before, compute, after]
        };
        let is_needed = |action: &Action| !matches!(action, Action::Block(call, _) if plan.groups.size(call.axis) == 1);
        let mut tasks: Vec<_> = actions.into_iter().flatten().filter(is_needed).map(|it| task(name, it)).collect();
        if kind == Kind::Attention {
            // Keys and values go round the context group beside attention, and their gradients follow them. One of a
            // rank's pieces of attention has nothing to wait for.
            let [_, key, value] = plan.model.attention_widths(plan.groups.size(Axis::Tensor));
            let ranks = plan.size(Axis::Context);
            let calls = [Allgather, ReduceScatter]
                .map(|it| call(Axis::Context, it, 2.0 * plan.tokens() * ranks * (key + value)));
            let calls = if way == Way::Backward { &calls[..] } else { &calls[..1] };
            tasks.extend(beside(plan, name, calls, work.attention_us * (ranks - 1.0) / ranks));
        }
        tasks
    }

    /// One pass through some blocks. The CPU runs ahead of the GPU, so it holds up only a pass that it takes longer to
    /// launch than the GPU to compute. Calls then use that idle time first.
    fn pass(&self, blocks: &[(Kind, Work)], way: Way, launch_us: f64) -> Vec<Task> {
        let is_selective = self.plan.training.recompute == Recompute::Selective;
        let mut tasks = Vec::new();
        if way == Way::Backward {
            for &(kind, work) in blocks.iter().rev() {
                let again = Work { attention_us: work.attention_us, cheap_us: work.cheap_us, ..Work::default() };
                tasks.extend(self.block_tasks(
                    kind,
                    way,
                    self.backward(work) + if is_selective { again } else { Work::default() },
                ));
            }
        } else {
            tasks.extend(blocks.iter().flat_map(|&(kind, work)| self.block_tasks(kind, way, work)));
        }
        let overlap =
            Overlap { share: self.constants.expert_overlap, window_us: compute_us(&tasks) / 2.0, idle_us: 0.0 };
        for task in &mut tasks {
            if let Action::Block(Call { axis: Axis::Expert, .. }, own) = &mut task.action {
                *own = overlap;
            }
        }
        let idle_us = launch_us * if way == Way::Backward { 1.0 - FORWARD_LAUNCHES } else { FORWARD_LAUNCHES }
            - compute_us(&tasks);
        if idle_us > 0.0 {
            let calls = tasks.iter().filter(|task| matches!(task.action, Action::Block(..))).count();
            for task in &mut tasks {
                if let Action::Block(_, overlap) = &mut task.action {
                    overlap.idle_us = idle_us / calls as f64;
                }
            }
            tasks.push(task("waiting for the CPU", Action::Compute(idle_us)));
        }
        tasks
    }

    /// Adds FSDP's calls. It fetches weights a layer ahead, so they run beside as much computation as a layer has.
    fn with_gathers(&self, mut part: Part, held: Held, weight_bytes: f64, attention_us: f64) -> Part {
        if !self.plan.gathers_layers() {
            return part;
        }
        let calls = |operation, bytes: f64| [0, 1].map(|at| call(HOLDERS[at], operation, bytes * held[at]));
        let gathers = calls(Allgather, weight_bytes);
        let ways = [gathers.to_vec(), [gathers, calls(ReduceScatter, 4.0)].concat()];
        // A context group's calls have the links during attention.
        let taken_us = if self.plan.groups.size(Axis::Context) > 1 { attention_us } else { 0.0 };
        for ((tasks, calls), times) in part.iter_mut().zip(ways).zip([1.0, 2.0]) {
            tasks.splice(..0, beside(self.plan, "sharded weights", &calls, compute_us(tasks) - times * taken_us));
        }
        part
    }

    /// A layer's forward and backward passes.
    pub fn layer(&self, has_experts: bool) -> Part {
        let plan = self.plan;
        let attention = self.attention_block();
        let mut blocks = vec![(Kind::Attention, attention)];
        if plan.model.shared_width(has_experts) > 0.0 {
            let around = if has_experts { Work::default() } else { self.around_block() };
            blocks.push((Kind::FeedForward, around + self.block(plan.tokens(), plan.shared_block(has_experts))));
        }
        if has_experts {
            blocks.push((Kind::Experts, self.experts_block()));
        }
        let pass = |way| self.pass(&blocks, way, self.launch_us(has_experts));
        let again = if plan.training.recompute == Recompute::Full { pass(Way::Again) } else { Vec::new() };
        let part = [pass(Way::Forward), [again, pass(Way::Backward)].concat()];
        self.with_gathers(part, plan.held_in_layer(has_experts), plan.operand_bytes(), attention.attention_us)
    }

    /// The output layer and the loss.
    pub fn output(&self) -> Part {
        let plan = self.plan;
        let words = f64::from(plan.model.vocabulary) / plan.size(Axis::Tensor);
        let logits = self.product(plan.tokens(), Matrix { inputs: plan.model.hidden.into(), outputs: words }, false);
        // The loss reads the logits for their maximum and for their sum, and writes the probabilities in f32.
        let blocks = [(Kind::Output, logits + self.streaming(8.0 * plan.tokens() * words))];
        let part = [Way::Forward, Way::Backward].map(|way| self.pass(&blocks, way, 0.0));
        self.with_gathers(part, [plan.embedding(), 0.0], 2.0, 0.0)
    }

    /// The embedding, whose look-ups take no time to speak of.
    pub fn embedding(&self) -> Part {
        let held = if self.plan.has_own_output() { self.plan.embedding() } else { 0.0 };
        self.with_gathers(Part::default(), [held, 0.0], 2.0, 0.0)
    }
}
