//! Sleeping on a word of shared memory.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::thread::futex;

/// A word that threads of any process can sleep on.
#[derive(Default)]
#[repr(transparent)]
pub struct Futex {
    /// What a sleeper compares.
    pub word: AtomicU32,
}

impl Futex {
    /// Sleeps if the word is still `seen`. May return early.
    pub fn wait(&self, seen: u32, limit: Duration) {
        let limit = futex::Timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
        // A changed word, a signal and the time limit all mean the same to the caller: look again.
        let _ = futex::wait(&self.word, futex::Flags::empty(), seen, Some(&limit));
    }

    /// Wakes every thread that sleeps on it.
    pub fn wake_all(&self) {
        // This fails only for an address that is not mapped.
        let _ = futex::wake(&self.word, futex::Flags::empty(), i32::MAX as u32);
    }
}
