//! The time for which a rank has kept others waiting.
//!
//! A rank that waits *charges* that span of time to the ranks that it waits for directly. It also *excuses* itself for
//! the same span, in all its communicators. A charge counts only where it is neither excused nor charged already. So a
//! chain of waits is charged once, to the rank at its end, and nobody has to follow the chain.
//!
//! The ledger lies in the rank's arena, and its neighbours write to it. A rank that is late or stuck does nothing.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

/// Time is counted in ticks of 2^16 nanoseconds, and a word has a bit for each of 32 ticks.
const TICK_SHIFT: u32 = 16;
const TICKS_A_WORD: u64 = 32;
/// Enough for 4.3 s. A charge that comes later than that is lost.
const WORDS: u64 = 2048;
const REACH: u64 = (WORDS * TICKS_A_WORD) << TICK_SHIFT;

/// A wait that has not been renewed for this many nanoseconds is that of a stopped process, and excuses nothing.
const WAIT_EXPIRY: u64 = 300_000_000;

/// An ending's word has this many bits for its tick.
const ENDING_BITS: u32 = 44;

/// Over how many periods a rank is judged.
pub const PERIODS: usize = 8;
/// A period's word has its number above its nanoseconds.
const PERIOD_SHIFT: u32 = 40;

/// All times are nanoseconds on the host's monotonic clock.
#[repr(C, align(128))]
pub struct Ledger {
    /// For each wait under way, the time from which it has not been excused yet. The others are zero.
    waits: [AtomicU64; 6],
    opened: AtomicU64,
    /// What was charged in each of the latest periods.
    periods: [AtomicU64; 2 * PERIODS],
    /// The ticks at which collectives have ended, each below a part of its key.
    endings: [AtomicU64; 512],
    /// The ticks that are excused or charged. The upper half of a word says for which lap of the ring it stands.
    settled: [AtomicU64; WORDS as usize],
}

/// When a period ends, in seconds from the ledger's opening. Periods grow with the rank's age, up to a minute. So the
/// latest few hold several steps of any program that has made some dozens, and leave its start-up out.
fn end_of(period: u64) -> f64 {
    let growing = period.min(40);
    0.25 * (growing as f64 / 4.0).exp2() + 60.0 * (period - growing) as f64
}

fn period_at(seconds: f64) -> u64 {
    match (0..=40).find(|&period| seconds < end_of(period)) {
        Some(period) => period,
        None => 41 + ((seconds - end_of(40)) / 60.0) as u64,
    }
}

impl Ledger {
    /// Starts the periods, unless an earlier communicator has.
    pub fn open(&self, now: u64) {
        let _ = self.opened.compare_exchange(0, now, Ordering::Relaxed, Ordering::Relaxed);
    }

    /// For the owner: says that it has been waiting `since` then. Returns the wait's place, if there is room.
    pub fn begin_wait(&self, since: u64) -> Option<usize> {
        let take = |known: u64| (known + WAIT_EXPIRY < since).then_some(since);
        self.waits.iter().position(|wait| wait.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).is_ok())
    }

    /// For the owner: frees the place of the wait that began `since` then, unless that has expired and been taken.
    pub fn end_wait(&self, place: usize, since: u64) {
        let _ = self.waits[place].compare_exchange(since, 0, Ordering::Release, Ordering::Relaxed);
    }

    /// For the owner: says that it was waiting during `span`.
    pub fn excuse(&self, span: Range<u64>) {
        self.settle(span);
    }

    /// For the owner: says that it has ended the collective with that `key`.
    pub fn note_ending(&self, key: u64, now: u64) {
        self.ending(key).store(key >> ENDING_BITS << ENDING_BITS | now >> TICK_SHIFT, Ordering::Relaxed);
    }

    /// When the owner ended that collective, if it waited there and still remembers. A rank that waits for it beyond
    /// then lacks a CPU or is behind a slow link, which is not the owner's doing.
    pub fn ended(&self, key: u64) -> Option<u64> {
        let tick = self.ending(key).load(Ordering::Relaxed) ^ (key >> ENDING_BITS << ENDING_BITS);
        (tick >> ENDING_BITS == 0 && tick != 0).then_some(tick << TICK_SHIFT)
    }

    fn ending(&self, key: u64) -> &AtomicU64 {
        &self.endings[(key >> 32) as usize % self.endings.len()]
    }

    /// Says that another rank was waiting for the owner during `span`. Returns the nanoseconds that count.
    pub fn charge(&self, span: Range<u64>, now: u64) -> u64 {
        let waits = self.waits.iter().map(|wait| wait.load(Ordering::Acquire));
        let end = waits.filter(|&since| since + WAIT_EXPIRY > now).fold(span.end.min(now), u64::min);
        let charged = self.settle(span.start.max(now.saturating_sub(REACH))..end);
        if charged > 0 {
            let period = period_at(self.age(end));
            let start = period << PERIOD_SHIFT;
            let add =
                |word: u64| Some(if word >> PERIOD_SHIFT == start >> PERIOD_SHIFT { word } else { start } + charged);
            let _ = self.period(period).fetch_update(Ordering::Relaxed, Ordering::Relaxed, add);
        }
        charged
    }

    /// The share of each of the latest whole periods that was charged, the latest first.
    pub fn recent_shares(&self, now: u64) -> Vec<f32> {
        let share = |period: u64| {
            let charged = self.period(period).load(Ordering::Relaxed) ^ (period << PERIOD_SHIFT);
            let charged = if charged >> PERIOD_SHIFT == 0 { charged as f64 / 1e9 } else { 0.0 };
            (charged / (end_of(period) - end_of(period - 1))).min(1.0) as f32
        };
        (1..period_at(self.age(now))).rev().take(PERIODS).map(share).collect()
    }

    fn age(&self, at: u64) -> f64 {
        at.saturating_sub(self.opened.load(Ordering::Relaxed)) as f64 / 1e9
    }

    fn period(&self, period: u64) -> &AtomicU64 {
        &self.periods[period as usize % self.periods.len()]
    }

    /// Sets the bits of `span`, and returns the nanoseconds of those that were not set.
    fn settle(&self, span: Range<u64>) -> u64 {
        let mut tick = span.start >> TICK_SHIFT;
        let end = span.end >> TICK_SHIFT;
        let mut fresh = 0;
        while tick < end {
            let word = tick / TICKS_A_WORD;
            let next = end.min((word + 1) * TICKS_A_WORD);
            let bits = ((1u64 << (next - tick)) - 1) << (tick % TICKS_A_WORD);
            let lap = (word / WORDS) << TICKS_A_WORD;
            let of_this_lap = |old: u64| if old >> TICKS_A_WORD == lap >> TICKS_A_WORD { old } else { lap };
            let set = |old| Some(of_this_lap(old) | bits).filter(|&new| new != old);
            let old = self.settled[(word % WORDS) as usize].fetch_update(Ordering::Relaxed, Ordering::Relaxed, set);
            fresh += u64::from((bits & !of_this_lap(old.unwrap_or_else(|same| same))).count_ones());
            tick = next;
        }
        fresh << TICK_SHIFT
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    const START: u64 = 1 << 40;

    fn ledger() -> Box<Ledger> {
        // SAFETY: it holds only atomic integers.
        let ledger: Box<Ledger> = Box::new(unsafe { std::mem::zeroed() });
        ledger.open(START);
        ledger
    }

    fn ticks(span: Range<u64>) -> Range<u64> {
        START + (span.start << TICK_SHIFT)..START + (span.end << TICK_SHIFT)
    }

    #[test]
    fn a_tick_counts_once_and_never_if_it_is_excused() {
        let ledger = ledger();
        let mut random = fastrand::Rng::with_seed(7);
        let mut settled = HashSet::new();
        // Several laps of the ring.
        for now in (4000..300_000).step_by(150) {
            let start = now - random.u64(200..4000);
            let span = start..start + random.u64(0..200);
            let fresh = span.clone().filter(|&tick| settled.insert(tick)).count() as u64;
            if random.bool() {
                ledger.excuse(ticks(span));
            } else {
                assert_eq!(ledger.charge(ticks(span), ticks(0..now).end), fresh << TICK_SHIFT);
            }
        }
    }

    #[test]
    fn a_wait_under_way_excuses_its_rank_until_it_expires() {
        let ledger = ledger();
        ledger.begin_wait(ticks(0..30).end).unwrap();
        assert_eq!(ledger.charge(ticks(10..100), ticks(0..100).end), 20 << TICK_SHIFT);
        assert_eq!(ledger.charge(ticks(9000..9100), ticks(0..9100).end), 100 << TICK_SHIFT);
    }

    #[test]
    fn a_steady_delay_has_the_same_share_of_every_period_and_an_old_one_has_none() {
        let ledger = ledger();
        let at = |milliseconds: u64| START + milliseconds * 1_000_000;
        for step in (0..1_000_000).step_by(50) {
            ledger.charge(at(step)..at(step + 5), at(step + 5));
            if [20_000, 300_000, 999_000].contains(&step) {
                let shares = ledger.recent_shares(at(step));
                assert!(shares.len() == PERIODS && shares.iter().all(|it| (it - 0.1).abs() < 0.01), "{shares:?}");
            }
        }
        assert_eq!(ledger.recent_shares(at(2_000_000)), [0.0; PERIODS]);
    }
}
