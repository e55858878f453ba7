//! Running code when the process calls `exit`.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

static HANDLER: OnceLock<fn(bool)> = OnceLock::new();

/// Has `handler` called at exit, with whether the status is zero. Only the first call of this counts.
pub fn set_handler(handler: fn(bool)) {
    if HANDLER.set(handler).is_ok() {
        register();
    }
}

extern "C" fn at_exit(status: c_int, _: *mut c_void) {
    if let Some(handler) = HANDLER.get() {
        handler(status == 0);
    }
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
