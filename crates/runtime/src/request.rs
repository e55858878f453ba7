//! Work that has been started.

use crate::progress::thread::Urgency;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tutti_sys::error::Result;

use crate::call::Status;
use crate::completion::{Completion, Waiter};
use crate::engine::Engine;
use crate::progress::handle::Handle;
use crate::progress::state::drive;
use crate::waiting::{Backoff, Pause, WaitPolicy};

/// Who moves a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drive {
    /// The progress thread, until somebody waits for it.
    Background,
    /// Only the thread that waits for it or tests it.
    Caller,
}

/// Work that has been started. Dropping it neither waits nor cancels.
#[derive(Clone)]
pub struct Request {
    pub(crate) state: Arc<Handle>,
    pub(crate) completion: Completion,
    pub(crate) drive: Drive,
}

impl Request {
    /// The outcome, if there is one, without moving anything. Once there is, the work's buffers are no longer touched.
    pub fn outcome(&self) -> Option<Result<Status>> {
        // In this order, so that work that succeeded before a failure is reported as a success.
        let failure = self.state.failure();
        self.completion.outcome().cloned().or(failure.map(Err))
    }

    /// Moves the work a little, and returns its outcome if it has one.
    pub fn test(&self) -> Option<Result<Status>> {
        self.outcome().or_else(|| {
            // A program may do nothing but test, so this must find faults too.
            if !self.state.step(Engine::poll) && self.state.step(Engine::watch) {
                // It may have copied a send, which must now move without the program.
                self.state.hand_over(Urgency::Now);
            }
            self.outcome()
        })
    }

    /// Says that a thread waits for the work until the result is dropped. If the wait has a `limit`, the work does not
    /// time out before that.
    pub fn waiter(&self, limit: Option<Duration>) -> Waiter {
        Waiter::new(&self.completion, limit)
    }

    /// Waits for the outcome.
    pub fn wait(&self) -> Result<Status> {
        let _waiter = (self.drive == Drive::Background).then(|| self.waiter(None));
        loop {
            match self.outcome() {
                Some(outcome) => return outcome,
                None => attend(&[&*self.state], None, || self.outcome().is_some()),
            }
        }
    }

    /// Waits for the outcome without ever sleeping, and calls `progress` whenever nothing moves. That is for another
    /// library, whose messages move only while this thread is inside it.
    pub fn wait_polling(&self, mut progress: impl FnMut()) -> Result<Status> {
        let mut backoff = Backoff::new(self.state.wait_policy);
        loop {
            if let Some(outcome) = self.outcome() {
                return outcome;
            }
            if self.state.step(Engine::poll) {
                backoff.renew();
                continue;
            }
            progress();
            match backoff.pause(|| self.state.wait_policy == WaitPolicy::Spin && self.state.shares_cpu()) {
                Pause::Over => {}
                Pause::Yield(waited) => {
                    self.state.note_stall(waited);
                    std::thread::yield_now();
                }
                Pause::Sleep => {
                    self.test();
                    backoff.renew();
                }
            }
        }
    }

    /// Waits for the outcome for at most `limit`. The work goes on if that passes. A caller that wants the timeout of a
    /// message in the background to run meanwhile holds a [`Self::waiter`].
    pub fn wait_for(&self, limit: Duration) -> Option<Result<Status>> {
        if self.outcome().is_none() {
            attend(&[&*self.state], Instant::now().checked_add(limit), || self.outcome().is_some());
        }
        // However short the limit, the work gets a turn and faults are found.
        self.test()
    }
}

/// Drives all `requests` together until each has an outcome. Returns the first error among them.
pub fn wait_all(requests: &[Request]) -> Result<()> {
    let mut states: Vec<_> = requests.iter().filter(|it| it.outcome().is_none()).map(|it| &*it.state).collect();
    states.sort_unstable_by_key(|&state| std::ptr::from_ref(state));
    states.dedup_by_key(|state| std::ptr::from_ref(*state));
    let _waiters = Vec::from_iter(requests.iter().filter(|it| it.drive == Drive::Background).map(|it| it.waiter(None)));
    let settled = std::cell::Cell::new(0);
    attend(&states, None, || {
        settled.set(settled.get() + requests[settled.get()..].iter().take_while(|it| it.outcome().is_some()).count());
        settled.get() == requests.len()
    });
    requests.iter().try_for_each(|request| request.wait().map(drop))
}

/// Drives `states` on this thread, in the progress thread's stead, until `done` or `deadline`.
fn attend(states: &[&Handle], deadline: Option<Instant>, done: impl Fn() -> bool) {
    let wait_policy = if states.iter().all(|state| state.wait_policy == WaitPolicy::Spin) {
        WaitPolicy::Spin
    } else {
        WaitPolicy::Yield
    };
    states.iter().for_each(|state| _ = state.drivers.fetch_add(1, Ordering::AcqRel));
    match states {
        [state] => drive(&[state], wait_policy, deadline, done),
        _ => drive(&states.iter().map(|&state| &***state).collect::<Vec<_>>(), wait_policy, deadline, done),
    }
    for state in states {
        if state.drivers.fetch_sub(1, Ordering::AcqRel) == 1 {
            state.hand_over(Urgency::Now);
        }
    }
}
