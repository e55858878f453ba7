//! The failure detector's connections: made when there is something to say, and closed when idle unless they keep
//! watch.

use std::collections::HashMap;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tutti_transport::rank_map::WorldRank;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Socket, TcpKeepalive};
use tutti_transport::connect::address::AddressTable;
use tutti_transport::connect::connection_manager::{FAILURE_DETECTOR, purpose};
use tutti_transport::connect::handshake::{Key, is_wrong_key, was_dropped};
use tutti_transport::connect::handshake_poller::{Event, HandshakePoller, Token};
use tutti_transport::connect::rail::Rail;

use super::message::Message;
use crate::health::snapshot::ExitReason;

/// How long a connection that keeps no watch stays open with nothing said.
const IDLE: Duration = Duration::from_millis(500);
/// How long a stopped process gets to take a call, or to close its end.
const ABANDONED: Duration = Duration::from_secs(30);
/// Room for three agreement states' worth of the largest job's ranks.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// What has come of the connections with the rank at some world rank.
pub enum PeerEvent {
    Received(Message),
    /// These messages could not be sent; it is certain that nobody listens there if `is_vacant`.
    Undelivered {
        messages: Vec<Message>,
        is_vacant: bool,
    },
    /// A watched connection has ended without a goodbye.
    Severed(ExitReason),
}

/// Each message is its length in four bytes, and then its value in postcard's encoding.
struct Wire {
    socket: Socket,
    peer: WorldRank,
    inbound: Vec<u8>,
    outbound: Vec<u8>,
    used: Instant,
    /// Whether this end, and the other, have sent `Watch`.
    has_promised: bool,
    is_watched: bool,
    /// This end has been shut. The other may not know yet, so it is still read.
    is_closing: bool,
}

impl Wire {
    fn new(socket: Socket, peer: WorldRank) -> Self {
        let (inbound, outbound, has_promised, is_watched, is_closing) = Default::default();
        Self { socket, peer, inbound, outbound, used: Instant::now(), has_promised, is_watched, is_closing }
    }

    fn send(&mut self, message: &Message, timeout: Duration) {
        if matches!(message, Message::Watch) && !std::mem::replace(&mut self.has_promised, true) {
            // The kernels probe each other, so a process that is merely stopped is not taken for a silent host.
            let pause = Duration::from_secs((timeout.as_secs() / 10).clamp(1, 60));
            let limit = timeout.saturating_sub(pause).clamp(Duration::from_secs(2), Duration::from_secs(1 << 20));
            // Where these are refused, a silent host is still found by the calls that wait for it.
            let _ = self.socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(pause).with_interval(pause));
            let _ = self.socket.set_tcp_user_timeout(Some(limit));
        }
        let bytes = postcard::to_stdvec(message).expect("plain values encode");
        self.outbound.extend((bytes.len() as u32).to_le_bytes().into_iter().chain(bytes));
        self.used = Instant::now();
    }

    /// Writes and reads what it can. Returns how the connection has ended, if it has.
    fn pump(&mut self, timeout: Duration, mut deliver: impl FnMut(Message)) -> Option<io::Error> {
        let is_final = |error: &io::Error| error.kind() != io::ErrorKind::WouldBlock;
        let mut end = None;
        if !self.outbound.is_empty() {
            match self.socket.send_with_flags(&self.outbound, libc::MSG_NOSIGNAL) {
                Ok(sent) => drop(self.outbound.drain(..sent)),
                Err(error) => end = Some(error).filter(is_final),
            }
        }
        // Even after a failed write, since a goodbye may have come before it.
        let ended = (&self.socket).read_to_end(&mut self.inbound).err().unwrap_or(io::ErrorKind::UnexpectedEof.into());
        let mut read = 0;
        while let Some((&len, rest)) = self.inbound[read..].split_first_chunk() {
            let len = u32::from_le_bytes(len) as usize;
            let message = match rest.get(..len) {
                None if len <= MAX_MESSAGE_BYTES => break,
                bytes => bytes.and_then(|bytes| postcard::from_bytes(bytes).ok()),
            };
            read = read + 4 + len;
            self.used = Instant::now();
            match message {
                None => return Some(io::ErrorKind::InvalidData.into()),
                Some(Message::Watch) if self.is_closing => {}
                Some(Message::Watch) => {
                    self.is_watched = true;
                    if !self.has_promised {
                        self.send(&Message::Watch, timeout);
                    }
                }
                Some(message) => {
                    self.is_watched &= !matches!(message, Message::Goodbye);
                    deliver(message);
                }
            }
        }
        self.inbound.drain(..read);
        end.or(Some(ended).filter(is_final))
    }

    fn expiry(&self) -> Option<Instant> {
        let is_busy = self.has_promised || !self.outbound.is_empty();
        (!is_busy).then(|| self.used + if self.is_closing { ABANDONED } else { IDLE })
    }
}

/// A call that has not been answered, and the messages that wait for it.
struct Dial {
    token: Token,
    since: Instant,
    queue: Vec<Message>,
}

/// How this rank calls others: on the first rail, at the first endpoint.
pub struct Dialer {
    pub world_rank: WorldRank,
    pub key: Key,
    pub rail: Rail,
    pub table: Arc<AddressTable>,
    /// How long a host may be silent.
    pub timeout: Duration,
}

pub struct Wires {
    dialer: Dialer,
    handshake_poller: HandshakePoller<WorldRank>,
    wires: Vec<Wire>,
    dials: HashMap<WorldRank, Dial>,
    peer_events: Vec<(WorldRank, PeerEvent)>,
}

impl Wires {
    pub fn new(dialer: Dialer) -> io::Result<Self> {
        Ok(Self {
            dialer,
            handshake_poller: HandshakePoller::new()?,
            wires: Vec::new(),
            dials: HashMap::new(),
            peer_events: Vec::new(),
        })
    }

    /// Takes over a connection that `peer` has made.
    pub fn adopt(&mut self, peer: WorldRank, socket: Socket) {
        self.wires.push(Wire::new(socket, peer));
    }

    pub fn send(&mut self, peer: WorldRank, message: Message) {
        let open = self.wires.iter_mut().filter(|wire| wire.peer == peer && !wire.is_closing);
        if let Some(wire) = open.max_by_key(|wire| wire.has_promised) {
            return wire.send(&message, self.dialer.timeout);
        }
        if let Some(dial) = self.dials.get_mut(&peer) {
            return dial.queue.push(message);
        }
        let Dialer { world_rank, key, rail, table, .. } = &self.dialer;
        let socket = rail.dial(table.address(peer, 0, 0));
        match socket.and_then(|socket| {
            self.handshake_poller.call(socket, *key, purpose(0, world_rank.0, peer.0, FAILURE_DETECTOR, 0), peer)
        }) {
            Ok(token) => _ = self.dials.insert(peer, Dial { token, since: Instant::now(), queue: vec![message] }),
            Err(error) => self.give_up(peer, vec![message], &error),
        }
    }

    /// Sends to the ranks that need no calling.
    pub fn send_connected(&mut self, message: &Message) {
        let open = self.wires.iter_mut().filter(|wire| !wire.is_closing);
        open.for_each(|wire| wire.send(message, self.dialer.timeout));
    }

    /// Writes what the open connections still hold, and closes them.
    ///
    /// A connection that is still being made is abandoned. Its peer would get `Watch` and no `Goodbye`, and so take
    /// this rank for dead.
    pub fn close(mut self) {
        for wire in &mut self.wires {
            wire.pump(self.dialer.timeout, drop);
        }
    }

    fn give_up(&mut self, peer: WorldRank, messages: Vec<Message>, error: &io::Error) {
        let is_vacant = error.kind() == io::ErrorKind::ConnectionRefused || is_wrong_key(error);
        self.peer_events.push((peer, PeerEvent::Undelivered { messages, is_vacant }));
    }

    /// Whether a watch with `peer` is under way, and if so whether both ends keep it.
    pub fn watch(&self, peer: WorldRank) -> Option<bool> {
        let is_asked = |dial: &Dial| dial.queue.iter().any(|message| matches!(message, Message::Watch));
        let promised = self.wires.iter().filter(|wire| wire.peer == peer && wire.has_promised);
        promised.map(|wire| wire.is_watched).max().or(self.dials.get(&peer).is_some_and(is_asked).then_some(false))
    }

    /// Whether any news has yet to reach the kernel.
    pub fn holds_news(&self) -> bool {
        self.dials.values().flat_map(|dial| &dial.queue).any(Message::is_news)
            || self.wires.iter().any(|wire| !wire.outbound.is_empty())
            || !self.peer_events.is_empty()
    }

    /// Sleeps until there is something to do, `other` is readable, or `limit` has come.
    pub fn sleep(&self, other: BorrowedFd<'_>, limit: Option<Instant>) {
        let events =
            |wire: &Wire| if wire.outbound.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
        let wires = self.wires.iter().map(|wire| PollFd::new(&wire.socket, events(wire)));
        let mut watched: Vec<_> = wires
            .chain([other, self.handshake_poller.as_fd()].map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)))
            .collect();
        let expiries =
            self.wires.iter().filter_map(Wire::expiry).chain(self.dials.values().map(|it| it.since + ABANDONED));
        let limit = expiries.chain(limit).chain((!self.peer_events.is_empty()).then(Instant::now)).min();
        let left = limit.and_then(|limit| Timespec::try_from(limit.saturating_duration_since(Instant::now())).ok());
        // An interrupted sleep is a short one.
        let _ = poll(&mut watched, left.as_ref());
    }

    /// Does what can be done without waiting.
    pub fn pump(&mut self) -> Vec<(WorldRank, PeerEvent)> {
        let timeout = self.dialer.timeout;
        let now = Instant::now();
        for event in self.handshake_poller.pump() {
            let Event::Answered(peer, answer) = event else { continue };
            let Some(Dial { queue, .. }) = self.dials.remove(&peer) else { continue };
            match answer {
                Ok((_, socket)) => {
                    let wire = self.wires.push_mut(Wire::new(socket, peer));
                    queue.iter().for_each(|message| wire.send(message, timeout));
                }
                Err(error) => self.give_up(peer, queue, &error),
            }
        }
        for (peer, dial) in self.dials.extract_if(|_, dial| dial.since + ABANDONED <= now).collect::<Vec<_>>() {
            self.handshake_poller.cancel(dial.token);
            self.give_up(peer, dial.queue, &io::ErrorKind::TimedOut.into());
        }
        self.wires.retain_mut(|wire| {
            let peer = wire.peer;
            if let Some(end) = wire.pump(timeout, |message| self.peer_events.push((peer, PeerEvent::Received(message))))
            {
                let is_closed = was_dropped(&end);
                let exit_reason = if is_closed { ExitReason::Died } else { ExitReason::Silent };
                self.peer_events.extend(wire.is_watched.then_some((peer, PeerEvent::Severed(exit_reason))));
                return false;
            }
            wire.expiry().is_none_or(|expiry| now < expiry)
                || (!std::mem::replace(&mut wire.is_closing, true) && wire.socket.shutdown(Shutdown::Write).is_ok())
        });
        std::mem::take(&mut self.peer_events)
    }
}
