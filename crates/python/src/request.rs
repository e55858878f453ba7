//! Work in the background, and the arrays that must outlive it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use tutti_core::{Requests, Status};

use crate::call::Call;
use crate::communicator::Communicator;
use crate::error::exception;
use crate::lock::locked;
use crate::waiting::{self, Until};

/// The source, tag and count of a message that was received.
pub type Received = Option<(usize, u32, usize)>;

/// What `status` tells the program about `call`.
pub fn received(call: &Py<Call>, status: &Status) -> Received {
    call.get().copies.received_lanes.map(|lanes| (status.source, status.tag, status.count / lanes))
}

/// The same for the last of `calls`.
pub fn last_received(calls: &[Py<Call>], statuses: &[Status]) -> Received {
    received(calls.last()?, statuses.last()?)
}

/// Calls that were started together.
pub struct Flight {
    pub requests: Requests,
    pub calls: Vec<Py<Call>>,
}

impl Flight {
    pub fn has_ended(&self) -> bool {
        self.requests.has_ended()
    }
}

/// A communicator's flights, which it keeps whether or not the program keeps their requests.
#[derive(Default)]
pub struct Flights {
    pub kept: VecDeque<Arc<Flight>>,
    /// How many were left by the last full sweep.
    survivors: usize,
}

impl Flights {
    /// Removes flights that have ended, in constant time for each on average. The caller drops them, outside the lock.
    pub fn sweep(&mut self) -> VecDeque<Arc<Flight>> {
        const FEW: usize = 16;
        if self.kept.len() > FEW && self.kept.len() < 2 * self.survivors {
            let ended = self.kept.iter().take_while(|flight| flight.has_ended()).count();
            return self.kept.drain(..ended).collect();
        }
        let (ended, running): (_, VecDeque<_>) = self.kept.drain(..).partition(|flight| flight.has_ended());
        self.survivors = running.len();
        self.kept = running;
        ended
    }
}

/// The program's handle on a flight.
#[pyclass(frozen, module = "tutti_ccl._native")]
pub struct Request {
    owner: Py<Communicator>,
    /// Taken once there is an outcome, so that a request that is kept does not keep its arrays.
    flight: Mutex<Option<Arc<Flight>>>,
    outcome: OnceLock<tutti_core::Result<Received>>,
}

impl Request {
    pub fn new(owner: Py<Communicator>, flight: Arc<Flight>) -> Self {
        Self { owner, flight: Mutex::new(Some(flight)), outcome: OnceLock::new() }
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
    /// Waits for up to `timeout` seconds, and says whether the work has ended, well or badly. If it `is_interruptible`,
    /// Ctrl-C ends the wait and leaves the work running.
    #[pyo3(signature = (timeout, is_interruptible=false))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>, is_interruptible: bool) -> PyResult<bool> {
        let limit = timeout.map(waiting::duration).transpose()?;
        let until = if is_interruptible { Until::CtrlC } else { Until::SecondCtrlC };
        self.wait_within(py, limit, until, limit != Some(Duration::ZERO))
    }

    /// Waits until the work has ended, for a thread of the library's. That starts no timeout.
    fn follow(&self, py: Python<'_>) -> PyResult<()> {
        self.wait_within(py, None, Until::SecondCtrlC, false).map(drop)
    }

    /// After `wait` has returned true: raises the work's error, or says what it received.
    fn result(&self) -> PyResult<Received> {
        self.outcome.get().cloned().unwrap_or(Ok(None)).map_err(exception)
    }
}
