//! Counts Ctrl-C while the main thread is in PyTorch's backward pass.
//!
//! That thread waits for futures in native code, and so cannot notice a second Ctrl-C. The threads that wait for the
//! calls behind those futures look at this count.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

static COUNT: AtomicUsize = AtomicUsize::new(0);
/// The address of the handler that was there before, and whether it takes three arguments.
static NEXT_HANDLER: AtomicUsize = AtomicUsize::new(0);
static NEXT_TAKES_INFO: AtomicBool = AtomicBool::new(false);

type Handler = extern "C" fn(c_int);
type HandlerWithInfo = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

pub fn has_come_twice() -> bool {
    COUNT.load(Relaxed) >= 2
}

/// Says that the program has dealt with those so far.
pub fn reset() {
    COUNT.store(0, Relaxed);
}

/// The kernel's action for `signal`.
pub fn action(signal: c_int) -> libc::sigaction {
    // SAFETY: all zeros are the default action, and the call only writes `action`.
    unsafe {
        let mut action = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action);
        action
    }
}

extern "C" fn count(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    COUNT.fetch_add(1, Relaxed);
    let own = action(signal);
    let next = NEXT_HANDLER.load(Relaxed);
    // SAFETY: `Counter::start` has stored the address of a handler, and which of the two types it has.
    unsafe {
        if NEXT_TAKES_INFO.load(Relaxed) {
            std::mem::transmute::<usize, HandlerWithInfo>(next)(signal, info, context);
        } else {
            std::mem::transmute::<usize, Handler>(next)(signal);
        }
    }
    // Python's `faulthandler` installs itself again after each signal.
    if action(signal).sa_sigaction == next {
        // SAFETY: this action was in force when the signal came.
        unsafe { libc::sigaction(signal, &raw const own, std::ptr::null_mut()) };
    }
}

/// Counts until it is dropped. Only the main thread makes one.
pub struct Counter {
    previous: libc::sigaction,
}

impl Counter {
    /// Returns nothing if Ctrl-C has no handler, or is being counted already.
    pub fn start() -> Option<Self> {
        let previous = action(libc::SIGINT);
        let own = count as HandlerWithInfo as usize;
        if [libc::SIG_DFL, libc::SIG_IGN, own].contains(&previous.sa_sigaction) {
            return None;
        }
        NEXT_HANDLER.store(previous.sa_sigaction, Relaxed);
        NEXT_TAKES_INFO.store(previous.sa_flags & libc::SA_SIGINFO != 0, Relaxed);
        let counting =
            libc::sigaction { sa_sigaction: own, sa_flags: previous.sa_flags | libc::SA_SIGINFO, ..previous };
        // SAFETY: `count` uses only atomics, `sigaction` and the previous handler.
        unsafe { libc::sigaction(libc::SIGINT, &raw const counting, std::ptr::null_mut()) };
        Some(Self { previous })
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        // The program may have set another handler meanwhile.
        if action(libc::SIGINT).sa_sigaction == count as HandlerWithInfo as usize {
            // SAFETY: this action was in force before.
            unsafe { libc::sigaction(libc::SIGINT, &raw const self.previous, std::ptr::null_mut()) };
        }
        reset();
    }
}
