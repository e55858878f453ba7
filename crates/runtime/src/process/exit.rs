//! Tells the peers when a process ends by `exit` with communicators that it has not destroyed.
//!
//! With success that is leaving, and otherwise dying. The communicators stay usable for exit handlers that run later,
//! unless a front end has asked for them to be closed.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Once, Weak};

use super::{globals, unpoisoned};
use crate::driver::Core;

/// Has `core` told of the process's exit, unless it has been withdrawn by then.
pub fn enroll(core: &Arc<Core>) {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(register);
    unpoisoned(globals().cores.lock()).insert(Arc::as_ptr(core).addr(), Arc::downgrade(core));
}

pub fn withdraw(core: &Arc<Core>) {
    unpoisoned(globals().cores.lock()).remove(&Arc::as_ptr(core).addr());
}

extern "C" fn at_exit(status: c_int, _: *mut c_void) {
    announce_exit(status == 0);
}

/// Does what `exit` would, for a process that is about to call `_exit`.
pub fn announce_exit(has_succeeded: bool) {
    // A signal handler may have called `exit` while its thread held the lock.
    let Ok(cores) = globals().cores.try_lock().map(|cores| Vec::from_iter(cores.values().filter_map(Weak::upgrade)))
    else {
        return;
    };
    Core::exit(&cores, has_succeeded);
}

#[cfg(target_env = "gnu")]
fn register() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    // SAFETY: all zeros is a valid `Dl_info`. Such a handler outlives `dlclose`, so this code is first made to stay.
    // If there is no room for the handler, an exit looks like a death.
    unsafe {
        let mut object = std::mem::zeroed::<libc::Dl_info>();
        if libc::dladdr(at_exit as *const c_void, &mut object) != 0 {
            libc::dlopen(object.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
        on_exit(at_exit, std::ptr::null_mut());
    }
}

/// Other C libraries do not tell a handler the status.
#[cfg(not(target_env = "gnu"))]
fn register() {
    extern "C" fn with_success() {
        at_exit(0, std::ptr::null_mut());
    }
    // SAFETY: the C library runs the handler before this code is unloaded.
    unsafe { libc::atexit(with_success) };
}
