//! Rewrites a team's flat schedule in the ranks, chunks, buffers and lanes of the whole communicator.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::{Hierarchy, Stage};
use crate::Operand::{Input, Output, Peer, Scratch};
use crate::{
    Algorithm, Collective, Form, Lane, MAX_LANES, Operand, Rank, RepeatStride, Round, RoundId, Schedule, Span, Step,
    Task, Window,
};

/// A stage, with what all ranks must agree on about it, whether or not they take part.
#[derive(Clone)]
pub(super) struct Slot {
    pub stage: Stage,
    pub algorithm: Algorithm,
    /// How the largest team cuts its buffer.
    pub chunks: u32,
    /// The first of the algorithm's own scratch buffers, if it has any.
    pub scratch: Option<u8>,
    lane: usize,
}

/// The ranks that run a stage together.
pub(super) struct Team<'a> {
    pub size: u32,
    /// This rank's number in the team, and the root's.
    pub own: u32,
    pub root: u32,
    pub member: &'a dyn Fn(u32) -> Rank,
}

/// Which of the communicator's chunks a team's chunks stand for.
pub(super) enum Cut<'a> {
    /// These, shared out as evenly as can be.
    Even(Range<u32>),
    /// Member `i`'s block is from `bound(i)` up to `bound(i + 1)`.
    Blocks(&'a dyn Fn(u32) -> u32),
    /// None: every transfer is a bare signal.
    Signals,
}

/// What stands for a team's input and output. They may be the same, as in a call in place.
#[derive(Clone, Copy)]
pub(super) struct Flow {
    pub from: Operand,
    pub into: Operand,
    /// The form in which a member's contribution to a reduction travels.
    pub sent: Form,
}

/// Builds one rank's schedule, stage by stage.
pub(super) struct Composer {
    pub slots: Vec<Slot>,
    lanes: Vec<Lane>,
    scratch: u8,
    /// The rounds that end the latest stage in which this rank did anything.
    frontier: Vec<RoundId>,
}

impl Slot {
    /// The flat schedule of one member of a team.
    pub fn schedule(&self, ranks: u32, rank: u32, root: u32) -> Schedule {
        self.algorithm.schedule(&Task { collective: self.stage.collective, ranks, rank, root })
    }
}

impl Flow {
    pub fn new(from: Operand, into: Operand) -> Self {
        Self { from, into, sent: from.form() }
    }

    fn operand(self, operand: Operand, slot: &Slot, peer: impl Fn(u32) -> Rank) -> Operand {
        let form = |form| match form {
            Form::Raw => self.sent,
            // The root of a scatter leaves its blocks in its input.
            Form::Final if self.into != Input => self.into.form(),
            other => other,
        };
        match operand {
            Input => self.from,
            Output => self.into,
            Scratch(index, kept) => Scratch(slot.scratch.unwrap_or(0) + index, form(kept)),
            Peer(member, sent) => Peer(peer(member), form(sent)),
            Operand::Switch(..) => unreachable!("no algorithm uses a switch"),
        }
    }
}

impl Composer {
    /// Assigns lanes and scratch buffers to the stages. The outermost stage always starts at lane 0, so that all
    /// collectives share their links between hosts, each of which costs a socket.
    pub fn new(hierarchy: &Hierarchy) -> Self {
        let probe = |(stage, algorithm): &(Stage, Algorithm)| {
            let slot = Slot { stage: *stage, algorithm: algorithm.clone(), chunks: 0, scratch: None, lane: 0 };
            let schedule = slot.schedule(stage.ranks, stage.ranks - 1, 0);
            (slot, schedule)
        };
        let probes: Vec<_> = hierarchy.stages.iter().map(probe).collect();
        let mut lanes = probes.iter().find(|(slot, _)| slot.stage.tier == 0).map_or(0, |(_, top)| top.lanes.len());
        // If lanes run out, neighbouring stages share. A stage up never shares with one down, which would end overlap.
        let mut limit = usize::midpoint(lanes, MAX_LANES);
        let mut slots = Vec::new();
        let mut scratch = 0;
        let mut shared = HashMap::new();
        for (mut slot, probe) in probes {
            if slot.stage.tier == 0 {
                limit = MAX_LANES;
            } else {
                lanes = (lanes + probe.lanes.len()).min(limit);
                slot.lane = lanes - probe.lanes.len();
            }
            if probe.scratch > 0 {
                // Stages run one after another, so they can share buffers that they use in the same form. An exclusive
                // scan may keep contributions, whose form depends on the level.
                let kind = slot.stage.collective;
                let key = (kind.reduces(), probe.scratch, (kind == Collective::ExclusiveScan).then_some(slots.len()));
                slot.scratch = Some(*shared.entry(key).or_insert_with(|| {
                    scratch += probe.scratch;
                    scratch - probe.scratch
                }));
            }
            slots.push(Slot { chunks: probe.chunks, ..slot });
        }
        Self { slots, lanes: vec![Vec::new(); lanes], scratch, frontier: Vec::new() }
    }

    /// A new scratch buffer. All ranks must ask for the same ones.
    pub fn buffer(&mut self, form: Form) -> Operand {
        self.scratch += 1;
        Scratch(self.scratch - 1, form)
    }

    /// Adds this rank's part in a stage.
    pub fn run(&mut self, slot: &Slot, team: &Team, cut: &Cut, flow: Flow) {
        let flat = slot.schedule(team.size, team.own, team.root);
        // Repeats survive where a stride still means the same, which keeps a ring over many hosts small.
        let scale = match cut {
            Cut::Even(all) if all.len().is_multiple_of(flat.chunks as usize) => Some(all.len() as u32 / flat.chunks),
            _ => None,
        };
        let rewrite = |step: &Step, turn| {
            let span = cut.span(step.spans(turn, flat.chunks).0, flat.chunks);
            let peer = |member| (team.member)(step.peer(member, turn, team.size));
            let [sources, mut destinations] = [&step.sources, &step.destinations].map(|operands| {
                let needed = operands.iter().filter(|operand| span.len > 0 || operand.peer().is_some());
                needed.map(|&operand| flow.operand(operand, slot, peer)).collect::<Vec<_>>()
            });
            destinations.retain(|&destination| destination.peer().is_some() || sources != [destination]);
            let works = match cut {
                Cut::Signals => sources.len() + destinations.len() > 0,
                _ => span.len > 0 && !destinations.is_empty(),
            };
            let repeat_stride =
                RepeatStride { chunks: step.repeat_stride.chunks * scale.unwrap_or(0) as i32, peers: 0 };
            works.then(|| Step { repeat_stride, ..Step::new(span, sources, destinations) })
        };
        self.add(slot, &flat, |round| {
            if scale.is_some() && round.steps.iter().all(|step| step.repeat_stride.peers == 0) {
                vec![Round::repeated(round.repeat, round.steps.iter().filter_map(|step| rewrite(step, 0)))]
            } else {
                written_out(round, rewrite)
            }
        });
    }

    /// Adds the rounds that `rewrite` makes of each of `flat`'s, to start when the rank's previous stage has ended.
    pub fn add(&mut self, slot: &Slot, flat: &Schedule, rewrite: impl Fn(&Round) -> Vec<Round>) {
        // For each round of `flat`, the last round that has been added to its lane up to there.
        let mut ends: Vec<Vec<Option<RoundId>>> = Vec::new();
        for (lane, rounds) in (slot.lane..).zip(&flat.lanes) {
            let mut waits = self.frontier.clone();
            let mut last = None;
            let mut own_ends = Vec::new();
            for round in rounds {
                waits.extend(round.after.and_then(|id| ends[id.lane][id.round]));
                for round in rewrite(round).into_iter().filter(|round| !round.steps.is_empty()) {
                    last = Some(self.push(lane, round, std::mem::take(&mut waits)));
                }
                own_ends.push(last);
            }
            ends.push(own_ends);
        }
        let frontier: Vec<_> = ends.iter().filter_map(|lane| *lane.last()?).collect();
        if !frontier.is_empty() {
            self.frontier = frontier;
        }
    }

    /// Adds a step without links, after all that the rank has done so far.
    pub fn local(&mut self, step: Step) {
        let waits = std::mem::take(&mut self.frontier);
        let lane = waits.first().map_or(self.slots[0].lane, |last| last.lane);
        self.frontier = vec![self.push(lane, Round::new([step]), waits)];
    }

    fn push(&mut self, lane: usize, round: Round, mut waits: Vec<RoundId>) -> RoundId {
        waits.retain(|awaited| awaited.lane != lane);
        let after = waits.pop();
        let rounds = &mut self.lanes[lane];
        // A round waits for one other, so each further wait takes an empty round.
        rounds.extend(waits.into_iter().map(|awaited| Round { after: Some(awaited), ..Round::new([]) }));
        rounds.push(Round { after, ..round });
        RoundId { lane, round: rounds.len() - 1 }
    }

    pub fn finish(self, chunks: u32, scratch_chunks: u32, order: Option<Arc<[Rank]>>) -> Schedule {
        Schedule { chunks, scratch: self.scratch, scratch_chunks, order, lanes: self.lanes }
    }
}

/// A round for each repeat of `round`, of the steps that `rewrite` makes for that turn.
pub(super) fn written_out(round: &Round, rewrite: impl Fn(&Step, u32) -> Option<Step>) -> Vec<Round> {
    (0..round.repeat).map(|turn| Round::new(round.steps.iter().filter_map(|step| rewrite(step, turn)))).collect()
}

impl Cut<'_> {
    /// The chunks that a range of the team's `parts` chunks stands for. Both may wrap around.
    fn span(&self, span: Span, parts: u32) -> Span {
        debug_assert!((span.run, span.stride) == (1, 1), "only an alltoall has strided spans");
        let bound = |part: u32| match self {
            Self::Even(all) => all.start + (all.len() as u64 * u64::from(part) / u64::from(parts)) as u32,
            Self::Blocks(bound) => bound(part),
            Self::Signals => 0,
        };
        let base = bound(0);
        let start = bound(span.start);
        let end = span.start + span.len;
        let size = bound(parts) - base;
        match if end <= parts { bound(end) } else { size + bound(end - parts) } - start {
            0 => Span::EMPTY,
            len => Span { window: Window { base, size }, ..Span::range((start - base) % size, len) },
        }
    }
}
