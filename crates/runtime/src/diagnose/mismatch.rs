//! Calls that differ between ranks.

use tutti_plan::Rank;
use tutti_sys::error::{Error, ErrorKind};
use tutti_transport::shm::member::Member;

use crate::group::Group;
use crate::health::call_log::Side;
use crate::health::snapshot::{CallLogSnapshot, StatusSnapshot};
use crate::health::status_block::HasStatusBlock;
use crate::signature::Signature;

/// The error for the earliest remembered collective of this rank's that is not what `theirs` gives for its number.
fn differing(
    own: &CallLogSnapshot,
    rank: Rank,
    peer: Rank,
    theirs: impl Fn(u64) -> Option<Signature>,
) -> Option<Error> {
    own.calls.iter().find_map(|&(sequence, own)| {
        let other = theirs(sequence).filter(|&other| other != own)?;
        let message =
            format!("collective number {sequence} differs: rank {rank} called {own}, but rank {peer} called {other}");
        Some(Error::blaming(peer, ErrorKind::Mismatch, message))
    })
}

/// A collective on which this rank is known to disagree with another.
pub fn differing_call(group: &Group, side: Side) -> Option<Error> {
    let own = CallLogSnapshot::of(group.status_block().call_log(side));
    let intra_node = |it: &Member| differing(&own, group.rank, it.rank, |at| it.status_block().call_log(side).call(at));
    let inter_node =
        |(peer, snapshot): (Rank, StatusSnapshot)| differing(&own, group.rank, peer, |at| snapshot.log(side).call(at));
    group.shm.neighbours().find_map(intra_node).or_else(|| group.inter_node_snapshots().find_map(inter_node))
}

/// The error for a message from `peer` that is not what this call expects, which may be `count` elements. One from another host
/// says in which call it was `sent`.
#[cold]
pub fn stray_message(group: &Group, peer: Rank, count: Option<usize>, sent: Option<(u64, Signature)>) -> Error {
    let rank = group.rank;
    let own = CallLogSnapshot::of(group.status_block().call_log(Side::Host));
    let by_message =
        || differing(&own, rank, peer, |at| sent.filter(|&(sequence, _)| sequence == at).map(|(_, it)| it));
    differing_call(group, Side::Host).or_else(by_message).unwrap_or_else(|| {
        let call = own.last_call();
        let theirs = sent.filter(|&(sequence, _)| sequence != own.begun);
        let got = theirs.map_or("another message".into(), |(at, call)| format!("a message of {call}, number {at}"));
        let expected = count.map_or("data".into(), |count| format!("{count} elements"));
        let message = format!(
            "rank {rank} expected {expected} from rank {peer} in {call}, but got {got}: \
             their calls or counts differ, here or earlier"
        );
        Error::blaming(peer, ErrorKind::Mismatch, message)
    })
}
