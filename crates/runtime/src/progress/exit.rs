//! Tells the peers when a process ends by `exit` with communicators that it has not destroyed.
//!
//! Exit status zero counts as leaving the communicators. Any other status counts as a death. The communicators stay
//! usable for exit handlers that run later, unless a front end has asked for them to be closed.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tutti_sys::fork::PerProcess;
use tutti_sys::thread::unpoisoned;

use super::state::CommunicatorState;

/// The communicators that the program holds, by address.
static OPEN_COMMUNICATORS: PerProcess<Mutex<HashMap<usize, Weak<CommunicatorState>>>> = PerProcess::new();

/// Registers `state` for the exit handler, until [`withdraw`] is called.
pub fn enroll(state: &Arc<CommunicatorState>) {
    tutti_sys::exit::set_handler(announce_exit);
    unpoisoned(OPEN_COMMUNICATORS.get().lock()).insert(Arc::as_ptr(state).addr(), Arc::downgrade(state));
}

pub fn withdraw(state: &Arc<CommunicatorState>) {
    unpoisoned(OPEN_COMMUNICATORS.get().lock()).remove(&Arc::as_ptr(state).addr());
}

/// Does what `exit` would, for a process that is about to call `_exit`.
pub fn announce_exit(has_succeeded: bool) {
    // A signal handler may have called `exit` while its thread held the lock.
    let Ok(states) =
        OPEN_COMMUNICATORS.get().try_lock().map(|states| Vec::from_iter(states.values().filter_map(Weak::upgrade)))
    else {
        return;
    };
    CommunicatorState::exit(&states, has_succeeded);
}
