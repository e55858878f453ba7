//! Runs Python code where no signal handler can cut into it.
//!
//! Python runs handlers on the main thread, between any two lines. So such code runs on another thread, while the main
//! one waits in native code.

use std::sync::Mutex;
use std::sync::mpsc::{Sender, channel};

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use pyo3::{ffi, intern};
use tutti_reduce::DefaultFloatMode;
use tutti_sys::fork::PerProcess;

use crate::error::exception;
use crate::lock::locked;
use crate::waiting::{self, Until};

type Job = Box<dyn FnOnce() + Send>;

/// The threads that have nothing to run. They are kept, since a training step may need one for every bucket.
static IDLE: PerProcess<Mutex<Vec<Sender<Job>>>> = PerProcess::new();

fn idle_thread() -> PyResult<Sender<Job>> {
    if let Some(thread) = locked(IDLE.get()).pop() {
        return Ok(thread);
    }
    let (thread, jobs) = channel::<Job>();
    let serve = move || {
        let _mode = DefaultFloatMode::enter();
        jobs.into_iter().for_each(|job| job());
    };
    tutti_sys::thread::spawn("tutti-python", serve).map_err(exception)?;
    Ok(thread)
}

/// Calls `function`, and lets signal handlers run only afterwards. A second Ctrl-C ends the wait for it.
#[pyfunction]
#[pyo3(signature = (function, *arguments, **keywords))]
pub fn uninterrupted(
    py: Python<'_>,
    function: Py<PyAny>,
    arguments: Py<PyTuple>,
    keywords: Option<Py<PyDict>>,
) -> PyResult<Py<PyAny>> {
    let thread = idle_thread()?;
    let (sender, receiver) = channel();
    let job = move || {
        let result = Python::attach(move |py| function.call(py, arguments, keywords.as_ref().map(|it| it.bind(py))));
        let _ = sender.send(result);
    };
    thread.send(Box::new(job)).expect("the thread lives as long as its queue");
    let result = waiting::repeat(py, Until::SecondCtrlC, move |slice| receiver.recv_timeout(slice).ok())?;
    let Some(result) = result else {
        py.check_signals()?;
        return Err(PyKeyboardInterrupt::new_err(()));
    };
    locked(IDLE.get()).push(thread);
    result
}

/// A method that DDP calls from C++ during `backward()`.
///
/// With Gloo no Python runs there, so a handler sees all gradients reduced. This keeps that true.
#[pyclass(frozen, module = "tutti_ccl._native")]
pub struct BackwardMethod(Py<PyAny>);

#[pymethods]
impl BackwardMethod {
    #[new]
    fn new(function: Py<PyAny>) -> Self {
        Self(function)
    }

    fn __get__<'py>(
        this: Bound<'py, Self>,
        instance: Option<Bound<'py, PyAny>>,
        _owner: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let function = this.get().0.bind(this.py());
        let Some(instance) = instance else { return Ok(function.clone()) };
        let method = function.call_method1(intern!(this.py(), "__get__"), (instance,))?;
        // C++ looks a method up just before it calls it.
        if is_called_by_autograd(this.py())? {
            Ok(Bound::new(this.py(), Shielded(method.unbind()))?.into_any())
        } else {
            Ok(method)
        }
    }
}

/// A bound method that runs [`uninterrupted`].
#[pyclass(frozen, module = "tutti_ccl._native")]
struct Shielded(Py<PyAny>);

#[pymethods]
impl Shielded {
    #[pyo3(signature = (*arguments, **keywords))]
    fn __call__(&self, arguments: Bound<'_, PyTuple>, keywords: Option<Bound<'_, PyDict>>) -> PyResult<Py<PyAny>> {
        let py = arguments.py();
        // A call on a GPU goes to the calling thread's stream.
        if has_gpu_tensors(&arguments)? {
            return self.0.call(py, arguments, keywords.as_ref());
        }
        uninterrupted(py, self.0.clone_ref(py), arguments.unbind(), keywords.map(Bound::unbind))
    }
}

/// Whether the innermost Python function of this thread is the one that starts PyTorch's autograd engine.
fn is_called_by_autograd(py: Python<'_>) -> PyResult<bool> {
    // SAFETY: the interpreter is attached. The frame is borrowed from this thread's stack, and its code is a new
    // reference.
    let code = unsafe {
        let frame = ffi::PyEval_GetFrame();
        if frame.is_null() {
            return Ok(false);
        }
        Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(frame).cast())
    };
    code.getattr(intern!(py, "co_name"))?.eq(intern!(py, "_engine_run_backward"))
}

/// Whether the first argument is a list of tensors on a GPU.
fn has_gpu_tensors(arguments: &Bound<'_, PyTuple>) -> PyResult<bool> {
    let first = arguments.get_item(0).ok().and_then(|tensors| tensors.cast::<PyList>().ok()?.get_item(0).ok());
    first.map_or(Ok(false), |tensor| tensor.getattr(intern!(arguments.py(), "is_cuda"))?.is_truthy())
}
