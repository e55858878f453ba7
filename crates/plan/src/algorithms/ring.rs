//! Ring: chunks travel round the ranks, one place a turn, gathering contributions and then spreading results.
//!
//! A rank sends one chunk while it receives the next. Folding and sending on in one step would chain all ranks into
//! a cycle that moves only if links can hold a whole chunk, so partial results rest in scratch between turns.
//!
//! **Cost:** `n - 1` hops for a reduce-scatter or an allgather and twice that for an allreduce, each moving `B / n`.
//! A rank talks to its two neighbours only, and its schedule has at most four rounds.
//!
//! **Restrictions:** allreduce, allgather and reduce-scatter.
//!
//! **Source:** Patarasuk and Yuan, "Bandwidth optimal all-reduce algorithms for clusters of workstations", 2009.

use super::{BuiltIn, Traits};
use crate::Collective::{self, Allgather, Allreduce, ReduceScatter};
use crate::Form::Final;
use crate::Operand::{Input, Output, Peer};
use crate::cost::{Counts, Load, Work};
use crate::patterns::{Stretch, output_and, stretches};
use crate::{Lane, Round, Schedule, Span, Step, Task};

pub(super) const ALGORITHM: BuiltIn = BuiltIn { name: "ring", supports, schedule, counts, traits: TRAITS };
const TRAITS: Traits = Traits { is_neighbourly: true, ..Traits::NONE };

fn supports(collective: Collective) -> bool {
    matches!(collective.uniform(), Allreduce | Allgather | ReduceScatter)
}

fn schedule(task: &Task) -> Schedule {
    let lane = match task.collective.uniform() {
        Allreduce => reduce_scatter(task).chain(allgather(task, 0)).collect(),
        ReduceScatter => reduce_scatter(task).collect(),
        _ => {
            let send = Step::new(Span::one(task.rank), [Input], output_and([task.ahead(1)]));
            [Round::new([send, receive(task, 0)])].into_iter().chain(allgather(task, 1)).collect::<Lane>()
        }
    };
    Schedule::single(task.ranks, u8::from(task.collective.reduces() && task.ranks > 2), lane)
}

/// Chunk `c` sets out from rank `c + 1`, so that it is complete when it reaches its owner.
fn reduce_scatter(task: &Task) -> impl Iterator<Item = Round> {
    stretches(task.ranks - 1).map(|Stretch { turn, repeat, held, into }| {
        let send = Step::copy(Span::one(task.behind(turn)), held, Peer(task.ahead(1), held.form()));
        let fold = Step::new(Span::one(task.behind(turn + 1)), [Peer(task.behind(1), held.form()), Input], [into]);
        Round::repeated(repeat, [send.striding(-1, 0), fold.striding(-1, 0)])
    })
}

/// The turns of an allgather that remain after `done`.
fn allgather(task: &Task, done: u32) -> Option<Round> {
    let send = Step::copy(Span::one(task.behind(done)), Output, Peer(task.ahead(1), Final));
    let turns = task.ranks - 1 - done;
    (turns > 0).then(|| Round::repeated(turns, [send.striding(-1, 0), receive(task, done).striding(-1, 0)]))
}

fn receive(task: &Task, done: u32) -> Step {
    Step::copy(Span::one(task.behind(done + 1)), Peer(task.behind(1), Final), Output)
}

fn counts(load: Load) -> Counts {
    let turns = load.others();
    let chunk = load.share(load.ranks);
    let pass = |bytes| Work::transfer(bytes) + Work::local(bytes);
    let reduce_scatter = pass(chunk.bytes) + pass(chunk.wide()) * (turns - 1.0);
    let allgather = pass(chunk.bytes) * turns;
    match load.collective {
        Allreduce => Counts::alike(load.ranks, 2.0 * turns, reduce_scatter + allgather),
        ReduceScatter => Counts::alike(load.ranks, turns, reduce_scatter),
        _ => Counts::alike(load.ranks, turns, allgather + Work::local(chunk.bytes)),
    }
}
