//! A communicator's links, each opened when first needed.

use std::collections::BTreeMap;
use std::sync::Arc;

use tutti_kernels::{Destination, Source};
use tutti_plan::Rank;

use super::plans::append;
use crate::error::Result;
use crate::roster::Roster;
use crate::shm::bell::wake_where;
use crate::shm::link::Link;

/// An index into [`Links::open`].
pub type LinkId = usize;

/// The links, and the room that a transfer needs to list its operands without allocating.
pub struct Links {
    pub open: Vec<Link>,
    ids: BTreeMap<(Rank, u8), u32>,
    pub sources: Vec<Source>,
    pub destinations: Vec<Destination>,
    /// Absent for a single rank, which has no links.
    pub roster: Option<Arc<Roster>>,
}

impl Links {
    pub fn new(roster: Option<Arc<Roster>>) -> Self {
        Self { open: Vec::new(), ids: BTreeMap::new(), sources: Vec::new(), destinations: Vec::new(), roster }
    }

    /// The link with `peer` on `channel`.
    pub fn with(&mut self, peer: Rank, channel: usize) -> Result<LinkId> {
        let key = (peer, channel as u8);
        if let Some(&id) = self.ids.get(&key) {
            return Ok(id as usize);
        }
        let link = Link::open(present(&self.roster), peer, channel)?;
        self.ids.insert(key, self.open.len() as u32);
        Ok(append(&mut self.open, link))
    }

    /// Wakes the peers that sleep. It must follow any movement before this rank stops driving or waits for long.
    #[inline(always)]
    pub fn wake_peers(&self) {
        wake_where(self.open.iter().map(Link::sleeper));
    }
}

/// The roster of a communicator that is known to have links.
#[inline(always)]
pub fn present(roster: &Option<Arc<Roster>>) -> &Roster {
    roster.as_deref().expect("a single rank has no links")
}
