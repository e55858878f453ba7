//! Ranks that have died, failed or left.

use std::time::{Duration, Instant};

use tutti_plan::Rank;
use tutti_sys::clock::now;
use tutti_sys::error::{Error, ErrorKind};
use tutti_transport::shm::member::Member;

use super::wait::{LinkError, Wait};
use crate::group::Group;
use crate::health::awaited::Awaited;
use crate::health::call_log::Side;
use crate::health::snapshot::{ExitReason, StatusSnapshot};
use crate::health::status_block::HasStatusBlock;

/// How long a wait that may not need a lost rank still gets. With a tick, it is well under the promised second.
pub const GRACE: Duration = Duration::from_millis(400);

/// How long a peer whose link has broken may refuse connections before that is reported without proof of its end.
const REFUSING: Duration = Duration::from_secs(5);

/// Where several ranks are lost, the first of these is the likeliest to be the cause of the rest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Gravity {
    Failed,
    Died,
    /// A guess, which never outranks a fact.
    Silent,
    Aborted,
    /// No fault, until the rank is needed.
    Left,
}

/// A rank that makes no more calls.
struct Loss {
    rank: Rank,
    gravity: Gravity,
    snapshot: StatusSnapshot,
}

impl Loss {
    fn of(rank: Rank, snapshot: StatusSnapshot) -> Option<Self> {
        let gravity = match (&snapshot.cause, snapshot.exit_reason) {
            (Some(cause), _) if cause.kind == ErrorKind::Aborted => Gravity::Aborted,
            (Some(_), _) => Gravity::Failed,
            (None, exit_reason) if exit_reason? == ExitReason::Died => Gravity::Died,
            (None, Some(ExitReason::Silent)) => Gravity::Silent,
            (None, _) => Gravity::Left,
        };
        Some(Self { rank, gravity, snapshot })
    }

    /// Whether it had done its part in collective number `sequence`, if that is known.
    fn spares(&self, side: Side, sequence: u64) -> Option<bool> {
        Some(self.snapshot.log(side).finished >= sequence).filter(|&spares| spares || !self.snapshot.is_dated)
    }

    fn error(&self, side: Side) -> Error {
        let fate = match (&self.snapshot.cause, self.snapshot.exit_reason) {
            (Some(cause), _) if cause.kind == ErrorKind::Aborted => "aborted the communicator".into(),
            // It gave up because of somebody else, who is the one to name.
            (Some(cause), _) if cause.rank.is_some() => return cause.clone().into(),
            (Some(cause), _) => format!("failed: {}", cause.message),
            (None, exit_reason) => exit_reason.unwrap_or(ExitReason::Died).to_string(),
        };
        let rank = self.rank;
        let place = if side == Side::Device { " on a GPU" } else { "" };
        let call = if self.snapshot.is_dated {
            String::new()
        } else {
            format!(" (its last collective{place}: {})", self.snapshot.log(side).last_call())
        };
        Error::blaming(
            rank,
            if self.gravity == Gravity::Silent { ErrorKind::Timeout } else { ErrorKind::PeerLost },
            format!("rank {rank} {fate}{call}"),
        )
    }
}

fn is_lost(member: &Member) -> bool {
    member.status_block().presence.has_failed() || member.is_out()
}

/// All that are known, gravest first.
fn losses(group: &Group) -> Vec<Loss> {
    let intra_node =
        group.shm.neighbours().filter(|it| is_lost(it)).filter_map(|it| Loss::of(it.rank, StatusSnapshot::of(it)));
    let mut losses: Vec<_> =
        intra_node.chain(group.inter_node_snapshots().filter_map(|(rank, it)| Loss::of(rank, it))).collect();
    losses.sort_by_key(|loss| loss.gravity);
    // A rank that has given up on another may have had only a guess. If there is proof now, that comes first.
    let first_cause = losses.first().and_then(|loss| loss.snapshot.cause.as_ref());
    let blamed =
        first_cause.filter(|it| matches!(it.kind, ErrorKind::PeerLost | ErrorKind::Timeout)).and_then(|it| it.rank);
    if let Some(at) = losses.iter().position(|loss| Some(loss.rank) == blamed && loss.gravity == Gravity::Died) {
        losses[..=at].rotate_right(1);
    }
    losses
}

/// The ranks that are known to be lost at one moment.
pub struct Losses<'r> {
    group: &'r Group,
    all: Vec<Loss>,
}

impl<'r> Losses<'r> {
    pub fn known(group: &'r Group) -> Self {
        Self { group, all: losses(group) }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// The error for needing the rank of `fatal`. A graver loss is likely to be the cause of that one.
    fn cause(&self, fatal: &Loss, side: Side) -> Error {
        let first = &self.all[0];
        if first.gravity == fatal.gravity { fatal } else { first }.error(side)
    }

    /// The error for a broken link, once it is clear or nothing better will be learned.
    fn explain(&self, LinkError { peer, error, since }: &LinkError, side: Side) -> Option<Error> {
        let remote = self.group.remote();
        remote.ask(*peer);
        let due = since.map_or(u64::MAX, |since| since + GRACE.as_nanos() as u64);
        let is_due = error.kind() == ErrorKind::System || now() >= due;
        // Of a peer that has gone without a word, the reason may still be on its way.
        let explains = |loss: &&Loss| match loss.gravity {
            Gravity::Left => {
                loss.rank == *peer
                    && (!loss.snapshot.is_dated || (is_due && loss.snapshot.exit_reason == Some(ExitReason::Left)))
            }
            _ => true,
        };
        let explanation = (self.all.iter().find(explains))
            .filter(|it| error.kind() == ErrorKind::PeerLost || it.gravity == Gravity::Failed);
        if explanation.is_some() || !is_due || error.kind() != ErrorKind::PeerLost {
            return explanation.map(|loss| loss.error(side)).or_else(|| is_due.then(|| error.clone()));
        }
        // A link also ends when its peer gives up because of another rank. So it is blamed only on the peer's word.
        let (contact, snapshot) = remote.heard(*peer);
        let finding = if contact.answered >= due && snapshot.is_some_and(|it| !it.is_hanging_up) {
            "is alive, so the fault lies in the network".into()
        } else {
            remote.has_vanished(*peer, REFUSING).then(|| ExitReason::Vanished.to_string())?
        };
        Some(Error::blaming(*peer, ErrorKind::PeerLost, format!("{error}; rank {peer} {finding}")))
    }

    /// The loss that fails the communicator, for a `wait` in which nothing has moved for `stalled`. The program's
    /// messages have no part in this, since they fail alone.
    pub fn ending_wait(&self, wait: &Wait, stalled: Duration) -> Option<Error> {
        if let Some(link_error) = &wait.link_error {
            return self.explain(link_error, wait.side);
        }
        let steps = || wait.awaited.iter().filter(|it| matches!(it, Awaited::Step { .. })).filter_map(|it| it.peer());
        let has_steps = wait.collective.is_some() || steps().next().is_some();
        let is_fatal = |loss: &&Loss| {
            let spares = wait.collective.and_then(|sequence| loss.spares(wait.side, sequence));
            let is_awaited = wait.collective.is_none() && steps().any(|peer| peer == loss.rank);
            // What a rank on another host sent before it went may still be on its way; its link will tell.
            let is_needed = self.group.member(loss.rank).is_some() && (is_awaited || wait.proxied.contains(&loss.rank));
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
        link_error: Option<&LinkError>,
        missed_since: &mut Option<Instant>,
    ) -> Option<Error> {
        if let Some(link_error) = link_error {
            return self.explain(link_error, Side::Host);
        }
        let is_alone = self.all.len() + 1 == self.group.size as usize;
        let is_fatal = |loss: &&Loss| {
            let is_fault = loss.gravity != Gravity::Left;
            let is_needed = peer.map_or(is_fault || is_alone, |peer| peer == loss.rank);
            // What a rank on another host sent before it went may still be on its way.
            is_needed
                && (self.group.member(loss.rank).is_some()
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
pub fn standing_fault(group: &Group) -> Option<Error> {
    let losses = losses(group);
    let is_due = |loss: &Loss| {
        [Side::Host, Side::Device].into_iter().all(|side| {
            let call_log = group.status_block().call_log(side);
            let next = call_log.finished() + 1;
            let is_moving = || call_log.moved.age().is_some_and(|age| age < GRACE);
            call_log.begun() < next || !loss.spares(side, next).unwrap_or_else(is_moving)
        })
    };
    let cause = losses.first().filter(|_| losses.iter().any(|loss| loss.gravity != Gravity::Left && is_due(loss)))?;
    // In a job on GPUs, the last call on host memory is mostly one by which the GPU was attached.
    let host = group.status_block().call_log(Side::Host);
    let device = group.status_block().call_log(Side::Device);
    let uses_gpus = device.begun().max(cause.snapshot.log(Side::Device).begun) > 0;
    Some(cause.error(if uses_gpus && host.begun() == host.finished() { Side::Device } else { Side::Host }))
}

/// The error for needing `member`, if it has failed, left or died.
#[cold]
pub fn lost(member: &Member) -> Option<Error> {
    Some(Loss::of(member.rank, StatusSnapshot::of(member))?.error(Side::Host))
}
