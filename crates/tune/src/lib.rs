//! Tutti's tuner: it times the algorithms on a job's own ranks, and keeps the best in a tuning table.
//!
//! All ranks of a job that was started without a table take the first two steps, and rank 0 the third:
//!
//! 1. [`points`] lists the shapes of communicator to tune for.
//! 2. [`measure`] times each collective on each of them.
//! 3. Each [`Finding`] is entered in the table of a [`Store`].
//!
//! This crate's interface may change in any release. The stable one is `tutti tune`.

mod candidates;
mod comparison;
mod files;
mod finding;
mod grid;
mod measure;
mod paired_timing;
mod search;
mod stopwatch;
mod store;
#[cfg(test)]
mod tests;

use std::hash::{DefaultHasher, Hash, Hasher};

pub use comparison::{Comparison, Row};
pub use files::{read_files, share_files};
pub use finding::Finding;
pub use grid::{Point, has_pretended_hosts, points};
pub use measure::{Scope, measure};
pub use search::{Race, Tuned};
pub use stopwatch::greatest;
pub use store::Store;

/// An error says why the tuner could not do its job.
pub type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// A hash by which ranks that run the same program can compare a value.
pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
