//! Tells the peers when a process ends by `exit` with communicators that it has not destroyed.
//!
//! With success that is leaving, and otherwise dying. The communicators stay usable for exit handlers that run later,
//! unless a front end has asked for them to be closed.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tutti_sys::fork::PerProcess;
use tutti_sys::thread::unpoisoned;

use super::state::Core;

/// The communicators that the program holds, by address.
static CORES: PerProcess<Mutex<HashMap<usize, Weak<Core>>>> = PerProcess::new();

/// Has `core` told of the process's exit, unless it has been withdrawn by then.
pub fn enroll(core: &Arc<Core>) {
    tutti_sys::exit::set_handler(announce_exit);
    unpoisoned(CORES.get().lock()).insert(Arc::as_ptr(core).addr(), Arc::downgrade(core));
}

pub fn withdraw(core: &Arc<Core>) {
    unpoisoned(CORES.get().lock()).remove(&Arc::as_ptr(core).addr());
}

/// Does what `exit` would, for a process that is about to call `_exit`.
pub fn announce_exit(has_succeeded: bool) {
    // A signal handler may have called `exit` while its thread held the lock.
    let Ok(cores) = CORES.get().try_lock().map(|cores| Vec::from_iter(cores.values().filter_map(Weak::upgrade))) else {
        return;
    };
    Core::exit(&cores, has_succeeded);
}
