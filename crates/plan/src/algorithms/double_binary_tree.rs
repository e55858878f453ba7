//! Double binary tree: two trees carry half of the vector each, and a rank that has children in one is a leaf in the
//! other, so every rank sends as much as it receives.
//!
//! Positions `1..=m` form a binary search tree whose leaves are the odd ones; the second tree moves every rank on by
//! one position. An allreduce gives each tree a lane up and a lane down, so one segment rises while the last descends.
//! In a reduce or broadcast the root sits above both trees, which span the other ranks.
//!
//! **Cost:** `log2 n` hops each way, pipelined; a rank moves about `B` in and `B` out each way.
//!
//! **Restrictions:** allreduce, broadcast and reduce.
//!
//! **Source:** Sanders, Speck and Träff, "Two-tree algorithms for full bandwidth broadcast, reduction and scan", 2009.

use std::iter::successors;

use super::{BuiltIn, Traits};
use crate::Collective::{self, Allreduce, Broadcast, Reduce};
use crate::Operand::{Input, Output};
use crate::cost::{Counts, Load, Work};
use crate::patterns::tree::{Child, Node, Shape};
use crate::{Round, RoundId, Schedule, Span, Task};

pub(super) const ALGORITHM: BuiltIn =
    BuiltIn { name: "double_binary_tree", supports, schedule, counts, traits: Traits::NONE };

fn supports(collective: Collective) -> bool {
    matches!(collective, Allreduce | Broadcast | Reduce)
}

fn schedule(task: &Task) -> Schedule {
    let mut lanes = Vec::new();
    for tree in 0..2 {
        let node = node(task, tree);
        let half = Span::one(tree);
        let first = if task.collective == Broadcast { node.broadcast(half, Input) } else { node.reduce(half) };
        lanes.push(vec![Round::new([first])]);
        if task.collective == Allreduce {
            let after = Some(RoundId { lane: lanes.len() - 1, round: 0 });
            lanes.push(vec![Round { after, ..Round::new([node.broadcast(half, Output)]) }]);
        }
    }
    Schedule::new(2, 0, lanes)
}

fn node(task: &Task, tree: u32) -> Node {
    let above = u32::from(task.collective.has_root());
    let size = task.ranks - above;
    let rank_at = |position: u32| task.rank_at(above + (position - 1 + tree) % size);
    let child = |position| Child { rank: rank_at(position), is_leaf: position % 2 == 1 };
    let top = 1 << size.ilog2();
    let Some(member) = task.place().checked_sub(above) else {
        return Node { parent: None, children: vec![child(top)] };
    };
    let position = member.checked_sub(tree).unwrap_or(size - 1) + 1;

    // A position's lowest set bit is its height. Where the full tree has a position past the end, it is skipped.
    let height = |position: u32| 1 << position.trailing_zeros();
    let ancestors = successors(Some(position), |&at| (at != top).then(|| (at ^ height(at)) | (height(at) << 1)));
    let parent = ancestors.skip(1).find(|&at| at <= size).map(rank_at).or((above == 1).then_some(task.root));
    let gaps = || successors(Some(height(position) / 2), |gap| Some(gap / 2)).take_while(|&gap| gap > 0);
    let left = gaps().next().map(|gap| position - gap);
    let right = gaps().map(|gap| position + gap).find(|&at| at <= size);
    Node { parent, children: left.into_iter().chain(right).map(child).collect() }
}

fn counts(load: Load) -> Counts {
    let above = u32::from(load.collective.has_root());
    let size = load.ranks - above;
    let half = load.share(2);
    let depth = size.ilog2() + above;
    let shape = Shape { leaves: size.div_ceil(2), depth, widest: size.min(2), branches: 2 * (depth - 1) };
    // The second tree runs beside the first, adding what its leaves or the root above it do to the busiest rank.
    let both = |one: Counts| Counts {
        path: one.path + Work::transfer(half.slice()) + Work::receive(half.bytes) + Work::local(half.bytes),
        total: one.total * 2.0,
        ..one
    };
    match load.collective {
        Reduce => both(shape.reduce(half)),
        Broadcast => both(shape.broadcast(half)),
        _ => both(shape.reduce(half)) + both(shape.broadcast(half)),
    }
}
