//! Fails the messages whose peer has died, failed or left. Messages with the other ranks go on.

use tutti_plan::Rank;
use tutti_sys::error::{Error, ErrorKind, Result};

use super::MatchingContext;
use crate::diagnose::Losses;
use crate::links::Links;

/// Messages that cannot be completed.
pub struct Doomed {
    /// Their peer, or nothing for the receives from any rank.
    peer: Option<Rank>,
    error: Error,
    /// A link has broken between two ranks that both live. Only the communicator's failure tells the peer.
    is_link_at_fault: bool,
}

impl MatchingContext {
    /// Finds the messages that cannot be completed. The caller must then take what the peers sent before they went, and
    /// only then call `fail`.
    pub fn doomed(&mut self, links: &mut Links) -> Vec<Doomed> {
        let Some(group) = links.group.clone().filter(|_| !self.is_idle()) else { return Vec::new() };
        let losses = Losses::known(&group);
        let mut doomed = Vec::new();
        if losses.is_empty() && !links.has_link_error() {
            return doomed;
        }
        let is_posted = |from: Option<usize>| self.posted.has_source(from);
        for peer in &mut self.peers {
            let needs_control_link = peer.needs_control_link() || is_posted(Some(peer.peer as usize));
            if !(needs_control_link || peer.has_streams()) {
                continue;
            }
            let needed = [peer.control_link.filter(|_| needs_control_link), peer.bulk.filter(|_| peer.has_streams())];
            let link_error = links.link_error(|link| needed.contains(&Some(link)));
            let error = losses.ending_messages(Some(peer.peer), link_error.as_ref(), &mut peer.missed_since);
            let is_link_at_fault = !losses.may_explain(peer.peer);
            doomed.extend(error.map(|error| Doomed { peer: Some(peer.peer), error, is_link_at_fault }));
        }
        if is_posted(None) {
            let error = losses.ending_messages(None, None, &mut self.missed_since);
            doomed.extend(error.map(|error| Doomed { peer: None, error, is_link_at_fault: false }));
        }
        doomed
    }

    /// Fails the messages that `doomed` has found. An error is for the whole communicator.
    pub fn fail(&mut self, Doomed { peer, error, is_link_at_fault }: Doomed, links: &Links) -> Result<()> {
        if let Some(peer) = peer.map(|peer| &mut self.peers[self.places[&peer]]) {
            // Only the end of the communicator makes a provider let go of a buffer.
            let is_with_provider = peer.has_streams() && links.may_hold_buffers(peer.peer);
            let is_own_fault = error.kind() == ErrorKind::System && error.rank().is_none();
            if is_with_provider || is_own_fault || is_link_at_fault {
                return Err(error);
            }
            peer.lose(&error);
        }
        self.posted.extract(|from| from == peer.map(|peer| peer as usize)).for_each(|done| done.fail(&error));
        self.first_loss.get_or_insert(error);
        Ok(())
    }
}
