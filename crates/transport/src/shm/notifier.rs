//! Sleeping and waking across processes.
//!
//! A process has one [`Notifier`], so that a thread can sleep on several communicators at once. Each of a rank's
//! communicators has a [`SleepingFlag`] that asks peers to use it. The sleeper sets its flags and then polls once more.
//! The waker publishes its data and then reads the flags. A fence on each side makes at least one of them see the
//! other.

use std::time::Duration;

use super::sync::{AtomicU32, Futex, Ordering, fence};

/// What a process's waiting threads sleep on.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Notifier(Futex);

/// Set while a thread may be asleep waiting for one communicator.
#[derive(Default)]
#[repr(transparent)]
pub struct SleepingFlag(AtomicU32);

/// A thread that has set its flags.
pub struct Sleeper<'a> {
    notifier: &'a Notifier,
    seen: u32,
}

impl Sleeper<'_> {
    /// Sleeps for up to `limit`, unless there has been a notification since.
    pub fn sleep(self, limit: Duration) {
        self.notifier.0.wait(self.seen, limit);
    }
}

impl Notifier {
    /// Sleeps for up to `limit`, unless `last_look` finds something to do.
    pub fn sleep<'a>(
        &self,
        flags: impl Iterator<Item = &'a SleepingFlag>,
        limit: Duration,
        last_look: impl FnOnce() -> bool,
    ) {
        let sleeper = self.prepare(flags);
        if !last_look() {
            sleeper.sleep(limit);
        }
    }

    /// The first half of [`Self::sleep`], before the last look.
    pub fn prepare<'a>(&self, flags: impl IntoIterator<Item = &'a SleepingFlag>) -> Sleeper<'_> {
        // Pairs with the increment in `notify`: a notification that we have seen shows us what it announced.
        let seen = self.0.word.load(Ordering::Acquire);
        // Pairs with the swap in `wake_where`: whoever clears a flag notifies after the load above.
        flags.into_iter().for_each(|flag| _ = flag.0.swap(1, Ordering::AcqRel));
        fence(Ordering::SeqCst);
        Sleeper { notifier: self, seen }
    }

    /// Wakes every thread that sleeps here.
    #[cold]
    pub fn notify(&self) {
        self.0.word.fetch_add(1, Ordering::Release);
        self.0.wake_all();
    }
}

/// After publishing something, wakes each rank whose flag says that it may be asleep.
#[inline(always)]
pub fn wake_where<'a>(ranks: impl Iterator<Item = (&'a SleepingFlag, &'a Notifier)>) {
    fence(Ordering::SeqCst);
    for (flag, notifier) in ranks {
        if flag.0.load(Ordering::Relaxed) != 0 && flag.0.swap(0, Ordering::Acquire) != 0 {
            notifier.notify();
        }
    }
}
