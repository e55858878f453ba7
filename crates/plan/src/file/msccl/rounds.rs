//! Turns jobs into steps, in rounds that are numbered alike on all ranks.
//!
//! A send is in the round of its receive, and reads only memory that earlier rounds have written. So the lowest
//! unfinished round can always finish, without buffering.

use std::collections::BTreeMap;

use super::dataflow::Dataflow;
use super::jobs::{Job, Stage};
use super::storage::{Memory, Storage};
use crate::file::spans;
use crate::{Form, Operand, Rank, Round, Schedule, Span, Step};

/// What the jobs of one step have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    stage: Stage,
    rank: Rank,
    /// Whose memory each source is in, and where.
    sources: Vec<(Rank, Memory)>,
    destination: Memory,
}

/// One rank's share of a round.
#[derive(Default)]
struct Share {
    /// By what is sent, so that several ranks get it from one step.
    sends: BTreeMap<(Memory, Vec<u32>), Vec<Rank>>,
    stores: Vec<Step>,
}

struct Builder {
    chunks: u32,
    /// One more than the highest chunk.
    limit: u32,
    reduces: bool,
    /// For each rank, by stage and by round within it.
    shares: Vec<BTreeMap<(Stage, usize), Share>>,
    /// For a stage, a sender and a receiver, the first round in which their link is free.
    free: BTreeMap<(Stage, Rank, Rank), usize>,
}

pub(super) fn schedules(dataflow: &Dataflow, jobs: &[Job], storage: &Storage) -> Vec<Schedule> {
    let shape = dataflow.shape;
    let mut builder = Builder {
        chunks: shape.chunks,
        limit: shape.chunks.max(storage.scratch_chunks),
        reduces: shape.collective.reduces(),
        shares: (0..shape.ranks).map(|_| BTreeMap::new()).collect(),
        free: BTreeMap::new(),
    };
    for (kind, mut chunks) in group(dataflow, jobs, storage) {
        chunks.sort_unstable();
        let (written, read): (Vec<u32>, Vec<u32>) = chunks.into_iter().unzip();
        builder.add(&kind, &read, &written);
    }
    let shares = std::mem::take(&mut builder.shares);
    let schedule = |shares: BTreeMap<_, Share>| {
        let lane = shares.into_values().map(|share| builder.round(share)).collect();
        Schedule { scratch_chunks: storage.scratch_chunks, ..Schedule::single(shape.chunks, storage.scratch, lane) }
    };
    shares.into_iter().map(schedule).collect()
}

/// The chunks that the jobs of each kind write and read.
fn group(dataflow: &Dataflow, jobs: &[Job], storage: &Storage) -> BTreeMap<Kind, Vec<(u32, u32)>> {
    let places = &storage.places;
    let rank_of = |id: usize| dataflow.values[id].rank;
    let mut groups = BTreeMap::<Kind, Vec<_>>::new();
    for &Job { stage, result, ref sources } in jobs {
        let read = places[sources[0]].chunk;
        let sources = sources.iter().map(|&source| (rank_of(source), places[source].memory)).collect();
        let kind = Kind { stage, rank: rank_of(result), sources, destination: places[result].memory };
        groups.entry(kind).or_default().push((places[result].chunk, read));
    }
    for &(stage, id, chunk) in &storage.copies {
        let rank = rank_of(id);
        let kind = Kind { stage, rank, sources: vec![(rank, places[id].memory)], destination: Memory::Output };
        groups.entry(kind).or_default().push((chunk, places[id].chunk));
    }
    groups
}

impl Builder {
    fn fit(&self, list: &[u32]) -> Option<Span> {
        spans::fit(list, self.chunks, self.limit)
    }

    fn span(&self, list: &[u32]) -> Span {
        self.fit(list).expect("lists are cut to fit")
    }

    fn link(&self, peer: Rank, sent_from: Memory) -> Operand {
        Operand::Peer(peer, if self.reduces { Operand::from(sent_from).form() } else { Form::Final })
    }

    /// Adds one step if its chunks make a span, and otherwise several.
    fn add(&mut self, kind: &Kind, mut read: &[u32], mut written: &[u32]) {
        if self.fit(read).is_some() && self.fit(written).is_some() {
            return self.add_step(kind, read, written);
        }
        while !read.is_empty() {
            let len = spans::fitting_prefix([read, written]);
            self.add_step(kind, &read[..len], &written[..len]);
            read = &read[len..];
            written = &written[len..];
        }
    }

    /// Adds a step and the sends that feed it, in the first round of the stage after the last use of their links.
    fn add_step(&mut self, kind: &Kind, read: &[u32], written: &[u32]) {
        let &Kind { stage, rank, ref sources, destination } = kind;
        let remote = || sources.iter().filter(|(owner, _)| *owner != rank);
        let first_free = |&(sender, _): &(Rank, Memory)| self.free.get(&(stage, sender, rank)).copied();
        let round = remote().filter_map(first_free).max().unwrap_or(0);
        for &(sender, memory) in remote() {
            self.free.insert((stage, sender, rank), round + 1);
            let share = self.shares[sender as usize].entry((stage, round)).or_default();
            share.sends.entry((memory, read.into())).or_default().push(rank);
        }

        let operand =
            |&(owner, memory): &(Rank, Memory)| if owner == rank { memory.into() } else { self.link(owner, memory) };
        let mut step = Step::new(self.span(written), sources.iter().map(operand), [destination.into()]);
        if read != written && remote().next().is_none() {
            step.onto = Some(step.span);
            step.span = self.span(read);
        }
        self.shares[rank as usize].entry((stage, round)).or_default().stores.push(step);
    }

    /// Sends come first, so that writes can trail them.
    fn round(&self, share: Share) -> Round {
        let send = |((memory, chunks), receivers): ((Memory, Vec<u32>), Vec<Rank>)| {
            let links = receivers.into_iter().map(|receiver| self.link(receiver, memory));
            Step::new(self.span(&chunks), [memory.into()], links)
        };
        Round::new(share.sends.into_iter().map(send).chain(share.stores))
    }
}
