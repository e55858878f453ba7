//! Conflicts over a rank's memory: between the steps of a round, and between lanes.

use super::FlawKind::{Deadlock, Overlap, Race};
use super::{Flaw, Site};
use crate::Operand::{Input, Output, Scratch};
use crate::{MAX_LANES, Operand, Rank, Round, Schedule, Step};

/// One step's read or write of one chunk.
#[derive(Clone, Copy)]
struct Access {
    /// The buffer and the chunk. Input and output share a buffer, as they do in place.
    cell: (Option<u8>, u32),
    operand: Operand,
    writes: bool,
    site: Site,
}

impl Access {
    /// What `self` and `other` both touch, in words.
    fn contested(&self, other: &Self) -> String {
        let name = if self.operand == other.operand { self.operand.to_string() } else { "the buffer in place".into() };
        format!("chunk {} of {name}", self.cell.1)
    }

    fn verb(&self) -> &'static str {
        if self.writes { "writes" } else { "reads" }
    }
}

/// Adds the accesses of the turn of `round` that `site` names.
fn gather(accesses: &mut Vec<Access>, round: &Round, site: Site, chunks: u32) {
    for (index, step) in round.steps.iter().enumerate() {
        let (site, (read, written)) = (site.at_step(index), step.spans(site.turn, chunks));
        for (operands, span, writes) in [(&step.sources, read, false), (&step.destinations, written, true)] {
            for &operand in operands {
                let buffer = match operand {
                    Input | Output => None,
                    Scratch(buffer, _) => Some(buffer),
                    Operand::Peer(..) | Operand::Switch(..) => continue,
                };
                accesses.extend(span.iter(chunks).map(|chunk| Access { cell: (buffer, chunk), operand, writes, site }));
            }
        }
    }
}

/// Each write, paired with every other access to its cell.
fn conflicts(accesses: &mut [Access]) -> impl Iterator<Item = (&Access, &Access)> {
    accesses.sort_by_key(|access| access.cell);
    accesses.chunk_by(|left, right| left.cell == right.cell).flat_map(|cell| {
        let writes = cell.iter().enumerate().filter(|(_, access)| access.writes);
        writes.flat_map(|(at, write)| cell[..at].iter().chain(&cell[at + 1..]).map(move |other| (write, other)))
    })
}

/// Checks one turn of a round. Returns, in order, the pairs of a step that writes and an earlier one that it trails.
pub(super) fn check_turn(round: &Round, site: Site, chunks: u32) -> Result<Vec<(usize, usize)>, Flaw> {
    let mut accesses = Vec::new();
    gather(&mut accesses, round, site, chunks);
    let mut trails = Vec::new();
    for (write, other) in conflicts(&mut accesses) {
        let [writer, reader] = [write, other].map(|access| access.site.step.expect("accesses belong to steps"));
        let fault = if other.writes {
            "also writes"
        } else if reader > writer {
            "reads, and a write trails only earlier steps"
        } else if trails.last() == Some(&(writer, reader)) {
            continue;
        } else if in_step(&round.steps[reader], &round.steps[writer], site.turn, chunks) {
            trails.push((writer, reader));
            continue;
        } else {
            "reads as part of a different list of chunks"
        };
        let cause = format!("writes {}, which step {reader} {fault}", write.contested(other));
        return Err(Overlap.at(write.site, cause));
    }
    trails.retain(|(writer, reader)| writer != reader);
    trails.sort_unstable();
    trails.dedup();
    Ok(trails)
}

/// Whether the one step reads the very chunks that the other writes, in the same order.
fn in_step(reader: &Step, writer: &Step, turn: u32, chunks: u32) -> bool {
    let read = reader.spans(turn, chunks).0;
    let written = writer.spans(turn, chunks).1;
    read == written || read.iter(chunks).eq(written.iter(chunks))
}

/// For each lane, how many of its rounds have surely finished.
type Clock = [usize; MAX_LANES];

/// The clock at the start of each round, by lane and round.
fn clocks(rank: Rank, schedule: &Schedule) -> Result<Vec<Vec<Clock>>, Flaw> {
    let lanes = &schedule.lanes;
    let mut clocks = vec![Vec::<Clock>::new(); lanes.len()];
    let next = |clocks: &[Vec<Clock>], lane: usize| lanes[lane].get(clocks[lane].len());
    let can_start =
        |clocks: &[Vec<Clock>], round: &Round| round.after.is_none_or(|id| id.round < clocks[id.lane].len());
    while let Some((lane, round)) =
        (0..lanes.len()).find_map(|lane| Some((lane, next(&clocks, lane).filter(|round| can_start(&clocks, round))?)))
    {
        let mut clock = clocks[lane].last().copied().unwrap_or_default();
        if let Some(after) = round.after {
            let awaited = clocks[after.lane][after.round];
            clock = std::array::from_fn(|lane| clock[lane].max(awaited[lane]));
            clock[after.lane] = clock[after.lane].max(after.round + 1);
        }
        clock[lane] = clocks[lane].len();
        clocks[lane].push(clock);
    }
    match (0..lanes.len()).find(|&lane| next(&clocks, lane).is_some()) {
        Some(lane) => {
            let site = Site::of_round(rank, lane, clocks[lane].len());
            Err(Deadlock.at(site, "never starts, because lanes wait for each other in a circle".into()))
        }
        None => Ok(clocks),
    }
}

/// Checks that waits order all conflicts between lanes. Only the same tile matters: each tile in flight has its own
/// elements and its own scratch.
pub(super) fn check_lanes(rank: Rank, schedule: &Schedule) -> Result<(), Flaw> {
    if schedule.lanes.len() < 2 {
        return Ok(());
    }
    let clocks = clocks(rank, schedule)?;
    let mut accesses = Vec::new();
    for (lane, rounds) in schedule.lanes.iter().enumerate() {
        for (index, round) in rounds.iter().enumerate() {
            for turn in 0..round.repeat {
                gather(&mut accesses, round, Site { turn, ..Site::of_round(rank, lane, index) }, schedule.chunks);
            }
        }
    }
    let precedes = |early: Site, late: Site| early.round < clocks[late.lane][late.round][early.lane];
    let ordered = |one: Site, two: Site| one.lane == two.lane || precedes(one, two) || precedes(two, one);
    match conflicts(&mut accesses).find(|(write, other)| !ordered(write.site, other.site)) {
        Some((write, other)) => {
            let what = write.contested(other);
            let verb = other.verb();
            Err(Race.at(write.site, format!("writes {what}, which {} {verb}, and no wait orders the two", other.site)))
        }
        None => Ok(()),
    }
}
