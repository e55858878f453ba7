//! Writes MSCCL programs, from a list of copies and reductions or at random.

use std::collections::BTreeMap;

use fastrand::Rng;
use tutti_plan::Collective::{self, Allgather, Allreduce, Alltoall, ReduceScatter};

/// A rank, a buffer and an offset.
pub type Cell = (u32, char, u32);

/// Copies `count` chunks, or adds them to what is there.
#[derive(Clone, Copy)]
pub struct Move {
    pub from: Cell,
    pub to: Cell,
    pub count: u32,
    pub adds: bool,
}

pub struct Program {
    pub collective: Collective,
    pub ranks: u32,
    pub chunks: u32,
    pub is_in_place: bool,
    /// They take effect in this order.
    pub moves: Vec<Move>,
}

/// A rank has a thread block that sends to each peer, one that receives from each, and one for local steps.
struct Writer<'a> {
    program: &'a Program,
    /// By rank and thread block.
    steps: BTreeMap<(u32, u32), Vec<String>>,
    /// For each cell, the steps that have used it since its last write, and whether each wrote.
    uses: BTreeMap<Cell, Vec<(u32, usize, bool)>>,
}

impl Writer<'_> {
    fn alias(&self, (rank, buffer, offset): Cell) -> Cell {
        let own = rank * (self.program.chunks / self.program.ranks);
        match (self.program.is_in_place, self.program.collective, buffer) {
            (true, Allgather, 'i') | (true, ReduceScatter, 'o') => (rank, 'o', own + offset),
            (true, _, 'i') => (rank, 'o', offset),
            _ => (rank, buffer, offset),
        }
    }

    fn step(&mut self, block: u32, kind: &str, cells: [Cell; 2], count: u32, writes: bool) {
        let [(rank, source, from), (_, destination, to)] = cells;
        let mut used = Vec::new();
        for (side, (_, buffer, offset)) in cells.into_iter().enumerate() {
            used.extend((0..count).map(|at| (self.alias((rank, buffer, offset + at)), writes && side == 1)));
        }
        let steps = self.steps.entry((rank, block)).or_default();
        for &(cell, writes) in &used {
            for &(other, step, _) in self.uses.entry(cell).or_default().iter().filter(|it| writes || it.2) {
                steps.extend((other != block).then(|| format!("type='nop' depid='{other}' deps='{step}'")));
            }
        }
        for (cell, writes) in used {
            let uses = self.uses.entry(cell).or_default();
            uses.retain(|_| !writes);
            uses.push((block, steps.len(), writes));
        }
        steps.push(format!(
            "type='{kind}' srcbuf='{source}' srcoff='{from}' dstbuf='{destination}' dstoff='{to}' cnt='{count}'"
        ));
    }
}

impl Program {
    pub fn xml(&self) -> String {
        let &Self { collective, ranks, chunks, .. } = self;
        let mut writer = Writer { program: self, steps: BTreeMap::new(), uses: BTreeMap::new() };
        for &Move { from, to, count, adds } in &self.moves {
            if from.0 == to.0 {
                writer.step(from.0, if adds { "re" } else { "cpy" }, [from, to], count, true);
            } else {
                writer.step(to.0, "s", [from, from], count, false);
                writer.step(ranks + from.0, if adds { "rrc" } else { "r" }, [to, to], count, true);
            }
        }
        let in_place = u8::from(self.is_in_place);
        let mut xml =
            format!("<algo coll='{collective}' ngpus='{ranks}' nchunksperloop='{chunks}' inplace='{in_place}'>\n");
        for rank in 0..ranks {
            xml += &format!("<gpu id='{rank}'>\n");
            for block in 0..2 * ranks {
                let peer = |is_used: bool| if is_used && block % ranks != rank { i64::from(block % ranks) } else { -1 };
                xml += &format!(
                    "<tb id='{block}' send='{}' recv='{}' chan='0'>\n",
                    peer(block < ranks),
                    peer(block >= ranks)
                );
                for (index, step) in writer.steps.get(&(rank, block)).into_iter().flatten().enumerate() {
                    xml += &format!("<step s='{index}' {step}/>\n");
                }
                xml += "</tb>\n";
            }
            xml += "</gpu>\n";
        }
        xml + "</algo>\n"
    }

    /// A correct program, in which each run of chunks takes trees and detours of its own.
    pub fn random(rng: &mut Rng) -> Self {
        let collective = [Allreduce, Allgather, ReduceScatter, Alltoall][rng.usize(..4)];
        let ranks = rng.u32(1..=6);
        let parts = rng.u32(1..=3);
        let mut this = Self { collective, ranks, chunks: ranks * parts, is_in_place: rng.bool(), moves: Vec::new() };
        let mut threads = Vec::new();
        let mut scratch = 0;
        let mut last_moves = Vec::new();
        for owner in 0..ranks {
            let count = if rng.bool() { parts } else { 1 };
            for part in (0..parts).step_by(count as usize) {
                let mut route = Route { rng, ranks, count, scratch: &mut scratch, moves: Vec::new() };
                let chunk = owner * parts + part;
                match collective {
                    Allreduce if route.rng.u32(..4) == 0 => {
                        let sums = Vec::from_iter((0..ranks).map(|rank| route.sum_alone(rank, chunk)));
                        sums.into_iter().for_each(|sum| route.add(sum, (sum.0, 'o', chunk), false));
                    }
                    Allreduce => {
                        let sum = route.reduce(chunk);
                        route.spread(sum, chunk);
                    }
                    ReduceScatter => {
                        let sum = route.reduce(chunk);
                        route.add(sum, (owner, 'o', part), false);
                    }
                    Allgather => route.spread((owner, 'i', part), chunk),
                    _ => {
                        for sender in 0..ranks {
                            let relay = route.rng.u32(..ranks);
                            let held = route.park((sender, 'i', chunk), relay);
                            last_moves.push(Move {
                                from: held,
                                to: (owner, 'o', sender * parts + part),
                                count,
                                adds: false,
                            });
                        }
                    }
                }
                threads.push(route.moves.into_iter());
            }
        }
        while !threads.is_empty() {
            let at = rng.usize(..threads.len());
            match threads[at].next() {
                Some(next) => this.moves.push(next),
                None => drop(threads.swap_remove(at)),
            }
        }
        rng.shuffle(&mut last_moves);
        this.moves.extend(last_moves);
        this
    }
}

/// The moves of one run of chunks.
struct Route<'a> {
    rng: &'a mut Rng,
    ranks: u32,
    count: u32,
    /// The first offset in scratch that no rank uses yet.
    scratch: &'a mut u32,
    moves: Vec<Move>,
}

impl Route<'_> {
    fn add(&mut self, from: Cell, to: Cell, adds: bool) {
        self.moves.push(Move { from, to, count: self.count, adds });
    }

    /// Copies to the scratch of `rank`.
    fn park(&mut self, from: Cell, rank: u32) -> Cell {
        let to = (rank, 's', *self.scratch);
        *self.scratch += self.count;
        self.add(from, to, false);
        to
    }

    fn inputs(&mut self, chunk: u32) -> Vec<Cell> {
        let mut inputs = Vec::from_iter((0..self.ranks).map(|rank| (rank, 'i', chunk)));
        self.rng.shuffle(&mut inputs);
        inputs
    }

    /// Adds all inputs up along a tree, and returns where the sum is.
    fn reduce(&mut self, chunk: u32) -> Cell {
        let mut sums = self.inputs(chunk);
        while sums.len() > 1 {
            let mut from = sums.pop().unwrap();
            let to = sums[self.rng.usize(..sums.len())];
            while self.rng.u32(..3) == 0 {
                let relay = self.rng.u32(..self.ranks);
                from = self.park(from, relay);
            }
            self.add(from, to, true);
        }
        sums[0]
    }

    /// One rank fetches all inputs, and adds them in an order of its own.
    fn sum_alone(&mut self, rank: u32, chunk: u32) -> Cell {
        let inputs = self.inputs(chunk);
        let sum = self.park(inputs[0], rank);
        inputs[1..].iter().for_each(|&input| self.add(input, sum, true));
        sum
    }

    /// Copies to all outputs along a tree.
    fn spread(&mut self, from: Cell, chunk: u32) {
        let mut holders = vec![from];
        for (rank, ..) in self.inputs(chunk) {
            let holder = holders[self.rng.usize(..holders.len())];
            self.add(holder, (rank, 'o', chunk), false);
            holders.push((rank, 'o', chunk));
        }
    }
}
