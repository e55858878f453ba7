//! One link's packets in both directions: their order, their credit, and how they end.
//!
//! A provider does not report a peer's death. A connection ends with an `End` packet, if the peer could send one.
//! Otherwise it ends once the peer is known to be gone and nothing has arrived for [`QUIET`].
//!
//! A provider also need not report a lost packet, or which connection lost it. A `Query` finds that out, since it is
//! answered only if no packet is missing in either direction.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use tutti_ofi::{LOCAL, local};

use super::packet::{Head, Key, Kind, Packet};
use super::packet_io::PacketIo;
use super::passage::Passage;
use super::pool::Slot;
use super::stall::{Advice, Stall};

/// How much may be on its way or unread, for each rail. At 100 Gbit/s it lasts for a round trip of 60 us.
pub const WINDOW_BYTES: usize = 1 << 20;
/// The most packets on each rail that the provider has yet to finish sending.
const DEPTH: usize = 8;
/// What keeping a packet costs beyond its body.
const PACKET_COST: usize = 256;
/// The most open questions, after which a peer that is stopped gets no more queries.
const QUESTIONS: usize = 4;
/// How long packets may still take when their sender is known to be gone.
const QUIET: Duration = Duration::from_millis(200);

const OVERTAKEN: &str = "a later one has come";

pub fn gone() -> io::Error {
    io::Error::other("it has died, failed or left")
}

/// Why a connection is expected to end, and when it was last heard from since.
struct Trouble {
    cause: String,
    /// The peer has no part in it.
    is_local: bool,
    since: Instant,
}

pub struct Connection {
    pub key: Key,
    window: usize,
    /// The numbers of the next packet each way.
    sent: u32,
    expected: u32,
    early: BTreeMap<u32, Packet>,
    /// Parts of messages, in order.
    pub inbound: VecDeque<Packet>,
    /// The cost of those, of the early ones, and of the one that is being read.
    held: usize,
    /// Running totals of credit, which wrap. `spent` and `refunded` are for what this end sends. `read` is what it has
    /// consumed, and `told` is how much of that it has reported to the peer.
    spent: u32,
    refunded: u32,
    read: u32,
    told: u32,
    /// Parts of messages that the provider has not finished sending.
    unfinished: usize,
    /// How many questions are open, and since when.
    questions: usize,
    asked: Option<Instant>,
    pub is_parting: bool,
    has_ended: bool,
    trouble: Option<Trouble>,
    /// A sign that a packet was lost, until all questions have been answered.
    mishap: Option<String>,
    stall: Stall,
    /// The direct copies in progress: `lent` is being sent, and `borrowed` is being received.
    pub lent: Option<Passage>,
    pub borrowed: Option<Passage>,
}

fn cost(bytes: usize) -> usize {
    bytes + PACKET_COST
}

impl Connection {
    pub fn new(key: Key, rails: usize) -> Self {
        let (early, inbound, asked, trouble, mishap, stall, lent, borrowed) = Default::default();
        Self {
            key,
            window: WINDOW_BYTES * rails,
            sent: 0,
            expected: 0,
            early,
            inbound,
            held: 0,
            spent: 0,
            refunded: 0,
            read: 0,
            told: 0,
            unfinished: 0,
            questions: 0,
            asked,
            is_parting: false,
            has_ended: false,
            trouble,
            mishap,
            stall,
            lent,
            borrowed,
        }
    }

    /// The head of the next packet.
    pub fn head(&mut self, kind: Kind, words: [u64; 5]) -> Head {
        let number = self.sent;
        self.sent = number.wrapping_add(1);
        self.told = self.read;
        Head { key: self.key, kind, number, credit: self.read, words }
    }

    /// Sends a packet with the first `bytes` of the body of `slot`.
    pub fn send(&mut self, kind: Kind, words: [u64; 5], slot: Slot, bytes: usize, packet_io: &mut PacketIo) {
        let is_done = packet_io.send(self.head(kind, words), slot, bytes);
        if kind.is_data() {
            self.spent = self.spent.wrapping_add(cost(bytes) as u32);
            self.unfinished += usize::from(!is_done);
        }
    }

    /// Sends a packet of one word.
    pub fn say(&mut self, kind: Kind, word: usize, packet_io: &mut PacketIo) {
        if kind.is_data() || self.is_heard() {
            self.send(kind, [word as u64, 0, 0, 0, 0], packet_io.pool.take(), 0, packet_io);
        }
    }

    /// Like [`Self::say`], for a packet that the peer must answer.
    pub fn ask(&mut self, kind: Kind, word: usize, packet_io: &mut PacketIo) {
        self.questions += 1;
        self.asked.get_or_insert_with(Instant::now);
        self.say(kind, word, packet_io);
    }

    pub fn sent(&mut self, is_data: bool, outcome: io::Result<()>) {
        match outcome {
            Ok(()) => self.unfinished -= usize::from(is_data),
            Err(error) => self.doubt(&error),
        }
    }

    /// Whether another packet may go.
    pub fn has_room(&self, packet_io: &PacketIo) -> bool {
        (self.spent.wrapping_sub(self.refunded) as usize) < self.window
            && (self.unfinished == 0
                || self.spent == self.refunded
                || (self.unfinished < DEPTH * self.window / WINDOW_BYTES && !packet_io.is_held_up(self.key)))
    }

    /// Whether nothing that was sent still needs this rank. A peer may read a packet and leave before the provider has
    /// said that it was sent.
    pub fn is_settled(&self) -> bool {
        self.unfinished == 0 || self.spent == self.refunded
    }

    /// Keeps a packet until it is its turn. Gives it back if the peer cannot have sent it.
    pub fn admit(&mut self, packet: Packet, packet_io: &mut PacketIo) -> Result<(), Packet> {
        let number = packet.head.number;
        let cost = cost(packet.body.bytes().len());
        let is_ahead = (number.wrapping_sub(self.expected) as usize) < self.window;
        if self.has_ended || !is_ahead || self.held + cost > 4 * self.window || self.early.contains_key(&number) {
            return Err(packet);
        }
        self.trouble.iter_mut().for_each(|trouble| trouble.since = Instant::now());
        if packet.head.kind == Kind::Query && number != self.expected {
            self.say(Kind::Gap, 0, packet_io);
        }
        self.held += cost;
        self.early.insert(number, packet);
        Ok(())
    }

    /// Acts on the packets whose turn has come, up to one that is for the worker.
    pub fn next(&mut self, packet_io: &mut PacketIo) -> Option<Packet> {
        loop {
            let packet = self.early.remove(&self.expected)?;
            self.expected = self.expected.wrapping_add(1);
            self.refunded = packet.head.credit;
            if packet.head.kind.is_data() {
                self.inbound.push_back(packet);
                continue;
            }
            self.held -= cost(packet.body.bytes().len());
            match packet.head.kind {
                kind if kind.is_question() => {
                    self.is_parting |= kind == Kind::Parting;
                    self.say(Kind::Answer, 0, packet_io);
                }
                Kind::Answer => {
                    self.questions = self.questions.saturating_sub(1);
                    if self.questions == 0 {
                        self.asked = None;
                        self.mishap = None;
                    }
                }
                Kind::Gap => _ = self.mishap.get_or_insert_with(|| OVERTAKEN.into()),
                Kind::End => self.has_ended = true,
                _ => {}
            }
            return Some(packet);
        }
    }

    /// Gives back the memory and the credit of a part of a message.
    pub fn release(&mut self, packet: Packet, packet_io: &mut PacketIo) {
        let cost = cost(packet.body.bytes().len());
        packet_io.discard(packet.body);
        self.held -= cost;
        self.read = self.read.wrapping_add(cost as u32);
        if self.read.wrapping_sub(self.told) as usize >= self.window / 4 {
            self.say(Kind::Credit, 0, packet_io);
        }
    }

    /// Gives back the memory of all that has come.
    pub fn clear(self, packet_io: &mut PacketIo) {
        self.inbound.into_iter().chain(self.early.into_values()).for_each(|packet| packet_io.discard(packet.body));
    }

    /// Notes a reason to think that nothing more will come.
    #[cold]
    pub fn doubt(&mut self, cause: &io::Error) {
        let is_local = cause.kind() == LOCAL;
        self.trouble.get_or_insert_with(|| Trouble { cause: cause.to_string(), is_local, since: Instant::now() });
    }

    /// Finds out whether the packet that the provider has lost to `error` was this connection's.
    #[cold]
    pub fn query(&mut self, error: &io::Error, packet_io: &mut PacketIo) {
        if self.mishap.replace(error.to_string()).is_none() {
            self.ask(Kind::Query, 0, packet_io);
        }
    }

    /// For a rank that waits: gives the connection up if a packet is lost. Returns whether to ask the peer again over
    /// TCP. `answered` is the send time of the last such question that the peer answered.
    pub fn audit(&mut self, answered: u64, now: u64, pause: Duration, packet_io: &mut PacketIo) -> bool {
        let sign = self.mishap.as_deref().or((!self.early.is_empty()).then_some(OVERTAKEN));
        let advice = self.stall.advise(self.expected, sign.map(|_| answered), now, pause);
        match (&advice, sign) {
            (Advice::Query, _) if self.questions < QUESTIONS => self.ask(Kind::Query, 0, packet_io),
            // Peers that stopped in mid-packet may have tied up all posted receives.
            (Advice::Ask, _) => packet_io.reinforce(),
            (Advice::GiveUp, Some(sign)) => {
                self.doubt(&io::Error::other(format!("both live, but a packet between them was lost: {sign}")));
            }
            _ => {}
        }
        advice == Advice::Ask
    }

    /// Whether the connection has not ended, and there is no sign that it will.
    pub fn is_heard(&self) -> bool {
        !self.has_ended && self.trouble.is_none()
    }

    /// Whether it has answered all questions, or needs no more.
    pub fn is_up_to_date(&self) -> bool {
        self.questions == 0 || self.is_parting || !self.is_heard()
    }

    /// Whether the peer may have gone without sending `End`.
    pub fn is_suspect(&self) -> bool {
        self.is_parting || self.asked.is_some_and(|asked| asked.elapsed() > QUIET)
    }

    /// Why [`Self::is_heard`] is false.
    #[cold]
    pub fn loss(&self) -> io::Error {
        match &self.trouble {
            Some(trouble) if trouble.is_local => local(&trouble.cause),
            Some(trouble) if !self.has_ended => io::Error::other(trouble.cause.clone()),
            _ => gone(),
        }
    }

    /// Fails if there is no point in waiting.
    #[inline]
    pub fn check(&self) -> io::Result<()> {
        let is_final = |trouble: &Trouble| trouble.is_local || trouble.since.elapsed() > QUIET;
        if self.has_ended || self.trouble.as_ref().is_some_and(is_final) { Err(self.loss()) } else { Ok(()) }
    }
}
