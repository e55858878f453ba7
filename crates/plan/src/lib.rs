//! Tutti's schedules: the algorithms, their verifier and their cost.
//!
//! An [`Algorithm`] is a pure function from a [`Task`] to one rank's [`Schedule`]. Across hosts, a [`Hierarchy`]
//! composes algorithms over a [`Layout`]. An engine takes these steps for a call:
//!
//! 1. [`select()`] picks a [`Strategy`]: an algorithm or a hierarchy.
//! 2. [`Strategy::unroll`] writes its schedule out, with the orders among the steps.
//! 3. [`segments`], or [`gpu::Slicing`], cuts the call's elements to fit.
//!
//! [`verify()`] proves that all ranks' unrolled schedules together compute the collective.
//!
//! ```
//! use tutti_plan::{Collective, Machine, Query, Task, cheapest_algorithm, verify};
//!
//! let (collective, ranks) = (Collective::Allreduce, 8);
//! let query = Query { collective, ranks, bytes: 1 << 20, widening: 1 };
//! let algorithm = cheapest_algorithm(&query, &Machine::shared_memory(ranks, 8));
//!
//! println!("{}", algorithm.schedule(&Task { collective, ranks, rank: 3, root: 0 }));
//! assert_eq!(verify(algorithm, collective, ranks, 0)?.roundings, 1);
//! # Ok::<(), tutti_plan::Flaw>(())
//! ```
#![forbid(unsafe_code)]

mod algorithms;
mod collective;
mod compress;
mod cost;
pub mod file;
pub mod gpu;
mod hierarchy;
mod layout;
mod listing;
mod patterns;
mod placement;
mod schedule;
pub mod segments;
mod select;
mod unroll;
mod verify;
mod wire;

pub use algorithms::{ALGORITHMS, Algorithm};
pub use collective::{BufferExtent, Collective, Rank, Task};
pub use cost::{BOARD_BYTES, Machine, Query, cheapest_algorithm};
pub use hierarchy::{AlgorithmSpec, Cluster, Constraints, Hierarchy, Shape, Stage, Strategy};
pub use layout::{BadLayout, Layout};
pub use placement::Placement;
pub use schedule::{Form, Lane, MAX_LANES, Operand, RepeatStride, Round, RoundId, Schedule, Span, Step, Window};
pub use select::{Choice, CostModel, Preferences, Reason, Tuned, follow_rule, select, untuned};
pub use unroll::{Action, Turn, TurnId, Unrolled, When};
pub use verify::{Flaw, FlawKind, Proof, Proved, Site, verify, verify_schedules, wire_switches};
pub use wire::{Coding, MOST_QUANTISATIONS, WireFormat};
