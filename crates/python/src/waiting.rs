//! Waits that let other threads run Python, and that a signal handler's exception ends.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tutti_runtime::{Request, Result, Status};

use crate::error::exception;

/// How long a signal may go unnoticed.
const SLICE: Duration = Duration::from_millis(100);

/// Waits for the [`outcome`] of `requests`. Nothing means that the deadline came first; the outer error is a signal
/// handler's.
pub fn wait(py: Python<'_>, requests: &[Request], deadline: Option<Instant>) -> PyResult<Option<Result<Status>>> {
    loop {
        if let Some(outcome) = outcome(requests) {
            return Ok(Some(outcome));
        }
        let left = deadline.map_or(SLICE, |deadline| deadline.saturating_duration_since(Instant::now()));
        let is_done = py.detach(|| {
            let end = Instant::now() + left.min(SLICE);
            requests.iter().all(|request| request.wait_for(end.saturating_duration_since(Instant::now())).is_some())
        });
        if !is_done {
            py.check_signals()?;
            if left <= SLICE && deadline.is_some() {
                return Ok(None);
            }
        }
    }
}

/// Once all `requests` have ended: the first error, or else the last one's status.
pub fn outcome(requests: &[Request]) -> Option<Result<Status>> {
    requests.iter().try_fold(Ok(Status::default()), |so_far, request| Some(so_far.and(request.outcome()?)))
}

/// Runs a step that cannot be cut short, such as a start-up, on a thread that is left behind if a signal ends the wait.
pub fn aside<T: Send + 'static>(py: Python<'_>, step: impl FnOnce() -> Result<T> + Send + 'static) -> PyResult<T> {
    let (sender, mut receiver) = channel();
    std::thread::Builder::new().name("tutti-start".into()).spawn(move || _ = sender.send(step()))?;
    loop {
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(SLICE)) {
            Ok(result) => return result.map_err(exception),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => return Err(PyRuntimeError::new_err("Tutti's start-up panicked")),
        }
    }
}

/// A time in seconds. One that is too long to count is as good as for ever.
pub fn duration(seconds: f64) -> PyResult<Duration> {
    const CENTURY: f64 = 100.0 * 365.0 * 86_400.0;
    match seconds >= 0.0 {
        true => Ok(Duration::from_secs_f64(seconds.min(CENTURY))),
        false => Err(crate::error::invalid(format!("timeout is {seconds}, but must be at least 0"))),
    }
}
