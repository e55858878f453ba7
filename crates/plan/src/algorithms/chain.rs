//! Pipelined chain: the ranks stand in a line, and each folds or copies slices and passes them on as they come.
//!
//! A link has one reader, and an exclusive scan would need what arrives both with and without the rank's own input.
//! So it first shifts the inputs up by one rank, and then scans those.
//!
//! **Cost:** `n - 1` hops, each adding the time of one slice, and `B` in and out a rank. That is the least that any
//! algorithm moves, so it wins once `B` is many times `n` slices.
//!
//! **Restrictions:** broadcast, reduce, scan and exclusive scan.
//!
//! **Source:** the "pipeline" of Open MPI, and NCCL's broadcast and reduce.

use super::{BuiltIn, Traits};
use crate::Collective::{self, Broadcast, ExclusiveScan, Reduce, Scan};
use crate::Form::{Partial, Raw};
use crate::Operand::{Input, Output, Peer, Scratch};
use crate::cost::{Counts, Load, Work};
use crate::patterns::tree::{Child, Node, Shape};
use crate::patterns::{WHOLE, shift_inputs};
use crate::{Operand, Rank, Round, Schedule, Step, Task};

pub(super) const ALGORITHM: BuiltIn = BuiltIn { name: "chain", supports, schedule, counts, traits: TRAITS };
const TRAITS: Traits = Traits {
    folds_in_rank_order: |it| it != Collective::Reduce,
    suits_int8: |_| true,
    is_neighbourly: true,
    ..Traits::NONE
};

fn supports(collective: Collective) -> bool {
    matches!(collective, Broadcast | Reduce | Scan | ExclusiveScan)
}

fn schedule(task: &Task) -> Schedule {
    let further = task.ranks - 1 - task.place();
    let node = Node {
        parent: (task.rank != task.root).then(|| task.behind(1)),
        children: Vec::from_iter((further > 0).then(|| Child { rank: task.ahead(1), is_leaf: further == 1 })),
    };
    let shifted = Scratch(0, Raw);
    let lane = match task.collective {
        Broadcast => vec![Round::new([node.broadcast(WHOLE, Input)])],
        Reduce => vec![Round::new([node.reduce(WHOLE)])],
        Scan => vec![scan(task, 0, Input)],
        _ if task.rank == 0 || task.ranks == 2 => vec![shift_inputs(task, [Output])],
        _ => vec![shift_inputs(task, [shifted]), scan(task, 1, shifted)],
    };
    Schedule::single(1, u8::from(task.collective == ExclusiveScan && task.ranks > 2), lane)
}

/// An inclusive scan of `own` among the ranks from `first` on.
fn scan(task: &Task, first: Rank, own: Operand) -> Round {
    let form = |sender| if sender == first { Raw } else { Partial };
    let prefix = (task.rank > first).then(|| Peer(task.rank - 1, form(task.rank - 1)));
    let next = (task.rank + 1 < task.ranks).then(|| Peer(task.rank + 1, form(task.rank)));
    Round::new([Step::new(WHOLE, prefix.into_iter().chain([own]), next.into_iter().chain([Output]))])
}

fn counts(load: Load) -> Counts {
    let line = |ranks: u32| Shape { leaves: 1, depth: ranks - 1, widest: 1, branches: ranks - 2 };
    let scan = |load: Load| {
        let links = Work::transfer(load.bytes) + Work::transfer(load.wide()) * (load.others() - 1.0);
        Counts { total: links + Work::local(load.bytes) * f64::from(load.ranks), ..line(load.ranks).reduce(load) }
    };
    let shift = Counts::alike(load.ranks - 1, 1.0, Work::transfer(load.bytes) + Work::local(load.bytes));
    match load.collective {
        Broadcast => line(load.ranks).broadcast(load),
        Reduce => line(load.ranks).reduce(load),
        Scan => scan(load),
        _ if load.ranks == 2 => shift,
        _ => shift + scan(load.among(load.ranks - 1)),
    }
}
