//! Starts the communication of a group.

use std::collections::BTreeMap;
use std::sync::Arc;

use tutti_cuda::Stream;
use tutti_gpu::{Queued, cuda_error};
use tutti_runtime::{Drive, Work, wait_all};

use crate::gpu::{self, Place};
use crate::handle::Comm;
use crate::result::{Result, misuse};
use crate::setup;
use crate::task::{Queueing, Task};

pub fn run(tasks: Vec<Task>) -> Result<()> {
    // Peers may be waiting for any of these, so one failed communicator does not hold back the others' calls.
    let mut outcome = attach(&tasks);
    pair_messages_to_self(&tasks)?;
    let (mut queued, hosted): (Vec<_>, Vec<_>) = tasks.into_iter().partition(|task| task.gpu().is_some());
    // Communicators launch in the order in which the group first names them, which their ranks have in common.
    while let Some(first) = queued.first().map(|task| Arc::clone(&task.comm)) {
        outcome = outcome.and(enqueue(&first, queued.extract_if(.., |task| Arc::ptr_eq(&task.comm, &first))));
    }
    let mut requests = Vec::with_capacity(hosted.len());
    // A task on CUDA's memory is among these only if attaching has failed.
    for Task { comm, work, .. } in hosted.into_iter().filter(|task| !matches!(task.place, Place::Cuda(_))) {
        // SAFETY: the buffers are valid until the call is complete, and nothing returns before `wait_all` has.
        let started = comm.communicator().and_then(|communicator| unsafe { communicator.start(work, Drive::Caller) });
        outcome = outcome.and(started.map(|request| requests.push(request)));
    }
    outcome.and(wait_all(&requests))
}

/// Attaches the GPUs that the tasks need and that their communicators still lack.
fn attach(tasks: &[Task]) -> Result<()> {
    let mut lacking = BTreeMap::new();
    for Task { comm, place, .. } in tasks {
        if let (Place::Cuda(owner), None) = (place, comm.gpu()) {
            let ordinal = comm.chosen_device().or(*owner).or(gpu::current()?).unwrap_or(0);
            lacking.entry(Arc::as_ptr(comm)).or_insert((comm, ordinal));
        }
    }
    let attach = |(comm, ordinal): (&Arc<Comm>, _)| gpu::attach(comm, comm.communicator()?, ordinal).map(drop);
    setup::side_by_side(lacking.into_values().collect(), attach)
}

/// Queues one communicator's tasks as one launch.
fn enqueue(comm: &Comm, tasks: impl Iterator<Item = Task>) -> Result<()> {
    let gpu = comm.gpu().expect("the tasks were chosen for having one");
    let mut works = Vec::new();
    let mut streams = Vec::new();
    let mut events = Vec::new();
    for Task { work, queueing: Queueing { stream, event, factor }, .. } in tasks {
        // SAFETY: the C caller vouches for the stream.
        let stream = unsafe { Stream::from_raw(stream) };
        streams.extend((!streams.contains(&stream)).then_some(stream));
        events.extend((!event.is_null()).then_some((stream, event)));
        works.push(Queued { work, scale_at: factor.map_or(std::ptr::null(), std::ptr::with_exposed_provenance) });
    }
    for (stream, event) in events {
        // SAFETY: the C caller vouches for the event.
        gpu.device().enter().and_then(|_entered| unsafe { stream.record_raw(event) }).map_err(cuda_error)?;
    }
    // SAFETY: the C caller keeps the buffers and factors valid until the streams have passed the call.
    unsafe { gpu.enqueue(&works, &streams) }
}

/// Only this group could hold the other half of a message to oneself, so a lone half would wait until the timeout.
fn pair_messages_to_self(tasks: &[Task]) -> Result<()> {
    let mut senders = Vec::new();
    let mut receivers = Vec::new();
    for task @ Task { comm, work, .. } in tasks {
        let rank = comm.communicator()?.rank();
        let end = (Arc::as_ptr(comm), task.gpu().is_some());
        match work {
            Work::Send(message) if message.to == rank => senders.push(end),
            Work::Receive(message) if message.from == Some(rank) => receivers.push(end),
            _ => {}
        }
    }
    senders.sort_unstable();
    receivers.sort_unstable();
    if senders != receivers {
        return Err(misuse(
            "a rank's send to itself and the matching receive must be in the same group, on the same kind of memory",
        ));
    }
    Ok(())
}
