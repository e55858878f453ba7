//! The collectives whose stages nest: all but alltoall and the scans.
//!
//! On the way up, each inner level *splits* what its team holds into as many shares as the level's fan, and the
//! first members carry on with one each; the others only contribute, and receive on the way down. Leaders are the case
//! of a single share. Shares are ranges of chunks, because blocks are numbered in the order of their columns.
//!
//! Blocks that belong to ranks outside the columns are *bundled*: gathered to the column's rank, or scattered from it.

use std::ops::Range;

use super::Shape;
use super::composer::{Composer, Cut, Flow, Slot, Team};
use crate::Collective::*;
use crate::Operand::{Input, Output};
use crate::layout::{Columns, Position, Tree};
use crate::{Form, Rank, Schedule, Task};

/// One rank's view of the groups.
struct View<'a> {
    task: &'a Task,
    tree: &'a Tree,
    columns: &'a Columns,
    path: Vec<Position>,
    /// The root's path. Inner groups count their children from the one that it names, so that the root is first in
    /// its own groups, and the ranks that meet between hosts are the same for every root.
    origin: Vec<Position>,
    /// The chunks of one column of a vector.
    width: u32,
}

pub(super) fn schedule(mut composer: Composer, task: &Task, tree: &Tree, shape: Shape) -> Schedule {
    let whole = task.collective.uniform();
    let slots = composer.slots.clone();
    let top = slots.iter().position(|slot| slot.stage.tier == 0).expect("every hierarchy has a top");
    // The top's chunks come out equal, so that all hosts send alike.
    let finest = slots.iter().filter(|slot| !slot.stage.collective.has_blocks()).map(|slot| slot.chunks).max();
    let view = View {
        task,
        tree,
        columns: if shape == Shape::Columns { &tree.columns } else { &tree.plain },
        path: tree.path(task.rank),
        origin: tree.path(if whole.has_root() { task.root } else { 0 }),
        width: if whole == Barrier { 1 } else { finest.unwrap_or(1).next_multiple_of(slots[top].chunks) },
    };

    let is_root = task.rank == task.root;
    let last = slots.len() - 1;
    let running = whole.reduces().then(|| composer.buffer(Form::Rounded));
    // Finished data that is on its way to another rank's output.
    let relays = matches!(whole, Gather | Scatter) || (matches!(whole, Reduce | ReduceScatter) && top < last);
    let relayed = if relays { composer.buffer(Form::Final) } else { Output };
    let mut from = if whole == Broadcast && !is_root { Output } else { Input };
    for (at, slot) in slots.iter().enumerate() {
        let into = match (whole, running) {
            (_, Some(running)) if at < top => running,
            (Reduce | Gather, _) if is_root => Output,
            (ReduceScatter | Scatter, _) if at == last => Output,
            (Scatter, _) if is_root => Input,
            _ => relayed,
        };
        view.run(&mut composer, slot, Flow::new(from, into));
        from = into;
    }

    let chunks = view.start(view.columns.count());
    let scratch_chunks = if slots.iter().any(|slot| view.needs_all_chunks(slot)) { chunks } else { view.most_held() };
    composer.finish(chunks, scratch_chunks, whole.has_blocks().then(|| view.columns.order.clone()))
}

impl View<'_> {
    fn children(&self, tier: usize) -> Range<u32> {
        self.tree.tiers[tier].children(self.path[tier].group)
    }

    /// The child from which a group of `size` children counts.
    fn first(&self, tier: usize, size: u32) -> u32 {
        if tier == 0 { 0 } else { self.origin[tier].child % size }
    }

    /// The number of the child that holds this rank, counted from the [first](Self::first).
    fn digit(&self, tier: usize) -> u32 {
        let size = self.children(tier).len() as u32;
        (self.path[tier].child + size - self.first(tier, size)) % size
    }

    /// The rank in `child` of a group of `tier` that has this rank's digits in all tiers below.
    fn counterpart(&self, tier: usize, child: u32) -> Rank {
        let descend = |group, tier: usize| {
            let children = self.tree.tiers[tier].children(group);
            let size = children.len() as u32;
            children.start + (self.digit(tier) + self.first(tier, size)) % size
        };
        self.tree.rank_at((tier + 1..self.path.len()).fold(child, descend))
    }

    /// The first chunk of a column.
    fn start(&self, column: u32) -> u32 {
        if self.task.collective.has_blocks() { self.columns.starts[column as usize] } else { column * self.width }
    }

    fn bundles(&self, slot: &Slot) -> bool {
        self.task.collective.has_blocks() && (slot.stage.tier == 0 || matches!(slot.stage.collective, Gather | Scatter))
    }

    fn run(&self, composer: &mut Composer, slot: &Slot, flow: Flow) {
        let tier = slot.stage.tier;
        if (tier + 1..self.path.len()).any(|below| self.digit(below) >= self.columns.fans[below]) {
            return;
        }
        if self.bundles(slot) {
            self.bundle(composer, slot, flow);
        } else if !matches!(slot.stage.collective, Gather | Scatter) || self.path[tier].group == self.origin[tier].group
        {
            self.split(composer, slot, flow);
        }
    }

    fn split(&self, composer: &mut Composer, slot: &Slot, flow: Flow) {
        let tier = slot.stage.tier;
        let columns = self.columns;
        let children = self.children(tier);
        let fan = columns.fans[tier];
        let stride = columns.stride(tier);
        let size = children.len() as u32;
        let member = |member| self.counterpart(tier, children.start + (member + self.first(tier, size)) % size);
        let root = if tier == 0 { self.origin[0].child } else { 0 };

        let held: u32 = (tier + 1..self.path.len()).map(|below| self.digit(below) * columns.stride(below)).sum();
        let bound = |member: u32| self.start(held + member.min(fan) * stride);
        let cut = match slot.stage.collective {
            _ if self.task.collective == Barrier => Cut::Signals,
            collective if collective.has_blocks() => Cut::Blocks(&bound),
            _ => Cut::Even(bound(0)..bound(fan)),
        };
        composer.run(slot, &Team { size, own: self.digit(tier), root, member: &member }, &cut, flow);
    }

    fn bundle(&self, composer: &mut Composer, slot: &Slot, flow: Flow) {
        let tier = slot.stage.tier;
        let column = self.columns.of(&self.path);
        let children = self.children(tier);
        let fan = self.columns.fans[tier];
        let own = self.path[tier].child;
        let lowest = children.start + own % fan;
        let size = (children.end - lowest).div_ceil(fan);
        let child = |member: u32| lowest + member * fan;
        let member = |member| self.counterpart(tier, child(member));
        let bound =
            |member| self.tree.locate(self.columns, column, self.tree.start(tier + 1, child(member).min(children.end)));
        let team = Team { size, own: own / fan, root: self.origin[tier].child % size, member: &member };
        // Equal blocks let a ring keep its repeats, so that its schedule does not grow with the hosts.
        let is_even = self.tree.tiers.iter().all(|tier| tier.fewest == tier.most);
        let cut = if is_even { Cut::Even(bound(0)..bound(size)) } else { Cut::Blocks(&bound) };
        composer.run(slot, &team, &cut, flow);
    }

    /// Whether the stage's algorithm may keep any chunk at all in scratch.
    fn needs_all_chunks(&self, slot: &Slot) -> bool {
        let whole_buffer = match slot.stage.tier {
            0 => matches!(self.task.collective.uniform(), Gather | Scatter),
            tier => tier + 1 == self.path.len() && !self.bundles(slot),
        };
        whole_buffer && slot.scratch.is_some()
    }

    /// The most chunks that any rank holds between two stages, unless in its input or output.
    fn most_held(&self) -> u32 {
        if matches!(self.task.collective.uniform(), Gather | Scatter) {
            return self.tree.tiers[1].largest;
        }
        let innermost = self.path.len() - 1;
        let fan = self.columns.fans[innermost];
        let stride = self.columns.stride(innermost);
        (0..fan).map(|digit| self.start((digit + 1) * stride) - self.start(digit * stride)).fold(1, u32::max)
    }
}
