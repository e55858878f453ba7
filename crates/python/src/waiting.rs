//! Waits that let other threads run Python.
//!
//! Signal handlers do not run during a call, where they would see half-written arrays and could make calls out of turn.
//! A second Ctrl-C ends the wait all the same.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyKeyboardInterrupt, PyRuntimeError};
use pyo3::ffi;
use pyo3::prelude::*;
use tutti_core::Settings;
use tutti_settings::Level;

use crate::lock::locked;
use crate::{ctrl_c, exit};

/// How long Ctrl-C may go unnoticed.
const SLICE: Duration = Duration::from_millis(100);
/// How long after Ctrl-C a wait that goes on is explained.
const PATIENCE: Duration = Duration::from_secs(1);

/// What ends a wait early.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Until {
    /// An exception from any signal's handler. This is for a start-up, which has no calls to disturb.
    Exception,
    /// An exception from the handler of Ctrl-C.
    CtrlC,
    SecondCtrlC,
}

/// Repeats `attempt`, which waits for at most the time that it is given, until that has a result. Nothing means that
/// Ctrl-C came twice; its handler runs when Python goes on.
pub fn repeat<T: Send>(
    py: Python<'_>,
    until: Until,
    mut attempt: impl FnMut(Duration) -> Option<T> + Send,
) -> PyResult<Option<T>> {
    let mut first_ctrl_c = None::<Instant>;
    let mut has_explained = false;
    let result = loop {
        if let Some(result) = py.detach(|| exit::unless_left_behind(attempt(SLICE))) {
            break Some(result);
        }
        if until == Until::SecondCtrlC && ctrl_c::has_come_twice() {
            break None;
        }
        if until == Until::Exception {
            py.check_signals()?;
        } else if take_ctrl_c(py) {
            if until == Until::CtrlC {
                put_back_ctrl_c(py)?;
                py.check_signals()?;
            } else if first_ctrl_c.replace(Instant::now()).is_some() {
                break None;
            }
        }
        if !has_explained && first_ctrl_c.is_some_and(|since| since.elapsed() >= PATIENCE) {
            has_explained = true;
            Level::Warn
                .write(format_args!("Ctrl-C takes effect when this call ends; a second aborts the communicator"));
        }
    };
    if first_ctrl_c.is_some() {
        put_back_ctrl_c(py)?;
    }
    Ok(result)
}

/// Whether Ctrl-C has come. Its handler is then no longer due.
fn take_ctrl_c(_: Python<'_>) -> bool {
    // SAFETY: the interpreter is attached.
    unsafe { ffi::PyOS_InterruptOccurred() != 0 }
}

fn put_back_ctrl_c(py: Python<'_>) -> PyResult<()> {
    // An event loop has heard of the signal through this descriptor already. The module has no code in Python.
    let signal = py.import("_signal")?;
    let descriptor = signal.call_method1("set_wakeup_fd", (-1,))?;
    // SAFETY: this may be called at any time.
    unsafe { ffi::PyErr_SetInterrupt() };
    signal.call_method1("set_wakeup_fd", (descriptor,)).map(drop)
}

/// Runs a step that cannot be cut short, such as a start-up, on a thread that is left behind if the wait ends early.
pub fn aside<T: Send + 'static>(
    py: Python<'_>,
    until: Until,
    step: impl FnOnce() -> T + Send + 'static,
) -> PyResult<Option<T>> {
    let (sender, receiver) = channel();
    let step = Arc::new(Mutex::new(Some(step)));
    let run = move || _ = locked(&step).take().map(|step| sender.send(step()));
    if tutti_core::spawn("tutti-start", run.clone()).is_err() {
        // The step will then lack threads or memory too, and is best placed to tell the other ranks.
        py.detach(run);
    } else {
        drop(run);
    }
    let result = repeat(py, until, move |slice| match receiver.recv_timeout(slice) {
        Err(RecvTimeoutError::Timeout) => None,
        other => Some(other),
    });
    result?.transpose().map_err(|_| PyRuntimeError::new_err("an internal error in Tutti: a thread has panicked"))
}

/// Calls `function`, and lets signal handlers run only afterwards. A second Ctrl-C ends the wait for it.
///
/// Python runs handlers on the main thread, between any two lines. So the function runs on another thread, while the
/// main one waits in native code.
#[pyfunction]
pub fn uninterrupted(py: Python<'_>, function: Py<PyAny>) -> PyResult<Py<PyAny>> {
    let call = move || Python::attach(move |py| function.call0(py));
    let Some(result) = aside(py, Until::SecondCtrlC, call)? else {
        py.check_signals()?;
        return Err(PyKeyboardInterrupt::new_err(()));
    };
    result
}

/// A time in seconds. One that is too long to count is as good as for ever.
pub fn duration(seconds: f64) -> PyResult<Duration> {
    match seconds >= 0.0 {
        true => Ok(Duration::from_secs_f64(seconds.min(Settings::NO_TIMEOUT.as_secs_f64()))),
        false => Err(crate::error::invalid(format!("timeout is {seconds}, but must be at least 0"))),
    }
}
