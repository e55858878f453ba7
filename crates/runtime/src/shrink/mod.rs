//! Makes a communicator of the survivors of another, with no help from its engine or from any one rank.

mod ballot;

use std::time::{Duration, Instant};

pub use ballot::Ballot;
use ballot::{Decision, Move, Standing, Vote, Voter};
use tutti_plan::Rank;

use crate::error::{Error, ErrorKind, Result};
use crate::process::unpoisoned;
use crate::roster::Roster;
use crate::sketch::Sketch;
use crate::split::{COLORLESS, SURVIVING, Split};

/// The longest sleep between two looks. A new ballot ends it sooner.
const TICK: Duration = Duration::from_millis(50);

/// One rank's part in one shrink.
pub struct Shrink<'a> {
    pub parent: &'a Roster,
    /// In order; absent if the survivors are to find out.
    pub excluded: Option<Vec<Rank>>,
    /// The rank for which the parent timed out. It has had its time.
    pub laggard: Option<Rank>,
    pub timeout: Duration,
    pub endpoints: usize,
    /// Why the caller wants no more of this, once it does not.
    pub interruption: &'a dyn Fn() -> Option<Error>,
}

impl Shrink<'_> {
    /// Returns the new roster, unless this rank is alone in it, and each survivor's old rank.
    pub fn run(self) -> Result<(Option<Roster>, Vec<Rank>)> {
        let parent = self.parent;
        let _turn = unpoisoned(parent.splits.lock());
        let Ballot { turn, held, refusal, .. } = Sketch::of(parent.own()).ballot.unwrap_or_default();
        let is_listed = |rank: &Rank| self.excluded.as_ref().is_some_and(|list| list.binary_search(rank).is_err());
        if let Some(rank) = held.as_ref().and_then(|held| (0..parent.size).filter(is_listed).find(|&it| !held.has(it)))
        {
            return Err(Error::argument(format!("shrink: rank {rank} was excluded before, and so must be again")));
        }
        let split = Split::begin(parent, turn + 1, SURVIVING, 0, self.endpoints)?;
        let door = [split.card[2] as u32, split.card[3] as u32];
        let mut own = Ballot { turn: turn + 1, door, excluded: self.excluded.clone(), adopted: None, held, refusal };
        let outcome = self.agree(&mut own);
        match &outcome {
            Ok(decision) => own.held = Some(decision.clone()),
            Err(error) => own.refusal = Some((own.turn, error.report())),
        }
        let published = self.publish(&own);
        let decision = match outcome.and_then(|decision| published.map(|()| decision)) {
            Ok(decision) => decision,
            Err(error) => {
                split.forsake(&error);
                return Err(error);
            }
        };
        let mut cards = vec![[COLORLESS, 0, 0, 0]; parent.size as usize];
        for &(rank, [board, id]) in &decision.seats {
            cards[rank as usize] = [SURVIVING, 0, board.into(), id.into()];
        }
        Ok((split.finish(parent, &cards), decision.seats.iter().map(|&(rank, _)| rank).collect()))
    }

    fn publish(&self, ballot: &Ballot) -> Result<()> {
        let (parent, board) = (self.parent, self.parent.board());
        board.shrinking.mark();
        parent.publish(&board.ballot, ballot)?;
        parent.wake_all();
        Ok(())
    }

    fn agree(&self, own: &mut Ballot) -> Result<Decision> {
        let (parent, began) = (self.parent, Instant::now());
        self.publish(own)?;
        loop {
            let mut next = Move::Follow(parent.rank);
            parent.hub.bell().sleep([&parent.board().doze].into_iter(), TICK, || {
                parent.board().shrinking.mark();
                let voters: Vec<_> = (0..parent.size).map(|rank| self.voter(rank, own, began.elapsed())).collect();
                next = Vote { rank: parent.rank, own, voters: &voters }.next();
                !matches!(next, Move::Follow(_))
            });
            match next {
                Move::Follow(_leader) => {
                    (self.interruption)().map_or(Ok(()), Err)?;
                }
                Move::Adopt(decision) => {
                    own.adopted = Some(decision);
                    self.publish(own)?;
                }
                Move::Finish(decision) => return Ok(decision),
                Move::GiveUp(error) => return Err(error),
            }
        }
    }

    fn voter(&self, rank: Rank, own: &Ballot, waited: Duration) -> Voter {
        let sketch = self.parent.member(rank).map(Sketch::of).unwrap_or_default();
        let is_excluded = own.excluded.as_ref().is_some_and(|list| list.binary_search(&rank).is_ok());
        let is_doubtful = is_excluded || self.laggard == Some(rank);
        let patience = if is_doubtful { self.timeout.min(Duration::from_secs(1)) } else { self.timeout };
        let has_come = sketch.ballot.as_ref().is_some_and(|ballot| ballot.turn >= own.turn);
        let quiet = sketch.shrinking.filter(|_| has_come).map_or(waited, |age| age.min(waited));
        let standing = match sketch.absence {
            Some(absence) => Standing::Out(Error::blaming(
                rank,
                ErrorKind::PeerLost,
                format!("cannot shrink: rank {rank} {absence}"),
            )),
            None if quiet < patience => Standing::Awaited,
            None => {
                let message =
                    format!("timed out after {patience:?} waiting for rank {rank} to shrink the communicator");
                Standing::Overdue(Error::blaming(rank, ErrorKind::Timeout, message))
            }
        };
        Voter { ballot: sketch.ballot, standing, has_heard: self.parent.member(rank).is_some() }
    }
}
