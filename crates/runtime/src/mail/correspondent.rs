//! The traffic with one peer: notes on one link, and accepted messages on another.

use std::collections::{BTreeMap, VecDeque};

use tutti_kernels::DataType;
use tutti_plan::Rank;

use super::notes::{self, MAX_NOTE_BYTES};
use super::{Contents, Envelope, Letter};
use crate::call::{Outgoing, Status};
use crate::diagnose::Awaited;
use crate::engine::frame::{Frame, Piece, Place, Port};
use crate::engine::links::{LinkId, Links, is_far};
use crate::engine::transfer::Transfer;
use crate::engine::{Completion, Policy};
use crate::error::{Error, ErrorKind, Result};
use crate::net::link::Header;
use crate::shm::link::CELLS;

/// A note's stamp holds the tag, then a byte each for the type and for one of these.
const ENCLOSED: u8 = 0;
/// The payload is the offer's number and the count.
const OFFER: u8 = 1;
/// The payload is the number of the offer that the peer is now to send, and the credit given back in all. A far peer
/// hears of its credit only then: it may otherwise have left, and writing to it would discard what is still on its way.
const ACCEPT: u8 = 2;

/// What keeping a letter costs beyond its bytes.
const LETTER_BYTES: usize = 96;

/// A note that has come: a message, or nothing if it was about one.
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
    pub peer: Rank,
    /// Absent for the rank itself.
    pub notes: Option<LinkId>,
    /// The channel of accepted messages.
    bulk: usize,
    /// The length of the note that was last read.
    note_bytes: usize,
    /// The send whose note the kernel has yet to take whole.
    flushing: Option<(u32, Completion)>,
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
    pub fn new(peer: Rank, notes: Option<LinkId>, bulk: usize, credit: usize) -> Self {
        Self { peer, notes, bulk, credit, ..Self::default() }
    }

    pub fn is_idle(&self) -> bool {
        !self.needs_notes() && self.sending.is_empty() && self.receiving.is_empty()
    }

    pub fn needs_notes(&self) -> bool {
        !(self.unsent.is_empty()
            && self.offered.is_empty()
            && self.unsent_acceptances.is_empty()
            && self.flushing.is_none())
    }

    pub fn awaited(&self) -> impl Iterator<Item = Awaited> {
        let waiting = self
            .unsent
            .iter()
            .chain(self.offered.values())
            .map(|(message, _)| message.tag)
            .chain(self.flushing.iter().map(|&(tag, _)| tag));
        let sends =
            waiting.chain(self.sending.iter().map(|it| it.status.tag)).map(|tag| Awaited::Send { to: self.peer, tag });
        sends
            .chain(self.receiving.iter().map(|it| Awaited::Receive { from: Some(self.peer), tag: Some(it.status.tag) }))
    }

    pub fn enqueue(&mut self, message: Outgoing, done: Completion) {
        self.unsent.push_back((message, done));
    }

    fn can_afford(&self, bytes: usize) -> bool {
        bytes <= MAX_NOTE_BYTES
            && self.spent.wrapping_sub(self.refund_seen) as usize + bytes + LETTER_BYTES <= self.credit
    }

    fn spend(&mut self, bytes: usize) {
        self.spent = self.spent.wrapping_add((bytes + LETTER_BYTES) as u32);
    }

    /// Gives the peer back the credit for an enclosed message that has been received.
    pub fn refund(&mut self, bytes: usize, links: &Links) {
        self.refunded = self.refunded.wrapping_add((bytes + LETTER_BYTES) as u32);
        match self.notes {
            Some(link) => _ = links.near.get(link).inspect(|link| link.refund(self.refunded)),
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
        Error::blaming(self.peer, ErrorKind::System, format!("a message from rank {} is garbled", self.peer))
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
        let source = Port { place: Place::Link(links.with(self.peer, self.bulk)?), ..Port::OUTPUT };
        let transfer = Transfer::new([source].into(), [Port::OUTPUT].into(), [].into(), 0);
        let frame = Frame { output: room, stamp: offer, ..policy.frame(1, envelope.bytes()) };
        self.receiving.push_back(Stream::start(transfer, frame, envelope.bytes(), envelope.status(), done));
        self.unsent_acceptances.push_back(offer);
        Ok(())
    }

    fn start_sending(&mut self, offer: u64, policy: &Policy, links: &mut Links) -> Result<()> {
        let (message, done) = self.withdraw(offer)?;
        let bytes = message.count * message.data_type.size();
        let transfer = Transfer::new([Port::INPUT].into(), [].into(), [links.with(self.peer, self.bulk)?].into(), 0);
        let frame = Frame { input: message.data, stamp: offer, ..policy.frame(1, bytes) };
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
        let Some(link) = self.notes else { return Ok(None) };
        let Some((Header { stamp, bytes }, data)) = notes::read(link, links)? else {
            return Ok(None);
        };
        self.note_bytes = bytes;
        let [.., data_type, kind, _, _] = stamp.to_le_bytes();
        let data_type =
            DataType::ALL.into_iter().find(|&known| known as u8 == data_type).ok_or_else(|| self.garbled())?;
        // SAFETY: the note has these bytes.
        let words = (kind != ENCLOSED && bytes == 16)
            .then(|| unsafe { data.cast::<[[u8; 8]; 2]>().read() }.map(u64::from_le_bytes));
        let (count, contents) = match (kind, words) {
            (ENCLOSED, _) => (bytes / data_type.size(), Contents::Enclosed(data)),
            (OFFER, Some([offer, count])) => (count as usize, Contents::Offered(offer)),
            (ACCEPT, Some([offer, refunded])) => {
                self.refund_seen = refunded as u32;
                return self.start_sending(offer, policy, links).map(|()| Some(None));
            }
            _ => return Err(self.garbled()),
        };
        Ok(Some(Some((Envelope { from: self.peer, tag: stamp as u32, data_type, count }, contents))))
    }

    pub fn discard_note(&self, links: &mut Links) {
        self.notes.inspect(|&link| links.consume(link, self.note_bytes));
    }

    /// Sends the notes that fit, and moves the oldest stream each way. Says whether anything happened.
    pub fn advance(&mut self, links: &mut Links) -> Result<bool> {
        let mut moved = false;
        if let Some(link) = self.notes {
            moved = self.write_notes(link, links);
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

    fn write_notes(&mut self, link: LinkId, links: &mut Links) -> bool {
        let mut moved = false;
        while (self.needs_notes() || !self.receiving.is_empty()) && links.has_room(link, CELLS) {
            if let Some((_, done)) = self.flushing.take() {
                done.get_or_init(Status::default);
            } else if let Some(offer) = self.unsent_acceptances.pop_front() {
                notes::write_words(link, u64::from(ACCEPT) << 40, [offer, self.refunded.into()], links);
            } else if let Some((message, done)) = self.unsent.pop_front() {
                if !self.enclose(&message, link, links) {
                    notes::write_words(
                        link,
                        stamp(OFFER, &message),
                        [self.offer(message, done), message.count as u64],
                        links,
                    );
                } else if is_far(link) {
                    self.flushing = Some((message.tag, done));
                } else {
                    done.get_or_init(Status::default);
                }
            } else {
                break;
            }
            moved = true;
        }
        moved
    }

    /// Sends a message in a note, if it is small and there are credit and room for it.
    fn enclose(&mut self, message: &Outgoing, link: LinkId, links: &mut Links) -> bool {
        let header = Header { stamp: stamp(ENCLOSED, message), bytes: message.count * message.data_type.size() };
        if let Some(near) = links.near.get(link).filter(|_| !self.can_afford(header.bytes)) {
            self.refund_seen = near.refunded();
        }
        // SAFETY: the data was promised to `Mail::send`.
        let is_sent = self.can_afford(header.bytes) && unsafe { notes::write(link, header, message.data, links) };
        if is_sent {
            self.spend(header.bytes);
        }
        is_sent
    }
}

impl Stream {
    fn start(mut transfer: Transfer, frame: Frame, bytes: usize, status: Status, done: Completion) -> Self {
        transfer.pieces.push(Piece { len: bytes, read: [0; 3], write: [0; 3] });
        transfer.start(&frame, true);
        Self { transfer, frame, status, done }
    }
}
