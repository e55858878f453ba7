//! Keeps other threads out of libfabric once the process exits.
//!
//! Libfabric's destructor frees its providers, and runs on the thread that has called `exit`. Any other thread that
//! polled then would crash. So each call into the library is made with a [`Pass`], and an exit handler stops giving
//! passes to other threads. To them the fabric is silent from then on. Later exit handlers can still use it.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

/// How long an exit waits for calls under way. One may be its own, if a signal handler has called `exit`.
const PATIENCE: Duration = Duration::from_secs(2);

static GATE: Gate = Gate::new();
/// The process that has loaded the library. A forked child inherits the count of passes, but not their threads.
static PROCESS: AtomicU32 = AtomicU32::new(0);

struct Gate {
    passes: AtomicUsize,
    /// Zero until a thread exits.
    exiting_thread: AtomicUsize,
}

/// Libfabric's destructor does not run while another thread holds one.
pub(crate) struct Pass<'a>(&'a Gate);

fn this_thread() -> usize {
    // SAFETY: it touches no memory of the caller's.
    unsafe { libc::pthread_self() as usize }
}

impl Gate {
    const fn new() -> Self {
        Self { passes: AtomicUsize::new(0), exiting_thread: AtomicUsize::new(0) }
    }

    #[inline]
    fn enter(&self) -> Option<Pass<'_>> {
        self.passes.fetch_add(1, SeqCst);
        let pass = Pass(self);
        let exiting = self.exiting_thread.load(SeqCst);
        (exiting == 0 || exiting == this_thread()).then_some(pass)
    }

    fn close(&self) {
        self.exiting_thread.store(this_thread(), SeqCst);
        let deadline = Instant::now() + PATIENCE;
        while self.passes.load(SeqCst) > 0 && Instant::now() < deadline {
            std::thread::yield_now();
        }
    }
}

impl Drop for Pass<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.passes.fetch_sub(1, SeqCst);
    }
}

/// A pass, unless another thread is exiting.
#[inline]
pub(crate) fn enter() -> Option<Pass<'static>> {
    GATE.enter()
}

/// The same for a call that cannot be put off.
pub(crate) fn enter_or_fail() -> std::io::Result<Pass<'static>> {
    enter().ok_or_else(|| std::io::Error::other("the process is exiting"))
}

/// Registers the exit handler. Call it once the library is loaded.
pub(crate) fn watch() {
    extern "C" fn close() {
        if PROCESS.load(SeqCst) == std::process::id() {
            GATE.close();
        }
    }
    if PROCESS.swap(std::process::id(), SeqCst) == 0 {
        // SAFETY: the C library runs the handler before this code is unloaded.
        unsafe { libc::atexit(close) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_exiting_thread_gets_in_and_it_waits_for_the_others_to_leave() {
        let gate = Gate::new();
        let pass = gate.enter().unwrap();
        std::thread::scope(|scope| {
            let exiting = scope.spawn(|| {
                gate.close();
                gate.enter().is_some()
            });
            while gate.enter().is_some() {}
            assert!(!exiting.is_finished());
            drop(pass);
            assert!(exiting.join().unwrap());
        });
        assert!(gate.enter().is_none());
    }
}
