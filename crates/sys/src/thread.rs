//! The library's own threads, and their locks.

use std::sync::{LockResult, PoisonError};
use std::thread::JoinHandle;

use crate::error::{Context, Result};

/// A lock's guard, whether or not another thread panicked while it held the lock: the panic is that thread's to report.
#[inline(always)]
pub fn unpoisoned<T>(result: LockResult<T>) -> T {
    result.unwrap_or_else(PoisonError::into_inner)
}

/// Starts a thread that takes none of the program's signals.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    // SAFETY: all zeros is a valid signal set, and the calls only change this thread's mask, which the new one
    // inherits.
    let thread = unsafe {
        let mut all = std::mem::zeroed();
        let mut before = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = std::thread::Builder::new().name(name.into()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread
    };
    thread.to("start a thread")
}
