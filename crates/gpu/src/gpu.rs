//! The handle through which front ends queue work.
//!
//! All ranks call [`Gpu::attach`] together. Each then calls [`Gpu::enqueue`] any number of times. It waits with
//! [`Gpu::synchronize`] or [`Gpu::finish`], which also report failures.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tutti_cuda::{Device, MemoryKind, Stream};
use tutti_runtime::{Call, Collective, Communicator, Error, ErrorKind, Operation, Result, WireFormat, Work, spawn};
use tutti_settings::Level;

use crate::counts::MOST_RANKS_IN_PLACE;
use crate::diagnosis::PEER_GRACE;
use crate::engine::Engine;
use crate::group::{Group, Queued};
use crate::messages::{self, Message};
use crate::proxy::Proxy;
use crate::{attach, cuda_error, deferred_free, unpoisoned};

/// One rank's GPU in one communicator.
///
/// A stream never passes a call that has failed, unless the program has acknowledged the failure. It does that by
/// [`synchronize`](Self::synchronize), [`finish`](Self::finish) or [`abort`](Self::abort), or by aborting or shrinking
/// the communicator. If it has not within the `gpu_grace` setting, the CUDA context fails.
///
/// Dropping it takes under a second and does not acknowledge a failure. Work that is still queued keeps running.
pub struct Gpu {
    /// Absent only while it is dropped.
    engine: Option<Arc<Engine>>,
    communicator: Communicator,
    proxy: JoinHandle<()>,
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
    /// attach fails the communicator.
    pub fn attach(communicator: &Communicator, device: Device) -> Result<Self> {
        Self::attach_within(communicator, device, None)
    }

    /// Like [`Self::attach`], with at most `channels` thread blocks. The `gpu_channels` setting still applies.
    pub fn attach_within(communicator: &Communicator, device: Device, channels: Option<u32>) -> Result<Self> {
        deferred_free::sweep();
        let attach = || {
            let engine = Arc::new(Engine::new(communicator, device, channels)?);
            attach::wait_for_all(communicator)?;
            deferred_free::enlist(&engine);
            let proxy = Proxy::new(engine.clone(), communicator.clone());
            let is_closed = Arc::new(AtomicBool::new(false));
            let closing = is_closed.clone();
            let proxy = spawn("tutti-gpu", move || deferred_free::retire(proxy.run(&closing)))?;
            engine.waker.proxy.get_or_init(|| proxy.thread().clone());
            Ok(Self { engine: Some(engine), communicator: communicator.clone(), proxy, is_closed })
        };
        let this: Self = attach().map_err(|error| communicator.fail(error))?;
        let Engine { config, settings, rank, .. } = this.engine();
        let line = format_args!(
            "rank {rank} has GPU {}, with up to {} channels and slots of {} bytes, and {}; a GPU has up to {} ranks",
            device.ordinal(),
            config.channels,
            config.direct.bytes,
            if config.is_gated { "waits at gates" } else { "spins" },
            config.ranks_per_gpu
        );
        settings.log(Level::Info, line);
        Ok(this)
    }

    fn engine(&self) -> &Engine {
        self.engine.as_ref().expect("only dropping takes the engine")
    }

    /// Fails with the communicator's error, if it has one.
    fn check_alive(&self) -> Result<()> {
        match self.error() {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// The rank's GPU.
    pub fn device(&self) -> Device {
        self.engine().device
    }

    /// About how many bytes of the GPU's memory it holds.
    pub fn memory(&self) -> usize {
        let Engine { config, links, .. } = self.engine();
        config.channels * config.scratch_bytes
            + links.pool().map_or(0, |_| config.pool_bytes(links.near.local_peers.len()))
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
            _ if call.compression != WireFormat::Plain => {
                &format!("{} compression, which is for host memory", call.compression)
            }
            _ if call.collective == Collective::Alltoallv
                && self.communicator.size() > MOST_RANKS_IN_PLACE
                && self.engine().planner().is_in_place(call) =>
            {
                &format!("one buffer as input and output among more than {MOST_RANKS_IN_PLACE} ranks")
            }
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
        let place = match MemoryKind::of(pointer).map_err(cuda_error)? {
            MemoryKind::Pageable => "ordinary host memory".into(),
            MemoryKind::Device(ordinal) if ordinal != own => format!("the memory of GPU {ordinal}"),
            _ => return Ok(()),
        };
        Err(Error::new(
            ErrorKind::InvalidArgument,
            format!("{what}: the {name} is in {place}, but the call runs on GPU {own}"),
        ))
    }

    /// Queues `work` as one launch on the first of `streams`, and returns. The launch waits for earlier work on the
    /// other streams, and their later work waits for it. Collectives run in their order, and then all messages
    /// together. A refused argument queues nothing.
    ///
    /// A block goes on to the next call without waiting for other blocks. So if one call of the group writes memory
    /// that another uses, each collective gets a launch of its own.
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
        let launched = engine.device.enter().map_err(cuda_error).and_then(|_entered| {
            let mut queue = unpoisoned(engine.queue.lock());
            // SAFETY: passed on from the caller.
            let mut launch = |group: &Group| unsafe { queue.launch(engine, group, stream, others) };
            if group.has_aliasing(&engine.planner()) {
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
        let planner = self.engine().planner();
        let mut collectives = 0.0;
        let mut messages = 0.0_f64;
        for queued in work {
            self.communicator.check(&queued.work)?;
            if let Work::Collective(call) = &queued.work {
                collectives += planner.choose(call).nanoseconds;
            }
            messages = Message::of(&queued.work)?.map_or(messages, |it| {
                messages.max(planner.for_messages().message(it.bytes(), self.engine().links.is_direct(it.peer)).1)
            });
        }
        Ok(Duration::from_nanos((collectives + messages) as u64))
    }

    /// Why the communicator refuses calls, if it does. This does not release the streams that a failed call holds.
    pub fn error(&self) -> Option<Error> {
        let engine = self.engine();
        if engine.is_stopped() {
            // A kernel may have set the abort flag itself. Wait until the proxy has diagnosed the cause.
            engine.waker.wake();
            wait_until(Duration::MAX, || self.communicator.error().is_some() || self.proxy.is_finished());
        }
        self.communicator.error().inspect(|_| engine.stop())
    }

    /// Runs `wait`, and releases held streams if the communicator fails, so that `wait` returns. Returns the
    /// communicator's error, or else that of `wait`.
    fn ask(&self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        let engine = self.engine();
        let waited = engine.hold.while_asking(|| {
            if self.communicator.has_failed() {
                engine.waker.wake();
            }
            wait()
        });
        let error = self.error().inspect(|_| engine.hold.release());
        error.map_or(waited, Err)
    }

    /// Waits for `stream`. Success means that the outputs of all calls on it are right.
    pub fn synchronize(&self, stream: Stream) -> Result<()> {
        self.ask(|| stream.synchronize().map_err(cuda_error))
    }

    /// Waits until all queued work is done and its data has left this rank.
    ///
    /// After a failure it waits only for `limit`, since the work may be queued behind another communicator's failed
    /// call. A kernel that starts after that touches no buffer.
    fn wait_for_work(&self, limit: Duration) -> Result<()> {
        let engine = self.engine();
        let mut ended = Ok(false);
        let mut stopped = None;
        wait_until(Duration::MAX, || {
            ended = engine.has_ended();
            !matches!(ended, Ok(false))
                || (engine.is_stopped() && stopped.get_or_insert_with(Instant::now).elapsed() >= limit)
        });
        if !ended.map_err(|error| self.communicator.fail(error))? {
            return self.check_alive();
        }
        if engine.config.uses_proxy {
            let question = engine.flushes_asked.fetch_add(1, AcqRel) + 1;
            engine.waker.wake();
            wait_until(Duration::MAX, || engine.flushes_done.load(Acquire) >= question);
            if engine.has_lost_data.load(Acquire) {
                return self.check_alive();
            }
        }
        Ok(())
    }

    /// Waits until all queued work is done and its data has left this rank, and returns the communicator's error.
    pub fn finish(&self) -> Result<()> {
        self.ask(|| self.wait_for_work(PEER_GRACE))
    }

    /// Like [`Self::finish`], but returns an error only if the failure affected this rank's work and the program has
    /// not acknowledged it before.
    pub fn finish_own_work(&self) -> Result<()> {
        let is_known = self.engine().hold.is_released() || self.communicator.is_failure_acknowledged();
        let mut is_spoilt = false;
        let outcome = self.ask(|| {
            let waited = self.wait_for_work(PEER_GRACE);
            is_spoilt = waited.is_err() || self.engine().hold.has_failed_launch();
            waited
        });
        if is_spoilt && !is_known { outcome } else { Ok(()) }
    }

    /// Waits for the work as [`Self::finish`] does, for a caller that cannot give the program an error. After a failure
    /// it returns, and the streams stay held.
    pub fn let_work_end(&self) {
        _ = self.wait_for_work(Duration::ZERO);
    }

    /// Aborts the communicator, ends its kernels and lets their streams go on. Kernels that have yet to start will
    /// touch no buffer.
    pub fn abort(&self) {
        let engine = self.engine();
        engine.hold.release();
        self.communicator.abort();
        engine.stop();
        engine.waker.wake();
        wait_until(PEER_GRACE, || !engine.is_busy());
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let Some(engine) = self.engine.take() else { return };
        let is_closed = self.is_closed.clone();
        let communicator = self.communicator.clone();
        // Only CUDA knows when a launch has ended, and the proxy must not call into CUDA while a kernel needs it.
        let has_ended = engine.is_drained();
        let close = move || {
            wait_until(Duration::MAX, || engine.has_ended().map_err(|error| communicator.fail(error)).unwrap_or(true));
            let waker = engine.waker.clone();
            drop((engine, communicator));
            is_closed.store(true, Release);
            waker.wake();
        };
        if has_ended {
            close();
        } else if let Err(error) = spawn("tutti-gpu-end", close) {
            // The proxy then keeps running, to handle the streams of failed calls.
            self.communicator.fail(error);
        }
        wait_until(PEER_GRACE + PEER_GRACE / 4, || self.proxy.is_finished());
    }
}
