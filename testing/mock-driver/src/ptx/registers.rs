//! Lets virtual registers that are never live together share a real one, by a linear scan.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Instruction, Operation, Register, Source};

fn reads(instruction: &Instruction) -> impl Iterator<Item = Register> {
    let sources = instruction.sources.iter().filter_map(|source| match *source {
        Source::Register(register) => Some(register),
        Source::Constant(_) => None,
    });
    sources.chain(instruction.guard.map(|guard| guard.0))
}

/// For each instruction of the function at `start`, those that can come just before it.
fn predecessors(code: &[Instruction], start: usize) -> Vec<Vec<usize>> {
    let mut predecessors = vec![Vec::new(); code.len() + 1];
    for (at, instruction) in code.iter().enumerate() {
        let leaves = match instruction.operation {
            // A jump out of the function is a call, which comes back.
            Operation::Jump(target) if target >= start => {
                predecessors[target - start].push(at);
                true
            }
            Operation::Return | Operation::Exit => true,
            _ => false,
        };
        if !leaves || instruction.guard.is_some() {
            predecessors[at + 1].push(at);
        }
    }
    predecessors
}

/// For each virtual register, the first and last instruction at which it is live.
fn lifetimes(code: &[Instruction], start: usize, first: Register, count: usize) -> Vec<(usize, usize)> {
    let index = |register: Register| register.checked_sub(first).map(|index| index as usize);
    let mut lifetimes = vec![(usize::MAX, 0); count];
    let mut extend = |register: usize, at: usize| {
        let (from, to) = &mut lifetimes[register];
        *from = at.min(*from);
        *to = at.max(*to);
    };
    let mut readers = vec![Vec::new(); count];
    for (at, instruction) in code.iter().enumerate() {
        reads(instruction).filter_map(index).for_each(|register| readers[register].push(at));
        instruction.destinations.iter().filter_map(|&it| index(it)).for_each(|register| extend(register, at));
    }
    let predecessors = predecessors(code, start);
    let mut visitor = vec![usize::MAX; code.len()];
    // From each read, walk back to the writes.
    for (register, mut pending) in readers.into_iter().enumerate() {
        let writes = |it: &Instruction| it.guard.is_none() && it.destinations.contains(&(first + register as Register));
        while let Some(at) = pending.pop() {
            if std::mem::replace(&mut visitor[at], register) != register {
                extend(register, at);
                pending.extend(predecessors[at].iter().filter(|&&before| !writes(&code[before])));
            }
        }
    }
    lifetimes
}

/// Renumbers the `count` registers from `first` on, in the function at `start`. Returns how many are left.
pub fn pack(code: &mut [Instruction], start: usize, first: Register, count: usize) -> usize {
    let lifetimes = lifetimes(code, start, first, count);
    let mut order = Vec::from_iter(0..count);
    order.sort_by_key(|&register| lifetimes[register].0);
    let mut real = vec![0; count];
    let mut taken = BinaryHeap::new();
    for register in order {
        let (from, to) = lifetimes[register];
        let is_any_free = taken.peek().is_some_and(|&Reverse((end, _))| end < from);
        let freed = if is_any_free { taken.pop() } else { None };
        real[register] = freed.map_or(first + taken.len() as Register, |Reverse((_, freed))| freed);
        taken.push(Reverse((to, real[register])));
    }

    let rename = |register: &mut Register| {
        if let Some(index) = register.checked_sub(first) {
            *register = real[index as usize];
        }
    };
    for instruction in code {
        instruction.destinations.iter_mut().for_each(rename);
        instruction.guard.iter_mut().for_each(|guard| rename(&mut guard.0));
        for source in &mut instruction.sources {
            if let Source::Register(register) = source {
                rename(register);
            }
        }
    }
    taken.len()
}
