//! A link to a rank on another host, over TCP or through libfabric. All of a job's are of one kind.

use std::io;
use std::time::{Duration, Instant};

use tutti_plan::Rank;
use tutti_sys::poll::Interest;

use super::fabric;
use super::link::{self as tcp, Header, STAGE_BYTES};
use crate::diagnose::Breakage;
use crate::roster::Roster;
use crate::signature::Signature;

/// What came of trying to move bytes straight between a link and the caller's memory.
pub enum Straight {
    Moved(usize),
    /// They are to pass through the link's own memory.
    Staged,
}

impl Default for Straight {
    fn default() -> Self {
        Self::Moved(0)
    }
}

pub enum Carrier {
    Tcp(tcp::Link),
    Fabric(fabric::link::Link),
}

/// This rank's end of a link.
pub struct Link {
    pub peer: Rank,
    pub carrier: Carrier,
    /// Why nothing more can come or go. Whose fault that is may take a moment to learn.
    pub breakage: Option<Breakage>,
    /// Since when this rank has waited for the peer's last acknowledgement.
    lingering_since: Option<Instant>,
}

macro_rules! either {
    ($carrier:expr, $link:ident => $act:expr) => {
        match $carrier {
            Carrier::Tcp($link) => $act,
            Carrier::Fabric($link) => $act,
        }
    };
}

impl Link {
    pub fn open(roster: &Roster, peer: Rank, channel: usize) -> Self {
        let carrier = match roster.reach().station() {
            Some(station) => Carrier::Fabric(fabric::link::Link::open(roster, station, peer, channel)),
            None => Carrier::Tcp(tcp::Link::open(roster, peer, channel)),
        };
        Self { peer, carrier, breakage: None, lingering_since: None }
    }

    /// For a rank that is leaving: whether what was sent has reached the peer's host, or the peer is lost.
    pub fn is_acknowledged(&mut self, roster: &Roster) -> bool {
        /// After this long the peer may have gone without a word.
        const ASKING_FROM: Duration = Duration::from_millis(100);
        let is_acknowledged = match &mut self.carrier {
            Carrier::Tcp(link) => link.stream.is_acknowledged(),
            Carrier::Fabric(link) => link.is_acknowledged(),
        };
        if is_acknowledged || self.breakage.is_some() {
            return true;
        }
        if self.lingering_since.get_or_insert_with(Instant::now).elapsed() >= ASKING_FROM {
            roster.reach().ask(self.peer, 0);
        }
        roster.reach().heard(self.peer).1.is_some_and(|it| it.absence.is_some() || it.cause.is_some())
    }

    /// Does something that can break the link, or gives the default while it is still connecting and once it is broken.
    #[inline]
    pub fn attempt<T: Default>(&mut self, roster: &Roster, act: impl FnOnce(&mut Carrier) -> io::Result<T>) -> T {
        if self.breakage.is_some() {
            return T::default();
        }
        let is_ready = if let Carrier::Tcp(link) = &mut self.carrier { link.is_connected(roster) } else { Ok(true) };
        is_ready.and_then(|is_ready| if is_ready { act(&mut self.carrier) } else { Ok(T::default()) }).unwrap_or_else(
            |error| {
                let error = either!(&self.carrier, link => link.lost(roster, &error));
                self.breakage = Some(Breakage::new(self.peer, error));
                T::default()
            },
        )
    }
}

impl Carrier {
    /// Whether more can be sent. Sending needs this first.
    #[inline]
    pub fn has_room(&mut self) -> io::Result<bool> {
        match self {
            Self::Tcp(link) => link.flush(),
            Self::Fabric(link) => link.has_room(),
        }
    }

    /// Whether nothing that was sent still needs this rank.
    #[inline]
    pub fn is_settled(&mut self) -> io::Result<bool> {
        match self {
            Self::Tcp(link) => link.flush(),
            Self::Fabric(link) => link.is_settled(),
        }
    }

    /// Starts a message, for a sender whose latest collective is `call`.
    #[inline]
    pub fn begin(&mut self, header: Header, call: Option<(u64, Signature)>) {
        either!(self, link => link.begin(header, call));
    }

    /// The most bytes for one `commit`.
    #[inline]
    pub fn capacity(&self) -> usize {
        match self {
            Self::Tcp(_) => STAGE_BYTES,
            Self::Fabric(link) => link.capacity,
        }
    }

    /// Where to put `bytes` for `commit`.
    #[inline]
    pub fn room(&mut self, bytes: usize) -> *mut u8 {
        match self {
            Self::Tcp(link) => link.room(bytes),
            Self::Fabric(link) => link.room(),
        }
    }

    /// Sends the bytes put in `room`.
    ///
    /// # Safety
    /// They must have been written.
    #[inline]
    pub unsafe fn commit(&mut self, bytes: usize) -> io::Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { either!(self, link => link.commit(bytes)) }
    }

    /// The oldest message's stamp and the bytes left of it, once its header has come.
    #[inline]
    pub fn header(&mut self) -> io::Result<Option<Header>> {
        either!(self, link => link.header())
    }

    /// What the peer had last called when it sent that message.
    pub fn call(&self) -> (u64, Signature) {
        either!(self, link => link.call)
    }

    /// Says whether there is something of that message to read, which must be all of it if `whole`.
    #[inline]
    pub fn stage(&mut self, whole: bool) -> io::Result<bool> {
        either!(self, link => link.stage(whole))
    }

    /// The whole elements that can be read now.
    #[inline]
    pub fn staged(&self) -> &[u8] {
        either!(self, link => link.staged())
    }

    /// Marks `bytes` of those as read.
    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        either!(self, link => link.consume(bytes));
    }

    /// Forgets what could not be done, so that the next poll finds what still matters.
    pub fn forget_blocked(&mut self) {
        match self {
            Self::Tcp(link) => link.stream.blocked = Interest::empty(),
            Self::Fabric(link) => link.is_blocked = false,
        }
    }

    /// Sees to it that a rank that sleeps for want of that learns when it can be done, or that it never will.
    pub fn watch_blocked(&self, roster: &Roster) -> io::Result<()> {
        match self {
            Self::Tcp(link) => {
                link.stream.awaited().try_for_each(|(socket, events)| roster.hub.control.ring_when(socket, events))
            }
            Self::Fabric(link) => {
                link.examine(roster);
                Ok(())
            }
        }
    }

    /// Ends the sockets of the link's own, so that the peer waits no longer.
    pub fn close(self) {
        if let Self::Tcp(link) = self {
            link.stream.close();
        }
    }
}
