//! What a communicator would do with a call, and by which links.

use tutti_plan::Rank;

use crate::choice::Choice;
use crate::roster::Roster;

/// How the engine runs a call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// What was chosen.
    pub choice: Choice,
    /// How many passes of the schedule the buffer takes.
    pub segments: usize,
    /// How many calls of this kind try the ways to copy, before the fastest is kept; none if the way is fixed.
    pub trial_calls: usize,
    /// The ranks with which this one exchanges anything, in order.
    pub peers: Vec<usize>,
}

/// What joins the hosts, as the `transports` setting spells it.
pub(crate) fn transport(roster: &Roster) -> &'static str {
    if roster.reach.as_ref().is_some_and(|reach| reach.network.fabric.is_some()) { "ofi" } else { "tcp" }
}

/// The link to `peer`: its transport, and then what else there is to say.
pub(crate) fn link(roster: &Roster, peer: Rank) -> (&'static str, String) {
    let Some(member) = roster.member(peer) else {
        let reach = roster.reach();
        if let Some(fabric) = &reach.network.fabric {
            return (transport(roster), format!("by the provider {}", fabric.name));
        }
        let addresses: Vec<_> = (0..reach.rails()).map(|rail| reach.address(peer, rail).to_string()).collect();
        return (transport(roster), format!("at {}", addresses.join(" and ")));
    };
    let detail = match &roster.single_copy_obstacle {
        _ if member.process.is_local() => "a thread of this process".into(),
        None => "with single copy".into(),
        Some(obstacle) => format!("without single copy, since {obstacle}"),
    };
    ("shm", detail)
}
