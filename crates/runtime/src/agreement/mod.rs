//! The rules by which survivors agree on who goes on. No I/O and no clock: [`super`] supplies those.
//!
//! Every survivor publishes an agreement state. The lowest that is still in the running proposes a decision, and each
//! rank adopts at most one. A decision holds once its adopters outnumber all who might have adopted another, so two
//! never do, however the ranks are cut off from each other. A rank that has heard of a decision without it adopts none.
//!
//! A leader may die when only some have seen its proposal. So its successor first has every survivor mourn the dead,
//! which is a promise to adopt nothing from them. It then knows of any proposal that can still spread.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tutti_plan::Rank;
use tutti_sys::error::{Error, ErrorKind, Report, list};

/// The offset and id of a rank's status block in the new communicator.
pub type ShmHandle = [u32; 2];

/// Who is in the new communicator, in order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    pub turn: u64,
    pub members: Vec<(Rank, ShmHandle)>,
}

impl Decision {
    pub fn has(&self, rank: Rank) -> bool {
        self.members.binary_search_by_key(&rank, |&(seated, _)| seated).is_ok()
    }
}

/// What a rank says about shrinking one communicator.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgreementState {
    /// How many times it has set out to.
    pub turn: u64,
    pub shm_handle: ShmHandle,
    /// The ranks that its caller has excluded, in order; absent if the survivors are to find out.
    pub excluded: Option<Vec<Rank>>,
    /// The ranks that it knows to be out, and from which it will adopt nothing; in order.
    pub fenced_off: Vec<Rank>,
    pub adopted: Option<Decision>,
    /// The last decision that it knows to hold, and the last turn that it gave up. Both outlast their turn.
    pub held: Option<Decision>,
    pub refusal: Option<(u64, Report)>,
}

/// What is known of another rank.
#[derive(Clone, Debug)]
pub struct Voter {
    pub agreement: Option<AgreementState>,
    pub standing: Standing,
    /// It is certain to see this rank's latest agreement state before it adopts anything.
    pub has_heard: bool,
}

#[derive(Clone, Debug)]
pub enum Standing {
    /// It is taking part, or still has time to.
    Awaited,
    /// It may be at work somewhere.
    Overdue(Error),
    /// It is known to have died or left.
    Out(Error),
}

/// What a rank does next.
#[derive(Debug)]
pub enum Move {
    /// Waits, above all for this rank, which may be itself.
    Follow(Rank),
    FenceOff(Vec<Rank>),
    Adopt(Decision),
    Finish(Decision),
    GiveUp(Error),
}

/// One rank's view of the vote. Its own entry in `voters` is not looked at.
pub struct Vote<'a> {
    pub rank: Rank,
    pub own: &'a AgreementState,
    pub voters: &'a [Voter],
}

impl Vote<'_> {
    fn others(&self) -> impl Iterator<Item = (Rank, &Voter)> {
        (0..).zip(self.voters).filter(|&(rank, _)| rank != self.rank)
    }

    /// The others that the caller has not excluded.
    fn candidates(&self) -> impl Iterator<Item = (Rank, &Voter)> {
        self.others()
            .filter(|(rank, _)| self.own.excluded.as_ref().is_none_or(|list| list.binary_search(rank).is_err()))
    }

    /// A voter's agreement state for this turn.
    fn agreement<'v>(&self, voter: &'v Voter) -> Option<&'v AgreementState> {
        voter.agreement.as_ref().filter(|agreement| agreement.turn == self.own.turn)
    }

    fn adopted<'v>(&self, voter: &'v Voter) -> Option<&'v Decision> {
        self.agreement(voter)?.adopted.as_ref()
    }

    /// Why a voter takes no further part in this turn, if it does not.
    fn withdrawal(&self, rank: Rank, voter: &Voter) -> Option<Error> {
        match (&voter.agreement, &voter.standing) {
            (Some(AgreementState { refusal: Some((turn, why)), .. }), _) if *turn == self.own.turn => {
                Some(why.clone().into())
            }
            (Some(agreement), _) if agreement.turn > self.own.turn => {
                let message = format!("rank {rank} has shrunk the communicator more often than rank {}", self.rank);
                Some(Error::blaming(rank, ErrorKind::Mismatch, message))
            }
            (_, Standing::Overdue(why) | Standing::Out(why)) => Some(why.clone()),
            (_, Standing::Awaited) => None,
        }
    }

    pub fn next(&self) -> Move {
        let rank = self.rank;
        let own = self.own;
        let left_out = || {
            let message = format!("rank {rank} has been excluded: the others have shrunk the communicator without it");
            Move::GiveUp(Error::blaming(rank, ErrorKind::PeerLost, message))
        };
        let held = || self.others().filter_map(|(_, voter)| voter.agreement.as_ref()?.held.as_ref());
        if let Some(decision) = held().find(|it| it.turn == own.turn && it.has(rank)) {
            return Move::Finish(decision.clone());
        }
        if held().any(|decision| !decision.has(rank)) {
            return left_out();
        }
        let is_running = |&(rank, voter): &(Rank, &Voter)| self.withdrawal(rank, voter).is_none();
        let leader = self.candidates().find(is_running).map_or(rank, |(first, _)| first.min(rank));
        if let Some(decision) = &own.adopted {
            let against = self.against(decision, |voter| self.adopted(voter) == Some(decision));
            let may_yet = |voter: &Voter| self.adopted(voter).is_none();
            return match self.shortfall(decision, &against) {
                None => Move::Finish(decision.clone()),
                Some(_) if leader != rank || self.others().filter(is_running).any(|(_, it)| may_yet(it)) => {
                    Move::Follow(leader)
                }
                Some(error) => Move::GiveUp(error),
            };
        }
        let proposals = || self.others().filter_map(|(peer, voter)| Some((peer, self.adopted(voter)?)));
        if proposals().any(|(_, decision)| !decision.has(rank)) {
            return left_out();
        }
        if let Some((_, decision)) = proposals().find(|(peer, _)| own.fenced_off.binary_search(peer).is_err()) {
            return Move::Adopt(decision.clone());
        }
        if let Some(error) = self.obstacle() {
            return Move::GiveUp(error);
        }
        let fenced_off = self.to_fence_off(leader);
        if fenced_off != own.fenced_off {
            return Move::FenceOff(fenced_off);
        }
        let lags = |voter| self.agreement(voter).is_none_or(|theirs| theirs.fenced_off != fenced_off);
        if leader != rank || self.candidates().filter(is_running).any(|(_, voter)| lags(voter)) {
            return Move::Follow(leader);
        }
        let others =
            self.candidates().filter(is_running).filter_map(|(rank, it)| Some((rank, self.agreement(it)?.shm_handle)));
        let mut decision = Decision { turn: own.turn, members: others.chain([(rank, own.shm_handle)]).collect() };
        decision.members.sort_unstable();
        // A proposal that cannot hold must not be made, since it would bar those that it leaves out.
        let against = self.against(&decision, |_| true);
        match self.shortfall(&decision, &against) {
            None => Move::Adopt(decision),
            Some(_) if self.others().filter(is_running).any(|(rank, _)| against.contains(&rank)) => Move::Follow(rank),
            Some(error) => Move::GiveUp(error),
        }
    }

    /// All whom anybody mourns, and for a leader that succeeds another, all that it knows to be out.
    fn to_fence_off(&self, leader: Rank) -> Vec<Rank> {
        let ballots = self.others().filter_map(|(_, voter)| self.agreement(voter)).chain([self.own]);
        let mut fenced_off: BTreeSet<_> = ballots.flat_map(|agreement| &agreement.fenced_off).copied().collect();
        let out = || self.candidates().filter(|(_, it)| matches!(it.standing, Standing::Out(_))).map(|(rank, _)| rank);
        if leader == self.rank && out().any(|rank| rank < leader) {
            fenced_off.extend(out());
        }
        fenced_off.into_iter().collect()
    }

    /// Why the callers' wishes cannot be met.
    fn obstacle(&self) -> Option<Error> {
        let wish = |agreement: &AgreementState| match &agreement.excluded {
            Some(ranks) => format!("excludes ranks {ranks:?}"),
            None => "lets the survivors agree".into(),
        };
        let differing = self.candidates().find_map(|(peer, voter)| {
            let theirs = self.agreement(voter).filter(|theirs| theirs.excluded != self.own.excluded)?;
            let message =
                format!("shrink differs: rank {} {}, but rank {peer} {}", self.rank, wish(self.own), wish(theirs));
            Some(Error::blaming(peer, ErrorKind::Mismatch, message))
        });
        let listed = || self.candidates().filter(|_| self.own.excluded.is_some());
        differing.or_else(|| listed().find_map(|(rank, voter)| self.withdrawal(rank, voter)))
    }

    /// The ranks that may be behind another decision than this one, which those of its members that `agree` are not.
    fn against(&self, decision: &Decision, agree: impl Fn(&Voter) -> bool) -> Vec<Rank> {
        let is_against = |&(rank, voter): &(Rank, &Voter)| match decision.has(rank) {
            true if agree(voter) => false,
            _ if self.adopted(voter).is_some() => true,
            _ if matches!(voter.standing, Standing::Out(_)) => false,
            is_member => is_member || !voter.has_heard,
        };
        self.others().filter(is_against).map(|(rank, _)| rank).collect()
    }

    /// Why `decision` does not hold with these ranks against it. Of two equal sides, that with the lowest rank wins.
    fn shortfall(&self, decision: &Decision, against: &[Rank]) -> Option<Error> {
        let is_behind = |rank: &Rank| {
            let voter = &self.voters[*rank as usize];
            let has_dropped_out = self.adopted(voter).is_none() && matches!(voter.standing, Standing::Out(_));
            *rank == self.rank || !(against.contains(rank) || has_dropped_out)
        };
        let behind: Vec<_> = decision.members.iter().map(|&(rank, _)| rank).filter(is_behind).collect();
        let &first = against.first()?;
        ((behind.len(), first) < (against.len(), behind[0])).then(|| {
            let names = list(against.iter().map(|rank| format!("rank {rank}")));
            let message = format!(
                "cannot shrink to {} of {} ranks: {names} cannot be reached or did not agree, and may be going on as the job",
                behind.len(),
                self.voters.len()
            );
            Error::blaming(first, ErrorKind::PeerLost, message)
        })
    }
}

#[cfg(test)]
mod tests;
