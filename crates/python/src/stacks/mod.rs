//! Takes the stacks of the program's threads, for the runtime's inspector thread.
//!
//! A helper thread asks for the GIL, so that no frame changes while the stacks are read. If the GIL does not come, its
//! holder is stuck in native code. The frames then stand still too, and are read without it.

mod dumper;
mod frames;

use std::sync::{Condvar, Mutex, OnceLock};
use std::time::Duration;

use dumper::Dumper;
use pyo3::prelude::*;
use tutti_core::Stacks;
use tutti_sys::fork::PerProcess;
use tutti_sys::thread::unpoisoned;

use crate::lock::locked;

/// A thread that runs Python code gives the GIL up far sooner.
const PATIENCE: Duration = Duration::from_millis(150);

struct Interpreter {
    dumper: Dumper,
    main_thread: u64,
    /// The folder of Python's own library.
    library: String,
}

#[derive(Default)]
struct Shared {
    /// Set when this process makes its first communicator.
    interpreter: OnceLock<Option<Interpreter>>,
    /// Held through a dump.
    state: Mutex<State>,
    helper_ended: Condvar,
}

#[derive(Default)]
struct State {
    has_helper: bool,
    /// What the helper has read.
    dump: Option<String>,
    /// The interpreter is ending.
    is_stopped: bool,
}

static SHARED: PerProcess<Shared> = PerProcess::new();

/// Lets other ranks ask for this process's stacks. An interpreter without `faulthandler` goes without.
pub fn provide(py: Python<'_>) {
    let interpreter = &SHARED.get().interpreter;
    if interpreter.get().is_none() {
        let _ = interpreter.set(Interpreter::new(py).ok());
    }
    if let Some(Some(_)) = interpreter.get() {
        tutti_core::provide_stacks(take);
    }
}

/// Waits for the helper, which must not ask for the GIL of an interpreter that is ending.
pub fn stop(py: Python<'_>) {
    py.detach(|| {
        let shared = SHARED.get();
        let mut state = locked(&shared.state);
        state.is_stopped = true;
        drop(shared.helper_ended.wait_while(state, |state| state.has_helper));
    });
}

impl Interpreter {
    fn new(py: Python<'_>) -> PyResult<Self> {
        let a_module =
            py.import("os")?.getattr("__file__").and_then(|file| file.extract::<String>()).unwrap_or_default();
        Ok(Self {
            dumper: Dumper::new(py)?,
            main_thread: py.import("threading")?.call_method0("main_thread")?.getattr("ident")?.extract()?,
            library: a_module.trim_end_matches("os.py").into(),
        })
    }
}

fn take() -> Option<Stacks> {
    let shared = SHARED.get();
    let interpreter = shared.interpreter.get()?.as_ref()?;
    let mut state = Some(locked(&shared.state)).filter(|state| !state.is_stopped)?;
    state.dump = None;
    if !state.has_helper {
        state.has_helper = tutti_core::spawn("tutti-stacks", || help(shared, interpreter)).is_ok();
    }
    let (mut state, _) = unpoisoned(shared.helper_ended.wait_timeout_while(state, PATIENCE, |state| state.has_helper));
    let dump = state.dump.take().or_else(|| interpreter.dumper.dump())?;
    Some(frames::parse(&dump, interpreter.main_thread, &interpreter.library))
}

fn help(shared: &Shared, interpreter: &Interpreter) {
    Python::try_attach(|_| {
        let mut state = locked(&shared.state);
        state.dump = interpreter.dumper.dump();
    });
    locked(&shared.state).has_helper = false;
    shared.helper_ended.notify_all();
}
