//! Long copies, as tagged transfers from one caller's buffer to the other's.
//!
//! The sender offers a stretch. The receiver posts a receive for a piece of it and only then grants that piece, so no
//! message is ever unexpected, and nobody writes to a buffer but its owner's provider. Providers may read the sender's
//! buffer late, even after it has been taken back, so a piece counts only once the sender has confirmed it with a
//! `Seal` packet.
//!
//! Only closing an endpoint stops a transfer that has begun. These endpoints therefore belong to one communicator, and
//! close when it fails.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use tutti_sys::rank::WorldRank;

use tutti_ofi::{Buffer, Completion, Endpoint, Peer};
use tutti_sys::random;

use super::connection::Connection;
use super::packet::{Key, Kind, Packet};
use super::packet_io::PacketIo;
use super::passage::Passage;

/// The most in one transfer, so that rails share a stretch and a slow one shows progress.
const PIECE_BYTES: usize = 1 << 20;
const PIECES_A_RAIL: usize = 4;

pub fn garbled() -> io::Error {
    io::Error::other("a packet from it is garbled")
}

/// A transfer that has not succeeded yet.
struct Piece {
    key: Key,
    rail: usize,
    buffer: Buffer,
    /// The destination and tag of a send. `None` for a receive.
    to: Option<(Peer, u64)>,
}

/// One communicator's libfabric endpoints, one on each rail.
pub struct Direct {
    pub ports: Vec<Endpoint>,
    addresses: Vec<Vec<u8>>,
    peers: BTreeMap<(WorldRank, usize), Peer>,
    /// By token.
    pieces: BTreeMap<u64, Piece>,
    tokens: u64,
    /// The key of the hash that turns tokens into tags. A receive takes a message from anybody, so its tag must be one
    /// that nobody can guess.
    tag_key: [u8; 32],
    /// The granted bytes that the other ends have yet to confirm. A provider may still owe them a reply.
    unconfirmed: usize,
    /// The sends of which the provider has said "try again".
    backlog: Vec<u64>,
    /// A connection for whose receive the provider has said "try again".
    refused: Option<Key>,
    completions: Vec<Completion>,
}

impl Direct {
    pub fn open(packet_io: &mut PacketIo, is_strict: bool) -> io::Result<Self> {
        let ports = packet_io
            .ports()
            .map(|endpoint| Endpoint::open(endpoint.offer(), is_strict))
            .collect::<io::Result<Vec<_>>>()?;
        let addresses = ports.iter().map(Endpoint::address).collect::<io::Result<_>>()?;
        let (peers, pieces, backlog, completions) = Default::default();
        let tag_key = random().map_err(io::Error::other)?;
        Ok(Self {
            ports,
            addresses,
            peers,
            pieces,
            tokens: 0,
            tag_key,
            unconfirmed: 0,
            backlog,
            refused: None,
            completions,
        })
    }

    /// Registers the `len` bytes at `data` before they are offered, since a grant cannot be taken back.
    ///
    /// # Safety
    /// They must stay as they are until the passage has been given to `end`, or these endpoints have closed.
    pub unsafe fn lend(&mut self, data: *const u8, len: usize) -> io::Result<Passage> {
        let mut passage = Passage::new(data, len);
        // SAFETY: passed on from the caller.
        let register = |endpoint: &mut Endpoint| unsafe { endpoint.register(data.cast_mut(), len, false) };
        match self.ports.iter_mut().map(register).try_for_each(|region| region.map(|it| passage.regions.push(it))) {
            Ok(()) => Ok(passage),
            Err(error) => {
                self.end(passage);
                Err(error)
            }
        }
    }

    /// Releases what was registered for a passage of which nothing is under way.
    pub fn end(&mut self, passage: Passage) {
        // SAFETY: only the passage's pieces have used them.
        self.ports.iter_mut().zip(passage.regions).for_each(|(endpoint, region)| unsafe { endpoint.release(region) });
    }

    pub fn is_busy(&self) -> bool {
        !self.pieces.is_empty() || self.unconfirmed > 0 || self.refused.is_some()
    }

    pub fn is_retrying(&self) -> bool {
        !self.backlog.is_empty() || self.refused.is_some()
    }

    /// Grants pieces of what the peer has offered on `connection`, the uncounted bytes of which belong at `room`. After
    /// an error, the pieces that were granted before still come.
    ///
    /// # Safety
    /// The `len` bytes there must be left to the provider until they have been counted, or these endpoints have closed.
    pub unsafe fn grant(
        &mut self,
        connection: &mut Connection,
        room: *mut u8,
        len: usize,
        packet_io: &mut PacketIo,
    ) -> io::Result<()> {
        self.refused.take_if(|key| *key == connection.key);
        while let Some(passage) =
            connection.borrowed.as_mut().filter(|it| it.pieces.len() < PIECES_A_RAIL * self.ports.len())
        {
            let token = self.tokens + 1;
            let ahead = passage.under_way();
            let rail = token as usize % self.ports.len();
            let endpoint = &mut self.ports[rail];
            let address = &self.addresses[rail];
            let len = (len - ahead).min(passage.ungranted()).min(PIECE_BYTES).min(endpoint.message_bytes / 64 * 64);
            if len == 0 {
                break;
            }
            let hash = blake3::keyed_hash(&self.tag_key, &token.to_le_bytes());
            let tag = u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]) & endpoint.tag_mask;
            let (data, slot);
            // SAFETY: the caller vouches for the room, and a slot has room for any address.
            unsafe {
                data = room.add(ahead);
                let buffer = Buffer { data, len, region: endpoint.register(data, len, true)? };
                let is_posted = endpoint.receive(buffer, Some(tag), token);
                if !matches!(is_posted, Ok(true)) {
                    endpoint.release(buffer.region);
                    is_posted?;
                    self.refused = Some(connection.key);
                    break;
                }
                self.pieces.insert(token, Piece { key: connection.key, rail, buffer, to: None });
                slot = packet_io.pool.take();
                slot.body().copy_from_nonoverlapping(address.as_ptr(), address.len());
            }
            self.tokens = token;
            passage.granted += len;
            self.unconfirmed += len;
            passage.pieces.push_back((token, len));
            connection.send(Kind::Grant, [len as u64, tag, rail as u64, 0, 0], slot, address.len(), packet_io);
        }
        Ok(())
    }

    /// Handles a `Grant`, `Decline`, `Seal` or `Landed` packet.
    pub fn heed(&mut self, connection: &mut Connection, packet: &Packet) -> io::Result<()> {
        let [len, tag, rail, ..] = packet.head.words;
        let kind = packet.head.kind;
        let passage = if kind == Kind::Seal { &mut connection.borrowed } else { &mut connection.lent };
        let passage = passage.as_mut().ok_or_else(garbled)?;
        let len = len as usize;
        let rail = rail as usize;
        match kind {
            Kind::Decline => passage.is_declined = true,
            Kind::Grant if len <= passage.ungranted() && rail < self.ports.len() => {
                let endpoint = &mut self.ports[rail];
                let data = passage.data.wrapping_add(passage.granted).cast_mut();
                let peer = match self.peers.entry((connection.key.world_rank, rail)) {
                    Entry::Occupied(known) => *known.get(),
                    Entry::Vacant(room) => *room.insert(endpoint.insert(packet.body.bytes())?),
                };
                let buffer = Buffer { data, len, region: passage.regions[rail] };
                self.tokens += 1;
                passage.granted += len;
                self.pieces.insert(self.tokens, Piece { key: connection.key, rail, buffer, to: Some((peer, tag)) });
                passage.pieces.push_back((self.tokens, len));
                self.unconfirmed += len;
                self.backlog.push(self.tokens);
            }
            Kind::Seal | Kind::Landed if len <= passage.granted - passage.theirs => {
                passage.theirs += len;
                self.unconfirmed -= len;
            }
            _ => return Err(garbled()),
        }
        Ok(())
    }

    /// Polls the provider, and confirms the pieces that are done. Says whether any has ended.
    pub fn poll(&mut self, connections: &mut BTreeMap<Key, Connection>, packet_io: &mut PacketIo) -> io::Result<bool> {
        self.refused.take_if(|key| connections.get(key).is_none_or(|connection| connection.borrowed.is_none()));
        self.backlog.retain(|&token| {
            let Some(&Piece { rail, buffer, to: Some((peer, tag)), .. }) = self.pieces.get(&token) else {
                return false;
            };
            // SAFETY: the piece is within what was promised to `lend`.
            match unsafe { self.ports[rail].send(buffer, peer, Some(tag), token) } {
                Ok(is_started) => !is_started,
                Err(error) => {
                    self.completions.push(Completion { token, outcome: Err(error) });
                    false
                }
            }
        });
        self.ports.iter_mut().try_for_each(|endpoint| endpoint.poll(&mut self.completions))?;
        let has_moved = !self.completions.is_empty();
        for Completion { token, outcome } in self.completions.drain(..) {
            let Some(&Piece { key, rail, buffer, to }) = self.pieces.get(&token) else { continue };
            let Some(connection) = connections.get_mut(&key) else { continue };
            match outcome {
                Ok(len) if to.is_some() || len == buffer.len => self.pieces.remove(&token),
                // The piece stays, so that none after it is confirmed either.
                failure => {
                    connection.doubt(&failure.err().unwrap_or_else(garbled));
                    continue;
                }
            };
            if to.is_none() {
                // SAFETY: the region was this transfer's alone.
                unsafe { self.ports[rail].release(buffer.region) };
            }
            let (passage, kind) = if to.is_some() {
                (&mut connection.lent, Kind::Seal)
            } else {
                (&mut connection.borrowed, Kind::Landed)
            };
            let Some(passage) = passage else { continue };
            let done =
                std::iter::from_fn(|| passage.pieces.pop_front_if(|(token, _)| !self.pieces.contains_key(token)));
            let bytes: usize = done.map(|(_, len)| len).sum();
            passage.ours += bytes;
            if bytes > 0 {
                connection.say(kind, bytes, packet_io);
            }
        }
        Ok(has_moved)
    }
}
