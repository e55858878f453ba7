//! Makes a communicator of the survivors of another, with no help from its engine or from any one rank.

use std::time::{Duration, Instant};

use tutti_plan::Rank;
use tutti_settings::Level;
use tutti_sys::error::{Error, ErrorKind, Result, list};
use tutti_sys::thread::unpoisoned;

use crate::ballot::{Ballot, Decision, Move, Standing, Vote, Voter};
use crate::health::sketch::{Absence, Sketch};
use crate::roster::Roster;
use crate::split::{COLORLESS, Card, SURVIVING, Split};

/// The longest sleep between two looks. A new ballot ends it sooner.
const TICK: Duration = Duration::from_millis(50);

/// How long a rank gets to answer, and to come if it is not expected to.
const SHORT_PATIENCE: Duration = Duration::from_secs(1);

/// One rank's part in one shrink.
pub struct Shrink<'a> {
    pub parent: &'a Roster,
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
    /// Returns the new roster, unless this rank is alone in it, and each survivor's old rank.
    pub fn run(self) -> Result<(Option<Roster>, Vec<Rank>)> {
        let parent = self.parent;
        let _turn = unpoisoned(parent.splits.lock());
        let Ballot { turn, held, refusal, .. } = Sketch::of(parent.shm.own()).ballot.unwrap_or_default();
        let is_listed = |rank: &Rank| self.excluded.as_ref().is_some_and(|list| list.binary_search(rank).is_err());
        if let Some(rank) = held.as_ref().and_then(|held| (0..parent.size).filter(is_listed).find(|&it| !held.has(it)))
        {
            return Err(Error::argument(format!("shrink: rank {rank} was excluded before, and so must be again")));
        }
        let split = Split::begin(parent, turn + 1, SURVIVING, 0, self.endpoints)?;
        let door = [split.card.board, split.card.id];
        let excluded = self.excluded.clone();
        let mut own = Ballot { turn: turn + 1, door, excluded, held, refusal, ..Ballot::default() };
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
        parent.reach.iter().for_each(|reach| reach.cast_out((0..parent.size).filter(|&rank| !decision.has(rank))));
        let mut cards = vec![Card { color: COLORLESS, key: 0, board: 0, id: 0 }; parent.size as usize];
        for &(rank, [board, id]) in &decision.seats {
            cards[rank as usize] = Card { color: SURVIVING, key: 0, board, id };
        }
        Ok((split.finish(parent, &cards), decision.seats.iter().map(|&(rank, _)| rank).collect()))
    }

    /// Returns a moment after which all that this rank says carries the ballot.
    fn publish(&self, ballot: &Ballot) -> Result<u64> {
        let (parent, board) = (self.parent, self.parent.board());
        board.shrinking.mark();
        parent.shm.publish(&board.ballot, ballot)?;
        parent.shm.wake_all();
        parent.reach.iter().for_each(|reach| reach.job.grapevine.tell_connected(parent.shm.tag));
        Ok(tutti_sys::clock::now())
    }

    fn agree(&self, own: &mut Ballot) -> Result<Decision> {
        let (parent, began) = (self.parent, Instant::now());
        let mut published = self.publish(own)?;
        let mut warning = self.first_warning;
        loop {
            if let Some(waited) = warning.filter(|&waited| began.elapsed() >= waited) {
                self.warn(own, waited, published);
                warning = Some(2 * waited);
            }
            let mut next = Move::Follow(parent.rank);
            parent.shm.memory.bell().sleep([&parent.board().presence.doze].into_iter(), TICK, || {
                parent.board().shrinking.mark();
                let voter = |rank| self.voter(rank, own, began.elapsed(), published);
                next = Vote { rank: parent.rank, own, voters: &Vec::from_iter((0..parent.size).map(voter)) }.next();
                let Move::Follow(leader) = next else { return true };
                // Only the leader needs to hear from everybody.
                let asked = 0..if leader == parent.rank { parent.size } else { leader + 1 };
                asked
                    .filter(|&rank| parent.member(rank).is_none())
                    .for_each(|rank| parent.reach().ask(rank, published));
                false
            });
            match next {
                Move::Follow(_) => (self.interruption)().map_or(Ok(()), Err)?,
                Move::Mourn(ranks) => {
                    own.mourned = ranks;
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

    fn warn(&self, own: &Ballot, waited: Duration, published: u64) {
        let is_late = |&rank: &Rank| {
            let voter = self.voter(rank, own, waited, published);
            let has_come = voter.ballot.is_some_and(|ballot| ballot.turn >= own.turn);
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

    /// What is known of `rank`, when this one has `waited` so long and `published` its ballot at that moment.
    fn voter(&self, rank: Rank, own: &Ballot, waited: Duration, published: u64) -> Voter {
        let short = self.timeout.min(SHORT_PATIENCE);
        let (sketch, has_heard, had_its_chance) = match self.parent.member(rank) {
            Some(member) => (Sketch::of(member), true, true),
            None => {
                let (contact, sketch) = self.parent.reach().heard(rank);
                let is_mute = contact.owing.is_some_and(|since| since.elapsed().min(waited) >= short);
                let has_heard = contact.answered >= published;
                let is_current = has_heard && contact.quiet().is_some_and(|quiet| quiet < short);
                (sketch.unwrap_or_default(), has_heard, is_mute || is_current)
            }
        };
        let is_excluded = own.excluded.as_ref().is_some_and(|list| list.binary_search(&rank).is_ok());
        let has_come = sketch.ballot.as_ref().is_some_and(|ballot| ballot.turn >= own.turn);
        let patience = if !has_come && (is_excluded || self.laggard == Some(rank)) { short } else { self.timeout };
        let quiet = sketch.shrinking.filter(|_| has_come).map_or(waited, |age| age.min(waited));
        let lost = |absence| Error::blaming(rank, ErrorKind::PeerLost, format!("cannot shrink: rank {rank} {absence}"));
        let standing = match sketch.absence {
            // Word that it has died may still be on its way.
            Some(Absence::Vanished) if waited < short / 2 => Standing::Awaited,
            Some(absence @ (Absence::Vanished | Absence::Silent)) => Standing::Overdue(lost(absence)),
            Some(absence) => Standing::Out(lost(absence)),
            None if quiet < patience || !had_its_chance => Standing::Awaited,
            None => {
                let message =
                    format!("timed out after {patience:?} waiting for rank {rank} to shrink the communicator");
                Standing::Overdue(Error::blaming(rank, ErrorKind::Timeout, message))
            }
        };
        Voter { ballot: sketch.ballot, standing, has_heard }
    }
}
