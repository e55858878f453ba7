//! Sleeping and waking across processes.
//!
//! A process has one [`Bell`], so that a thread can sleep on several communicators at once. Each of a rank's
//! communicators has a [`Doze`] flag that asks peers to ring it. The sleeper raises its flags and looks once more; the
//! waker publishes and reads the flags. A fence on each side makes at least one of them see the other.

use std::time::Duration;

use super::sync::{AtomicU32, Futex, Ordering, fence};

/// What a process's waiting threads sleep on.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Bell(Futex);

/// Raised while a thread may be asleep waiting for one communicator.
#[derive(Default)]
#[repr(transparent)]
pub struct Doze(AtomicU32);

impl Bell {
    /// Sleeps for up to `limit`, unless `last_look` finds something to do.
    pub fn sleep<'a>(&self, flags: impl Iterator<Item = &'a Doze>, limit: Duration, last_look: impl FnOnce() -> bool) {
        // Pairs with the increment in `ring`: a ring that we have seen shows us what it announced.
        let rings = self.0.word.load(Ordering::Acquire);
        // Pairs with the swap in `wake_where`: whoever lowers a flag rings after the load above.
        flags.for_each(|flag| _ = flag.0.swap(1, Ordering::AcqRel));
        fence(Ordering::SeqCst);
        if !last_look() {
            self.0.wait(rings, limit);
        }
    }

    /// Wakes every thread that sleeps here.
    #[cold]
    pub fn ring(&self) {
        self.0.word.fetch_add(1, Ordering::Release);
        self.0.wake_all();
    }
}

/// After publishing something, rings for each rank that dozes.
#[inline(always)]
pub fn wake_where<'a>(ranks: impl Iterator<Item = (&'a Doze, &'a Bell)>) {
    fence(Ordering::SeqCst);
    for (flag, bell) in ranks {
        if flag.0.load(Ordering::Relaxed) != 0 && flag.0.swap(0, Ordering::Acquire) != 0 {
            bell.ring();
        }
    }
}
