//! What can be wrong with a schedule, and where.

use std::{error, fmt};

use crate::{Rank, Turn, Unrolled};

/// Why schedules were rejected.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flaw {
    /// The sort of mistake.
    pub kind: FlawKind,
    /// Where it shows, unless no one round is to blame; then the cause names the rank.
    pub site: Option<Site>,
    /// The mistake in plain words.
    pub cause: String,
}

/// The sorts of mistake that the verifier looks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FlawKind {
    /// The question was wrong: no ranks, no such root, or a collective that the algorithm does not support.
    Request,
    /// A number is out of range, a part is missing, or ranks disagree on the chunks, scratch buffers or lanes.
    Malformed,
    /// A step writes the input, or touches a chunk that the rank's input, output or scratch does not hold.
    OutOfBounds,
    /// A rank links to itself, or uses a link twice in a round.
    LinkMisuse,
    /// A send has no receive, or a receive no send.
    Unmatched,
    /// The ends of a link, or of a step, could differ in length.
    Length,
    /// Forms or wire formats disagree, forms move backwards, or a final result is folded.
    Form,
    /// Steps of one round touch the same memory, other than by a trailing write.
    Overlap,
    /// Lanes touch the same memory, one of them writing, and no wait orders them.
    Race,
    /// Steps wait for each other's slices in a circle.
    Cycle,
    /// Rounds cannot all finish unless links buffer, or wait for each other.
    Deadlock,
    /// A step reads what nothing has written.
    Unwritten,
    /// In place, a step reads input that the output has already replaced.
    Clobbered,
    /// An output is not written, or lacks a rank's input.
    Lost,
    /// An output has a rank's input twice.
    CountedTwice,
    /// An output has something that does not belong there.
    Misplaced,
    /// Ranks fold in different orders, so their floats could differ.
    Divergent,
    /// An output has a value that was quantised more than twice.
    Requantised,
    /// A rank can leave a barrier before another has entered.
    Unsynchronised,
}

/// A place in the schedules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    /// Whose schedule.
    pub rank: Rank,
    /// Index into its lanes.
    pub lane: usize,
    /// Index into that lane.
    pub round: usize,
    /// Which repeat of that round, from zero.
    pub turn: u32,
    /// Index into its steps, unless the round as a whole is meant.
    pub step: Option<usize>,
}

impl Site {
    pub(super) fn of_round(rank: Rank, lane: usize, round: usize) -> Self {
        Self { rank, lane, round, turn: 0, step: None }
    }

    pub(super) fn of_turn(unrolled: &Unrolled, turn: &Turn) -> Self {
        Self { turn: turn.repeat, ..Self::of_round(unrolled.task().rank, turn.round.lane, turn.round.round) }
    }

    pub(super) fn at_step(self, step: usize) -> Self {
        Self { step: Some(step), ..self }
    }
}

impl FlawKind {
    pub(super) fn at(self, site: Site, cause: String) -> Flaw {
        Flaw { kind: self, site: Some(site), cause }
    }

    pub(super) fn anywhere(self, cause: String) -> Flaw {
        Flaw { kind: self, site: None, cause }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "rank {}, lane {}, round {}", self.rank, self.lane, self.round)?;
        if self.turn > 0 {
            write!(out, " (repeat {})", self.turn)?;
        }
        self.step.map_or(Ok(()), |step| write!(out, ", step {step}"))
    }
}

impl fmt::Display for Flaw {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(site) = self.site {
            write!(out, "{site}: ")?;
        }
        out.write_str(&self.cause)
    }
}

impl error::Error for Flaw {}
