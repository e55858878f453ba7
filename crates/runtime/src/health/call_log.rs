//! One sequence of a rank's collectives, and what the rank waits for, as others can read them.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use tutti_sys::clock::Moment;

use super::awaited::Awaited;
use crate::signature::Signature;

/// How many calls a call log remembers; the oldest may be in the midst of being replaced.
const HISTORY: u64 = 16;
/// The kind of a call that was never published.
const SKIPPED: u64 = Signature::NONE.kind;

/// A rank's calls on host memory and on device memory are numbered apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Host,
    Device,
}

/// Only one thread at a time writes it.
#[repr(C, align(128))]
pub struct CallLog {
    begun: AtomicU64,
    finished: AtomicU64,
    /// When a long collective last moved.
    pub moved: Moment,
    /// Renewed while the rank waits, so that one that waits can be told from one that has been stopped.
    pub looked: Moment,
    /// When that wait began.
    pub stalled: Moment,
    /// When a rank that it waits for last answered again after an outage.
    pub peer_returned: Moment,
    awaited: [AtomicU64; 10],
    calls: [[AtomicU64; 2]; HISTORY as usize],
}

impl CallLog {
    /// Publishes collective number `sequence`, counted from one, which follows the last one published.
    #[inline(always)]
    pub fn begin(&self, sequence: u64, call: Signature) {
        // Pairs with the fence in `call`: who sees these words also sees the number that preceded them.
        fence(Ordering::Release);
        let words = &self.calls[(sequence % HISTORY) as usize];
        words[0].store(call.kind, Ordering::Relaxed);
        words[1].store(call.count, Ordering::Relaxed);
        self.begun.store(sequence, Ordering::Release);
    }

    /// Like `begin`, for any later number.
    pub fn skip_to(&self, sequence: u64, call: Signature) {
        let skipped = (self.begun() + 1).max(sequence.saturating_sub(HISTORY))..sequence;
        // One word each, so that a reader sees the old call whole or sees none.
        skipped.for_each(|at| self.calls[(at % HISTORY) as usize][0].store(SKIPPED, Ordering::Relaxed));
        self.begun.store(sequence - 1, Ordering::Release);
        self.begin(sequence, call);
    }

    #[inline(always)]
    pub fn finish(&self, sequence: u64) {
        self.finished.store(sequence, Ordering::Release);
    }

    /// The number of the latest collective that the rank began; zero before its first.
    pub fn begun(&self) -> u64 {
        self.begun.load(Ordering::Acquire)
    }

    pub fn finished(&self) -> u64 {
        self.finished.load(Ordering::Acquire)
    }

    /// Collective number `sequence`, if the rank has begun it and still remembers.
    pub fn call(&self, sequence: u64) -> Option<Signature> {
        if sequence == 0 || self.begun() < sequence {
            return None;
        }
        let [kind, count] = self.calls[(sequence % HISTORY) as usize].each_ref().map(|at| at.load(Ordering::Relaxed));
        fence(Ordering::Acquire);
        let is_whole = self.begun().wrapping_sub(sequence) < HISTORY - 1;
        (is_whole && kind != SKIPPED).then_some(Signature { kind, count })
    }

    pub fn latest(&self) -> Option<(u64, Signature)> {
        let sequence = self.begun();
        Some((sequence, self.call(sequence)?))
    }

    /// The calls that it remembers, oldest first.
    pub fn calls(&self) -> impl Iterator<Item = (u64, Signature)> {
        let latest = self.begun();
        (latest.saturating_sub(HISTORY - 2)..=latest).filter_map(|sequence| Some((sequence, self.call(sequence)?)))
    }

    /// Says that the rank is waiting, and for as much of `awaited` as fits.
    pub fn wait_for(&self, awaited: &[Awaited]) {
        for (at, word) in self.awaited.iter().enumerate() {
            word.store(awaited.get(at).map_or(0, |it| it.pack()), Ordering::Relaxed);
        }
        self.looked.mark();
    }

    pub fn awaited(&self) -> impl Iterator<Item = Awaited> {
        self.awaited.iter().map_while(|word| Awaited::unpack(word.load(Ordering::Relaxed)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skipped_and_forgotten_calls_are_unknown_on_both_sides_of_two_to_the_thirty_two() {
        // SAFETY: it holds only atomic integers.
        let call_log: CallLog = unsafe { std::mem::zeroed() };
        let call = |count| Signature { kind: 0, count };
        let numbers = [1, 2, (1 << 31) - 1, (1 << 32) - 20, (1 << 32) - 3, (1 << 32) - 1, 1 << 32, (1 << 32) + 4];
        numbers.into_iter().for_each(|sequence| call_log.skip_to(sequence, call(sequence)));
        assert!(call_log.calls().eq(numbers[4..].iter().map(|&sequence| (sequence, call(sequence)))));
    }
}
