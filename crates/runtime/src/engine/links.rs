//! A communicator's links, through shared memory or over the network, each opened when first needed.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use tutti_kernels::{Destination, Source};
use tutti_plan::Rank;

use super::plans::append;
use crate::diagnose::Breakage;
use crate::error::{Context, Result};
use crate::roster::Roster;
use crate::shm::bell::wake_where;
use crate::{net, shm};

/// An index into [`Links::near`], or [`FAR`] more than an index into [`Links::far`].
pub type LinkId = usize;
const FAR: LinkId = 1 << 31;

/// How long a rank that leaves waits for its last messages to reach the other hosts.
pub const LINGER: Duration = Duration::from_millis(500);

#[inline(always)]
pub fn is_far(link: LinkId) -> bool {
    link >= FAR
}

/// The links, and the room that a transfer needs to list its operands without allocating.
pub struct Links {
    pub near: Vec<shm::link::Link>,
    far: Vec<net::link::Link>,
    ids: BTreeMap<(Rank, u8), u32>,
    pub sources: Vec<Source>,
    pub destinations: Vec<Destination>,
    /// Absent for a single rank, which has no links.
    pub roster: Option<Arc<Roster>>,
}

impl Links {
    pub fn new(roster: Option<Arc<Roster>>) -> Self {
        let (near, far, ids, sources, destinations) = Default::default();
        Self { near, far, ids, sources, destinations, roster }
    }

    /// The link with `peer` on `channel`.
    pub fn with(&mut self, peer: Rank, channel: usize) -> Result<LinkId> {
        let (key, roster) = ((peer, channel as u8), present(&self.roster));
        if let Some(&id) = self.ids.get(&key) {
            return Ok(id as usize);
        }
        let id = match roster.member(peer) {
            Some(member) => append(&mut self.near, shm::link::Link::open(roster, member, channel)?),
            None => FAR + append(&mut self.far, net::link::Link::open(roster, peer, channel)),
        };
        self.ids.insert(key, id as u32);
        Ok(id)
    }

    pub fn peer(&self, link: LinkId) -> Rank {
        self.near.get(link).map_or_else(|| self.far[link - FAR].peer, |link| link.peer)
    }

    /// A far link that is known to be connected.
    pub fn far(&mut self, link: LinkId) -> &mut net::link::Link {
        &mut self.far[link - FAR]
    }

    /// Does something on a far link, or gives the default while it is still connecting and once it is broken.
    pub fn across<T: Default>(&mut self, link: LinkId, act: impl FnOnce(&mut net::link::Link) -> io::Result<T>) -> T {
        let (roster, link) = (present(&self.roster), &mut self.far[link - FAR]);
        if link.breakage.is_some() {
            return T::default();
        }
        let done = link.is_connected(roster).and_then(|connected| if connected { act(link) } else { Ok(T::default()) });
        done.unwrap_or_else(|error| {
            link.breakage = Some(Breakage::new(link.peer, link.lost(roster, &error)));
            T::default()
        })
    }

    /// The first broken link, apart from those that nothing needs now.
    pub fn breakage(&mut self, spared: &[LinkId]) -> Option<Breakage> {
        let mut needed =
            (FAR..).zip(&mut self.far).filter(|(id, link)| link.breakage.is_some() && !spared.contains(id));
        needed.next()?.1.breakage.as_mut().map(Breakage::felt)
    }

    /// Whether a link can take another fragment, with fewer than `depth` in flight if it is near.
    #[inline(always)]
    pub fn has_room(&mut self, link: LinkId, depth: usize) -> bool {
        match self.near.get_mut(link) {
            Some(link) => link.has_room(depth),
            None => self.across(link, net::link::Link::flush),
        }
    }

    /// Where the unread bytes that have come on a link start.
    #[inline(always)]
    pub fn data(&self, link: LinkId) -> *const u8 {
        self.near.get(link).map_or_else(|| self.far[link - FAR].staged().as_ptr(), |link| link.fragment().data)
    }

    /// Marks the first `bytes` of those as read.
    #[inline(always)]
    pub fn consume(&mut self, link: LinkId, bytes: usize) {
        match self.near.get_mut(link) {
            Some(link) => link.consume(bytes),
            None => self.far(link).consume(bytes),
        }
    }

    /// Wakes the peers that sleep. It must follow any movement before this rank stops driving or waits for long.
    #[inline(always)]
    pub fn wake_peers(&self) {
        wake_where(self.near.iter().map(shm::link::Link::sleeper));
    }

    /// Forgets which sockets would have blocked, so that the next poll finds those that still matter.
    pub fn forget_blocked(&mut self) {
        self.far.iter_mut().for_each(|link| link.stream.blocked = EventFlags::empty());
    }

    /// Has the bell rung when any socket that would have blocked no longer would.
    pub fn watch_blocked(&self) -> Result<()> {
        if self
            .roster
            .iter()
            .flat_map(|roster| &roster.reach)
            .any(|reach| reach.network.listeners.switchboard.is_jammed())
        {
            return Err(rustix::io::Errno::MFILE).to("accept a connection from another host");
        }
        let mut awaited = self.far.iter().flat_map(|link| link.stream.awaited());
        awaited
            .try_for_each(|(socket, events)| present(&self.roster).hub.control.ring_when(socket, events))
            .to("watch a socket")
    }

    /// Waits until what was sent has reached the other hosts, or until `deadline`.
    pub fn linger(&self, deadline: Instant) {
        self.far.iter().for_each(|link| link.stream.linger(deadline));
    }

    /// Ends the far links, so that their peers wait no longer.
    pub fn hang_up(&mut self) {
        self.far.drain(..).for_each(|link| link.stream.close());
        self.roster.iter().flat_map(|roster| &roster.reach).for_each(|reach| reach.close());
    }
}

/// The roster of a communicator that is known to have links.
#[inline(always)]
pub fn present(roster: &Option<Arc<Roster>>) -> &Roster {
    roster.as_deref().expect("a single rank has no links")
}
