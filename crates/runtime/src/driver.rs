//! An engine behind its lock, and the loop by which threads drive engines until something is done.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use crate::call::Call;
use crate::engine::{Completion, Engine, Policy};
use crate::error::{Error, ErrorKind, Result};
use crate::patience::{Pace, Patience};
use crate::process::{Generation, unpoisoned};
use crate::roster::Roster;
use crate::shm::bell::wake_where;

/// How often a sleeper looks for faults that ring no bell: a peer's differing call, and the timeout.
const TICK: Duration = Duration::from_millis(100);

/// What all handles and requests of a communicator share.
pub struct Core {
    engine: Mutex<Engine>,
    pub roster: Option<Arc<Roster>>,
    pub pace: Pace,
    generation: Generation,
    /// The first cause. Once it is set, the engine has stopped.
    failure: OnceLock<Error>,
    /// Asks a thread that holds the lock through a long call to let go.
    interrupted: AtomicBool,
    /// There is work that must move even if nobody waits for it.
    pub in_background: AtomicBool,
    /// How many of the program's threads are driving the engine.
    pub drivers: AtomicUsize,
}

impl Core {
    pub fn new(policy: Policy, roster: Option<Roster>, pace: Pace) -> Self {
        let roster = roster.map(Arc::new);
        let engine = Mutex::new(Engine::new(policy, roster.clone()));
        let (failure, interrupted, in_background, drivers) = Default::default();
        Self { engine, roster, pace, generation: Generation::now(), failure, interrupted, in_background, drivers }
    }

    #[inline(always)]
    pub fn is_ours(&self) -> bool {
        self.generation.is_current()
    }

    /// Why the communicator refuses calls, if it does.
    pub fn failure(&self) -> Option<Error> {
        if self.is_ours() { self.failure.get().cloned() } else { Some(forked()) }
    }

    /// The engine, if it is still running.
    #[inline(always)]
    pub fn lock(&self) -> Result<MutexGuard<'_, Engine>> {
        if !self.is_ours() {
            return Err(forked());
        }
        let engine = unpoisoned(self.engine.lock());
        self.failure.get().map_or(Ok(engine), |failure| Err(failure.clone()))
    }

    /// Stops the engine for good, and tells the peers why.
    #[cold]
    pub fn fail(&self, engine: &mut Engine, error: Error) -> Error {
        engine.stop();
        if let Some(roster) = &self.roster {
            roster.announce(&error);
        }
        self.in_background.store(false, Ordering::Relaxed);
        let error = self.failure.get_or_init(|| error).clone();
        self.wake_own();
        error
    }

    pub fn abort(&self) {
        self.interrupted.store(true, Ordering::Relaxed);
        if let Ok(mut engine) = self.lock() {
            let rank = engine.policy().seat.rank;
            self.fail(
                &mut engine,
                Error::blaming(rank, ErrorKind::Aborted, format!("rank {rank} aborted the communicator")),
            );
        }
    }

    /// Runs a collective on this thread for as long as it flows. Returns a completion if it is not finished by then.
    ///
    /// # Safety
    /// The call's buffers must stay valid until it has finished or the communicator has failed.
    #[inline(always)]
    pub unsafe fn run(&self, engine: &mut Engine, call: &Call) -> Result<Option<Completion>> {
        // SAFETY: passed on from the caller.
        unsafe { engine.run(call, self.pace, &self.interrupted) }
            .map_err(|error| if error.kind() == ErrorKind::InvalidArgument { error } else { self.fail(engine, error) })
    }

    /// Applies `step` to the engine, if it is still running. Says whether anything happened.
    pub fn step(&self, step: impl FnOnce(&mut Engine) -> Result<bool>) -> bool {
        let Ok(mut engine) = self.lock() else { return false };
        let moved = step(&mut engine).unwrap_or_else(|error| (self.fail(&mut engine, error), true).1);
        if moved {
            if engine.is_idle() {
                self.in_background.store(false, Ordering::Relaxed);
            }
            self.wake_own();
        }
        moved
    }

    /// Wakes this rank's other threads, whose work may just have been completed for them.
    pub fn wake_own(&self) {
        wake_where(self.roster.iter().map(|roster| (&roster.board().doze, roster.hub.bell())));
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        if !self.is_ours() {
            // The communicator is the parent's, and so are the threads and descriptors behind it.
            std::mem::forget(self.roster.take());
        } else if let Some(engine) = Some(unpoisoned(self.engine.get_mut())).filter(|engine| engine.is_idle()) {
            engine.leave();
        } else {
            self.abort();
        }
    }
}

#[cold]
fn forked() -> Error {
    Error::new(ErrorKind::Usage, "a communicator cannot be used in a forked child; make a new one there")
}

/// Drives `cores` until `done`.
pub fn drive(cores: &[&Core], pace: Pace, done: impl Fn() -> bool) {
    let all = |step: fn(&mut Engine) -> Result<bool>| cores.iter().fold(false, |moved, core| core.step(step) | moved);
    let rosters = || cores.iter().filter_map(|core| core.roster.as_deref());
    let mut patience = Patience::new(pace);
    while !done() {
        if all(Engine::poll) {
            patience.renew();
        } else if !patience.pause(|| ()) {
            let last_look = || all(Engine::watch) || done();
            match rosters().next() {
                Some(first) if rosters().count() == cores.len() => {
                    first.hub.bell().sleep(rosters().map(|roster| &roster.board().doze), TICK, last_look);
                }
                // A single rank has no bell; it can only be waiting for another thread's message to itself.
                _ if last_look() => {}
                _ => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    }
}
