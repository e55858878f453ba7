//! Tutti's schedules: the algorithms, their verifier and their cost.
//!
//! An [`Algorithm`] is a pure function from a [`Task`] to one rank's [`Schedule`]. [`select`] picks the algorithm
//! that should be fastest, and [`verify()`] proves that all ranks' schedules together compute the collective.
//! Across hosts, a [`Cluster`] chooses a [`Hierarchy`], which composes those algorithms over a [`Layout`].
//!
//! ```
//! use tutti_plan::{Collective, Machine, Query, Task, select, verify};
//!
//! let (collective, ranks) = (Collective::Allreduce, 8);
//! let query = Query { collective, ranks, bytes: 1 << 20, widening: 1 };
//! let algorithm = select(&query, &Machine::shared_memory(ranks, 8));
//!
//! println!("{}", algorithm.schedule(&Task { collective, ranks, rank: 3, root: 0 }));
//! assert_eq!(verify(algorithm, collective, ranks, 0)?.roundings, 1);
//! # Ok::<(), tutti_plan::Flaw>(())
//! ```
#![forbid(unsafe_code)]

mod algorithms;
mod collective;
mod cost;
pub mod gpu;
mod hierarchy;
mod layout;
mod listing;
mod patterns;
mod placement;
mod schedule;
mod verify;

pub use algorithms::{ALGORITHMS, Algorithm};
pub use collective::{BufferExtent, Collective, Rank, Task};
pub use cost::{Machine, Query, select};
pub use hierarchy::{AlgorithmSpec, Cluster, Constraints, Hierarchy, Shape, Stage, Strategy};
pub use layout::{BadLayout, Layout};
pub use placement::Placement;
pub use schedule::{Drift, Form, Lane, MAX_LANES, Operand, Round, RoundId, Schedule, Span, Step, Window};
pub use verify::{Flaw, FlawKind, Proof, Site, verify, verify_schedules, wire_switches};
