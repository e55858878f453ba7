//! A stretch of time in which none of a rank's work moves, and its entries in the [ledgers](crate::health::ledger).
//!
//! In a collective, the rank stays excused from its first stall to the end. Its work there is the algorithm's, and would
//! make a host's leader look slow.

use std::ops::Range;

use tutti_plan::Rank;
use tutti_sys::clock::{Stopwatch, now};

use crate::group::Group;
use crate::health::call_kind::WaitingCall;
use crate::health::call_log::Side;
use crate::health::status_block::HasStatusBlock;

/// A stall of fewer nanoseconds is a part of any call. It is also how often a waiting rank looks whom it waits for.
const SHORTEST: u64 = 100_000;
/// After how many nanoseconds a stall that goes on is entered.
const ENTRY_TIME: u64 = 20_000_000;

/// The ranks that hold up a wait, each with the call that it holds up.
pub type Blockers = Vec<(Rank, WaitingCall)>;

/// All times are by [`now`].
pub struct Stall {
    /// The time up to which this rank has been excused, and its place among the waits in its ledger.
    excused: u64,
    place: Option<usize>,
    /// In order, each with the time up to which it has been charged. It is empty while a collective moves again.
    blockers: Vec<((Rank, WaitingCall), u64)>,
    /// The number of the collective, if it is in one.
    collective: Option<u64>,
    /// When the blockers were last looked for.
    looked: u64,
}

impl Stall {
    /// For a rank that has `waited` that long because of these `blockers`.
    pub fn begin(group: &Group, waited: Range<u64>, blockers: Blockers) -> Self {
        let place = group.ledger().begin_wait(waited.start);
        let mut this =
            Self { excused: waited.start, place, blockers: Vec::new(), collective: None, looked: waited.start };
        this.renew(group, waited, blockers);
        this
    }

    pub fn is_blocked(&self) -> bool {
        !self.blockers.is_empty()
    }

    /// Whether it is time for [`Self::renew`].
    pub fn is_due(&self, now: u64) -> bool {
        !self.is_blocked() || now >= self.looked + SHORTEST
    }

    /// Says that the rank has `waited` that long, and is now held up by these `blockers`.
    pub fn renew(&mut self, group: &Group, waited: Range<u64>, mut blockers: Blockers) {
        let now = waited.end;
        blockers.retain(|&(rank, _)| rank != group.rank && rank < group.size);
        blockers.sort_unstable();
        blockers.dedup();
        self.collective = blockers.iter().find_map(|(_, call)| call.sequence).or(self.collective);
        let start = if self.is_blocked() { now } else { waited.start.max(self.looked) };
        let mut current = Vec::from_iter(blockers.into_iter().map(|blocker| (blocker, start)));
        for &(blocker, since) in &self.blockers {
            match current.binary_search_by_key(&blocker, |&(blocker, _)| blocker) {
                Ok(at) if now < since + ENTRY_TIME => current[at].1 = since,
                _ => self.charge(group, blocker, since, now),
            }
        }
        self.blockers = current;
        if now >= self.excused + ENTRY_TIME {
            let place = group.ledger().begin_wait(now);
            self.excuse(group, now);
            (self.excused, self.place) = (now, place);
        }
        self.looked = now;
    }

    pub fn end(self, group: &Group) {
        let now = now();
        let finished = group.status_block().call_log(Side::Host).finished();
        if self.collective == Some(finished) {
            group.ledger().note_ending(group.status_block().key_of(finished), now);
        }
        self.blockers.iter().for_each(|&(blocker, since)| self.charge(group, blocker, since, now));
        self.excuse(group, now);
    }

    /// The time from `start` to `now`, if it is long enough to count.
    fn span(&self, start: u64, now: u64) -> Option<Range<u64>> {
        // After a longer gap, the process was stopped or the program had ceased to wait.
        let is_unbroken = now.saturating_sub(self.looked) < Stopwatch::LONGEST_GAP.as_nanos() as u64;
        let end = if is_unbroken { now } else { self.looked };
        (end >= start + SHORTEST).then_some(start..end)
    }

    fn excuse(&self, group: &Group, now: u64) {
        self.span(self.excused, now).into_iter().for_each(|span| group.ledger().excuse(span));
        self.place.into_iter().for_each(|place| group.ledger().end_wait(place, self.excused));
    }

    fn charge(&self, group: &Group, (rank, call): (Rank, WaitingCall), since: u64, now: u64) {
        let Some(span) = self.span(since, now) else { return };
        match group.member(rank) {
            Some(member) => member.status_block().charge(&member.process.arena, call, span, now),
            None => group.remote().charge(rank, call, span),
        }
    }
}
