//! The engine of one communicator. It never blocks for long, and whichever thread holds its lock drives it.

mod collectives;
mod express;

pub(crate) mod frame;
pub(crate) mod links;
mod plans;
mod program;
mod scratch;
mod tiling;
pub(crate) mod transfer;
mod trials;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use collectives::Collectives;
use links::Links;
pub(crate) use plans::Policy;
use program::Pass;
pub(crate) use scratch::ScratchPool;

use crate::call::{Call, Status, Work};
use crate::diagnose::{self, Wait};
use crate::error::Result;
use crate::mail::Mail;
use crate::patience::{Pace, Patience};
use crate::roster::Roster;

/// Set when a piece of work has succeeded.
pub type Completion = Arc<OnceLock<Status>>;

pub struct Engine {
    collectives: Collectives,
    /// Collectives that have not begun, in order.
    queue: VecDeque<(Call, Completion)>,
    /// That of the running collective, unless its caller holds the lock.
    completion: Option<Completion>,
    mail: Option<Box<Mail>>,
    stalled_since: Option<Instant>,
    links: Links,
}

// SAFETY: its pointers are to shared memory that the roster keeps mapped, and to buffers that callers have promised to
// keep valid wherever the work is carried out.
unsafe impl Send for Engine {}

impl Engine {
    pub fn new(policy: Policy, roster: Option<Arc<Roster>>) -> Self {
        let (collectives, links) = (Collectives::new(policy), Links::new(roster));
        Self { collectives, queue: VecDeque::new(), completion: None, mail: None, stalled_since: None, links }
    }

    pub fn policy(&self) -> &Policy {
        &self.collectives.policy
    }

    pub fn is_idle(&self) -> bool {
        !self.collectives.is_running() && self.queue.is_empty() && self.mail.as_ref().is_none_or(|mail| mail.is_idle())
    }

    /// Runs a collective on an idle engine. If it has to wait for long, or `interrupted` is set, returns a completion
    /// for the caller to wait on without the lock.
    ///
    /// # Safety
    /// The call's buffers must stay valid until it has finished or the engine has stopped.
    #[inline(always)]
    pub unsafe fn run(&mut self, call: &Call, pace: Pace, interrupted: &AtomicBool) -> Result<Option<Completion>> {
        // SAFETY: passed on from the caller.
        if unsafe { self.collectives.begin(call, &mut self.links, pace.first_spins()) }? == Pass::Finished {
            self.links.wake_peers();
            return Ok(None);
        }
        self.run_on(pace, interrupted)
    }

    #[inline(never)]
    fn run_on(&mut self, pace: Pace, interrupted: &AtomicBool) -> Result<Option<Completion>> {
        let mut patience = Patience::new(pace);
        let finished = loop {
            // SAFETY: promised to `run`.
            match unsafe { self.collectives.advance(&mut self.links) }? {
                Pass::Finished => break true,
                _ if interrupted.load(Ordering::Relaxed) => break false,
                Pass::Moved => patience.renew(),
                // The fence in waking would hold up a short wait, so peers are woken only once it is not short.
                Pass::Stalled if patience.pause(|| self.links.wake_peers()) => {}
                Pass::Stalled => break false,
            }
        };
        self.links.wake_peers();
        self.stalled_since = None;
        Ok((!finished).then(|| self.completion.insert(Completion::default()).clone()))
    }

    /// Queues work that has been checked.
    ///
    /// # Safety
    /// As for `run`.
    pub unsafe fn submit(&mut self, work: Work) -> Result<Completion> {
        if self.is_idle() {
            self.stalled_since = None;
        }
        let completion = Completion::default();
        let (policy, done) = (&self.collectives.policy, completion.clone());
        match work {
            Work::Collective(call) => self.queue.push_back((call, done)),
            Work::Send(message) => {
                // SAFETY: passed on from the caller.
                unsafe { self.mail.get_or_insert_default().send(message, done, policy, &mut self.links) }?
            }
            Work::Receive(room) => {
                // SAFETY: passed on from the caller.
                unsafe { self.mail.get_or_insert_default().receive(room, done, policy, &mut self.links) }?
            }
        }
        Ok(completion)
    }

    /// Gives all queued work a turn. Says whether anything happened.
    pub fn poll(&mut self) -> Result<bool> {
        let mut pass = Pass::Stalled;
        if self.collectives.is_running() {
            // SAFETY: promised to `run` or `submit`.
            pass = unsafe { self.collectives.advance(&mut self.links) }?;
        } else if let Some((call, completion)) = self.queue.pop_front() {
            self.completion = Some(completion);
            // SAFETY: promised to `submit`.
            pass = unsafe { self.collectives.begin(&call, &mut self.links, 0) }?;
        }
        if let Some(completion) = self.completion.take_if(|_| pass == Pass::Finished) {
            completion.get_or_init(Status::default);
        }
        let mut moved = pass != Pass::Stalled;
        if let Some(mail) = &mut self.mail {
            moved |= mail.poll(&self.collectives.policy, &mut self.links)?;
        }
        if moved {
            self.stalled_since = None;
            self.links.wake_peers();
        }
        Ok(moved)
    }

    /// A poll for a rank that has waited long: it fails if the wait cannot end, or has lasted too long.
    pub fn watch(&mut self) -> Result<bool> {
        if self.is_idle() {
            return Ok(false);
        }
        let policy = &self.collectives.policy;
        let wait = Wait {
            collective: self
                .collectives
                .is_running()
                .then(|| (self.collectives.sequence, self.collectives.awaited(&self.links))),
            messages: self.mail.iter().flat_map(|mail| mail.awaited()).collect(),
        };
        let roster = self.links.roster.clone();
        if roster.as_deref().is_some_and(Mail::has_come) {
            // Take small messages off the links, or their senders may never reach the call that we wait in.
            self.mail.get_or_insert_default();
        }
        // Look before the poll: what a peer sent before it went must be taken first.
        let fault = roster.as_deref().and_then(|roster| diagnose::fault(roster, &wait));
        let (rank, timeout) = (policy.seat.rank, policy.settings.timeout);
        self.links.forget_blocked();
        if self.poll()? {
            return Ok(true);
        }
        fault.or_else(|| self.mail.as_ref()?.fault()).map_or(Ok(()), Err)?;
        self.links.watch_blocked()?;
        if self.stalled_since.get_or_insert_with(Instant::now).elapsed() >= timeout {
            return Err(diagnose::timeout(roster.as_deref(), rank, &wait, timeout));
        }
        Ok(false)
    }

    /// Forgets all work, so that no caller's buffer is touched again.
    pub fn stop(&mut self) {
        self.collectives.stop();
        self.queue.clear();
        (self.completion, self.mail) = (None, None);
        self.links.hang_up(false);
    }

    /// Ends an idle engine.
    pub fn leave(&mut self) {
        self.links.hang_up(true);
    }
}
