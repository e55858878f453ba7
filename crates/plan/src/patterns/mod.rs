//! Steps and peer arithmetic that several algorithms share.

pub(crate) mod pairing;
pub(crate) mod tree;

use crate::Form::{Final, Partial, Raw};
use crate::Operand::{Input, Output, Peer, Scratch};
use crate::{Operand, Rank, Round, Span, Step, Task};

/// The only chunk of a vector that is not cut up.
pub(crate) const WHOLE: Span = Span::one(0);

/// Where a running result waits between rounds.
pub(crate) const RUNNING: Operand = Scratch(0, Partial);

/// Where a collective that only moves data parks other ranks' blocks.
pub(crate) const PARKED: Operand = Scratch(0, Final);

/// 1, 2, 4 and so on, while below `limit`.
pub(crate) fn doublings(limit: u32) -> impl DoubleEndedIterator<Item = u32> {
    (0..doubling_rounds(limit)).map(|bit| 1 << bit)
}

/// How many [`doublings`] there are.
pub(crate) fn doubling_rounds(limit: u32) -> u32 {
    u32::BITS - (limit - 1).leading_zeros()
}

/// The raw inputs of ranks `0..end` in rank order, as the sources of a fold.
pub(crate) fn inputs_below(task: &Task, end: Rank) -> impl Iterator<Item = Operand> {
    (0..end).map(|rank| if rank == task.rank { Input } else { Peer(rank, Raw) })
}

/// The rank's output and the links to `peers`, as the destinations of a finished result.
pub(crate) fn output_and(peers: impl IntoIterator<Item = Rank>) -> impl Iterator<Item = Operand> {
    peers.into_iter().map(|peer| Peer(peer, Final)).chain([Output])
}

/// The steps of a reduce-scatter in which every block goes straight to its owner.
pub(crate) fn direct_reduce_scatter(task: &Task) -> impl Iterator<Item = Step> {
    let sends = task.others().map(|peer| Step::copy(Span::one(peer), Input, Peer(peer, Raw)));
    sends.chain([Step::new(Span::one(task.rank), inputs_below(task, task.ranks), [Output])])
}

/// Steps that put each other rank's block, as that rank sends it, into the output.
pub(crate) fn collect_blocks(task: &Task) -> impl Iterator<Item = Step> {
    (1..task.ranks).map(|back| task.behind(back)).map(|peer| Step::copy(Span::one(peer), Peer(peer, Final), Output))
}

/// Passes every input one rank up, which makes an exclusive scan an inclusive one among the ranks from 1 on.
pub(crate) fn shift_inputs(task: &Task, into: impl IntoIterator<Item = Operand>) -> Round {
    let send = (task.rank + 1 < task.ranks).then(|| Step::copy(WHOLE, Input, Peer(task.rank + 1, Raw)));
    let receive = (task.rank > 0).then(|| Step::new(WHOLE, [Peer(task.rank - 1, Raw)], into));
    Round::new(send.into_iter().chain(receive))
}

/// Consecutive turns of a reduction that differ only by stride, and so can be one repeated round.
pub(crate) struct Stretch {
    /// The first of them, counting from one.
    pub turn: u32,
    pub repeat: u32,
    /// Where the result so far is: the input, until something has been folded into it.
    pub held: Operand,
    /// Where the fold goes: the output, on the last turn.
    pub into: Operand,
}

/// Cuts a reduction of `turns` turns into its first, its middle and its last, as far as it has them.
pub(crate) fn stretches(turns: u32) -> impl Iterator<Item = Stretch> {
    let parts = [(1, 1), (2, turns.saturating_sub(2)), (turns, u32::from(turns > 1))];
    parts.into_iter().filter(|&(_, repeat)| repeat > 0).map(move |(turn, repeat)| Stretch {
        turn,
        repeat,
        held: if turn == 1 { Input } else { RUNNING },
        into: if turn == turns { Output } else { RUNNING },
    })
}
