//! The handle through which front ends queue work.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tutti_driver::{Device, MemoryKind, Stream};
use tutti_runtime::{Call, Communicator, Error, ErrorKind, Operation, Result, Work, spawn};
use tutti_settings::Level;

use crate::engine::Engine;
use crate::group::Group;
use crate::messages::{self, Message};
use crate::monitor::{GRACE, Monitor};
use crate::{choice, cuda_error, disposal, unpoisoned};

/// Work for a GPU. Messages have no tags, name their source, and must have the same type and count at both ends.
#[derive(Clone, Debug)]
pub struct Queued {
    /// What to do.
    pub work: Work,
    /// For a pre-multiplied sum: where the kernel reads the factor when it runs, or null for the call's own.
    pub scale_at: *const u8,
}

impl From<Work> for Queued {
    fn from(work: Work) -> Self {
        Self { work, scale_at: std::ptr::null() }
    }
}

/// One rank's GPU in one communicator.
///
/// A fault found while a kernel runs fails the communicator and ends the kernel, so the stream goes on with outputs that
/// mean nothing: ask for the [error](Self::error) after waiting for a stream. Dropping it takes under a second, and
/// work that is still queued then goes on.
pub struct Gpu {
    /// Absent only while it is dropped.
    engine: Option<Arc<Engine>>,
    communicator: Communicator,
    monitor: JoinHandle<()>,
    is_closed: Arc<AtomicBool>,
}

/// Polls until `done`, or at most for `limit`.
fn wait_until(limit: Duration, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() && start.elapsed() < limit {
        thread::sleep((start.elapsed() / 16).clamp(Duration::from_micros(20), Duration::from_millis(2)));
    }
}

impl Gpu {
    /// Gives this rank `device`. All ranks call it at the same point among their host collectives. A rank that cannot
    /// fails the communicator.
    pub fn attach(communicator: &Communicator, device: Device) -> Result<Self> {
        disposal::sweep();
        let attach = || {
            let engine = Arc::new(Engine::new(communicator, device)?);
            disposal::enlist(&engine);
            let (monitor, is_closed) =
                (Monitor::new(engine.clone(), communicator.clone()), Arc::new(AtomicBool::new(false)));
            let closing = is_closed.clone();
            let monitor = spawn("tutti-gpu", move || disposal::retire(monitor.run(&closing)))?;
            Ok(Self { engine: Some(engine), communicator: communicator.clone(), monitor, is_closed })
        };
        let this: Self = attach().map_err(|error| communicator.fail(error))?;
        let Engine { terms, settings, rank, .. } = this.engine();
        let (waits, sharers) = (if terms.is_gated { "waits at gates" } else { "spins" }, terms.crowds[1]);
        let line = format_args!(
            "rank {rank} has GPU {}, with up to {} channels and slots of {} bytes, and {waits}; a GPU has up to {sharers} ranks",
            device.ordinal(),
            terms.channels,
            terms.slot_bytes
        );
        settings.log(Level::Info, line);
        Ok(this)
    }

    fn engine(&self) -> &Engine {
        self.engine.as_ref().expect("only dropping takes the engine")
    }

    /// The rank's GPU.
    pub fn device(&self) -> Device {
        self.engine().device
    }

    /// About how many bytes of the GPU's memory it holds.
    pub fn memory(&self) -> usize {
        let (pool, scratch) = choice::limits(&self.engine().settings).budget();
        scratch + self.engine().links.pool.as_ref().map_or(0, |_| pool)
    }

    /// Checks the arguments, and queues nothing.
    pub fn check(&self, queued: &Queued) -> Result<()> {
        self.communicator.check(&queued.work)?;
        let Work::Collective(call) = &queued.work else {
            let message = Message::of(&queued.work)?.filter(|message| message.count > 0);
            return message.map_or(Ok(()), |message| self.check_memory("a message", "buffer", message.data));
        };
        let what = call.collective.name();
        let cause = match call.operation {
            _ if call.collective.has_counts() => "counts for each rank",
            Operation::MinLoc | Operation::MaxLoc => "minloc or maxloc",
            _ => {
                let buffers = self.engine().planner().buffers(call).into_iter().flatten().map(|it| (it.name, it.start));
                let mut all = buffers.chain((!queued.scale_at.is_null()).then_some(("factor", queued.scale_at)));
                return all.try_for_each(|(name, pointer)| self.check_memory(what, name, pointer));
            }
        };
        Err(Error::new(ErrorKind::InvalidArgument, format!("{what}: calls in GPU memory cannot take {cause}")))
    }

    fn check_memory(&self, what: &str, name: &str, pointer: *const u8) -> Result<()> {
        let own = self.device().ordinal();
        let place = match MemoryKind::of(pointer) {
            MemoryKind::Pageable => "ordinary host memory".into(),
            MemoryKind::Device(ordinal) if ordinal != own => format!("the memory of GPU {ordinal}"),
            _ => return Ok(()),
        };
        Err(Error::new(
            ErrorKind::InvalidArgument,
            format!("{what}: the {name} is in {place}, but the call runs on GPU {own}"),
        ))
    }

    /// Queues `work` as one launch on the first of `streams`, and returns. The others wait for it, and it for them.
    /// Collectives run in their order, and then all messages together. A refused argument queues nothing.
    ///
    /// A block goes on to the next call without waiting for other blocks. So if one call of the group writes memory that
    /// another uses, each collective gets a launch of its own.
    ///
    /// # Safety
    /// The buffers must be valid for the calls' sizes, and left alone, until the streams have passed the launch.
    pub unsafe fn enqueue(&self, work: &[Queued], streams: &[Stream]) -> Result<()> {
        let engine = self.engine();
        work.iter().try_for_each(|queued| self.check(queued))?;
        let messages = work.iter().filter_map(|it| Message::of(&it.work).transpose()).collect::<Result<Vec<_>>>()?;
        let group = Group { work, own: messages::pair_own(&messages, engine.rank)?, messages };
        let has_failed = engine.is_stopped() || self.communicator.has_failed();
        if let Some(error) = has_failed.then(|| self.error()).flatten() {
            return Err(error);
        }
        let Some((&stream, others)) = streams.split_first().filter(|_| !work.is_empty()) else {
            let refusal = || Error::new(ErrorKind::InvalidArgument, "work for a GPU needs a stream");
            return if work.is_empty() { Ok(()) } else { Err(refusal()) };
        };
        // The monitor must be awake before the launch, which blocks while the stream's queue is full.
        if engine.terms.is_gated || engine.terms.has_carried {
            engine.is_called.store(true, Release);
            self.monitor.thread().unpark();
        }
        let launched = engine.device.enter().map_err(cuda_error).and_then(|_entered| {
            let mut queue = unpoisoned(engine.queue.lock());
            // SAFETY: passed on from the caller.
            let mut launch = |group: &Group| unsafe { queue.launch(engine, group, stream, others) };
            if group.is_entangled(&engine.planner()) {
                group.split().try_for_each(|it| launch(&it))
            } else {
                launch(&group)
            }
        });
        launched.map_err(|error| self.communicator.fail(error)).inspect_err(|_| engine.stop())
    }

    /// The algorithm and protocol that `call` would get, such as `two_shot/simple`.
    pub fn algorithm(&self, call: &Call) -> Result<String> {
        self.communicator.algorithm(call)?;
        let choice = self.engine().planner().choose(call);
        Ok(format!("{}/{}", choice.strategy, choice.protocol.name()))
    }

    /// How long the cost model expects a group to take.
    pub fn estimate(&self, work: &[Queued]) -> Result<Duration> {
        let (planner, mut collectives, mut messages) = (self.engine().planner(), 0.0, 0.0_f64);
        for queued in work {
            self.communicator.check(&queued.work)?;
            if let Work::Collective(call) = &queued.work {
                collectives += planner.choose(call).nanoseconds;
            }
            messages = Message::of(&queued.work)?
                .map_or(messages, |it| messages.max(planner.for_messages().message(it.bytes()).1));
        }
        Ok(Duration::from_nanos((collectives + messages) as u64))
    }

    /// Why the communicator refuses calls, if it does. Once a stream has passed a call, nothing means that the call's
    /// outputs are right.
    pub fn error(&self) -> Option<Error> {
        let engine = self.engine();
        if engine.is_stopped() {
            // A kernel may have stopped itself, and the monitor be finding the words for that.
            self.monitor.thread().unpark();
            wait_until(Duration::MAX, || self.communicator.error().is_some() || self.monitor.is_finished());
        }
        self.communicator.error().inspect(|_| engine.stop())
    }

    /// Waits until all queued work is done and its data has left this rank, or has been stopped by an error.
    pub fn finish(&self) -> Result<()> {
        let (engine, mut outcome) = (self.engine(), Ok(true));
        let launched = engine.launched.load(Acquire);
        wait_until(Duration::MAX, || {
            outcome = engine.device.enter().and_then(|_entered| engine.done.has_passed());
            let has_left = !engine.terms.has_carried || engine.flushed.load(Acquire) >= launched || engine.is_stopped();
            outcome.as_ref().map_or(true, |&has_passed| has_passed && has_left)
        });
        outcome.map_err(|error| self.communicator.fail(cuda_error(error)))?;
        self.error().map_or(Ok(()), Err)
    }

    /// Aborts the communicator, and ends its kernels. Those that have yet to start will touch no buffer.
    pub fn abort(&self) {
        self.communicator.abort();
        self.engine().stop();
        self.monitor.thread().unpark();
        wait_until(GRACE, || !self.engine().is_busy());
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let Some(engine) = self.engine.take() else { return };
        let has_graphs = engine.has_graphs.load(Acquire);
        let has_passed = match has_graphs || engine.is_busy() {
            true => engine.device.enter().and_then(|_entered| engine.done.has_passed()),
            false => Ok(true),
        };
        // In a broken context the launches will never report their end.
        let has_passed = has_passed.map_err(|error| self.communicator.fail(cuda_error(error))).unwrap_or(true);
        let (is_closed, monitor) = (self.is_closed.clone(), self.monitor.thread().clone());
        let close = move || (is_closed.store(true, Release), monitor.unpark()).0;
        if has_graphs && !has_passed {
            // Only CUDA knows when a graph has ended, and the monitor may not ask while a kernel needs it.
            let late = close.clone();
            let outlast = move || (wait_until(Duration::MAX, || engine.is_drained()), drop(engine), late()).0;
            if let Err(error) = spawn("tutti-gpu-end", outlast) {
                self.communicator.fail(error);
                close();
            }
        } else {
            drop(engine);
            close();
        }
        wait_until(GRACE + GRACE / 4, || self.monitor.is_finished());
    }
}
