//! Works out why a wait cannot end, and whose fault that is, from the boards of the ranks on this host.
//!
//! Of a rank on another host only its links tell.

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
    if let Some((sequence, _)) = wait.collective {
        // A rank that went after it had done its part is no fault.
        let missed = || roster.neighbours().find(|member| is_lost(member) && !member.board().has_finished(sequence));
        let fault =
            roster.neighbours().find_map(|member| differing_call(roster, member)).or_else(|| missed().map(lost));
        if fault.is_some() {
            return fault;
        }
    }
    let culprit = |message: &Awaited| match message.peer() {
        Some(peer) => roster.member(peer).filter(|member| is_lost(member)),
        None => {
            let broken = |member: &Member| {
                member.board().has_failed() || (member.is_out() && !member.board().has_left(member.id))
            };
            let deserted = roster.reach.is_none() && roster.neighbours().all(is_lost);
            roster.neighbours().find(|member| deserted || broken(member))
        }
    };
    wait.messages.iter().find_map(culprit).map(lost)
}

/// The earliest remembered collective on which this rank and `member` disagree.
fn differing_call(roster: &Roster, member: &Member) -> Option<Error> {
    let (ours, theirs, rank, peer) = (roster.board(), member.board(), roster.rank, member.rank);
    Board::recent(ours.begun()).find_map(|sequence| {
        let (own, other) = (ours.call(sequence)?, theirs.call(sequence)?);
        let message = || {
            format!("collective number {sequence} differs: rank {rank} called {own}, but rank {peer} called {other}")
        };
        (own != other).then(|| Error::blaming(peer, ErrorKind::Mismatch, message()))
    })
}

/// The error for a message from `peer` that is not the `count` elements that this call expects.
#[cold]
pub fn stray_message(roster: &Roster, peer: Rank, count: usize) -> Error {
    roster.member(peer).and_then(|member| differing_call(roster, member)).unwrap_or_else(|| {
        let (rank, call) = (roster.rank, last_call(roster.board()));
        let message = format!(
            "rank {rank} expected {count} elements from rank {peer} in {call}, but got another message: \
             their calls or counts differ, here or earlier"
        );
        Error::blaming(peer, ErrorKind::Mismatch, message)
    })
}

/// The error for needing `member`, which has failed, left or died.
#[cold]
pub fn lost(member: &Member) -> Error {
    let peer = member.rank;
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
    let (member, deadline) = (roster.lender(peer), Instant::now() + Duration::from_millis(500));
    while !is_lost(member) && error.raw_os_error() != Some(libc::EPERM) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
    if is_lost(member) {
        return lost(member);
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
                roster.members.iter().filter(|it| it.board().begun() < *sequence).map(|it| it.rank).collect();
            let verb = if late.is_empty() { "go on with" } else { "reach" };
            if late.is_empty() {
                late.extend(peers.iter().copied().collect::<std::collections::BTreeSet<_>>());
            }
            let named = |&peer: &Rank| match roster.member(peer) {
                Some(member) => format!("rank {peer} (its last collective: {})", last_call(member.board())),
                None => format!("rank {peer} (at {})", roster.reach().address(peer, 0)),
            };
            (late.first().copied(), format!("{} to {verb} {}", list(late.iter().map(named)), last_call(roster.board())))
        }
        _ => (wait.messages.iter().find_map(|it| it.peer()), list(wait.messages.iter().map(|it| it.describe()))),
    };
    let message = format!("timed out: rank {rank} waited {timeout:?} for {awaited}");
    Error::blaming(culprit.unwrap_or(rank), ErrorKind::Timeout, message)
}
