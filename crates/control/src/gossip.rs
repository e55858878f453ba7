//! Passes news on until all members of a ring have it.
//!
//! Each member that learns something tells three others. Members `2r` and `2r + 1` make it fast: all hear within a
//! logarithmic number of steps. The next member of the ring makes it sure: it is told until it answers, and so are
//! those after it for as long as it does not.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tutti_sys::rank::{Rank, RankMap, WorldRank};

use crate::Time;
use crate::facts::Facts;

/// Up to this many members, each tells all.
const SMALL_RING: u32 = 4;
/// How long the next members get to answer before those after them are told too.
const PATIENCE: Duration = Duration::from_millis(200);
/// The longest pause before members that have not answered are told again.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// The most members that are told at once in place of one that does not answer.
const WIDEST: usize = 8;

/// One member's part in spreading a list of items that only grows.
pub struct Gossip {
    ring: RankMap,
    own: Rank,
    /// How many items are being spread.
    items: usize,
    /// How many each member has acknowledged.
    acknowledged: BTreeMap<WorldRank, usize>,
    /// The members that have answered that they pass nothing on.
    outsiders: BTreeSet<WorldRank>,
    /// How far round the ring the members have been told, how many to tell next, and when.
    distance: u32,
    width: usize,
    due: Option<Time>,
    pause: Duration,
}

impl Gossip {
    pub fn new(ring: RankMap, own: Rank) -> Self {
        Self {
            ring,
            own,
            items: 0,
            acknowledged: BTreeMap::new(),
            outsiders: BTreeSet::new(),
            distance: 0,
            width: 1,
            due: None,
            pause: PATIENCE,
        }
    }

    /// How many items `member` is known to have.
    pub fn known_to(&self, member: WorldRank) -> usize {
        self.acknowledged.get(&member).copied().unwrap_or(0)
    }

    pub fn acknowledge(&mut self, member: WorldRank, items: usize) {
        self.acknowledged.insert(member, items.max(self.known_to(member)));
    }

    /// Takes note that `member` will never pass anything on.
    pub fn skip(&mut self, member: WorldRank, now: Time) {
        self.outsiders.insert(member);
        self.hurry(member, now);
    }

    /// Goes on to the next members at once, if `member` is the last that was told and cannot be reached.
    pub fn hurry(&mut self, member: WorldRank, now: Time) {
        if self.due.is_some() && self.pause == PATIENCE && self.member(self.distance) == member {
            self.due = Some(now);
        }
    }

    /// Whether some member further round the ring has all items, or there is none to tell.
    pub fn is_handed_on(&self) -> bool {
        self.due.is_none() || self.distance == 0 || (1..=self.distance).any(|it| self.has_all(self.member(it)))
    }

    fn member(&self, distance: u32) -> WorldRank {
        self.ring.world_rank((self.own + distance) % self.ring.size)
    }

    fn has_all(&self, member: WorldRank) -> bool {
        self.known_to(member) == self.items
    }

    /// The distances from `first` on at which there may be a member that passes news on.
    fn present_from(&self, first: u32, facts: &Facts) -> impl Iterator<Item = u32> {
        let is_present = |member| !facts.is_gone(member) && !self.outsiders.contains(&member);
        (first..self.ring.size).filter(move |&distance| is_present(self.member(distance)))
    }

    /// The members to tell now that there are so many `items`, and when to be called again.
    pub fn tick(&mut self, items: usize, now: Time, facts: &Facts) -> (Vec<WorldRank>, Option<Time>) {
        let size = self.ring.size;
        let mut told = Vec::new();
        if items > self.items {
            self.items = items;
            self.distance = 0;
            self.width = 1;
            self.due = Some(now);
            self.pause = PATIENCE;
            let shortcuts = if size <= SMALL_RING { vec![2, 3] } else { vec![self.own, (self.own + 1) % size] };
            told.extend(shortcuts.into_iter().filter_map(|distance| self.present_from(distance.max(1), facts).next()));
        }
        if self.present_from(1, facts).next().is_none_or(|next| self.has_all(self.member(next))) {
            // If that member goes before it has passed the items on, its successor is told.
            self.due = None;
        } else if self.due.is_none_or(|due| due <= now) {
            told.extend(self.next_in_ring(now, facts));
        }
        told.sort_unstable();
        told.dedup();
        let members = told.into_iter().map(|distance| self.member(distance)).filter(|&member| !self.has_all(member));
        (members.collect(), self.due)
    }

    /// The distances of the next few members that come before the first that has answered.
    fn next_in_ring(&mut self, now: Time, facts: &Facts) -> Vec<u32> {
        let is_covered =
            self.present_from(1, facts).take_while(|&it| it <= self.distance).any(|it| self.has_all(self.member(it)));
        let lacking = |first| self.present_from(first, facts).take_while(|&it| !self.has_all(self.member(it)));
        let mut next = Vec::from_iter(lacking(self.distance + 1).take(self.width));
        if next.is_empty() || is_covered {
            next = Vec::from_iter(lacking(1).take(self.width));
            self.pause = LONGEST_PAUSE.min(2 * self.pause);
        }
        self.distance = next.last().copied().unwrap_or(0);
        self.width = WIDEST.min(2 * self.width);
        self.due = Some(now + self.pause);
        next
    }
}
