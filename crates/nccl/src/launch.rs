//! Starts the communication of a group.

use std::collections::BTreeMap;
use std::sync::Arc;

use tutti_plan::{Collective, Machine, Query, select};
use tutti_runtime::{Drive, Incoming, Outgoing, Work, wait_all};

use crate::handle::Comm;
use crate::result::{Result, misuse};

/// Communication whose arguments have been checked, and whose buffers stay valid until it is complete.
pub struct Task {
    pub comm: Arc<Comm>,
    pub work: Work,
}

pub fn run(tasks: Vec<Task>) -> Result<()> {
    pair_messages_to_self(&tasks)?;
    let mut requests = Vec::with_capacity(tasks.len());
    let mut outcome = Ok(());
    // Peers may be waiting for any of these, so one failed communicator does not hold back the others' calls.
    for Task { comm, work } in tasks {
        // SAFETY: the buffers are valid until the call is complete, and nothing returns before `wait_all` has.
        let started = comm.communicator().and_then(|communicator| unsafe { communicator.start(work, Drive::Caller) });
        outcome = outcome.and(started.map(|request| requests.push(request)));
    }
    outcome.and(wait_all(&requests))
}

/// The microseconds that the cost model expects. Communicators work at the same time, and each one's calls in turn.
pub fn estimate(tasks: &[Task]) -> Result<f64> {
    let mut totals = BTreeMap::<_, f64>::new();
    for Task { comm, work, .. } in tasks {
        let communicator = comm.communicator()?;
        let nanoseconds = match *work {
            Work::Collective(ref call) => communicator.estimate(call)?,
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

/// Only this group could hold the other half of a message to oneself, so a lone half would wait until the timeout.
fn pair_messages_to_self(tasks: &[Task]) -> Result<()> {
    let (mut senders, mut receivers) = (Vec::new(), Vec::new());
    for Task { comm, work, .. } in tasks {
        let rank = comm.communicator()?.rank();
        match work {
            Work::Send(message) if message.to == rank => senders.push(Arc::as_ptr(comm)),
            Work::Receive(message) if message.from == Some(rank) => receivers.push(Arc::as_ptr(comm)),
            _ => {}
        }
    }
    senders.sort_unstable();
    receivers.sort_unstable();
    if senders != receivers {
        return Err(misuse("a rank's send to itself and the matching receive must be in the same group"));
    }
    Ok(())
}
