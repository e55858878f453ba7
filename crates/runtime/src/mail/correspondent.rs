//! The traffic with one peer: notes on one link, and accepted messages on another.

use std::collections::{BTreeMap, VecDeque};

use tutti_kernels::DataType;
use tutti_plan::{MAX_LANES, Rank};

use super::{Contents, Envelope, Letter};
use crate::call::{Outgoing, Status};
use crate::copy::copy;
use crate::diagnose::Awaited;
use crate::engine::frame::{Frame, Piece, Place, Port};
use crate::engine::links::{LinkId, Links, present};
use crate::engine::transfer::Transfer;
use crate::engine::{Completion, Policy};
use crate::error::{Error, ErrorKind, Result};
use crate::shm::arena::SLOT_BYTES;
use crate::shm::link::CELLS;
use crate::shm::ring::PAYLOAD;

/// The channels, after those of the lanes.
pub const NOTES: usize = MAX_LANES;
const BULK: usize = MAX_LANES + 1;

/// A note's stamp holds the tag, then a byte each for the type and for one of these.
const ENCLOSED: u8 = 0;
/// The payload is the offer's number and the count.
const OFFER: u8 = 1;
/// The payload is the number of the offer that the peer is now to send.
const ACCEPT: u8 = 2;

/// What keeping a letter costs beyond its bytes.
const LETTER_BYTES: usize = 96;

/// A note that has come: a message, or nothing if it was an acceptance.
pub type Note = Option<(Envelope, Contents<*const u8>)>;

/// An accepted message on its way.
struct Stream {
    transfer: Transfer,
    frame: Frame,
    status: Status,
    done: Completion,
}

/// All that is under way with one peer.
#[derive(Default)]
pub struct Correspondent {
    peer: Rank,
    notes: Option<LinkId>,
    pub letters: VecDeque<Letter>,
    unsent: VecDeque<(Outgoing, Completion)>,
    offered: BTreeMap<u64, (Outgoing, Completion)>,
    offers_made: u64,
    unsent_acceptances: VecDeque<u64>,
    /// Both ends list these in the order accepted.
    sending: VecDeque<Stream>,
    receiving: VecDeque<Stream>,
    credit: usize,
    /// Running totals, which wrap: of our credit with the peer, and of what we have given back of the peer's.
    spent: u32,
    refunded: u32,
    refund_seen: u32,
}

fn stamp(kind: u8, message: &Outgoing) -> u64 {
    u64::from(message.tag) | (message.data_type as u64) << 32 | u64::from(kind) << 40
}

impl Correspondent {
    pub fn new(peer: Rank, credit: usize) -> Self {
        Self { peer, credit, ..Self::default() }
    }

    pub fn is_idle(&self) -> bool {
        self.unsent.is_empty() && self.offered.is_empty() && self.sending.is_empty() && self.receiving.is_empty()
    }

    pub fn awaited(&self) -> impl Iterator<Item = Awaited> {
        let waiting = self.unsent.iter().chain(self.offered.values()).map(|(message, _)| message.tag);
        let sends =
            waiting.chain(self.sending.iter().map(|it| it.status.tag)).map(|tag| Awaited::Send { to: self.peer, tag });
        sends
            .chain(self.receiving.iter().map(|it| Awaited::Receive { from: Some(self.peer), tag: Some(it.status.tag) }))
    }

    pub fn enqueue(&mut self, message: Outgoing, done: Completion) {
        self.unsent.push_back((message, done));
    }

    fn can_afford(&self, bytes: usize) -> bool {
        bytes <= SLOT_BYTES && self.spent.wrapping_sub(self.refund_seen) as usize + bytes + LETTER_BYTES <= self.credit
    }

    fn spend(&mut self, bytes: usize) {
        self.spent = self.spent.wrapping_add((bytes + LETTER_BYTES) as u32);
    }

    /// Gives the peer back the credit for an enclosed message that has been received.
    pub fn refund(&mut self, bytes: usize, links: &Links) {
        self.refunded = self.refunded.wrapping_add((bytes + LETTER_BYTES) as u32);
        match self.notes {
            Some(link) => links.open[link].refund(self.refunded),
            None => self.refund_seen = self.refunded,
        }
    }

    fn offer(&mut self, message: Outgoing, done: Completion) -> u64 {
        self.offers_made += 1;
        self.offered.insert(self.offers_made, (message, done));
        self.offers_made
    }

    /// What a message to oneself arrives as.
    pub fn post_to_self(&mut self, message: Outgoing, done: &Completion) -> Contents<*const u8> {
        let bytes = message.count * message.data_type.size();
        if self.can_afford(bytes) {
            self.spend(bytes);
            Contents::Enclosed(message.data)
        } else {
            Contents::Offered(self.offer(message, done.clone()))
        }
    }

    /// Takes back an offer that has been accepted.
    pub fn withdraw(&mut self, offer: u64) -> Result<(Outgoing, Completion)> {
        self.offered.remove(&offer).ok_or_else(|| self.garbled())
    }

    fn garbled(&self) -> Error {
        Error::blaming(
            self.peer,
            ErrorKind::System,
            format!("a message from rank {} was overwritten in shared memory", self.peer),
        )
    }

    /// Asks for an offered message, to be written to `room`.
    pub fn accept(
        &mut self,
        offer: u64,
        envelope: Envelope,
        room: *mut u8,
        done: Completion,
        policy: &Policy,
        links: &mut Links,
    ) -> Result<()> {
        let source = Port { place: Place::Link(links.with(self.peer, BULK)?), ..Port::OUTPUT };
        let transfer = Transfer::new([source].into(), [Port::OUTPUT].into(), [].into(), 0);
        let frame = Frame { output: room, stamp: offer, ..Frame::moving(1, policy.depth()) };
        self.receiving.push_back(Stream::start(transfer, frame, envelope.bytes(), envelope.status(), done));
        self.unsent_acceptances.push_back(offer);
        Ok(())
    }

    fn start_sending(&mut self, offer: u64, policy: &Policy, links: &mut Links) -> Result<()> {
        let (message, done) = self.withdraw(offer)?;
        let bytes = message.count * message.data_type.size();
        let transfer = Transfer::new([Port::INPUT].into(), [].into(), [links.with(self.peer, BULK)?].into(), 0);
        let frame = Frame {
            input: message.data,
            stamp: offer,
            method: policy.method(bytes),
            ..Frame::moving(1, policy.depth())
        };
        self.sending.push_back(Stream::start(
            transfer,
            frame,
            bytes,
            Status { tag: message.tag, ..Status::default() },
            done,
        ));
        Ok(())
    }

    /// The oldest note from the peer. It stays on the link until it is discarded.
    pub fn read_note(&mut self, policy: &Policy, links: &mut Links) -> Result<Option<Note>> {
        if self.notes.is_none()
            && (!self.unsent.is_empty() || present(&links.roster).find_ring(self.peer, NOTES).is_some())
        {
            self.notes = Some(links.with(self.peer, NOTES)?);
        }
        let Some(link) = self.notes else { return Ok(None) };
        let Some(&note) = links.open[link].front(present(&links.roster))? else { return Ok(None) };
        let [.., data_type, kind, _, _] = note.stamp.to_le_bytes();
        // SAFETY: every note is in a cell or a slot, both of which are aligned and hold at least two words.
        let [offer, count] = unsafe { note.data.cast::<[u64; 2]>().read() };
        if kind == ACCEPT {
            return self.start_sending(offer, policy, links).map(|()| Some(None));
        }
        let data_type =
            DataType::ALL.into_iter().find(|&known| known as u8 == data_type).ok_or_else(|| self.garbled())?;
        let (count, contents) = match kind {
            OFFER => (count as usize, Contents::Offered(offer)),
            _ => (note.bytes / data_type.size(), Contents::Enclosed(note.data)),
        };
        Ok(Some(Some((Envelope { from: self.peer, tag: note.stamp as u32, data_type, count }, contents))))
    }

    pub fn discard_note(&self, links: &mut Links) {
        if let Some(link) = self.notes.map(|link| &mut links.open[link]) {
            link.consume(link.fragment().bytes);
        }
    }

    /// Sends the notes that fit, and moves the oldest stream each way. Says whether anything happened.
    pub fn advance(&mut self, links: &mut Links) -> Result<bool> {
        let Some(notes) = self.notes else { return Ok(false) };
        let mut moved = false;
        while !(self.unsent_acceptances.is_empty() && self.unsent.is_empty()) && links.open[notes].has_room(CELLS) {
            if let Some(offer) = self.unsent_acceptances.pop_front() {
                links.open[notes].send_words([offer, 0], u64::from(ACCEPT) << 40);
            } else if let Some((message, done)) = self.unsent.pop_front() {
                if self.enclose(&message, notes, links) {
                    done.get_or_init(Status::default);
                } else {
                    links.open[notes]
                        .send_words([self.offer(message, done), message.count as u64], stamp(OFFER, &message));
                }
            }
            moved = true;
        }
        for streams in [&mut self.sending, &mut self.receiving] {
            if let Some(stream) = streams.front_mut() {
                // SAFETY: the buffer was promised to `Mail::send` or `Mail::receive`.
                moved |= unsafe { stream.transfer.advance(usize::MAX, &stream.frame, links) }?;
            }
            if let Some(stream) = streams.pop_front_if(|stream| stream.transfer.is_done()) {
                stream.done.get_or_init(|| stream.status);
            }
        }
        Ok(moved)
    }

    /// Sends a message in a note, if it is small and there are credit and a slot for it.
    fn enclose(&mut self, message: &Outgoing, notes: LinkId, links: &mut Links) -> bool {
        let (link, bytes) = (&mut links.open[notes], message.count * message.data_type.size());
        if !self.can_afford(bytes) {
            self.refund_seen = link.refunded();
        }
        if !self.can_afford(bytes) {
            return false;
        }
        let slot = if bytes > PAYLOAD { link.claim(present(&links.roster), 1, CELLS, true) } else { None };
        if bytes > PAYLOAD && slot.is_none() {
            return false;
        }
        if bytes > 0 {
            // SAFETY: the data was promised to `Mail::send`, and the slot or cell has room.
            unsafe { copy(message.data, slot.map_or(link.payload(), |slot| slot.data), bytes) };
        }
        match slot {
            Some(slot) => link.send_slot(slot, 1, bytes, stamp(ENCLOSED, message)),
            None => link.send_inline(bytes, stamp(ENCLOSED, message)),
        }
        self.spend(bytes);
        true
    }
}

impl Stream {
    fn start(mut transfer: Transfer, frame: Frame, bytes: usize, status: Status, done: Completion) -> Self {
        transfer.pieces.push(Piece { len: bytes, read: [0; 3], write: [0; 3] });
        transfer.start(&frame, true);
        Self { transfer, frame, status, done }
    }
}
