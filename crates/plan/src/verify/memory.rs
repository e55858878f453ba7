//! Conflicts over a rank's memory: between the steps of a round, and between lanes.

use super::FlawKind::{Deadlock, Overlap, Race};
use super::{Flaw, Site};
use crate::Operand::{Input, Output, Scratch};
use crate::{MAX_LANES, Operand, Rank, Round, Schedule, Turn, Unrolled, When};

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

/// The buffer of an [`Access::cell`], unless the operand is a link.
fn buffer(operand: Operand) -> Option<Option<u8>> {
    match operand {
        Input | Output => Some(None),
        Scratch(buffer, _) => Some(Some(buffer)),
        Operand::Peer(..) | Operand::Switch(..) => None,
    }
}

/// Adds the accesses of one turn.
fn gather(accesses: &mut Vec<Access>, unrolled: &Unrolled, turn: &Turn) {
    let chunks = unrolled.schedule().chunks;
    for action in unrolled.actions(turn) {
        let site = Site::of_turn(unrolled, turn).at_step(action.index);
        let sides = [(&action.step.sources, action.read, false), (&action.step.destinations, action.written, true)];
        for (operands, span, writes) in sides {
            for &operand in operands {
                let Some(buffer) = buffer(operand) else { continue };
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

/// Refuses two steps of a round whose writes start in the same place. [`check_turn`] would too, but only after
/// unrolling, which takes the square of the number of such steps.
pub(super) fn check_writers(rank: Rank, schedule: &Schedule) -> Result<(), Flaw> {
    let mut starts = Vec::new();
    for (lane, rounds) in schedule.lanes.iter().enumerate() {
        for (index, round) in rounds.iter().enumerate() {
            starts.clear();
            for (at, step) in round.steps.iter().enumerate().filter(|(_, step)| step.span.len > 0) {
                let chunk = step.onto.unwrap_or(step.span).first();
                let in_memory = step.destinations.iter().filter_map(|&operand| Some((buffer(operand)?, operand)));
                starts.extend(in_memory.map(|(buffer, operand)| ((buffer, chunk), at, operand)));
            }
            starts.sort_by_key(|&(cell, ..)| cell);
            if let Some(&[((_, chunk), first, operand), (_, second, _)]) =
                starts.windows(2).find(|it| it[0].0 == it[1].0)
            {
                let cause = format!("writes chunk {chunk} of {operand}, which step {second} also writes");
                return Err(Overlap.at(Site::of_round(rank, lane, index).at_step(first), cause));
            }
        }
    }
    Ok(())
}

/// Checks, chunk by chunk, that the trails of a turn order all conflicts between its steps.
pub(super) fn check_turn(unrolled: &Unrolled, turn: &Turn) -> Result<(), Flaw> {
    let mut accesses = Vec::new();
    gather(&mut accesses, unrolled, turn);
    // The last pair of accesses that was found to be in order, apart from their chunk.
    let mut accepted = None;
    for (write, other) in conflicts(&mut accesses) {
        let pair = Some([write, other].map(|access| (access.site.step, access.operand, access.writes)));
        if pair == accepted {
            continue;
        }
        let action = |access: &Access| unrolled.action(turn, access.site.step.expect("accesses belong to steps"));
        let writer = action(write);
        let reader = action(other);
        let needed = if other.operand == Input { When::InPlace } else { When::Always };
        let is_ordered = reader.index == writer.index
            || writer.when_trailing(reader.index) >= needed
            || (needed == When::InPlace && writer.copies_input_to_output());
        let fault = if other.writes {
            "also writes"
        } else if reader.index > writer.index {
            "reads, and a write trails only earlier steps"
        } else if !writer.is_aligned_with(&reader) {
            "reads as part of a different list of chunks"
        } else if !is_ordered {
            "reads, but the write does not trail it"
        } else {
            accepted = pair;
            continue;
        };
        let cause = format!("writes {}, which step {} {fault}", write.contested(other), reader.index);
        return Err(Overlap.at(write.site, cause));
    }
    Ok(())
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

/// Checks that waits order all conflicts between lanes. Only the same segment matters: each segment in flight has its
/// own elements and its own scratch.
pub(super) fn check_lanes(unrolled: &Unrolled) -> Result<(), Flaw> {
    let schedule = unrolled.schedule();
    if schedule.lanes.len() < 2 {
        return Ok(());
    }
    let clocks = clocks(unrolled.task().rank, schedule)?;
    let mut accesses = Vec::new();
    for turn in unrolled.lanes().iter().flatten() {
        gather(&mut accesses, unrolled, turn);
    }
    let clock = |access: &Access| &clocks[access.site.lane][access.site.round];
    // A round's clock has a greater sum than that of any round before it, so no access precedes an earlier one here.
    accesses.sort_by_key(|access| (access.cell, clock(access).iter().sum::<usize>()));
    for cell in accesses.chunk_by(|left, right| left.cell == right.cell) {
        // Each lane's latest read and write. If those precede an access, so do all before them.
        let mut latest = [[None::<&Access>; 2]; MAX_LANES];
        for access in cell {
            let is_unordered = |earlier: &&Access| {
                let Site { lane, round, .. } = earlier.site;
                (earlier.writes || access.writes) && lane != access.site.lane && round >= clock(access)[lane]
            };
            if let Some(earlier) = latest.iter().flatten().flatten().copied().find(is_unordered) {
                return Err(if earlier.writes { race(earlier, access) } else { race(access, earlier) });
            }
            latest[access.site.lane][usize::from(access.writes)] = Some(access);
        }
    }
    Ok(())
}

fn race(write: &Access, other: &Access) -> Flaw {
    let what = write.contested(other);
    let verb = other.verb();
    Race.at(write.site, format!("writes {what}, which {} {verb}, and no wait orders the two", other.site))
}
