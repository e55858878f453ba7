//! Rabenseifner: a reduce-scatter by recursive halving, then an allgather or a gather by recursive doubling.
//!
//! On each turn of the halving, a corner of the hypercube gives half of its chunks to a neighbour and folds the
//! neighbour's contribution into the other half. Surplus ranks take part as [guests](crate::patterns::pairing). A
//! reduce gathers its results still partial, in the scratch buffer that it has already, and rounds them at the root.
//!
//! **Cost:** `log2 n` hops and under `B` each way for each of the two phases. Guests add two hops and all of `B`
//! each way, so it is at its best when `n` is a power of two.
//!
//! **Restrictions:** allreduce, reduce and reduce-scatter.
//!
//! **Source:** Rabenseifner, "Optimization of collective reduction operations", 2004.

use super::{BuiltIn, Traits};
use crate::Collective::{self, Allreduce, Reduce, ReduceScatter};
use crate::Form::{Final, Partial};
use crate::Operand::{Output, Peer};
use crate::cost::{Counts, Load, Work};
use crate::patterns::pairing::{Pairing, corners_and_guests};
use crate::patterns::{RUNNING, doublings};
use crate::{Lane, Operand, Round, Schedule, Span, Step, Task};

pub(super) const ALGORITHM: BuiltIn = BuiltIn { name: "rabenseifner", supports, schedule, counts, traits: TRAITS };
const TRAITS: Traits = Traits { joins_chunks: true, ..Traits::NONE };

fn supports(collective: Collective) -> bool {
    matches!(collective.uniform(), Allreduce | Reduce | ReduceScatter)
}

fn schedule(task: &Task) -> Schedule {
    let pairing = Pairing::new(task);
    let all = Span::range(0, pairing.chunks());
    let own = Span::one(task.rank);
    let mut lane = Lane::from_iter(pairing.fold_guest(all));
    match (task.collective.uniform(), pairing.host(), pairing.guest()) {
        (Allreduce, Some(_), _) => lane.extend(pairing.serve_guest(all)),
        (Allreduce, None, _) => {
            lane.extend(halve(&pairing, Output).chain(pairing.allgather(true)).chain(pairing.serve_guest(all)));
        }
        (Reduce, Some(_), _) => {}
        (Reduce, None, _) => lane.extend(reduce(&pairing)),
        (_, Some(_), _) => lane.extend(pairing.serve_guest(own)),
        (_, None, None) => lane.extend(halve(&pairing, Output)),
        (_, None, Some(guest)) => {
            // The last fold yields two blocks, which no single step can send different ways.
            let part = [Step::copy(Span::one(guest), RUNNING, Peer(guest, Final)), Step::copy(own, RUNNING, Output)];
            lane.extend(halve(&pairing, RUNNING).chain([Round::new(part)]));
        }
    }
    Schedule::single(pairing.chunks(), u8::from(task.ranks > 2 || task.collective == Reduce), lane)
}

/// Leaves the reduction of this corner's chunks in `result`.
fn halve(pairing: &Pairing, result: Operand) -> impl Iterator<Item = Round> {
    doublings(pairing.corners).rev().map(move |size| {
        let other = pairing.corner ^ size;
        let (held, theirs) = pairing.contributions(other, size == pairing.corners / 2);
        let send = Step::copy(pairing.group(other, size), held, Peer(pairing.player(other), held.form()));
        let into = if size == 1 { result } else { RUNNING };
        Round::new([send, Step::new(pairing.group(pairing.corner, size), [held, theirs], [into])])
    })
}

/// Halves, and then gathers up a binomial tree to corner zero.
fn reduce(pairing: &Pairing) -> Lane {
    let store = if pairing.corner == 0 { Output } else { RUNNING };
    let mut lane: Lane = halve(pairing, store).collect();
    for size in doublings(pairing.corners) {
        let other = pairing.corner ^ size;
        let link = Peer(pairing.player(other), Partial);
        if other < pairing.corner {
            lane.push(Round::new([Step::copy(pairing.group(pairing.corner, size), store, link)]));
            break;
        }
        lane.push(Round::new([Step::copy(pairing.group(other, size), link, store)]));
    }
    lane
}

fn counts(load: Load) -> Counts {
    let bytes = load.bytes;
    let wide = load.wide();
    let (corners, guests) = corners_and_guests(load.ranks);
    let rounds = f64::from(corners.ilog2());
    let chunk = load.share(corners);
    let pass = |messages, bytes| Work::transfers(messages, bytes) + Work::local(bytes);
    // The first half travels raw and the last fold is stored narrow.
    let travels = bytes / 2.0 + wide / 2.0 - chunk.wide();
    let halving = Work::transfers(rounds, travels) + Work::local(wide - 2.0 * chunk.wide() + chunk.bytes);
    let scattered =
        Counts::alike(guests, 1.0, Work::transfer(bytes) + Work::local(wide)) + Counts::alike(corners, rounds, halving);
    scattered
        + match load.collective {
            Allreduce => {
                Counts::alike(corners, rounds, pass(rounds, bytes - chunk.bytes))
                    + Counts::alike(guests, 1.0, pass(1.0, bytes))
            }
            Reduce => Counts {
                hops: rounds,
                path: pass(rounds, wide - chunk.wide()),
                total: pass(f64::from(corners - 1), wide * rounds / 2.0),
            },
            _ => Counts::alike(guests, 1.0, pass(1.0, load.share(load.ranks).bytes)),
        }
}
