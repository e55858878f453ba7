//! What the hosts report to the leader, and the rule by which a decision holds.
//!
//! A rank votes at most once. A decision holds when its voters outnumber all ranks that have voted for another or still
//! might. The voters of two decisions would each have to outnumber the other's, so two never hold.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tutti_sys::error::{Error, ErrorKind, Report, list};
use tutti_sys::rank::Rank;

use super::ballot::{Call, Franchise, Neighbour, Wish};
use crate::RankSet;
use crate::decision::{Decision, Vote};
use crate::facts::{Exit, Fate};

/// A rank that has shown no sign of life for this long is taken to be stopped.
pub const STALE: Duration = Duration::from_millis(1500);

/// What a rank's failure detector knows of a communicator's members.
#[derive(Default)]
pub struct Knowledge {
    pub(super) departures: BTreeMap<Rank, (Exit, Vec<Vote>)>,
    pub(crate) suspects: Vec<(Rank, Fate)>,
}

impl Knowledge {
    pub(crate) fn add_departure(&mut self, rank: Rank, exit: Exit, votes: Vec<Vote>) {
        self.departures.entry(rank).or_insert((exit, votes));
    }
}

/// The state of some hosts, for one call of the leader's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// The ranks that are in a matching call.
    pub callers: RankSet,
    /// Those on a host that answers, where they can be barred.
    pub present: RankSet,
    /// Those that have died or left.
    pub gone: RankSet,
    pub barred: RankSet,
    /// Those that need not be waited for: they are suspects, or their own call has failed.
    pub suspects: RankSet,
    pub withdrawn: RankSet,
    pub votes: Vec<(Decision, RankSet)>,
    pub held: Option<Decision>,
    /// Why the call cannot succeed.
    pub obstacle: Option<Report>,
}

/// How the ranks stand towards one decision.
pub struct Count {
    supporters: RankSet,
    /// The ranks that have voted for another, or still might.
    against: RankSet,
}

impl Tally {
    /// Adds the ranks of this host. `leader` is in `call`.
    pub fn add_host(&mut self, neighbours: &[Neighbour], call: &Call, leader: Rank) {
        for Neighbour { rank, exit, franchise, ballot, quiet } in neighbours {
            let rank = *rank;
            self.held = self.held.take().or(ballot.held.get(call.instance as usize).cloned());
            if let Some(decision) = ballot.vote.as_ref().filter(|decision| decision.instance == call.instance) {
                self.add_votes(decision, &RankSet::from_iter([rank]));
            }
            if *franchise == Franchise::BARRED {
                self.barred.insert(rank);
            }
            if let Some(exit) = *exit {
                self.add_exit(rank, exit, call);
                continue;
            }
            self.present.insert(rank);
            let theirs = ballot.call.as_ref().filter(|theirs| theirs.instance == call.instance);
            match (theirs, &ballot.refusal) {
                _ if call.wish.excludes(rank) => {}
                (Some(theirs), _) if theirs.matches(call) && *quiet >= STALE => {}
                (Some(theirs), _) if theirs.matches(call) => self.callers.insert(rank),
                (Some(theirs), _) if theirs.attempt == call.attempt => {
                    let text = format!("shrink differs: rank {leader} {}, but rank {rank} {}", call.wish, theirs.wish);
                    self.add_obstacle(Error::blaming(rank, ErrorKind::Mismatch, text).report());
                }
                (_, Some(refusal)) if refusal.covers(call) => {
                    self.withdrawn.insert(rank);
                    if call.wish.needs(rank) {
                        self.add_obstacle(refusal.cause.clone());
                    }
                }
                _ => {}
            }
        }
    }

    /// Adds what is known of ranks anywhere.
    pub fn add_knowledge(&mut self, knowledge: &Knowledge, call: &Call) {
        for (&rank, (exit, votes)) in &knowledge.departures {
            self.add_exit(rank, *exit, call);
            for Vote { decision, is_held } in votes.iter().filter(|vote| vote.decision.instance == call.instance) {
                if *is_held {
                    self.held = Some(decision.clone());
                } else {
                    self.add_votes(decision, &RankSet::from_iter([rank]));
                }
            }
        }
        for &(rank, _) in &knowledge.suspects {
            self.suspects.insert(rank);
        }
    }

    fn add_exit(&mut self, rank: Rank, exit: Exit, call: &Call) {
        self.gone.insert(rank);
        if call.wish.needs(rank) {
            self.add_obstacle(lost(rank, Fate::Gone(exit)));
        }
    }

    fn add_obstacle(&mut self, obstacle: Report) {
        self.obstacle.get_or_insert(obstacle);
    }

    fn add_votes(&mut self, decision: &Decision, voters: &RankSet) {
        match self.votes.iter_mut().find(|(known, _)| known == decision) {
            Some((_, known)) => known.add(voters),
            None => self.votes.push((decision.clone(), voters.clone())),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.callers.add(&other.callers);
        self.present.add(&other.present);
        self.gone.add(&other.gone);
        self.barred.add(&other.barred);
        self.suspects.add(&other.suspects);
        self.withdrawn.add(&other.withdrawn);
        for (decision, voters) in &other.votes {
            self.add_votes(decision, voters);
        }
        self.held = self.held.take().or(other.held.clone());
        self.obstacle = self.obstacle.take().or(other.obstacle.clone());
    }

    /// Forgets all that can change, for hosts that no longer answer.
    pub fn keep_only_facts(&mut self) {
        self.callers = RankSet::default();
        self.present = RankSet::default();
    }

    /// The ranks that have voted for `decision`, and those that have voted at all.
    fn voters(&self, decision: &Decision) -> (RankSet, RankSet) {
        let own = self.votes.iter().find(|(known, _)| known == decision).map(|(_, voters)| voters.clone());
        let all = self.votes.iter().fold(RankSet::default(), |all, (_, voters)| all.union(voters));
        (own.unwrap_or_default(), all)
    }

    /// The votes so far, among the `electorate`.
    ///
    /// A rank that has gone counts against the decisions that it did not vote for, since it may have been counted for
    /// its own. It does not count for its own, since another watcher may not have got word of the vote.
    pub fn count(&self, decision: &Decision, electorate: &RankSet) -> Count {
        let (own, all) = self.voters(decision);
        let neutral = self.gone.without(&all).union(&self.barred);
        Count { supporters: own.without(&self.gone), against: electorate.without(&own).without(&neutral) }
    }

    /// The votes as they will be if `decision` is proposed: its callers vote, and all else that is present is barred.
    pub fn forecast(&self, decision: &Decision, electorate: &RankSet) -> Count {
        let Count { supporters, against } = self.count(decision, electorate);
        let (_, all) = self.voters(decision);
        let undecided = self.present.without(&all).intersection(&against);
        let voting = undecided.intersection(&self.callers).intersection(&decision.members);
        Count { supporters: supporters.union(&voting), against: against.without(&undecided) }
    }

    /// The decisions that have votes, the one with the most living voters first, and whether each has any such.
    pub fn voted_decisions(&self) -> Vec<(&Decision, bool)> {
        let mut all =
            Vec::from_iter(self.votes.iter().map(|(decision, voters)| (decision, voters.without(&self.gone).len())));
        all.sort_by_key(|&(_, living)| std::cmp::Reverse(living));
        all.into_iter().map(|(decision, living)| (decision, living > 0)).collect()
    }

    /// The ranks that may yet call.
    pub fn awaited(&self, wish: &Wish, electorate: &RankSet) -> RankSet {
        let wanted = match wish {
            Wish::Survivors => electorate.clone(),
            Wish::Without(excluded) => electorate.without(excluded),
        };
        wanted.without(&self.callers).without(&self.gone).without(&self.withdrawn)
    }
}

impl Count {
    /// Of two equal sides, the one with the lowest rank wins.
    pub fn holds(&self) -> bool {
        let strength = |side: &RankSet| (side.len(), std::cmp::Reverse(side.first()));
        strength(&self.supporters) > strength(&self.against)
    }

    /// The error for a decision that does not hold, in a communicator of `size` ranks.
    pub fn shortfall(&self, size: u32, own: Rank) -> Report {
        let mut names = Vec::from_iter(self.against.iter().take(8).map(|rank| format!("rank {rank}")));
        if self.against.len() > names.len() {
            names.push(format!("{} more", self.against.len() - names.len()));
        }
        let text = match self.against.first() {
            Some(_) => format!(
                "cannot shrink to {} of {size} ranks: {} cannot be reached or did not agree, and may be going on as the job",
                self.supporters.len(),
                list(names.into_iter())
            ),
            None => "cannot shrink: an earlier attempt has left out all ranks that are still here".into(),
        };
        Error::blaming(self.against.first().unwrap_or(own), ErrorKind::PeerLost, text).report()
    }
}

/// The error for a shrink that needs `rank`.
pub fn lost(rank: Rank, fate: Fate) -> Report {
    Error::blaming(rank, ErrorKind::PeerLost, format!("cannot shrink: rank {rank} {fate}")).report()
}
