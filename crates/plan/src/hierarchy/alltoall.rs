//! Alltoall with one message each way between two hosts.
//!
//! A host's ranks share out the other hosts, and each is the *agent* for its own. Ranks hand their blocks to the
//! agents, agents exchange them, and hand out what has come. Blocks for a rank's own host go straight there. Levels
//! below the host are not used: a block has one reader, so passing it through them would only add copies.

use std::ops::Range;

use super::composer::{Composer, Slot, written_out};
use crate::Form::Final;
use crate::Operand::{Input, Output, Peer};
use crate::layout::Tree;
use crate::{Operand, Rank, Schedule, Span, Step, Task, Window};

/// A host. Others are named by how far ahead of it they are, so that the blocks for several are one span.
#[derive(Clone, Copy)]
struct Host<'a> {
    tree: &'a Tree,
    number: u32,
}

/// What a rank has to do with one member of a team.
struct Pair {
    peer: Rank,
    sent: Span,
    received: Span,
}

impl Host<'_> {
    fn hosts(self) -> u32 {
        self.tree.tiers[0].most
    }

    fn ahead(self, distance: u32) -> Self {
        Self { number: (self.number + distance) % self.hosts(), ..self }
    }

    /// The first place of the host `distance` ahead, counting on past the end.
    fn place(self, distance: u32) -> u32 {
        let laps = (self.number + distance) / self.hosts();
        self.tree.start(1, self.ahead(distance).number) + laps * self.tree.ranks()
    }

    fn size(self) -> u32 {
        self.place(1) - self.place(0)
    }

    fn rank(self, member: u32) -> Rank {
        self.tree.rank_at(self.place(0) + member)
    }

    /// The member that deals with the host `distance` ahead.
    fn agent(self, distance: u32) -> u32 {
        (u64::from(distance - 1) * u64::from(self.size()) / u64::from(self.hosts() - 1)) as u32
    }

    /// The distances for which `member` is the agent.
    fn served(self, member: u32) -> Range<u32> {
        let first = |member| 1 + (u64::from(member) * u64::from(self.hosts() - 1)).div_ceil(self.size().into()) as u32;
        first(member)..first(member + 1)
    }

    /// The blocks of the hosts at `distances`.
    fn blocks(self, distances: Range<u32>) -> Span {
        let start = self.place(distances.start);
        Span::range(start % self.tree.ranks(), self.place(distances.end) - start)
    }
}

pub(super) fn schedule(mut composer: Composer, task: &Task, tree: &Tree) -> Schedule {
    let [hand_in, local, across, hand_out] = &composer.slots.clone()[..] else {
        unreachable!("an alltoall has four stages")
    };
    let host = Host { tree, number: tree.path(task.rank)[0].child };
    let hosts = host.hosts();
    let size = host.size();
    let largest = tree.tiers[1].largest;
    let own = tree.place(task.rank) - host.place(0);
    let served = host.served(own);
    let remote = host.blocks(host.served(own)).len;

    // An agent keeps a block for each pair of a local and a remote rank, in the order of senders and then receivers.
    let leaving = composer.buffer(Final);
    let arrived = composer.buffer(Final);
    let scratch_chunks = (hosts + largest - 2).saturating_mul(largest);
    let kept = |start, len, run: u32, stride: u32| match len {
        0 => Span::EMPTY,
        _ => Span { start, len, run, stride: stride as i32, window: Window { base: 0, size: scratch_chunks } },
    };
    let theirs = |member| host.blocks(host.served(member));

    exchange(&mut composer, hand_in, (size, own), [Input, leaving], |member| {
        Some(Pair { peer: host.rank(member), sent: theirs(member), received: kept(member * remote, remote, 1, 1) })
    });
    exchange(&mut composer, local, (size, own), [Input, Output], |member| {
        let block = Span::one(host.place(0) + member);
        Some(Pair { peer: host.rank(member), sent: block, received: block })
    });
    exchange(&mut composer, across, (hosts, host.number), [leaving, arrived], |number| {
        let distance = Some((number + hosts - host.number) % hosts).filter(|distance| served.contains(distance))?;
        let other = host.ahead(distance);
        let before = host.blocks(served.start..distance).len;
        let peer = other.rank(other.agent(hosts - distance));
        let len = size * other.size();
        Some(Pair { peer, sent: kept(before, len, other.size(), remote), received: kept(before * size, len, 1, 1) })
    });
    exchange(&mut composer, hand_out, (size, own), [arrived, Output], |member| {
        Some(Pair { peer: host.rank(member), sent: kept(member, remote, 1, size), received: theirs(member) })
    });
    composer.finish(tree.ranks(), scratch_chunks, Some(tree.plain.order.clone()))
}

/// Adds a stage that moves what `pair` names for each member, in the order of the stage's flat alltoall.
fn exchange(
    composer: &mut Composer,
    slot: &Slot,
    (size, own): (u32, u32),
    [from, into]: [Operand; 2],
    pair: impl Fn(u32) -> Option<Pair>,
) {
    let flat = slot.schedule(size, own, 0);
    let rewrite = |step: &Step, turn| {
        // Blocks go straight to their owners, so a step's chunk is the member that it deals with.
        let Pair { peer, sent, received } = pair(step.spans(turn, size).0.start)?;
        let step = match (step.sources[0], step.destinations[0]) {
            (Peer(..), _) => Step::copy(received, Peer(peer, Final), into),
            (_, Peer(..)) => Step::copy(sent, from, Peer(peer, Final)),
            _ => Step { onto: (sent != received).then_some(received), ..Step::copy(sent, from, into) },
        };
        (step.span.len > 0).then_some(step)
    };
    composer.add(slot, &flat, |round| written_out(round, rewrite));
}
