//! A schedule lowered for one communicator, and the loop that runs it.

use std::ops::Range;
use std::sync::Arc;

use tutti_plan::{Layout, Operand, Rank, RoundId, Schedule, Span, Step, Strategy, Task};
use tutti_sys::error::Result;

use super::segmentation::{ScheduleShape, Segmentation, Uses};
use crate::links::{LinkId, Links};
use crate::transfer::Transfer;
use crate::transfer::context::{BoundOperand, CallContext, Place};

/// A schedule with its repeats written out and its peers resolved to links. It serves every count and type.
pub struct Program {
    pub strategy: Strategy,
    pub task: Task,
    pub chunks: u32,
    pub scratch: u8,
    pub room: u32,
    pub order: Option<Arc<[Rank]>>,
    pub lanes: Box<[Lane]>,
}

/// A lane, and how far it has come.
pub struct Lane {
    pub rounds: Box<[Round]>,
    pub moves: Box<[Move]>,
    segment: usize,
    round: usize,
    /// The moves of the current round that are not done; none before it has started.
    open: usize,
}

pub struct Round {
    pub moves: Range<usize>,
    /// In written-out rounds.
    after: Option<RoundId>,
}

/// A transfer, and its place in the schedule.
pub struct Move {
    pub transfer: Transfer,
    pub spans: (Span, Span),
    pub uses: Uses,
    /// The earlier moves of the round that it must not overtake.
    trails: Box<[(usize, When)]>,
    /// When a later move of the round overwrites its source.
    overwritten: When,
    /// It copies the input to the output, which in place is nothing.
    pub mirrors: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum When {
    Never,
    InPlace,
    Always,
}

impl When {
    #[inline(always)]
    fn holds(self, context: &CallContext) -> bool {
        self == Self::Always || (self == Self::InPlace && context.aliased)
    }
}

/// What a pass over a program achieved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    Stalled,
    Moved,
    Finished,
}

impl Program {
    pub fn lower(strategy: Strategy, layout: Option<&Layout>, task: Task, links: &mut Links) -> Result<Self> {
        let schedule = strategy.schedule(&task, layout);
        let written_out = |RoundId { lane, round }| {
            let rounds = schedule.lanes[lane][..=round].iter().map(|round| round.repeat as usize).sum::<usize>();
            RoundId { lane, round: rounds - 1 }
        };
        let mut lanes = Vec::with_capacity(schedule.lanes.len());
        for (channel, lane) in schedule.lanes.iter().enumerate() {
            let mut rounds = Vec::new();
            let mut moves = Vec::new();
            for (round, turn) in lane.iter().flat_map(|round| (0..round.repeat).map(move |turn| (round, turn))) {
                let first = moves.len();
                for step in &round.steps {
                    let mut link = |peer| links.with(step.peer(peer, turn, task.ranks), channel);
                    lower_step(step, step.spans(turn, schedule.chunks), &task, &mut link, first, &mut moves)?;
                }
                rounds.push(Round { moves: first..moves.len(), after: round.after.map(written_out) });
            }
            lanes.push(Lane { rounds: rounds.into(), moves: moves.into(), segment: 0, round: 0, open: 0 });
        }
        let Schedule { chunks, scratch, room, order, .. } = schedule;
        Ok(Self { strategy, task, chunks, scratch, room, order, lanes: lanes.into() })
    }

    /// Makes ready for a call.
    #[inline]
    pub fn shape(&self) -> ScheduleShape<'_> {
        let &Self { chunks, scratch, room, .. } = self;
        ScheduleShape {
            strategy: &self.strategy,
            chunks,
            order: self.order.clone(),
            lanes: self.lanes.len(),
            scratch,
            room,
        }
    }

    pub fn rewind(&mut self, segmentation: &Segmentation) {
        for lane in &mut self.lanes {
            lane.segment = if lane.rounds.is_empty() { segmentation.segments } else { 0 };
            lane.round = 0;
            lane.open = 0;
        }
    }

    /// Makes ready to go on with a call of one lane and one segment, all of whose moves before `next` are done.
    pub fn resume(&mut self, next: usize, context: &CallContext, segmentation: &Segmentation) {
        let lane = &mut self.lanes[0];
        lane.segment = 0;
        lane.round = lane.rounds.partition_point(|round| round.moves.end <= next);
        lane.start_round(context, segmentation);
        let moves = lane.rounds[lane.round].moves.clone();
        lane.moves[moves.start..next].iter_mut().for_each(|done| done.transfer.skip());
        lane.open = lane.moves[moves].iter().filter(|it| !it.transfer.is_done()).count();
    }

    /// Gives every transfer that can move one turn.
    ///
    /// # Safety
    /// The context's buffers must be valid for the segmentation.
    #[inline]
    pub unsafe fn advance(
        &mut self,
        context: &CallContext,
        segmentation: &Segmentation,
        links: &mut Links,
    ) -> Result<Pass> {
        let mut moved = false;
        let mut finished = true;
        for at in 0..self.lanes.len() {
            if self.lanes[at].segment == segmentation.segments {
                continue;
            }
            if self.lanes[at].open == 0 && self.may_start(&self.lanes[at], segmentation) {
                let lane = &mut self.lanes[at];
                lane.start_round(context, segmentation);
                if lane.open == 0 {
                    lane.end_round();
                }
                moved = true;
            }
            let lane = &mut self.lanes[at];
            if lane.open > 0 {
                // SAFETY: passed on from the caller.
                moved |= unsafe { lane.advance(context, links) }?;
            }
            finished &= lane.segment == segmentation.segments;
        }
        Ok(match (finished, moved) {
            (true, _) => Pass::Finished,
            (false, true) => Pass::Moved,
            (false, false) => Pass::Stalled,
        })
    }

    #[inline(always)]
    fn may_start(&self, lane: &Lane, segmentation: &Segmentation) -> bool {
        let passed = |id: RoundId| (self.lanes[id.lane].segment, self.lanes[id.lane].round) > (lane.segment, id.round);
        lane.rounds[lane.round].after.is_none_or(passed)
            && self.lanes.iter().all(|other| lane.segment < other.segment + segmentation.in_flight)
    }

    /// The links of the transfers that are under way.
    pub fn awaited(&self) -> impl Iterator<Item = LinkId> {
        let started = self.lanes.iter().filter(|lane| lane.open > 0);
        let moves = started.flat_map(|lane| &lane.moves[lane.rounds[lane.round].moves.clone()]);
        moves.filter(|it| !it.transfer.is_done()).flat_map(|it| it.transfer.links())
    }
}

impl Lane {
    #[inline]
    fn start_round(&mut self, context: &CallContext, segmentation: &Segmentation) {
        self.open = 0;
        for it in &mut self.moves[self.rounds[self.round].moves.clone()] {
            if it.mirrors && context.aliased {
                it.transfer.skip();
            } else {
                segmentation.cut(it.spans, &it.uses, self.segment, &mut it.transfer.pieces);
                it.transfer.start(context, !it.overwritten.holds(context));
                self.open += 1;
            }
        }
    }

    #[inline(always)]
    fn end_round(&mut self) {
        self.round += 1;
        if self.round == self.rounds.len() {
            self.segment += 1;
            self.round = 0;
        }
    }

    #[inline]
    unsafe fn advance(&mut self, context: &CallContext, links: &mut Links) -> Result<bool> {
        let mut moved = false;
        for at in self.rounds[self.round].moves.clone() {
            if self.moves[at].transfer.is_done() {
                continue;
            }
            let ahead = self.moves[at].trails.iter().filter(|(_, when)| when.holds(context));
            let limit = ahead.map(|&(other, _)| self.moves[other].transfer.done).min().unwrap_or(usize::MAX);
            let transfer = &mut self.moves[at].transfer;
            // SAFETY: passed on from the caller.
            moved |= unsafe { transfer.advance(limit, context, links) }?;
            self.open -= usize::from(transfer.is_done());
        }
        if self.open == 0 {
            self.end_round();
        }
        Ok(moved)
    }
}

/// Appends the moves of one step to those of its round, which start at `first`.
fn lower_step(
    step: &Step,
    spans: (Span, Span),
    task: &Task,
    link: &mut impl FnMut(u32) -> Result<LinkId>,
    first: usize,
    moves: &mut Vec<Move>,
) -> Result<()> {
    let mut resolve = |operands: &[Operand]| -> Result<Vec<BoundOperand>> {
        let operand = |&operand: &Operand| {
            let place = match operand {
                Operand::Input => return Ok(BoundOperand::INPUT),
                Operand::Output => Place::Output,
                Operand::Scratch(index, _) => Place::Scratch(index),
                Operand::Peer(peer, _) => Place::Link(link(peer)?),
                Operand::Switch(..) => unreachable!("no algorithm uses a switch"),
            };
            Ok(BoundOperand { place, class: BoundOperand::class_of(operand.form()) })
        };
        operands.iter().map(operand).collect()
    };
    let sources = resolve(&step.sources)?;
    let (sent, kept): (Vec<BoundOperand>, Vec<BoundOperand>) =
        resolve(&step.destinations)?.iter().partition(|operand| operand.link().is_some());
    let mut add = |kept: &[BoundOperand], sent: &[BoundOperand], leader: Option<usize>| {
        let sent_class = sent.first().map_or(0, |operand| operand.class);
        let transfer = Transfer::new(
            sources[..].into(),
            kept.into(),
            sent.iter().filter_map(BoundOperand::link).collect(),
            sent_class,
        );
        let mirrors = !task.collective.reduces()
            && sources == [BoundOperand::INPUT]
            && kept == [BoundOperand::OUTPUT]
            && spans.0 == spans.1;
        let mut trails = Vec::from_iter(leader.map(|leader| (leader, When::Always)));
        for (at, earlier) in moves.iter_mut().enumerate().skip(first) {
            let when = if mirrors { When::Never } else { overwrites(kept, spans.1, earlier) };
            earlier.overwritten = earlier.overwritten.max(when);
            trails.extend((when != When::Never).then_some((at, when)));
        }
        let uses = [&sources[..], kept].map(|ports| {
            let any = |test: fn(Place) -> bool| ports.iter().any(|operand| test(operand.place));
            [any(|at| at == Place::Input), any(|at| at == Place::Output), any(|at| matches!(at, Place::Scratch(_)))]
        });
        moves.push(Move { transfer, spans, uses, trails: trails.into(), overwritten: When::Never, mirrors });
        moves.len() - 1
    };
    // A copy from memory goes to the peers first, and to this rank's own memory while they read.
    if matches!(*sources, [operand] if operand.link().is_none()) && !sent.is_empty() && !kept.is_empty() {
        let leader = add(&[], &sent, None);
        add(&kept, &[], Some(leader));
    } else {
        add(&kept, &sent, None);
    }
    Ok(())
}

/// When writing `span` of `destinations` destroys what `earlier` reads. Spans that overlap at all are the same.
fn overwrites(destinations: &[BoundOperand], span: Span, earlier: &Move) -> When {
    if span.len == 0 || (span.first(), span.len) != (earlier.spans.0.first(), earlier.spans.0.len) {
        return When::Never;
    }
    let clash = |(written, read): (&BoundOperand, &BoundOperand)| match (written.place, read.place) {
        (Place::Output, Place::Input) => When::InPlace,
        (written, read) if written == read => When::Always,
        _ => When::Never,
    };
    let pairs =
        destinations.iter().flat_map(|written| earlier.transfer.sources.iter().map(move |read| (written, read)));
    pairs.map(clash).max().unwrap_or(When::Never)
}
