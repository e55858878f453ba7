//! Short blocking sends and receives within a host, which need no request and enter no queue.
//!
//! Each does all of its work or nothing. The general path then takes the call from the start.

use tutti_plan::Rank;
use tutti_transport::copy::copy;
use tutti_transport::message::Header;
use tutti_transport::shm::link::CELLS;

use super::control::{self, ControlWord, Kind};
use super::{MatchingContext, PeerState};
use crate::call::{Incoming, Outgoing, Status};
use crate::links::{LinkId, Links, is_inter_node, present};

impl MatchingContext {
    /// A live peer on this host with which this rank has exchanged messages before, and its control link.
    #[inline]
    fn neighbour(&mut self, peer: usize) -> Option<(&mut PeerState, LinkId)> {
        let peer = &mut self.peers[*self.places.get(&(peer as Rank))?];
        let link = peer.control_link.filter(|&link| !is_inter_node(link) && peer.loss.is_none())?;
        Some((peer, link))
    }

    /// Sends a message if nothing is queued before it, and it needs no matching receive.
    ///
    /// # Safety
    /// The data must be valid.
    #[inline]
    pub unsafe fn send_at_once(&mut self, message: &Outgoing, links: &mut Links) -> Option<Status> {
        let (peer, link) = self.neighbour(message.to)?;
        let header = Header { fingerprint: ControlWord::of(Kind::Eager, message), bytes: message.bytes() };
        if !peer.credit.covers(header.bytes) {
            peer.credit.refresh(peer.control_link, links);
        }
        let may_go = !peer.needs_control_link() && peer.credit.covers(header.bytes) && links.has_room(link, CELLS);
        // SAFETY: passed on from the caller.
        (may_go && unsafe { control::write(link, header, message.data, links) }).then(|| {
            peer.credit.spend(header.bytes);
            Status::default()
        })
    }

    /// Receives the peer's next message if it comes within `spins` polls, is whole, and is the one that is wanted. No
    /// other receive may be posted.
    ///
    /// # Safety
    /// The room must be valid.
    #[inline]
    pub unsafe fn receive_at_once(&mut self, room: &Incoming, links: &mut Links, spins: u32) -> Option<Status> {
        let source = room.from?;
        let (peer, link) = self.neighbour(source).filter(|(peer, _)| peer.unexpected.is_empty())?;
        let fragment = links.intra_node[link].await_front(&present(&links.group).shm, spins)?;
        let ControlWord { kind, tag, data_type, meaning } = ControlWord::unpack(fragment.fingerprint)?;
        let count = fragment.bytes / data_type.size();
        let is_wanted = kind == Kind::Eager && room.tag.is_none_or(|wanted| wanted == tag);
        if !(is_wanted && room.fits(data_type, meaning, count)) {
            return None;
        }
        // SAFETY: the fragment has these bytes, and the caller vouches for the room.
        unsafe { copy(fragment.data, room.data, fragment.bytes) };
        links.consume(link, fragment.bytes);
        peer.credit.refund(fragment.bytes, peer.control_link, links);
        Some(Status { source, tag, count })
    }
}
