//! Finds the fastest way to copy by trying each on the program's own calls.
//!
//! No one method wins on every machine, and a virtual machine's cores may move apart at any time. So for each
//! collective and size class the ranks now and then run a few calls with each method. A call's time is from the last
//! rank's entry to the last rank's exit, which leaves out the wait for late ranks. The ranks of a host share their
//! clock readings, and so make the same choice. When a trial runs depends only on what calls were
//! made, which is the same everywhere.
//!
//! A long message is timed by its receiver alone, which tells the sender the method when it accepts the message.

use rustix::time::ClockId;
use tutti_plan::Collective;
use tutti_sys::clock::nanoseconds;
use tutti_transport::shm::arena::SLOT_BYTES;
use tutti_transport::shm::link::CELLS;

use super::context::CopyMethod;

/// The most readings of one trial.
pub const MOST_READINGS: usize = 120;
/// Smaller calls always use `Cached`.
const LEAST_BYTES: usize = 4 << 10;
/// In this order, so that a class that is called only once or twice gets the method that is never far from the best.
pub const METHODS: [CopyMethod; 4] =
    [CopyMethod::Cached, CopyMethod::Returned, CopyMethod::Direct, CopyMethod::Streamed];
/// The least and the most timed calls of each method.
const COUNTED: std::ops::RangeInclusive<usize> = 2..=7;
/// Small calls get more of them, about this many bytes' worth, since their times scatter more.
const COUNTED_BYTES: usize = 4 << 20;
/// From here on an output may not fit the cache, so each method is tried a second time and streams it. Such calls are
/// long enough that one timed call of each will do.
const STREAMED_OUTPUT_BYTES: usize = 4 << 20;
/// The calls between trials, in lengths of a trial. It doubles after each.
const REST: std::ops::RangeInclusive<usize> = 16..=256;

const _: () = assert!(2 * METHODS.len() * (CELLS + *COUNTED.end()) <= MOST_READINGS);

/// The trials of one collective at sizes within a factor of two.
pub struct Trial {
    pub collective: Collective,
    pub class: u32,
    /// Ranks share CPUs. What an early rank does then keeps the late ones from running, so a call's time is from the
    /// first rank's entry.
    pub is_crowded: bool,
    /// The method, and whether to stream the output.
    pub best: (CopyMethod, bool),
    /// The calls of each method, of which the first `warming` are not timed. What a slot costs depends on the method
    /// that used it last, so a method first uses each of a link's slots once.
    samples: usize,
    warming: usize,
    rest: usize,
    /// Calls until the next trial.
    resting: usize,
    /// Entry and exit times of the calls of the trial under way.
    readings: Vec<u64>,
}

fn now() -> u64 {
    nanoseconds(ClockId::Monotonic)
}

impl Trial {
    /// The class of a call of `bytes`, if such calls are worth trying.
    pub fn class_of(bytes: usize) -> Option<u32> {
        (bytes >= LEAST_BYTES).then(|| bytes.ilog2())
    }

    pub fn new(collective: Collective, class: u32) -> Self {
        let warming = ((CELLS * SLOT_BYTES) >> class).clamp(1, CELLS);
        let counted = (COUNTED_BYTES >> class).clamp(*COUNTED.start(), *COUNTED.end());
        let samples = warming + if Self::tries_streaming(class) { 1 } else { counted };
        let best = (METHODS[0], false);
        Self { collective, class, is_crowded: false, best, samples, warming, rest: 0, resting: 0, readings: Vec::new() }
    }

    /// The method for the call that starts now, and whether it streams its output.
    #[inline]
    pub fn enter(&mut self) -> (CopyMethod, bool) {
        if self.resting > 0 {
            self.resting -= 1;
            return self.best;
        }
        let call = self.readings.len() / 2;
        self.readings.push(self.coded_entry(now()));
        Self::variant(call / self.samples)
    }

    /// Ranks keep the greatest of each reading. Of complemented times, that is the earliest.
    fn coded_entry(&self, time: u64) -> u64 {
        if self.is_crowded { !time } else { time }
    }

    /// All calls that stream come last. Streaming pays only once the output has left the cache.
    fn variant(number: usize) -> (CopyMethod, bool) {
        (METHODS[number % METHODS.len()], number >= METHODS.len())
    }

    /// How many calls a trial takes.
    pub fn calls(&self) -> usize {
        self.samples * METHODS.len() * if Self::tries_streaming(self.class) { 2 } else { 1 }
    }

    /// If `is_held`, suspends trials and keeps the current method. Otherwise the next call starts a trial.
    pub fn hold(&mut self, is_held: bool) {
        self.resting = if is_held { usize::MAX } else { 0 };
        self.readings.clear();
    }

    fn tries_streaming(class: u32) -> bool {
        1 << class >= STREAMED_OUTPUT_BYTES
    }

    /// Ends the call. After a trial's last, returns the readings.
    #[inline]
    pub fn exit(&mut self) -> Option<Vec<u64>> {
        if self.readings.len().is_multiple_of(2) {
            return None;
        }
        self.readings.push(now());
        if self.readings.len() < 2 * self.calls() {
            return None;
        }
        self.rest = (self.rest * 2).clamp(*REST.start(), *REST.end());
        self.resting = self.rest * self.calls();
        Some(std::mem::take(&mut self.readings))
    }

    /// Picks the fastest method. Each of `readings` is the greatest among the host's ranks. Returns each variant's time
    /// in nanoseconds.
    pub fn conclude(&mut self, readings: &[u64]) -> Vec<((CopyMethod, bool), u64)> {
        let times = readings.as_chunks().0.iter().map(|[entry, exit]| exit.saturating_sub(self.coded_entry(*entry)));
        let mut times = Vec::from_iter(times);
        let score = |(number, times): (usize, &mut [u64])| {
            let counted = &mut times[self.warming..];
            (Self::variant(number), *counted.select_nth_unstable((counted.len() - 1) / 2).1)
        };
        let scores = Vec::from_iter(times.chunks_mut(self.samples).enumerate().map(score));
        self.best = scores.iter().min_by_key(|(_, time)| time).map_or(self.best, |&(variant, _)| variant);
        scores
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs calls that take `cost(method)` until a trial ends, and returns how many there were.
    fn run_until_verdict(trial: &mut Trial, cost: fn((CopyMethod, bool)) -> u64) -> usize {
        let mut methods = Vec::new();
        loop {
            methods.push(trial.enter());
            if let Some(mut readings) = trial.exit() {
                let tried = &methods[methods.len() - readings.len() / 2..];
                for (pair, &method) in readings.as_chunks_mut().0.iter_mut().zip(tried) {
                    *pair = [1000, 1000 + cost(method)];
                }
                trial.conclude(&readings);
                return methods.len();
            }
        }
    }

    #[test]
    fn follows_the_fastest_method_and_tries_less_and_less_often() {
        let mut trial = Trial::new(Collective::Allreduce, 24);
        let streaming_wins =
            |(method, streams)| u64::from(streams) + if method == CopyMethod::Streamed { 5 } else { 9 };
        let calls = [(); 3].map(|()| run_until_verdict(&mut trial, streaming_wins));
        assert_eq!((trial.best, calls), ((CopyMethod::Streamed, false), [16, 17 * 16, 33 * 16]));
        run_until_verdict(&mut trial, |(method, streams)| {
            u64::from(!streams) + if method == CopyMethod::Direct { 5 } else { 9 }
        });
        assert_eq!((trial.enter(), trial.rest), ((CopyMethod::Direct, true), 128));
    }

    #[test]
    fn a_gain_that_shows_only_when_a_slot_comes_round_again_goes_to_the_method_that_made_it() {
        let mut trial = Trial::new(Collective::Broadcast, 15);
        let mut slots = [CopyMethod::Cached; CELLS];
        let mut readings = Vec::new();
        for call in 0..trial.calls() {
            let last_user = std::mem::replace(&mut slots[call % CELLS], trial.enter().0);
            readings.extend([0, if last_user == CopyMethod::Returned { 1 } else { 2 }]);
            trial.exit();
        }
        trial.conclude(&readings);
        assert_eq!(trial.best.0, CopyMethod::Returned);
    }
}
