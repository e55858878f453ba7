//! Runs the steps on symbolic chunks, and compares the outputs with what the collective promises.

use std::ops::Range;

use super::Flaw;
use super::FlawKind::{self, Clobbered, CountedTwice, Divergent, Lost, Misplaced, Requantised, Unwritten};
use super::graph::Graph;
use super::progress::Event;
use super::terms::{Losses, Term, Terms};
use crate::Operand::{Input, Output, Peer, Scratch};
use crate::{Collective, Form, MOST_QUANTISATIONS, Operand, Rank, Step, Task};

/// Returns the most losses between an input and a result, and whether all results are folded in rank order.
pub(super) fn check(graph: &Graph, events: &[Event]) -> Result<(Losses, bool), Flaw> {
    let job = graph.job;
    let mut state = State {
        graph,
        terms: Terms::new(job.ranks(), job.chunks()),
        buffers: vec![Vec::new(); job.schedules.len() * (1 + usize::from(job.schedules[0].scratch))],
        results: Vec::new(),
        result_starts: vec![0; graph.node_count()],
    };
    for event in events {
        if let Event::Run(node) = *event {
            state.run(node)?;
        }
    }
    state.check_outputs()
}

/// The ranks whose inputs make up `chunk` of this rank's output, and which chunk of theirs it is.
fn promise(task: &Task, chunk: u32, parts: u32) -> (Range<Rank>, u32) {
    let owner = chunk / parts;
    match task.collective.uniform() {
        Collective::Broadcast | Collective::Scatter => (task.root..task.root + 1, chunk),
        Collective::Allgather | Collective::Gather => (owner..owner + 1, chunk),
        Collective::Alltoall => (owner..owner + 1, task.rank * parts + chunk % parts),
        Collective::Scan => (0..task.rank + 1, chunk),
        Collective::ExclusiveScan => (0..task.rank, chunk),
        _ => (0..task.ranks, chunk),
    }
}

/// What a chunk of memory holds, and the node that put it there.
#[derive(Clone, Copy)]
struct Cell {
    term: Term,
    writer: usize,
}

struct State<'a> {
    graph: &'a Graph<'a>,
    terms: Terms,
    /// Each rank's output and then its scratch buffers; empty until first written.
    buffers: Vec<Vec<Option<Cell>>>,
    /// The result of every node that has run, a term for each chunk, which is what its links carry.
    results: Vec<Term>,
    result_starts: Vec<usize>,
}

impl State<'_> {
    fn buffer(&self, rank: Rank, operand: Operand) -> usize {
        let each = self.buffers.len() / self.graph.job.schedules.len();
        rank as usize * each + if let Scratch(buffer, _) = operand { 1 + usize::from(buffer) } else { 0 }
    }

    fn cell(&self, rank: Rank, operand: Operand, chunk: u32) -> Option<Cell> {
        *self.buffers[self.buffer(rank, operand)].get(chunk as usize)?
    }

    fn run(&mut self, node: usize) -> Result<(), Flaw> {
        let graph = self.graph;
        let step = graph.step(node);
        let site = graph.site(node);
        let (read, written) = graph.spans(node);
        let chunks = graph.job.chunks();
        let start = self.results.len();
        let senders = graph.senders(node);
        self.result_starts[node] = start;
        for (position, chunk) in read.iter(chunks).enumerate() {
            let mut senders = senders.iter();
            let mut result = None;
            for &source in &step.sources {
                let term = match source.peer().and_then(|_| senders.next()) {
                    Some(&sender) => {
                        self.stored(self.results[self.result_starts[sender] + position], graph.step(sender), source)
                    }
                    None => self.load(site.rank, source, chunk).map_err(|(kind, cause)| kind.at(site, cause))?,
                };
                result = Some(result.map_or(term, |sum| self.terms.fold(sum, term)));
            }
            if let Some(exact) = result.filter(|_| step.quantises()) {
                let sent = self.stored(exact, step, step.destinations[0]);
                result = Some(self.terms.quantise(sent, node));
            }
            self.results.extend(result);
        }
        for &destination in step.destinations.iter().filter(|destination| !matches!(destination, Peer(..))) {
            let buffer = self.buffer(site.rank, destination);
            self.buffers[buffer].resize(chunks.max(graph.job.schedules[0].scratch_chunks) as usize, None);
            for (chunk, result) in written.iter(chunks).zip(start..) {
                let term = self.stored(self.results[result], step, destination);
                self.buffers[buffer][chunk as usize] = Some(Cell { term, writer: node });
            }
        }
        Ok(())
    }

    /// A result of `step` once it is in the form of `operand`. What is narrow already loses nothing until it is final.
    fn stored(&mut self, result: Term, step: &Step, operand: Operand) -> Term {
        let is_narrow = matches!(*step.sources, [only] if only.form() != Form::Partial);
        let rounds = operand.form() == Form::Final || (operand.form() == Form::Rounded && !is_narrow);
        if rounds && self.graph.job.collective.reduces() { self.terms.round(result) } else { result }
    }

    fn load(&self, rank: Rank, source: Operand, chunk: u32) -> Result<Term, (FlawKind, String)> {
        let input = || self.terms.input(rank, self.graph.job.schedules[0].block(chunk));
        // The input has no cells of its own, so for it this finds the output's, which in place is the same memory.
        match (source, self.cell(rank, source, chunk)) {
            // A reduction may scale even a lone input when it finishes it.
            (Input, Some(cell)) if cell.term != input() || self.graph.job.collective.reduces() => {
                let writer = self.graph.site(cell.writer);
                Err((Clobbered, format!("reads chunk {chunk} of the input, which in place {writer} has overwritten")))
            }
            (Input, _) => Ok(input()),
            (_, Some(cell)) => Ok(cell.term),
            (_, None) => Err((Unwritten, format!("reads chunk {chunk} of {source} before anything has written it"))),
        }
    }

    fn check_outputs(&self) -> Result<(Losses, bool), Flaw> {
        let job = self.graph.job;
        let mut losses = Losses::default();
        let mut is_in_rank_order = true;
        let block = |chunk| job.schedules[0].block(chunk);
        let parts = job.parts();
        for task in job.tasks() {
            for chunk in (0..job.chunks()).filter(|&chunk| task.output().has(block(chunk) / parts, task.rank)) {
                let Some(Cell { term, writer }) = self.cell(task.rank, Output, chunk) else {
                    return Err(Lost.anywhere(format!("rank {} never writes chunk {chunk} of its output", task.rank)));
                };
                losses = losses.max(self.terms.losses(term));
                let blame = |kind: FlawKind, fault| {
                    kind.at(self.graph.site(writer), format!("leaves chunk {chunk} of the output {fault}"))
                };
                if losses.quantisations > MOST_QUANTISATIONS {
                    return Err(blame(Requantised, format!("quantised {} times", losses.quantisations)));
                }
                // Rank 0's result has been checked by now, so another rank's need only equal it.
                let model =
                    self.cell(0, Output, chunk).filter(|_| job.collective.gives_all_the_same() && task.rank > 0);
                if model.is_some_and(|model| model.term == term) {
                    continue;
                }
                is_in_rank_order &= self.terms.is_in_rank_order(term);
                self.check_term(term, promise(&task, block(chunk), parts))
                    .map_err(|(kind, fault)| blame(kind, fault))?;
                if model.is_some() {
                    let fault = match losses.quantisations {
                        0 => "folded in another order than on rank 0, or rounded elsewhere",
                        _ => "not quantised as on rank 0",
                    };
                    return Err(blame(Divergent, fault.into()));
                }
            }
        }
        Ok((losses, is_in_rank_order))
    }

    fn check_term(&self, term: Term, (ranks, chunk): (Range<Rank>, u32)) -> Result<(), (FlawKind, String)> {
        let mut seen = vec![false; ranks.len()];
        for (rank, found) in self.terms.inputs(term) {
            if found != chunk || !ranks.contains(&rank) {
                return Err((Misplaced, format!("with chunk {found} of rank {rank}'s input, which does not belong")));
            }
            if std::mem::replace(&mut seen[(rank - ranks.start) as usize], true) {
                return Err((CountedTwice, format!("with rank {rank}'s input counted twice")));
            }
        }
        match ranks.zip(seen).find(|&(_, seen)| !seen) {
            Some((rank, _)) => Err((Lost, format!("without rank {rank}'s input"))),
            None => Ok(()),
        }
    }
}
