//! Runs a warp's threads in step. Those that branch apart go on in turns, the lowest instruction first, until they
//! meet.

use super::Fault;
use super::memory::Memory;
use super::registers::{Mask, Registers, lanes_of};
use crate::ptx::{Instruction, Operation, Register, Source, WARP};

/// Threads that are at the same instruction.
#[derive(Clone, Copy)]
struct Path {
    next: usize,
    threads: Mask,
    /// It is at an instruction that needs the whole warp.
    awaits_others: bool,
}

/// A warp that has come to a barrier.
pub struct Arrival {
    pub barrier: u32,
    /// The threads that the barrier awaits.
    pub expected: u32,
    pub waits: bool,
    pub vote: bool,
    /// Takes whether any thread voted yes.
    pub result: Option<Register>,
}

/// Why a warp's turn has ended.
pub enum Pause {
    /// It is polling, and has found nothing new.
    Polling,
    Barrier(Arrival),
    Exited,
}

#[derive(Default)]
pub struct Warp {
    pub registers: Registers,
    paths: Vec<Path>,
}

impl Warp {
    pub fn start(&mut self, entry: usize) {
        self.paths = vec![Path { next: entry, threads: Mask::MAX, awaits_others: false }];
    }

    fn park(&mut self, path: Path) {
        match self.paths.iter_mut().find(|other| other.next == path.next) {
            _ if path.threads == 0 => {}
            Some(other) => *other = Path { threads: other.threads | path.threads, awaits_others: false, ..path },
            None => self.paths.push(path),
        }
    }

    fn park_at(&mut self, next: usize, threads: Mask) {
        self.park(Path { next, threads, awaits_others: false });
    }

    pub fn run(&mut self, code: &[Instruction], memory: &mut Memory) -> Result<Pause, Fault> {
        loop {
            let runnable = (0..self.paths.len()).filter(|&at| !self.paths[at].awaits_others);
            let Some(lowest) = runnable.min_by_key(|&at| self.paths[at].next) else {
                let Some(stuck) = self.paths.first() else { return Ok(Pause::Exited) };
                let cause = format!("line {}: not all threads of the warp come here", code[stuck.next].line);
                return Err(Fault::new(Fault::ILLEGAL_INSTRUCTION, cause));
            };
            let mut path = self.paths.swap_remove(lowest);
            let pause = self.follow(&mut path, code, memory).map_err(|fault| {
                Fault::new(fault.status, format!("line {}: {}", code[path.next - 1].line, fault.cause))
            })?;
            self.park(path);
            if let Some(pause) = pause {
                return Ok(pause);
            }
        }
    }

    /// Runs one path until it branches apart, meets another or must pause.
    fn follow(&mut self, path: &mut Path, code: &[Instruction], memory: &mut Memory) -> Result<Option<Pause>, Fault> {
        let ahead = self.paths.iter().map(|other| other.next).filter(|&next| next > path.next);
        let meeting = ahead.min().unwrap_or(usize::MAX);
        while path.next < meeting {
            let instruction @ Instruction { sources, destinations, .. } = &code[path.next];
            path.next += 1;
            let mut active = path.threads;
            if let Some((predicate, wanted)) = instruction.guard {
                let truth = self.registers.truth(Source::Register(predicate));
                active &= if wanted { truth } else { !truth };
                if active == 0 {
                    continue;
                }
            }
            let registers = &mut self.registers;
            match instruction.operation {
                Operation::Compute(ref arithmetic) => {
                    registers.compute(&**arithmetic, sources, destinations[0], active)
                }
                Operation::Load(access) => {
                    if memory.load(access, sources[0], destinations, registers, active)? {
                        return Ok(Some(Pause::Polling));
                    }
                }
                Operation::Store(access) => memory.store(access, sources, registers, active, path.next)?,
                Operation::AtomicAdd(access) => {
                    for lane in lanes_of(active) {
                        let address = registers.get(sources[0], lane).wrapping_add(access.offset);
                        let old = memory.atomic_add(address, registers.get(sources[1], lane) as u32)?;
                        registers.spread(destinations[0])[lane] = old.into();
                    }
                }
                Operation::Fence(scope) => memory.cache.fence(scope),
                Operation::Jump(target) if active == path.threads && self.paths.is_empty() => path.next = target,
                Operation::Jump(target) => {
                    path.threads &= !active;
                    self.park_at(target, active);
                    break;
                }
                Operation::Return => {
                    path.threads &= !active;
                    match registers.uniform(sources[0]) {
                        Some(target) => self.park_at(target as usize, active),
                        None => {
                            let targets = registers.all(sources[0]);
                            lanes_of(active).for_each(|lane| self.park_at(targets[lane] as usize, 1 << lane));
                        }
                    }
                    break;
                }
                Operation::Exit => {
                    path.threads &= !active;
                    break;
                }
                Operation::Trap => return Err(Fault::new(Fault::LAUNCH_FAILED, "trap")),
                Operation::Sleep => return Ok(Some(Pause::Polling)),
                _ if active != Mask::MAX => {
                    path.next -= 1;
                    path.awaits_others = true;
                    break;
                }
                Operation::Barrier { waits } => {
                    return Ok(Some(Pause::Barrier(Arrival {
                        barrier: registers.get(sources[0], 0) as u32,
                        expected: registers.get(sources[1], 0) as u32,
                        waits,
                        vote: sources.get(2).is_some_and(|&vote| registers.truth(vote) != 0),
                        result: destinations.first().copied(),
                    })));
                }
                _ => exchange(instruction, registers)?,
            }
        }
        Ok(None)
    }
}

/// Runs an instruction in which the threads of a whole warp trade values.
fn exchange(
    Instruction { operation, sources, destinations, .. }: &Instruction,
    registers: &mut Registers,
) -> Result<(), Fault> {
    let word = |index: usize| registers.get(sources[index], 0) as u32;
    let is_clamped = matches!(operation, Operation::Shuffle { .. }) && word(2) != WARP as u32 - 1;
    if word(sources.len() - 1) != Mask::MAX || is_clamped {
        return Err(Fault::new(Fault::ILLEGAL_INSTRUCTION, "only exchanges among a whole warp are modelled"));
    }
    match *operation {
        Operation::Vote { is_ballot } => {
            let votes = registers.truth(sources[0]);
            registers.set_uniform(destinations[0], if is_ballot { votes } else { votes.min(1) }.into(), Mask::MAX);
        }
        Operation::Shuffle { is_butterfly } => {
            let values = registers.all(sources[0]);
            let partners = registers.all(sources[1]);
            let partner = |lane: usize| (partners[lane] as usize ^ if is_butterfly { lane } else { 0 }) % WARP;
            registers.set(destinations[0], &std::array::from_fn(|lane| values[partner(lane)]), Mask::MAX);
            destinations[1..].iter().for_each(|&is_in_range| registers.set_uniform(is_in_range, 1, Mask::MAX));
        }
        _ => {}
    }
    Ok(())
}
