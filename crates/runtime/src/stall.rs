//! A stretch of time in which none of a rank's work moves, and its entries in the [ledgers](crate::health::ledger).

use std::ops::Range;

use tutti_plan::Rank;
use tutti_sys::clock::{Stopwatch, now};

use crate::group::Group;
use crate::health::call_kind::CallKind;
use crate::health::status_block::HasStatusBlock;

/// A stall of fewer nanoseconds is a part of any call. It is also how often a waiting rank looks whom it waits for.
const SHORTEST: u64 = 100_000;
/// After how many nanoseconds a stall that goes on is entered.
const ENTRY_TIME: u64 = 20_000_000;

/// The ranks that hold up a wait, each with the call that it holds up.
pub type Blockers = Vec<(Rank, CallKind)>;

pub struct Stall {
    /// The time up to which it has been entered.
    entered: u64,
    /// When the blockers were last looked for.
    looked: u64,
    blockers: Blockers,
    /// Its place among the waits in this rank's ledger.
    place: Option<usize>,
}

impl Stall {
    /// For a rank that has been waiting for `waited`, by [`now`].
    pub fn begin(group: &Group, waited: Range<u64>, blockers: Blockers) -> Self {
        Self { entered: waited.start, looked: waited.end, blockers, place: group.ledger().begin_wait(waited.start) }
    }

    /// Whether it is time for [`Self::renew`].
    pub fn is_due(&self, now: u64) -> bool {
        now >= self.looked + SHORTEST
    }

    /// Says that the stall goes on, from `now` because of these `blockers`.
    pub fn renew(&mut self, group: &Group, now: u64, blockers: Blockers) {
        if blockers != self.blockers || now >= self.entered + ENTRY_TIME {
            let place = group.ledger().begin_wait(now);
            self.enter(group, now);
            *self = Self { entered: now, looked: now, blockers, place };
        }
        self.looked = now;
    }

    pub fn end(self, group: &Group) {
        self.enter(group, now());
    }

    fn enter(&self, group: &Group, now: u64) {
        // After a longer gap, the process was stopped or the program had ceased to wait.
        let is_unbroken = now.saturating_sub(self.looked) < Stopwatch::LONGEST_GAP.as_nanos() as u64;
        let span = self.entered..if is_unbroken { now } else { self.looked };
        if span.end >= span.start + SHORTEST {
            group.ledger().excuse(span.clone());
            for &(rank, kind) in self.blockers.iter().filter(|&&(rank, _)| rank != group.rank && rank < group.size) {
                match group.member(rank) {
                    Some(member) => member.status_block().charge(&member.process.arena, kind, span.clone(), now),
                    None => group.remote().charge(rank, kind, span.clone()),
                }
            }
        }
        self.place.into_iter().for_each(|place| group.ledger().end_wait(place, self.entered));
    }
}
