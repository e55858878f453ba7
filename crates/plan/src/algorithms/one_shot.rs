//! One-shot: in a single round, every rank sends its data straight to whoever needs it.
//!
//! Reductions fold all inputs in rank order in one step, so no partial result is ever stored. Sends are listed first:
//! peers get their data early, and in place the write of the output trails them.
//!
//! **Cost:** one hop and up to `n - 1` messages each way. An allreduce or scan reads `(n - 1) B` a rank, which limits
//! it to few ranks or few bytes; the collectives with blocks move no more than they must.
//!
//! **Restrictions:** none. A schedule's size is linear in `n`.
//!
//! **Source:** the "linear" algorithms of MPI libraries; the name is that of GPU inference libraries.

use super::{BuiltIn, Traits};
use crate::Collective::{self, *};
use crate::Form::{Final, Raw};
use crate::Operand::{Input, Output, Peer};
use crate::cost::{Counts, Load, Work};
use crate::patterns::tree::Shape;
use crate::patterns::{WHOLE, collect_blocks, direct_reduce_scatter, inputs_below, output_and};
use crate::{Rank, Round, Schedule, Span, Step, Task};

pub(super) const ALGORITHM: BuiltIn = BuiltIn { name: "one_shot", supports, schedule, counts, traits: TRAITS };
const TRAITS: Traits = Traits {
    folds_in_rank_order: |_| true,
    // In an allreduce each rank would fold its own input exact, and so get other bits.
    suits_int8: |collective| collective != Allreduce,
    is_star: true,
    meets_all: true,
    repeats_input: true,
    is_direct: true,
    ..Traits::NONE
};

fn supports(_: Collective) -> bool {
    true
}

fn schedule(task: &Task) -> Schedule {
    let &Task { rank, ranks, root, .. } = task;
    let own = Span::one(rank);
    let keep = || Step::copy(own, Input, Output);
    let deal = || task.others().map(|peer| Step::copy(Span::one(peer), Input, Peer(peer, Final))).chain([keep()]);
    let steps = match task.collective.uniform() {
        Allreduce => reduction(task, task.others(), ranks),
        Reduce if rank == root => reduction(task, [], ranks),
        Reduce => reduction(task, [root], 0),
        Scan => reduction(task, rank + 1..ranks, rank + 1),
        ExclusiveScan => reduction(task, rank + 1..ranks, rank),
        ReduceScatter => direct_reduce_scatter(task).collect(),
        Broadcast if rank == root => vec![Step::new(WHOLE, [Input], output_and(task.others()))],
        Broadcast => vec![Step::copy(WHOLE, Peer(root, Final), Output)],
        Allgather => {
            [Step::new(own, [Input], output_and(task.others()))].into_iter().chain(collect_blocks(task)).collect()
        }
        Alltoall => deal().chain(collect_blocks(task)).collect(),
        Gather if rank == root => [keep()].into_iter().chain(collect_blocks(task)).collect(),
        Gather => vec![Step::copy(own, Input, Peer(root, Final))],
        Scatter if rank == root => deal().collect(),
        Scatter => vec![Step::copy(own, Peer(root, Final), Output)],
        _ => {
            let links = task.others().map(|peer| Peer(peer, Final));
            vec![Step::new(Span::EMPTY, [], links.clone()), Step::new(Span::EMPTY, links, [])]
        }
    };
    Schedule::single(if task.collective.has_blocks() { ranks } else { 1 }, 0, vec![Round::new(steps)])
}

/// Sends the input to `readers`, and folds the inputs of ranks `0..end` into the output.
fn reduction(task: &Task, readers: impl IntoIterator<Item = Rank>, end: Rank) -> Vec<Step> {
    let send = Step::new(WHOLE, [Input], readers.into_iter().map(|peer| Peer(peer, Raw)));
    let fold = Step::new(WHOLE, inputs_below(task, end), [Output]);
    [send, fold].into_iter().filter(|step| !step.sources.is_empty() && !step.destinations.is_empty()).collect()
}

fn counts(load: Load) -> Counts {
    let bytes = load.bytes;
    let others = load.others();
    let block = load.share(load.ranks);
    let star = Shape { leaves: load.ranks - 1, depth: 1, widest: load.ranks - 1, branches: 0 };
    let alike = |each| Counts::alike(load.ranks, 1.0, each);
    let publish = |bytes| Work::fan_out(others, bytes) + Work::receive(bytes) * others;
    match load.collective {
        Reduce => star.reduce(load),
        Broadcast => star.broadcast(load),
        Allgather => alike(publish(block.bytes) + Work::local(bytes)),
        ReduceScatter => alike(Work::transfer(block.bytes) * others + Work::local(block.bytes)),
        Alltoall => alike(Work::transfer(block.bytes) * others + Work::local(bytes)),
        Gather | Scatter => {
            let path = match load.collective {
                Gather => Work::send(block.slice()) + Work::receive(block.bytes) * others + Work::local(bytes),
                _ => Work::send(block.bytes) * others + Work::local(block.bytes) + Work::receive(block.slice()),
            };
            Counts { hops: 1.0, path, total: Work::transfer(block.bytes) * others + Work::local(bytes) }
        }
        Scan | ExclusiveScan => {
            let pairs = others * (others + 1.0) / 2.0;
            let results = others + f64::from(u8::from(load.collective == Scan));
            let total =
                Work::fan_out(pairs, bytes * others) + Work::receive(bytes) * pairs + Work::local(bytes) * results;
            Counts { total, ..star.reduce(load) }
        }
        _ => alike(publish(bytes) + Work::local(bytes) + load.repeated_rounding()),
    }
}
