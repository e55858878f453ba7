//! What a schedule means: its repeats written out, its peers resolved, and the orders among its steps.
//!
//! The verifier checks an [`Unrolled`] schedule, and both engines run one. Steps are ordered in three ways:
//!
//! 1. The [`Turn`]s of a lane run one after another.
//! 2. A turn may wait for [a turn of another lane](Turn::after).
//! 3. Within a turn, a step that overwrites what an earlier one reads [trails](Action::trails) it, slice by slice.

use std::ops::Range;

use crate::Operand::{Input, Output, Peer, Scratch};
use crate::{Operand, Round, RoundId, Schedule, Span, Step, Task, WireFormat};

/// One rank's schedule, written out.
///
/// The only public way to make one is [`Strategy::unroll`](crate::Strategy::unroll). So it is either of a built-in
/// algorithm, or of schedules that have been [`Proved`](crate::Proved).
pub struct Unrolled {
    task: Task,
    schedule: Schedule,
    lanes: Vec<Vec<Turn>>,
    /// Those of each turn lie together, in the order of their writers and then of their readers.
    trails: Vec<Trail>,
}

/// One repeat of one round.
pub struct Turn {
    /// The round in the schedule.
    pub round: RoundId,
    /// Which of its repeats this is, from zero.
    pub repeat: u32,
    /// A turn of another lane that must have finished the same segment before this one starts.
    pub after: Option<TurnId>,
    trails: Range<usize>,
}

/// Names a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TurnId {
    /// Index into [`Unrolled::lanes`].
    pub lane: usize,
    /// Index into that lane.
    pub turn: usize,
}

/// In which calls two operands are the same memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum When {
    /// In none.
    Never,
    /// In those whose input and output are one buffer.
    InPlace,
    /// In all.
    Always,
}

impl When {
    /// Whether a call is among them.
    #[inline(always)]
    pub fn holds(self, is_in_place: bool) -> bool {
        self == Self::Always || (self == Self::InPlace && is_in_place)
    }
}

/// A step of a turn overwrites what another reads. Both are named by their index in the round.
#[derive(Clone, Copy)]
struct Trail {
    writer: usize,
    reader: usize,
    when: When,
}

/// One step in one turn.
#[derive(Clone, Copy)]
pub struct Action<'a> {
    /// Its index in the round.
    pub index: usize,
    /// The chunks that it reads.
    pub read: Span,
    /// The chunks that it writes.
    pub written: Span,
    pub(crate) step: &'a Step,
    repeat: u32,
    unrolled: &'a Unrolled,
    trails: &'a [Trail],
}

/// For each round of a lane, how many turns have run when it has finished.
fn round_ends(rounds: &[Round]) -> Vec<usize> {
    let mut turns = 0;
    let end = |round: &Round| {
        turns += round.repeat as usize;
        turns
    };
    rounds.iter().map(end).collect()
}

impl Unrolled {
    /// The rounds that the schedule waits for must exist.
    pub(crate) fn new(schedule: Schedule, task: Task) -> Self {
        let mut this = Self { task, schedule, lanes: Vec::new(), trails: Vec::new() };
        let mut trails = Vec::new();
        let ends = Vec::from_iter(this.schedule.lanes.iter().map(|rounds| round_ends(rounds)));
        let last_turn = |RoundId { lane, round }| TurnId { lane, turn: ends[lane][round] - 1 };
        for (lane, rounds) in this.schedule.lanes.iter().enumerate() {
            let mut turns = Vec::new();
            for (index, round) in rounds.iter().enumerate() {
                for repeat in 0..round.repeat {
                    let after = round.after.filter(|_| repeat == 0).map(last_turn);
                    let mut turn = Turn { round: RoundId { lane, round: index }, repeat, after, trails: 0..0 };
                    let first = trails.len();
                    this.find_trails(&turn, &mut trails);
                    turn.trails = first..trails.len();
                    turns.push(turn);
                }
            }
            this.lanes.push(turns);
        }
        this.trails = trails;
        this
    }

    /// Adds each pair of a step that writes and an earlier step that reads the same list of chunks in the same memory.
    /// The verifier refuses every other overlap.
    fn find_trails(&self, turn: &Turn, trails: &mut Vec<Trail>) {
        // Sorted, so that a round with a step for each rank does not take the square of the ranks.
        let mut readers: Vec<_> = self.actions(turn).filter(|action| action.read.len > 0).collect();
        readers.sort_by_key(|reader| reader.read.first());
        let writes_memory = |action: &Action| action.step.destinations.iter().any(|operand| operand.peer().is_none());
        for writer in self.actions(turn).filter(|action| action.written.len > 0 && writes_memory(action)) {
            let first = readers.partition_point(|reader| reader.read.first() < writer.written.first());
            let same_start = readers[first..].iter().take_while(|reader| reader.read.first() == writer.written.first());
            for reader in same_start.filter(|reader| reader.index < writer.index) {
                let when = writer.overwrites(reader);
                if when != When::Never {
                    trails.push(Trail { writer: writer.index, reader: reader.index, when });
                }
            }
        }
    }

    /// Whose part in which collective it is.
    pub fn task(&self) -> Task {
        self.task
    }

    /// The schedule that was written out.
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// The turns of each lane.
    pub fn lanes(&self) -> &[Vec<Turn>] {
        &self.lanes
    }

    /// The steps of one of its turns.
    pub fn actions<'a>(&'a self, turn: &'a Turn) -> impl ExactSizeIterator<Item = Action<'a>> {
        (0..self.steps(turn).len()).map(move |index| self.action(turn, index))
    }

    pub(crate) fn action<'a>(&'a self, turn: &Turn, index: usize) -> Action<'a> {
        let step = &self.steps(turn)[index];
        let (read, written) = step.spans(turn.repeat, self.schedule.chunks);
        let trails = &self.trails[turn.trails.clone()];
        Action { index, read, written, step, repeat: turn.repeat, unrolled: self, trails }
    }

    pub(crate) fn steps(&self, turn: &Turn) -> &[Step] {
        &self.schedule.lanes[turn.round.lane][turn.round.round].steps
    }
}

impl<'a> Action<'a> {
    /// What it folds, from left to right.
    pub fn sources(&self) -> impl Iterator<Item = Operand> + Clone + use<'a> {
        self.resolved(&self.step.sources)
    }

    /// Where the result goes.
    pub fn destinations(&self) -> impl Iterator<Item = Operand> + Clone + use<'a> {
        self.resolved(&self.step.destinations)
    }

    fn resolved(&self, operands: &'a [Operand]) -> impl Iterator<Item = Operand> + Clone + use<'a> {
        let &Self { step, repeat, unrolled, .. } = self;
        operands.iter().map(move |&operand| match operand {
            Peer(peer, form) => Peer(step.peer(peer, repeat, unrolled.task.ranks), form),
            memory => memory,
        })
    }

    /// How its links carry elements between hosts.
    pub fn wire(&self) -> WireFormat {
        self.step.wire
    }

    /// See [`Step::relays_blocks`].
    pub fn relays_blocks(&self) -> bool {
        self.step.relays_blocks()
    }

    /// The earlier steps of its turn that must have read a slice before it may write that slice.
    pub fn trails(&self) -> impl Iterator<Item = (usize, When)> + use<'a> {
        let index = self.index;
        let first = self.trails.partition_point(|trail| trail.writer < index);
        self.trails[first..]
            .iter()
            .take_while(move |trail| trail.writer == index)
            .map(|trail| (trail.reader, trail.when))
    }

    /// When it [trails](Self::trails) the step of index `reader`.
    pub(crate) fn when_trailing(&self, reader: usize) -> When {
        let found = self.trails.binary_search_by_key(&(self.index, reader), |trail| (trail.writer, trail.reader));
        found.map_or(When::Never, |at| self.trails[at].when)
    }

    /// When a later step of its turn overwrites one of its sources. A peer must then not read that source directly.
    pub fn is_overwritten(&self) -> When {
        let later = self.trails.iter().filter(|trail| trail.reader == self.index);
        later.map(|trail| trail.when).max().unwrap_or(When::Never)
    }

    /// When it overwrites one of its own sources.
    pub fn overwrites_own_source(&self) -> When {
        self.overwrites(self)
    }

    /// Whether it copies the input to the same chunks of the output. In place, an engine leaves that write out.
    pub fn copies_input_to_output(&self) -> bool {
        // A reduction may scale or divide even a single input.
        !self.unrolled.task.collective.reduces()
            && !self.step.quantises()
            && self.step.sources == [Input]
            && self.step.destinations.iter().filter(|destination| destination.peer().is_none()).eq(&[Output])
            && self.read == self.written
    }

    /// Whether it writes the very chunks that `reader` reads, in the same order.
    pub(crate) fn is_aligned_with(&self, reader: &Self) -> bool {
        let chunks = self.unrolled.schedule.chunks;
        self.written == reader.read || self.written.iter(chunks).eq(reader.read.iter(chunks))
    }

    fn overwrites(&self, reader: &Self) -> When {
        let same_memory = |written: Operand, read: Operand| match (written, read) {
            (Output, Input) if !self.copies_input_to_output() => When::InPlace,
            (Output, Output) => When::Always,
            (Scratch(written, _), Scratch(read, _)) if written == read => When::Always,
            _ => When::Never,
        };
        let mut when = When::Never;
        for &written in self.step.destinations.iter().filter(|destination| destination.peer().is_none()) {
            when = reader.step.sources.iter().map(|&read| same_memory(written, read)).fold(when, When::max);
        }
        if when != When::Never && self.written.len > 0 && self.is_aligned_with(reader) { when } else { When::Never }
    }
}
