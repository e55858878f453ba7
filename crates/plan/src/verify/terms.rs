//! Symbolic chunks: reduction trees, each stored once, so that equal trees have equal numbers.

use std::collections::HashMap;

use crate::Rank;

/// A tree. The lowest numbers are the leaves, which need no storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Term(usize);

pub(super) struct Terms {
    chunks: usize,
    leaves: usize,
    folds: Vec<(Term, Term)>,
    known: HashMap<(Term, Term), Term>,
}

impl Terms {
    pub fn new(ranks: u32, chunks: u32) -> Self {
        let chunks = chunks as usize;
        Self { chunks, leaves: ranks as usize * chunks, folds: Vec::new(), known: HashMap::new() }
    }

    /// One chunk of one rank's input.
    pub fn input(&self, rank: Rank, chunk: u32) -> Term {
        Term(rank as usize * self.chunks + chunk as usize)
    }

    /// Order matters even for operations that commute: it decides which NaN or which zero comes out.
    pub fn fold(&mut self, left: Term, right: Term) -> Term {
        *self.known.entry((left, right)).or_insert_with(|| {
            self.folds.push((left, right));
            Term(self.leaves + self.folds.len() - 1)
        })
    }

    /// The rank and chunk of each leaf. It is lazy because a tree that shares subtrees can have vastly many.
    pub fn inputs(&self, term: Term) -> impl Iterator<Item = (Rank, u32)> {
        let (mut next, mut rights) = (Some(term), Vec::new());
        std::iter::from_fn(move || {
            let mut term = next.take().or_else(|| rights.pop())?;
            while let Some(fold) = term.0.checked_sub(self.leaves) {
                rights.push(self.folds[fold].1);
                term = self.folds[fold].0;
            }
            Some(((term.0 / self.chunks) as Rank, (term.0 % self.chunks) as u32))
        })
    }
}
