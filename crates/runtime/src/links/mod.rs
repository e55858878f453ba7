//! A communicator's links, through shared memory or over the network, each opened when first needed.

mod far;

use std::io;
use std::sync::Arc;

use tutti_plan::Rank;
use tutti_reduce::{Destination, Source};
use tutti_sys::error::{Context, Result};
use tutti_transport::net_link::Carrier;
use tutti_transport::peers::Peers;
use tutti_transport::shm;
use tutti_transport::shm::bell::wake_where;

use crate::diagnose::Breakage;
use crate::roster::Roster;

/// An index into [`Links::near`], or [`FAR`] more than an index into [`Links::far`].
pub type LinkId = usize;
const FAR: LinkId = 1 << 31;

#[inline(always)]
pub fn is_far(link: LinkId) -> bool {
    link >= FAR
}

/// The links, and the room that a transfer needs to list its operands without allocating.
pub struct Links {
    pub near: Vec<shm::link::Link>,
    far: Vec<far::Link>,
    /// By peer and channel, sorted. A map's first node would add a twentieth to a small communicator.
    ids: Vec<((Rank, u8), u32)>,
    pub sources: Vec<Source>,
    pub destinations: Vec<Destination>,
    /// Whether any peer has been asked to read this process's private memory.
    pub has_lent_private: bool,
    /// Absent for a single rank, which has no links.
    pub roster: Option<Arc<Roster>>,
}

impl Links {
    pub fn new(roster: Option<Arc<Roster>>) -> Self {
        let (near, far, ids, sources, destinations) = Default::default();
        Self { near, far, ids, sources, destinations, has_lent_private: false, roster }
    }

    /// The link with `peer` on `channel`.
    pub fn with(&mut self, peer: Rank, channel: usize) -> Result<LinkId> {
        let (key, roster) = ((peer, channel as u8), present(&self.roster));
        let at = match self.ids.binary_search_by_key(&key, |&(key, _)| key) {
            Ok(at) => return Ok(self.ids[at].1 as usize),
            Err(at) => at,
        };
        let id = match roster.member(peer) {
            Some(member) => append(&mut self.near, shm::link::Link::open(&roster.shm, member, channel)?),
            None => FAR + append(&mut self.far, far::Link::open(roster.reach(), peer, channel)),
        };
        self.ids.insert(at, (key, id as u32));
        Ok(id)
    }

    pub fn peer(&self, link: LinkId) -> Rank {
        self.near.get(link).map_or_else(|| self.far[link - FAR].peer, |link| link.peer)
    }

    /// A far link that is known to be connected.
    #[inline]
    pub fn far(&mut self, link: LinkId) -> &mut Carrier {
        &mut self.far[link - FAR].carrier
    }

    /// Does something on a far link, or gives the default while it is still connecting and once it is broken.
    pub fn across<T: Default>(&mut self, link: LinkId, act: impl FnOnce(&mut Carrier) -> io::Result<T>) -> T {
        self.far[link - FAR].attempt(present(&self.roster).reach(), act)
    }

    /// Uses a far link no more.
    pub fn condemn(&mut self, link: LinkId, breakage: Breakage) {
        self.far[link - FAR].breakage = Some(breakage);
    }

    fn peers(&self) -> Option<&Peers> {
        Some(&self.roster.as_ref()?.reach.as_ref()?.peers)
    }

    /// Whether a link with `peer` that was given a caller's buffer may use it until [`Self::hang_up`].
    pub fn may_hold_buffers(&self, peer: Rank) -> bool {
        self.peers().is_some_and(Peers::may_hold_buffers) && present(&self.roster).member(peer).is_none()
    }

    pub fn has_breakage(&self) -> bool {
        self.far.iter().any(|link| link.breakage.is_some())
    }

    /// The first broken link among those that are needed now.
    pub fn breakage(&mut self, is_needed: impl Fn(LinkId) -> bool) -> Option<Breakage> {
        let mut needed = (FAR..).zip(&mut self.far).filter(|(id, link)| link.breakage.is_some() && is_needed(*id));
        needed.next()?.1.breakage.as_mut().map(Breakage::felt)
    }

    /// Copies what peers have been unable to read from this process.
    #[inline]
    pub fn resend(&mut self) -> Result<()> {
        if self.has_lent_private {
            self.near.iter_mut().try_for_each(|link| link.resend(&present(&self.roster).shm))?;
        }
        Ok(())
    }

    /// Whether a link can take another fragment, with fewer than `depth` in flight if it is near.
    #[inline(always)]
    pub fn has_room(&mut self, link: LinkId, depth: usize) -> bool {
        match self.near.get_mut(link) {
            Some(link) => link.has_room(depth),
            None => self.across(link, Carrier::has_room),
        }
    }

    /// Whether nothing that was sent on a link still needs this rank.
    #[inline(always)]
    pub fn is_settled(&mut self, link: LinkId) -> bool {
        match self.near.get_mut(link) {
            Some(link) => link.has_room(1),
            None => self.across(link, Carrier::is_settled),
        }
    }

    /// Where the unread bytes that have come on a link start.
    #[inline(always)]
    pub fn data(&self, link: LinkId) -> *const u8 {
        self.near.get(link).map_or_else(|| self.far[link - FAR].carrier.staged().as_ptr(), |link| link.fragment().data)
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

    /// Forgets which far links would have blocked, so that the next poll finds those that still matter.
    pub fn forget_blocked(&mut self) {
        self.far.iter_mut().for_each(|link| link.carrier.forget_blocked());
        if let Some(peers) = self.peers() {
            peers.before_last_poll();
        }
    }

    /// Has the bell rung when any far link that would have blocked no longer would.
    pub fn watch_blocked(&self) -> Result<()> {
        let Some(peers) = self.peers() else { return Ok(()) };
        self.far.iter().try_for_each(|link| link.watch_blocked(present(&self.roster))).to("watch a socket")?;
        peers.after_last_poll()
    }

    /// Whether what was sent has reached the other hosts, apart from those of lost peers.
    pub fn is_acknowledged(&mut self) -> bool {
        // Every link is asked, so that they all wait at once.
        self.far.iter_mut().fold(true, |all, link| link.is_acknowledged(present(&self.roster).reach()) & all)
    }

    /// Ends the far links, so that their peers wait no longer and no provider touches a buffer again.
    pub fn hang_up(&mut self) {
        self.far.drain(..).for_each(|link| link.carrier.close());
        if let Some(peers) = self.peers() {
            peers.close();
        }
    }
}

/// The roster of a communicator that is known to have links.
#[inline(always)]
pub fn present(roster: &Option<Arc<Roster>>) -> &Roster {
    roster.as_deref().expect("a single rank has no links")
}

/// Pushes without room to spare, since a process may have thousands of these lists. Returns the index.
pub fn append<T>(list: &mut Vec<T>, item: T) -> usize {
    list.reserve_exact(1);
    list.push(item);
    list.len() - 1
}
