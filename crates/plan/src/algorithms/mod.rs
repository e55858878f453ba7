//! The algorithms, one to a file. To add one, write its file and list it here; selection and the tests find it.
//!
//! In the costs that open each file, `n` is the number of ranks and `B` the bytes of the larger buffer.
//!
//! Raw inputs travel as [`Form::Raw`](crate::Form::Raw) and running results stay partial until their one rounding.
//! Collectives that only move data call every link and scratch buffer final, so that any rank may pass on its output.

mod bruck;
mod chain;
mod circulant;
mod dissemination;
mod double_binary_tree;
mod given;
mod knomial_tree;
mod one_shot;
mod ordered_chain;
mod pairwise;
mod rabenseifner;
mod recursive_doubling;
mod ring;
mod two_shot;

use std::fmt;
use std::sync::Arc;

use crate::collective::same_name;
use crate::cost::{BOARD_BYTES, Counts, Load, Work};
use crate::listing::counted;
use crate::{BufferExtent, Collective, Machine, Operand, Proved, Query, Round, Schedule, Span, Step, Task, WireFormat};
use given::Given;

/// Every algorithm. Among equally cheap ones the earlier is chosen. With two ranks the host nearly always takes the
/// first candidate, without comparing costs.
pub static ALGORITHMS: &[Algorithm] = &[
    Algorithm::built_in(&one_shot::ALGORITHM),
    Algorithm::built_in(&two_shot::ALGORITHM),
    Algorithm::built_in(&ring::ALGORITHM),
    Algorithm::built_in(&recursive_doubling::ALGORITHM),
    Algorithm::built_in(&rabenseifner::ALGORITHM),
    Algorithm::built_in(&double_binary_tree::ALGORITHM),
    Algorithm::built_in(&knomial_tree::ALGORITHM),
    Algorithm::built_in(&chain::ALGORITHM),
    Algorithm::built_in(&bruck::ALGORITHM),
    Algorithm::built_in(&pairwise::ALGORITHM),
    Algorithm::built_in(&dissemination::ALGORITHM),
    Algorithm::built_in(&circulant::ALGORITHM),
    Algorithm::built_in(&ordered_chain::ALGORITHM),
];

/// A way to compute some collectives, in place or not. Cloning it is cheap.
#[derive(Clone)]
pub struct Algorithm(Origin);

#[derive(Clone)]
enum Origin {
    BuiltIn(&'static BuiltIn),
    Given(Arc<Given>),
}

/// An algorithm for any number of ranks and any root, which the tests have the verifier check.
struct BuiltIn {
    name: &'static str,
    supports: fn(Collective) -> bool,
    /// Called only for supported collectives and two ranks or more, like `counts`.
    schedule: fn(&Task) -> Schedule,
    counts: fn(Load) -> Counts,
    traits: Traits,
}

/// What cost models need to know of an algorithm besides its cost. None of them knows its name.
pub(crate) struct Traits {
    /// The reductions that it folds as `((x0 + x1) + x2) + ...`, which the tests have the verifier confirm.
    folds_in_rank_order: fn(Collective) -> bool,
    /// The collectives in which its links could all be in int8, with no value quantised more than twice, and with the
    /// same bits for all ranks. The tests have the verifier confirm that.
    suits_int8: fn(Collective) -> bool,
    /// Its only advantage is that order. It is never a stage of a hierarchy, and the GPU cost model picks it only if
    /// the order is required.
    pub is_only_for_order: bool,
    /// Nearly all its bytes pass between ranks with consecutive numbers.
    pub is_neighbourly: bool,
    /// A rank has all others as peers in one step.
    pub is_star: bool,
    /// A rank has all others as peers, in one step or in turn.
    pub meets_all: bool,
    /// It has one round, in which every send comes straight from the input.
    is_direct: bool,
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
        suits_int8: |_| false,
        is_only_for_order: false,
        is_neighbourly: false,
        is_star: false,
        meets_all: false,
        is_direct: false,
        repeats_input: false,
        joins_chunks: false,
        relays_pairs: false,
    };

    /// What is safe to assume of any schedule.
    const UNKNOWN: Self = Self { meets_all: true, ..Self::NONE };
}

impl Algorithm {
    const fn built_in(definition: &'static BuiltIn) -> Self {
        Self(Origin::BuiltIn(definition))
    }

    /// The algorithm that runs these schedules. No cost model picks it, and it is no stage of a hierarchy.
    pub fn from_proved(name: &str, proved: Proved) -> Self {
        Self(Origin::Given(Arc::new(Given::new(name, proved))))
    }

    /// The schedules that it was [made from](Self::from_proved), unless it is built in.
    pub fn proved(&self) -> Option<&Proved> {
        match &self.0 {
            Origin::BuiltIn(_) => None,
            Origin::Given(given) => Some(&given.proved),
        }
    }

    /// The one that sends all data straight from the rank that has it to the ranks that need it.
    pub fn direct() -> Self {
        Self::built_in(&one_shot::ALGORITHM)
    }

    pub(crate) fn is_built_in(&self) -> bool {
        matches!(self.0, Origin::BuiltIn(_))
    }

    pub(crate) fn traits(&self) -> &Traits {
        match &self.0 {
            Origin::BuiltIn(built_in) => &built_in.traits,
            Origin::Given(given) => &given.traits,
        }
    }

    /// Looks a built-in algorithm up by name, ignoring letter case, `-` and `_`.
    pub fn named(name: &str) -> Option<Self> {
        ALGORITHMS.iter().find(|algorithm| same_name(algorithm.name(), name)).cloned()
    }

    /// The spelling used in commands, settings and messages.
    pub fn name(&self) -> &str {
        match &self.0 {
            Origin::BuiltIn(built_in) => built_in.name,
            Origin::Given(given) => &given.name,
        }
    }

    /// Whether it can compute `collective`.
    pub fn supports(&self, collective: Collective) -> bool {
        match &self.0 {
            Origin::BuiltIn(built_in) => (built_in.supports)(collective),
            Origin::Given(given) => given.proved.computes(collective),
        }
    }

    /// Whether the host's cost model may pick it for `collective`. No rank knows all sizes of an alltoallv, so that
    /// must get an algorithm which suits long blocks too.
    pub(crate) fn is_candidate(&self, collective: Collective) -> bool {
        self.supports(collective) && (collective != Collective::Alltoallv || !self.traits().is_star)
    }

    /// Whether a call on one host runs through the board, where each rank writes its input of up to `input_bytes` once
    /// for all to read. Every rank must then need every other's input.
    pub fn uses_board(&self, collective: Collective, input_bytes: u64) -> bool {
        use Collective::{Allgather, Allreduce, Alltoall, Alltoallv, Barrier, ReduceScatter};
        let is_mutual = matches!(collective.uniform(), Allreduce | Allgather | ReduceScatter | Alltoall | Barrier);
        self.traits().is_direct && is_mutual && collective != Alltoallv && input_bytes <= BOARD_BYTES as u64
    }

    /// Whether it has a schedule for `task`.
    pub fn covers(&self, task: &Task) -> bool {
        let is_in_range = task.rank < task.ranks && task.root < task.ranks;
        match &self.0 {
            Origin::BuiltIn(_) => is_in_range && self.supports(task.collective),
            Origin::Given(given) => given.proved.schedule(task).is_some(),
        }
    }

    /// Why it does not [cover](Self::covers) a task, if it was made for another. It ends a sentence about the algorithm.
    pub fn misfit(&self, task: &Task) -> Option<String> {
        let own = self.proved().filter(|_| !self.covers(task))?.task();
        Some(if !self.supports(task.collective) {
            format!("is for {}, not {}", own.collective, task.collective)
        } else if own.ranks != task.ranks {
            format!("is for {}, not {}", counted(own.ranks.into(), "rank"), task.ranks)
        } else {
            format!("is for root {}, not {}", own.root, task.root)
        })
    }

    /// Whether it can compute `collective`, and any reduction is then `((x0 + x1) + x2) + ...` with one rounding, for
    /// every number of ranks and root. All such algorithms give the same bits.
    pub fn keeps_rank_order(&self, collective: Collective) -> bool {
        self.supports(collective) && (!collective.reduces() || (self.traits().folds_in_rank_order)(collective))
    }

    /// Whether it can compute `collective` with all its links in [int8](WireFormat::Int8).
    pub fn suits_int8(&self, collective: Collective) -> bool {
        self.supports(collective) && WireFormat::Int8.serves(collective) && (self.traits().suits_int8)(collective)
    }

    /// One rank's schedule. A lane may have no rounds, as in a barrier of one rank.
    ///
    /// # Panics
    ///
    /// If it does not [cover](Self::covers) the task.
    pub fn schedule(&self, task: &Task) -> Schedule {
        assert!(self.covers(task), "{self} has no schedule for {task:?}");
        let built_in = match &self.0 {
            Origin::BuiltIn(built_in) => built_in,
            Origin::Given(given) => return given.proved.schedule(task).expect("it covers the task").clone(),
        };
        if task.ranks > 1 {
            let root = if task.collective.has_root() { task.root } else { 0 };
            return (built_in.schedule)(&Task { root, ..*task });
        }
        let copy = Round::new([Step::copy(Span::one(0), Operand::Input, Operand::Output)]);
        Schedule::single(1, 0, if task.output() == BufferExtent::Nothing { Vec::new() } else { vec![copy] })
    }

    /// The nanoseconds that a call should take. It is infinite if the collective is not supported.
    pub fn cost(&self, query: &Query, machine: &Machine) -> f64 {
        if !self.supports(query.collective) {
            f64::INFINITY
        } else if query.ranks <= 1 {
            machine.time(Work::local(query.bytes as f64))
        } else {
            let load = Load::new(query, machine);
            let is_posted = machine.has_board && self.uses_board(query.collective, load.input_bytes() as u64);
            let counts = match &self.0 {
                _ if is_posted => load.through_board(),
                Origin::BuiltIn(built_in) => (built_in.counts)(load),
                Origin::Given(given) => given.counts(load),
            };
            machine.price(counts, query.ranks)
        }
    }
}

impl PartialEq for Algorithm {
    fn eq(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Origin::BuiltIn(own), Origin::BuiltIn(other)) => own.name == other.name,
            (Origin::Given(own), Origin::Given(other)) => Arc::ptr_eq(own, other),
            _ => false,
        }
    }
}

impl Eq for Algorithm {}

impl fmt::Display for Algorithm {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}

impl fmt::Debug for Algorithm {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}
