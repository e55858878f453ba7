//! Calls that differ between ranks.

use tutti_plan::Rank;

use crate::error::{Error, ErrorKind};
use crate::roster::Roster;
use crate::shm::track::Side;
use crate::signature::Signature;
use crate::sketch::Trail;

/// The error for the earliest remembered collective of this rank's that is not what `theirs` gives for its number.
fn differing(own: &Trail, rank: Rank, peer: Rank, theirs: impl Fn(u64) -> Option<Signature>) -> Option<Error> {
    own.calls.iter().find_map(|&(sequence, own)| {
        let other = theirs(sequence).filter(|&other| other != own)?;
        let message =
            format!("collective number {sequence} differs: rank {rank} called {own}, but rank {peer} called {other}");
        Some(Error::blaming(peer, ErrorKind::Mismatch, message))
    })
}

/// A collective on which this rank is known to disagree with another.
pub fn differing_call(roster: &Roster, side: Side) -> Option<Error> {
    let own = Trail::of(roster.board().track(side));
    roster.neighbours().find_map(|it| differing(&own, roster.rank, it.rank, |at| it.board().track(side).call(at)))
}

/// The error for a message from `peer` that is not the `count` elements that this call expects.
#[cold]
pub fn stray_message(roster: &Roster, peer: Rank, count: usize) -> Error {
    differing_call(roster, Side::Host).unwrap_or_else(|| {
        let (rank, call) = (roster.rank, Trail::of(roster.board().track(Side::Host)).last_call());
        let message = format!(
            "rank {rank} expected {count} elements from rank {peer} in {call}, but got another message: \
             their calls or counts differ, here or earlier"
        );
        Error::blaming(peer, ErrorKind::Mismatch, message)
    })
}
