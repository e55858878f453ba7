//! The data of a program. A value is one chunk on one rank, is made once, and never changes.

use crate::Rank;

/// Indexes [`Values::all`]. A value comes after those that it is made of.
pub(super) type ValueId = usize;

#[derive(Clone, Copy)]
pub(super) struct Value {
    pub rank: Rank,
    pub origin: Origin,
    /// When it can exist: zero for an input, and for a message more than for all that its sender did first.
    pub level: u32,
    /// Which chunk of the inputs it holds.
    pub chunk: u32,
    /// The lowest of the ranks whose inputs it holds.
    pub lowest: Rank,
    /// How many ranks' inputs it holds.
    pub inputs: u32,
    /// Where those ranks are in [`Values::sets`], if there are several.
    set: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    Input,
    /// A copy of another rank's value.
    Received(ValueId),
    /// The reduction of two of this rank's values.
    Fold(ValueId, ValueId),
}

pub(super) struct Values {
    pub all: Vec<Value>,
    /// Sets of ranks, with a bit for each.
    sets: Vec<u64>,
    words_in_set: usize,
}

/// Why two values cannot be reduced.
#[derive(Clone, Copy)]
pub(super) enum Clash {
    Chunks(u32, u32),
    CountedTwice(Rank),
}

impl Values {
    pub fn new(ranks: u32) -> Self {
        Self { all: Vec::new(), sets: Vec::new(), words_in_set: ranks.div_ceil(u64::BITS) as usize }
    }

    fn add(&mut self, value: Value) -> ValueId {
        self.all.push(value);
        self.all.len() - 1
    }

    pub fn input(&mut self, rank: Rank, chunk: u32) -> ValueId {
        self.add(Value { rank, origin: Origin::Input, level: 0, chunk, lowest: rank, inputs: 1, set: 0 })
    }

    pub fn receive(&mut self, sent: ValueId, rank: Rank, level: u32) -> ValueId {
        self.add(Value { rank, origin: Origin::Received(sent), level, ..self.all[sent] })
    }

    pub fn fold(&mut self, one: ValueId, other: ValueId) -> Result<ValueId, Clash> {
        let [left, right] = [one, other].map(|id| self.all[id]);
        if left.chunk != right.chunk {
            return Err(Clash::Chunks(left.chunk, right.chunk));
        }
        for word in 0..self.words_in_set {
            let shared = self.word(&left, word) & self.word(&right, word);
            if shared != 0 {
                return Err(Clash::CountedTwice(word as u32 * u64::BITS + shared.trailing_zeros()));
            }
        }
        let set = self.sets.len();
        for word in 0..self.words_in_set {
            self.sets.push(self.word(&left, word) | self.word(&right, word));
        }
        Ok(self.add(Value {
            origin: Origin::Fold(one, other),
            level: left.level.max(right.level),
            lowest: left.lowest.min(right.lowest),
            inputs: left.inputs + right.inputs,
            set,
            ..left
        }))
    }

    /// Whether `value` holds the input of `rank`.
    pub fn holds(&self, value: &Value, rank: Rank) -> bool {
        self.word(value, (rank / u64::BITS) as usize) >> (rank % u64::BITS) & 1 == 1
    }

    fn word(&self, value: &Value, word: usize) -> u64 {
        if value.inputs > 1 {
            return self.sets[value.set + word];
        }
        u64::from((value.lowest / u64::BITS) as usize == word) << (value.lowest % u64::BITS)
    }
}
