//! Works out from the ranks' boards why a wait cannot end, and whose fault that is.

use std::io;
use std::time::{Duration, Instant};

use tutti_plan::Rank;

use crate::error::{Error, ErrorKind, list};
use crate::roster::{Member, Roster};
use crate::shm::board::Board;

/// What a rank is waiting for.
pub struct Wait {
    /// The number of its collective, and the peers with which that has transfers under way.
    pub collective: Option<(u64, Vec<Rank>)>,
    pub messages: Vec<Awaited>,
}

/// A send or receive that is not complete.
#[derive(Clone, Copy)]
pub enum Awaited {
    Send { to: Rank, tag: u32 },
    Receive { from: Option<Rank>, tag: Option<u32> },
}

impl Awaited {
    fn peer(self) -> Option<Rank> {
        match self {
            Self::Send { to, .. } => Some(to),
            Self::Receive { from, .. } => from,
        }
    }

    fn describe(self) -> String {
        let peer = self.peer().map_or("any rank".into(), |peer| format!("rank {peer}"));
        match self {
            Self::Send { tag, .. } => format!("{peer} to receive a message with tag {tag}"),
            Self::Receive { tag: Some(tag), .. } => format!("{peer} to send a message with tag {tag}"),
            Self::Receive { tag: None, .. } => format!("{peer} to send a message"),
        }
    }
}

fn is_lost(member: &Member) -> bool {
    member.board().has_failed() || member.is_out()
}

/// The reason why `wait` can never end, if there is one.
pub fn fault(roster: &Roster, wait: &Wait) -> Option<Error> {
    let others = || roster.ranked().filter(|&(rank, _)| rank != roster.rank);
    if let Some((sequence, _)) = wait.collective {
        // A rank that went after it had done its part is no fault.
        let missed = || others().find(|(_, member)| is_lost(member) && !member.board().has_finished(sequence));
        let fault =
            others().find_map(|(rank, _)| differing_call(roster, rank)).or_else(|| Some(lost(roster, missed()?.0)));
        if fault.is_some() {
            return fault;
        }
    }
    let culprit = |message: &Awaited| match message.peer() {
        Some(peer) => Some(peer).filter(|&peer| is_lost(&roster.members[peer as usize])),
        None => {
            let broken = |member: &Member| {
                member.board().has_failed() || (member.is_out() && !member.board().has_left(member.id))
            };
            let deserted = others().all(|(_, member)| is_lost(member));
            others().find(|(_, member)| deserted || broken(member)).map(|(rank, _)| rank)
        }
    };
    wait.messages.iter().find_map(culprit).map(|rank| lost(roster, rank))
}

/// The earliest remembered collective on which this rank and `peer` disagree.
fn differing_call(roster: &Roster, peer: Rank) -> Option<Error> {
    let (ours, theirs) = (roster.board(), roster.members[peer as usize].board());
    Board::recent(ours.begun()).find_map(|sequence| {
        let (own, other, rank) = (ours.call(sequence)?, theirs.call(sequence)?, roster.rank);
        let message = || {
            format!("collective number {sequence} differs: rank {rank} called {own}, but rank {peer} called {other}")
        };
        (own != other).then(|| Error::blaming(peer, ErrorKind::Mismatch, message()))
    })
}

/// The error for a message from `peer` that is not the `count` elements that this call expects.
#[cold]
pub fn stray_message(roster: &Roster, peer: Rank, count: usize) -> Error {
    differing_call(roster, peer).unwrap_or_else(|| {
        let (rank, call) = (roster.rank, last_call(roster.board()));
        let message = format!(
            "rank {rank} expected {count} elements from rank {peer} in {call}, but got another message: \
             their counts differ, or one of their earlier calls did"
        );
        Error::blaming(peer, ErrorKind::Mismatch, message)
    })
}

/// The error for needing `peer`, which has failed, left or died.
#[cold]
pub fn lost(roster: &Roster, peer: Rank) -> Error {
    let member = &roster.members[peer as usize];
    let fate = match member.cause() {
        // It gave up because of somebody else, who is the one to name.
        Some(cause) if cause.rank.is_some() && cause.kind != ErrorKind::Aborted => return cause.into(),
        Some(cause) if cause.kind != ErrorKind::Aborted => format!("failed: {}", cause.message),
        _ if member.board().has_failed() => "aborted the communicator".into(),
        _ if member.board().has_left(member.id) => "has left the communicator, but is still needed".into(),
        _ => "has died".into(),
    };
    Error::blaming(
        peer,
        ErrorKind::PeerLost,
        format!("rank {peer} {fate} (its last collective: {})", last_call(member.board())),
    )
}

/// The error for a failed read of `peer`'s memory through the kernel.
#[cold]
pub fn unreadable(roster: &Roster, peer: Rank, error: &io::Error) -> Error {
    // A dying process loses its memory a little before its descriptors close.
    let (member, deadline) = (&roster.members[peer as usize], Instant::now() + Duration::from_millis(500));
    while !is_lost(member) && error.raw_os_error() != Some(libc::EPERM) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
    if is_lost(member) {
        return lost(roster, peer);
    }
    let rank = roster.rank;
    let message = format!(
        "rank {rank} cannot read the buffer of rank {peer}: {error}; if the buffer is valid, set `single_copy` to false"
    );
    Error::blaming(peer, ErrorKind::System, message)
}

fn last_call(board: &Board) -> String {
    let sequence = board.begun();
    board.call(sequence).map_or("none".into(), |call| format!("{call}, number {sequence}"))
}

/// The error for a wait in which nothing has moved for `timeout`.
#[cold]
pub fn timeout(roster: Option<&Roster>, rank: Rank, wait: &Wait, timeout: Duration) -> Error {
    let (culprit, awaited) = match (roster, &wait.collective) {
        (Some(roster), Some((sequence, peers))) => {
            let mut late: Vec<_> =
                roster.ranked().filter(|(_, it)| it.board().begun() < *sequence).map(|(rank, _)| rank).collect();
            let verb = if late.is_empty() { "go on with" } else { "reach" };
            if late.is_empty() {
                late.extend(peers.iter().copied().collect::<std::collections::BTreeSet<_>>());
            }
            let named = |&peer: &Rank| {
                format!("rank {peer} (its last collective: {})", last_call(roster.members[peer as usize].board()))
            };
            (late.first().copied(), format!("{} to {verb} {}", list(late.iter().map(named)), last_call(roster.board())))
        }
        _ => (wait.messages.iter().find_map(|it| it.peer()), list(wait.messages.iter().map(|it| it.describe()))),
    };
    let message = format!("timed out: rank {rank} waited {timeout:?} for {awaited}");
    Error::blaming(culprit.unwrap_or(rank), ErrorKind::Timeout, message)
}
