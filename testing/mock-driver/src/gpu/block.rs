//! A thread block: its warps and its barriers.

use super::Fault;
use super::Launch;
use super::cache::DELAY;
use super::memory::Memory;
use super::registers::Mask;
use super::warp::{Arrival, Pause, Warp};
use crate::ptx::{BLOCK_COUNT, BLOCK_INDEX, THREAD_INDEX, WARP};

/// A block's turn ends after so many rounds of its warps, or after so many in a row that only polled.
const ROUNDS: u32 = 256;
const IDLE_ROUNDS: u32 = 12;

#[derive(Default)]
pub struct Block {
    pub index: u32,
    pub memory: Memory,
    warps: Vec<Warp>,
    /// A bit for each warp that has yet to exit, and for each that waits at a barrier.
    alive: u32,
    waiting: u32,
    /// The arrivals at barriers that are not yet complete, each with its warp.
    arrivals: Vec<(usize, Arrival)>,
    runs_backwards: bool,
}

impl Block {
    /// `runs_backwards` gives the last warp the first turn, which shakes out missing barriers.
    pub fn start(&mut self, launch: &Launch, index: u32, runs_backwards: bool) {
        self.index = index;
        self.runs_backwards = runs_backwards;
        self.memory.shared.resize(launch.shared_bytes, 0xdb);
        self.memory.argument.clone_from(&launch.argument);
        self.memory.cache.start(launch.gpu, index);
        let warps = launch.threads as usize / WARP;
        if self.warps.len() < warps {
            self.warps.resize_with(warps, Warp::default);
        }
        for (number, warp) in self.warps[..warps].iter_mut().enumerate() {
            warp.start(launch.entry.start);
            let registers = &mut warp.registers;
            registers.reserve(launch.module.registers);
            registers.set(THREAD_INDEX, &std::array::from_fn(|lane| (number * WARP + lane) as u64), Mask::MAX);
            registers.set_uniform(BLOCK_INDEX, index.into(), Mask::MAX);
            registers.set_uniform(BLOCK_COUNT, launch.blocks.into(), Mask::MAX);
        }
        self.alive = u32::MAX >> (32 - warps);
        self.waiting = 0;
    }

    pub fn is_done(&self) -> bool {
        self.alive == 0
    }

    /// Runs for a while. Says whether it did more than poll.
    pub fn take_turn(&mut self, launch: &Launch) -> Result<bool, Fault> {
        let mut last_progress = 0;
        // Short turns let other blocks see what this one has delayed.
        for round in 1..=if DELAY.is_some() { 2 } else { ROUNDS } {
            let mut runnable = self.alive & !self.waiting;
            if runnable == 0 && !self.arrivals.is_empty() {
                let cause = format!("barrier {} can never complete", self.arrivals[0].1.barrier);
                return Err(Fault::new(Fault::ILLEGAL_INSTRUCTION, cause));
            }
            if runnable == 0 || round > last_progress + IDLE_ROUNDS {
                break;
            }
            while runnable != 0 {
                let number = if self.runs_backwards { runnable.ilog2() } else { runnable.trailing_zeros() } as usize;
                runnable &= !(1 << number);
                match self.warps[number].run(&launch.module.code, &mut self.memory)? {
                    Pause::Polling if !std::mem::take(&mut self.memory.has_news) => continue,
                    Pause::Polling => {}
                    Pause::Barrier(arrival) => self.arrive(number, arrival)?,
                    Pause::Exited => self.alive &= !(1 << number),
                }
                last_progress = round;
            }
        }
        Ok(last_progress > 0)
    }

    fn arrive(&mut self, warp: usize, arrival: Arrival) -> Result<(), Fault> {
        let Arrival { barrier, expected, .. } = arrival;
        let earlier = || self.arrivals.iter().filter(|(_, it)| it.barrier == barrier);
        let is_at_odds = |(other, it): &(usize, Arrival)| {
            *other == warp || it.expected != expected || it.result.is_some() != arrival.result.is_some()
        };
        if barrier >= 16 || !expected.is_multiple_of(WARP as u32) || earlier().any(is_at_odds) {
            return Err(Fault::new(
                Fault::ILLEGAL_INSTRUCTION,
                format!("barrier {barrier} is used in two ways at once"),
            ));
        }
        let is_complete = (earlier().count() + 1) * WARP == expected as usize;
        let any = arrival.vote || earlier().any(|(_, it)| it.vote);
        self.waiting |= u32::from(arrival.waits) << warp;
        self.arrivals.push((warp, arrival));
        if is_complete {
            for (warp, arrival) in self.arrivals.extract_if(.., |(_, it)| it.barrier == barrier) {
                self.waiting &= !(u32::from(arrival.waits) << warp);
                if let Some(result) = arrival.result {
                    self.warps[warp].registers.set_uniform(result, any.into(), Mask::MAX);
                }
            }
        }
        Ok(())
    }
}
