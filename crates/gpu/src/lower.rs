//! Turns an unrolled schedule into op queues of moves.
//!
//! Step `i` of every turn of a lane goes to that lane's op queue `i`, with a move for each chunk. The orders among the
//! steps become the needs of the moves, so the kernel may run them in just the orders that the verifier has checked.

use std::collections::HashMap;

use tutti_plan::gpu::Width;
use tutti_plan::{Action, BufferExtent, Operand as Planned, Rank, Turn, Unrolled};
use tutti_runtime::Result;

use crate::layout::{Link, Place};
use crate::links::{End, Side};
use crate::program::{Need, Operand, ProgramBuilder, Step};

/// What besides the schedule decides a program.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Variant {
    pub is_in_place: bool,
    pub lends: bool,
    pub width: Width,
}

/// Where the moves of a step start.
#[derive(Clone, Copy)]
struct Head {
    op_queue: usize,
    index: usize,
}

/// A turn that has been lowered.
struct LoweredTurn {
    heads: Vec<Head>,
    /// The moves of its lane before it, and up to its end.
    moves_before: usize,
    moves_after: usize,
}

struct Lowering<'a, F> {
    unrolled: &'a Unrolled,
    variant: Variant,
    open: F,
    builder: ProgramBuilder,
    /// The lanes in which this rank sends to, or receives from, each peer. Both ends number their links by this.
    lanes: HashMap<(Rank, Side), Vec<usize>>,
}

/// `open` gives the link for each end that the schedule uses.
pub fn lower(unrolled: &Unrolled, variant: Variant, open: impl FnMut(End) -> Result<Link>) -> Result<ProgramBuilder> {
    let mut lowering = Lowering { unrolled, variant, open, builder: ProgramBuilder::default(), lanes: HashMap::new() };
    let mut lowered = Vec::new();
    for turns in unrolled.lanes() {
        let first_op_queue = lowering.builder.op_queues.len();
        let mut lane = Vec::<LoweredTurn>::new();
        for turn in turns {
            let moves_before = lane.last().map_or(0, |last| last.moves_after);
            lane.push(lowering.turn(turn, first_op_queue, moves_before)?);
        }
        lowered.push(lane);
    }

    let mut builder = lowering.builder;
    let back = unrolled.schedule().segments_in_flight();
    for (lane, turns) in unrolled.lanes().iter().enumerate() {
        for (turn, LoweredTurn { heads, moves_before, .. }) in turns.iter().zip(&lowered[lane]) {
            let mut needs = vec![Need::Lane { lane, moves: *moves_before }];
            if let Some(id) = turn.after {
                needs.push(Need::Lane { lane: id.lane, moves: lowered[id.lane][id.turn].moves_after });
            }
            if *moves_before == 0 {
                needs
                    .extend((0..lowered.len()).filter(|&other| other != lane).map(|lane| Need::Segment { lane, back }));
            }
            for head in heads {
                builder.op_queues[head.op_queue][head.index].needs.extend(&needs);
            }
        }
    }
    Ok(builder)
}

impl<F: FnMut(End) -> Result<Link>> Lowering<'_, F> {
    /// Adds a turn to the op queues from `first_op_queue` on.
    fn turn(&mut self, turn: &Turn, first_op_queue: usize, moves_before: usize) -> Result<LoweredTurn> {
        let lane = turn.round.lane;
        let mut lowered = LoweredTurn { heads: Vec::new(), moves_before, moves_after: moves_before };
        // Indexed by step. A step with nothing to do has `None`.
        let mut heads = Vec::new();
        for action in self.unrolled.actions(turn) {
            let mut moves = self.moves(&action, lane, &heads)?;
            if moves.is_empty() {
                heads.push(None);
                continue;
            }
            moves.extend(moves.iter().find_map(Step::settling));
            lowered.moves_after += moves.len();
            let head = self.append(first_op_queue + lowered.heads.len(), moves);
            lowered.heads.push(head);
            heads.push(Some(head));
        }
        // Keep an empty turn that waits for another lane, since further lanes may depend on that wait through this
        // turn.
        if lowered.heads.is_empty() && turn.after.is_some() {
            lowered.heads.push(self.append(first_op_queue, vec![Step { lane, settles: true, ..Step::default() }]));
            lowered.moves_after += 1;
        }
        Ok(lowered)
    }

    fn append(&mut self, op_queue: usize, moves: Vec<Step>) -> Head {
        if op_queue == self.builder.op_queues.len() {
            self.builder.op_queues.push(Vec::new());
        }
        let index = self.builder.op_queues[op_queue].len();
        self.builder.op_queues[op_queue].extend(moves);
        Head { op_queue, index }
    }

    /// A move for each chunk of a step, or one for a bare signal. `heads` are those of the turn's earlier steps.
    fn moves(&mut self, action: &Action, lane: usize, heads: &[Option<Head>]) -> Result<Vec<Step>> {
        let schedule = self.unrolled.schedule();
        let has_blocks = self.unrolled.task().collective.has_blocks();
        let is_in_place = self.variant.is_in_place;
        let skips_output = is_in_place && action.copies_input_to_output();
        let destinations = action.destinations().filter(|&it| !(skips_output && it == Planned::Output));
        if skips_output && destinations.clone().next().is_none() {
            return Ok(Vec::new());
        }
        let keeps_sources = !action.is_overwritten().max(action.overwrites_own_source()).holds(is_in_place);
        let trailed =
            action.trails().filter(|(_, when)| when.holds(is_in_place)).filter_map(|(reader, _)| heads[reader]);
        let trailed: Vec<_> = trailed.collect();

        let chunks = action.read.iter(schedule.chunks).zip(action.written.iter(schedule.chunks)).map(Some);
        let signal = (action.read.len == 0).then_some(None);
        let mut moves = Vec::new();
        for (position, pair) in chunks.chain(signal).enumerate() {
            let (read, written) = pair.unzip();
            let mut step = Step { lane, ..Step::default() };
            if let Some(chunk) = read {
                step.owner = schedule.block(chunk);
                step.block = Some(if has_blocks { 0 } else { step.owner });
            }
            for source in action.sources() {
                let operand = self.operand(source, read, lane, Side::Receiving)?;
                step.sources.extend(operand.map(|it| Operand { may_lend: it.may_lend && keeps_sources, ..it }));
            }
            for destination in destinations.clone() {
                step.destinations.extend(self.operand(destination, written, lane, Side::Sending)?);
            }
            step.needs.extend(
                trailed.iter().map(|head| Need::Trail { op_queue: head.op_queue, index: head.index + position }),
            );
            step.lend_only_what_stays();
            moves.push(step);
        }
        Ok(moves)
    }

    /// A bare signal, which has no chunk, keeps only its links.
    fn operand(&mut self, planned: Planned, chunk: Option<u32>, lane: usize, side: Side) -> Result<Option<Operand>> {
        let schedule = self.unrolled.schedule();
        let task = self.unrolled.task();
        let kind = if planned == Planned::Input { 0 } else { planned.form() as u8 + 1 };
        let block = |extent, chunk| if extent == BufferExtent::Own { 0 } else { schedule.block(chunk) };
        let (place, index) = match (planned, chunk) {
            (Planned::Peer(peer, _), _) => return self.link(peer, lane, side, kind).map(Some),
            (Planned::Switch(..), _) => unreachable!("an unrolled schedule has no switch"),
            (_, None) => return Ok(None),
            (Planned::Input, Some(chunk)) => (Place::Input, block(task.input(), chunk)),
            (Planned::Output, Some(chunk)) => (Place::Output, block(task.output(), chunk)),
            (Planned::Scratch(buffer, _), Some(chunk)) => {
                (Place::Scratch, u32::from(buffer) * schedule.scratch_chunks + chunk % schedule.scratch_chunks)
            }
        };
        Ok(Some(Operand { place, index, kind, may_lend: true }))
    }

    fn link(&mut self, peer: Rank, lane: usize, side: Side, kind: u8) -> Result<Operand> {
        let lanes = self.lanes.entry((peer, side)).or_default();
        // Lanes are lowered in order.
        if lanes.last() != Some(&lane) {
            lanes.push(lane);
        }
        let link = (self.open)(End::of_collectives(peer, lanes.len() - 1, side, self.variant.width)?)?;
        Ok(self.builder.link(link, kind, self.variant.lends && side == Side::Sending))
    }
}
