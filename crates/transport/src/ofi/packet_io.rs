//! Gets packets from one worker to another, in no particular order.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tutti_sys::rank::WorldRank;

use tutti_ofi::{Completion, Endpoint, Peer};

use super::deferred_close::DeferredClose;
use super::packet::{Body, Head, Key, Packet};
use super::pool::{HEAD_BYTES, Pool, Slot};
use crate::connect::address::AddressTable;
use crate::shm::arena::SHORT_SLOT_BYTES;

/// The most in a packet's body. Large allreduces over `tcp` took a third longer with half, and no less with twice this.
const BODY_BYTES: usize = 128 << 10;
/// A point-to-point control message, or a shared-memory slot that is forwarded, must fit one packet.
pub const LEAST_MESSAGE_BYTES: usize = HEAD_BYTES + SHORT_SLOT_BYTES;
/// Shorter packets all take the first rail, so that small calls connect no other.
const STRIPED_BYTES: usize = 8 << 10;
/// The receives that are kept posted on each rail, at first and at most.
const POSTED: [usize; 2] = [16, 128];
/// Received packets are copied to the heap once this many slots are in use, besides those of posted receives and of
/// sends in flight.
const SPARE_SLOTS: usize = 32;
/// A provider that cannot connect says "try again" for ever. After this long, that is a sign of a loss.
const REFUSING: Duration = Duration::from_secs(60);
/// Set in the token of a receive. The other bits are the slot's index.
const RECEIVE: u64 = 1 << 63;

struct Rail {
    endpoint: Endpoint,
    /// The ranks whose addresses have been needed.
    peers: BTreeMap<WorldRank, Peer>,
    posted: usize,
}

/// A packet that the provider has yet to take or to finish.
pub struct OutgoingPacket {
    /// As this end knows the connection.
    pub key: Key,
    pub is_data: bool,
    slot: Slot,
    len: usize,
    rail: usize,
    /// When to stop trying, if it belongs to no open connection.
    expiry: Option<Instant>,
    /// Since when the provider has said "try again".
    refused: Option<Instant>,
}

pub enum Event {
    /// A packet has arrived on the rail with this index.
    Came(Packet, usize),
    /// A send that did not complete at once has ended.
    Sent { key: Key, is_data: bool, outcome: io::Result<()> },
    /// A packet has failed on its way here or from here. The provider does not say whose.
    Lost(io::Error),
    /// The provider has long refused a packet of that connection.
    Refused(Key),
}

pub struct PacketIo {
    rails: Vec<Rail>,
    pub pool: Pool,
    table: Arc<AddressTable>,
    world_rank: WorldRank,
    endpoint: usize,
    pub deferred_close: Arc<DeferredClose>,
    pub body_bytes: usize,
    /// The packets of which the provider has said "try again".
    backlog: Vec<OutgoingPacket>,
    /// Those that it has taken, by slot.
    flights: BTreeMap<usize, OutgoingPacket>,
    wanted: usize,
    turn: usize,
    completions: Vec<Completion>,
    pub events: Vec<Event>,
}

impl PacketIo {
    pub fn new(
        ports: Vec<Endpoint>,
        table: Arc<AddressTable>,
        (world_rank, endpoint): (WorldRank, usize),
        deferred_close: Arc<DeferredClose>,
    ) -> Self {
        let body_bytes =
            ports.iter().map(|endpoint| endpoint.message_bytes - HEAD_BYTES).fold(BODY_BYTES, usize::min) / 64 * 64;
        Self {
            pool: Pool::new(HEAD_BYTES + body_bytes, ports.len()),
            rails: ports.into_iter().map(|endpoint| Rail { endpoint, peers: BTreeMap::new(), posted: 0 }).collect(),
            table,
            world_rank,
            endpoint,
            deferred_close,
            body_bytes,
            backlog: Vec::new(),
            flights: BTreeMap::new(),
            wanted: POSTED[0],
            turn: 0,
            completions: Vec::new(),
            events: Vec::new(),
        }
    }

    pub fn rails(&self) -> usize {
        self.rails.len()
    }

    pub fn ports(&mut self) -> impl Iterator<Item = &mut Endpoint> {
        self.rails.iter_mut().map(|rail| &mut rail.endpoint)
    }

    /// Whether a send or receive must be retried. No completion will signal when.
    pub fn is_retrying(&self) -> bool {
        !self.backlog.is_empty() || self.rails.iter().any(|rail| rail.posted < self.wanted)
    }

    /// Whether a message on that connection waits for the provider to take it.
    pub fn is_held_up(&self, key: Key) -> bool {
        self.backlog.iter().any(|outgoing_packet| outgoing_packet.is_data && outgoing_packet.key == key)
    }

    /// Sends `head`, whose key is this end's, and the `bytes` in the body of `slot`. Says whether that is all done; if
    /// not, an event will follow.
    pub fn send(&mut self, head: Head, slot: Slot, bytes: usize) -> bool {
        self.turn += usize::from(bytes >= STRIPED_BYTES);
        self.post(head, slot, bytes, if bytes >= STRIPED_BYTES { self.turn % self.rails.len() } else { 0 }, None)
    }

    /// Sends a head that belongs to no open connection, and tries only until `expiry`.
    pub fn send_stray(&mut self, head: Head, rail: usize, expiry: Instant) {
        let slot = self.pool.take();
        self.post(head, slot, 0, rail, Some(expiry));
    }

    fn post(&mut self, head: Head, slot: Slot, bytes: usize, rail: usize, expiry: Option<Instant>) -> bool {
        let key = head.key;
        let is_data = head.kind.is_data();
        // SAFETY: a slot starts with room for a head.
        unsafe {
            slot.data
                .cast::<[u8; HEAD_BYTES]>()
                .write(Head { key: Key { world_rank: self.world_rank, ..key }, ..head }.encode())
        };
        self.attempt(OutgoingPacket { key, is_data, slot, len: HEAD_BYTES + bytes, rail, expiry, refused: None })
    }

    fn attempt(&mut self, outgoing_packet: OutgoingPacket) -> bool {
        let is_short = outgoing_packet.len <= self.rails[outgoing_packet.rail].endpoint.inject_bytes;
        match self.start(&outgoing_packet, is_short) {
            Ok(true) if is_short => {
                self.pool.give(outgoing_packet.slot);
                return true;
            }
            Ok(true) => _ = self.flights.insert(outgoing_packet.slot.index, outgoing_packet),
            Ok(false) => self.backlog.push(outgoing_packet),
            Err(error) => self.finish(outgoing_packet, Err(error)),
        }
        false
    }

    fn start(
        &mut self,
        &OutgoingPacket { key, ref slot, len, rail, .. }: &OutgoingPacket,
        is_short: bool,
    ) -> io::Result<bool> {
        let Rail { endpoint, peers, .. } = &mut self.rails[rail];
        let peer = match peers.entry(key.world_rank) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(room) => {
                *room.insert(endpoint.insert(self.table.fabric_address(key.world_rank, self.endpoint, rail))?)
            }
        };
        // SAFETY: the slot has been filled, and belongs to this packet until the provider is done with it.
        unsafe {
            if is_short {
                return endpoint.inject(std::slice::from_raw_parts(slot.data, len), peer);
            }
            let buffer = self.pool.buffer(slot, len, rail, endpoint)?;
            endpoint.send(buffer, peer, None, slot.index as u64)
        }
    }

    fn finish(&mut self, OutgoingPacket { key, is_data, slot, .. }: OutgoingPacket, outcome: io::Result<()>) {
        self.pool.give(slot);
        self.events.push(Event::Sent { key, is_data, outcome });
    }

    /// Retries the packets of the connections `keys` only until `expiry`.
    pub fn abandon(&mut self, keys: std::ops::RangeInclusive<Key>, expiry: Instant) {
        self.backlog.iter_mut().filter(|it| keys.contains(&it.key)).for_each(|it| _ = it.expiry.get_or_insert(expiry));
    }

    /// Posts more receives. A peer that stops or is cut off in mid-packet ties up the receives that those packets
    /// matched.
    pub fn reinforce(&mut self) {
        self.wanted = POSTED[1].min(self.wanted + POSTED[0]);
    }

    /// Polls the provider, and adds the results to `events`.
    pub fn poll(&mut self) -> io::Result<()> {
        for at in 0..self.rails.len() {
            // Repost receives at the start of the next poll, so that reposting does not delay the packet that used one
            // up.
            self.replenish(at)?;
            let mut completions = std::mem::take(&mut self.completions);
            self.rails[at].endpoint.poll(&mut completions)?;
            for Completion { token, outcome } in completions.drain(..) {
                if token == Completion::UNKNOWN {
                    self.events.extend(outcome.err().map(Event::Lost));
                } else if token & RECEIVE != 0 {
                    self.rails[at].posted -= 1;
                    let len = outcome.unwrap_or_else(|error| {
                        self.events.push(Event::Lost(error));
                        0
                    });
                    self.unpack(self.pool.slot((token - RECEIVE) as usize), len, at);
                } else if let Some(outgoing_packet) = self.flights.remove(&(token as usize)) {
                    self.finish(outgoing_packet, outcome.map(drop));
                }
            }
            self.completions = completions;
        }
        if !self.backlog.is_empty() {
            self.retry();
        }
        Ok(())
    }

    fn replenish(&mut self, at: usize) -> io::Result<()> {
        let Rail { endpoint, posted, .. } = &mut self.rails[at];
        while *posted < self.wanted {
            let slot = self.pool.take();
            let buffer = self.pool.buffer(&slot, HEAD_BYTES + self.body_bytes, at, endpoint);
            // SAFETY: nobody else has the slot until its token comes back.
            match buffer.and_then(|buffer| unsafe { endpoint.receive(buffer, None, RECEIVE | slot.index as u64) }) {
                Ok(true) => *posted += 1,
                refusal => {
                    self.pool.give(slot);
                    return refusal.map(drop);
                }
            }
        }
        Ok(())
    }

    fn unpack(&mut self, slot: Slot, len: usize, rail: usize) {
        let is_sized = (HEAD_BYTES..=HEAD_BYTES + self.body_bytes).contains(&len);
        // SAFETY: the provider has written that many bytes.
        let head = is_sized.then(|| Head::decode(unsafe { &*slot.data.cast() })).flatten();
        let Some(head) = head.filter(|head| head.key.world_rank.index() < self.table.hosts().len()) else {
            return self.pool.give(slot);
        };
        let mut body = Body::Slot(slot, len - HEAD_BYTES);
        if len == HEAD_BYTES || self.pool.taken() > self.wanted * self.rails.len() + self.flights.len() + SPARE_SLOTS {
            let copy = Body::Heap(body.bytes().into());
            self.discard(std::mem::replace(&mut body, copy));
        }
        self.events.push(Event::Came(Packet { head, body }, rail));
    }

    pub fn discard(&mut self, body: Body) {
        if let Body::Slot(slot, _) = body {
            self.pool.give(slot);
        }
    }

    #[cold]
    fn retry(&mut self) {
        let now = Instant::now();
        let mut refused = None;
        for mut outgoing_packet in std::mem::take(&mut self.backlog) {
            if now - *outgoing_packet.refused.get_or_insert(now) >= REFUSING {
                outgoing_packet.refused = None;
                self.events.push(Event::Refused(outgoing_packet.key));
            }
            let key = outgoing_packet.key;
            let is_data = outgoing_packet.is_data;
            let way = (outgoing_packet.key.world_rank, outgoing_packet.rail);
            let waiting = self.backlog.len();
            if outgoing_packet.expiry.is_some_and(|expiry| expiry < now) {
                self.finish(outgoing_packet, Err(io::ErrorKind::TimedOut.into()));
            } else if refused == Some(way) {
                self.backlog.push(outgoing_packet);
            } else if self.attempt(outgoing_packet) {
                self.events.push(Event::Sent { key, is_data, outcome: Ok(()) });
            } else if self.backlog.len() > waiting {
                refused = Some(way);
            } else {
                // So that a sleeper learns that the way is clear.
                self.events.push(Event::Sent { key, is_data: false, outcome: Ok(()) });
            }
        }
    }
}

impl Drop for PacketIo {
    fn drop(&mut self) {
        // The endpoints must stop before the pool's memory is freed.
        self.deferred_close.retire(self.rails.drain(..).map(|rail| rail.endpoint));
    }
}
