//! Loom's primitives under the names that the protocols use.

use std::time::Duration;

pub use loom::cell::UnsafeCell;
pub use loom::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use loom::sync::{Condvar, Mutex};
pub use loom::thread::yield_now;

/// As in the kernel, comparing the word and going to sleep are one step.
#[derive(Default)]
pub struct Futex {
    pub word: AtomicU32,
    lock: Mutex<()>,
    woken: Condvar,
}

impl Futex {
    pub fn wait(&self, seen: u32, _limit: Duration) {
        let guard = self.lock.lock().unwrap();
        if self.word.load(Ordering::Relaxed) == seen {
            drop(self.woken.wait(guard).unwrap());
        }
    }

    pub fn wake_all(&self) {
        let _guard = self.lock.lock().unwrap();
        self.woken.notify_all();
    }
}
