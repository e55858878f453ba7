//! A rank's two matching contexts, which share no link, credit or tag.

use tutti_plan::{MAX_LANES, Rank};
use tutti_sys::error::Result;
use tutti_transport::channel::PINNED_CHANNEL;

use super::MatchingContext;
use crate::group::Group;
use crate::links::{LinkId, Links};
use crate::policy::Policy;

/// The channels of control messages, after those of the lanes. The one after each carries accepted messages.
const CONTROL_CHANNEL: usize = MAX_LANES;
const PROXIED_CONTROL_CHANNEL: usize = PINNED_CHANNEL - 1;

pub struct MatchingContexts {
    /// The program's messages.
    pub own: MatchingContext,
    /// Those that carry a device engine's data. A receive always names its source.
    pub proxied: MatchingContext,
}

impl Default for MatchingContexts {
    fn default() -> Self {
        Self { own: MatchingContext::new(CONTROL_CHANNEL), proxied: MatchingContext::new(PROXIED_CONTROL_CHANNEL) }
    }
}

impl MatchingContexts {
    /// Whether any peer's program may have written to this rank.
    pub fn has_come(group: &Group) -> bool {
        group.shm.neighbours().any(|it| group.shm.find_ring(it.rank, CONTROL_CHANNEL).is_some())
            || group.remote.iter().any(|it| it.peers.accepted.has_news())
    }

    pub fn kind(&mut self, is_proxied: bool) -> &mut MatchingContext {
        if is_proxied { &mut self.proxied } else { &mut self.own }
    }

    pub fn is_idle(&self) -> bool {
        self.own.is_idle() && self.proxied.is_idle()
    }

    /// The ranks with which the GPU proxy's messages are under way.
    pub fn proxied_peers(&self) -> Vec<Rank> {
        self.proxied.pending().filter_map(|(it, _)| it.peer()).collect()
    }

    /// The links whose breaking does not fail the communicator: those of the program's messages, which fail alone, and
    /// those that are read only in case something comes.
    pub fn spared_links(&self) -> Vec<LinkId> {
        self.own.links().chain(self.proxied.unneeded_links()).collect()
    }

    /// Takes what has come and sends what can go. Says whether anything happened to the program's messages, and to the
    /// GPU proxy's.
    pub fn poll(&mut self, policy: &Policy, links: &mut Links) -> Result<[bool; 2]> {
        self.own.meet_strangers(policy, links)?;
        Ok([self.own.poll(policy, links)?, self.proxied.poll(policy, links)?])
    }
}
