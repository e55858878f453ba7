//! Recursive doubling: ranks exchange all they have over distances 1, 2, 4 and so on, doubling what each knows.
//!
//! Allreduce and allgather run on a hypercube, with surplus ranks as [guests](crate::patterns::pairing). Both ends of
//! an exchange fold the lower corner's part first, so they get the same bits. Scans send only upwards and need no
//! pairing.
//!
//! **Cost:** `log2 n` hops, and two more with guests. Reductions move all of `B` on each, so they suit short vectors;
//! an allgather moves under `B` in all.
//!
//! **Restrictions:** allreduce, allgather, scan and exclusive scan.
//!
//! **Source:** Thakur, Rabenseifner and Gropp, "Optimization of collective communication operations in MPICH", 2005;
//! the scan is from Hillis and Steele, "Data parallel algorithms", 1986.

use super::{BuiltIn, Traits};
use crate::Collective::{self, Allgather, Allreduce, ExclusiveScan, Scan};
use crate::Form::{Final, Partial, Raw};
use crate::Operand::{Input, Output, Peer};
use crate::cost::{Counts, Load, Work};
use crate::patterns::pairing::{Pairing, corners_and_guests};
use crate::patterns::{RUNNING, WHOLE, doubling_rounds, doublings, output_and, shift_inputs};
use crate::{Lane, Round, Schedule, Span, Step, Task};

pub(super) const ALGORITHM: BuiltIn =
    BuiltIn { name: "recursive_doubling", supports, schedule, counts, traits: Traits::NONE };

fn supports(collective: Collective) -> bool {
    matches!(collective.uniform(), Allreduce | Allgather | Scan | ExclusiveScan)
}

fn schedule(task: &Task) -> Schedule {
    let scratch = u8::from(task.ranks > 2);
    match task.collective.uniform() {
        Allreduce => Schedule::single(1, scratch, allreduce(&Pairing::new(task))),
        Allgather => Schedule::single(task.ranks, 0, allgather(task, &Pairing::new(task))),
        _ => Schedule::single(1, scratch, scan(task)),
    }
}

fn allreduce(pairing: &Pairing) -> Lane {
    let mut lane = Lane::from_iter(pairing.fold_guest(WHOLE));
    if pairing.host().is_some() {
        lane.extend(pairing.serve_guest(WHOLE));
        return lane;
    }
    for distance in doublings(pairing.corners) {
        let other = pairing.corner ^ distance;
        let (held, theirs) = pairing.contributions(other, distance == 1);
        let send = Step::copy(WHOLE, held, Peer(pairing.player(other), held.form()));
        let sources = if pairing.corner < other { [held, theirs] } else { [theirs, held] };
        let fold = if distance == pairing.corners / 2 {
            Step::new(WHOLE, sources, output_and(pairing.guest()))
        } else {
            Step::new(WHOLE, sources, [RUNNING])
        };
        lane.push(Round::new([send, fold]));
    }
    lane
}

fn allgather(task: &Task, pairing: &Pairing) -> Lane {
    let Some(guest) = pairing.guest() else { return pairing.allgather(false) };
    let own = Span::one(task.rank);
    let mut lane = match pairing.host() {
        Some(host) => vec![Round::new([Step::new(own, [Input], output_and([host]))])],
        None => {
            let take = Step::copy(Span::one(guest), Peer(guest, Final), Output);
            [Round::new([Step::copy(own, Input, Output), take])].into_iter().chain(pairing.allgather(true)).collect()
        }
    };
    lane.extend(pairing.serve_guest(Span::range((guest + 1) % task.ranks, task.ranks - 1)));
    lane
}

/// After the round at `distance`, a rank holds the fold of up to `2 * distance` inputs that end with its own.
fn scan(task: &Task) -> Lane {
    let shifted = task.collective == ExclusiveScan;
    if shifted && task.rank == 0 {
        return vec![shift_inputs(task, [])];
    }
    let below = task.rank - u32::from(shifted);
    let above = task.ranks - 1 - task.rank;
    // The output is written once nothing more will come in; the running result is kept while anything needs it.
    let results = |next: u32| [(next <= below.max(above)).then_some(RUNNING), (next > below).then_some(Output)];
    let mut lane = Lane::from_iter(shifted.then(|| shift_inputs(task, results(1).into_iter().flatten())));
    for distance in doublings(below.max(above) + 1) {
        let raw = |below| !shifted && (distance == 1 || below == 0);
        let held = if raw(below) { Input } else { RUNNING };
        let mut steps = Vec::new();
        if distance <= above {
            steps.push(Step::copy(WHOLE, held, Peer(task.rank + distance, held.form())));
        }
        if distance <= below {
            let theirs = Peer(task.rank - distance, if raw(below - distance) { Raw } else { Partial });
            steps.push(Step::new(WHOLE, [theirs, held], results(distance.saturating_mul(2)).into_iter().flatten()));
        } else if task.rank == 0 && distance > above / 2 {
            // Rank 0 sends its input every time, so in place it may finish that only with the last send.
            steps.push(Step::copy(WHOLE, Input, Output));
        }
        lane.push(Round::new(steps));
    }
    lane
}

fn counts(load: Load) -> Counts {
    let bytes = load.bytes;
    let wide = load.wide();
    let pass = |bytes| Work::transfer(bytes) + Work::local(bytes);
    let (corners, guests) = corners_and_guests(load.ranks);
    let rounds = f64::from(corners.ilog2());
    match load.collective {
        Allreduce => {
            Counts::alike(corners, rounds, pass(bytes) + pass(wide) * (rounds - 1.0) + load.repeated_rounding())
                + Counts::alike(guests, 2.0, pass(bytes) + pass(wide))
        }
        Allgather => {
            let exchanges = Work::transfers(rounds, bytes - load.share(corners).bytes);
            Counts::alike(corners, rounds, exchanges + Work::local(bytes))
                + Counts::alike(guests, 2.0, Work::transfers(2.0, bytes) + Work::local(bytes))
        }
        _ => {
            // The first round is raw: either the shift, or the exchange at distance one.
            let shifted = u32::from(load.collective == ExclusiveScan);
            let distances = doublings(load.ranks - shifted).skip(1 - shifted as usize);
            let sends: f64 = distances.map(|distance| f64::from(load.ranks - shifted - distance)).sum();
            let later = f64::from(doubling_rounds(load.ranks - shifted) + shifted - 1);
            let first = Counts::alike(load.ranks - 1, 1.0, pass(bytes));
            let outputs = Work::local(bytes) * f64::from(1 - shifted);
            first + Counts { hops: later, path: pass(wide) * later, total: pass(wide) * sends + outputs }
        }
    }
}
