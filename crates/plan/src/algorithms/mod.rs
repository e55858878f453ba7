//! The algorithms, one to a file. To add one, write its file and list it here; selection and the tests find it.
//!
//! In the costs that open each file, `n` is the number of ranks and `B` the bytes of the larger buffer.
//!
//! Raw inputs travel as [`Form::Raw`](crate::Form::Raw) and running results stay partial until their one rounding.
//! Collectives that only move data call every link and scratch buffer final, so that any rank may pass on its output.

mod bruck;
mod chain;
mod dissemination;
mod double_binary_tree;
mod knomial_tree;
mod one_shot;
mod ordered_chain;
mod pairwise;
mod rabenseifner;
mod recursive_doubling;
mod ring;
mod two_shot;

use std::fmt;

use crate::collective::same_name;
use crate::cost::{Counts, Load, Work};
use crate::{BufferExtent, Collective, Machine, Operand, Query, Round, Schedule, Span, Step, Task};

/// Every algorithm. Among equally cheap ones the earlier is chosen.
pub static ALGORITHMS: &[Algorithm] = &[
    one_shot::ALGORITHM,
    two_shot::ALGORITHM,
    ring::ALGORITHM,
    recursive_doubling::ALGORITHM,
    rabenseifner::ALGORITHM,
    double_binary_tree::ALGORITHM,
    knomial_tree::ALGORITHM,
    chain::ALGORITHM,
    bruck::ALGORITHM,
    pairwise::ALGORITHM,
    dissemination::ALGORITHM,
    ordered_chain::ALGORITHM,
];

/// A way to compute some collectives, for any number of ranks and any root, in place or not.
pub struct Algorithm {
    name: &'static str,
    supports: fn(Collective) -> bool,
    /// Called only for supported collectives and two ranks or more, like `counts`.
    schedule: fn(&Task) -> Schedule,
    counts: fn(Load) -> Counts,
    pub(crate) traits: Traits,
}

/// What choosers need to know of an algorithm besides its cost. None of them knows its name.
pub(crate) struct Traits {
    /// The reductions that it folds as `((x0 + x1) + x2) + ...`, which the tests have the verifier confirm.
    folds_in_rank_order: fn(Collective) -> bool,
    /// That order is its one merit, so it is never a stage of a hierarchy, nor a GPU's free choice.
    pub is_only_for_order: bool,
    /// Nearly all its bytes pass between ranks with consecutive numbers.
    pub is_neighbourly: bool,
    /// A rank has all others as peers in one step.
    pub is_star: bool,
    /// A rank has all others as peers, in one step or in turn.
    pub meets_all: bool,
    /// All peers get a rank's whole input, which its cost takes to be written once.
    pub repeats_input: bool,
    /// It gains by sending many chunks as one message.
    pub joins_chunks: bool,
    /// Its alltoall passes a pair's block through other ranks, which must know the block's length.
    pub relays_pairs: bool,
}

impl Traits {
    const NONE: Self = Self {
        folds_in_rank_order: |_| false,
        is_only_for_order: false,
        is_neighbourly: false,
        is_star: false,
        meets_all: false,
        repeats_input: false,
        joins_chunks: false,
        relays_pairs: false,
    };
}

impl Algorithm {
    /// Looks an algorithm up by name, ignoring letter case, `-` and `_`.
    pub fn named(name: &str) -> Option<&'static Self> {
        ALGORITHMS.iter().find(|algorithm| same_name(algorithm.name, name))
    }

    /// The spelling used in commands, settings and messages.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Whether it can compute `collective`.
    pub fn supports(&self, collective: Collective) -> bool {
        (self.supports)(collective)
    }

    /// Whether it can compute `collective`, and any reduction is then `((x0 + x1) + x2) + ...` with one rounding, for
    /// every number of ranks and root. All such algorithms give the same bits.
    pub fn keeps_rank_order(&self, collective: Collective) -> bool {
        self.supports(collective) && (!collective.reduces() || (self.traits.folds_in_rank_order)(collective))
    }

    /// One rank's schedule. A lane may have no rounds, as in a barrier of one rank.
    ///
    /// # Panics
    ///
    /// If the collective is not [supported](Self::supports), or the rank or root is not below the number of ranks.
    pub fn schedule(&self, task: &Task) -> Schedule {
        assert!(self.supports(task.collective), "{self} cannot compute {}", task.collective);
        assert!(task.rank < task.ranks && task.root < task.ranks, "rank or root out of range in {task:?}");
        if task.ranks > 1 {
            let root = if task.collective.has_root() { task.root } else { 0 };
            return (self.schedule)(&Task { root, ..*task });
        }
        let copy = Round::new([Step::copy(Span::one(0), Operand::Input, Operand::Output)]);
        Schedule::single(1, 0, if task.output() == BufferExtent::Nothing { Vec::new() } else { vec![copy] })
    }

    /// The nanoseconds that a call should take; infinite if the collective is not supported.
    pub fn cost(&self, query: &Query, machine: &Machine) -> f64 {
        if !self.supports(query.collective) {
            f64::INFINITY
        } else if query.ranks <= 1 {
            machine.time(Work::local(query.bytes as f64))
        } else {
            machine.price((self.counts)(Load::new(query, machine)), query.ranks)
        }
    }
}

impl PartialEq for Algorithm {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Algorithm {}

impl fmt::Display for Algorithm {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name)
    }
}

impl fmt::Debug for Algorithm {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}
