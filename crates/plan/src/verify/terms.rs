//! Symbolic chunks: reduction trees, each stored once, so that equal trees have equal numbers.

use std::collections::HashMap;

use crate::Rank;

/// A tree. The lowest numbers are the leaves, which need no storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Term(usize);

pub(super) struct Terms {
    chunks: usize,
    leaves: usize,
    /// The inner nodes, each with the most roundings between it and a leaf.
    nodes: Vec<(Node, u32)>,
    known: HashMap<Node, Term>,
}

/// The fold of two trees, or the rounding of one.
type Node = (Term, Option<Term>);

impl Terms {
    pub fn new(ranks: u32, chunks: u32) -> Self {
        let chunks = chunks as usize;
        Self { chunks, leaves: ranks as usize * chunks, nodes: Vec::new(), known: HashMap::new() }
    }

    /// One chunk of one rank's input.
    pub fn input(&self, rank: Rank, chunk: u32) -> Term {
        Term(rank as usize * self.chunks + chunk as usize)
    }

    /// Order matters even for operations that commute: it decides which NaN or which zero comes out.
    pub fn fold(&mut self, left: Term, right: Term) -> Term {
        self.intern((left, Some(right)), self.roundings(left).max(self.roundings(right)))
    }

    /// Rounding what has just been rounded changes nothing.
    pub fn round(&mut self, term: Term) -> Term {
        match self.node(term) {
            Some(((_, None), _)) => term,
            _ => self.intern((term, None), self.roundings(term) + 1),
        }
    }

    pub fn roundings(&self, term: Term) -> u32 {
        self.node(term).map_or(0, |(_, roundings)| roundings)
    }

    fn node(&self, term: Term) -> Option<(Node, u32)> {
        Some(self.nodes[term.0.checked_sub(self.leaves)?])
    }

    fn intern(&mut self, node: Node, roundings: u32) -> Term {
        *self.known.entry(node).or_insert_with(|| {
            self.nodes.push((node, roundings));
            Term(self.leaves + self.nodes.len() - 1)
        })
    }

    /// Whether it adds one input at a time, of rising ranks, and is rounded only at the end.
    pub fn is_in_rank_order(&self, mut term: Term) -> bool {
        if let Some(((unrounded, None), _)) = self.node(term) {
            term = unrounded;
        }
        let mut above = self.leaves;
        while let Some(((left, right), _)) = self.node(term) {
            let Some(Term(input)) = right.filter(|right| right.0 < above) else { return false };
            term = left;
            above = input;
        }
        term.0 < above
    }

    /// The rank and chunk of each leaf. It is lazy because a tree that shares subtrees can have vastly many.
    pub fn inputs(&self, term: Term) -> impl Iterator<Item = (Rank, u32)> {
        let mut next = Some(term);
        let mut rights = Vec::new();
        std::iter::from_fn(move || {
            let mut term = next.take().or_else(|| rights.pop())?;
            while let Some(((left, right), _)) = self.node(term) {
                rights.extend(right);
                term = left;
            }
            Some(((term.0 / self.chunks) as Rank, (term.0 % self.chunks) as u32))
        })
    }
}
