//! An unrolled schedule bound to one communicator's links, and the loop that runs it.
//!
//! [`Program::lower`] builds it once. Each call then uses [`Program::rewind`], or [`Program::resume`] after the fast
//! path has given up, and [`Program::advance`] until it has finished.

use std::ops::Range;

use tutti_plan::segments::{Access, Dimensions, Segmentation};
use tutti_plan::{Action, Operand, Strategy, TurnId, Unrolled, When, WireFormat};
use tutti_sys::error::Result;

use crate::links::{LinkId, Links};
use crate::transfer::Transfer;
use crate::transfer::context::{BoundOperand, CallContext, Place};

/// A schedule with its peers resolved to links. It serves every count and type.
pub struct Program {
    pub strategy: Strategy,
    pub dimensions: Dimensions,
    /// It is for the board. It then has ranks in place of links, and no sends, and this module cannot run it.
    pub is_posted: bool,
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

/// One turn of the unrolled schedule.
pub struct Round {
    pub moves: Range<usize>,
    after: Option<TurnId>,
}

/// A transfer, and its place in the schedule.
pub struct Move {
    pub transfer: Transfer,
    pub read: Access,
    pub written: Access,
    /// The earlier moves of the round that it must not overtake.
    trails: Box<[(usize, When)]>,
    /// When a later move of the round overwrites its source.
    overwritten: When,
    /// It copies the input to the output, which an in-place call skips.
    pub mirrors: bool,
}

/// What a pass over a program achieved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    Stalled,
    Moved,
    Finished,
}

impl Program {
    /// `unrolled` is the schedule of `strategy`.
    pub fn lower(strategy: Strategy, unrolled: &Unrolled, is_posted: bool, links: &mut Links) -> Result<Self> {
        let mut lanes = Vec::new();
        for (channel, turns) in unrolled.lanes().iter().enumerate() {
            let mut rounds = Vec::with_capacity(turns.len());
            let mut moves = Vec::new();
            for turn in turns {
                let first = moves.len();
                // The moves of each of the turn's steps so far.
                let mut steps = Vec::new();
                for action in unrolled.actions(turn) {
                    let start = moves.len();
                    let link = |peer| if is_posted { Ok(peer as LinkId) } else { links.with(peer, channel) };
                    lower_step(&action, &steps, link, &mut moves)?;
                    steps.push(start..moves.len());
                }
                if is_posted {
                    moves.retain(|it| it.transfer.sends.is_empty());
                }
                rounds.push(Round { moves: first..moves.len(), after: turn.after });
            }
            lanes.push(Lane { rounds: rounds.into(), moves: moves.into(), segment: 0, round: 0, open: 0 });
        }
        let dimensions = Dimensions::new(&strategy, unrolled.task(), unrolled.schedule());
        Ok(Self { strategy, dimensions, is_posted, lanes: lanes.into() })
    }

    /// Makes ready for a call.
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

    /// Moves at most one fragment of every transfer that is ready.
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
        let passed = |id: TurnId| (self.lanes[id.lane].segment, self.lanes[id.lane].round) > (lane.segment, id.turn);
        lane.rounds[lane.round].after.is_none_or(passed)
            && self.lanes.iter().all(|other| lane.segment < other.segment + segmentation.in_flight)
    }

    /// The transfers that are under way.
    pub fn open_transfers(&self) -> impl Iterator<Item = &Transfer> {
        let started = self.lanes.iter().filter(|lane| lane.open > 0);
        let moves = started.flat_map(|lane| &lane.moves[lane.rounds[lane.round].moves.clone()]);
        moves.map(|it| &it.transfer).filter(|transfer| !transfer.is_done())
    }
}

impl Lane {
    #[inline]
    fn start_round(&mut self, context: &CallContext, segmentation: &Segmentation) {
        self.open = 0;
        for it in &mut self.moves[self.rounds[self.round].moves.clone()] {
            segmentation.cut(&it.read, &it.written, self.segment, &mut it.transfer.pieces);
            if (it.mirrors && context.is_in_place) || (context.skips_empty && it.transfer.pieces.is_empty()) {
                it.transfer.skip();
            } else {
                it.transfer.start(context, !it.overwritten.holds(context.is_in_place));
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

    /// # Safety
    /// The context's buffers must be valid for the segmentation.
    #[inline]
    unsafe fn advance(&mut self, context: &CallContext, links: &mut Links) -> Result<bool> {
        let mut moved = false;
        for at in self.rounds[self.round].moves.clone() {
            if self.moves[at].transfer.is_done() {
                continue;
            }
            let ahead = self.moves[at].trails.iter().filter(|(_, when)| when.holds(context.is_in_place));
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

/// Appends the one or two moves of a step to those of its lane. `earlier` has the moves of its turn's earlier steps.
fn lower_step(
    action: &Action,
    earlier: &[Range<usize>],
    mut link: impl FnMut(u32) -> Result<LinkId>,
    moves: &mut Vec<Move>,
) -> Result<()> {
    let sources: Vec<_> = action.sources().collect();
    let (sent, kept): (Vec<_>, Vec<_>) = action.destinations().partition(|operand| operand.peer().is_some());
    let mut make = |kept: &[Operand], sent: &[Operand]| -> Result<Move> {
        let bound_sources = bind(&sources, &mut link)?;
        let sends = bind(sent, &mut link)?;
        let sent_class = sends.first().map_or(0, |operand| operand.class);
        let sends = sends.iter().filter_map(BoundOperand::link).collect();
        Ok(Move {
            transfer: Transfer::new(bound_sources, bind(kept, &mut link)?, sends, sent_class)
                .in_format(action.wire(), action.relays_blocks()),
            read: Access::new(action.read, &sources),
            written: Access::new(action.written, kept),
            trails: Box::default(),
            overwritten: action.is_overwritten(),
            mirrors: action.copies_input_to_output() && !kept.is_empty(),
        })
    };
    let trails = action.trails().flat_map(|(reader, when)| earlier[reader].clone().map(move |at| (at, when)));

    // A copy from memory goes to the peers first, and to this rank's own memory while they read.
    let is_copy_from_memory = matches!(*sources, [source] if source.peer().is_none());
    // In int8 it keeps what the peers decode, so the two cannot be apart.
    if is_copy_from_memory && action.wire() != WireFormat::Int8 && !sent.is_empty() && !kept.is_empty() {
        let leader = moves.len();
        let overwritten = action.is_overwritten().max(action.overwrites_own_source());
        moves.push(Move { overwritten, ..make(&[], &sent)? });
        moves.push(Move { trails: trails.chain([(leader, When::Always)]).collect(), ..make(&kept, &[])? });
    } else {
        moves.push(Move { trails: trails.collect(), ..make(&kept, &sent)? });
    }
    Ok(())
}

fn bind(operands: &[Operand], mut link: impl FnMut(u32) -> Result<LinkId>) -> Result<Box<[BoundOperand]>> {
    let bound = |&operand: &Operand| {
        let place = match operand {
            Operand::Input => return Ok(BoundOperand::INPUT),
            Operand::Output => Place::Output,
            Operand::Scratch(index, _) => Place::Scratch(index),
            Operand::Peer(peer, _) => Place::Link(link(peer)?),
            Operand::Switch(..) => unreachable!("an unrolled schedule has no switch"),
        };
        Ok(BoundOperand { place, class: BoundOperand::class_of(operand.form()) })
    };
    operands.iter().map(bound).collect()
}
