//! The program's handle on work in the background.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::call::Call;
use crate::communicator::Communicator;
use crate::error::exception;
use crate::flights::{Flight, Received, last_received};
use crate::lock::locked;
use crate::waiting::{self, Until};

/// The program's handle on a flight.
#[pyclass(frozen, module = "tutti_ccl._native")]
pub struct Request {
    owner: Py<Communicator>,
    /// Taken once there is an outcome, so that a request that is kept does not keep its arrays.
    flight: Mutex<Option<Arc<Flight>>>,
    outcome: OnceLock<tutti_core::Result<Received>>,
}

impl Request {
    pub fn of_flight(owner: Py<Communicator>, flight: Arc<Flight>) -> Self {
        Self { owner, flight: Mutex::new(Some(flight)), outcome: OnceLock::new() }
    }

    /// For work that has succeeded already.
    pub fn ended(owner: Py<Communicator>, received: Received) -> Self {
        Self { owner, flight: Mutex::new(None), outcome: Ok(received).into() }
    }

    /// If the wait `is_timed`, the timeout of messages runs meanwhile.
    fn wait_within(&self, py: Python<'_>, limit: Option<Duration>, until: Until, is_timed: bool) -> PyResult<bool> {
        let Some(flight) = locked(&self.flight).clone() else { return Ok(true) };
        let requests = &flight.requests;
        let deadline = limit.map(|limit| Instant::now() + limit);
        let outcome = match requests.outcome() {
            None => {
                let _waiters = is_timed.then(|| requests.waiters(limit));
                let attempt = |slice: Duration| {
                    let left = deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
                    let outcome = requests.wait_for(left.min(slice));
                    (outcome.is_some() || left <= slice).then_some(outcome)
                };
                waiting::repeat(py, until, attempt)?.ok_or_else(|| self.owner.get().give_up(py))?
            }
            ended => ended,
        };
        let Some(outcome) = outcome else { return Ok(false) };
        self.outcome.get_or_init(|| outcome.map(|statuses| last_received(&flight.calls, &statuses)));
        let taken = locked(&self.flight).take();
        drop(taken);
        self.owner.get().sweep();
        Ok(true)
    }
}

#[pymethods]
impl Request {
    /// Starts calls in the background. A `timeout` in seconds replaces the communicator's.
    #[new]
    #[pyo3(signature = (owner, calls, timeout=None))]
    pub fn new(py: Python<'_>, owner: Py<Communicator>, calls: Vec<Py<Call>>, timeout: Option<f64>) -> PyResult<Self> {
        let flight = owner.get().start(py, calls, timeout.map(waiting::duration).transpose()?)?;
        Ok(Self::of_flight(owner, flight))
    }

    /// Waits for up to `timeout` seconds, and says whether the work has ended, well or badly. If it `is_interruptible`,
    /// Ctrl-C ends the wait and leaves the work running.
    #[pyo3(signature = (timeout, is_interruptible=false))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>, is_interruptible: bool) -> PyResult<bool> {
        let limit = timeout.map(waiting::duration).transpose()?;
        let until = if is_interruptible { Until::CtrlC } else { Until::SecondCtrlC };
        self.wait_within(py, limit, until, limit != Some(Duration::ZERO))
    }

    /// Whether the work is known to have succeeded. It moves nothing.
    fn has_succeeded(&self) -> bool {
        match &*locked(&self.flight) {
            Some(flight) => flight.requests.outcome().is_some_and(|outcome| outcome.is_ok()),
            None => self.outcome.get().is_some_and(Result::is_ok),
        }
    }

    /// Waits without a limit, and says whether the work has succeeded.
    fn finish(&self, py: Python<'_>) -> PyResult<bool> {
        self.wait_within(py, None, Until::SecondCtrlC, true)?;
        Ok(self.outcome.get().is_some_and(Result::is_ok))
    }

    /// Waits until the work has ended, for a thread of the library's. That starts no timeout.
    fn follow(&self, py: Python<'_>) -> PyResult<()> {
        let wait = || self.wait_within(py, None, Until::SecondCtrlC, false).map(drop);
        // A second Ctrl-C aborts the communicator, and that ends the work with an error for its future.
        wait().or_else(|_| wait())
    }

    /// After `wait` has returned true: raises the work's error, or says what it received.
    fn result(&self) -> PyResult<Received> {
        self.outcome.get().cloned().unwrap_or(Ok(None)).map_err(exception)
    }
}
