//! Tutti's schedules: the algorithms, their verifier and their cost.
#![forbid(unsafe_code)]

mod collective;
mod schedule;

pub use collective::{Collective, Holding, Rank, Task};
pub use schedule::{Drift, Form, Lane, MAX_LANES, Operand, Round, RoundId, Schedule, Span, Step};
