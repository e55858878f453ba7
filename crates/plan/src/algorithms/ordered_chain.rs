//! Ordered chain: a running result passes from rank 0 to the last rank, which finishes it and sends it where it
//! belongs.
//!
//! Every element is folded in rank order whatever the root and the cut, so the bits are those of one-shot. Unlike
//! there, a rank has two neighbours and not `n - 1` peers, and a host of consecutive ranks sends the buffer on once.
//!
//! **Cost:** `n - 1` pipelined hops that each carry `B` wide. An allreduce adds as many back down the line; in the
//! others the last rank sends the result straight to its owners.
//!
//! **Restrictions:** allreduce, reduce and reduce-scatter, and never as a stage of a hierarchy.
//!
//! **Source:** the [chain](super::chain), with an order that does not start at the root.

use super::{BuiltIn, Traits};
use crate::Collective::{self, Allreduce, Reduce, ReduceScatter};
use crate::Form::{Final, Partial, Raw};
use crate::Operand::{Input, Output, Peer, Scratch};
use crate::cost::{Counts, Load, Work};
use crate::patterns::tree::Shape;
use crate::patterns::{WHOLE, output_and};
use crate::{Operand, Round, RoundId, Schedule, Span, Step, Task};

pub(super) const ALGORITHM: BuiltIn = BuiltIn { name: "ordered_chain", supports, schedule, counts, traits: TRAITS };
const TRAITS: Traits =
    Traits { folds_in_rank_order: |_| true, is_neighbourly: true, is_only_for_order: true, ..Traits::NONE };

fn supports(collective: Collective) -> bool {
    matches!(collective.uniform(), Allreduce | Reduce | ReduceScatter)
}

fn schedule(task: &Task) -> Schedule {
    let &Task { rank, ranks, root, .. } = task;
    let last = ranks - 1;
    let steps = match task.collective {
        Allreduce => {
            let down = || output_and(rank.checked_sub(1));
            let back = (rank < last).then(|| Step::new(WHOLE, [Peer(rank + 1, Final)], down()));
            [Some(fold(task, WHOLE, down())), back]
        }
        Reduce => {
            let back = (rank == root && root < last).then(|| Step::copy(WHOLE, Peer(last, Final), Output));
            [Some(fold(task, WHOLE, [if root == last { Output } else { Peer(root, Final) }])), back]
        }
        _ => return reduce_scatter(task),
    };
    Schedule::single(1, 0, vec![Round::new(steps.into_iter().flatten())])
}

/// Adds this rank's input to the running result, for the next rank or, on the last, for `finished`.
fn fold(task: &Task, span: Span, finished: impl IntoIterator<Item = Operand>) -> Step {
    let form = |sender| if sender == 0 { Raw } else { Partial };
    let sources = task.rank.checked_sub(1).map(|before| Peer(before, form(before))).into_iter().chain([Input]);
    if task.rank + 1 < task.ranks {
        Step::new(span, sources, [Peer(task.rank + 1, form(task.rank))])
    } else {
        Step::new(span, sources, finished)
    }
}

/// The last rank deals out one segment in a second lane while the next comes up the line.
fn reduce_scatter(task: &Task) -> Schedule {
    let last = task.ranks - 1;
    let own = Span::one(task.rank);
    let finished = Scratch(0, Final);
    let up = vec![Round::new([fold(task, Span::range(0, task.ranks), [finished])])];
    let mut out = if task.rank == last {
        let deal = Step::copy(Span::one(0), finished, Peer(0, Final)).striding(1, 1);
        vec![Round::repeated(last, [deal]), Round::new([Step::copy(own, finished, Output)])]
    } else {
        vec![Round::new([Step::copy(own, Peer(last, Final), Output)])]
    };
    out[0].after = Some(RoundId { lane: 0, round: 0 });
    Schedule::new(task.ranks, 1, vec![up, out])
}

fn counts(load: Load) -> Counts {
    let line = Shape { leaves: 1, depth: load.ranks - 1, widest: 1, branches: load.ranks - 2 };
    let deliver = |work| Counts::alike(1, 1.0, work + Work::local(load.bytes));
    match load.collective {
        Allreduce => line.reduce(load) + line.broadcast(load),
        Reduce => line.reduce(load) + deliver(Work::transfer(load.bytes)),
        _ => line.reduce(load) + deliver(Work::transfer(load.share(load.ranks).bytes) * load.others()),
    }
}
