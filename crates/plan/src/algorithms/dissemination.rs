//! Dissemination barrier: signal the rank 1, 2, 4 and so on places ahead, and await the one as far behind.
//!
//! After the round at distance `d`, a rank has heard of the `2 d - 1` ranks behind it, directly or through others.
//!
//! **Cost:** `log2 n` hops, rounded up, of one empty message each way.
//!
//! **Restrictions:** barrier only.
//!
//! **Source:** Hensgen, Finkel and Manber, "Two algorithms for barrier synchronization", 1988.

use super::{BuiltIn, Traits};
use crate::Form::Final;
use crate::Operand::Peer;
use crate::cost::{Counts, Load, Work};
use crate::patterns::{doubling_rounds, doublings};
use crate::{Collective, Round, Schedule, Span, Step, Task};

pub(super) const ALGORITHM: BuiltIn =
    BuiltIn { name: "dissemination", supports, schedule, counts, traits: Traits::NONE };

fn supports(collective: Collective) -> bool {
    collective == Collective::Barrier
}

fn schedule(task: &Task) -> Schedule {
    let round = |distance| {
        let signal = Step::new(Span::EMPTY, [], [Peer(task.ahead(distance), Final)]);
        Round::new([signal, Step::new(Span::EMPTY, [Peer(task.behind(distance), Final)], [])])
    };
    Schedule::single(1, 0, doublings(task.ranks).map(round).collect())
}

fn counts(load: Load) -> Counts {
    let rounds = f64::from(doubling_rounds(load.ranks));
    Counts::alike(load.ranks, rounds, Work::transfers(rounds, 0.0))
}
