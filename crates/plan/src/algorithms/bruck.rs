//! Bruck: blocks travel round the ring of ranks in jumps of 1, 2, 4 and so on, many to a message.
//!
//! In an allgather a rank's run of blocks doubles with each jump; spans wrap, so no rotation is needed at the end. In
//! an alltoall, *slot* `i` holds the block that has to go `i` ranks in all, and takes the jumps that add up to `i`.
//! The first round reads slots straight from the input and the last writes them straight to the output.
//!
//! **Cost:** `log2 n` hops, rounded up, for any `n`. An allgather moves under `B` in all; an alltoall moves about
//! `B / 2` on every hop, so it suits small blocks.
//!
//! **Restrictions:** allgather, and alltoall with equal blocks.
//!
//! **Source:** Bruck, Ho, Kipnis, Upfal and Weathersby, "Efficient algorithms for all-to-all communications in
//! multiport message-passing systems", 1997.

use super::{BuiltIn, Traits};
use crate::Collective::{self, Allgather, Allgatherv, Alltoall};
use crate::Form::Final;
use crate::Operand::{Input, Output, Peer};
use crate::cost::{Counts, Load, Work};
use crate::patterns::{PARKED, doubling_rounds, doublings, output_and};
use crate::{Round, Schedule, Span, Step, Task};

pub(super) const ALGORITHM: BuiltIn = BuiltIn { name: "bruck", supports, schedule, counts, traits: TRAITS };
const TRAITS: Traits = Traits { joins_chunks: true, relays_pairs: true, ..Traits::NONE };

fn supports(collective: Collective) -> bool {
    matches!(collective, Allgather | Allgatherv | Alltoall)
}

fn schedule(task: &Task) -> Schedule {
    let round = if task.collective == Alltoall { alltoall } else { allgather };
    let scratch = u8::from(task.collective == Alltoall && task.ranks > 2);
    Schedule::single(task.ranks, scratch, doublings(task.ranks).map(|jump| round(task, jump)).collect())
}

fn allgather(task: &Task, jump: u32) -> Round {
    let to = task.behind(jump);
    let from = task.ahead(jump);
    let blocks = jump.min(task.ranks - jump);
    let send = match jump {
        1 => Step::new(Span::one(task.rank), [Input], output_and([to])),
        _ => Step::copy(Span::range(task.rank, blocks), Output, Peer(to, Final)),
    };
    Round::new([send, Step::copy(Span::range(from, blocks), Peer(from, Final), Output)])
}

/// How many of the slots have the bit `jump` set.
fn jumpers(ranks: u32, jump: u32) -> u32 {
    ranks / jump / 2 * jump + if ranks & jump == 0 { 0 } else { ranks % jump }
}

fn alltoall(task: &Task, jump: u32) -> Round {
    let from = if jump == 1 { Input } else { PARKED };
    let to = if jump >= task.ranks - jump { Output } else { PARKED };
    // The output is touched only by the longest jump, whose slots are a single run.
    let slots = |buffer, first, len| match buffer {
        Input => Span::strided(task.ahead(first), len, 1, 2),
        Output => Span::strided(task.behind(first), len, 1, -1),
        _ if len <= jump => Span::range(first, len),
        _ => Span::strided(first, len, jump, 2 * jump as i32),
    };
    let moving = jumpers(task.ranks, jump);
    let send = Step::copy(slots(from, jump, moving), from, Peer(task.ahead(jump), Final));
    let receive = Step::copy(slots(to, jump, moving), Peer(task.behind(jump), Final), to);
    let staying = |buffer| slots(buffer, 0, task.ranks - moving);
    let carry = (from != to).then(|| Step { onto: Some(staying(to)), ..Step::copy(staying(from), from, to) });
    Round::new([send].into_iter().chain(carry).chain([receive]))
}

fn counts(load: Load) -> Counts {
    let rounds = doubling_rounds(load.ranks);
    let block = load.share(load.ranks).bytes;
    let (moved, stored) = if load.collective == Alltoall {
        let moving = |jump| f64::from(jumpers(load.ranks, jump));
        // The first and last rounds store every slot, the others only those that arrive.
        let ends = |jump| jump == 1 || jump >= load.ranks - jump;
        let stored = doublings(load.ranks).map(|jump| if ends(jump) { f64::from(load.ranks) } else { moving(jump) });
        (doublings(load.ranks).map(moving).sum(), stored.sum())
    } else {
        (load.others(), f64::from(load.ranks))
    };
    let hops = f64::from(rounds);
    Counts::alike(load.ranks, hops, Work::transfers(hops, block * moved) + Work::local(block * stored))
}
