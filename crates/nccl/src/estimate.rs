//! The time that a group would take.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::gpu::Place;
use crate::result::{Result, misuse};
use crate::task::Task;

/// What the cost model expects. Communicators work at the same time, and each one's calls in turn.
pub fn microseconds(tasks: &[Task]) -> Result<f64> {
    let mut totals = BTreeMap::<_, f64>::new();
    for task @ Task { comm, work, place, .. } in tasks {
        let communicator = comm.communicator()?;
        let nanoseconds = if task.is_on_gpu() {
            communicator.estimate_on_gpu(work)?
        } else if matches!(place, Place::Cuda(_)) {
            return Err(misuse("comm has no GPU to estimate for before its first collective on device memory"));
        } else {
            communicator.estimate(work)?
        };
        *totals.entry(Arc::as_ptr(comm)).or_default() += nanoseconds / 1e3;
    }
    Ok(totals.into_values().fold(0.0, f64::max))
}
