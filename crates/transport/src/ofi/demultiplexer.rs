//! The state behind a worker's lock. It polls the provider, and hands each received packet to its connection.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tutti_sys::rank::WorldRank;

use tutti_ofi::{Endpoint, local};
use tutti_plan::Rank;
use tutti_settings::{Level, Settings};

use super::connection::{Connection, gone};
use super::direct::{Direct, garbled};
use super::packet::{Head, Key, Kind, Packet};
use super::packet_io::{Event, PacketIo};
use super::stall;
use crate::connect::connection_manager::AcceptedConnections;
use crate::shm::process::Process;

/// How long to retry a packet that belongs to no open connection. Also how long to wait for the reply to a connection's
/// last packet.
const LAST_WORDS: Duration = Duration::from_millis(150);
/// From this length on, a copy goes direct; in the test mode, from far less.
const DIRECT_BYTES: [usize; 2] = [1 << 20, 48 << 10];
/// The most communicators on a worker that have libfabric endpoints of their own. NICs have only some hundreds.
const MOST_DIRECT: usize = 8;

pub struct Demultiplexer {
    pub connections: BTreeMap<Key, Connection>,
    /// The communicators that are here.
    communicators: BTreeMap<u64, Arc<AcceptedConnections>>,
    pub directs: BTreeMap<u64, Direct>,
    pub packet_io: PacketIo,
    /// The probes and the connections' last packets that have had no reply, and how long to wait for one.
    pub unanswered: BTreeMap<Key, Instant>,
    pub direct_bytes: usize,
    /// How many communicators may have endpoints of their own.
    most_direct: usize,
    /// The time between two queries on a connection that receives nothing.
    pub pause: Duration,
    is_strict: bool,
    /// Whether to warn when a direct copy cannot be set up. It is cleared by the first warning.
    should_warn: bool,
    /// Why the provider cannot go on at all.
    failure: Option<String>,
    own: Arc<Process>,
    /// A thread may be asleep until something happens here.
    pub has_sleeper: bool,
    /// The worker's thread is in a long sleep, and must be woken when a thread of the program takes the lock.
    pub is_resting: bool,
    events: Vec<Event>,
}

// SAFETY: its pointers are to its own pool, and to buffers that callers have promised to keep valid.
unsafe impl Send for Demultiplexer {}

impl Demultiplexer {
    pub fn new(mut packet_io: PacketIo, own: Arc<Process>, settings: &Settings) -> Self {
        let (connections, communicators, directs, unanswered, failure, events) = Default::default();
        let is_strict = settings.ofi_strict;
        // A 2 MiB allgather over `tcp` took a third longer direct, and half as long over `shm`. A NIC may open the
        // buffers that are registered with it to others.
        let is_direct =
            settings.ofi_direct.unwrap_or(packet_io.ports().all(|endpoint| endpoint.offer().core() == "shm"));
        let direct_bytes = if is_direct { DIRECT_BYTES[usize::from(is_strict)] } else { usize::MAX };
        let has_sleeper = false;
        let is_resting = false;
        Self {
            connections,
            communicators,
            directs,
            packet_io,
            unanswered,
            direct_bytes,
            most_direct: MOST_DIRECT,
            pause: stall::pause(settings.timeout),
            is_strict,
            should_warn: settings.log >= Level::Warn,
            failure,
            own,
            has_sleeper,
            is_resting,
            events,
        }
    }

    /// Takes packets for the communicator of `accepted` from now on, and tells it of peers that connect.
    pub fn admit(&mut self, accepted: Arc<AcceptedConnections>) {
        self.communicators.insert(accepted.context_id, accepted);
    }

    /// Opens a connection for the communicator's rank `rank`, unless the peer has.
    pub fn open(&mut self, key: Key, rank: Rank) {
        if !self.connections.contains_key(&key) {
            let connection = self.connections.entry(key).or_insert(Connection::new(key, self.packet_io.rails()));
            connection.ask(Kind::Hello, rank as usize, &mut self.packet_io);
        }
    }

    /// Asks the rank at `world_rank`, on each rail, about a communicator that does not exist. The `Gone` reply shows
    /// that the rail works.
    pub fn probe(&mut self, world_rank: WorldRank, deadline: Instant) {
        for rail in 0..self.packet_io.rails() {
            let key = Key { context_id: 0, world_rank, channel: rail as u8 };
            self.unanswered.insert(key, deadline);
            self.packet_io.send_stray(
                Head { key, kind: Kind::Hello, number: 0, credit: 0, words: [0; 5] },
                rail,
                deadline,
            );
        }
    }

    /// Opens the communicator's own endpoints for direct copies, if it has none and the limit allows. Returns whether
    /// it has them.
    pub fn open_direct(&mut self, context_id: u64) -> bool {
        if !self.directs.contains_key(&context_id) && self.directs.len() < self.most_direct {
            match Direct::open(&mut self.packet_io, self.is_strict) {
                Ok(direct) => _ = self.directs.insert(context_id, direct),
                Err(cause) => {
                    self.most_direct = self.directs.len();
                    self.warn_of_packets(&cause);
                }
            }
        }
        self.directs.contains_key(&context_id)
    }

    /// Says, once, why a long copy is not direct.
    #[cold]
    pub fn warn_of_packets(&mut self, cause: &io::Error) {
        if std::mem::take(&mut self.should_warn) {
            Level::Warn.write(format_args!("a long copy goes in packets, since it cannot be direct: {cause}"));
        }
    }

    /// Ends a communicator's connections, and all that the provider does with its callers' buffers.
    pub fn close(&mut self, context_id: u64) {
        let now = Instant::now();
        let packet_io = &mut self.packet_io;
        self.communicators.remove(&context_id);
        packet_io.deferred_close.retire(self.directs.remove(&context_id).into_iter().flat_map(|direct| direct.ports));
        self.unanswered.retain(|_, expiry| *expiry > now);
        packet_io.abandon(Key::all(context_id), now + LAST_WORDS);
        for (key, mut connection) in self.connections.extract_if(Key::all(context_id), |_, _| true) {
            if connection.is_heard() {
                packet_io.send_stray(connection.head(Kind::End, [0; 5]), 0, now + LAST_WORDS);
                self.unanswered.extend((!connection.is_parting).then_some((key, now + LAST_WORDS)));
            }
            connection.clear(packet_io);
        }
    }

    /// The endpoints that may have something to do.
    pub fn ports(&mut self) -> impl Iterator<Item = &mut Endpoint> {
        self.packet_io.ports().chain(self.directs.values_mut().filter(|it| it.is_busy()).flat_map(|it| &mut it.ports))
    }

    /// Removes the endpoints' files in `/dev/shm`, for a process that may end without closing them.
    pub fn unlink(&mut self) {
        self.packet_io
            .ports()
            .chain(self.directs.values_mut().flat_map(|it| &mut it.ports))
            .for_each(|endpoint| endpoint.unlink());
        self.packet_io.deferred_close.unlink();
    }

    pub fn is_retrying(&self) -> bool {
        self.packet_io.is_retrying() || self.directs.values().any(Direct::is_retrying)
    }

    /// Fails if the provider has.
    pub fn check(&self) -> io::Result<()> {
        self.failure.as_ref().map_or(Ok(()), |cause| Err(local(cause)))
    }

    /// Polls the provider. Returns whether anything happened.
    pub fn poll(&mut self) -> bool {
        let has_moved = self.failure.is_none()
            && self.try_poll().unwrap_or_else(|error| {
                self.failure = Some(error.to_string());
                true
            });
        if has_moved && std::mem::take(&mut self.has_sleeper) {
            self.own.arena.header().notifier.notify();
        }
        has_moved
    }

    fn try_poll(&mut self) -> io::Result<bool> {
        self.packet_io.poll()?;
        let mut has_moved = !self.packet_io.events.is_empty();
        if has_moved {
            let mut events = std::mem::replace(&mut self.packet_io.events, std::mem::take(&mut self.events));
            for event in events.drain(..) {
                match event {
                    Event::Came(packet, rail) => self.receive(packet, rail),
                    Event::Sent { key, is_data, outcome } => {
                        _ = self.connections.get_mut(&key).map(|connection| connection.sent(is_data, outcome));
                    }
                    Event::Refused(key) => {
                        let error = io::Error::other("the provider has found no way to it for a minute");
                        self.connections
                            .get_mut(&key)
                            .into_iter()
                            .for_each(|connection| connection.query(&error, &mut self.packet_io));
                    }
                    Event::Lost(error) => self
                        .connections
                        .values_mut()
                        .for_each(|connection| connection.query(&error, &mut self.packet_io)),
                }
            }
            self.events = events;
        }
        for direct in self.directs.values_mut().filter(|direct| direct.is_busy()) {
            has_moved |= direct.poll(&mut self.connections, &mut self.packet_io)?;
        }
        Ok(has_moved)
    }

    fn receive(&mut self, packet: Packet, rail: usize) {
        let Head { key, kind, .. } = packet.head;
        let packet_io = &mut self.packet_io;
        let accepted = self.communicators.get(&key.context_id).filter(|_| kind != Kind::Gone);
        if kind == Kind::End || (accepted.is_none() && kind.is_question()) {
            packet_io.send_stray(Head { kind: Kind::Gone, ..packet.head }, rail, Instant::now() + LAST_WORDS);
        }
        let Some(accepted) = accepted else {
            if matches!(kind, Kind::Gone | Kind::End) {
                self.unanswered.remove(&key);
                self.connections.get_mut(&key).into_iter().for_each(|connection| connection.doubt(&gone()));
            }
            return packet_io.discard(packet.body);
        };
        let connection = self.connections.entry(key).or_insert_with(|| Connection::new(key, packet_io.rails()));
        if let Err(packet) = connection.admit(packet, packet_io) {
            connection.doubt(&garbled());
            return packet_io.discard(packet.body);
        }
        while let Some(packet) = connection.next(packet_io) {
            match packet.head.kind {
                Kind::Hello => accepted.note_caller(packet.head.words[0] as Rank, key.channel.into()),
                Kind::Grant | Kind::Decline | Kind::Seal | Kind::Landed => {
                    let heeded = self
                        .directs
                        .get_mut(&key.context_id)
                        .ok_or_else(garbled)
                        .and_then(|it| it.heed(connection, &packet));
                    heeded.unwrap_or_else(|error| connection.doubt(&error));
                }
                _ => {}
            }
            packet_io.discard(packet.body);
        }
    }
}
