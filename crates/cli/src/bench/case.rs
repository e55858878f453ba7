//! One row of the table: the shape of its buffers, and where each part of a result comes from.

use std::ops::Range;

use tutti_plan::Collective::{self, *};
use tutti_reduce::{DataType, Located, Operation};

use crate::parsers;

/// What is timed.
#[derive(Clone, Copy, PartialEq)]
pub enum Pattern {
    Collective(Collective),
    /// Every rank sends to the next while it receives from the one before.
    SendRecv,
}

impl Pattern {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.replace(['-', '_'], "").eq_ignore_ascii_case(Self::SendRecv.name()) {
            return Ok(Self::SendRecv);
        }
        let names = Collective::ALL.map(Collective::name).into_iter().chain([Self::SendRecv.name()]);
        Collective::named(text).map(Self::Collective).ok_or_else(|| parsers::unknown(text, names))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Collective(collective) => collective.name(),
            Self::SendRecv => "sendrecv",
        }
    }

    /// Whether it is a collective with this property.
    pub fn is(self, property: impl Fn(Collective) -> bool) -> bool {
        matches!(self, Self::Collective(collective) if property(collective))
    }

    fn is_like(self, kinds: &[Collective]) -> bool {
        self.is(|collective| kinds.contains(&collective.uniform()))
    }

    pub fn has_data(self) -> bool {
        !self.is_like(&[Barrier])
    }

    pub fn works_in_place(self) -> bool {
        self.is(|collective| collective != Barrier)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Case {
    pub pattern: Pattern,
    pub data_type: DataType,
    pub operation: Operation,
    pub root: usize,
    pub ranks: usize,
    /// The elements in the vector, or in the average block.
    pub count: usize,
}

/// A run of elements that comes from the inputs of some ranks.
pub struct Piece {
    /// Where it lies in its own buffer.
    pub place: Range<usize>,
    /// The ranks whose inputs are reduced; one, if it is only moved.
    pub sources: Range<usize>,
    /// Where it starts in their inputs.
    pub from: usize,
}

impl Case {
    /// The case whose larger buffer has `bytes`, rounded down to whole elements but not to none.
    pub fn sized(self, bytes: usize) -> Self {
        if !self.pattern.has_data() {
            return Self { data_type: DataType::U8, count: 0, ..self };
        }
        Self { count: (bytes / self.element_size() / self.parts()).max(bytes.min(1)), ..self }
    }

    pub fn is_located(&self) -> bool {
        matches!(self.operation, Operation::MinLoc | Operation::MaxLoc)
    }

    pub fn element_size(&self) -> usize {
        if self.is_located() { size_of::<Located<u64>>() } else { self.data_type.size() }
    }

    fn parts(&self) -> usize {
        if self.pattern.is(Collective::has_blocks) { self.ranks } else { 1 }
    }

    /// The size as nccl-tests counts it.
    pub fn bytes(&self) -> usize {
        self.count * self.parts() * self.element_size()
    }

    /// Turns algorithm bandwidth into bus bandwidth, as nccl-tests does.
    pub fn bus_factor(&self) -> f64 {
        let remote = (self.ranks - 1) as f64 / self.ranks as f64;
        match self.pattern {
            Pattern::Collective(Allreduce) => 2.0 * remote,
            pattern if pattern.is(Collective::has_blocks) => remote,
            _ => 1.0,
        }
    }

    /// The blocks of `rank`'s larger buffer. With a count for each rank they alternate between a half and one and a
    /// half times the average. In alltoallv both ends of a pair get the same length, so that it can run in place.
    pub fn blocks(&self, rank: usize) -> Vec<Range<usize>> {
        let skew = if self.pattern.is(Collective::has_counts) { self.count / 2 } else { 0 };
        let shift = if self.pattern.is_like(&[Alltoall]) { rank } else { 0 };
        let mut end = 0;
        let block = |other: usize| {
            let start = end;
            end += match (other + shift) % 2 {
                _ if !self.pattern.is_like(&[Alltoall]) && other == self.ranks - 1 && self.ranks % 2 == 1 => self.count,
                0 => self.count - skew,
                _ => self.count + skew,
            };
            start..end
        };
        (0..self.parts()).map(block).collect()
    }

    /// The elements in `rank`'s larger buffer.
    pub fn extent(&self, rank: usize) -> usize {
        self.blocks(rank).last().map_or(0, |block| block.end)
    }

    pub fn gathers(&self) -> bool {
        self.pattern.is_like(&[Allgather, Gather])
    }

    pub fn scatters(&self) -> bool {
        self.pattern.is_like(&[ReduceScatter, Scatter])
    }

    /// Where in one buffer `rank`'s input and output start, in a call in place.
    pub fn starts_in_place(&self, rank: usize) -> [usize; 2] {
        [self.gathers(), self.scatters()].map(|one_block| if one_block { self.blocks(rank)[rank].start } else { 0 })
    }

    /// All of `rank`'s input.
    pub fn input(&self, rank: usize) -> Piece {
        let len = if self.gathers() { self.blocks(rank)[rank].len() } else { self.extent(rank) };
        Piece { place: 0..len, sources: rank..rank + 1, from: 0 }
    }

    /// What `rank`'s output must hold afterwards. This is the definition of each collective, and uses no schedule.
    pub fn output(&self, rank: usize) -> Vec<Piece> {
        let all = 0..self.ranks;
        let only = |rank: usize| rank..rank + 1;
        let vector = |sources| vec![Piece { place: 0..self.count, sources, from: 0 }];
        let Pattern::Collective(collective) = self.pattern else {
            return vector(only((rank + self.ranks - 1) % self.ranks));
        };
        let blocks = self.blocks(rank);
        let own = |sources| vec![Piece { place: 0..blocks[rank].len(), sources, from: blocks[rank].start }];
        let one_from_each = |from: &dyn Fn(usize) -> usize| {
            let piece = |other: usize| Piece { place: blocks[other].clone(), sources: only(other), from: from(other) };
            (0..self.ranks).map(piece).collect()
        };
        match collective.uniform() {
            Reduce | Gather if rank != self.root => Vec::new(),
            Allreduce | Reduce => vector(all),
            Broadcast => vector(only(self.root)),
            Scan => vector(0..rank + 1),
            ExclusiveScan if rank > 0 => vector(0..rank),
            ReduceScatter => own(all),
            Scatter => own(only(self.root)),
            Allgather | Gather => one_from_each(&|_| 0),
            Alltoall => one_from_each(&|other| self.blocks(other)[rank].start),
            _ => Vec::new(),
        }
    }
}
