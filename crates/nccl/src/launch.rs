//! Starts the communication of a group.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Arc;

use tutti_device::{Gpu, Queued, cuda_error};
use tutti_driver::Stream;
use tutti_plan::{Collective, Machine, Query, select};
use tutti_runtime::{Drive, Incoming, Outgoing, Work, wait_all};

use crate::gpu::{self, Place};
use crate::handle::{Comm, Handle};
use crate::result::{Result, invalid, misuse};
use crate::setup;

/// Communication whose arguments have been checked, and whose buffers stay valid until it is complete.
pub struct Task {
    pub comm: Arc<Comm>,
    pub work: Work,
    pub place: Place,
    queueing: Queueing,
}

/// What only a call on a GPU has. The C caller vouches for all of it.
#[derive(Clone, Copy)]
pub struct Queueing {
    pub stream: *mut c_void,
    /// To be recorded at the launch, unless it is null.
    pub event: *mut c_void,
    /// The address of a pre-multiplied sum's factor.
    pub factor: Option<usize>,
}

impl Task {
    pub fn new(comm: Option<Handle>, work: Work, queueing: Queueing) -> Result<Self> {
        let comm = Handle::share(comm)?;
        let communicator = comm.communicator()?;
        communicator.check(&work)?;
        let place = gpu::place(&comm, &work)?;
        if place == Place::Host && queueing.factor.is_some() {
            return Err(invalid(format_args!(
                "op's scalar is CUDA's memory, but the buffers are ordinary host memory"
            )));
        }
        // Attaching takes all ranks, and only a collective is sure to bring more than two.
        let is_private = communicator.size() > 2 && !matches!(work, Work::Collective(_));
        if matches!(place, Place::Cuda(_)) && is_private && comm.attached.get().is_none() {
            gpu::check_ready(&comm, communicator)?;
            return Err(misuse(
                "comm has no GPU to send or receive with; call cudaSetDevice on every rank before making it, or start \
                 with a collective on device memory",
            ));
        }
        Ok(Self { comm, work, place, queueing })
    }

    /// The GPU that runs it, if one does and is attached.
    fn gpu(&self) -> Option<&Gpu> {
        self.comm.gpu().filter(|_| self.place != Place::Host)
    }
}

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
            let ordinal = comm.chosen_device().or(*owner).or_else(gpu::current).unwrap_or(0);
            lacking.entry(Arc::as_ptr(comm)).or_insert((comm, ordinal));
        }
    }
    let attach = |(comm, ordinal): (&Arc<Comm>, _)| gpu::attach(comm, comm.communicator()?, ordinal).map(drop);
    setup::side_by_side(lacking.into_values().collect(), attach)
}

/// Queues one communicator's tasks as one launch.
fn enqueue(comm: &Comm, tasks: impl Iterator<Item = Task>) -> Result<()> {
    let gpu = comm.gpu().expect("the tasks were chosen for having one");
    let (mut works, mut streams, mut events) = (Vec::new(), Vec::new(), Vec::new());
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

/// The microseconds that the cost model expects. Communicators work at the same time, and each one's calls in turn.
pub fn estimate(tasks: &[Task]) -> Result<f64> {
    let mut totals = BTreeMap::<_, f64>::new();
    for task @ Task { comm, work, place, .. } in tasks {
        let communicator = comm.communicator()?;
        let nanoseconds = match *work {
            _ if let Some(gpu) = task.gpu() => gpu.estimate(&[work.clone().into()])?.as_nanos() as f64,
            _ if matches!(place, Place::Cuda(_)) => {
                return Err(misuse("comm has no GPU to estimate for before its first collective on device memory"));
            }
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
    for task @ Task { comm, work, .. } in tasks {
        let (rank, end) = (comm.communicator()?.rank(), (Arc::as_ptr(comm), task.gpu().is_some()));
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
