//! What a file may ask of the verifier. A proof's time and memory are in proportion to these counts.

use crate::{Collective, Schedule};

/// The most bytes in a file.
pub const MAX_BYTES: usize = 32 << 20;
/// The most ranks in a file.
pub const MAX_RANKS: u32 = 1024;
/// The most steps in one round. A direct alltoall among the most ranks has a quarter of this.
const MAX_STEPS_IN_ROUND: usize = 8192;
/// The most rounds and steps of all ranks together.
const MAX_ROUNDS_AND_STEPS: usize = 1 << 20;
/// The most reads and writes of a chunk, by all steps of all ranks.
const MAX_ACCESSES: u64 = 1 << 22;
/// The most chunks in the outputs and scratch buffers of all ranks.
const MAX_CELLS: u64 = 1 << 22;

pub(super) fn check_bytes(bytes: usize) -> Result<(), String> {
    if bytes > MAX_BYTES {
        return Err(format!("it is larger than {} MiB", MAX_BYTES >> 20));
    }
    Ok(())
}

pub(super) fn check_ranks(ranks: u32) -> Result<(), String> {
    if !(1..=MAX_RANKS).contains(&ranks) {
        return Err(format!("a file has from 1 to {MAX_RANKS} ranks, not {ranks}"));
    }
    Ok(())
}

pub(super) fn check_collective(collective: Collective) -> Result<(), String> {
    if collective == Collective::Alltoallv {
        return Err("alltoallv takes no file, since only the two ends of each block know its length".into());
    }
    Ok(())
}

pub(super) fn check_round(steps: usize) -> Result<(), String> {
    if steps > MAX_STEPS_IN_ROUND {
        return Err(format!("a round has more than {MAX_STEPS_IN_ROUND} steps, which is the limit"));
    }
    Ok(())
}

pub(super) fn check_rounds_and_steps(count: usize) -> Result<(), String> {
    if count > MAX_ROUNDS_AND_STEPS {
        return Err(format!("there are more than {MAX_ROUNDS_AND_STEPS} rounds and steps, which is the limit"));
    }
    Ok(())
}

/// `chunks` is the number in the output or in a scratch buffer, whichever has more.
pub(super) fn check_cells(ranks: u32, chunks: u32, scratch_buffers: u8) -> Result<(), String> {
    let cells = u64::from(ranks) * u64::from(chunks) * (1 + u64::from(scratch_buffers));
    if cells > MAX_CELLS {
        return Err(format!("the buffers of all ranks hold {cells} chunks, and the limit is {MAX_CELLS}"));
    }
    Ok(())
}

/// Counts the reads and writes of chunks, before any memory is spent on them.
#[derive(Default)]
pub(super) struct Accesses(u64);

impl Accesses {
    /// Adds a step. One without chunks or operands still has a cost.
    pub fn add(&mut self, chunks: u64, operands: u64) -> Result<(), String> {
        self.0 = self.0.saturating_add(chunks.max(1).saturating_mul(operands.max(1)));
        if self.0 > MAX_ACCESSES {
            return Err(format!("the steps read and write chunks more than {MAX_ACCESSES} times, which is the limit"));
        }
        Ok(())
    }
}

/// Applies the limits to the schedules of all ranks, which have no repeats.
pub(super) fn check_schedules(schedules: &[Schedule]) -> Result<(), String> {
    let first = &schedules[0];
    check_cells(schedules.len() as u32, first.chunks.max(first.scratch_chunks), first.scratch)?;
    let mut accesses = Accesses::default();
    let mut rounds_and_steps = 0;
    for round in schedules.iter().flat_map(|schedule| &schedule.lanes).flatten() {
        rounds_and_steps += 1 + round.steps.len();
        check_rounds_and_steps(rounds_and_steps)?;
        check_round(round.steps.len())?;
        for step in &round.steps {
            accesses.add(step.span.len.into(), (step.sources.len() + step.destinations.len()) as u64)?;
        }
    }
    Ok(())
}
