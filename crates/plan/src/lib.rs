//! Tutti's schedules: the algorithms, their verifier and their cost.
#![forbid(unsafe_code)]

mod algorithms;
mod collective;
mod cost;
mod patterns;
mod schedule;

pub use algorithms::{ALGORITHMS, Algorithm};
pub use collective::{Collective, Holding, Rank, Task};
pub use cost::{Machine, Query, select};
pub use schedule::{Drift, Form, Lane, MAX_LANES, Operand, Round, RoundId, Schedule, Span, Step};
