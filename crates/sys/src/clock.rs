//! Moments that processes on one host can compare, to within a few milliseconds.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The reading of `clock`.
pub fn nanoseconds(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The nanoseconds of the monotonic clock.
pub fn now() -> u64 {
    nanoseconds(ClockId::Monotonic)
}

/// When something last happened. All zeros is never.
#[derive(Default)]
#[repr(transparent)]
pub struct Moment(AtomicU64);

impl Moment {
    /// Sets it to now.
    pub fn mark(&self) {
        self.0.store(nanoseconds(ClockId::MonotonicCoarse), Ordering::Relaxed);
    }

    /// Sets it to that long ago.
    pub fn mark_past(&self, ago: Duration) {
        self.0.store(nanoseconds(ClockId::MonotonicCoarse).saturating_sub(ago.as_nanos() as u64), Ordering::Relaxed);
    }

    /// Sets it to never.
    pub fn clear(&self) {
        self.0.store(0, Ordering::Relaxed);
    }

    /// How long ago it was. A moment in the future, from another time namespace, says nothing.
    pub fn age(&self) -> Option<Duration> {
        let then = Some(self.0.load(Ordering::Relaxed)).filter(|&then| then != 0)?;
        nanoseconds(ClockId::MonotonicCoarse).checked_sub(then).map(Duration::from_nanos)
    }
}
