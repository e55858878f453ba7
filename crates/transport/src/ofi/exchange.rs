//! What is behind a station's lock: it hands each packet to its line.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tutti_ofi::{Port, local};
use tutti_plan::Rank;
use tutti_settings::{Level, Settings};

use super::direct::{Direct, garbled};
use super::line::{Line, gone};
use super::packet::{Head, Key, Kind, Packet};
use super::stall;
use super::wire::{Event, Wire};
use crate::connect::switchboard::Inbox;
use crate::shm::process::Process;

/// How long a packet that belongs to no open line is tried, and a line's last packet waited for.
const LAST_WORDS: Duration = Duration::from_millis(150);
/// From this length on, a copy goes direct; in the test mode, from far less.
const DIRECT_BYTES: [usize; 2] = [1 << 20, 48 << 10];
/// The most communicators on a station that have ports of their own. NICs have only some hundreds.
const MOST_DIRECT: usize = 8;

pub struct Exchange {
    pub lines: BTreeMap<Key, Line>,
    /// The communicators that are here.
    inboxes: BTreeMap<u64, Arc<Inbox>>,
    pub directs: BTreeMap<u64, Direct>,
    pub wire: Wire,
    /// The probes and the lines' last packets that have had no reply, and how long to wait for one.
    pub unanswered: BTreeMap<Key, Instant>,
    pub direct_bytes: usize,
    /// How many communicators may have ports of their own.
    most_direct: usize,
    /// Between the questions about a line on which nothing comes.
    pub pause: Duration,
    is_strict: bool,
    /// A direct copy that cannot be set up is still to get its one warning.
    should_warn: bool,
    /// Why the provider cannot go on at all.
    failure: Option<String>,
    own: Arc<Process>,
    /// A thread may be asleep until something happens here.
    pub has_sleeper: bool,
    /// The station's thread is not looking at the clock, and must be told when the program comes.
    pub is_resting: bool,
    events: Vec<Event>,
}

// SAFETY: its pointers are to its own pool, and to buffers that callers have promised to keep valid.
unsafe impl Send for Exchange {}

impl Exchange {
    pub fn new(mut wire: Wire, own: Arc<Process>, settings: &Settings) -> Self {
        let (lines, inboxes, directs, unanswered, failure, events) = Default::default();
        let is_strict = settings.ofi_strict;
        // A 2 MiB allgather over `tcp` took a third longer direct, and half as long over `shm`. A NIC may open the
        // buffers that are registered with it to others.
        let is_direct = settings.ofi_direct.unwrap_or(wire.ports().all(|port| port.offer().core() == "shm"));
        let direct_bytes = if is_direct { DIRECT_BYTES[usize::from(is_strict)] } else { usize::MAX };
        let (has_sleeper, is_resting) = (false, false);
        Self {
            lines,
            inboxes,
            directs,
            wire,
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

    /// Takes packets for the communicator of `inbox` from now on, and tells it of callers.
    pub fn admit(&mut self, inbox: Arc<Inbox>) {
        self.inboxes.insert(inbox.tag, inbox);
    }

    /// Opens a line for the communicator's rank `rank`, unless the peer has.
    pub fn open(&mut self, key: Key, rank: Rank) {
        if !self.lines.contains_key(&key) {
            let line = self.lines.entry(key).or_insert(Line::new(key, self.wire.rails()));
            line.ask(Kind::Hello, rank as usize, &mut self.wire);
        }
    }

    /// Asks the rank at `place`, on each rail, about a communicator that does not exist.
    pub fn probe(&mut self, place: Rank, deadline: Instant) {
        for rail in 0..self.wire.rails() {
            let key = Key { tag: 0, place, channel: rail as u8 };
            self.unanswered.insert(key, deadline);
            self.wire.send_stray(Head { key, kind: Kind::Hello, number: 0, credit: 0, words: [0; 5] }, rail, deadline);
        }
    }

    /// Sees to it that the communicator has ports of its own, if it can have them. Says whether it has.
    pub fn open_direct(&mut self, tag: u64) -> bool {
        if !self.directs.contains_key(&tag) && self.directs.len() < self.most_direct {
            match Direct::open(&mut self.wire, self.is_strict) {
                Ok(direct) => _ = self.directs.insert(tag, direct),
                Err(cause) => {
                    self.most_direct = self.directs.len();
                    self.warn_of_packets(&cause);
                }
            }
        }
        self.directs.contains_key(&tag)
    }

    /// Says, once, why a long copy is not direct.
    #[cold]
    pub fn warn_of_packets(&mut self, cause: &io::Error) {
        if std::mem::take(&mut self.should_warn) {
            Level::Warn.write(format_args!("a long copy goes in packets, since it cannot be direct: {cause}"));
        }
    }

    /// Ends a communicator's lines, and all that the provider does with its callers' buffers.
    pub fn close(&mut self, tag: u64) {
        let (now, wire) = (Instant::now(), &mut self.wire);
        self.inboxes.remove(&tag);
        wire.kin.retire(self.directs.remove(&tag).into_iter().flat_map(|direct| direct.ports));
        self.unanswered.retain(|_, expiry| *expiry > now);
        wire.abandon(Key::all(tag), now + LAST_WORDS);
        for (key, mut line) in self.lines.extract_if(Key::all(tag), |_, _| true) {
            if line.is_heard() {
                wire.send_stray(line.head(Kind::End, [0; 5]), 0, now + LAST_WORDS);
                self.unanswered.extend((!line.is_parting).then_some((key, now + LAST_WORDS)));
            }
            line.clear(wire);
        }
    }

    /// The ports that may have something to do.
    pub fn ports(&mut self) -> impl Iterator<Item = &mut Port> {
        self.wire.ports().chain(self.directs.values_mut().filter(|it| it.is_busy()).flat_map(|it| &mut it.ports))
    }

    /// Removes the ports' files, for a process that may end without closing them.
    pub fn unlink(&mut self) {
        self.wire.ports().chain(self.directs.values_mut().flat_map(|it| &mut it.ports)).for_each(|port| port.unlink());
        self.wire.kin.unlink();
    }

    pub fn is_retrying(&self) -> bool {
        self.wire.is_retrying() || self.directs.values().any(Direct::is_retrying)
    }

    /// Fails if the provider has.
    pub fn check(&self) -> io::Result<()> {
        self.failure.as_ref().map_or(Ok(()), |cause| Err(local(cause)))
    }

    /// Gives the provider a turn. Says whether anything happened.
    pub fn poll(&mut self) -> bool {
        let has_moved = self.failure.is_none()
            && self.try_poll().unwrap_or_else(|error| (self.failure = Some(error.to_string()), true).1);
        if has_moved && std::mem::take(&mut self.has_sleeper) {
            self.own.arena.header().bell.ring();
        }
        has_moved
    }

    fn try_poll(&mut self) -> io::Result<bool> {
        self.wire.poll()?;
        let mut has_moved = !self.wire.events.is_empty();
        if has_moved {
            let mut events = std::mem::replace(&mut self.wire.events, std::mem::take(&mut self.events));
            for event in events.drain(..) {
                match event {
                    Event::Came(packet, rail) => self.receive(packet, rail),
                    Event::Sent { key, is_data, outcome } => {
                        _ = self.lines.get_mut(&key).map(|line| line.sent(is_data, outcome));
                    }
                    Event::Refused(key) => {
                        let error = io::Error::other("the provider has found no way to it for a minute");
                        self.lines.get_mut(&key).into_iter().for_each(|line| line.query(&error, &mut self.wire));
                    }
                    Event::Lost(error) => self.lines.values_mut().for_each(|line| line.query(&error, &mut self.wire)),
                }
            }
            self.events = events;
        }
        for direct in self.directs.values_mut().filter(|direct| direct.is_busy()) {
            has_moved |= direct.poll(&mut self.lines, &mut self.wire)?;
        }
        Ok(has_moved)
    }

    fn receive(&mut self, packet: Packet, rail: usize) {
        let (Head { key, kind, .. }, wire) = (packet.head, &mut self.wire);
        let inbox = self.inboxes.get(&key.tag).filter(|_| kind != Kind::Gone);
        if kind == Kind::End || (inbox.is_none() && kind.is_question()) {
            wire.send_stray(Head { kind: Kind::Gone, ..packet.head }, rail, Instant::now() + LAST_WORDS);
        }
        let Some(inbox) = inbox else {
            if matches!(kind, Kind::Gone | Kind::End) {
                self.unanswered.remove(&key);
                self.lines.get_mut(&key).into_iter().for_each(|line| line.doubt(&gone()));
            }
            return wire.discard(packet.body);
        };
        let line = self.lines.entry(key).or_insert_with(|| Line::new(key, wire.rails()));
        if let Err(packet) = line.admit(packet, wire) {
            line.doubt(&garbled());
            return wire.discard(packet.body);
        }
        while let Some(packet) = line.next(wire) {
            match packet.head.kind {
                Kind::Hello => inbox.note_caller(packet.head.words[0] as Rank, key.channel.into()),
                Kind::Grant | Kind::Decline | Kind::Seal | Kind::Landed => {
                    let heeded =
                        self.directs.get_mut(&key.tag).ok_or_else(garbled).and_then(|it| it.heed(line, &packet));
                    heeded.unwrap_or_else(|error| line.doubt(&error));
                }
                _ => {}
            }
            wire.discard(packet.body);
        }
    }
}
