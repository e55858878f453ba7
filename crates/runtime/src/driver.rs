//! An engine behind its lock, and the loop by which threads drive engines until something is done.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use crate::call::Call;
use crate::clock::Moment;
use crate::diagnose;
use crate::engine::links::LINGER;
use crate::engine::{Completion, Engine, Policy};
use crate::error::{Error, ErrorKind, Result};
use crate::patience::{Pace, Patience, Timeout};
use crate::process::{Generation, exit, unpoisoned};
use crate::roster::Roster;
use crate::shm::bell::wake_where;
use crate::trace::Trace;

/// How often a sleeper looks for faults that ring no bell: a peer's differing call, and the timeout.
const TICK: Duration = Duration::from_millis(100);

/// What the threads that use a communicator share.
pub struct Core {
    engine: Mutex<Engine>,
    pub roster: Option<Arc<Roster>>,
    pub pace: Pace,
    pub timeout: Arc<Timeout>,
    generation: Generation,
    /// The first cause. Once it is set, the engine has stopped.
    failure: OnceLock<Error>,
    /// Asks a thread that holds the lock through a long call to let go.
    interrupted: AtomicBool,
    /// There is work that must move even if nobody waits for it.
    pub in_background: AtomicBool,
    /// How many of the program's threads are driving the engine.
    pub drivers: AtomicUsize,
    /// How often the program has aborted, so that an abort ends the shrinking of a communicator that had failed before.
    pub aborts: AtomicUsize,
    /// The program has shown that it knows of the failure.
    pub is_acknowledged: AtomicBool,
    /// When a send last looked for lost ranks.
    glanced: Moment,
    /// Apart from the engine's, whose lock a device engine must not wait for.
    pub device_trace: OnceLock<Box<Mutex<Trace>>>,
}

impl Core {
    pub fn new(policy: Policy, roster: Option<Roster>, pace: Pace, trace: Option<Trace>) -> Self {
        let roster = roster.map(Arc::new);
        let timeout = Arc::new(Timeout::new(&policy.settings));
        let engine = Mutex::new(Engine::new(policy, roster.clone(), timeout.clone(), trace));
        let (failure, interrupted, in_background, drivers, aborts, glanced, device_trace) = Default::default();
        let generation = Generation::now();
        Self {
            engine,
            roster,
            pace,
            timeout,
            generation,
            failure,
            interrupted,
            in_background,
            drivers,
            aborts,
            is_acknowledged: AtomicBool::new(false),
            glanced,
            device_trace,
        }
    }

    #[inline(always)]
    pub fn is_ours(&self) -> bool {
        self.generation.is_current()
    }

    pub fn device_trace(&self, record: impl FnOnce(&mut Trace)) {
        if let Some(trace) = self.device_trace.get().filter(|_| self.is_ours()) {
            let mut trace = unpoisoned(trace.lock());
            record(&mut trace);
        }
    }

    /// Why the communicator refuses calls, if it does.
    pub fn failure(&self) -> Option<Error> {
        if self.is_ours() { self.failure.get().cloned() } else { Some(forked()) }
    }

    /// The same, after a look for ranks that have died or failed, which fails the communicator if there are any.
    pub fn examine(&self) -> Option<Error> {
        self.failure().or_else(|| Some(self.interrupt(diagnose::standing_fault(self.roster.as_ref()?)?)))
    }

    /// Examines now and then, for ranks that trade messages so briskly that they never wait.
    pub fn glance(&self) {
        if self.glanced.age().is_none_or(|age| age >= TICK) {
            self.glanced.mark();
            self.examine();
        }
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
        engine.stop(&error);
        self.device_trace(|trace| trace.fail(&error));
        if let Some(roster) = &self.roster {
            roster.announce(&error);
        }
        self.in_background.store(false, Ordering::Relaxed);
        let error = self.failure.get_or_init(|| error).clone();
        self.wake_own();
        error
    }

    /// Fails the communicator from any thread, and returns the first cause.
    pub fn interrupt(&self, error: Error) -> Error {
        self.interrupted.store(true, Ordering::Relaxed);
        self.lock().map_or_else(|first| first, |mut engine| self.fail(&mut engine, error))
    }

    pub fn abort(&self) -> Error {
        self.aborts.fetch_add(1, Ordering::Relaxed);
        self.interrupt(self.abortion())
    }

    pub fn abortion(&self) -> Error {
        let rank = self.roster.as_ref().map_or(0, |roster| roster.rank);
        Error::blaming(rank, ErrorKind::Aborted, format!("rank {rank} aborted the communicator"))
    }

    /// Leaves the communicator, which is an abort if work is pending. Nothing touches the peers' memory afterwards.
    fn leave(&self) {
        match self.lock() {
            Ok(mut engine) if engine.is_idle() => {
                engine.leave();
                self.in_background.store(false, Ordering::Relaxed);
                self.failure.get_or_init(|| Error::new(ErrorKind::Usage, "the communicator has been destroyed"));
            }
            other => {
                drop(other);
                self.abort();
            }
        }
        self.roster.iter().for_each(|roster| roster.leave());
    }

    /// Does what is due for `cores` when the process is about to end.
    pub fn exit(cores: &[Arc<Self>], has_succeeded: bool) {
        let deadline = Instant::now() + LINGER;
        // A thread that holds an engine is in the midst of a call, which will not be completed anyway.
        cores.iter().filter_map(|core| core.engine.try_lock().ok()).for_each(|mut engine| engine.exit(deadline));
        cores.iter().for_each(|core| core.device_trace(Trace::flush));
        for roster in cores.iter().flat_map(|core| &core.roster) {
            roster.hub.own.arena.header().is_exiting.store(has_succeeded.into(), Ordering::Release);
            roster.reach.iter().for_each(|reach| reach.network.close(has_succeeded));
        }
    }

    /// Runs a collective on this thread for as long as it flows. Returns a completion if it is not finished by then.
    ///
    /// # Safety
    /// The call's buffers must stay valid until it has finished or the communicator has failed.
    #[inline(always)]
    pub unsafe fn run(&self, engine: &mut Engine, call: &Call, is_brief: bool) -> Result<Option<Completion>> {
        // SAFETY: passed on from the caller.
        unsafe { engine.run(call, self.pace, &self.interrupted, is_brief) }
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

/// What the program's handles and requests hold. The progress thread holds only the core, so the rank leaves at the
/// moment when the program lets go.
pub struct Handle(ManuallyDrop<Arc<Core>>);

impl Handle {
    pub fn new(core: Core) -> Arc<Self> {
        let core = Arc::new(core);
        exit::enroll(&core);
        Arc::new(Self(ManuallyDrop::new(core)))
    }
}

impl Deref for Handle {
    type Target = Arc<Core>;

    #[inline(always)]
    fn deref(&self) -> &Arc<Core> {
        &self.0
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // In a forked child the communicator is the parent's, and so are the threads and descriptors behind it.
        if self.is_ours() {
            exit::withdraw(self);
            self.leave();
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}

#[cold]
fn forked() -> Error {
    Error::new(ErrorKind::Usage, "a communicator cannot be used in a forked child; make a new one there")
}

/// Drives `cores` until `done`, or until `deadline`.
pub fn drive(cores: &[&Core], pace: Pace, deadline: Option<Instant>, done: impl Fn() -> bool) {
    let left = || deadline.map_or(TICK, |deadline| deadline.saturating_duration_since(Instant::now()).min(TICK));
    let all = |step: fn(&mut Engine) -> Result<bool>| cores.iter().fold(false, |moved, core| core.step(step) | moved);
    let rosters = || cores.iter().filter_map(|core| core.roster.as_deref());
    let mut patience = Patience::new(pace);
    while !done() && !left().is_zero() {
        if all(Engine::poll) {
            patience.renew();
        } else if !patience.pause(|| ()) {
            let last_look = || all(Engine::watch) || done();
            match rosters().next() {
                Some(first) if rosters().count() == cores.len() => {
                    first.hub.bell().sleep(rosters().map(|roster| &roster.board().doze), left(), last_look);
                }
                // A single rank has no bell; it can only be waiting for another thread's message to itself.
                _ if last_look() => {}
                _ => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    }
}
