//! Moments that processes on one host can compare, to within a few milliseconds, and a stopwatch for waits.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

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

/// Measures a wait, and leaves out the time during which the process was stopped.
///
/// A stop shows as a long gap between two readings. So whoever waits must read it every [`Stopwatch::LONGEST_SLEEP`].
#[derive(Clone, Debug)]
pub struct Stopwatch {
    read_at: Instant,
    elapsed: Duration,
}

impl Stopwatch {
    /// The longest that a thread may sleep between two readings.
    pub const LONGEST_SLEEP: Duration = Duration::from_millis(250);
    /// The most that one gap counts for.
    pub const LONGEST_GAP: Duration = Duration::from_millis(500);

    /// One that starts now.
    pub fn start() -> Self {
        Self { read_at: Instant::now(), elapsed: Duration::ZERO }
    }

    /// How long the process has run since the start.
    pub fn elapsed(&mut self) -> Duration {
        let now = Instant::now();
        self.elapsed += (now - std::mem::replace(&mut self.read_at, now)).min(Self::LONGEST_GAP);
        self.elapsed
    }

    /// Until when to sleep in a wait that ends at `limit`, or nothing if that has been reached.
    pub fn next_wake(&mut self, limit: Duration) -> Option<Instant> {
        let left = limit.checked_sub(self.elapsed()).filter(|left| !left.is_zero())?;
        Some(self.read_at + left.min(Self::LONGEST_SLEEP))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_gap_counts_as_a_short_one() {
        let mut stopwatch = Stopwatch::start();
        stopwatch.read_at -= Duration::from_secs(5);
        assert_eq!(stopwatch.elapsed(), Stopwatch::LONGEST_GAP);
        assert!(stopwatch.next_wake(Stopwatch::LONGEST_GAP).is_none());
        assert!(stopwatch.next_wake(Duration::from_secs(4)).is_some());
    }
}
