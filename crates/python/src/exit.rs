//! The end of the interpreter. The runtime closes communicators after it, when it knows the process's exit status.

use std::sync::OnceLock;
use std::thread::{self, ThreadId};

use pyo3::prelude::*;

static EXITING_THREAD: OnceLock<ThreadId> = OnceLock::new();

/// Says that all exit hooks have run. From now on a communicator that is dropped keeps its arrays and stays open.
#[pyfunction]
pub fn begin_exit(py: Python<'_>) {
    crate::stacks::stop(py);
    EXITING_THREAD.get_or_init(|| thread::current().id());
}

/// Does what `exit` would, for a process that is about to call `os._exit`.
#[pyfunction]
pub fn announce_exit(py: Python<'_>, has_succeeded: bool) {
    py.detach(|| tutti_core::announce_exit(has_succeeded));
}

#[pyfunction]
pub fn is_exiting() -> bool {
    EXITING_THREAD.get().is_some()
}

/// Returns `value`, unless another thread is ending the interpreter. Going back into PyTorch then would abort the
/// process.
pub fn unless_left_behind<T>(value: T) -> T {
    while EXITING_THREAD.get().is_some_and(|&exiting| exiting != thread::current().id()) {
        thread::park();
    }
    value
}
