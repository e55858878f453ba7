//! How a thread waits: it spins, then yields, and then says that it is time to sleep.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tutti_settings::Settings;
use tutti_sys::clock::now;

/// Spins between readings of the clock, so that a short wait reads none.
const SPINS: u32 = 64;
/// Past this a peer is probably not running, perhaps because it wants this core.
const SPINNING: Duration = Duration::from_micros(100);
/// Waking takes tens of microseconds, which is nothing beside a wait of this length.
pub const AWAKE: Duration = Duration::from_millis(2);
/// The progress thread shares its core with the program's own work, so it gives up sooner.
const AWAKE_IN_BACKGROUND: Duration = Duration::from_micros(100);

/// How long one communicator's waits may go without progress. Any thread may change it.
pub struct Timeout {
    nanoseconds: AtomicU64,
    first_warning: Option<Duration>,
    /// The nanoseconds of the timeout that has run out, which may be that of one call, or zero.
    expired: AtomicU64,
}

impl Timeout {
    pub fn new(settings: &Settings) -> Self {
        let this = Self { nanoseconds: 0.into(), first_warning: settings.first_warning(), expired: 0.into() };
        this.set(settings.timeout);
        this
    }

    /// When a call with this `timeout` gets a warning after that many `earlier` ones, if it does.
    pub fn next_warning(&self, timeout: Duration, earlier: u32) -> Option<Duration> {
        Some(self.first_warning?.saturating_mul(1 << earlier.min(31))).filter(|&waited| waited <= timeout / 2)
    }

    /// When a shrink with this `timeout` first gets a warning. Only one that has none does.
    pub fn first_warning(&self, timeout: Duration) -> Option<Duration> {
        self.first_warning.filter(|_| timeout >= Settings::NO_TIMEOUT)
    }

    /// Notes that `timeout` has run out, and returns it.
    pub fn expire(&self, timeout: Duration) -> Duration {
        let nanoseconds = timeout.min(Settings::NO_TIMEOUT).as_nanos() as u64;
        let _ = self.expired.compare_exchange(0, nanoseconds, Ordering::Relaxed, Ordering::Relaxed);
        timeout
    }

    /// The first timeout that has run out.
    pub fn expired(&self) -> Option<Duration> {
        Some(Duration::from_nanos(self.expired.load(Ordering::Relaxed))).filter(|it| !it.is_zero())
    }

    pub fn get(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds.load(Ordering::Relaxed))
    }

    pub fn set(&self, timeout: Duration) {
        self.nanoseconds.store(timeout.min(Settings::NO_TIMEOUT).as_nanos() as u64, Ordering::Relaxed);
    }
}

/// How eagerly a thread waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitPolicy {
    /// Every rank has a CPU.
    Spin,
    /// Ranks share CPUs, so spinning would only keep the awaited one from running.
    Yield,
    Background,
}

impl WaitPolicy {
    /// How often a small call looks for a peer's message before it takes the general path.
    #[inline(always)]
    pub fn first_spins(self) -> u32 {
        if self == Self::Spin { 1024 } else { 0 }
    }
}

/// What a waiting thread is to do next.
pub enum Pause {
    /// Poll again.
    Over,
    /// Yield its CPU, after having waited for this span of the monotonic clock.
    Yield(Range<u64>),
    Sleep,
}

/// One wait.
pub struct Backoff {
    wait_policy: WaitPolicy,
    spins: u32,
    since: Option<u64>,
    /// How long the thread stays awake.
    patience: Duration,
    /// A peer wants this thread's CPU, so the thread yields without spinning first.
    pub shares_cpu: bool,
}

impl Backoff {
    pub fn new(wait_policy: WaitPolicy) -> Self {
        Self::within(wait_policy, if wait_policy == WaitPolicy::Background { AWAKE_IN_BACKGROUND } else { AWAKE })
    }

    pub fn within(wait_policy: WaitPolicy, patience: Duration) -> Self {
        Self { wait_policy, spins: 0, since: None, patience, shares_cpu: false }
    }

    #[inline(always)]
    fn may_spin(&self) -> bool {
        self.wait_policy == WaitPolicy::Spin && !self.shares_cpu
    }

    /// Starts over, after progress.
    #[inline(always)]
    pub fn renew(&mut self) {
        self.spins = 0;
        self.since = None;
    }

    /// Spins for a moment, or says what else the thread should do.
    ///
    /// It calls `not_short` once the wait is not short. That says whether a peer wants this thread's CPU.
    #[inline(always)]
    pub fn pause(&mut self, not_short: impl FnOnce() -> bool) -> Pause {
        if self.may_spin() && self.spins < SPINS {
            self.spins += 1;
            std::hint::spin_loop();
            return Pause::Over;
        }
        let now = now();
        let since = *self.since.get_or_insert_with(|| {
            self.shares_cpu = not_short();
            now
        });
        let waited = Duration::from_nanos(now - since);
        if waited > self.patience {
            return Pause::Sleep;
        }
        if self.may_spin() && waited < SPINNING {
            self.spins = 0;
            return Pause::Over;
        }
        Pause::Yield(since..now)
    }
}
