//! Bounds the small messages that have been sent to one peer and not received, and those that it has sent here.

use super::control::{self, ControlWord, Kind, MAX_CONTROL_MESSAGE_BYTES};
use crate::links::{LinkId, Links, is_inter_node};

/// What keeping a message costs beyond its bytes.
const OVERHEAD_BYTES: usize = 96;

#[derive(Default)]
pub struct Credit {
    limit: usize,
    /// Running totals, which wrap: what this rank has spent, and how much of that the peer has given back.
    spent: u32,
    regained: u32,
    /// What the copies of sends that are still with this rank will cost.
    reserved: usize,
    /// Running totals of the peer's credit: what this rank has given back, and how much of that an inter-node peer
    /// knows of.
    refunded: u32,
    reported: u32,
    /// The link has yet to take the last report whole.
    is_reporting: bool,
}

impl Credit {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Whether a message of `bytes` may go without a matching receive.
    pub fn covers(&self, bytes: usize) -> bool {
        bytes <= MAX_CONTROL_MESSAGE_BYTES && bytes + OVERHEAD_BYTES <= self.left()
    }

    /// Like [`Self::covers`], but also counts the credit that is reserved for earlier copied sends.
    pub fn covers_copy(&self, bytes: usize) -> bool {
        bytes <= MAX_CONTROL_MESSAGE_BYTES && self.reserved + bytes + OVERHEAD_BYTES <= self.left()
    }

    fn left(&self) -> usize {
        self.limit.saturating_sub(self.spent.wrapping_sub(self.regained) as usize)
    }

    pub fn spend(&mut self, bytes: usize) {
        self.spent = self.spent.wrapping_add((bytes + OVERHEAD_BYTES) as u32);
    }

    pub fn reserve(&mut self, bytes: usize) {
        self.reserved += bytes + OVERHEAD_BYTES;
    }

    pub fn release(&mut self, bytes: usize) {
        self.reserved -= bytes + OVERHEAD_BYTES;
    }

    pub fn has_copies(&self) -> bool {
        self.reserved > 0
    }

    /// Reads what a peer on this host has given back. One on another host says so in its control messages.
    pub fn refresh(&mut self, control_link: Option<LinkId>, links: &Links) {
        control_link.and_then(|link| links.intra_node.get(link)).inspect(|link| self.learn(link.refunded()));
    }

    /// Takes the peer's total, unless a later one is known.
    pub fn learn(&mut self, refunded: u32) {
        if self.spent.wrapping_sub(refunded) < self.spent.wrapping_sub(self.regained) {
            self.regained = refunded;
        }
    }

    /// What this rank has given back in all.
    pub fn refunded(&self) -> u32 {
        self.refunded
    }

    /// Gives the peer back the credit for a message of `bytes` that has been received.
    pub fn refund(&mut self, bytes: usize, control_link: Option<LinkId>, links: &mut Links) {
        self.refunded = self.refunded.wrapping_add((bytes + OVERHEAD_BYTES) as u32);
        match control_link {
            Some(link) if is_inter_node(link) => self.report(link, links),
            Some(link) => links.intra_node[link].refund(self.refunded),
            None => self.regained = self.refunded,
        }
    }

    /// Tells a peer on another host of its credit, once an eighth of it has been given back.
    #[inline]
    pub fn report(&mut self, link: LinkId, links: &mut Links) {
        let is_due = self.refunded.wrapping_sub(self.reported) as usize > self.limit / 8;
        if !(is_inter_node(link) && (is_due || self.is_reporting)) {
            return;
        }
        // The peer may have left, and its last messages must still be read. So a failure does not break the link.
        let has_room = |links: &mut Links| links.across(link, |net_link| Ok(net_link.has_room().unwrap_or(false)));
        if is_due && has_room(links) {
            self.reported = self.refunded;
            control::write_inter_node_words(link, ControlWord::bare(Kind::Refund), [0, self.refunded.into()], links);
        }
        self.is_reporting = !has_room(links);
    }
}
