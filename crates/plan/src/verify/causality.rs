//! Tracks which events happen before each step, to count hops and to check barriers.
//!
//! A message orders the receiver after the sender, but not the reverse. An engine that buffers lets a send finish
//! before it is received.

use super::Flaw;
use super::FlawKind::Unsynchronised;
use super::graph::Graph;
use super::progress::Event;
use crate::{Collective, Rank};

/// What surely happened before some moment.
#[derive(Clone, Default)]
struct Past {
    hops: u32,
    /// A bit for each rank that has entered the collective; kept for barriers only.
    entered: Vec<u64>,
}

impl Past {
    /// Adds what was known `hops` messages ago.
    fn learn(&mut self, other: &Self, hops: u32) {
        self.hops = self.hops.max(other.hops + hops);
        self.entered.resize(self.entered.len().max(other.entered.len()), 0);
        self.entered.iter_mut().zip(&other.entered).for_each(|(ours, theirs)| *ours |= theirs);
    }

    fn entering(rank: Rank) -> Self {
        let mut entered = vec![0; rank as usize / 64];
        entered.push(1 << (rank % 64));
        Self { hops: 0, entered }
    }

    fn has_entered(&self, rank: Rank) -> bool {
        self.entered.get(rank as usize / 64).is_some_and(|word| word >> (rank % 64) & 1 == 1)
    }
}

/// Returns the longest chain of hops, having checked that in a barrier every rank hears from every other.
pub(super) fn trace(graph: &Graph, events: &[Event]) -> Result<u32, Flaw> {
    let barrier = graph.job.collective == Collective::Barrier;
    let outset = |rank| if barrier { Past::entering(rank) } else { Past::default() };
    let mut nodes = vec![Past::default(); graph.node_count()];
    let mut turn_ends = vec![Past::default(); graph.turns.len()];
    for &event in events {
        match event {
            Event::Enter(index) => {
                let turn = &graph.turns[index];
                let previous = (index > graph.tracks[graph.track_of(index)].start).then(|| index - 1);
                let mut past = outset(turn.site.rank);
                previous.into_iter().chain(turn.after).for_each(|earlier| past.learn(&turn_ends[earlier], 0));
                nodes[turn.nodes.clone()].fill(past.clone());
                turn_ends[index] = past;
            }
            Event::Run(node) => {
                let mut past = std::mem::take(&mut nodes[node]);
                graph.senders(node).iter().for_each(|&sender| past.learn(&nodes[sender], 1));
                turn_ends[graph.turn_of(node)].learn(&past, 0);
                nodes[node] = past;
            }
        }
    }
    let ranks = graph.job.ranks();
    let lanes = graph.job.lanes();
    for rank in (0..ranks).filter(|_| barrier) {
        let mut past = outset(rank);
        let tracks = &graph.tracks[rank as usize * lanes..][..lanes];
        tracks.iter().filter_map(|track| track.clone().last()).for_each(|turn| past.learn(&turn_ends[turn], 0));
        if let Some(late) = (0..ranks).find(|&other| !past.has_entered(other)) {
            return Err(Unsynchronised.anywhere(format!("rank {rank} can leave before rank {late} has entered")));
        }
    }
    Ok(turn_ends.iter().map(|past| past.hops).max().unwrap_or(0))
}
