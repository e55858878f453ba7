//! Starts the communication of a group.

use std::collections::BTreeMap;
use std::sync::Arc;

use tutti_core::{Drive, Grouped, Requests, Work};
use tutti_core::{Queued, cuda_error};
use tutti_cuda::{Device, Stream};

use crate::gpu::{self, Place};
use crate::handle::Comm;
use crate::result::{Result, misuse};
use crate::setup;
use crate::task::{Queueing, Task};

pub fn run(tasks: Vec<Task>) -> Result<()> {
    // Peers may be waiting for any of these, so one failed communicator does not hold back the others' calls.
    let mut outcome = attach(&tasks);
    pair_messages_to_self(&tasks)?;
    let (mut queued, hosted): (Vec<_>, Vec<_>) = tasks.into_iter().partition(Task::is_on_gpu);
    // Communicators launch in the order in which the group first names them, which their ranks have in common.
    while let Some(first) = queued.first().map(|task| Arc::clone(&task.comm)) {
        outcome = outcome.and(enqueue(&first, queued.extract_if(.., |task| Arc::ptr_eq(&task.comm, &first))));
    }
    // A task on CUDA's memory is among these only if attaching has failed.
    let hosted = hosted.iter().filter(|task| !matches!(task.place, Place::Cuda(_)));
    let calls = hosted.map(|task| Ok(Grouped::new(task.comm.communicator()?, task.work.clone())));
    // SAFETY: the buffers are valid until the call is complete, and nothing returns before the wait has.
    let requests = unsafe { Requests::start(calls.collect::<Result<_>>()?, Drive::Caller) };
    outcome.and(requests.and_then(|requests| requests.wait()).map(drop))
}

/// Attaches the GPUs that the tasks need and that their communicators still lack.
fn attach(tasks: &[Task]) -> Result<()> {
    let mut lacking = BTreeMap::new();
    for Task { comm, place, .. } in tasks {
        if let (Place::Cuda(owner), None) = (place, comm.with_gpu()) {
            let ordinal = comm.chosen_device().or(*owner).or(gpu::current()?).unwrap_or(0);
            lacking.entry(Arc::as_ptr(comm)).or_insert((comm, ordinal));
        }
    }
    let attach =
        |(comm, ordinal): (&Arc<Comm>, _)| comm.communicator()?.attach(Device::new(ordinal), comm.options.max_blocks);
    setup::side_by_side(lacking.into_values().collect(), attach)
}

/// Queues one communicator's tasks as one launch.
fn enqueue(comm: &Comm, tasks: impl Iterator<Item = Task>) -> Result<()> {
    let communicator = comm.communicator()?;
    let device = communicator.device().expect("the tasks were chosen for having one");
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
        device.enter().and_then(|_entered| unsafe { stream.record_raw(event) }).map_err(cuda_error)?;
    }
    // SAFETY: the C caller keeps the buffers and factors valid until the streams have passed the call.
    unsafe { communicator.enqueue(&works, &streams) }
}

/// Only this group could hold the other half of a message to oneself, so a lone half would wait until the timeout.
fn pair_messages_to_self(tasks: &[Task]) -> Result<()> {
    let mut senders = Vec::new();
    let mut receivers = Vec::new();
    for task @ Task { comm, work, .. } in tasks {
        let rank = comm.communicator()?.rank();
        let end = (Arc::as_ptr(comm), task.is_on_gpu());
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
