//! Turns a schedule into strands of moves.
//!
//! Step `i` of every round of a lane goes to that lane's strand `i`, with a move for each chunk. What ordered the
//! rounds becomes the needs of the moves, so the kernel may run them in just the orders that the verifier has proved.

use std::collections::HashMap;

use tutti_plan::gpu::Width;
use tutti_plan::{BufferExtent, Operand as Given, Rank, Round, Schedule, Step as Planned, Task};
use tutti_runtime::Result;

use crate::layout::{Link, Place};
use crate::links::{End, Side};
use crate::program::{Draft, Need, Operand, Step};

/// What besides the schedule decides a program.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Variant {
    pub is_in_place: bool,
    pub lends: bool,
    pub width: Width,
}

/// How many tiles the lanes may be spread over. A block runs the stages within a host in turn, so with two the network
/// always has work.
pub fn tiles_in_flight(schedule: &Schedule) -> usize {
    schedule.lanes.len().min(2)
}

/// A chunk of memory, under one name even if it is both input and output.
type Cell = (Place, u32);

struct Lowering<'a, F> {
    schedule: &'a Schedule,
    task: &'a Task,
    variant: Variant,
    open: F,
    draft: Draft,
    /// The lanes in which this rank sends to, or receives from, each peer. Both ends number their links by this.
    lanes: HashMap<(Rank, Side), Vec<usize>>,
    /// The moves of the current round that read each cell, as strand and index.
    readers: HashMap<Cell, Vec<(usize, usize)>>,
}

pub fn lower(
    schedule: &Schedule,
    task: &Task,
    variant: Variant,
    open: impl FnMut(End) -> Result<Link>,
) -> Result<Draft> {
    let (draft, lanes, readers) = Default::default();
    let mut lowering = Lowering { schedule, task, variant, open, draft, lanes, readers };
    // For each lane and round: the lane's moves up to the end of it, and the moves that start it.
    let mut ends = Vec::new();
    let mut starts = Vec::new();
    for (lane, rounds) in schedule.lanes.iter().enumerate() {
        let first = lowering.draft.strands.len();
        let mut moves = 0;
        let mut lane_ends = Vec::new();
        for round in rounds {
            for turn in 0..round.repeat {
                let (added, heads) = lowering.round(round, turn, lane, first)?;
                starts.extend(heads.into_iter().map(|head| (head, lane, moves, round.after.filter(|_| turn == 0))));
                moves += added;
            }
            lane_ends.push(moves);
        }
        ends.push(lane_ends);
    }

    let mut draft = lowering.draft;
    for ((strand, index), lane, moves, after) in starts {
        let needs = &mut draft.strands[strand][index].needs;
        needs.push(Need::Lane { lane, moves });
        needs.extend(after.map(|id| Need::Lane { lane: id.lane, moves: ends[id.lane][id.round] }));
        let others = (0..ends.len()).filter(|&other| moves == 0 && other != lane);
        needs.extend(others.map(|lane| Need::Tile { lane, back: tiles_in_flight(schedule) }));
    }
    Ok(draft)
}

impl<F: FnMut(End) -> Result<Link>> Lowering<'_, F> {
    /// Adds a round to the strands from `first` on. Returns how many moves it has, and the first of each step.
    fn round(&mut self, round: &Round, turn: u32, lane: usize, first: usize) -> Result<(usize, Vec<(usize, usize)>)> {
        self.readers.clear();
        let mut heads = Vec::new();
        let mut added = 0;
        for step in &round.steps {
            let strand = first + heads.len();
            let head = self.draft.strands.get(strand).map_or(0, Vec::len);
            let moves = self.step(step, turn, lane, (strand, head))?;
            if !moves.is_empty() {
                added += moves.len();
                self.strand(strand).extend(moves);
                heads.push((strand, head));
            }
        }
        // Only now is it known which sources stay as they are, and so can be lent.
        for &(strand, head) in &heads {
            let steps = &mut self.draft.strands[strand];
            for step in &mut steps[head..] {
                let alone = step.sources.len() == 1;
                let mut held = step.sources.iter().filter(|_| alone).chain(&step.destinations);
                let can_lend = held.any(|it| it.place != Place::Link && it.may_lend);
                step.destinations.iter_mut().for_each(|it| it.may_lend &= can_lend);
            }
            if let Some(settling) = steps[head..].iter().find_map(Step::settling) {
                steps.push(settling);
                added += 1;
            }
        }
        // Other lanes may wait for this round in order to wait for what it waits for.
        if heads.is_empty() && round.after.is_some() {
            heads.push((first, self.strand(first).len()));
            self.strand(first).push(Step { lane, settles: true, ..Step::default() });
            added = 1;
        }
        Ok((added, heads))
    }

    fn strand(&mut self, strand: usize) -> &mut Vec<Step> {
        if strand == self.draft.strands.len() {
            self.draft.strands.push(Vec::new());
        }
        &mut self.draft.strands[strand]
    }

    /// The moves of a step, which will start at index `head` of `strand`.
    fn step(&mut self, step: &Planned, turn: u32, lane: usize, (strand, head): (usize, usize)) -> Result<Vec<Step>> {
        let schedule = self.schedule;
        let collective = self.task.collective;
        let (read, written) = step.spans(turn, schedule.chunks);
        let is_mirror = step.sources == [Given::Input] && step.destinations == [Given::Output] && read == written;
        if is_mirror && self.variant.is_in_place && !collective.reduces() {
            return Ok(Vec::new());
        }
        let chunks = read.iter(schedule.chunks).zip(written.iter(schedule.chunks)).map(Some);
        let mut moves = Vec::new();
        for pair in chunks.chain((read.len == 0).then_some(None)) {
            let block = pair.map(|(from, _)| if collective.has_blocks() { 0 } else { schedule.block(from) });
            let mut made = Step { block, lane, ..Step::default() };
            let mut own_reads = Vec::new();
            for &given in &step.sources {
                let chunk = pair.map(|pair| pair.0);
                own_reads.extend(chunk.and_then(|chunk| self.cell(given, chunk)));
                made.sources.extend(self.operand(given, chunk, step, turn, lane, Side::Receiving)?);
            }
            for &given in &step.destinations {
                let chunk = pair.map(|pair| pair.1);
                made.destinations.extend(self.operand(given, chunk, step, turn, lane, Side::Sending)?);
                let Some(cell) = chunk.and_then(|chunk| self.cell(given, chunk)) else { continue };
                if own_reads.contains(&cell) {
                    made.sources.iter_mut().for_each(|source| source.may_lend = false);
                }
                for &(reader, index) in self.readers.get(&cell).into_iter().flatten().filter(|it| it.0 != strand) {
                    made.needs.push(Need::Trail { strand: reader, index });
                    self.draft.strands[reader][index].sources.iter_mut().for_each(|source| source.may_lend = false);
                }
            }
            for cell in own_reads {
                self.readers.entry(cell).or_default().push((strand, head + moves.len()));
            }
            moves.push(made);
        }
        Ok(moves)
    }

    fn cell(&self, given: Given, chunk: u32) -> Option<Cell> {
        match given {
            Given::Input if !self.variant.is_in_place => Some((Place::Input, chunk)),
            Given::Input | Given::Output => Some((Place::Output, chunk)),
            Given::Scratch(buffer, _) => {
                Some((Place::Scratch, u32::from(buffer) * self.schedule.room + chunk % self.schedule.room))
            }
            Given::Peer(..) => None,
            Given::Switch(..) => unreachable!("no algorithm uses a switch"),
        }
    }

    /// A bare signal, which has no chunk, keeps only its links.
    fn operand(
        &mut self,
        given: Given,
        chunk: Option<u32>,
        step: &Planned,
        turn: u32,
        lane: usize,
        side: Side,
    ) -> Result<Option<Operand>> {
        let kind = if given == Given::Input { 0 } else { given.form() as u8 + 1 };
        if let Some(peer) = given.peer() {
            let peer = step.peer(peer, turn, self.task.ranks);
            let lanes = self.lanes.entry((peer, side)).or_default();
            // Lanes are lowered in order.
            if lanes.last() != Some(&lane) {
                lanes.push(lane);
            }
            let link = (self.open)(End::of_collectives(peer, lanes.len() - 1, side, self.variant.width)?)?;
            return Ok(Some(self.draft.link(link, kind, self.variant.lends && side == Side::Sending)));
        }
        let held = |holding, chunk| if holding == BufferExtent::Own { 0 } else { self.schedule.block(chunk) };
        let located = chunk.and_then(|chunk| match given {
            Given::Input => Some((Place::Input, held(self.task.input(), chunk))),
            Given::Output => Some((Place::Output, held(self.task.output(), chunk))),
            _ => self.cell(given, chunk),
        });
        Ok(located.map(|(place, index)| Operand { place, index, kind, may_lend: true }))
    }
}
