//! Makes a communicator of the survivors of another, with no help from its engine or from any one rank.

use std::time::{Duration, Instant};

use tutti_plan::Rank;
use tutti_settings::Level;
use tutti_sys::error::{Error, ErrorKind, Result, list};
use tutti_sys::thread::unpoisoned;

use crate::agreement::{AgreementState, Decision, Move, Standing, Vote, Voter};
use crate::group::Group;
use crate::health::snapshot::{ExitReason, StatusSnapshot};
use crate::split::{COLORLESS, SURVIVING, Split, SplitInfo};

/// The longest sleep between two looks. A new agreement state ends it sooner.
const TICK: Duration = Duration::from_millis(50);

/// How long a rank gets to answer, and to come if it is not expected to.
const SHORT_TIME_LIMIT: Duration = Duration::from_secs(1);

/// One rank's part in one shrink.
pub struct Shrink<'a> {
    pub parent: &'a Group,
    /// In order; absent if the survivors are to find out.
    pub excluded: Option<Vec<Rank>>,
    /// The rank for which the parent timed out. It has had its time.
    pub laggard: Option<Rank>,
    pub timeout: Duration,
    /// When the ranks that have not come are first named, if there is no timeout.
    pub first_warning: Option<Duration>,
    pub endpoints: usize,
    /// Why the caller wants no more of this, once it does not.
    pub interruption: &'a dyn Fn() -> Option<Error>,
}

impl Shrink<'_> {
    /// Returns the new group, unless this rank is alone in it, and each survivor's old rank.
    pub fn run(self) -> Result<(Option<Group>, Vec<Rank>)> {
        let parent = self.parent;
        let _turn = unpoisoned(parent.splits.lock());
        let AgreementState { turn, held, refusal, .. } =
            StatusSnapshot::of(parent.shm.own()).agreement.unwrap_or_default();
        let is_listed = |rank: &Rank| self.excluded.as_ref().is_some_and(|list| list.binary_search(rank).is_err());
        if let Some(rank) = held.as_ref().and_then(|held| (0..parent.size).filter(is_listed).find(|&it| !held.has(it)))
        {
            return Err(Error::argument(format!("shrink: rank {rank} was excluded before, and so must be again")));
        }
        let split = Split::begin(parent, turn + 1, SURVIVING, 0, self.endpoints)?;
        let shm_handle = [split.info.status_block, split.info.id];
        let excluded = self.excluded.clone();
        let mut own =
            AgreementState { turn: turn + 1, shm_handle, excluded, held, refusal, ..AgreementState::default() };
        let outcome = self.agree(&mut own);
        match &outcome {
            Ok(decision) => own.held = Some(decision.clone()),
            Err(error) => own.refusal = Some((own.turn, error.report())),
        }
        let published = self.publish(&own);
        let decision = match outcome.and_then(|decision| published.map(|_| decision)) {
            Ok(decision) => decision,
            Err(error) => {
                split.abandon(&error);
                return Err(error);
            }
        };
        parent.remote.iter().for_each(|remote| remote.cast_out((0..parent.size).filter(|&rank| !decision.has(rank))));
        let mut infos = vec![SplitInfo { color: COLORLESS, key: 0, status_block: 0, id: 0 }; parent.size as usize];
        for &(rank, [status_block, id]) in &decision.members {
            infos[rank as usize] = SplitInfo { color: SURVIVING, key: 0, status_block, id };
        }
        Ok((split.finish(parent, &infos), decision.members.iter().map(|&(rank, _)| rank).collect()))
    }

    /// Returns a moment after which all that this rank says carries the agreement state.
    fn publish(&self, agreement: &AgreementState) -> Result<u64> {
        let parent = self.parent;
        let status_block = self.parent.status_block();
        status_block.shrinking.mark();
        parent.shm.publish(&status_block.agreement, agreement)?;
        parent.shm.wake_all();
        parent.remote.iter().for_each(|remote| remote.job.failure_detector.tell_connected(parent.shm.context_id));
        Ok(tutti_sys::clock::now())
    }

    fn agree(&self, own: &mut AgreementState) -> Result<Decision> {
        let parent = self.parent;
        let began = Instant::now();
        let mut published = self.publish(own)?;
        let mut warning = self.first_warning;
        loop {
            if let Some(waited) = warning.filter(|&waited| began.elapsed() >= waited) {
                self.warn(own, waited, published);
                warning = Some(2 * waited);
            }
            let mut next = Move::Follow(parent.rank);
            parent.shm.memory.notifier().sleep(
                [&parent.status_block().presence.sleeping_flag].into_iter(),
                TICK,
                || {
                    parent.status_block().shrinking.mark();
                    let voter = |rank| self.voter(rank, own, began.elapsed(), published);
                    next = Vote { rank: parent.rank, own, voters: &Vec::from_iter((0..parent.size).map(voter)) }.next();
                    let Move::Follow(leader) = next else { return true };
                    // Only the leader needs to hear from everybody.
                    let asked = 0..if leader == parent.rank { parent.size } else { leader + 1 };
                    asked
                        .filter(|&rank| parent.member(rank).is_none())
                        .for_each(|rank| parent.remote().ask(rank, published));
                    false
                },
            );
            match next {
                Move::Follow(_) => {
                    if let Some(error) = (self.interruption)() {
                        return Err(error);
                    }
                }
                Move::FenceOff(ranks) => {
                    own.fenced_off = ranks;
                    published = self.publish(own)?;
                }
                Move::Adopt(decision) => {
                    own.adopted = Some(decision);
                    published = self.publish(own)?;
                }
                Move::Finish(decision) => return Ok(decision),
                Move::GiveUp(error) => return Err(error),
            }
        }
    }

    fn warn(&self, own: &AgreementState, waited: Duration, published: u64) {
        let is_late = |&rank: &Rank| {
            let voter = self.voter(rank, own, waited, published);
            let has_come = voter.agreement.is_some_and(|agreement| agreement.turn >= own.turn);
            voter.has_heard && !has_come && matches!(voter.standing, Standing::Awaited)
        };
        let late = Vec::from_iter((0..self.parent.size).filter(is_late).map(|rank| format!("rank {rank}")));
        if !late.is_empty() {
            let rank = self.parent.rank;
            let names = list(late.into_iter());
            Level::Warn
                .write(format_args!("rank {rank} has waited {waited:?} for {names} to shrink; it goes on waiting"));
        }
    }

    /// What is known of `rank`, when this one has `waited` so long and `published` its agreement state at that moment.
    fn voter(&self, rank: Rank, own: &AgreementState, waited: Duration, published: u64) -> Voter {
        let short = self.timeout.min(SHORT_TIME_LIMIT);
        let (snapshot, has_heard, had_its_chance) = match self.parent.member(rank) {
            Some(member) => (StatusSnapshot::of(member), true, true),
            None => {
                let (contact, snapshot) = self.parent.remote().heard(rank);
                let is_mute = contact.owing.is_some_and(|since| since.elapsed().min(waited) >= short);
                let has_heard = contact.answered >= published;
                let is_current = has_heard && contact.quiet().is_some_and(|quiet| quiet < short);
                (snapshot.unwrap_or_default(), has_heard, is_mute || is_current)
            }
        };
        let is_excluded = own.excluded.as_ref().is_some_and(|list| list.binary_search(&rank).is_ok());
        let has_come = snapshot.agreement.as_ref().is_some_and(|agreement| agreement.turn >= own.turn);
        let time_limit = if !has_come && (is_excluded || self.laggard == Some(rank)) { short } else { self.timeout };
        let quiet = snapshot.shrinking.filter(|_| has_come).map_or(waited, |age| age.min(waited));
        let lost = |exit_reason| {
            Error::blaming(rank, ErrorKind::PeerLost, format!("cannot shrink: rank {rank} {exit_reason}"))
        };
        let standing = match snapshot.exit_reason {
            // Word that it has died may still be on its way.
            Some(ExitReason::Vanished) if waited < short / 2 => Standing::Awaited,
            Some(exit_reason @ (ExitReason::Vanished | ExitReason::Silent)) => Standing::Overdue(lost(exit_reason)),
            Some(exit_reason) => Standing::Out(lost(exit_reason)),
            None if quiet < time_limit || !had_its_chance => Standing::Awaited,
            None => {
                let message =
                    format!("timed out after {time_limit:?} waiting for rank {rank} to shrink the communicator");
                Standing::Overdue(Error::blaming(rank, ErrorKind::Timeout, message))
            }
        };
        Voter { agreement: snapshot.agreement, standing, has_heard }
    }
}
