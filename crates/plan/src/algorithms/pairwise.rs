//! Pairwise exchange: every block goes straight to its owner, but a rank deals with one peer each way at a time.
//!
//! On turn `i` of an alltoall, rank `r` swaps with rank `i - r`. That pairing is symmetric, so in place a block
//! leaves just as its replacement arrives. A reduce-scatter sends to `r + i` and folds what `r - i` sends.
//!
//! **Cost:** `n - 1` messages each way, one after another, with under `B` in all. A schedule has at most three rounds.
//!
//! **Restrictions:** alltoall and reduce-scatter. In an alltoallv, a step that reads the input has
//! the length of the send count and one that writes the output that of the receive count.
//!
//! **Source:** Thakur, Rabenseifner and Gropp, "Optimization of collective communication operations in MPICH", 2005.

use super::{BuiltIn, Traits};
use crate::Collective::{self, Alltoall, ReduceScatter};
use crate::Form::{Final, Raw};
use crate::Operand::{Input, Output, Peer};
use crate::cost::{Counts, Load, Work};
use crate::patterns::{Stretch, stretches};
use crate::{Lane, Round, Schedule, Span, Step, Task};

pub(super) const ALGORITHM: BuiltIn = BuiltIn { name: "pairwise", supports, schedule, counts, traits: TRAITS };
const TRAITS: Traits = Traits { suits_int8: |_| true, meets_all: true, ..Traits::NONE };

fn supports(collective: Collective) -> bool {
    matches!(collective.uniform(), Alltoall | ReduceScatter)
}

fn schedule(task: &Task) -> Schedule {
    if task.collective.reduces() {
        Schedule::single(task.ranks, u8::from(task.ranks > 2), reduce_scatter(task))
    } else {
        Schedule::single(task.ranks, 0, alltoall(task))
    }
}

fn alltoall(task: &Task) -> Lane {
    let swaps = |first, turns| {
        let block = Span::one(first);
        let link = Peer(first, Final);
        let steps = [Step::copy(block, Input, link), Step::copy(block, link, Output)];
        (turns > 0).then(|| Round::repeated(turns, steps.map(|step| step.striding(1, 1))))
    };
    // On this turn the rank is its own partner, which is the time to copy its own block.
    let alone = task.ahead(task.rank);
    let keep = Round::new([Step::copy(Span::one(task.rank), Input, Output)]);
    let rounds = [swaps(task.behind(alone), alone), Some(keep), swaps(task.ahead(1), task.ranks - 1 - alone)];
    rounds.into_iter().flatten().collect()
}

fn reduce_scatter(task: &Task) -> Lane {
    let round = |Stretch { turn, repeat, held, into }| {
        let send = Step::copy(Span::one(task.ahead(turn)), Input, Peer(task.ahead(turn), Raw));
        let fold = Step::new(Span::one(task.rank), [held, Peer(task.behind(turn), Raw)], [into]);
        Round::repeated(repeat, [send.striding(1, 1), fold.striding(0, -1)])
    };
    stretches(task.ranks - 1).map(round).collect()
}

fn counts(load: Load) -> Counts {
    let turns = load.others();
    let block = load.share(load.ranks);
    let stored = if load.collective == Alltoall { load.bytes } else { block.wide() * (turns - 1.0) + block.bytes };
    // Beyond two ranks, not all sit out the same turn of an alltoall, so that turn is a hop as well.
    let hops = turns + f64::from(u8::from(load.collective == Alltoall && load.ranks > 2));
    Counts::alike(load.ranks, hops, Work::transfer(block.bytes) * turns + Work::local(stored))
}
