//! Keeps Python's signal handlers from running between the calls that PyTorch makes in one `backward()`.
//!
//! With a backend in C++, such as Gloo, no Python code runs between the buckets of DistributedDataParallel, and so no
//! handler. But PyTorch runs the pending handlers whenever it calls a backend in Python, before that gets control.
//! So each handler is replaced by a [`Deferral`] for the length of the backward pass.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::ctrl_c;

/// Stands in for one of the program's handlers.
#[pyclass(frozen)]
struct Deferral {
    signal: c_int,
    handler: Py<PyAny>,
    /// The code of the function that enters PyTorch's engine.
    entry: Py<PyAny>,
    /// The signal has come, and its handler has not run yet.
    is_pending: AtomicBool,
    /// The backward pass has ended. The program may have kept this object as "the previous handler".
    has_ended: AtomicBool,
}

#[pymethods]
impl Deferral {
    fn __call__(&self, signal: c_int, frame: &Bound<'_, PyAny>) -> PyResult<()> {
        if self.has_ended.load(Ordering::Relaxed) || self.is_in_program(frame)? {
            if signal == libc::SIGINT {
                ctrl_c::reset();
            }
            return self.handler.call1(frame.py(), (signal, frame)).map(drop);
        }
        self.is_pending.store(true, Ordering::Relaxed);
        Ok(())
    }
}

impl Deferral {
    /// Whether `frame` is in a hook or function of the program's that the engine has called. Handlers run there with
    /// any backend.
    fn is_in_program(&self, frame: &Bound<'_, PyAny>) -> PyResult<bool> {
        let py = frame.py();
        let mut frame = frame.clone();
        let mut callee = None::<Bound<'_, PyAny>>;
        while !frame.is_none() {
            if frame.getattr(intern!(py, "f_code"))?.is(&self.entry) {
                let Some(callee) = callee else { return Ok(false) };
                let module = callee.getattr(intern!(py, "f_globals"))?.call_method1("get", ("__name__", ""))?;
                return Ok(!module.extract::<String>().is_ok_and(|name| serves_backend(&name)));
            }
            let caller = frame.getattr(intern!(py, "f_back"))?;
            callee = Some(std::mem::replace(&mut frame, caller));
        }
        Ok(false)
    }

    /// Runs the program's handler, if its signal has come.
    fn deliver(&self, py: Python<'_>) -> PyResult<()> {
        if !self.is_pending.swap(false, Ordering::Relaxed) {
            return Ok(());
        }
        let frame = py.import("sys")?.call_method0("_getframe")?;
        self.handler.call1(py, (self.signal, frame)).map(drop)
    }
}

/// Whether the engine calls this module only because the backend is in Python. PyTorch's `_jit_internal` takes the
/// tensors out of a Python future.
fn serves_backend(module: &str) -> bool {
    module.starts_with("tutti_ccl.") || module == "torch._jit_internal"
}

/// Calls `entry`, the Python function that runs PyTorch's backward pass. A signal handler that would have run in
/// PyTorch's engine or in Tutti runs afterwards.
#[pyfunction]
#[pyo3(signature = (entry, /, *arguments, **keywords))]
pub fn with_signals_deferred<'py>(
    entry: &Bound<'py, PyAny>,
    arguments: &Bound<'py, PyTuple>,
    keywords: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = entry.py();
    let mut deferrals = Vec::new();
    let mut outcome = install(entry, &mut deferrals).and_then(|()| {
        let defers_ctrl_c = deferrals.iter().any(|deferral| deferral.get().signal == libc::SIGINT);
        let _counter = defers_ctrl_c.then(ctrl_c::Counter::start);
        entry.call(arguments, keywords)
    });
    let mut raise = |error: PyErr| {
        if let Err(earlier) = &outcome {
            error.set_cause(py, Some(earlier.clone_ref(py)));
        }
        outcome = Err(error);
    };
    for deferral in &deferrals {
        // Setting a handler first runs those that are pending. If one of them raises, nothing has been set.
        while let Err(error) = uninstall(deferral) {
            raise(error);
        }
    }
    for deferral in &deferrals {
        if let Err(error) = deferral.get().deliver(py) {
            raise(error);
        }
    }
    outcome
}

/// Replaces the program's handlers, and lists their replacements in `deferrals`.
fn install<'py>(entry: &Bound<'py, PyAny>, deferrals: &mut Vec<Bound<'py, Deferral>>) -> PyResult<()> {
    let py = entry.py();
    // Only the main thread runs handlers, and only it may set them.
    let threading = py.import(intern!(py, "threading"))?;
    let main = threading.call_method0(intern!(py, "main_thread"))?.getattr(intern!(py, "ident"))?;
    if !main.eq(threading.call_method0(intern!(py, "get_ident"))?)? {
        return Ok(());
    }
    let getsignal = py.import(intern!(py, "_signal"))?.getattr(intern!(py, "getsignal"))?;
    for signal in 1..=libc::SIGRTMAX() {
        let handler = getsignal.call1((signal,))?;
        // A backward pass may run within another.
        let is_deferred = handler.cast::<Deferral>().is_ok_and(|it| !it.get().has_ended.load(Ordering::Relaxed));
        if !handler.is_callable() || is_deferred {
            continue;
        }
        let deferral = Deferral {
            signal,
            handler: handler.unbind(),
            entry: entry.getattr(intern!(py, "__code__"))?.unbind(),
            is_pending: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
        };
        let deferral = Bound::new(py, deferral)?;
        set_handler(signal, &deferral)?;
        deferrals.push(deferral);
    }
    Ok(())
}

/// Puts the program's handler back, unless the program has set another meanwhile.
fn uninstall(deferral: &Bound<'_, Deferral>) -> PyResult<()> {
    let py = deferral.py();
    let Deferral { signal, handler, has_ended, .. } = deferral.get();
    if py.import(intern!(py, "_signal"))?.call_method1(intern!(py, "getsignal"), (signal,))?.is(deferral) {
        set_handler(*signal, handler.bind(py))?;
    }
    has_ended.store(true, Ordering::Relaxed);
    Ok(())
}

/// Sets the handler in Python alone. The kernel keeps its own, which `faulthandler` or a library may have chained, and
/// the flags that `signal.siginterrupt` has set.
fn set_handler(signal: c_int, handler: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = handler.py();
    let module = py.import(intern!(py, "_signal"))?;
    py.check_signals()?;
    let action = ctrl_c::action(signal);
    module.call_method1(intern!(py, "signal"), (signal, handler))?;
    // SAFETY: the action is the one that was in force a moment ago.
    unsafe { libc::sigaction(signal, &raw const action, std::ptr::null_mut()) };
    Ok(())
}
