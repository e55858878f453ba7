//! Training steps: computation and calls, on every stage of a pipeline.
//!
//! A [`Workload`] comes from one of SimAI's files or from a [`Model`]. The ranks of a stage keep in step, and all its
//! groups of one kind make each call together.

mod estimate;
mod fewer;
mod model;
mod pipeline;
mod simai;
mod step;
mod sweep;

use std::rc::Rc;

pub(crate) use estimate::Timer;
pub use fewer::Fewer;
pub use model::{Forecast, Latent, Memory, Model, Plan, Precision, Recompute, Sharding, Training};
pub use simai::Rows;
pub use step::{Breakdown, CallTotal, Span, Step};
pub(crate) use sweep::CHECKED_CONTEXT;
pub use sweep::{Dropped, Layout, Search, Sweep};

use crate::{Axis, Operation, Parallelism};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Call {
    axis: Axis,
    operation: Operation,
    bytes: u64,
}

/// How much of a call a stage need not wait for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Overlap {
    /// The share of the call that can run beside computation, and how long that computation takes.
    share: f64,
    window_us: f64,
    /// The time for which the GPU would be waiting for the CPU anyway.
    idle_us: f64,
}

impl Overlap {
    fn exposed_us(&self, call_us: f64) -> f64 {
        (call_us - (self.share * call_us).min(self.window_us) - self.idle_us).max(0.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    /// Microseconds.
    Compute(f64),
    /// A call that the stage waits for, as far as it does not overlap.
    Block(Call, Overlap),
    /// A call that runs beside computation, after those started earlier in its groups.
    Start(Call),
    /// The same, but only in the step's last microbatch.
    StartLast(Call),
    /// Waits for all that has been started.
    Join,
}

#[derive(Clone, Debug, PartialEq)]
struct Task {
    name: Rc<str>,
    action: Action,
}

/// What a microbatch does in some consecutive layers: forward, and backward.
type Part = [Vec<Task>; 2];

/// One training step.
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    /// What reports call it.
    pub name: String,
    /// The sizes of its groups.
    pub parallelism: Parallelism,
    /// What was assumed because the source did not say.
    pub notes: Vec<String>,
    microbatches: u32,
    /// In the order that a microbatch passes them. Stages take them in turn, so each has several if they interleave.
    parts: Vec<Rc<Part>>,
    /// What a rank sends to the next stage for a microbatch.
    boundary_bytes: u64,
    /// What every stage does before the first microbatch, and after the last.
    before: Vec<Task>,
    after: Vec<Task>,
}
