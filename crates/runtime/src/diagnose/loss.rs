//! Ranks that have died, failed or left.

use std::time::{Duration, Instant};

use tutti_plan::Rank;
use tutti_sys::error::{Error, ErrorKind};
use tutti_transport::shm::member::Member;

use super::wait::{Breakage, Wait};
use crate::health::awaited::Awaited;
use crate::health::board::HasBoard;
use crate::health::sketch::{Absence, Sketch};
use crate::health::track::Side;
use crate::roster::Roster;

/// How long a wait that may not need a lost rank still gets. With a tick, it is well under the promised second.
pub const GRACE: Duration = Duration::from_millis(400);

/// Where several ranks are lost, the first of these is the likeliest to be the cause of the rest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Gravity {
    Failed,
    Died,
    Aborted,
    /// No fault, until the rank is needed.
    Left,
}

/// A rank that makes no more calls.
struct Loss {
    rank: Rank,
    gravity: Gravity,
    sketch: Sketch,
}

impl Loss {
    fn of(rank: Rank, sketch: Sketch) -> Option<Self> {
        let gravity = match (&sketch.cause, sketch.absence) {
            (Some(cause), _) if cause.kind == ErrorKind::Aborted => Gravity::Aborted,
            (Some(_), _) => Gravity::Failed,
            (None, absence) if matches!(absence?, Absence::Died | Absence::Silent) => Gravity::Died,
            (None, _) => Gravity::Left,
        };
        Some(Self { rank, gravity, sketch })
    }

    /// Whether it had done its part in collective number `sequence`, if that is known.
    fn spares(&self, side: Side, sequence: u64) -> Option<bool> {
        Some(self.sketch.trail(side).finished >= sequence).filter(|&spares| spares || !self.sketch.is_dated)
    }

    fn error(&self, side: Side) -> Error {
        let fate = match (&self.sketch.cause, self.sketch.absence) {
            (Some(cause), _) if cause.kind == ErrorKind::Aborted => "aborted the communicator".into(),
            // It gave up because of somebody else, who is the one to name.
            (Some(cause), _) if cause.rank.is_some() => return cause.clone().into(),
            (Some(cause), _) => format!("failed: {}", cause.message),
            (None, absence) => absence.unwrap_or(Absence::Died).to_string(),
        };
        let (rank, Sketch { cause, absence, is_dated, .. }) = (self.rank, &self.sketch);
        let is_silent = cause.is_none() && *absence == Some(Absence::Silent);
        let place = if side == Side::Device { " on a GPU" } else { "" };
        let call = if *is_dated {
            String::new()
        } else {
            format!(" (its last collective{place}: {})", self.sketch.trail(side).last_call())
        };
        Error::blaming(
            rank,
            if is_silent { ErrorKind::Timeout } else { ErrorKind::PeerLost },
            format!("rank {rank} {fate}{call}"),
        )
    }
}

fn is_lost(member: &Member) -> bool {
    member.board().presence.has_failed() || member.is_out()
}

/// All that are known, gravest first.
fn losses(roster: &Roster) -> Vec<Loss> {
    let near = roster.shm.neighbours().filter(|it| is_lost(it)).filter_map(|it| Loss::of(it.rank, Sketch::of(it)));
    let mut losses: Vec<_> = near.chain(roster.far_sketches().filter_map(|(rank, it)| Loss::of(rank, it))).collect();
    losses.sort_by_key(|loss| loss.gravity);
    losses
}

/// The ranks that are known to be lost at one moment.
pub struct Losses<'r> {
    roster: &'r Roster,
    all: Vec<Loss>,
}

impl<'r> Losses<'r> {
    pub fn known(roster: &'r Roster) -> Self {
        Self { roster, all: losses(roster) }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// The error for needing the rank of `fatal`. A graver loss is likely to be the cause of that one.
    fn cause(&self, fatal: &Loss, side: Side) -> Error {
        self.all.iter().find(|loss| loss.gravity < fatal.gravity).unwrap_or(fatal).error(side)
    }

    /// The error for a broken link, once it is clear or nothing better will be learned.
    fn explain(&self, Breakage { peer, error, since }: &Breakage, side: Side) -> Option<Error> {
        self.roster.reach().ask(*peer, 0);
        let is_due = error.kind() == ErrorKind::System || since.is_some_and(|since| since.elapsed() >= GRACE);
        // Of a peer that has gone without a word, the reason may still be on its way.
        let explains = |loss: &&Loss| match loss.gravity {
            Gravity::Left => {
                loss.rank == *peer && (!loss.sketch.is_dated || (is_due && loss.sketch.absence == Some(Absence::Left)))
            }
            _ => true,
        };
        let explanation = (self.all.iter().find(explains))
            .filter(|it| error.kind() == ErrorKind::PeerLost || it.gravity == Gravity::Failed);
        explanation.map(|loss| loss.error(side)).or_else(|| is_due.then(|| error.clone()))
    }

    /// The loss that fails the communicator, for a `wait` in which nothing has moved for `stalled`. The program's
    /// messages have no part in this, since they fail alone.
    pub fn ending_wait(&self, wait: &Wait, stalled: Duration) -> Option<Error> {
        if let Some(breakage) = &wait.breakage {
            return self.explain(breakage, wait.side);
        }
        let steps = || wait.awaited.iter().filter(|it| matches!(it, Awaited::Step { .. })).filter_map(|it| it.peer());
        let has_steps = wait.collective.is_some() || steps().next().is_some();
        let is_fatal = |loss: &&Loss| {
            let spares = wait.collective.and_then(|sequence| loss.spares(wait.side, sequence));
            let is_awaited = wait.collective.is_none() && steps().any(|peer| peer == loss.rank);
            // What a rank on another host sent before it went may still be on its way; its link will tell.
            let is_needed =
                self.roster.member(loss.rank).is_some() && (is_awaited || wait.relayed.contains(&loss.rank));
            let is_overdue = loss.gravity != Gravity::Left && spares.is_none() && has_steps && stalled >= GRACE;
            spares == Some(false) || is_needed || is_overdue
        };
        Some(self.cause(self.all.iter().find(is_fatal)?, wait.side))
    }

    /// The loss that fails the messages with `peer`, or else the receives from any rank. `missed_since` is for the
    /// caller to keep, and to clear when anything moves.
    pub fn ending_messages(
        &self,
        peer: Option<Rank>,
        breakage: Option<&Breakage>,
        missed_since: &mut Option<Instant>,
    ) -> Option<Error> {
        if let Some(breakage) = breakage {
            return self.explain(breakage, Side::Host);
        }
        let is_alone = self.all.len() + 1 == self.roster.size as usize;
        let is_fatal = |loss: &&Loss| {
            let is_fault = loss.gravity != Gravity::Left;
            let is_needed = peer.map_or(is_fault || is_alone, |peer| peer == loss.rank);
            // What a rank on another host sent before it went may still be on its way.
            is_needed
                && (self.roster.member(loss.rank).is_some()
                    || (is_fault && missed_since.get_or_insert_with(Instant::now).elapsed() >= GRACE))
        };
        Some(self.cause(self.all.iter().find(is_fatal)?, Side::Host))
    }

    /// Whether a loss may be why a link to `peer` has broken.
    pub fn may_explain(&self, peer: Rank) -> bool {
        self.all.iter().any(|loss| loss.rank == peer || loss.gravity != Gravity::Left)
    }

    /// The error for a send to `peer`, if that has died or failed.
    pub fn fault_of(&self, peer: Rank) -> Option<Error> {
        let loss = self.all.iter().find(|loss| loss.rank == peer && loss.gravity != Gravity::Left)?;
        Some(self.cause(loss, Side::Host))
    }
}

/// The fault that dooms the communicator, for a rank that is not waiting. A collective under way that the lost rank
/// had done its part in is let finish first.
pub fn standing_fault(roster: &Roster) -> Option<Error> {
    let losses = losses(roster);
    let is_due = |loss: &Loss| {
        [Side::Host, Side::Device].into_iter().all(|side| {
            let track = roster.board().track(side);
            let next = track.finished() + 1;
            let is_moving = || track.moved.age().is_some_and(|age| age < GRACE);
            track.begun() < next || !loss.spares(side, next).unwrap_or_else(is_moving)
        })
    };
    let cause = losses.first().filter(|_| losses.iter().any(|loss| loss.gravity != Gravity::Left && is_due(loss)))?;
    // In a job on GPUs, the last call on host memory is mostly one by which the GPU was attached.
    let (host, device) = (roster.board().track(Side::Host), roster.board().track(Side::Device));
    let uses_gpus = device.begun().max(cause.sketch.trail(Side::Device).begun) > 0;
    Some(cause.error(if uses_gpus && host.begun() == host.finished() { Side::Device } else { Side::Host }))
}

/// The error for needing `member`, if it has failed, left or died.
#[cold]
pub fn lost(member: &Member) -> Option<Error> {
    Some(Loss::of(member.rank, Sketch::of(member))?.error(Side::Host))
}
