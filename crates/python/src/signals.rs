//! Runs Python code where no signal handler can cut into it.
//!
//! Python runs handlers on the main thread, between any two lines. So such code runs on another thread, while the main
//! one waits in native code.

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::waiting::{self, Until};

/// Calls `function`, and lets signal handlers run only afterwards. A second Ctrl-C ends the wait for it.
#[pyfunction]
#[pyo3(signature = (function, *arguments, **keywords))]
pub fn uninterrupted(
    py: Python<'_>,
    function: Py<PyAny>,
    arguments: Py<PyTuple>,
    keywords: Option<Py<PyDict>>,
) -> PyResult<Py<PyAny>> {
    let call = move || Python::attach(move |py| function.call(py, arguments, keywords.as_ref().map(|it| it.bind(py))));
    let result = waiting::aside(py, Until::SecondCtrlC, call)?;
    let Some(result) = result else {
        py.check_signals()?;
        return Err(PyKeyboardInterrupt::new_err(()));
    };
    result
}
