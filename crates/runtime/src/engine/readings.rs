//! The clock readings of a rank's latest [trials](crate::transfer::trials), which the ranks on its host read when they can.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use tutti_transport::shm::arena::Record;

use crate::transfer::trials::MOST_READINGS;

/// As many as the calls by which a sender can be ahead of its receiver.
const KEPT: usize = tutti_transport::shm::link::CELLS;

#[repr(C)]
struct Entry {
    /// Which of the communicator's trials it is, from one. Zero while it is being written.
    number: AtomicU64,
    readings: [AtomicU64; MOST_READINGS],
}

#[repr(C)]
pub struct Readings([Entry; KEPT]);

// SAFETY: atomic integers only.
unsafe impl Record for Readings {}

/// What a rank has published of one trial.
pub enum Published {
    NotYet,
    Readings(Vec<u64>),
    Overwritten,
}

impl Readings {
    pub fn publish(&self, number: u64, readings: &[u64]) {
        let entry = &self.0[number as usize % KEPT];
        entry.number.store(0, Ordering::Relaxed);
        fence(Ordering::Release);
        entry.readings.iter().zip(readings).for_each(|(word, &reading)| word.store(reading, Ordering::Relaxed));
        entry.number.store(number, Ordering::Release);
    }

    pub fn read(&self, number: u64) -> Published {
        let entry = &self.0[number as usize % KEPT];
        if entry.number.load(Ordering::Acquire) < number {
            return Published::NotYet;
        }
        let readings = entry.readings.iter().map(|word| word.load(Ordering::Relaxed)).collect();
        // Pairs with the fence in `publish`: if a reading is from a later trial, the number has changed.
        fence(Ordering::Acquire);
        if entry.number.load(Ordering::Relaxed) == number {
            Published::Readings(readings)
        } else {
            Published::Overwritten
        }
    }
}
