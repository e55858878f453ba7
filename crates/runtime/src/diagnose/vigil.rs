//! What a rank does now and then while it waits.

use std::time::{Duration, Instant};

use tutti_plan::Rank;

use super::loss::fatal_loss;
use super::mismatch::differing_call;
use super::timeout::{Survey, unattended};
use super::wait::Wait;
use crate::error::Error;
use crate::roster::Roster;

/// The least time between two looks at other ranks' calls, for programs that do nothing but test.
const REST: Duration = Duration::from_millis(20);

/// One stretch of time in which nothing moves.
pub struct Vigil {
    pub since: Instant,
    looked: Option<Instant>,
    /// When the survey for the timeout began.
    surveyed: Option<Instant>,
    /// The last time at which the call is known to have moved, on any rank.
    moved: Instant,
}

impl Vigil {
    pub fn new(since: Instant) -> Self {
        Self { since, looked: None, surveyed: None, moved: since }
    }

    /// Publishes the wait, and says why it must end, if it must.
    pub fn look(&mut self, roster: Option<&Roster>, rank: Rank, wait: &Wait, timeout: Duration) -> Option<Error> {
        let now = Instant::now();
        let Some(roster) = roster else {
            return (wait.is_timed() && now - self.since >= timeout).then(|| unattended(rank, wait, timeout));
        };
        let loss = fatal_loss(roster, wait, now - self.since);
        if loss.is_none() && (!wait.is_timed() || self.looked.is_some_and(|looked| now - looked < REST)) {
            return None;
        }
        self.looked = Some(now);
        roster.board().track(wait.side).wait_for(&wait.awaited);
        roster.hub.own.arena.header().waited.mark();
        // A rank whose call differs may well have left since, but that is the lesser news.
        differing_call(roster, wait.side).or(loss).or_else(|| self.time(roster, wait, now, timeout))
    }

    fn time(&mut self, roster: &Roster, wait: &Wait, now: Instant, timeout: Duration) -> Option<Error> {
        // The survey starts early, so that answers from other hosts are in when time is up.
        let lead = (timeout / 2).min(Duration::from_secs(5));
        if now - self.moved < timeout - lead {
            self.surveyed = None;
            return None;
        }
        let survey = Survey::take(roster, wait, lead.max(Duration::from_millis(300)));
        if let Some(moved) = survey.last_move().and_then(|age| now.checked_sub(age)) {
            self.moved = self.moved.max(moved);
        }
        // After the whole job was suspended, the others need a moment too.
        let is_complete = now - *self.surveyed.get_or_insert(now) >= lead / 2;
        (is_complete && now - self.moved >= timeout).then(|| survey.verdict(timeout))
    }
}
