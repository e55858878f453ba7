//! Ranks that have died, failed or left.

use std::io;
use std::time::{Duration, Instant};

use tutti_plan::Rank;

use super::wait::{Awaited, Breakage, Wait};
use crate::error::{Error, ErrorKind};
use crate::roster::{Member, Roster};
use crate::shm::track::Side;
use crate::sketch::{Absence, Sketch};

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
    member.board().has_failed() || member.is_out()
}

/// All that are known, gravest first.
fn losses(roster: &Roster) -> Vec<Loss> {
    let near = roster.neighbours().filter(|it| is_lost(it)).filter_map(|it| Loss::of(it.rank, Sketch::of(it)));
    let mut losses: Vec<_> = near.chain(roster.far_sketches().filter_map(|(rank, it)| Loss::of(rank, it))).collect();
    losses.sort_by_key(|loss| loss.gravity);
    losses
}

/// The loss for which `wait`, in which nothing has moved for `stalled`, must end.
pub fn fatal_loss(roster: &Roster, wait: &Wait, stalled: Duration) -> Option<Error> {
    let losses = losses(roster);
    if let Some(Breakage { peer, error, since }) = &wait.breakage {
        let is_due = error.kind() == ErrorKind::System || since.is_some_and(|since| since.elapsed() >= GRACE);
        // Of a peer that has gone without a word, the reason may still be on its way.
        let explains = |loss: &&Loss| match loss.gravity {
            Gravity::Left => {
                loss.rank == *peer && (!loss.sketch.is_dated || (is_due && loss.sketch.absence == Some(Absence::Left)))
            }
            _ => true,
        };
        let explanation = losses
            .iter()
            .find(explains)
            .filter(|it| error.kind() == ErrorKind::PeerLost || it.gravity == Gravity::Failed);
        return explanation.map(|loss| loss.error(wait.side)).or_else(|| is_due.then(|| error.clone()));
    }
    let is_fatal = |loss: &Loss| {
        let is_fault = loss.gravity != Gravity::Left;
        let spares = wait.collective.and_then(|sequence| loss.spares(wait.side, sequence));
        let needs = |awaited: &Awaited| match awaited {
            Awaited::Step { .. } if wait.collective.is_some() => false,
            Awaited::Receive { from: None, .. } => is_fault || losses.len() + 1 == roster.size as usize,
            _ => awaited.peer() == Some(loss.rank),
        };
        // What a rank on another host sent before it went may still be on its way; its link will tell.
        let is_needed =
            roster.member(loss.rank).is_some() && (wait.awaited.iter().any(needs) || wait.relayed.contains(&loss.rank));
        spares == Some(false) || is_needed || (is_fault && spares.is_none() && wait.is_timed() && stalled >= GRACE)
    };
    let fatal = losses.iter().find(|loss| is_fatal(loss))?;
    Some(losses.iter().find(|loss| loss.gravity < fatal.gravity).unwrap_or(fatal).error(wait.side))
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

/// The error for a failed read of `peer`'s memory through the kernel.
#[cold]
pub fn unreadable(roster: &Roster, peer: Rank, error: &io::Error) -> Error {
    // A dying process loses its memory a little before its descriptors close.
    let (member, deadline) = (roster.lender(peer), Instant::now() + Duration::from_millis(500));
    while !is_lost(member) && error.raw_os_error() != Some(libc::EPERM) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
    lost(member).unwrap_or_else(|| {
        let rank = roster.rank;
        let message = format!(
            "rank {rank} cannot read the buffer of rank {peer}: {error}; if the buffer is valid, set `single_copy` to false"
        );
        Error::blaming(peer, ErrorKind::System, message)
    })
}
