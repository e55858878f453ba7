//! Puts a program together, in the form that the kernel reads.
//!
//! Successive moves that differ only by constant strides in their indices are stored once, with a count of repeats. So
//! a ring's program has the same size among any number of ranks.

use std::collections::HashMap;

use bytemuck::{Pod, cast_slice};
use tutti_plan::{MAX_LANES, Rank};

use crate::layout::{self, Call, Link, Move, NO_BLOCK, OpQueue, Place};

/// Where a move reads or writes.
#[derive(Clone, Copy)]
pub struct Operand {
    pub place: Place,
    /// For a link, what [`ProgramBuilder::link`] gave.
    pub index: u32,
    pub kind: u8,
    pub may_lend: bool,
}

/// What a move waits for, besides its links.
#[derive(Clone, Copy)]
pub enum Need {
    /// A lane has done so many moves of the same segment.
    Lane { lane: usize, moves: usize },
    /// A lane has finished the segment so many before this one.
    Segment { lane: usize, back: usize },
    /// A move of another op queue has done the same slice.
    Trail { op_queue: usize, index: usize },
}

#[derive(Clone, Default)]
pub struct Step {
    pub sources: Vec<Operand>,
    pub destinations: Vec<Operand>,
    pub needs: Vec<Need>,
    /// Its own call, if not the item's.
    pub call: Option<Call>,
    /// The chunk whose length it has, if it is more than a signal.
    pub block: Option<u32>,
    /// The rank whose block it works on, where the collective has blocks.
    pub owner: Rank,
    pub lane: usize,
    pub settles: bool,
}

impl Step {
    /// A move that waits until whatever `self` may lend has been read.
    pub fn settling(&self) -> Option<Self> {
        let lent = self.destinations.iter().filter(|it| it.place == Place::Link && it.may_lend);
        let destinations: Vec<_> = lent.copied().collect();
        let settling = Self { destinations, call: self.call, lane: self.lane, settles: true, ..Self::default() };
        Some(settling).filter(|it| !it.destinations.is_empty())
    }

    /// Turns lending off, unless the data that the step sends is also in local memory that stays unchanged.
    pub fn lend_only_what_stays(&mut self) {
        let copied = if self.sources.len() == 1 { &self.sources[..] } else { &[] };
        let can_lend = copied.iter().chain(&self.destinations).any(|it| it.place != Place::Link && it.may_lend);
        for destination in &mut self.destinations {
            destination.may_lend &= can_lend;
        }
    }

    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.sources.iter().chain(&self.destinations)
    }

    /// The number of its link operands. One turn can block on another rank once for each.
    pub fn links(&self) -> usize {
        self.operands().filter(|it| it.place == Place::Link).count()
    }
}

/// A move with what it refers to.
#[derive(Clone)]
struct Entry {
    head: Move,
    operands: Vec<layout::Operand>,
    needs: Vec<layout::Need>,
    call: Option<Call>,
}

impl Entry {
    /// Each number that may change from one repeat to the next, with its step.
    fn numbers(&mut self) -> impl Iterator<Item = (&mut i32, &mut i32)> {
        let block = (bytemuck::cast_mut(&mut self.head.block), &mut self.head.block_step);
        let operands = self.operands.iter_mut().map(|it| (bytemuck::cast_mut(&mut it.index), &mut it.step));
        [block].into_iter().chain(operands).chain(self.needs.iter_mut().map(|it| (&mut it.moves, &mut it.step)))
    }

    /// The single move that the kernel runs for repeat number `repeat`.
    fn written_out(&self, repeat: u32) -> Self {
        let mut single = self.clone();
        single.head.repeats = 1;
        for (number, step) in single.numbers() {
            *number = number.wrapping_add(std::mem::take(step).wrapping_mul(repeat as i32));
        }
        single
    }

    fn bytes(&self) -> Vec<u8> {
        [bytemuck::bytes_of(&self.head), cast_slice(&self.operands), cast_slice(&self.needs)].concat()
    }

    /// Makes `next` one more repeat if it can be, and says whether it could.
    fn absorb(&mut self, next: &mut Self) -> bool {
        if self.call.is_some() || (self.head.block == NO_BLOCK) != (next.head.block == NO_BLOCK) {
            return false;
        }
        let mut longer = self.clone();
        if longer.head.repeats == 1 {
            for ((first, step), (second, _)) in longer.numbers().zip(next.numbers()) {
                *step = second.wrapping_sub(*first);
            }
        }
        let fits = longer.written_out(longer.head.repeats).bytes() == next.bytes();
        if fits {
            longer.head.repeats += 1;
            *self = longer;
        }
        fits
    }
}

#[derive(Default)]
pub struct ProgramBuilder {
    pub op_queues: Vec<Vec<Step>>,
    pub links: Vec<Link>,
    /// By id.
    indices: HashMap<u32, u32>,
}

impl ProgramBuilder {
    /// The operand for a link, which lends if it can and `lends` says so.
    pub fn link(&mut self, link: Link, kind: u8, lends: bool) -> Operand {
        let index = *self.indices.entry(link.id).or_insert_with(|| {
            self.links.push(link);
            self.links.len() as u32 - 1
        });
        Operand { place: Place::Link, index, kind, may_lend: lends && link.traits & Link::NEAR != 0 }
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.op_queues.iter().flatten()
    }

    /// `lanes` has the moves that each lane makes in a segment.
    fn entry(&self, step: &Step, lanes: &[usize]) -> Entry {
        let need = |&need: &Need| {
            let (counter, per_segment, moves) = match need {
                Need::Lane { lane, moves } => (lane, lanes[lane], moves as i32),
                Need::Segment { lane, back } => (lane, lanes[lane], (1 - back as i32) * lanes[lane] as i32),
                Need::Trail { op_queue, index } => (MAX_LANES + op_queue, self.op_queues[op_queue].len(), index as i32),
            };
            let trails = matches!(need, Need::Trail { .. }).into();
            layout::Need { counter: counter as u16, per_segment: per_segment as u32, moves, step: 0, trails }
        };
        let operand = |it: &Operand| layout::Operand {
            index: it.index,
            step: 0,
            place: it.place as u8,
            kind: it.kind,
            may_lend: it.may_lend.into(),
            padding: [0; 5],
        };
        let head = Move {
            repeats: 1,
            block: step.block.unwrap_or(NO_BLOCK),
            sources: step.sources.len() as u16,
            destinations: step.destinations.len() as u16,
            need_count: step.needs.len() as u16,
            lane: step.lane as u8,
            settles: step.settles.into(),
            ..bytemuck::Zeroable::zeroed()
        };
        Entry {
            head,
            operands: step.operands().map(operand).collect(),
            needs: step.needs.iter().map(need).collect(),
            call: step.call,
        }
    }

    /// The program's words.
    pub fn finish(&self) -> Vec<u64> {
        let mut lanes = [0; MAX_LANES];
        self.steps().for_each(|step| lanes[step.lane] += 1);
        let mut words = Words(vec![0; self.op_queues.len()]);
        words.append(&self.links);
        for (at, steps) in self.op_queues.iter().enumerate() {
            let mut entries = Vec::from_iter(steps.iter().map(|step| self.entry(step, &lanes)));
            entries.dedup_by(|next, last| last.absorb(next));
            let place = |entry: &Entry| Move {
                operands: words.append(&entry.operands),
                needs: words.append(&entry.needs),
                call: entry.call.map_or(0, |call| words.append(&[call])),
                ..entry.head
            };
            let moves = Vec::from_iter(entries.iter().map(place));
            words.0[at] = bytemuck::cast(OpQueue { moves: words.append(&moves), move_count: moves.len() as u32 });
        }
        words.0
    }
}

struct Words(Vec<u64>);

impl Words {
    /// Appends items that are whole words each, and returns the byte offset of the first.
    fn append<T: Pod>(&mut self, items: &[T]) -> u32 {
        let offset = self.0.len() * size_of::<u64>();
        self.0.extend(cast_slice::<T, u8>(items).as_chunks().0.iter().copied().map(u64::from_ne_bytes));
        offset as u32
    }
}
