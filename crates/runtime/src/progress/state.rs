//! An engine behind its lock, and the loop by which threads drive engines until something is done.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use tutti_plan::Rank;
use tutti_reduce::DefaultFloatMode;
use tutti_sys::clock::Moment;
use tutti_sys::error::{Error, ErrorKind, Result};
use tutti_sys::fork::Generation;
use tutti_sys::thread::unpoisoned;
use tutti_transport::shm::notifier::wake_where;

use crate::call::Call;
use crate::completion::Completion;
use crate::diagnose::{self, Losses};
use crate::engine::Engine;
use crate::group::Group;
use crate::policy::Policy;
use crate::shrink::ShrinkState;
use crate::trace::Trace;
use crate::waiting::{Backoff, Pause, Timeout, WaitPolicy};

/// How often a sleeper looks for faults that wake nobody: a peer's differing call, and the timeout.
const TICK: Duration = Duration::from_millis(100);

/// What the threads that use a communicator share.
pub struct CommunicatorState {
    /// It is held through a shrink. It comes first, since it is dropped before the group.
    pub shrink_state: Mutex<Option<Box<ShrinkState>>>,
    pub engine: Mutex<Engine>,
    pub group: Option<Arc<Group>>,
    pub wait_policy: WaitPolicy,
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
    /// The front end keeps all buffers valid until the process has ended.
    pub closes_at_exit: AtomicBool,
    /// When a send last found that no rank was lost.
    polled: Moment,
    /// The GPU engine's trace. It is separate from the host engine's, whose lock the GPU engine must not wait for.
    pub device_trace: OnceLock<Box<Mutex<Trace>>>,
}

impl CommunicatorState {
    pub fn new(policy: Policy, group: Option<Arc<Group>>, wait_policy: WaitPolicy, trace: Option<Trace>) -> Self {
        let timeout = Arc::new(Timeout::new(&policy.settings));
        let engine = Mutex::new(Engine::new(policy, group.clone(), timeout.clone(), trace));
        let (failure, interrupted, in_background, drivers, aborts, polled, device_trace) = Default::default();
        let generation = Generation::now();
        Self {
            shrink_state: Mutex::default(),
            engine,
            group,
            wait_policy,
            timeout,
            generation,
            failure,
            interrupted,
            in_background,
            drivers,
            aborts,
            is_acknowledged: AtomicBool::new(false),
            closes_at_exit: AtomicBool::new(false),
            polled,
            device_trace,
        }
    }

    #[inline(always)]
    pub fn is_ours(&self) -> bool {
        self.generation.is_current()
    }

    /// Refuses a forked child.
    #[inline(always)]
    pub fn check_ours(&self) -> Result<()> {
        if self.is_ours() { Ok(()) } else { Err(forked()) }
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

    /// Like [`Self::failure`], but first looks for ranks that have died or failed. If there are any, it fails the
    /// communicator.
    pub fn examine(&self) -> Option<Error> {
        self.failure().or_else(|| Some(self.interrupt(diagnose::standing_fault(self.group.as_ref()?)?)))
    }

    /// The error for a send to `peer`, if that is known to have died or failed. A small send would not notice.
    pub fn poll_for_faults(&self, peer: usize) -> Option<Error> {
        let group = self.group.as_deref().filter(|_| self.is_ours())?;
        if self.polled.age().is_some_and(|age| age < TICK) {
            return None;
        }
        let losses = Losses::known(group);
        if losses.is_empty() {
            self.polled.mark();
        }
        losses.fault_of(peer as Rank)
    }

    /// The engine, if it is still running.
    #[inline(always)]
    pub fn lock(&self) -> Result<MutexGuard<'_, Engine>> {
        self.check_ours()?;
        let engine = unpoisoned(self.engine.lock());
        self.failure.get().map_or(Ok(engine), |failure| Err(failure.clone()))
    }

    /// Stops the engine for good, and tells the peers why.
    #[cold]
    pub fn fail(&self, engine: &mut Engine, error: Error) -> Error {
        engine.stop(&error);
        self.device_trace(|trace| trace.fail(&error));
        if let Some(group) = &self.group {
            group.announce(&error);
        }
        self.retire(error)
    }

    /// Refuses calls from now on, and returns the first cause. The engine must have stopped.
    pub fn retire(&self, error: Error) -> Error {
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
        self.interrupt(self.abort_error())
    }

    pub fn abort_error(&self) -> Error {
        let rank = self.group.as_ref().map_or(0, |group| group.rank);
        Error::blaming(rank, ErrorKind::Aborted, format!("rank {rank} aborted the communicator"))
    }

    /// Runs a collective on this thread until it finishes or has to wait long. Returns a completion if it is not
    /// finished by then.
    ///
    /// # Safety
    /// The call's buffers must stay valid until it has finished or the communicator has failed.
    #[inline(always)]
    pub unsafe fn run(&self, engine: &mut Engine, call: &Call) -> Result<Option<Completion>> {
        // SAFETY: passed on from the caller.
        guarded(|| unsafe { engine.run(call, self.wait_policy, &self.interrupted) })
            .map_err(|error| if error.kind() == ErrorKind::InvalidArgument { error } else { self.fail(engine, error) })
    }

    /// Applies `step` to the engine, if it is still running. Says whether anything happened.
    pub fn step(&self, step: impl FnOnce(&mut Engine) -> Result<bool>) -> bool {
        let Ok(mut engine) = self.lock() else { return false };
        let moved = guarded(|| step(&mut engine)).unwrap_or_else(|error| {
            self.fail(&mut engine, error);
            true
        });
        if moved {
            if engine.is_idle() {
                self.in_background.store(false, Ordering::Relaxed);
            } else if engine.has_copies() {
                self.in_background.store(true, Ordering::Relaxed);
            }
            self.wake_own();
        }
        moved
    }

    /// Whether a peer has run on this thread's CPU.
    pub fn shares_cpu(&self) -> bool {
        self.lock().is_ok_and(|mut engine| engine.look_at_cpus())
    }

    /// Says that a thread has `waited` that long for the engine's work.
    pub fn note_stall(&self, waited: Range<u64>) {
        if let Ok(mut engine) = self.lock() {
            engine.note_stall(waited);
        }
    }

    /// Wakes this rank's other threads, whose work may just have been completed for them.
    pub fn wake_own(&self) {
        wake_where(
            self.group.iter().map(|group| (&group.status_block().presence.sleeping_flag, group.shm.memory.notifier())),
        );
    }
}

/// Runs a step of the engine in the default floating-point mode, so that all ranks get the same bits. A panic becomes
/// an error, since the engine must be stopped before the caller gets its buffers back.
#[inline(always)]
pub fn guarded<T>(step: impl FnOnce() -> Result<T>) -> Result<T> {
    let _mode = DefaultFloatMode::enter();
    catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|panic| Err(internal(&*panic)))
}

#[cold]
fn internal(panic: &(dyn std::any::Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    Error::new(ErrorKind::System, format!("an internal error in Tutti: {}", text.unwrap_or("a panic")))
}

#[cold]
fn forked() -> Error {
    Error::new(ErrorKind::Usage, "a communicator cannot be used in a forked child; make a new one there")
}

/// Drives `states` until `done`, or until `deadline`.
pub fn drive(
    states: &[&CommunicatorState],
    wait_policy: WaitPolicy,
    deadline: Option<Instant>,
    done: impl Fn() -> bool,
) {
    let left = || deadline.map_or(TICK, |deadline| deadline.saturating_duration_since(Instant::now()).min(TICK));
    let all =
        |step: fn(&mut Engine) -> Result<bool>| states.iter().fold(false, |moved, state| state.step(step) | moved);
    let groups = || states.iter().filter_map(|state| state.group.as_deref());
    let mut backoff = Backoff::new(wait_policy);
    while !done() && !left().is_zero() {
        if all(Engine::poll) {
            backoff.renew();
            continue;
        }
        let pause = backoff.pause(|| wait_policy == WaitPolicy::Spin && states.iter().any(|state| state.shares_cpu()));
        if let Pause::Yield(waited) = pause {
            states.iter().for_each(|state| state.note_stall(waited.clone()));
            std::thread::yield_now();
        } else if let Pause::Sleep = pause {
            let last_look = || all(Engine::watch) || done();
            match groups().next() {
                Some(first) if groups().count() == states.len() => {
                    first.shm.memory.notifier().sleep(
                        groups().map(|group| &group.status_block().presence.sleeping_flag),
                        left(),
                        last_look,
                    );
                }
                // A single rank has no notifier; it can only be waiting for another thread's message to itself.
                _ if last_look() => {}
                _ => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    }
}
