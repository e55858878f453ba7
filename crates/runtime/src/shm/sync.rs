//! The primitives under the protocols. The model checks put Loom's in this module's place.

pub use std::cell::UnsafeCell;
pub use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::time::Duration;

use rustix::thread::futex;

/// A word that threads of any process can sleep on.
#[derive(Default)]
#[repr(transparent)]
pub struct Futex {
    pub word: AtomicU32,
}

impl Futex {
    /// Sleeps if the word is still `seen`. May return early.
    pub fn wait(&self, seen: u32, limit: Duration) {
        let limit = futex::Timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
        // A changed word, a signal and the time limit all mean the same to the caller: look again.
        let _ = futex::wait(&self.word, futex::Flags::empty(), seen, Some(&limit));
    }

    pub fn wake_all(&self) {
        // This fails only for an address that is not mapped.
        let _ = futex::wake(&self.word, futex::Flags::empty(), i32::MAX as u32);
    }
}
