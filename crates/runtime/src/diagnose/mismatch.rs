//! Calls that differ between ranks.

use tutti_plan::Rank;
use tutti_sys::error::{Error, ErrorKind};
use tutti_transport::shm::member::Member;

use crate::health::board::HasBoard;
use crate::health::sketch::{Sketch, Trail};
use crate::health::track::Side;
use crate::roster::Roster;
use crate::signature::Signature;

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
    let near = |it: &Member| differing(&own, roster.rank, it.rank, |at| it.board().track(side).call(at));
    let far = |(peer, sketch): (Rank, Sketch)| differing(&own, roster.rank, peer, |at| sketch.trail(side).call(at));
    roster.shm.neighbours().find_map(near).or_else(|| roster.far_sketches().find_map(far))
}

/// The error for a message from `peer` that is not the `count` elements that this call expects. One from another host
/// says in which call it was `sent`.
#[cold]
pub fn stray_message(roster: &Roster, peer: Rank, count: usize, sent: Option<(u64, Signature)>) -> Error {
    let (rank, own) = (roster.rank, Trail::of(roster.board().track(Side::Host)));
    let by_message =
        || differing(&own, rank, peer, |at| sent.filter(|&(sequence, _)| sequence == at).map(|(_, it)| it));
    differing_call(roster, Side::Host).or_else(by_message).unwrap_or_else(|| {
        let (call, theirs) = (own.last_call(), sent.filter(|&(sequence, _)| sequence != own.begun));
        let got = theirs.map_or("another message".into(), |(at, call)| format!("a message of {call}, number {at}"));
        let message = format!(
            "rank {rank} expected {count} elements from rank {peer} in {call}, but got {got}: \
             their calls or counts differ, here or earlier"
        );
        Error::blaming(peer, ErrorKind::Mismatch, message)
    })
}
