//! Sets of ranks, held as ranges so that "all but a few" takes a few bytes.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tutti_sys::rank::Rank;

/// A set of ranks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankSet {
    /// The first rank of each range and then the one past its end, all rising.
    bounds: Vec<Rank>,
}

impl RankSet {
    /// The ranks below `size`.
    pub fn all(size: u32) -> Self {
        Self { bounds: if size == 0 { Vec::new() } else { vec![0, size] } }
    }

    /// Whether it has `rank`.
    pub fn contains(&self, rank: Rank) -> bool {
        self.bounds.partition_point(|&bound| bound <= rank) % 2 == 1
    }

    /// Whether it has no rank.
    pub fn is_empty(&self) -> bool {
        self.bounds.is_empty()
    }

    /// How many ranks it has.
    pub fn len(&self) -> usize {
        self.ranges().map(|range| range.len()).sum()
    }

    /// Its lowest rank.
    pub fn first(&self) -> Option<Rank> {
        self.bounds.first().copied()
    }

    /// Its ranks, in order.
    pub fn iter(&self) -> impl Iterator<Item = Rank> {
        self.ranges().flatten()
    }

    fn ranges(&self) -> impl Iterator<Item = Range<Rank>> {
        self.bounds.as_chunks().0.iter().map(|&[start, end]| start..end)
    }

    /// Adds `rank`.
    pub fn insert(&mut self, rank: Rank) {
        match self.bounds.last_mut() {
            Some(end) if *end == rank => *end += 1,
            Some(end) if *end > rank => {
                if !self.contains(rank) {
                    *self = self.union(&Self { bounds: vec![rank, rank + 1] });
                }
            }
            _ => self.bounds.extend([rank, rank + 1]),
        }
    }

    /// Adds the ranks of `other`.
    pub fn add(&mut self, other: &Self) {
        match (self.bounds.last(), other.bounds.first()) {
            (_, None) => {}
            (Some(end), Some(start)) if end > start => *self = self.union(other),
            (end, start) => {
                let is_adjacent = end == start;
                self.bounds.truncate(self.bounds.len() - usize::from(is_adjacent));
                self.bounds.extend(&other.bounds[usize::from(is_adjacent)..]);
            }
        }
    }

    /// The ranks that are in either.
    pub fn union(&self, other: &Self) -> Self {
        self.combine(other, |here, there| here || there)
    }

    /// The ranks that are in both.
    pub fn intersection(&self, other: &Self) -> Self {
        self.combine(other, |here, there| here && there)
    }

    /// Its ranks that are not in `other`.
    pub fn without(&self, other: &Self) -> Self {
        self.combine(other, |here, there| here && !there)
    }

    /// The ranks that `keeps` accepts, given whether each of the two sets has them.
    fn combine(&self, other: &Self, keeps: fn(bool, bool) -> bool) -> Self {
        let mut bounds = Vec::with_capacity(self.bounds.len() + other.bounds.len());
        // How many bounds of each set have been passed. An odd number means being inside a range.
        let mut here = 0;
        let mut there = 0;
        while let Some(&next) = self.bounds.get(here).into_iter().chain(other.bounds.get(there)).min() {
            here += usize::from(self.bounds.get(here) == Some(&next));
            there += usize::from(other.bounds.get(there) == Some(&next));
            if keeps(here % 2 == 1, there % 2 == 1) != (bounds.len() % 2 == 1) {
                bounds.push(next);
            }
        }
        Self { bounds }
    }
}

impl FromIterator<Rank> for RankSet {
    fn from_iter<I: IntoIterator<Item = Rank>>(ranks: I) -> Self {
        let mut ranks = Vec::from_iter(ranks);
        ranks.sort_unstable();
        ranks.dedup();
        let mut set = Self::default();
        for rank in ranks {
            set.insert(rank);
        }
        set
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let [one, other] = [(); 2].map(|()| BTreeSet::from_iter((0..random.u32(0..20)).map(|_| random.u32(0..16))));
            let [ours, theirs] = [&one, &other].map(|set| RankSet::from_iter(set.iter().copied()));
            assert_eq!(ours.union(&theirs), one.union(&other).copied().collect());
            assert_eq!(ours.intersection(&theirs), one.intersection(&other).copied().collect());
            assert_eq!(ours.without(&theirs), one.difference(&other).copied().collect());
            assert!(ours.iter().eq(one.iter().copied()) && ours.len() == one.len());
            assert!((0..17).all(|rank| ours.contains(rank) == one.contains(&rank)));
            let mut grown = ours.clone();
            other.iter().rev().for_each(|&rank| grown.insert(rank));
            assert_eq!(grown, ours.union(&theirs));
            let mut added = ours.clone();
            added.add(&theirs);
            assert_eq!(added, grown);
        }
    }
}
