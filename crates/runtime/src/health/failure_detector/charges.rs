//! Carries [charges](crate::health::ledger) to the ranks on other hosts, in batches.
//!
//! Hosts have no common clock. A batch says when it was sent, and the receiver takes the least difference between that
//! and its own clock for their offset. That is wrong by the network's shortest delay.

use std::collections::HashMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use tutti_sys::rank::WorldRank;

use crate::health::call_kind::WaitingCall;

/// How many nanoseconds of charges make a batch.
const BATCH_TIME: u64 = 200_000_000;
/// Only the ranks with the longest charges get a batch, since each costs a connection.
const MOST_RECIPIENTS: usize = 4;
/// A batch with fewer nanoseconds of charges is not worth sending.
const LEAST_CHARGE: u64 = 500_000;
/// Two clocks drift apart by less than one part in this many.
const DRIFT: u64 = 10_000;

/// A span of time for which the sender waited for the receiver, by the sender's clock.
#[derive(Serialize, Deserialize)]
pub struct Charge {
    pub context_id: u64,
    pub call: WaitingCall,
    pub span: Range<u64>,
}

#[derive(Default)]
pub struct Charges {
    unsent: HashMap<WorldRank, Vec<Charge>>,
    /// When those are to be sent, once the detector's thread has seen them.
    due: Option<u64>,
    /// What to add to each sender's times, and when that was worked out.
    offsets: HashMap<WorldRank, (i128, u64)>,
}

impl Charges {
    pub fn add(&mut self, peer: WorldRank, charge: Charge) {
        self.unsent.entry(peer).or_default().push(charge);
    }

    /// Whether the thread must be woken, so that it sets its timer.
    pub fn need_timer(&self) -> bool {
        self.due.is_none() && !self.unsent.is_empty()
    }

    /// The batches to send `now`.
    pub fn take_due(&mut self, now: u64) -> Vec<(WorldRank, Vec<Charge>)> {
        if self.need_timer() {
            self.due = Some(now + BATCH_TIME);
        }
        if self.due.take_if(|due| *due <= now).is_none() {
            return Vec::new();
        }
        let total = |charges: &[Charge]| charges.iter().map(|it| it.span.end - it.span.start).sum::<u64>();
        let mut batches = Vec::from_iter(self.unsent.drain().filter(|(_, charges)| total(charges) >= LEAST_CHARGE));
        batches.sort_by_cached_key(|(_, charges)| std::cmp::Reverse(total(charges)));
        batches.truncate(MOST_RECIPIENTS);
        batches
    }

    /// When to call [`Self::take_due`] again.
    pub fn due(&self) -> Option<u64> {
        self.due
    }

    /// Takes note of a batch that `peer` has `sent` then, and returns what turns its times into this host's.
    pub fn clock_of(&mut self, peer: WorldRank, sent: u64, now: u64) -> impl Fn(u64) -> u64 + use<> {
        let seen = i128::from(now) - i128::from(sent);
        let known = self.offsets.get(&peer).map(|&(offset, at)| offset + i128::from((now - at) / DRIFT));
        let offset = known.map_or(seen, |known| known.min(seen));
        self.offsets.insert(peer, (offset, now));
        move |time| u64::try_from(i128::from(time) + offset).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_that_was_held_up_does_not_shift_its_charges() {
        const AHEAD: u64 = 86_400_000_000_000;
        let mut charges = Charges::default();
        let _ = charges.clock_of(WorldRank(1), AHEAD + 1_000_000_000, 1_000_020_000);
        let to_own = charges.clock_of(WorldRank(1), AHEAD + 1_200_000_000, 1_250_000_000);
        assert!(to_own(AHEAD + 1_100_000_000).abs_diff(1_100_000_000) < 50_000);
    }
}
