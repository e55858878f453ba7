//! How a rank leaves a communicator: it cancels its open receives, delivers what it has started, and then says so.

use std::sync::atomic::Ordering;
use std::sync::{Arc, TryLockError};
use std::time::{Duration, Instant};

use tutti_sys::error::Error;

use super::state::{CommunicatorState, drive};
use crate::engine::Engine;
use crate::export;
use crate::trace::Trace;
use crate::waiting::WaitPolicy;

/// How long a process that exits with a failure waits for its last bytes to reach the other hosts.
const LINGER: Duration = Duration::from_millis(500);
/// The shortest and the longest time between two polls for acknowledgements, whose arrival wakes no thread.
const LOOKS: [Duration; 2] = [Duration::from_micros(200), Duration::from_millis(20)];

impl CommunicatorState {
    /// Takes no more work, and waits until all that was started has been delivered or has failed. Returns false if
    /// `deadline` comes first.
    pub fn close(&self, deadline: Option<Instant>) -> bool {
        self.step(Engine::close);
        deliver(vec![self], deadline, |_| ())
    }

    /// Leaves at once, which is an abort if work is pending. Nothing touches the peers' memory afterwards.
    pub fn leave(&self) {
        match self.lock() {
            Ok(mut engine) if engine.is_idle() => {
                engine.leave();
                self.retire(Error::closed());
            }
            Ok(engine) => {
                drop(engine);
                self.abort();
            }
            Err(_) => {}
        }
        // If another thread is shrinking, this is dropped with the rest.
        if let Ok(mut shrink_state) = self.shrink_state.try_lock() {
            shrink_state.take();
        }
        self.group.iter().for_each(|group| group.leave());
    }

    /// Runs at process exit. On success it delivers the pending work of `states`. On failure it waits at most
    /// [`LINGER`] for sent bytes to be acknowledged. It then flushes the traces and metrics, and tells the peers.
    pub fn exit(states: &[Arc<Self>], has_succeeded: bool) {
        let usable = Vec::from_iter(states.iter().map(Arc::as_ref).filter(|state| state.can_be_locked()));
        let closes = |state: &Self| state.closes_at_exit.load(Ordering::Relaxed);
        if has_succeeded {
            for state in &usable {
                state.step(if closes(state) { Engine::close } else { Engine::deliver_copies });
            }
            // Leave each communicator as soon as it is done. A peer may wait for that before it does its part in
            // another.
            deliver(usable.clone(), None, |state| {
                if closes(state) {
                    state.leave();
                }
            });
        } else {
            let deadline = Instant::now() + LINGER;
            usable.iter().for_each(|state| state.exit_with_failure(deadline));
        }
        usable.iter().filter_map(|state| state.lock().ok()).for_each(|mut engine| engine.flush_trace());
        states.iter().for_each(|state| state.device_trace(Trace::flush));
        export::flush();
        for group in states.iter().flat_map(|state| &state.group) {
            group.shm.memory.own.arena.header().is_exiting.store(has_succeeded.into(), Ordering::Release);
            group.remote.iter().for_each(|remote| remote.job.close(has_succeeded));
        }
    }

    fn exit_with_failure(&self, deadline: Instant) {
        while Instant::now() < deadline && self.lock().is_ok_and(|mut engine| !engine.is_acknowledged()) {
            std::thread::sleep(LOOKS[0]);
        }
        // The process most likely ends because of that loss, so the others should name the lost rank and not this one.
        self.step(|engine| engine.first_lost_peer().map_or(Ok(false), Err));
    }

    /// A signal handler may have called `exit` while its thread held the engine.
    fn can_be_locked(&self) -> bool {
        let deadline = Instant::now() + Duration::from_millis(100);
        while matches!(self.engine.try_lock(), Err(TryLockError::WouldBlock)) {
            if Instant::now() >= deadline {
                return false;
            }
            std::thread::yield_now();
        }
        true
    }
}

/// Drives `states` until each has delivered its work or has failed, and then calls `done` with it. Returns false if
/// `deadline` comes first.
fn deliver(mut states: Vec<&CommunicatorState>, deadline: Option<Instant>, done: impl Fn(&CommunicatorState)) -> bool {
    let is_done = |state: &mut &CommunicatorState| state.lock().map_or(true, |mut engine| engine.has_delivered());
    let mut pause = LOOKS[0];
    loop {
        states.extract_if(.., is_done).for_each(&done);
        if states.is_empty() || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return states.is_empty();
        }
        drive(&states, WaitPolicy::Background, Some(Instant::now() + pause), || false);
        states.iter().for_each(|state| _ = state.step(Engine::watch));
        pause = LOOKS[1].min(pause * 2);
    }
}
