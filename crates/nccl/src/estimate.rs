//! The time that a group would take.

use std::collections::BTreeMap;
use std::sync::Arc;

use tutti_plan::{Collective, Machine, Query, select};
use tutti_runtime::{Incoming, Outgoing, Work};

use crate::gpu::Place;
use crate::result::{Result, misuse};
use crate::task::Task;

/// What the cost model expects. Communicators work at the same time, and each one's calls in turn.
pub fn microseconds(tasks: &[Task]) -> Result<f64> {
    let mut totals = BTreeMap::<_, f64>::new();
    for task @ Task { comm, work, place, .. } in tasks {
        let communicator = comm.communicator()?;
        let nanoseconds = match *work {
            _ if let Some(gpu) = task.gpu() => gpu.estimate(&[work.clone().into()])?.as_nanos() as f64,
            _ if matches!(place, Place::Cuda(_)) => {
                return Err(misuse("comm has no GPU to estimate for before its first collective on device memory"));
            }
            Work::Collective(ref call) => communicator.estimate(call)?,
            // A message costs what a broadcast between two ranks does.
            Work::Send(Outgoing { count, data_type, .. }) | Work::Receive(Incoming { count, data_type, .. }) => {
                let machine =
                    if communicator.spans_hosts() { Machine::network(1, 1, 1) } else { Machine::shared_memory(2, 2) };
                let bytes = (count * data_type.size()) as u64;
                let query = Query { collective: Collective::Broadcast, ranks: 2, bytes, widening: 1 };
                select(&query, &machine).cost(&query, &machine)
            }
        };
        *totals.entry(Arc::as_ptr(comm)).or_default() += nanoseconds / 1e3;
    }
    Ok(totals.into_values().fold(0.0, f64::max))
}
