//! Making calls on a communicator.

use std::sync::atomic::Ordering;

use tutti_sys::error::{Error, Result};

use super::Communicator;
use crate::call::{Call, Incoming, Status, Work};
use crate::completion::{Completion, Options, Progress};
use crate::engine::Engine;
use crate::progress::state::guarded;
use crate::progress::thread::Urgency;
use crate::request::{Drive, Request};
use crate::waiting::WaitPolicy;

/// Work up to this size sends its data when it starts, so peers seldom depend on this rank's progress thread for it.
const SHORT_BYTES: usize = 32 << 10;

const SHORT_POLLS: usize = 4;

impl Communicator {
    /// Runs a collective, after those already started.
    ///
    /// # Safety
    /// The buffers that this rank uses must be valid for the call's sizes, and left alone by other threads.
    // The whole path of a short call is inlined into this function. It is itself not inlined, so that it is compiled
    // with this crate's optimisation and not the caller's.
    #[inline(never)]
    pub unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: passed on from the caller; the wait outlasts the work.
        unsafe { self.begin_inline(call) }?.map_or(Ok(()), |request| request.wait().map(drop))
    }

    /// Runs a collective for as long as it flows, and returns a request if it is not complete by then. Only a thread
    /// that waits for the request, or tests it, moves it on.
    ///
    /// # Safety
    /// As for [`Self::start`].
    #[inline(never)]
    pub unsafe fn begin(&self, call: &Call) -> Result<Option<Request>> {
        // SAFETY: passed on from the caller.
        unsafe { self.begin_inline(call) }
    }

    /// Starts a collective in the background, but first gives a short one some microseconds to end on this thread.
    /// Returns nothing if it has.
    ///
    /// # Safety
    /// As for [`Self::start`].
    pub unsafe fn start_eagerly(&self, call: &Call) -> Result<Option<Request>> {
        let work = Work::Collective(call.clone());
        let mut engine = self.state.lock()?;
        if !engine.can_run() || work.bytes() > SHORT_BYTES || self.state.wait_policy != WaitPolicy::Spin {
            drop(engine);
            // SAFETY: passed on from the caller.
            return unsafe { self.start(work, Drive::Background) }.map(Some);
        }
        let patience = std::mem::take(&mut engine.patience);
        // SAFETY: as above.
        let unfinished = unsafe { self.state.run(&mut engine, call) };
        engine.patience = patience;
        let completion = match unfinished {
            Ok(None) => return Ok(None),
            Ok(Some(completion)) => completion,
            // As for any work in the background, the request reports the communicator's failure.
            Err(_) if self.has_failed() => Completion::default(),
            Err(refusal) => return Err(refusal),
        };
        self.state.in_background.store(!engine.is_idle(), Ordering::Relaxed);
        drop(engine);
        self.state.hand_over(Urgency::Soon);
        Ok(Some(Request { state: self.state.clone(), completion, drive: Drive::Background }))
    }

    /// # Safety
    /// As for [`Self::start`].
    #[inline(always)]
    unsafe fn begin_inline(&self, call: &Call) -> Result<Option<Request>> {
        let mut engine = self.state.lock()?;
        if !engine.can_run() {
            drop(engine);
            // SAFETY: passed on from the caller.
            return unsafe { self.begin_in_turn(call) };
        }
        // SAFETY: as above.
        let unfinished = unsafe { self.state.run(&mut engine, call) }?;
        Ok(unfinished.map(|completion| Request { state: self.state.clone(), completion, drive: Drive::Caller }))
    }

    /// # Safety
    /// As for [`Self::start`].
    #[inline(never)]
    unsafe fn begin_in_turn(&self, call: &Call) -> Result<Option<Request>> {
        // SAFETY: passed on from the caller.
        unsafe { self.start(Work::Collective(call.clone()), Drive::Caller) }.map(Some)
    }

    /// Makes a send or a receive, and waits for it.
    ///
    /// # Safety
    /// As for [`Self::run`].
    pub unsafe fn run_message(&self, work: &Work) -> Result<Status> {
        // SAFETY: passed on from the caller; the wait outlasts the work.
        unsafe { self.try_message(work)?.map_or_else(|| self.start(work.clone(), Drive::Caller)?.wait(), Ok) }
    }

    /// Makes a send or a receive if it can be completed within microseconds. Otherwise it does nothing.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline(never)]
    pub unsafe fn try_message(&self, work: &Work) -> Result<Option<Status>> {
        self.check(work)?;
        // SAFETY: passed on from the caller.
        let status = unsafe { self.state.lock()?.run_message(work, self.state.wait_policy) };
        match work {
            // This reads the clock, so it comes after the message has left.
            Work::Send(message) if status.is_some() => self.state.poll_for_faults(message.to).map_or(Ok(status), Err),
            _ => Ok(status),
        }
    }

    /// Starts work.
    ///
    /// # Safety
    /// As for [`Self::run`], until the request has an outcome or [`Self::abort`] has returned.
    pub unsafe fn start(&self, work: Work, drive: Drive) -> Result<Request> {
        // SAFETY: passed on from the caller.
        unsafe { self.start_with(work, drive, Options::default()) }
    }

    /// The same with options.
    ///
    /// # Safety
    /// As for [`Self::start`], which includes the memory that the staging copies.
    pub unsafe fn start_with(&self, work: Work, drive: Drive, options: Options) -> Result<Request> {
        self.check(&work)?;
        // SAFETY: passed on from the caller.
        unsafe { self.submit(work, drive, options, false) }
    }

    /// Counts work that a device engine has queued, if there are metrics.
    pub fn count_on_device(&self, work: &Work) {
        if let Some(meter) = self.state.meter() {
            meter.count_on_device(work, &self.rank_info);
        }
    }

    /// Starts a send or receive of a device engine's data. It matches only others of its kind, never times out, and
    /// moves when a thread drives this communicator.
    ///
    /// # Safety
    /// As for [`Self::start`].
    pub unsafe fn start_for_proxy(&self, work: Work) -> Result<Request> {
        self.check(&work)?;
        if matches!(work, Work::Collective(_) | Work::Receive(Incoming { from: None, .. })) {
            return Err(Error::argument("a proxy takes only a send, or a receive from a given rank".into()));
        }
        // SAFETY: passed on from the caller.
        unsafe { self.submit(work, Drive::Caller, Options::default(), true) }
    }

    /// # Safety
    /// As for [`Self::start_with`].
    unsafe fn submit(&self, work: Work, drive: Drive, options: Options, is_proxied: bool) -> Result<Request> {
        let state = &self.state;
        let measurement = state.meter().filter(|_| !is_proxied).map(|meter| meter.measure(&work, &self.rank_info));
        let completion = Progress::new(options, drive == Drive::Caller, measurement);
        let loss = if let (Work::Send(message), false) = (&work, is_proxied) {
            state.poll_for_faults(message.to)
        } else {
            None
        };
        let urgency = if work.bytes() <= SHORT_BYTES { Urgency::Soon } else { Urgency::Now };
        let mut engine = state.lock()?;
        match loss {
            Some(loss) => completion.fail(&loss),
            // SAFETY: passed on from the caller.
            None => guarded(|| unsafe { engine.submit(work, completion.clone(), is_proxied) })
                .map_err(|error| state.fail(&mut engine, error))?,
        }
        // A message to oneself may have completed the last background work.
        if drive == Drive::Background || engine.is_idle() {
            state.in_background.store(!engine.is_idle(), Ordering::Relaxed);
        }
        drop(engine);
        state.wake_own();
        if drive == Drive::Background {
            // Short work may be done within a few polls. A single rank has no progress thread, and nobody to wait for.
            let polls = match urgency {
                _ if state.group.is_none() => usize::MAX,
                Urgency::Soon => SHORT_POLLS,
                Urgency::Now => 1,
            };
            let is_going = || state.step(Engine::poll) && (state.group.is_none() || completion.outcome().is_none());
            (0..polls).all(|_| is_going());
            state.hand_over(urgency);
        }
        Ok(Request { state: state.clone(), completion, drive })
    }
}
