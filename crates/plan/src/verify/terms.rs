//! Symbolic chunks: reduction trees, each stored once, so that equal trees have equal numbers.

use std::collections::HashMap;

use crate::Rank;

/// A tree. The lowest numbers are the leaves, which need no storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Term(usize);

pub(super) struct Terms {
    chunks: usize,
    leaves: usize,
    /// The inner nodes.
    nodes: Vec<(Node, Losses)>,
    known: HashMap<Node, Term>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Node {
    Fold(Term, Term),
    Round(Term),
    /// The number is that of the step which quantises. Two steps may cut different blocks, or add different residuals.
    Quantise(Term, usize),
}

/// The most times that precision is lost between a tree's top and any leaf.
#[derive(Clone, Copy, Default)]
pub(super) struct Losses {
    pub roundings: u32,
    pub quantisations: u32,
}

impl Losses {
    pub fn max(self, other: Self) -> Self {
        Self {
            roundings: self.roundings.max(other.roundings),
            quantisations: self.quantisations.max(other.quantisations),
        }
    }
}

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
        self.intern(Node::Fold(left, right), self.losses(left).max(self.losses(right)))
    }

    /// Rounding what has just been rounded changes nothing.
    pub fn round(&mut self, term: Term) -> Term {
        if self.is_rounded(term) {
            return term;
        }
        let losses = self.losses(term);
        self.intern(Node::Round(term), Losses { roundings: losses.roundings + 1, ..losses })
    }

    fn is_rounded(&self, term: Term) -> bool {
        match self.node(term) {
            Some(Node::Round(_)) => true,
            Some(Node::Quantise(exact, _)) => self.is_rounded(exact),
            _ => false,
        }
    }

    /// What the step with this number sends of `term` in int8.
    pub fn quantise(&mut self, term: Term, step: usize) -> Term {
        let losses = self.losses(term);
        self.intern(Node::Quantise(term, step), Losses { quantisations: losses.quantisations + 1, ..losses })
    }

    pub fn losses(&self, term: Term) -> Losses {
        term.0.checked_sub(self.leaves).map_or_else(Losses::default, |inner| self.nodes[inner].1)
    }

    fn node(&self, term: Term) -> Option<Node> {
        Some(self.nodes[term.0.checked_sub(self.leaves)?].0)
    }

    fn intern(&mut self, node: Node, losses: Losses) -> Term {
        *self.known.entry(node).or_insert_with(|| {
            self.nodes.push((node, losses));
            Term(self.leaves + self.nodes.len() - 1)
        })
    }

    /// Whether it adds one input at a time, of rising ranks, and is rounded only at the end.
    pub fn is_in_rank_order(&self, mut term: Term) -> bool {
        if let Some(Node::Round(unrounded)) = self.node(term) {
            term = unrounded;
        }
        let mut above = self.leaves;
        while let Some(node) = self.node(term) {
            match node {
                Node::Fold(left, Term(input)) if input < above => (term, above) = (left, input),
                _ => return false,
            }
        }
        term.0 < above
    }

    /// The rank and chunk of each leaf. It is lazy because a tree that shares subtrees can have vastly many.
    pub fn inputs(&self, term: Term) -> impl Iterator<Item = (Rank, u32)> {
        let mut next = Some(term);
        let mut rights = Vec::new();
        std::iter::from_fn(move || {
            let mut term = next.take().or_else(|| rights.pop())?;
            while let Some(node) = self.node(term) {
                term = match node {
                    Node::Fold(left, right) => {
                        rights.push(right);
                        left
                    }
                    Node::Round(only) | Node::Quantise(only, _) => only,
                };
            }
            Some(((term.0 / self.chunks) as Rank, (term.0 % self.chunks) as u32))
        })
    }
}
