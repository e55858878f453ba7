//! Keeps a stream from passing a call that has failed.
//!
//! The outputs of such a call are wrong, and the work behind it would use them. So its kernel does not end, but waits
//! for a [`Verdict`]. It is released once the program has acknowledged the failure. If the program does not do so
//! within the grace period, the kernel traps, which makes every later call into CUDA fail.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, SeqCst};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Instant;

use tutti_runtime::{Communicator, Error};
use tutti_settings::Level;

use crate::layout::{Report, Verdict};
use crate::memory::Words;
use crate::unpoisoned;

pub struct Hold {
    pub report: Words<Report>,
    /// The threads that wait for the GPU in a call of Tutti's, which will return the error to them.
    waiters: AtomicUsize,
    /// A forked child must leave its parent's kernels alone.
    process: u32,
}

static ALL: Mutex<Vec<Weak<Hold>>> = Mutex::new(Vec::new());

/// A process that ends should not wait out the grace period, and CUDA's own clean-up may wait for kernels.
extern "C" fn trap_at_exit() {
    let Ok(all) = ALL.try_lock() else { return };
    for hold in all.iter().filter_map(Weak::upgrade) {
        if hold.process == std::process::id() {
            hold.decide(Verdict::Trap);
        }
        // This may be the last reference, and freeing would call into CUDA.
        std::mem::forget(hold);
    }
}

impl Hold {
    pub fn new(report: Words<Report>) -> Arc<Self> {
        static REGISTERED: Once = Once::new();
        // SAFETY: the C library runs the handler before this code is unloaded.
        REGISTERED.call_once(|| _ = unsafe { libc::atexit(trap_at_exit) });
        let this = Arc::new(Self { report, waiters: 0.into(), process: std::process::id() });
        let mut all = unpoisoned(ALL.lock());
        all.retain(|hold| hold.strong_count() > 0);
        all.push(Arc::downgrade(&this));
        this
    }

    /// Sets the verdict, unless there is one already. Returns whether it was set.
    fn decide(&self, verdict: Verdict) -> bool {
        self.report[0].verdict.compare_exchange(Verdict::Hold as u64, verdict as u64, AcqRel, Acquire).is_ok()
    }

    /// Lets streams pass failed launches, now and in future. The program must know of the failure.
    pub fn release(&self) {
        self.decide(Verdict::Release);
    }

    pub fn is_released(&self) -> bool {
        self.report[0].verdict.load(Acquire) == Verdict::Release as u64
    }

    pub fn has_failed_launch(&self) -> bool {
        self.report[0].failed_launch.load(Acquire) != 0
    }

    /// Runs `wait`. If the communicator fails meanwhile, the proxy releases the streams, so that `wait` returns. The
    /// caller must return the communicator's error afterwards.
    pub fn while_asking<T>(&self, wait: impl FnOnce() -> T) -> T {
        // These pair with the proxy's load, which follows the failure. If that sees a waiter, the waiter sees the
        // error.
        self.waiters.fetch_add(1, SeqCst);
        let outcome = wait();
        self.waiters.fetch_sub(1, SeqCst);
        outcome
    }
}

/// The grace period after a communicator has failed. The proxy calls [`Self::tick`] repeatedly, which releases the held
/// streams or finally makes the kernel trap.
pub struct Grace {
    error: Error,
    is_announced: bool,
    /// When a kernel began to hold its stream.
    held_since: Option<Instant>,
}

impl Grace {
    pub fn new(error: Error) -> Self {
        Self { error, is_announced: false, held_since: None }
    }

    /// `has_work` says that a launch may be affected, even if none has failed yet.
    pub fn tick(&mut self, hold: &Hold, communicator: &Communicator, has_work: bool) {
        if hold.waiters.fetch_add(0, SeqCst) > 0 || communicator.is_failure_acknowledged() {
            hold.release();
        }
        if hold.report[0].verdict.load(Acquire) != Verdict::Hold as u64 {
            return;
        }
        let settings = communicator.settings();
        let Self { error, .. } = self;
        let rank = communicator.rank();
        let grace = settings.gpu_grace;
        if hold.has_failed_launch() {
            self.held_since.get_or_insert_with(Instant::now);
        }
        if !self.is_announced && (has_work || self.held_since.is_some()) {
            self.is_announced = true;
            let line = format_args!(
                "GPU calls of rank {rank} fail: {error}. A stream stops at a failed call until the program aborts, shrinks \
                 or destroys the communicator; after {grace:?} the CUDA context fails instead"
            );
            settings.log(Level::Error, line);
        }
        if self.held_since.is_some_and(|since| since.elapsed() >= grace) && hold.decide(Verdict::Trap) {
            let line = format_args!("rank {rank} ends its CUDA context, {grace:?} after a GPU call failed: {error}");
            settings.log(Level::Error, line);
        }
    }
}
