//! Calls in host memory that are made together, on one communicator or several.

use std::time::{Duration, Instant};

use crate::{Communicator, Drive, Error, Options, Request, Result, Status, Waiter, Work};

/// One call of a group.
pub struct Grouped<'a> {
    /// Where it is made.
    pub comm: &'a Communicator,
    /// What it does.
    pub work: Work,
    /// Its own timeout, and the copies that are made in its turn.
    pub options: Options,
}

impl<'a> Grouped<'a> {
    /// Without options.
    pub fn new(comm: &'a Communicator, work: Work) -> Self {
        Self { comm, work, options: Options::default() }
    }
}

/// The calls of a group that has been started. Dropping it neither waits nor cancels.
pub struct Requests {
    started: Vec<Request>,
    /// The error of the first call whose communicator had failed before.
    failure: Option<Error>,
}

impl Requests {
    /// Starts all calls, or none if an argument is refused.
    ///
    /// Peers may be waiting for any of the calls, so a communicator that has failed does not hold back the others.
    ///
    /// # Safety
    /// All buffers must stay valid, and be left alone, until there is an [outcome](Self::outcome) or the communicators
    /// have been aborted.
    pub unsafe fn start(calls: Vec<Grouped>, drive: Drive) -> Result<Self> {
        // Starting a call checks it too.
        if calls.len() > 1 {
            calls.iter().try_for_each(|call| call.comm.check(&call.work))?;
        }
        let mut this = Self { started: Vec::with_capacity(calls.len()), failure: None };
        for Grouped { comm, work, options } in calls {
            // SAFETY: passed on from the caller.
            match unsafe { comm.start_with(work, drive, options) } {
                Ok(request) => this.started.push(request),
                Err(error) => _ = this.failure.get_or_insert(error),
            }
        }
        match this.failure {
            Some(error) if this.started.is_empty() => Err(error),
            _ => Ok(this),
        }
    }

    /// Once all calls have ended: the first error, or else each one's status.
    pub fn outcome(&self) -> Option<Result<Vec<Status>>> {
        let outcomes: Vec<_> = self.started.iter().map(Request::outcome).collect::<Option<_>>()?;
        Some(self.failure.clone().map_or_else(|| outcomes.into_iter().collect(), Err))
    }

    /// Whether there is an outcome.
    pub fn has_ended(&self) -> bool {
        self.started.iter().all(|request| request.outcome().is_some())
    }

    /// Moves all calls on until there is an outcome.
    pub fn wait(&self) -> Result<Vec<Status>> {
        // Its error is one of the outcomes.
        _ = tutti_runtime::wait_all(&self.started);
        self.outcome().expect("all requests have ended")
    }

    /// The same for at most `limit`, for calls on one communicator.
    pub fn wait_for(&self, limit: Duration) -> Option<Result<Vec<Status>>> {
        let end = Instant::now() + limit;
        for request in &self.started {
            _ = request.wait_for(end.saturating_duration_since(Instant::now()))?;
        }
        self.outcome()
    }

    /// Lets the timeouts of background messages run until the result is dropped; see [`Request::waiter`].
    pub fn waiters(&self, limit: Option<Duration>) -> Vec<Waiter> {
        self.started.iter().map(|request| request.waiter(limit)).collect()
    }
}

impl From<Request> for Requests {
    fn from(request: Request) -> Self {
        Self { started: vec![request], failure: None }
    }
}
