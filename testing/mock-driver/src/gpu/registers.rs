//! A warp's registers. Most values are the same in all threads, and are then stored and computed once.

use crate::ptx::{Arithmetic, Lanes, Register, Source, WARP};

/// A bit for each thread of a warp.
pub type Mask = u32;

pub fn lanes_of(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

#[derive(Default)]
pub struct Registers {
    /// The value of each register whose threads agree.
    uniform: Vec<Option<u64>>,
    lanes: Vec<Lanes>,
}

impl Registers {
    /// What the registers held stays, as on a GPU.
    pub fn reserve(&mut self, count: usize) {
        if self.uniform.len() < count {
            *self = Self { uniform: vec![Some(0xdbdb_dbdb_dbdb_dbdb); count], lanes: vec![[0; WARP]; count] };
        }
    }

    #[inline(always)]
    pub fn uniform(&self, source: Source) -> Option<u64> {
        match source {
            Source::Constant(value) => Some(value),
            Source::Register(register) => self.uniform[register as usize],
        }
    }

    #[inline(always)]
    pub fn get(&self, source: Source, lane: usize) -> u64 {
        match source {
            Source::Constant(value) => value,
            Source::Register(register) => {
                self.uniform[register as usize].unwrap_or_else(|| self.lanes[register as usize][lane])
            }
        }
    }

    #[inline(always)]
    pub fn all(&self, source: Source) -> Lanes {
        match (self.uniform(source), source) {
            (None, Source::Register(register)) => self.lanes[register as usize],
            (value, _) => [value.unwrap_or(0); WARP],
        }
    }

    /// The threads in which a predicate is true.
    #[inline(always)]
    pub fn truth(&self, source: Source) -> Mask {
        match self.uniform(source) {
            Some(value) => (value as Mask & 1).wrapping_neg(),
            None => self.all(source).iter().zip(0..).fold(0, |mask, (&value, lane)| mask | (value as Mask & 1) << lane),
        }
    }

    /// The register with a value for each thread.
    #[inline(always)]
    pub fn spread(&mut self, register: Register) -> &mut Lanes {
        let lanes = &mut self.lanes[register as usize];
        if let Some(value) = self.uniform[register as usize].take() {
            *lanes = [value; WARP];
        }
        lanes
    }

    #[inline(always)]
    pub fn set_uniform(&mut self, register: Register, value: u64, mask: Mask) {
        if mask == Mask::MAX {
            self.uniform[register as usize] = Some(value);
        } else {
            self.set(register, &[value; WARP], mask);
        }
    }

    #[inline(always)]
    pub fn set(&mut self, register: Register, values: &Lanes, mask: Mask) {
        if mask == Mask::MAX {
            self.uniform[register as usize] = None;
            self.lanes[register as usize] = *values;
        } else {
            let lanes = self.spread(register);
            lanes_of(mask).for_each(|lane| lanes[lane] = values[lane]);
        }
    }

    #[inline(always)]
    pub fn compute(&mut self, arithmetic: &dyn Arithmetic, sources: &[Source], destination: Register, mask: Mask) {
        let source = |index: usize| sources.get(index).copied().unwrap_or(Source::Constant(0));
        let sources = [source(0), source(1), source(2), source(3)];
        if let [Some(a), Some(b), Some(c), Some(d)] = sources.map(|source| self.uniform(source)) {
            self.set_uniform(destination, arithmetic.one([a, b, c, d]), mask);
        } else if mask.count_ones() <= 4 {
            for lane in lanes_of(mask) {
                self.spread(destination)[lane] = arithmetic.one(sources.map(|source| self.get(source, lane)));
            }
        } else {
            let mut results = [0; WARP];
            let [a, b, c, d] = sources;
            arithmetic.all([&self.all(a), &self.all(b), &self.all(c), &self.all(d)], &mut results);
            self.set(destination, &results, mask);
        }
    }
}
