//! What a communicator would do with a call, and by which links.

use tutti_plan::Rank;
use tutti_settings::{Links, Settings};
use tutti_transport::ofi::choice;

use crate::group::Group;
use tutti_plan::Choice;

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

/// What joins the hosts, if there are several.
pub(crate) fn network(group: Option<&Group>) -> Links {
    let fabric = group.and_then(|group| group.remote.as_ref()?.peers.fabric_name());
    fabric.map_or(Links::of("tcp"), Links::of_fabric)
}

/// What would join hosts like this one. A provider that the settings name need not be installed here.
pub fn expected_network(settings: &Settings) -> Links {
    let named = settings.ofi_provider.clone().filter(|_| choice::is_forced(settings));
    match named.or_else(|| Some(choice::provider(settings).ok()?.first()?.provider.clone())) {
        Some(provider) => Links::of_fabric(&provider),
        None => Links::of(if choice::is_forced(settings) { "ofi" } else { "tcp" }),
    }
}

/// The link to `peer`: its transport, and then what else there is to say.
pub(crate) fn link(group: &Group, peer: Rank) -> (&'static str, String) {
    let Some(member) = group.member(peer) else {
        let peers = &group.remote().peers;
        if let Some(fabric) = peers.fabric_name() {
            return ("ofi", format!("by the provider {fabric}"));
        }
        let addresses: Vec<_> = (0..peers.rails()).map(|rail| peers.address(peer, rail).to_string()).collect();
        return ("tcp", format!("at {}", addresses.join(" and ")));
    };
    let detail = match &group.origin.single_copy_obstacle {
        _ if member.process.is_local() => "a thread of this process".into(),
        None => "with single copy".into(),
        Some(obstacle) => format!("without single copy, since {obstacle}"),
    };
    ("shm", detail)
}
