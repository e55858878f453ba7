//! A communicator's links, through shared memory or over the network, each opened when first needed.

pub mod frames;
mod inter_node;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use tutti_transport::shm::board::Board;

use tutti_plan::Rank;
use tutti_reduce::{Codec, Destination, Source};
use tutti_sys::error::{Context, Result};
use tutti_transport::net_link::NetLink;
use tutti_transport::peers::Peers;
use tutti_transport::shm;
use tutti_transport::shm::notifier::wake_where;

use crate::diagnose::LinkError;
use crate::group::Group;
use frames::{Decoded, Frame, Plain};

/// An index into [`Links::intra_node`], or [`INTER_NODE`] more than an index into [`Links::inter_node`].
pub type LinkId = usize;
const INTER_NODE: LinkId = 1 << 31;

#[inline(always)]
pub fn is_inter_node(link: LinkId) -> bool {
    link >= INTER_NODE
}

/// The links, and the room that a transfer needs to list its operands without allocating.
pub struct Links {
    pub intra_node: Vec<shm::link::Link>,
    inter_node: Vec<inter_node::Link>,
    /// Present once a call has used it.
    pub board: Option<Box<Board>>,
    /// By peer and channel, sorted. A map's first node would add a twentieth to a small communicator.
    ids: Vec<((Rank, u8), u32)>,
    pub sources: Vec<Source>,
    pub destinations: Vec<Destination>,
    /// Present once a call has compressed.
    encoder: Option<Box<Encoder>>,
    /// Whether any peer has been asked to read this process's private memory.
    pub has_lent_private: bool,
    /// Absent for a single rank, which has no links.
    pub group: Option<Arc<Group>>,
}

/// The room in which a frame is made.
struct Encoder {
    plain: Box<Plain>,
    frame: Frame,
}

impl Links {
    pub fn new(group: Option<Arc<Group>>) -> Self {
        let (intra_node, inter_node, ids, sources, destinations) = Default::default();
        Self {
            intra_node,
            inter_node,
            board: None,
            ids,
            sources,
            destinations,
            encoder: None,
            has_lent_private: false,
            group,
        }
    }

    /// The link with `peer` on `channel`.
    pub fn with(&mut self, peer: Rank, channel: usize) -> Result<LinkId> {
        let key = (peer, channel as u8);
        let group = present(&self.group);
        let at = match self.ids.binary_search_by_key(&key, |&(key, _)| key) {
            Ok(at) => return Ok(self.ids[at].1 as usize),
            Err(at) => at,
        };
        let id = match group.member(peer) {
            Some(member) => append(&mut self.intra_node, shm::link::Link::open(&group.shm, member, channel)?),
            None => INTER_NODE + append(&mut self.inter_node, inter_node::Link::open(group.remote(), peer, channel)),
        };
        self.ids.insert(at, (key, id as u32));
        Ok(id)
    }

    pub fn open_board(&mut self) -> Result<()> {
        if self.board.is_none() {
            self.board = Some(Box::new(Board::open(&present(&self.group).shm)?));
        }
        Ok(())
    }

    pub fn peer(&self, link: LinkId) -> Rank {
        self.intra_node.get(link).map_or_else(|| self.inter_node[link - INTER_NODE].peer, |link| link.peer)
    }

    /// An inter-node link that is known to be connected.
    #[inline]
    pub fn inter_node(&mut self, link: LinkId) -> &mut NetLink {
        &mut self.inter_node[link - INTER_NODE].net_link
    }

    /// Does something on an inter-node link, or gives the default while it is still connecting and once it is broken.
    pub fn across<T: Default>(&mut self, link: LinkId, act: impl FnOnce(&mut NetLink) -> io::Result<T>) -> T {
        self.inter_node[link - INTER_NODE].attempt(present(&self.group).remote(), act)
    }

    /// The unread bytes of the last frame that was decoded from an inter-node link.
    pub fn decoded(&self, link: LinkId) -> &[u8] {
        self.inter_node[link - INTER_NODE].decoded()
    }

    /// Decodes the frame that an inter-node link has staged. One of more than `most` elements breaks the link.
    pub fn decode(&mut self, link: LinkId, codec: Codec, element_size: usize, most: usize) {
        let mut decoded = self.inter_node[link - INTER_NODE].decoded.take().unwrap_or_else(|| Box::new(Decoded::new()));
        self.across(link, |link| decoded.take(link, codec, element_size, most));
        self.inter_node[link - INTER_NODE].decoded = Some(decoded);
    }

    fn encoder(&mut self) -> &mut Encoder {
        self.encoder.get_or_insert_with(|| Box::new(Encoder { plain: Plain::boxed(), frame: Frame::default() }))
    }

    /// Where to put the elements of a frame before they are coded.
    pub fn room_to_encode(&mut self) -> *mut u8 {
        self.encoder().plain.0.as_mut_ptr()
    }

    /// A frame to fill. [`Self::keep_frame`] saves its memory for the next.
    pub fn take_frame(&mut self) -> Frame {
        std::mem::take(&mut self.encoder().frame)
    }

    pub fn keep_frame(&mut self, frame: Frame) {
        self.encoder().frame = frame;
    }

    /// Uses an inter-node link no more.
    pub fn mark_broken(&mut self, link: LinkId, link_error: LinkError) {
        self.inter_node[link - INTER_NODE].link_error = Some(link_error);
    }

    fn peers(&self) -> Option<&Peers> {
        Some(&self.group.as_ref()?.remote.as_ref()?.peers)
    }

    /// Whether a link with `peer` that was given a caller's buffer may use it until [`Self::hang_up`].
    pub fn may_hold_buffers(&self, peer: Rank) -> bool {
        self.peers().is_some_and(Peers::may_hold_buffers) && present(&self.group).member(peer).is_none()
    }

    pub fn has_link_error(&self) -> bool {
        self.inter_node.iter().any(|link| link.link_error.is_some())
    }

    /// The first broken link among those that are needed now.
    pub fn link_error(&mut self, is_needed: impl Fn(LinkId) -> bool) -> Option<LinkError> {
        let mut needed =
            (INTER_NODE..).zip(&mut self.inter_node).filter(|(id, link)| link.link_error.is_some() && is_needed(*id));
        needed.next()?.1.link_error.as_mut().map(LinkError::felt)
    }

    /// Copies what peers have been unable to read from this process.
    #[inline]
    pub fn resend(&mut self) -> Result<()> {
        if self.has_lent_private {
            self.intra_node.iter_mut().try_for_each(|link| link.resend(&present(&self.group).shm))?;
        }
        Ok(())
    }

    /// Whether a link is neither still connecting nor broken.
    pub fn is_connected(&mut self, link: LinkId) -> bool {
        !is_inter_node(link) || self.across(link, |_| Ok(true))
    }

    /// Whether a link can take another fragment, with fewer than `depth` in flight if it is intra-node.
    #[inline(always)]
    pub fn has_room(&mut self, link: LinkId, depth: usize) -> bool {
        match self.intra_node.get_mut(link) {
            Some(link) => link.has_room(depth),
            None => self.across(link, NetLink::has_room),
        }
    }

    /// Whether nothing that was sent on a link still needs this rank.
    #[inline(always)]
    pub fn is_settled(&mut self, link: LinkId) -> bool {
        match self.intra_node.get_mut(link) {
            Some(link) => link.has_room(1),
            None => self.across(link, NetLink::is_settled),
        }
    }

    /// Whether a message has begun to come on a link.
    pub fn has_message(&mut self, link: LinkId) -> bool {
        match self.intra_node.get_mut(link) {
            Some(link) => !matches!(link.front(&present(&self.group).shm), Ok(None)),
            None => !self.decoded(link).is_empty() || self.across(link, NetLink::header).is_some(),
        }
    }

    /// Where the unread bytes that have come on a link start.
    #[inline(always)]
    pub fn data(&self, link: LinkId) -> *const u8 {
        self.intra_node
            .get(link)
            .map_or_else(|| self.inter_node[link - INTER_NODE].unread().as_ptr(), |link| link.fragment().data)
    }

    /// Marks the first `bytes` of those as read.
    #[inline(always)]
    pub fn consume(&mut self, link: LinkId, bytes: usize) {
        match self.intra_node.get_mut(link) {
            Some(link) => link.consume(bytes),
            None => self.inter_node[link - INTER_NODE].consume(bytes),
        }
    }

    /// Wakes the peers that sleep. It must follow any movement before this rank stops driving or waits for long.
    #[inline(always)]
    pub fn wake_peers(&self) {
        match &self.board {
            Some(board) => wake_where(board.sleepers()),
            None => wake_where(self.intra_node.iter().map(shm::link::Link::sleeper)),
        }
    }

    /// Lets the peers go on whose connections to this rank were reset.
    pub fn take_replacements(&mut self) {
        let Some(remote) = self.group.as_ref().and_then(|group| group.remote.as_ref()) else { return };
        for link in self.inter_node.iter_mut().filter(|_| remote.peers.has_replacements()) {
            link.attempt(remote, |net_link| net_link.take_replacements(&remote.peers));
        }
    }

    /// Forgets which inter-node links would have blocked, so that the next poll finds those that still matter.
    pub fn forget_blocked(&mut self) {
        self.inter_node.iter_mut().for_each(|link| link.net_link.forget_blocked());
        if let Some(peers) = self.peers() {
            peers.before_last_poll();
        }
    }

    /// Arranges to wake this process's sleeping threads when a blocked inter-node link becomes ready.
    pub fn watch_blocked(&self) -> Result<()> {
        let Some(peers) = self.peers() else { return Ok(()) };
        self.inter_node.iter().try_for_each(|link| link.watch_blocked(present(&self.group))).to("watch a socket")?;
        peers.after_last_poll()
    }

    /// Whether what was sent has reached the other hosts, apart from those of lost peers.
    pub fn is_acknowledged(&mut self) -> bool {
        // Every link is asked, so that they all wait at once.
        self.inter_node.iter_mut().fold(true, |all, link| link.is_acknowledged(present(&self.group).remote()) & all)
    }

    /// Ends the inter-node links, so that their peers wait no longer and no provider touches a buffer again.
    pub fn hang_up(&mut self) {
        if let Some(group) = &self.group {
            group.status_block().is_hanging_up.store(1, Ordering::Release);
        }
        self.inter_node.drain(..).for_each(|link| link.net_link.close());
        if let Some(peers) = self.peers() {
            peers.close();
        }
    }
}

/// The group of a communicator that is known to have links.
#[inline(always)]
pub fn present(group: &Option<Arc<Group>>) -> &Group {
    group.as_deref().expect("a single rank has no links")
}

/// Pushes without room to spare, since a process may have thousands of these lists. Returns the index.
pub fn append<T>(list: &mut Vec<T>, item: T) -> usize {
    list.reserve_exact(1);
    list.push(item);
    list.len() - 1
}
