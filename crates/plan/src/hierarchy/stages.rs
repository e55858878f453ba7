//! Which flat collectives make up a hierarchical one.

use std::fmt;

use crate::Collective::{self, *};
use crate::layout::Tree;
use crate::{ALGORITHMS, Algorithm, Query};

/// Which ranks of a group communicate with the other groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// One rank, for the whole buffer. It takes the fewest messages.
    Leaders,
    /// As many ranks as the smallest group has, each for a share of the buffer. They divide the work.
    Columns,
}

/// One flat collective that the teams of one level run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stage {
    /// What each team computes.
    pub collective: Collective,
    /// The level of the [layout](crate::Layout), zero being between hosts.
    pub level: usize,
    /// The ranks in the largest team.
    pub ranks: u32,
    pub(super) tier: usize,
    /// The largest team's buffer as a fraction of the call's, taking all its blocks to be as long as its longest.
    pub(super) share: (u64, u64),
}

impl Shape {
    /// The shapes that `collective` can take; none for alltoallv, where no rank knows what it would have to forward.
    pub fn of(collective: Collective) -> &'static [Self] {
        match collective.uniform() {
            _ if collective == Alltoallv => &[],
            Allreduce | Reduce | Broadcast | Allgather | ReduceScatter => &[Self::Leaders, Self::Columns],
            Alltoall => &[Self::Columns],
            _ => &[Self::Leaders],
        }
    }

    /// What an inner level does on the way up, and on the way down.
    pub(super) fn inner(self, collective: Collective) -> [Option<Collective>; 2] {
        let columns = self == Self::Columns;
        let (fold, spread) = if columns { (ReduceScatter, Allgather) } else { (Reduce, Broadcast) };
        match collective.uniform() {
            Reduce => [Some(fold), columns.then_some(Gather)],
            Broadcast => [columns.then_some(Scatter), Some(spread)],
            Allgather => [Some(Gather), Some(spread)],
            ReduceScatter => [Some(fold), Some(Scatter)],
            Gather => [Some(Gather), None],
            Scatter => [None, Some(Scatter)],
            Alltoall => [Some(Alltoall); 2],
            Scan | ExclusiveScan => [Some(collective), Some(Broadcast)],
            _ => [Some(fold), Some(spread)],
        }
    }
}

impl Stage {
    /// What its largest team does in `call`.
    pub fn query(&self, call: &Query) -> Query {
        let (parts, of) = self.share;
        let bytes = (u128::from(call.bytes) * u128::from(parts)).div_ceil(of.into()).try_into().unwrap_or(u64::MAX);
        let bytes = if call.collective == Barrier { 0 } else { bytes };
        let widening = if self.collective.reduces() { call.widening } else { 1 };
        Query { collective: self.collective, ranks: self.ranks, bytes, widening }
    }

    /// The algorithms that can run it.
    pub fn algorithms(&self) -> impl Iterator<Item = &'static Algorithm> + use<> {
        let collective = self.collective;
        ALGORITHMS.iter().filter(move |algorithm| algorithm.runs_stage(collective))
    }
}

impl Algorithm {
    pub(super) fn runs_stage(&self, collective: Collective) -> bool {
        // What two hosts exchange depends on both their sizes, so it cannot be passed on through a third.
        let relays = collective == Alltoall && self.traits().relays_pairs;
        self.is_built_in() && self.supports(collective) && !relays && !self.traits().is_only_for_order
    }

    /// Whether it can run a stage of `collective` at `level` of a layout.
    pub fn serves(&self, collective: Collective, level: usize) -> bool {
        let inner = Shape::of(collective).iter().flat_map(|shape| shape.inner(collective));
        if level == 0 { self.runs_stage(collective) } else { inner.flatten().any(|stage| self.runs_stage(stage)) }
    }
}

/// The stages in order. The tree has two tiers or more.
pub(super) fn list(collective: Collective, tree: &Tree, shape: Shape) -> Vec<Stage> {
    let whole = collective.uniform();
    let ranks = u64::from(tree.ranks());
    let last = tree.tiers.len() - 1;
    let stage = |collective, tier: usize, ranks, share| {
        let level = tree.tiers[tier].level;
        Stage { collective, level, ranks, tier, share }
    };
    if whole == Alltoall {
        let local = tree.tiers[1].largest;
        let relay = stage(Alltoall, 1, local, (1, 1));
        // A host's ranks share out the other hosts.
        let across = stage(Alltoall, 0, (tree.tiers[0].most - 1).div_ceil(local) + 1, (1, 1));
        return vec![relay, stage(Alltoall, 1, local, (local.into(), ranks)), across, relay];
    }
    let fans = if shape == Shape::Columns { &tree.columns.fans } else { &tree.plain.fans };
    // How many ways the tiers below have split the buffer.
    let split = |tier: usize| fans[tier + 1..].iter().map(|&fan| u64::from(fan)).product::<u64>();
    let inner = |collective: Option<Collective>, tier: usize| {
        let most = tree.tiers[tier].most;
        let fan = fans[tier];
        match collective? {
            moving @ (Gather | Scatter) if whole.has_blocks() => {
                let share = (tree.tiers[tier].largest.into(), ranks * split(tier - 1));
                (most > fan).then(|| stage(moving, tier, most.div_ceil(fan), share))
            }
            Gather | Scatter if fan == 1 => None,
            Scan if tier < last => Some(stage(ExclusiveScan, tier, most, (1, 1))),
            other if other.has_blocks() => Some(stage(other, tier, most, (most.into(), split(tier - 1)))),
            other => Some(stage(other, tier, most, (1, 1))),
        }
    };
    let [up, down] = shape.inner(collective);
    let top = stage(if whole == Scan { ExclusiveScan } else { whole }, 0, tree.tiers[0].most, (1, split(0)));
    let rising = (1..=last).rev().filter_map(|tier| inner(up, tier));
    rising.chain([top]).chain((1..=last).filter_map(|tier| inner(down, tier))).collect()
}

impl fmt::Display for Shape {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(if *self == Self::Leaders { "leaders" } else { "columns" })
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.level {
            0 => write!(out, "{} between hosts", self.collective),
            1 => write!(out, "{} within hosts", self.collective),
            level => write!(out, "{} at level {level}", self.collective),
        }
    }
}
