//! Drives the state machines of `tutti-control` through simulated time, networks and faults, and checks their promises.
//!
//! A seed fixes a [`Scenario`]: the job's layout, and its faults. [`run`] plays it, always in the same way.
//! The same seed also fixes a [start-up](start_up), which serves for growing too.

mod agenda;
mod checks;
mod memory;
mod network;
mod process;
mod scenario;
mod split;
pub mod start_up;
mod world;

pub use scenario::{Bug, Scenario};
pub use world::{Figures, run};
