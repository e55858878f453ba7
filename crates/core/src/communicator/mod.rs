//! A rank's communicator: the host engine, and the GPU engine once a GPU is attached.
//!
//! This file has its life cycle and the calls in host memory.

mod counts;
mod derive;
mod gpu;

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use counts::Counts;
use tutti_plan::{Machine, Query, cheapest_algorithm};
use tutti_runtime as runtime;

use crate::{
    Call, Collective, DataType, Drive, Error, Incoming, Operation, Options, Outgoing, Request, Result, Settings,
    Status, Straggler, UniqueId, Work,
};

/// One rank's handle on a group of ranks. A clone is another handle to the same rank.
///
/// Dropping the last handle and request delivers the work that was started, and leaves.
#[derive(Clone)]
pub struct Communicator(Arc<Engines>);

struct Engines {
    gpu: Mutex<Option<Arc<tutti_gpu::Gpu>>>,
    host: runtime::Communicator,
}

impl Communicator {
    fn new(host: runtime::Communicator) -> Self {
        Self(Arc::new(Engines { gpu: Mutex::new(None), host }))
    }

    #[inline(always)]
    fn host(&self) -> &runtime::Communicator {
        &self.0.host
    }

    /// Joins the job that the settings or a launcher describe, which is a single rank if they describe none.
    pub fn from_env(settings: &Settings) -> Result<Self> {
        runtime::Communicator::from_env(settings).map(Self::new)
    }

    /// Joins the `size` ranks, threads or processes, that share `id`. Returns when all have come.
    pub fn join(id: &UniqueId, rank: usize, size: usize, settings: &Settings) -> Result<Self> {
        runtime::Communicator::join(id, rank, size, settings).map(Self::new)
    }

    /// The same for ranks that may belong to one running job. If each gives a `relative` from that job, the new
    /// communicator shares its listeners, address table and failure detector, as one made by a split does.
    pub fn join_beside(
        relative: Option<&Self>,
        id: &UniqueId,
        rank: usize,
        size: usize,
        settings: &Settings,
    ) -> Result<Self> {
        runtime::Communicator::join_beside(relative.map(Self::host), id, rank, size, settings).map(Self::new)
    }

    /// Joins the `size` ranks that meet at `address`, a `host:port` of rank 0's that comes from `variable`.
    pub fn join_at(address: &str, variable: &str, rank: usize, size: usize, settings: &Settings) -> Result<Self> {
        runtime::Communicator::join_at(address, variable, rank, size, settings).map(Self::new)
    }

    /// This rank's number, from zero.
    #[inline]
    pub fn rank(&self) -> usize {
        self.host().rank()
    }

    /// How many ranks there are.
    #[inline]
    pub fn size(&self) -> usize {
        self.host().size()
    }

    /// Whether any rank is reached over the network.
    pub fn spans_hosts(&self) -> bool {
        self.host().spans_hosts()
    }

    /// Names the communicator in errors, metrics and `tutti status`.
    pub fn set_name(&self, name: &str) -> Result<()> {
        self.host().set_name(name)
    }

    /// The ranks that answer, by how long they have kept others waiting. No other rank has to call it.
    pub fn stragglers(&self) -> Result<Vec<Straggler>> {
        self.host().stragglers()
    }

    /// Sets how long this rank's calls may go without progress, those under way too.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        self.host().set_timeout(timeout)
    }

    /// Sets how long [`Self::begin`] waits for a peer before it returns a request.
    pub fn set_patience(&self, patience: Duration) -> Result<()> {
        self.host().set_patience(patience)
    }

    /// Where other hosts reach `rank`, if the communicator spans hosts.
    pub fn address_of(&self, rank: usize) -> Option<IpAddr> {
        self.host().address_of(rank)
    }

    /// The timeout that has failed the communicator, if one has on this rank.
    pub fn expired_timeout(&self) -> Option<Duration> {
        self.host().expired_timeout()
    }

    /// Checks the root, the peer, the counts and the pointers, and starts nothing.
    pub fn check(&self, work: &Work) -> Result<()> {
        self.host().check(work)
    }

    /// Runs a collective in host memory, after those already started.
    ///
    /// # Safety
    /// The buffers that this rank uses must be valid for the call's sizes, and left alone by other threads.
    #[inline]
    pub unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.host().run(call) }
    }

    /// Runs a collective for as long as it flows, and returns a request if it is not complete by then. Only a thread
    /// that waits for the request moves it on.
    ///
    /// # Safety
    /// As for [`Self::start`].
    #[inline]
    pub unsafe fn begin(&self, call: &Call) -> Result<Option<Request>> {
        // SAFETY: passed on from the caller.
        unsafe { self.host().begin(call) }
    }

    /// Starts a collective in the background, but first gives a short one some microseconds to end on this thread.
    /// Returns nothing if it has.
    ///
    /// # Safety
    /// As for [`Self::start`].
    pub unsafe fn start_eagerly(&self, call: &Call) -> Result<Option<Request>> {
        // SAFETY: passed on from the caller.
        unsafe { self.host().start_eagerly(call) }
    }

    /// Makes a send or a receive in host memory, and waits for it.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline]
    pub unsafe fn run_message(&self, work: &Work) -> Result<Status> {
        // SAFETY: passed on from the caller.
        unsafe { self.host().run_message(work) }
    }

    /// Makes a send or a receive if it can be completed within microseconds. Otherwise it does nothing.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline]
    pub unsafe fn try_message(&self, work: &Work) -> Result<Option<Status>> {
        // SAFETY: passed on from the caller.
        unsafe { self.host().try_message(work) }
    }

    /// Starts work in host memory.
    ///
    /// # Safety
    /// As for [`Self::run`], until the request has an outcome or [`Self::abort`] has returned.
    pub unsafe fn start(&self, work: Work, drive: Drive) -> Result<Request> {
        // SAFETY: passed on from the caller.
        unsafe { self.host().start(work, drive) }
    }

    /// # Safety
    /// As for [`Self::start`], which includes the memory that the staging copies.
    pub(crate) unsafe fn start_with(&self, work: Work, drive: Drive, options: Options) -> Result<Request> {
        // SAFETY: passed on from the caller.
        unsafe { self.host().start_with(work, drive, options) }
    }

    /// Replaces each byte by the largest that any rank has there.
    fn allreduce_max(&self, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the buffer has the call's size and outlives it.
        unsafe { self.run(&Call::allreduce(DataType::U8, Operation::Max, bytes)) }
    }

    /// The nanoseconds that the cost model expects work in host memory to take.
    pub fn estimate(&self, work: &Work) -> Result<f64> {
        match *work {
            Work::Collective(ref call) => self.host().estimate(call),
            // A message costs what a broadcast between two ranks does.
            Work::Send(Outgoing { count, data_type, .. }) | Work::Receive(Incoming { count, data_type, .. }) => {
                let machine = if self.spans_hosts() { Machine::network(1, 1, 1) } else { Machine::shared_memory(2, 2) };
                let bytes = (count * data_type.size()) as u64;
                let query = Query { collective: Collective::Broadcast, ranks: 2, bytes, widening: 1 };
                Ok(cheapest_algorithm(&query, &machine).cost(&query, &machine))
            }
        }
    }

    /// Why the communicator refuses calls, if it does. It also looks for ranks that have died or failed.
    pub fn error(&self) -> Option<Error> {
        match self.gpu() {
            Some(gpu) => gpu.error(),
            None => self.host().error(),
        }
    }

    /// Whether it already refuses calls in host memory. Unlike [`Self::error`], this does not look at other ranks.
    pub fn has_failed(&self) -> bool {
        self.host().has_failed()
    }

    /// Fails all work, here and on the other ranks, at the program's wish. On return nothing touches any caller's
    /// buffers in host memory, and streams with failed calls go on.
    pub fn abort(&self) {
        match self.gpu() {
            Some(gpu) => gpu.abort(),
            None => self.host().abort(),
        }
    }

    /// Like [`Self::abort`], when the program has not asked for it. Streams with failed calls therefore stay held.
    pub fn cancel(&self) {
        self.host().cancel();
    }

    /// Like [`Self::cancel`], with `error` as the cause unless there is one already. Returns the cause.
    pub fn fail(&self, error: Error) -> Error {
        self.host().fail(error)
    }

    /// Cancels the open receives, and waits until the work in host memory has been delivered or has failed. If `limit`
    /// passes first it returns false, and may be called again.
    pub fn close_within(&self, limit: Duration) -> bool {
        self.host().close_within(limit)
    }

    /// Leaves at once, which is an abort if work in host memory is pending. A rank with a GPU leaves when its kernels
    /// have ended and the last handle has been dropped.
    pub fn leave(&self) {
        if self.has_gpu() {
            self.detach();
        } else {
            self.host().leave();
        }
    }

    /// Has the communicator closed if the process exits with success while it is still open.
    ///
    /// # Safety
    /// The buffers of all unfinished work must stay valid while the process's exit handlers run.
    pub unsafe fn close_at_exit(&self) {
        // SAFETY: passed on from the caller.
        unsafe { self.host().close_at_exit() };
    }
}
