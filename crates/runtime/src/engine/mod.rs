//! The engine of one communicator. It never blocks for long, and whichever thread holds its lock drives it.
//!
//! Its methods come in this order:
//!
//! 1. [`Engine::run`] makes a collective at once, if the engine is idle. [`Engine::submit`] queues any work.
//! 2. [`Engine::poll`] moves the work a little. A waiting thread calls it again and again.
//! 3. [`Engine::watch`] takes its place before that thread sleeps. It also looks for faults and for the timeout.
//! 4. [`Engine::close`] takes no more work. Once the rest has been delivered, [`Engine::leave`] ends the links.
//!
//! After an error from any of these, the caller must call [`Engine::stop`] before it lets go of the lock. The one
//! exception is an argument that `run` has refused.

mod closing;
mod collectives;
mod envelopes;
mod fast_path;
mod plans;
mod posted;
mod program;
mod readings;
mod stalls;
mod verdicts;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use collectives::Collectives;
use program::Pass;
use tutti_plan::Collective;
use tutti_sys::clock::Moment;
use tutti_sys::error::{Error, ErrorKind, Result};

use crate::call::{Call, Status, Work};
use crate::completion::Completion;
use crate::diagnose::{Wait, Watchdog};
use crate::explain::Explanation;
use crate::group::Group;
use crate::health::awaited::Awaited;
use crate::health::call_log::{CallLog, Side};
use crate::links::Links;
use crate::p2p::MatchingContexts;
use crate::policy::Policy;
use crate::stall::Stall;
use crate::trace::Trace;
use crate::waiting::{AWAKE, Backoff, Pause, Timeout, WaitPolicy};
use tutti_plan::Choice;

/// After this many moves, a running call publishes its progress for the ranks that wait for it. A short call thus reads
/// no clock.
const MOVES_A_MARK: u32 = 64;

/// A rank that never waits still says now and then on which CPU it runs.
const CALLS_A_CPU_UPDATE: u64 = 64;

pub struct Engine {
    collectives: Collectives,
    /// Collectives that have not begun, in order.
    queue: VecDeque<(Call, Completion)>,
    /// The running collective's completion. It is absent while the caller runs the collective under the lock.
    completion: Option<Completion>,
    p2p: Option<Box<MatchingContexts>>,
    /// Present from the first `watch` of a long wait until something moves.
    watchdog: Option<Box<Watchdog>>,
    /// Present from the first yield of a wait until the collective has ended, or a message moves.
    stall: Option<Box<Stall>>,
    timeout: Arc<Timeout>,
    /// How long [`Self::run`] waits for a peer before it returns a completion.
    pub patience: Duration,
    /// In its last wait, a peer had run on this thread's CPU.
    shares_cpu: bool,
    links: Links,
    trace: Option<Box<Trace>>,
    /// There is a trace or there are metrics. All work then goes through the queue, so the path that skips the queue
    /// never records anything.
    is_recorded: bool,
    /// The rank is leaving, and takes no more work.
    is_closed: bool,
    /// Since when it has waited only for other hosts to acknowledge its last bytes.
    lingering_since: Moment,
}

// SAFETY: its pointers are to shared memory that the group keeps mapped, and to buffers that callers have promised to
// keep valid wherever the work is carried out.
unsafe impl Send for Engine {}

impl Engine {
    pub fn new(policy: Policy, group: Option<Arc<Group>>, timeout: Arc<Timeout>, trace: Option<Trace>) -> Self {
        let is_recorded = trace.is_some() || policy.settings.metrics.is_some();
        let collectives = Collectives::new(policy, group.as_ref().map_or(0, |group| group.shm.context_id));
        let links = Links::new(group);
        Self {
            collectives,
            queue: VecDeque::new(),
            completion: None,
            p2p: None,
            watchdog: None,
            stall: None,
            timeout,
            patience: AWAKE,
            shares_cpu: false,
            links,
            trace: trace.map(Box::new),
            is_recorded,
            is_closed: false,
            lingering_since: Moment::default(),
        }
    }

    fn call_log(&self) -> Option<&CallLog> {
        self.links.group.as_ref().map(|group| group.status_block().call_log(Side::Host))
    }

    /// Ends the wait that was published, if there is one.
    fn end_watchdog(&mut self) {
        self.note_movement(true);
        if let (Some(_), Some(group)) = (self.watchdog.take(), &self.links.group) {
            group.status_block().call_log(Side::Host).looked.clear();
            group.shm.memory.own.arena.header().waited.clear();
        }
    }

    pub fn policy(&self) -> &Policy {
        &self.collectives.policy
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        !self.collectives.is_running() && self.queue.is_empty() && self.p2p.as_ref().is_none_or(|p2p| p2p.is_idle())
    }

    /// Whether any send is complete for its caller, but has yet to leave this rank.
    pub fn has_copies(&self) -> bool {
        self.p2p.as_ref().is_some_and(|p2p| p2p.own.has_copies())
    }

    /// Starts to take small messages off the links, if any peer has written.
    fn open_p2p(&mut self) {
        if self.p2p.is_none() && self.links.group.as_deref().is_some_and(MatchingContexts::has_come) {
            let p2p = self.p2p.insert(Box::default());
            if self.is_closed {
                p2p.own.close(&Error::closed());
            }
        }
    }

    /// The collectives, for what changes their plans.
    fn idle_collectives(&mut self) -> Result<(&mut Collectives, &mut Links)> {
        let busy = || Error::new(ErrorKind::Usage, "a communicator with work under way cannot be asked for its plans");
        self.is_idle().then_some((&mut self.collectives, &mut self.links)).ok_or_else(busy)
    }

    pub fn explain(&mut self, call: &Call) -> Result<Explanation> {
        self.idle_collectives().and_then(|(it, links)| it.plans.explain(call, &it.policy, links))
    }

    pub fn impose(&mut self, imposed: Option<(Collective, Choice)>) -> Result<()> {
        self.idle_collectives().map(|(it, _)| it.plans.impose(imposed, &mut it.policy))
    }

    /// Whether a collective may skip the queue.
    #[inline(always)]
    pub fn can_run(&self) -> bool {
        self.is_idle() && !self.is_recorded
    }

    /// Runs a collective on an idle engine. If it has to wait for long, or `interrupted` is set, returns a completion
    /// for the caller to wait on without the lock.
    ///
    /// # Safety
    /// The call's buffers must stay valid until it has finished or the engine has stopped.
    #[inline(always)]
    pub unsafe fn run(
        &mut self,
        call: &Call,
        wait_policy: WaitPolicy,
        interrupted: &AtomicBool,
    ) -> Result<Option<Completion>> {
        let spins = self.first_spins(wait_policy);
        // SAFETY: passed on from the caller.
        if unsafe { self.collectives.begin(call, &mut self.links, spins) }? == Pass::Finished {
            self.links.wake_peers();
            if self.collectives.sequence.is_multiple_of(CALLS_A_CPU_UPDATE) {
                self.links.group.iter().for_each(|group| _ = group.shm.publish_cpu());
            }
            return Ok(None);
        }
        self.run_on(wait_policy, interrupted)
    }

    /// How often a short call polls for a peer before it takes the general path.
    #[inline(always)]
    fn first_spins(&self, wait_policy: WaitPolicy) -> u32 {
        if self.shares_cpu { 0 } else { wait_policy.first_spins() }
    }

    /// Looks whether a peer has run on this thread's CPU. It could then not run while this thread spins.
    pub fn look_at_cpus(&mut self) -> bool {
        self.shares_cpu = self.links.group.as_ref().is_some_and(|group| group.shm.shares_cpu());
        self.shares_cpu
    }

    /// Makes a short send or receive on an idle engine, if that needs no request.
    ///
    /// # Safety
    /// The work must have been checked, and its buffer must be valid.
    #[inline]
    pub unsafe fn run_message(&mut self, work: &Work, wait_policy: WaitPolicy) -> Option<Status> {
        let spins = self.first_spins(wait_policy);
        let is_free = self.can_run() && !self.is_closed;
        let messages = &mut self.p2p.as_mut().filter(|_| is_free)?.own;
        // SAFETY: passed on from the caller.
        let status = unsafe {
            match work {
                Work::Send(message) => messages.send_at_once(message, &mut self.links),
                Work::Receive(room) => messages.receive_at_once(room, &mut self.links, spins),
                Work::Collective(_) => None,
            }
        };
        status.inspect(|_| self.links.wake_peers())
    }

    #[inline(never)]
    fn run_on(&mut self, wait_policy: WaitPolicy, interrupted: &AtomicBool) -> Result<Option<Completion>> {
        let mut backoff = Backoff::within(wait_policy, self.patience);
        backoff.shares_cpu = self.shares_cpu;
        let mut moves = 0u32;
        let finished = loop {
            // SAFETY: promised to `run`.
            match unsafe { self.collectives.advance(&mut self.links) }? {
                Pass::Finished => break true,
                _ if interrupted.load(Ordering::Relaxed) => break false,
                Pass::Moved => {
                    backoff.renew();
                    moves = moves.wrapping_add(1);
                    self.note_movement(moves.is_multiple_of(MOVES_A_MARK));
                    if moves.is_multiple_of(MOVES_A_MARK) {
                        self.mark_progress();
                    }
                }
                // The fence in waking would hold up a short wait, so peers are woken only once it is not short.
                Pass::Stalled => match backoff.pause(|| {
                    self.links.wake_peers();
                    wait_policy == WaitPolicy::Spin && self.look_at_cpus()
                }) {
                    Pause::Over => {}
                    Pause::Yield(waited) => {
                        self.note_stall(waited);
                        std::thread::yield_now();
                    }
                    Pause::Sleep => break false,
                },
            }
        };
        self.links.wake_peers();
        if finished {
            self.end_stall();
        }
        Ok((!finished).then(|| self.postpone()))
    }

    /// Tells the ranks that wait for this one that it is making progress.
    fn mark_progress(&self) {
        if let Some(call_log) = self.call_log() {
            call_log.moved.mark();
        }
    }

    /// Creates a completion for the running collective, whose caller is about to release the lock.
    fn postpone(&mut self) -> Completion {
        self.mark_progress();
        self.completion.insert(Completion::default()).clone()
    }

    /// Queues work that has been checked. `is_proxied` marks the messages of a GPU's proxy thread, which are matched
    /// only with each other.
    ///
    /// # Safety
    /// As for `run`.
    pub unsafe fn submit(&mut self, work: Work, done: Completion, is_proxied: bool) -> Result<()> {
        if self.is_closed && !is_proxied {
            done.fail(&Error::closed());
            return Ok(());
        }
        let policy = &self.collectives.policy;
        self.trace.iter_mut().filter(|_| !is_proxied).for_each(|trace| trace.start(&work, &done));
        if !matches!(work, Work::Collective(_)) {
            done.begin();
        }
        match work {
            Work::Collective(call) => self.queue.push_back((call, done)),
            Work::Send(message) => {
                // SAFETY: passed on from the caller.
                unsafe {
                    self.p2p.get_or_insert_default().kind(is_proxied).send(message, done, policy, &mut self.links)
                }?
            }
            Work::Receive(room) => {
                // SAFETY: passed on from the caller.
                unsafe {
                    self.p2p.get_or_insert_default().kind(is_proxied).receive(room, done, policy, &mut self.links)
                }?
            }
        }
        self.trace.iter_mut().for_each(|trace| trace.settle(0));
        // A message to oneself may have ended the wait.
        if (self.watchdog.is_some() || self.stall.is_some()) && self.is_idle() {
            self.end_watchdog();
        }
        Ok(())
    }

    /// Makes progress on all queued work. Returns whether anything happened.
    pub fn poll(&mut self) -> Result<bool> {
        self.links.resend()?;
        let mut pass = Pass::Stalled;
        if self.collectives.is_running() {
            // SAFETY: promised to `run` or `submit`.
            pass = unsafe { self.collectives.advance(&mut self.links) }?;
        } else if let Some((call, completion)) = self.queue.pop_front() {
            self.completion.insert(completion).begin();
            // SAFETY: promised to `submit`.
            pass = unsafe { self.collectives.begin(&call, &mut self.links, 0) }?;
        }
        if let Some(completion) = self.completion.take_if(|_| pass == Pass::Finished) {
            completion.succeed(Status::default());
        }
        if pass == Pass::Moved {
            self.mark_progress();
        }
        let [own, proxied] = match &mut self.p2p {
            Some(p2p) => p2p.poll(&self.collectives.policy, &mut self.links)?,
            None => [false; 2],
        };
        let moved = pass != Pass::Stalled || own;
        if moved || (proxied && self.is_idle()) {
            self.end_watchdog();
        }
        if moved || proxied {
            self.trace.iter_mut().for_each(|trace| trace.settle(0));
            self.links.wake_peers();
        }
        Ok(moved || proxied)
    }

    fn wait(&mut self) -> Wait {
        let general = self.timeout.get();
        let is_running = self.collectives.is_running();
        let steps = self.collectives.awaited(&self.links).into_iter().map(|with| Awaited::Step { with });
        let mut awaited: Vec<_> = steps.collect();
        let mut timeout = self.completion.as_ref().map(|collective| collective.timeout(general));
        for (message, done) in self.p2p.iter().flat_map(|p2p| p2p.own.timed()) {
            awaited.push(message);
            timeout = Some(done.timeout(general).min(timeout.unwrap_or(Duration::MAX)));
        }
        awaited.sort_unstable();
        awaited.dedup();
        let spared = self.p2p.as_ref().map_or(Vec::new(), |p2p| p2p.spared_links());
        Wait {
            side: Side::Host,
            collective: is_running.then_some(self.collectives.sequence),
            awaited,
            timeout: timeout.unwrap_or(general),
            proxied: self.p2p.as_ref().map_or(Vec::new(), |p2p| p2p.proxied_peers()),
            link_error: self.links.link_error(|link| !spared.contains(&link)),
        }
    }

    /// A poll for a rank that has waited long: it fails if the wait cannot end, or has lasted too long.
    pub fn watch(&mut self) -> Result<bool> {
        if self.is_idle() {
            return Ok(false);
        }
        // So that a rank that is killed in this wait leaves its last call in the trace.
        self.trace.iter_mut().for_each(|trace| trace.settle(0));
        // Otherwise the senders of small messages may never reach the call that this rank waits in.
        self.open_p2p();
        self.links.take_replacements();
        // Find the lost peers before the poll, so that what a peer sent before it was lost is received first.
        let doomed = self.p2p.as_mut().map_or(Vec::new(), |p2p| p2p.own.doomed(&mut self.links));
        let wait = self.wait();
        self.note_long_stall();
        let rank = self.policy().rank_info.rank;
        let watchdog = self.watchdog.get_or_insert_with(|| Box::new(Watchdog::new(Instant::now())));
        let fault = watchdog.look(self.links.group.as_deref(), rank, &wait, &self.timeout);
        // The timeout does not run for the GPU proxy's messages, nor for messages that nobody waits for.
        self.watchdog.take_if(|_| !wait.is_timed());
        self.links.forget_blocked();
        if self.poll()? {
            return Ok(true);
        }
        if (doomed.is_empty() || fault.as_ref().is_some_and(|fault| fault.kind() == ErrorKind::Mismatch))
            && let Some(error) = fault
        {
            return Err(error);
        }
        if let Some(p2p) = &mut self.p2p {
            let has_ended_some = !doomed.is_empty() || p2p.own.copy_waiting_sends(&mut self.links);
            doomed.into_iter().try_for_each(|doomed| p2p.own.fail(doomed, &self.links))?;
            if has_ended_some {
                self.trace.iter_mut().for_each(|trace| trace.settle(0));
                self.end_watchdog();
                return Ok(true);
            }
        }
        self.links.watch_blocked().map(|()| false)
    }

    /// Forgets all work, so that no caller's buffer is touched again.
    pub fn stop(&mut self, error: &Error) {
        self.trace.iter_mut().for_each(|trace| trace.fail(error));
        self.end_stall();
        // Before the rest, since a provider may be writing to scratch memory.
        self.links.hang_up();
        self.collectives.stop();
        self.queue.clear();
        self.completion = None;
        self.p2p = None;
    }
}
