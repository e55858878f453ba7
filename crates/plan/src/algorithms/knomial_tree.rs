//! K-nomial tree: a rank's parent is its own place with the lowest non-zero digit cleared, in base `k`.
//!
//! Every subtree is a run of neighbouring places, so its blocks are one span in a gather or scatter. An allreduce
//! goes up and down in a single round: the links differ, and the write of the output trails the read of the input.
//!
//! **Cost:** `log_k n` hops each way, with `(k - 1) log_k n` messages at the root. A reduce reads `B` from each of
//! them, so it suits short vectors. Gather and scatter store and forward whole subtrees.
//!
//! **Restrictions:** broadcast, reduce, allreduce, gather and scatter.
//!
//! **Source:** the binomial tree of MPI libraries, with the higher radix that MPICH and UCC offer.

use std::iter::successors;

use super::{BuiltIn, Traits};
use crate::Collective::{self, Allreduce, Broadcast, Gather, Reduce, Scatter};
use crate::Form::Final;
use crate::Operand::{Input, Output, Peer};
use crate::cost::{Counts, Load, Work};
use crate::patterns::tree::{Child, Node, Shape};
use crate::patterns::{PARKED, WHOLE};
use crate::{Lane, Round, Schedule, Span, Step, Task};

pub(super) const ALGORITHM: BuiltIn = BuiltIn { name: "knomial_tree", supports, schedule, counts, traits: TRAITS };
const TRAITS: Traits = Traits { suits_int8: |collective| collective == Broadcast, ..Traits::NONE };

/// A hop takes about as long as handling four messages, so a wider or narrower tree would be slower. It must
/// be a power of two.
const RADIX: u32 = 4;

fn supports(collective: Collective) -> bool {
    matches!(collective.uniform(), Broadcast | Reduce | Allreduce | Gather | Scatter)
}

/// The value of the lowest non-zero digit's position, which bounds the subtree; unbounded for the root.
fn reach(place: u32) -> u32 {
    RADIX.saturating_pow(place.trailing_zeros() / RADIX.ilog2())
}

fn subtree_size(place: u32, ranks: u32) -> u32 {
    reach(place).min(ranks - place)
}

/// The places of the children, those with the smallest subtrees first.
fn children(place: u32, ranks: u32) -> impl Iterator<Item = u32> {
    let size = subtree_size(place, ranks);
    let offsets = successors(Some(1u32), |&offset| offset.checked_add(reach(offset)));
    offsets.take_while(move |&offset| offset < size).map(move |offset| place + offset)
}

fn schedule(task: &Task) -> Schedule {
    let place = task.place();
    let parent = (place > 0).then(|| task.rank_at(place - place / reach(place) % RADIX * reach(place)));
    let child = |place| Child { rank: task.rank_at(place), is_leaf: subtree_size(place, task.ranks) == 1 };
    let node = Node { parent, children: children(place, task.ranks).map(child).collect() };
    let steps = match task.collective {
        Broadcast => vec![node.broadcast(WHOLE, Input)],
        Reduce => vec![node.reduce(WHOLE)],
        Allreduce if place == 0 => vec![Step { destinations: node.downwards().collect(), ..node.reduce(WHOLE) }],
        Allreduce => vec![node.reduce(WHOLE), node.broadcast(WHOLE, Output)],
        _ => return Schedule::single(task.ranks, u8::from(task.ranks > RADIX + 1), move_blocks(task, &node)),
    };
    Schedule::single(1, 0, vec![Round::new(steps)])
}

/// A gather or a scatter. The one is the other backwards, so each step is written as in a gather and turned round.
fn move_blocks(task: &Task, node: &Node) -> Lane {
    let gathers = task.collective.uniform() == Gather;
    let (block, whole) = if gathers { (Input, Output) } else { (Output, Input) };
    let inwards =
        |span, outer, inner| if gathers { Step::copy(span, outer, inner) } else { Step::copy(span, inner, outer) };
    let subtree = |rank| Span::range(rank, subtree_size(Task { rank, ..*task }.place(), task.ranks));
    let below = |store| {
        let subtrees = node.children.iter().map(|child| inwards(subtree(child.rank), Peer(child.rank, Final), store));
        Round::new(subtrees.rev().chain([inwards(Span::one(task.rank), block, store)]))
    };
    let above = |store, parent| Round::new([inwards(subtree(task.rank), store, Peer(parent, Final))]);
    match node.parent {
        None => vec![below(whole)],
        Some(parent) if node.children.is_empty() => vec![above(block, parent)],
        Some(parent) if gathers => vec![below(PARKED), above(PARKED, parent)],
        Some(parent) => vec![above(PARKED, parent), below(PARKED)],
    }
}

fn counts(load: Load) -> Counts {
    let ranks = load.ranks;
    // The first place at depth d is written with d ones.
    let depth = (u64::from(ranks - 1) * u64::from(RADIX - 1) + 1).ilog(u64::from(RADIX));
    let shape = Shape {
        leaves: ranks - (ranks - 1).div_ceil(RADIX),
        depth,
        widest: children(0, ranks).count() as u32,
        branches: (RADIX - 1) * depth * (depth - 1) / 2,
    };
    match load.collective {
        Broadcast => shape.broadcast(load),
        Reduce => shape.reduce(load),
        Allreduce => shape.reduce(load) + shape.broadcast(load),
        _ => {
            // A block crosses one link for each non-zero digit of its place.
            let digits = successors(Some(1u32), |unit| unit.checked_mul(RADIX)).take_while(|&unit| unit < ranks);
            let zeros = |unit: u32| ranks / unit / RADIX * unit + (ranks % unit.saturating_mul(RADIX)).min(unit);
            let crossings: f64 = digits.map(|unit| f64::from(ranks - zeros(unit))).sum();
            let block = load.share(ranks).bytes;
            let pass = |messages, bytes| Work::transfers(messages, bytes) + Work::local(bytes);
            // The subtrees along the deepest path shrink geometrically.
            let relayed = if depth > 1 { load.bytes / f64::from(RADIX - 1) } else { 0.0 };
            Counts {
                hops: f64::from(depth),
                path: pass(f64::from(shape.widest + shape.branches), block * load.others() + relayed)
                    + Work::local(block),
                total: pass(load.others(), block * crossings) + Work::local(block) * f64::from(ranks - shape.leaves),
            }
        }
    }
}
