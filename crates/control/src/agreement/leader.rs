//! What a leader does with the tally of all hosts: it waits for the callers, proposes, and counts the votes.

use std::time::Duration;

use tutti_sys::error::{Error, ErrorKind, Report};
use tutti_sys::rank::Rank;

use super::Request;
use super::ballot::{Phase, Wish};
use super::tally::{Knowledge, Tally, lost};
use crate::RankSet;
use crate::decision::Decision;
use crate::facts::Fate;

/// How long a rank gets to come if it is not expected to, and the least that a new leader waits for any rank.
const SHORT: Duration = Duration::from_secs(1);

/// All that a leader goes by.
pub struct Situation<'a> {
    pub own: Rank,
    pub size: u32,
    pub instance: u32,
    pub request: &'a Request,
    /// The ranks that earlier shrinks of this communicator have kept.
    pub electorate: RankSet,
    pub tally: &'a Tally,
    pub knowledge: &'a Knowledge,
    /// How long the leader has been in its call, and in this phase.
    pub waited: Duration,
    pub in_phase: Duration,
}

impl Situation<'_> {
    /// The phase that follows `phase`, if it is time for another; or why the call fails.
    pub fn next(&self, phase: &Phase) -> Result<Option<Phase>, Report> {
        let Self { tally, electorate, .. } = self;
        let holds = |decision: &&Decision| tally.count(decision, electorate).holds();
        if let Some(decision) = tally.held.as_ref().or(tally.votes.iter().map(|(decision, _)| decision).find(holds)) {
            return Ok(Some(Phase::Commit(decision.clone())));
        }
        let Phase::Propose(decision) = phase else { return Ok(self.choose()?.map(Phase::Propose)) };
        if self.in_phase >= self.request.timeout.max(SHORT) {
            return Err(tally.count(decision, electorate).shortfall(self.size, self.own));
        }
        Ok((!tally.forecast(decision, electorate).holds()).then_some(Phase::Gather))
    }

    /// The ranks that have not called, and still have time to.
    pub fn awaited(&self) -> RankSet {
        let mut awaited = self.tally.awaited(&self.request.wish, &self.electorate);
        if self.in_phase >= SHORT {
            // A suspect whose host answers after all gets its time.
            awaited = awaited.without(&self.tally.suspects.without(&self.tally.present));
            awaited = awaited.without(&self.request.laggard.into_iter().collect());
            if self.waited >= self.request.timeout {
                return RankSet::default();
            }
        }
        awaited
    }

    /// The decision to propose, once there is one that will hold.
    fn choose(&self) -> Result<Option<Decision>, Report> {
        let Self { tally, electorate, request, .. } = self;
        let will_hold = |decision: &Decision| tally.forecast(decision, electorate).holds();
        // An earlier leader has got this far. A rank cannot vote twice, so its work is completed if it can be.
        let voted = tally.voted_decisions();
        if let Some(&(decision, _)) = voted.iter().find(|&&(decision, has_living)| has_living && will_hold(decision)) {
            return Ok(Some(decision.clone()));
        }
        if let Some(obstacle) = &tally.obstacle {
            return Err(obstacle.clone());
        }
        if !self.awaited().is_empty() {
            return Ok(None);
        }
        if let (Wish::Without(_), Some(missing)) = (&request.wish, tally.awaited(&request.wish, electorate).first()) {
            return Err(self.absence(missing));
        }
        // A proposal that cannot hold must not be made, since it would bar those that it leaves out.
        let fresh =
            Decision { instance: self.instance, members: tally.callers.without(&tally.gone).intersection(electorate) };
        let candidates = [&fresh].into_iter().chain(voted.iter().map(|&(decision, _)| decision));
        if let Some(decision) = candidates.into_iter().find(|decision| will_hold(decision)) {
            return Ok(Some(decision.clone()));
        }
        // The ranks against it may be excluded ones whose hosts have yet to answer.
        if self.in_phase < SHORT {
            return Ok(None);
        }
        let nearest = voted.first().filter(|&&(_, has_living)| has_living).map_or(&fresh, |&(decision, _)| decision);
        Err(tally.forecast(nearest, electorate).shortfall(self.size, self.own))
    }

    /// The error for a rank that the caller's list needs, and that has not come.
    fn absence(&self, rank: Rank) -> Report {
        if self.tally.suspects.without(&self.tally.present).contains(rank) {
            let known = self.knowledge.suspects.iter().find(|&&(suspect, _)| suspect == rank);
            return lost(rank, known.map_or(Fate::Silent, |&(_, fate)| fate));
        }
        let limit = if self.request.laggard == Some(rank) { SHORT } else { self.request.timeout };
        let text = format!("timed out after {limit:?} waiting for rank {rank} to shrink the communicator");
        Error::blaming(rank, ErrorKind::Timeout, text).report()
    }
}
