//! Spells out what switches do, so that the rest of the verifier need know only peers.
//!
//! Each [switch link](Operand::Switch) becomes a participant with no memory, numbered after the ranks. It has a round
//! for each message, whose one step folds what the writers send and passes that to the readers.

use std::collections::BTreeMap;

use super::FlawKind::{self, Malformed, Unmatched};
use super::{Flaw, rules};
use crate::Operand::{Peer, Switch};
use crate::{Collective, Form, Operand, Rank, Round, Schedule, Span, Step};

/// One rank's end of one message.
type End = (Rank, Span, Form);
/// What is written to a link, and what is read from it.
type Ends = [Vec<End>; 2];

/// Turns the switch links of all ranks' schedules into peers, and appends the schedules of those peers. Returns the
/// number of the link that each stands for.
///
/// # Errors
///
/// If the ends of a link do not fit together.
pub fn wire_switches(collective: Collective, schedules: &mut Vec<Schedule>) -> Result<Vec<u32>, Flaw> {
    let ranks = schedules.len() as Rank;
    // By lane and link: the participant, and the ends.
    let mut links: BTreeMap<(usize, u32), (Rank, Ends)> = BTreeMap::new();
    for (rank, schedule) in (0..).zip(schedules.iter_mut()) {
        for (lane, rounds) in schedule.lanes.iter_mut().enumerate() {
            for round in rounds {
                for step in &mut round.steps {
                    for (side, operand) in sides(step) {
                        let Switch(link, form) = operand else { continue };
                        let next = ranks + links.len() as Rank;
                        let (peer, ends) = links.entry((lane, link)).or_insert((next, Default::default()));
                        ends[side].extend((0..round.repeat).map(|it| (rank, step.spans(it, schedule.chunks).0, form)));
                        let operands = if side == 0 { &mut step.destinations } else { &mut step.sources };
                        operands.iter_mut().filter(|it| **it == operand).for_each(|it| *it = Peer(*peer, form));
                    }
                }
            }
        }
    }
    let mut links: Vec<_> = links.into_iter().collect();
    links.sort_unstable_by_key(|(_, (peer, _))| *peer);
    for ((lane, link), (_, ends)) in &links {
        let blame = |(kind, cause): rules::Breach| kind.anywhere(format!("switch {link} of lane {lane} {cause}"));
        let Schedule { chunks, scratch, scratch_chunks, ref order, ref lanes } = schedules[0];
        let mut own =
            Schedule { chunks, scratch, scratch_chunks, order: order.clone(), lanes: vec![Vec::new(); lanes.len()] };
        let rounds =
            own.lanes.get_mut(*lane).ok_or_else(|| blame((Malformed, "is in a lane that rank 0 lacks".into())));
        *rounds? = messages(collective, ends).map_err(blame)?;
        schedules.push(own);
    }
    Ok(links.into_iter().map(|((_, link), _)| link).collect())
}

/// The switch links that a step writes (side 0) and reads (side 1).
pub(super) fn sides(step: &Step) -> Vec<(usize, Operand)> {
    let all = step.destinations.iter().map(|&it| (0, it)).chain(step.sources.iter().map(|&it| (1, it)));
    all.filter(|(_, operand)| matches!(operand, Switch(..))).collect()
}

fn messages(collective: Collective, ends: &Ends) -> Result<Vec<Round>, rules::Breach> {
    let [writers, readers] = ends.each_ref().map(|ends| ends.chunk_by(|a, b| a.0 == b.0).collect::<Vec<_>>());
    let (Some(first), false) = (writers.first(), readers.is_empty()) else {
        return Err((Unmatched, format!("has no {}", if writers.is_empty() { "writer" } else { "reader" })));
    };
    if let Some(other) = writers.iter().chain(&readers).find(|ends| ends.len() != first.len()) {
        let ours = (first.len(), first[0].0);
        let theirs = (other.len(), other[0].0);
        return Err((
            Unmatched,
            format!("has {} messages at rank {} and {} at rank {}", ours.0, ours.1, theirs.0, theirs.1),
        ));
    }
    if writers.len() > 1 && !collective.reduces() {
        return Err((Malformed, format!("has several writers, but {collective} has no operation")));
    }
    let message = |at: usize| {
        let peer = |ends: &&[End]| Peer(ends[at].0, ends[at].2);
        let step = Step::new(first[at].1, writers.iter().map(peer), readers.iter().map(peer));
        rules::forms(collective, &step).map_err(|cause| (FlawKind::Form, cause))?;
        Ok(Round::new([step]))
    };
    (0..first.len()).map(message).collect()
}
