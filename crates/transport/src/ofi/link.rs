//! A connection as the engine sees it: messages, each a header and its bytes, as on a link over TCP.
//!
//! - To send, call `has_room` and `begin`. Then call `room` and `commit`, or `lend`, until the message is complete.
//! - To receive, call `header`. Then call `stage`, `staged` and `consume`, or `borrow`.

use std::io;
use std::sync::Arc;
use tutti_sys::rank::WorldRank;

use tutti_ofi::LOCAL;
use tutti_plan::Rank;
use tutti_sys::clock::now;
use tutti_sys::error::{Error, ErrorKind};

use super::Worker;
use super::connection::{Connection, gone};
use super::demultiplexer::Demultiplexer;
use super::direct::garbled;
use super::packet::{Key, Kind, Packet};
use super::packet_io::PacketIo;
use super::passage::Passage;
use super::pool::Slot;
use crate::channel::PINNED_CHANNEL;
use crate::message::{Header, LatestCall, ZeroCopy};

/// A GPU's slots go straight to the provider from this length on. They are used again and again, so their registrations
/// stay in its cache.
const PINNED_DIRECT_BYTES: usize = 32 << 10;

/// The most of a caller's buffer that is registered for one link at a time.
const MOST_LENT_BYTES: usize = 64 << 20;

/// What the failure detector knows of a link's peer.
pub struct PeerHealth {
    /// It has died, failed or left.
    pub is_lost: bool,
    /// When the last question that it answered was put, by [`now`].
    pub answered: u64,
}

/// This rank's end of a link. It must be dropped before its communicator is closed at the worker.
pub struct Link {
    peer: Rank,
    key: Key,
    worker: Arc<Worker>,
    /// The most bytes for one `commit`.
    pub capacity: usize,
    direct_bytes: usize,
    /// The message being read, with the bytes that are left of it.
    front: Option<Header>,
    /// What the peer had last called when it sent that message.
    pub call: LatestCall,
    /// The packet being read, and how much of it has been.
    inbound: Option<(Packet, usize)>,
    is_borrowing: bool,
    /// The header that is to go with the next packet.
    header: Option<[u64; 5]>,
    outbound: Option<Slot>,
    is_lending: bool,
    /// How many more bytes the peer wants in packets.
    declined: usize,
    /// A packet has been sent, and `has_room` or `is_settled` has not returned true since. Until one does, the peer's
    /// leaving is no error, since the peer may have received the packet.
    is_owed: bool,
    /// An operation has had to wait for the peer since this was last cleared.
    pub is_blocked: bool,
    /// The peer has been told that this rank is leaving, since the last packet.
    has_parted: bool,
}

impl Demultiplexer {
    fn connection(&mut self, key: Key) -> (&mut Connection, &mut PacketIo) {
        (self.connections.get_mut(&key).expect("a connection lasts as long as its link"), &mut self.packet_io)
    }

    /// Calls `look` on a connection. If that finds nothing, polls and calls it again. If there is still nothing, fails
    /// if the provider or the connection has failed.
    #[inline]
    fn find<T>(
        &mut self,
        key: Key,
        mut look: impl FnMut(&mut Connection, &mut PacketIo) -> Option<T>,
    ) -> io::Result<Option<T>> {
        let mut look = |demultiplexer: &mut Self| {
            let (connection, packet_io) = demultiplexer.connection(key);
            look(connection, packet_io)
        };
        match look(self).or_else(|| self.poll().then(|| look(self))?) {
            None => self.check().and_then(|()| self.connection(key).0.check()).map(|()| None),
            found => Ok(found),
        }
    }
}

impl Link {
    /// The link of `rank` with `peer` in the communicator `context_id`. `world_rank` is the peer's.
    pub fn open(
        worker: &Arc<Worker>,
        context_id: u64,
        rank: Rank,
        peer: Rank,
        world_rank: WorldRank,
        channel: usize,
    ) -> Self {
        let key = Key { context_id, world_rank, channel: channel as u8 };
        let mut demultiplexer = worker.lock();
        demultiplexer.open(key, rank);
        let is_pinned = channel == PINNED_CHANNEL && demultiplexer.direct_bytes != usize::MAX;
        Self {
            peer,
            key,
            worker: worker.clone(),
            capacity: demultiplexer.packet_io.body_bytes,
            direct_bytes: if is_pinned { PINNED_DIRECT_BYTES } else { demultiplexer.direct_bytes },
            front: None,
            call: LatestCall::NONE,
            inbound: None,
            is_borrowing: false,
            header: None,
            outbound: None,
            is_lending: false,
            declined: 0,
            is_owed: false,
            is_blocked: false,
            has_parted: false,
        }
    }

    /// The error for a failure on this link.
    #[cold]
    pub fn lost(&self, rank: Rank, error: &io::Error) -> Error {
        let peer = self.peer;
        if error.kind() == LOCAL {
            return Error::new(ErrorKind::System, format!("rank {rank} cannot use its fabric: {error}"));
        }
        Error::blaming(peer, ErrorKind::PeerLost, format!("rank {rank} lost rank {peer} on the fabric: {error}"))
    }

    /// For a rank that has waited long: if the link is blocked, looks whether the peer or a packet is gone. The
    /// provider would never tell. Returns whether the failure detector should ask the peer again.
    pub fn examine(&self, health: impl FnOnce() -> PeerHealth) -> bool {
        if !self.is_blocked {
            return false;
        }
        let health = health();
        let mut demultiplexer = self.worker.lock();
        let pause = demultiplexer.pause;
        let (connection, packet_io) = demultiplexer.connection(self.key);
        if health.is_lost {
            connection.doubt(&gone());
            packet_io.abandon(self.key..=self.key, std::time::Instant::now());
            return false;
        }
        connection.audit(health.answered, now(), pause, packet_io) || connection.is_suspect()
    }

    #[inline]
    fn unless_blocked<T>(&mut self, found: Option<T>) -> Option<T> {
        self.is_blocked |= found.is_none();
        found
    }

    fn is_clear(&mut self, test: impl Fn(&Connection, &PacketIo) -> bool) -> io::Result<bool> {
        let found =
            self.worker.lock().find(self.key, |connection, packet_io| test(connection, packet_io).then_some(()))?;
        self.is_owed &= found.is_none();
        Ok(self.unless_blocked(found).is_some())
    }

    /// Whether another packet may go.
    pub fn has_room(&mut self) -> io::Result<bool> {
        let is_owed = self.is_owed;
        self.is_clear(|connection, packet_io| {
            connection.has_room(packet_io) || (is_owed && !connection.is_heard() && connection.is_settled())
        })
    }

    /// Whether all packets have gone.
    pub fn is_settled(&mut self) -> io::Result<bool> {
        self.is_clear(|connection, _| connection.is_settled())
    }

    /// For a rank that is leaving: whether all packets are at the peer's worker.
    pub fn is_acknowledged(&mut self) -> bool {
        let mut demultiplexer = self.worker.lock();
        if !std::mem::replace(&mut self.has_parted, true) {
            let (connection, packet_io) = demultiplexer.connection(self.key);
            connection.ask(Kind::Parting, 0, packet_io);
        }
        demultiplexer.poll();
        demultiplexer.check().is_err() || demultiplexer.connection(self.key).0.is_up_to_date()
    }

    pub fn begin(&mut self, header: Header, call: LatestCall) {
        self.header = Some(header.words(call));
    }

    /// Where to put up to `capacity` bytes for `commit`.
    pub fn room(&mut self) -> *mut u8 {
        self.outbound.get_or_insert_with(|| self.worker.lock().packet_io.pool.take()).body()
    }

    /// Sends the bytes put in `room`.
    ///
    /// # Safety
    /// They must have been written.
    pub unsafe fn commit(&mut self, bytes: usize) -> io::Result<()> {
        let mut demultiplexer = self.worker.lock();
        let (connection, packet_io) = demultiplexer.connection(self.key);
        if !connection.is_heard() {
            return Err(connection.loss());
        }
        let (kind, words) = self.header.take().map_or((Kind::More, [0; 5]), |words| (Kind::Begin, words));
        connection.send(kind, words, self.outbound.take().expect("`room` comes first"), bytes, packet_io);
        self.declined = self.declined.saturating_sub(bytes);
        self.is_owed = true;
        self.has_parted = false;
        Ok(())
    }

    /// Sends the `len` bytes at `data` without a copy, unless they are too few. Returns how many more of them have
    /// arrived at the peer.
    ///
    /// # Safety
    /// They must stay as they are until all have been counted or declined, or the communicator is closed at the
    /// worker.
    pub unsafe fn lend(&mut self, data: *const u8, len: usize) -> io::Result<ZeroCopy> {
        if !self.is_lending && (len < self.direct_bytes || self.declined > 0) {
            return Ok(ZeroCopy::Staged);
        }
        let mut demultiplexer = self.worker.lock();
        if !self.is_lending {
            let len = len.min(MOST_LENT_BYTES);
            demultiplexer.open_direct(self.key.context_id);
            // SAFETY: passed on from the caller.
            let passage =
                demultiplexer.directs.get_mut(&self.key.context_id).map(|direct| unsafe { direct.lend(data, len) });
            let Some(passage) =
                passage.and_then(|it| it.inspect_err(|cause| demultiplexer.warn_of_packets(cause)).ok())
            else {
                self.declined = len;
                return Ok(ZeroCopy::Staged);
            };
            let (connection, packet_io) = demultiplexer.connection(self.key);
            if let Some(words) = self.header.take() {
                connection.send(Kind::Begin, words, packet_io.pool.take(), 0, packet_io);
            }
            connection.say(Kind::Offer, len, packet_io);
            connection.lent = Some(passage);
            self.is_lending = true;
        }
        let mut ended = None;
        let found = demultiplexer.find(self.key, |connection, _| {
            let arrived = connection.lent.as_mut()?.count();
            ended = connection.lent.take_if(|passage| passage.is_over());
            (arrived > 0 || ended.is_some()).then_some(arrived)
        })?;
        if let (Some(passage), Some(direct)) = (ended, demultiplexer.directs.get_mut(&self.key.context_id)) {
            self.is_lending = false;
            self.declined = passage.ungranted();
            direct.end(passage);
        }
        drop(demultiplexer);
        Ok(match self.unless_blocked(found) {
            Some(0) => ZeroCopy::Staged,
            arrived => ZeroCopy::Moved(arrived.unwrap_or(0)),
        })
    }

    /// Takes the next packet, which must be of a kind that `is_due`.
    fn next(&mut self, is_due: fn(Kind) -> bool) -> io::Result<Option<&Packet>> {
        let found = self.worker.lock().find(self.key, |connection, _| connection.inbound.pop_front());
        let Some(packet) = self.unless_blocked(if self.is_owed { found.unwrap_or(None) } else { found? }) else {
            return Ok(None);
        };
        let (packet, _) = self.inbound.insert((packet, 0));
        if is_due(packet.head.kind) { Ok(Some(packet)) } else { Err(garbled()) }
    }

    fn release(&mut self) {
        if let Some((packet, _)) = self.inbound.take() {
            let mut demultiplexer = self.worker.lock();
            let (connection, packet_io) = demultiplexer.connection(self.key);
            connection.release(packet, packet_io);
        }
    }

    /// The oldest message's fingerprint and the bytes left of it, once its header has come.
    pub fn header(&mut self) -> io::Result<Option<Header>> {
        if self.front.is_none()
            && let Some(packet) = self.next(|kind| kind == Kind::Begin)?
        {
            let (header, call) = Header::of(packet.head.words);
            let len = packet.body.bytes().len();
            self.front = Some(header);
            self.call = call;
            if len > header.bytes {
                return Err(garbled());
            } else if len == 0 {
                self.release();
            }
        }
        Ok(self.front)
    }

    fn left(&self) -> usize {
        self.front.map_or(0, |header| header.bytes)
    }

    /// The bytes of that message that can be read now. Packets hold whole elements.
    pub fn staged(&self) -> &[u8] {
        self.inbound.as_ref().map_or(&[], |(packet, read)| &packet.body.bytes()[*read..])
    }

    /// Takes more of that message if all that was staged has been read: bytes, or an offer of them.
    fn fetch(&mut self) -> io::Result<()> {
        let left = self.left();
        if self.inbound.is_some() || self.is_borrowing || left == 0 {
            return Ok(());
        }
        let Some(packet) = self.next(|kind| kind != Kind::Begin)? else { return Ok(()) };
        let is_offer = packet.head.kind == Kind::Offer;
        let len = if is_offer { packet.head.words[0] as usize } else { packet.body.bytes().len() };
        if !(1..=left).contains(&len) {
            return Err(garbled());
        }
        if is_offer {
            self.release();
            self.worker.lock().connection(self.key).0.borrowed = Some(Passage::new(std::ptr::null(), len));
            self.is_borrowing = true;
        }
        Ok(())
    }

    /// Says whether there is something to read, which must be all of the message if `whole`. It declines an offer.
    pub fn stage(&mut self, whole: bool) -> io::Result<bool> {
        self.fetch()?;
        if std::mem::take(&mut self.is_borrowing) {
            let mut demultiplexer = self.worker.lock();
            let (connection, packet_io) = demultiplexer.connection(self.key);
            assert!(connection.borrowed.take().is_some_and(|it| it.under_way() == 0), "a copy that has begun goes on");
            connection.say(Kind::Decline, 0, packet_io);
            self.is_blocked = true;
        }
        if whole && self.staged().len() < self.left() {
            return Err(garbled());
        }
        Ok(self.inbound.is_some() || self.left() == 0)
    }

    /// Receives the bytes that the peer offers of that message directly into the `len` bytes at `room`. Returns how
    /// many more have arrived.
    ///
    /// # Safety
    /// The room must be left alone until it has been counted, or the communicator is closed at the worker. Until then
    /// each call must give all of it that has not been counted.
    pub unsafe fn borrow(&mut self, room: *mut u8, len: usize) -> io::Result<ZeroCopy> {
        self.fetch()?;
        if !self.is_borrowing {
            return Ok(if self.inbound.is_some() { ZeroCopy::Staged } else { ZeroCopy::Moved(0) });
        }
        let key = self.key;
        let mut demultiplexer = self.worker.lock();
        let passage = demultiplexer.connection(key).0.borrowed.as_ref().expect("it is borrowing");
        let is_worth_it = passage.under_way() > 0 || len >= passage.ungranted().min(self.direct_bytes / 4);
        if !(is_worth_it && self.direct_bytes != usize::MAX && demultiplexer.open_direct(key.context_id)) {
            return Ok(ZeroCopy::Staged);
        }
        let Demultiplexer { connections, directs, packet_io, .. } = &mut *demultiplexer;
        if let (Some(direct), Some(connection)) = (directs.get_mut(&key.context_id), connections.get_mut(&key))
            // SAFETY: passed on from the caller.
            && let Err(cause) = unsafe { direct.grant(connection, room, len, packet_io) }
            && connection.borrowed.as_ref().is_some_and(|passage| passage.under_way() == 0)
        {
            // The offer is then declined.
            demultiplexer.warn_of_packets(&cause);
            return Ok(ZeroCopy::Staged);
        }
        let found = demultiplexer.find(key, |connection, _| {
            let arrived = connection.borrowed.as_mut()?.count();
            self.is_borrowing = connection.borrowed.take_if(|passage| passage.is_over()).is_none();
            (arrived > 0).then_some(arrived)
        })?;
        drop(demultiplexer);
        let arrived = self.unless_blocked(found).unwrap_or(0);
        self.front = self.front.and_then(|header| header.after(arrived));
        Ok(ZeroCopy::Moved(arrived))
    }

    /// Marks `bytes` of what is staged as read.
    pub fn consume(&mut self, bytes: usize) {
        self.inbound.iter_mut().for_each(|(_, read)| *read += bytes);
        if self.staged().is_empty() {
            self.release();
        }
        self.front = self.front.and_then(|header| header.after(bytes));
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let packet_io = &mut self.worker.lock().packet_io;
        self.inbound.take().into_iter().for_each(|(packet, _)| packet_io.discard(packet.body));
        self.outbound.take().into_iter().for_each(|slot| packet_io.pool.give(slot));
    }
}
