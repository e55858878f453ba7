//! Circulant: a reduce-scatter and an allgather in the fewest rounds, for any number of ranks.
//!
//! A rank holds a run of chunks that starts at its own. In each round of the reduce-scatter it sends the far half of
//! that run to the rank that owns the first of them, and folds what it receives into the near half. An odd run keeps
//! its middle chunk. The allgather takes the same rounds backwards, and an allreduce is one after the other.
//!
//! **Cost:** `log2 n` hops, rounded up, and `n - 1` blocks each way for each of the two phases.
//!
//! **Restrictions:** allreduce, reduce-scatter and allgather.
//!
//! **Source:** Träff, "Optimal, non-pipelined reduce-scatter and allreduce algorithms", 2024.

use super::{BuiltIn, Traits};
use crate::Collective::{self, Allgather, Allreduce, ReduceScatter};
use crate::Form::Final;
use crate::Operand::{Input, Output, Peer};
use crate::cost::{Counts, Load, Work};
use crate::patterns::{RUNNING, doubling_rounds, output_and};
use crate::{Round, Schedule, Span, Step, Task};

pub(super) const ALGORITHM: BuiltIn = BuiltIn { name: "circulant", supports, schedule, counts, traits: TRAITS };
const TRAITS: Traits = Traits { joins_chunks: true, ..Traits::NONE };

fn supports(collective: Collective) -> bool {
    matches!(collective.uniform(), Allreduce | ReduceScatter | Allgather)
}

/// The length of the run before each round of the reduce-scatter.
fn runs(ranks: u32) -> impl DoubleEndedIterator<Item = u32> {
    (0..doubling_rounds(ranks)).map(move |round| ranks.div_ceil(1 << round))
}

fn schedule(task: &Task) -> Schedule {
    let collective = task.collective.uniform();
    let mut lane = Vec::new();
    if collective != Allgather {
        lane.extend(runs(task.ranks).map(|run| halve(task, run)));
    }
    if collective != ReduceScatter {
        lane.extend(runs(task.ranks).rev().map(|run| double(task, run)));
    }
    Schedule::single(task.ranks, u8::from(collective.reduces() && task.ranks > 2), lane)
}

fn halve(task: &Task, run: u32) -> Round {
    let (kept, moved) = (run.div_ceil(2), run / 2);
    let held = if run == task.ranks { Input } else { RUNNING };
    let into = if kept == 1 { Output } else { RUNNING };
    let send = Step::copy(Span::range(task.ahead(kept), moved), held, Peer(task.ahead(kept), held.form()));
    let fold = Step::new(Span::range(task.rank, moved), [held, Peer(task.behind(kept), held.form())], [into]);
    // The next round sends the middle chunk in one message with running results.
    let middle = (held == Input && kept > moved).then(|| Step::copy(Span::one(task.ahead(moved)), Input, RUNNING));
    Round::new([send].into_iter().chain(middle).chain([fold]))
}

fn double(task: &Task, run: u32) -> Round {
    let (known, moved) = (run.div_ceil(2), run / 2);
    let (to, from) = (task.behind(known), task.ahead(known));
    let send = if known == 1 && !task.collective.reduces() {
        Step::new(Span::one(task.rank), [Input], output_and([to]))
    } else {
        Step::copy(Span::range(task.rank, moved), Output, Peer(to, Final))
    };
    Round::new([send, Step::copy(Span::range(from, moved), Peer(from, Final), Output)])
}

fn counts(load: Load) -> Counts {
    let rounds = f64::from(doubling_rounds(load.ranks));
    let block = load.share(load.ranks);
    let raw = f64::from(load.ranks / 2);
    let travels = block.bytes * raw + block.wide() * (load.others() - raw);
    let stored = block.wide() * f64::from(load.ranks - 2 + load.ranks % 2) + block.bytes;
    let phase =
        |travels, stored| Counts::alike(load.ranks, rounds, Work::transfers(rounds, travels) + Work::local(stored));
    let gathered = block.bytes * load.others();
    match load.collective {
        ReduceScatter => phase(travels, stored),
        Allgather => phase(gathered, load.bytes),
        _ => phase(travels, stored) + phase(gathered, gathered),
    }
}
