//! Tutti's simulator: predicts a collective or a training step on a cluster of any size.
//!
//! This crate's interface may change in any release. The stable ones are `tutti sim` and `tutti_ccl::groups`.
//!
//! A call goes through four steps:
//!
//! 1. A [`Library`] makes a [`Choice`] of algorithm, protocol and channels, as Tutti or NCCL would.
//! 2. That algorithm's schedules, the ones that the verifier proves, are unrolled into flows and their dependencies.
//! 3. The flows are routed over the links of a [`Cluster`].
//! 4. One [`Fidelity`] or the other times them, with the same physical [`Constants`].
//!
//! A [`workload`] strings calls and computation together into a training step.
//!
//! ```
//! use tutti_sim::{Blueprint, Gpu, Operation, Options, Simulator};
//!
//! let cluster = Blueprint { nodes: 16, ..Blueprint::of(Gpu::H100) }.build()?;
//! let simulator = Simulator::new(&cluster, Options::default())?;
//! let prediction = simulator.everyone().predict(Operation::Allreduce, 1 << 30)?;
//! println!("{} us by {}", prediction.time_us, prediction.choice.algorithm);
//! # Ok::<(), tutti_sim::Error>(())
//! ```
#![forbid(unsafe_code)]

#[cfg(feature = "studies")]
mod accuracy;
mod analytical;
mod choice;
mod cluster;
mod constants;
mod error;
mod events;
#[cfg(feature = "studies")]
pub mod files;
#[cfg(feature = "studies")]
pub mod fit;
mod flows;
mod graph;
mod groups;
mod hardware;
mod loads;
mod operation;
mod pace;
mod placed;
#[cfg(feature = "studies")]
pub mod report;
mod schedules;
mod sets;
mod sharing;
mod simulator;
mod sizes;
mod team;
mod text;
pub mod units;
#[cfg(feature = "studies")]
pub mod workload;

#[cfg(feature = "studies")]
pub use accuracy::{Accuracy, Subject};
pub use choice::{Choice, Library};
pub use cluster::{Blueprint, Cluster, Routing, Shape};
pub use constants::Constants;
pub use error::{Error, Result};
pub use flows::Flow;
pub use groups::{Axis, Parallelism};
pub use hardware::{Gpu, Network};
pub use loads::BusyLink;
pub use operation::Operation;
pub use schedules::{Channels, TreeNode};
pub use simulator::{Fidelity, Options, Simulator};
pub use team::{Prediction, Rival, Team};
pub use tutti_plan::gpu::Protocol;
