//! The engine of one communicator. It never blocks for long, and whichever thread holds its lock drives it.

mod closing;
mod collectives;
mod express;
mod plans;
mod program;
mod readings;
mod tiling;
mod trials;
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
use crate::choice::Choice;
use crate::completion::Completion;
use crate::diagnose::{Vigil, Wait};
use crate::explain::Explanation;
use crate::health::awaited::Awaited;
use crate::health::track::{Side, Track};
use crate::links::Links;
use crate::mail::Post;
use crate::patience::{Pace, Patience, Timeout};
use crate::policy::Policy;
use crate::roster::Roster;
use crate::trace::Trace;

/// How often a call that flows tells ranks that wait for it that it does. A short call reads no clock.
const MOVES_A_MARK: u32 = 64;

pub struct Engine {
    collectives: Collectives,
    /// Collectives that have not begun, in order.
    queue: VecDeque<(Call, Completion)>,
    /// That of the running collective, unless its caller holds the lock.
    completion: Option<Completion>,
    mail: Option<Box<Post>>,
    /// Present from the first look of a long wait until something moves.
    vigil: Option<Box<Vigil>>,
    timeout: Arc<Timeout>,
    links: Links,
    /// If it is present all work goes by the queue, and only that path looks at it.
    trace: Option<Box<Trace>>,
    /// The rank is leaving, and takes no more work.
    is_closed: bool,
    /// Since when it has waited only for other hosts to acknowledge its last bytes.
    lingering_since: Moment,
}

// SAFETY: its pointers are to shared memory that the roster keeps mapped, and to buffers that callers have promised to
// keep valid wherever the work is carried out.
unsafe impl Send for Engine {}

impl Engine {
    pub fn new(policy: Policy, roster: Option<Arc<Roster>>, timeout: Arc<Timeout>, trace: Option<Trace>) -> Self {
        let collectives = Collectives::new(policy, roster.as_ref().map_or(0, |roster| roster.shm.tag));
        let links = Links::new(roster);
        Self {
            collectives,
            queue: VecDeque::new(),
            completion: None,
            mail: None,
            vigil: None,
            timeout,
            links,
            trace: trace.map(Box::new),
            is_closed: false,
            lingering_since: Moment::default(),
        }
    }

    fn track(&self) -> Option<&Track> {
        self.links.roster.as_ref().map(|roster| roster.board().track(Side::Host))
    }

    /// Ends the wait that was published, if there is one.
    fn end_vigil(&mut self) {
        if let (Some(_), Some(roster)) = (self.vigil.take(), &self.links.roster) {
            roster.board().track(Side::Host).looked.clear();
            roster.shm.memory.own.arena.header().waited.clear();
        }
    }

    pub fn policy(&self) -> &Policy {
        &self.collectives.policy
    }

    pub fn is_idle(&self) -> bool {
        !self.collectives.is_running() && self.queue.is_empty() && self.mail.as_ref().is_none_or(|mail| mail.is_idle())
    }

    /// Whether any send is complete for its caller, but has yet to leave this rank.
    pub fn has_copies(&self) -> bool {
        self.mail.as_ref().is_some_and(|mail| mail.own.has_copies())
    }

    /// Starts to take small messages off the links, if any peer has written.
    fn open_mail(&mut self) {
        if self.mail.is_none() && self.links.roster.as_deref().is_some_and(Post::has_come) {
            let mail = self.mail.insert(Box::default());
            if self.is_closed {
                mail.own.close(&Error::closed());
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
        self.is_idle() && self.trace.is_none()
    }

    /// Runs a collective on an idle engine. If it has to wait for long, or `interrupted` is set, returns a completion
    /// for the caller to wait on without the lock. If `is_brief`, any wait past the first spins is long.
    ///
    /// # Safety
    /// The call's buffers must stay valid until it has finished or the engine has stopped.
    #[inline(always)]
    pub unsafe fn run(
        &mut self,
        call: &Call,
        pace: Pace,
        interrupted: &AtomicBool,
        is_brief: bool,
    ) -> Result<Option<Completion>> {
        // SAFETY: passed on from the caller.
        if unsafe { self.collectives.begin(call, &mut self.links, pace.first_spins()) }? == Pass::Finished {
            self.links.wake_peers();
            return Ok(None);
        }
        self.run_on(pace, interrupted, is_brief)
    }

    #[inline(never)]
    fn run_on(&mut self, pace: Pace, interrupted: &AtomicBool, is_brief: bool) -> Result<Option<Completion>> {
        let (mut patience, mut moves) = (Patience::new(pace), 0u32);
        let finished = loop {
            // SAFETY: promised to `run`.
            match unsafe { self.collectives.advance(&mut self.links) }? {
                Pass::Finished => break true,
                _ if interrupted.load(Ordering::Relaxed) => break false,
                Pass::Stalled if is_brief => break false,
                Pass::Moved => {
                    patience.renew();
                    moves = moves.wrapping_add(1);
                    if moves.is_multiple_of(MOVES_A_MARK) {
                        self.track().inspect(|track| track.moved.mark());
                    }
                }
                // The fence in waking would hold up a short wait, so peers are woken only once it is not short.
                Pass::Stalled if patience.pause(|| self.links.wake_peers()) => {}
                Pass::Stalled => break false,
            }
        };
        self.links.wake_peers();
        Ok((!finished).then(|| self.postpone()))
    }

    /// A completion for the running collective, which its caller is about to let go of.
    fn postpone(&mut self) -> Completion {
        self.track().inspect(|track| track.moved.mark());
        self.completion.insert(Completion::default()).clone()
    }

    /// Queues work that has been checked. Relayed messages are matched only with each other.
    ///
    /// # Safety
    /// As for `run`.
    pub unsafe fn submit(&mut self, work: Work, done: Completion, is_relayed: bool) -> Result<()> {
        if self.is_closed && !is_relayed {
            done.fail(&Error::closed());
            return Ok(());
        }
        let policy = &self.collectives.policy;
        self.trace.iter_mut().filter(|_| !is_relayed).for_each(|trace| trace.start(&work, &done));
        if !matches!(work, Work::Collective(_)) {
            done.begin();
        }
        match work {
            Work::Collective(call) => self.queue.push_back((call, done)),
            Work::Send(message) => {
                // SAFETY: passed on from the caller.
                unsafe {
                    self.mail.get_or_insert_default().kind(is_relayed).send(message, done, policy, &mut self.links)
                }?
            }
            Work::Receive(room) => {
                // SAFETY: passed on from the caller.
                unsafe {
                    self.mail.get_or_insert_default().kind(is_relayed).receive(room, done, policy, &mut self.links)
                }?
            }
        }
        self.trace.iter_mut().for_each(|trace| trace.settle(0));
        // A message to oneself may have ended the wait.
        if self.vigil.is_some() && self.is_idle() {
            self.end_vigil();
        }
        Ok(())
    }

    /// Gives all queued work a turn. Says whether anything happened.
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
            self.track().inspect(|track| track.moved.mark());
        }
        let [own, relayed] = match &mut self.mail {
            Some(mail) => mail.poll(&self.collectives.policy, &mut self.links)?,
            None => [false; 2],
        };
        let moved = pass != Pass::Stalled || own;
        if moved || (relayed && self.is_idle()) {
            self.end_vigil();
        }
        if moved || relayed {
            self.trace.iter_mut().for_each(|trace| trace.settle(0));
            self.links.wake_peers();
        }
        Ok(moved || relayed)
    }

    fn wait(&mut self) -> Wait {
        let (general, is_running) = (self.timeout.get(), self.collectives.is_running());
        let steps = self.collectives.awaited(&self.links).into_iter().map(|with| Awaited::Step { with });
        let mut awaited: Vec<_> = steps.collect();
        let mut timeout = self.completion.as_ref().map(|collective| collective.timeout(general));
        for (message, done) in self.mail.iter().flat_map(|mail| mail.own.timed()) {
            awaited.push(message);
            timeout = Some(done.timeout(general).min(timeout.unwrap_or(Duration::MAX)));
        }
        awaited.sort_unstable();
        awaited.dedup();
        let spared = self.mail.as_ref().map_or(Vec::new(), |mail| mail.spared_links());
        Wait {
            side: Side::Host,
            collective: is_running.then_some(self.collectives.sequence),
            awaited,
            timeout: timeout.unwrap_or(general),
            relayed: self.mail.as_ref().map_or(Vec::new(), |mail| mail.relayed_peers()),
            breakage: self.links.breakage(|link| !spared.contains(&link)),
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
        self.open_mail();
        // Look before the poll: what a peer sent before it went must be taken first.
        let doomed = self.mail.as_mut().map_or(Vec::new(), |mail| mail.own.doomed(&mut self.links));
        let (wait, rank) = (self.wait(), self.policy().seat.rank);
        let vigil = self.vigil.get_or_insert_with(|| Box::new(Vigil::new(Instant::now())));
        let fault = vigil.look(self.links.roster.as_deref(), rank, &wait, &self.timeout);
        // Relayed messages start no clock, nor do those that nobody waits for.
        self.vigil.take_if(|_| !wait.is_timed());
        self.links.forget_blocked();
        if self.poll()? {
            return Ok(true);
        }
        if doomed.is_empty() || fault.as_ref().is_some_and(|fault| fault.kind() == ErrorKind::Mismatch) {
            fault.map_or(Ok(()), Err)?;
        }
        if let Some(mail) = &mut self.mail {
            let has_ended_some = !doomed.is_empty() || mail.own.copy_waiting_sends(&self.links);
            doomed.into_iter().try_for_each(|doomed| mail.own.fail(doomed, &self.links))?;
            if has_ended_some {
                self.trace.iter_mut().for_each(|trace| trace.settle(0));
                self.end_vigil();
                return Ok(true);
            }
        }
        self.links.watch_blocked().map(|()| false)
    }

    /// Forgets all work, so that no caller's buffer is touched again.
    pub fn stop(&mut self, error: &Error) {
        self.trace.iter_mut().for_each(|trace| trace.fail(error));
        // First, since a provider may be writing to scratch memory.
        self.links.hang_up();
        self.collectives.stop();
        self.queue.clear();
        (self.completion, self.mail) = (None, None);
    }
}
