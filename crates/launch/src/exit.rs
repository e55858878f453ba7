//! Puts work off until the process exits.

use std::process;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::error::{Error, Result};

type Work = Box<dyn FnOnce() + Send>;

/// A process talks to its launcher once, so there is never more than one piece of work.
static WORK: Mutex<Option<Work>> = Mutex::new(None);
/// The process that deferred it. A forked child inherits the handler, and must not speak for its parent.
static OWNER: AtomicU32 = AtomicU32::new(0);

pub fn defer(work: impl FnOnce() + Send + 'static) -> Result<()> {
    if let Ok(mut slot) = WORK.lock() {
        *slot = Some(Box::new(work));
    }
    OWNER.store(process::id(), Ordering::Relaxed);
    // SAFETY: the handler is safe to call at any time, and the C library runs it before this code is unloaded.
    match unsafe { libc::atexit(run) } {
        0 => Ok(()),
        _ => Err(Error::new("cannot register an exit handler")),
    }
}

extern "C" fn run() {
    if OWNER.load(Ordering::Relaxed) == process::id()
        && let Ok(Some(work)) = WORK.lock().map(|mut slot| slot.take())
    {
        work();
    }
}
