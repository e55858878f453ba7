//! A rank's two kinds of mail, which share no link, credit or tag.

use tutti_plan::{MAX_LANES, Rank};
use tutti_sys::error::Result;
use tutti_transport::channel::PINNED_CHANNEL;

use super::Mail;
use crate::links::{LinkId, Links};
use crate::policy::Policy;
use crate::roster::Roster;

/// The channels of notes, after those of the lanes. The one after each carries accepted messages.
const NOTES: usize = MAX_LANES;
const RELAYED_NOTES: usize = PINNED_CHANNEL - 1;

pub struct Post {
    /// The program's messages.
    pub own: Mail,
    /// Those that carry a device engine's data. A receive always names its source.
    pub relayed: Mail,
}

impl Default for Post {
    fn default() -> Self {
        Self { own: Mail::new(NOTES), relayed: Mail::new(RELAYED_NOTES) }
    }
}

impl Post {
    /// Whether any peer's program may have written to this rank.
    pub fn has_come(roster: &Roster) -> bool {
        roster.shm.neighbours().any(|it| roster.shm.find_ring(it.rank, NOTES).is_some())
            || roster.reach.iter().any(|it| it.peers.inbox.has_news())
    }

    pub fn kind(&mut self, is_relayed: bool) -> &mut Mail {
        if is_relayed { &mut self.relayed } else { &mut self.own }
    }

    pub fn is_idle(&self) -> bool {
        self.own.is_idle() && self.relayed.is_idle()
    }

    /// The ranks with which relayed messages are under way.
    pub fn relayed_peers(&self) -> Vec<Rank> {
        self.relayed.pending().filter_map(|(it, _)| it.peer()).collect()
    }

    /// The links whose breaking does not fail the communicator: those of the program's messages, which fail alone, and
    /// those that are read only in case something comes.
    pub fn spared_links(&self) -> Vec<LinkId> {
        self.own.links().chain(self.relayed.unneeded_links()).collect()
    }

    /// Takes what has come and sends what can go. Says whether anything happened to the program's messages, and to
    /// relayed ones.
    pub fn poll(&mut self, policy: &Policy, links: &mut Links) -> Result<[bool; 2]> {
        self.own.meet_strangers(policy, links)?;
        Ok([self.own.poll(policy, links)?, self.relayed.poll(policy, links)?])
    }
}
