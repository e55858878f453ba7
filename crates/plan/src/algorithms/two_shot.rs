//! Two-shot: each rank owns a chunk. Data goes straight to the chunk's owner, and from there to whoever needs it.
//!
//! An allreduce is a direct reduce-scatter and then a direct allgather. In a reduce or broadcast the root owns no
//! chunk, so that no link is used twice: both hops then fit in one round, and owners pass slices on as they come.
//!
//! **Cost:** two hops and about `2 n` messages each way. An allreduce writes `B` and reads under `2 B` a rank, and
//! stores no partial result.
//!
//! **Restrictions:** allreduce, reduce and broadcast. A schedule's size is linear in `n`.
//!
//! **Source:** the broadcast is van de Geijn's scatter and allgather; the name is that of GPU inference libraries.

use super::{BuiltIn, Traits};
use crate::Collective::{self, Allreduce, Broadcast, Reduce};
use crate::Form::{Final, Raw};
use crate::Operand::{Input, Output, Peer};
use crate::cost::{Counts, Load, Work};
use crate::patterns::{collect_blocks, direct_reduce_scatter, inputs_below, output_and};
use crate::{Round, Schedule, Span, Step, Task};

pub(super) const ALGORITHM: BuiltIn = BuiltIn { name: "two_shot", supports, schedule, counts, traits: TRAITS };
const TRAITS: Traits =
    Traits { folds_in_rank_order: |_| true, suits_int8: |_| true, is_star: true, meets_all: true, ..Traits::NONE };

fn supports(collective: Collective) -> bool {
    matches!(collective, Allreduce | Reduce | Broadcast)
}

fn schedule(task: &Task) -> Schedule {
    if task.collective != Allreduce {
        return Schedule::single(task.ranks - 1, 0, vec![rooted(task)]);
    }
    let publish = Step::new(Span::one(task.rank), [Output], task.others().map(|peer| Peer(peer, Final)));
    let allgather = Round::new([publish].into_iter().chain(collect_blocks(task)));
    Schedule::single(task.ranks, 0, vec![Round::new(direct_reduce_scatter(task)), allgather])
}

fn rooted(task: &Task) -> Round {
    let chunk_of = |rank| Span::one(Task { rank, ..*task }.place() - 1);
    let owners = task.others().filter(|&peer| peer != task.root);
    let contribute = owners.clone().map(|owner| Step::copy(chunk_of(owner), Input, Peer(owner, Raw)));
    let collect = owners.clone().map(|owner| Step::copy(chunk_of(owner), Peer(owner, Final), Output));
    let root = Peer(task.root, Final);
    match (task.collective, task.rank == task.root) {
        (Reduce, true) => Round::new(contribute.chain(collect)),
        (Reduce, false) => {
            Round::new(contribute.chain([Step::new(chunk_of(task.rank), inputs_below(task, task.ranks), [root])]))
        }
        (_, true) => Round::new(owners.map(|owner| Step::new(chunk_of(owner), [Input], output_and([owner])))),
        (_, false) => {
            Round::new([Step::new(chunk_of(task.rank), [root], output_and(owners))].into_iter().chain(collect))
        }
    }
}

fn counts(load: Load) -> Counts {
    let bytes = load.bytes;
    let others = load.others();
    if load.collective == Allreduce {
        let block = load.share(load.ranks).bytes;
        let allgather = Work::fan_out(others, block) + Work::receive(block) * others;
        return Counts::alike(load.ranks, 2.0, Work::transfer(block) * others + allgather + Work::local(bytes));
    }
    let chunk = load.share(load.ranks - 1);
    let deal = Work::send(chunk.bytes) * others;
    let collect = Work::receive(chunk.bytes) * others;
    if load.collective == Reduce {
        let root = deal + collect + Work::local(bytes);
        let owner = deal + collect + Work::local(chunk.bytes);
        Counts { hops: 2.0, path: root + Work::transfer(chunk.slice()), total: root + owner * others }
    } else {
        let relay = Work::fan_out(others - 1.0, chunk.bytes * (others - 1.0).min(1.0));
        let owner = collect + relay + Work::local(bytes);
        let path = Work::send(chunk.slice()) * others + owner;
        Counts { hops: 2.0, path, total: deal + Work::local(bytes) + owner * others }
    }
}
