//! A second opinion that shares no code with the verifier: runs schedules on numbers, a slice at a time, in a random
//! order, over links that hold one slice.

use std::collections::HashMap;

use tutti_plan::{BufferExtent, Collective, Operand, Round, Schedule, Task};

use crate::Dice;

/// More than any chain of links in these tests can absorb.
const SLICES_IN_CHUNK: usize = 12;

/// Each rank has its own base-256 digit, so a sum shows exactly who is in it.
fn input(rank: u32, chunk: u32, slice: usize) -> u128 {
    (1 << (8 * rank)) + (u128::from(chunk + 1) << 64) + ((slice as u128) << 96)
}

fn expected(task: &Task, chunk: u32, slice: usize) -> u128 {
    let sum = |ranks| (0..ranks).map(|rank| input(rank, chunk, slice)).sum();
    match task.collective.uniform() {
        Collective::Scan => sum(task.rank + 1),
        Collective::ExclusiveScan => sum(task.rank),
        Collective::Alltoall => input(chunk, task.rank, slice),
        collective if collective.reduces() => sum(task.ranks),
        Collective::Allgather | Collective::Gather => input(chunk, chunk, slice),
        _ => input(task.root, chunk, slice),
    }
}

#[derive(Clone, Default)]
struct Position {
    round: usize,
    turn: u32,
    /// For each step, the slices that it has handled in this turn.
    done: HashMap<usize, usize>,
}

struct World<'a> {
    task: Task,
    schedules: &'a [Schedule],
    in_place: bool,
    positions: Vec<Vec<Position>>,
    /// By rank, buffer, chunk and slice.
    memory: HashMap<(u32, i32, u32, usize), u128>,
    /// By lane, sender and receiver.
    links: HashMap<(usize, u32, u32), u128>,
}

/// Runs the schedules both in place and out of place, and compares the outputs with plain sums and copies.
pub fn check(task: &Task, schedules: &[Schedule], dice: &mut Dice) -> Result<(), String> {
    let (chunks, lanes) = (schedules[0].chunks, schedules[0].lanes.len());
    let slices = |holding: fn(&Task) -> BufferExtent| {
        let tasks = (0..task.ranks).map(|rank| Task { rank, ..*task });
        let held = tasks.flat_map(move |own| {
            (0..chunks).filter(move |&at| holding(&own).has(at, own.rank)).map(move |at| (own, at))
        });
        held.flat_map(|(own, chunk)| (0..SLICES_IN_CHUNK).map(move |slice| (own, chunk, slice)))
    };
    for in_place in [false, true] {
        let positions = vec![vec![Position::default(); lanes]; schedules.len()];
        let mut world =
            World { task: *task, schedules, in_place, positions, memory: HashMap::new(), links: HashMap::new() };
        for (own, chunk, slice) in slices(Task::input) {
            world.memory.insert((own.rank, world.buffer(Operand::Input), chunk, slice), input(own.rank, chunk, slice));
        }
        let mut tracks: Vec<_> = (0..task.ranks).flat_map(|rank| (0..lanes).map(move |lane| (rank, lane))).collect();
        loop {
            let first = dice.below(tracks.len());
            tracks.rotate_left(first);
            if !tracks.iter().any(|&(rank, lane)| world.advance(rank, lane, dice)) {
                break;
            }
        }
        if tracks.iter().any(|&(rank, lane)| world.round(rank, lane).is_some()) || !world.links.is_empty() {
            return Err(format!("hangs or leaves a message behind (in place: {in_place})"));
        }
        for (own, chunk, slice) in slices(Task::output) {
            if world.memory.get(&(own.rank, world.buffer(Operand::Output), chunk, slice))
                != Some(&expected(&own, chunk, slice))
            {
                return Err(format!("rank {} has a wrong chunk {chunk} (in place: {in_place})", own.rank));
            }
        }
    }
    Ok(())
}

impl<'a> World<'a> {
    fn buffer(&self, operand: Operand) -> i32 {
        match operand {
            Operand::Scratch(buffer, _) => buffer.into(),
            Operand::Input if !self.in_place => -2,
            _ => -1,
        }
    }

    fn round(&self, rank: u32, lane: usize) -> Option<&'a Round> {
        self.schedules[rank as usize].lanes[lane].get(self.positions[rank as usize][lane].round)
    }

    /// Does one thing in this lane, if anything can be done.
    fn advance(&mut self, rank: u32, lane: usize, dice: &mut Dice) -> bool {
        let Some(round) = self.round(rank, lane) else { return false };
        let positions = &mut self.positions[rank as usize];
        if round.after.is_some_and(|after| positions[after.lane].round <= after.round) {
            return false;
        }
        let position = &mut positions[lane];
        let length = |step: usize| (round.steps[step].span.len as usize * SLICES_IN_CHUNK).max(1);
        let mut open: Vec<_> =
            (0..round.steps.len()).filter(|step| position.done.get(step) != Some(&length(*step))).collect();
        if open.is_empty() {
            let turn = (position.turn + 1) % round.repeat;
            *position = Position { round: position.round + usize::from(turn == 0), turn, done: HashMap::new() };
            return true;
        }
        let first = dice.below(open.len());
        open.rotate_left(first);
        open.into_iter().any(|step| self.handle_slice(rank, lane, round, step))
    }

    fn handle_slice(&mut self, rank: u32, lane: usize, round: &Round, index: usize) -> bool {
        let (position, chunks) = (&self.positions[rank as usize][lane], self.schedules[0].chunks);
        let done = |step| position.done.get(&step).copied().unwrap_or(0);
        let (step, at, turn, ranks) = (&round.steps[index], done(index), position.turn, self.task.ranks);
        let (read, written) = step.spans(turn, chunks);
        let peers = |operands: &'_ [Operand]| -> Vec<u32> {
            operands.iter().filter_map(|operand| Some(step.peer(operand.peer()?, turn, ranks))).collect()
        };
        let buffers = |operands: &[Operand]| -> Vec<i32> {
            operands.iter().filter(|operand| operand.peer().is_none()).map(|&operand| self.buffer(operand)).collect()
        };
        let (senders, receivers) = (peers(&step.sources), peers(&step.destinations));
        let (loads, stores) = (buffers(&step.sources), buffers(&step.destinations));
        let trails = |earlier: usize| {
            let reader = &round.steps[earlier];
            written.len > 0
                && reader.spans(turn, chunks).0.iter(chunks).eq(written.iter(chunks))
                && buffers(&reader.sources).iter().any(|buffer| stores.contains(buffer))
        };
        if senders.iter().any(|&from| !self.links.contains_key(&(lane, from, rank)))
            || receivers.iter().any(|&to| self.links.contains_key(&(lane, rank, to)))
            || (0..index).any(|earlier| done(earlier) <= at && trails(earlier))
        {
            return false;
        }
        let (nth, slice) = (at / SLICES_IN_CHUNK, at % SLICES_IN_CHUNK);
        let mut sum: u128 = senders.iter().filter_map(|&from| self.links.remove(&(lane, from, rank))).sum();
        if let (Some(from), Some(to)) = (read.iter(chunks).nth(nth), written.iter(chunks).nth(nth)) {
            sum += loads.iter().map(|&buffer| self.memory[&(rank, buffer, from, slice)]).sum::<u128>();
            self.memory.extend(stores.iter().map(|&buffer| ((rank, buffer, to, slice), sum)));
        }
        self.links.extend(receivers.iter().map(|&to| ((lane, rank, to), sum)));
        self.positions[rank as usize][lane].done.insert(index, at + 1);
        true
    }
}
