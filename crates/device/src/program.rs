//! Puts a program together, in the form that the kernel reads.

use std::collections::HashMap;

use bytemuck::{Pod, cast_slice};
use tutti_plan::MAX_LANES;

use crate::layout::{self, Call, Link, Move, NO_BLOCK, Place, Strand};

/// Where a move reads or writes.
#[derive(Clone, Copy)]
pub struct Operand {
    pub place: Place,
    /// For a link, what [`Draft::link`] gave.
    pub index: u32,
    pub kind: u8,
    pub may_lend: bool,
}

/// What a move waits for, besides its links.
#[derive(Clone, Copy)]
pub enum Need {
    /// A lane has done so many moves of the same tile.
    Lane { lane: usize, moves: usize },
    /// A lane has finished the tile so many before this one.
    Tile { lane: usize, back: usize },
    /// A move of another strand has done the same slice.
    Trail { strand: usize, index: usize },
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
    pub lane: usize,
    pub settles: bool,
}

impl Step {
    /// A move that waits until whatever `self` may lend has been read.
    pub fn settling(&self) -> Option<Self> {
        let lent = self.destinations.iter().filter(|it| it.place == Place::Link && it.may_lend);
        let destinations: Vec<_> = lent.copied().collect();
        let (call, lane) = (self.call, self.lane);
        (!destinations.is_empty()).then(|| Self { destinations, call, lane, settles: true, ..Self::default() })
    }

    fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.sources.iter().chain(&self.destinations)
    }

    /// How often one turn of it can be held up by another rank.
    pub fn links(&self) -> usize {
        self.operands().filter(|it| it.place == Place::Link).count()
    }
}

#[derive(Default)]
pub struct Draft {
    pub strands: Vec<Vec<Step>>,
    links: Vec<Link>,
    /// By id.
    indices: HashMap<u32, u32>,
}

impl Draft {
    /// The operand for a link, which lends if it can and `lends` says so.
    pub fn link(&mut self, link: Link, kind: u8, lends: bool) -> Operand {
        let index = *self.indices.entry(link.id).or_insert_with(|| {
            self.links.push(link);
            self.links.len() as u32 - 1
        });
        Operand { place: Place::Link, index, kind, may_lend: lends && link.traits & Link::NEAR != 0 }
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.strands.iter().flatten()
    }

    /// The program's words.
    pub fn finish(&self) -> Vec<u64> {
        let mut lanes = [0; MAX_LANES];
        self.steps().for_each(|step| lanes[step.lane] += 1);
        let need = |&need: &Need| {
            let (counter, per_tile, moves) = match need {
                Need::Lane { lane, moves } => (lane, lanes[lane], moves as i32),
                Need::Tile { lane, back } => (lane, lanes[lane], (1 - back as i32) * lanes[lane] as i32),
                Need::Trail { strand, index } => (MAX_LANES + strand, self.strands[strand].len(), index as i32),
            };
            let trails = matches!(need, Need::Trail { .. }).into();
            layout::Need { counter: counter as u32, per_tile: per_tile as u32, moves, trails }
        };

        let mut words = Words(vec![0; self.strands.len()]);
        let links = words.append(&self.links);
        let operand = |it: &Operand| layout::Operand {
            index: if it.place == Place::Link { links + it.index * size_of::<Link>() as u32 } else { it.index },
            place: it.place as u8,
            kind: it.kind,
            may_lend: it.may_lend.into(),
            padding: 0,
        };
        for (at, steps) in self.strands.iter().enumerate() {
            let encode = |step: &Step| Move {
                operands: words.append(&step.operands().map(operand).collect::<Vec<_>>()),
                needs: words.append(&step.needs.iter().map(need).collect::<Vec<_>>()),
                call: step.call.map_or(0, |call| words.append(&[call])),
                block: step.block.unwrap_or(NO_BLOCK),
                sources: step.sources.len() as u16,
                destinations: step.destinations.len() as u16,
                need_count: step.needs.len() as u16,
                lane: step.lane as u8,
                settles: step.settles.into(),
            };
            let moves: Vec<_> = steps.iter().map(encode).collect();
            words.0[at] = bytemuck::cast(Strand { moves: words.append(&moves), move_count: moves.len() as u32 });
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
