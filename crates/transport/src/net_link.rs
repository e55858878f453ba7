//! A link to a rank on another host. It hides whether TCP or libfabric carries it.
//!
//! No method blocks, and none may be called until [`NetLink::is_connected`] has returned true.
//!
//! - To send: `has_room`, then `begin`, and then for each part either `room` and `commit`, or `send_from`.
//! - To receive: `header`, and then for each part either `stage`, `staged` and `consume`, or `receive_into`.
//! - To sleep: `forget_blocked`, one more try of all that is waiting, and then `watch_blocked`.

use std::io;

use tutti_plan::Rank;
use tutti_sys::error::Error;
use tutti_sys::poll::Interest;

use crate::message::{Header, LatestCall, Stretch, ZeroCopy};
use crate::ofi::link as ofi;
pub use crate::ofi::link::PeerHealth;
use crate::peers::Peers;
use crate::service::Control;
use crate::tcp::link::{self as tcp, STAGE_BYTES};

/// This rank's end of a link.
pub struct NetLink(Kind);

enum Kind {
    Tcp(tcp::Link),
    Ofi(ofi::Link),
}

macro_rules! either {
    ($kind:expr, $link:ident => $act:expr) => {
        match $kind {
            Kind::Tcp($link) => $act,
            Kind::Ofi($link) => $act,
        }
    };
}

impl NetLink {
    /// Starts to connect to `peer` on `channel`.
    pub fn open(peers: &Peers, peer: Rank, channel: usize) -> Self {
        Self(match peers.worker() {
            Some(worker) => Kind::Ofi(ofi::Link::open(
                worker,
                peers.accepted.context_id,
                peers.rank,
                peer,
                peers.world_rank(peer),
                channel,
            )),
            None => Kind::Tcp(tcp::Link::open(peers, peer, channel)),
        })
    }

    #[inline]
    pub fn is_connected(&mut self, peers: &Peers) -> io::Result<bool> {
        match &mut self.0 {
            Kind::Tcp(link) => link.is_connected(peers),
            Kind::Ofi(_) => Ok(true),
        }
    }

    /// For a rank that has waited long, if its [`Peers`] have [replacements](Peers::has_replacements).
    pub fn take_replacements(&mut self, peers: &Peers) -> io::Result<()> {
        match &mut self.0 {
            Kind::Tcp(link) => link.take_replacements(peers),
            Kind::Ofi(_) => Ok(()),
        }
    }

    /// Why a link that is not connected has failed so far. It goes on trying until its user gives up.
    pub fn dial_error(&self) -> Option<&io::Error> {
        match &self.0 {
            Kind::Tcp(link) => link.dial_error(),
            Kind::Ofi(_) => None,
        }
    }

    /// Describes an `error` that a method of this link has returned.
    #[cold]
    pub fn describe(&self, peers: &Peers, error: &io::Error) -> Error {
        match &self.0 {
            Kind::Tcp(link) => link.lost(peers, error),
            Kind::Ofi(link) => link.lost(peers.rank, error),
        }
    }

    /// For a rank that is leaving: whether what was sent has reached the peer's host.
    pub fn is_acknowledged(&mut self) -> bool {
        match &mut self.0 {
            Kind::Tcp(link) => link.stream.is_acknowledged(),
            Kind::Ofi(link) => link.is_acknowledged(),
        }
    }

    /// Sends what it can of the stretch at `data` without a copy, if that pays.
    ///
    /// # Safety
    /// The stretch must be readable, and unchanged during the call. If `may_lend`, it must stay so until all of it has
    /// been counted or declined, or the [`Peers`] are closed.
    #[inline]
    pub unsafe fn send_from(&mut self, data: *const u8, stretch: Stretch, may_lend: bool) -> io::Result<ZeroCopy> {
        match &mut self.0 {
            // SAFETY: passed on from the caller.
            Kind::Tcp(link) => unsafe { link.send_from(data, stretch) },
            // SAFETY: passed on from the caller.
            Kind::Ofi(link) if may_lend => unsafe { link.lend(data, stretch.bytes) },
            Kind::Ofi(_) => Ok(ZeroCopy::Staged),
        }
    }

    /// Receives what it can of the oldest message into the stretch at `room` without a copy, if that pays.
    ///
    /// # Safety
    /// The stretch must be writable, and left alone until it has been counted or the [`Peers`] are closed. Until then
    /// each call must give all of it that has not been counted.
    #[inline]
    pub unsafe fn receive_into(&mut self, room: *mut u8, stretch: Stretch) -> io::Result<ZeroCopy> {
        match &mut self.0 {
            // SAFETY: passed on from the caller.
            Kind::Tcp(link) => unsafe { link.receive_into(room, stretch) },
            // SAFETY: passed on from the caller.
            Kind::Ofi(link) => unsafe { link.borrow(room, stretch.bytes) },
        }
    }

    /// Whether more can be sent. Sending needs this first.
    #[inline]
    pub fn has_room(&mut self) -> io::Result<bool> {
        match &mut self.0 {
            Kind::Tcp(link) => link.flush(),
            Kind::Ofi(link) => link.has_room(),
        }
    }

    /// Whether nothing that was sent still needs this rank.
    #[inline]
    pub fn is_settled(&mut self) -> io::Result<bool> {
        match &mut self.0 {
            Kind::Tcp(link) => link.flush(),
            Kind::Ofi(link) => link.is_settled(),
        }
    }

    /// Starts a message, for a sender whose latest collective is `call`.
    #[inline]
    pub fn begin(&mut self, header: Header, call: LatestCall) {
        either!(&mut self.0, link => link.begin(header, call));
    }

    /// The most bytes for one `commit`.
    #[inline]
    pub fn capacity(&self) -> usize {
        match &self.0 {
            Kind::Tcp(_) => STAGE_BYTES,
            Kind::Ofi(link) => link.capacity,
        }
    }

    /// Where to put `bytes` for `commit`.
    #[inline]
    pub fn room(&mut self, bytes: usize) -> *mut u8 {
        match &mut self.0 {
            Kind::Tcp(link) => link.room(bytes),
            Kind::Ofi(link) => link.room(),
        }
    }

    /// Sends the bytes put in `room`.
    ///
    /// # Safety
    /// They must have been written.
    #[inline]
    pub unsafe fn commit(&mut self, bytes: usize) -> io::Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { either!(&mut self.0, link => link.commit(bytes)) }
    }

    /// The oldest message's fingerprint and the bytes left of it, once its header has come.
    #[inline]
    pub fn header(&mut self) -> io::Result<Option<Header>> {
        either!(&mut self.0, link => link.header())
    }

    /// What the peer had last called when it sent that message.
    pub fn call(&self) -> LatestCall {
        either!(&self.0, link => link.call)
    }

    /// Says whether there is something of that message to read, which must be all of it if `whole`.
    #[inline]
    pub fn stage(&mut self, whole: bool) -> io::Result<bool> {
        either!(&mut self.0, link => link.stage(whole))
    }

    /// The whole elements that can be read now.
    #[inline]
    pub fn staged(&self) -> &[u8] {
        either!(&self.0, link => link.staged())
    }

    /// Marks `bytes` of those as read.
    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        either!(&mut self.0, link => link.consume(bytes));
    }

    /// Forgets what could not be done, so that the next poll finds what still matters.
    pub fn forget_blocked(&mut self) {
        match &mut self.0 {
            Kind::Tcp(link) => link.stream.blocked = Interest::empty(),
            Kind::Ofi(link) => link.is_blocked = false,
        }
    }

    /// Sees to it that a rank that sleeps for want of that learns when it can be done, or that it never will. Returns
    /// whether the failure detector should ask the peer again.
    pub fn watch_blocked(&self, control: &Control, health: impl FnOnce() -> PeerHealth) -> io::Result<bool> {
        match &self.0 {
            Kind::Tcp(link) => {
                for (socket, interest) in link.stream.awaited() {
                    control.notify_when(socket, interest)?;
                }
                Ok(false)
            }
            Kind::Ofi(link) => Ok(link.examine(health)),
        }
    }

    /// Ends the sockets of the link's own, so that the peer waits no longer.
    pub fn close(self) {
        if let Kind::Tcp(link) = self.0 {
            link.stream.close();
        }
    }
}
