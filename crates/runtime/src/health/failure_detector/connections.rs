//! The failure detector's connections: the watches, and those for messages, which are closed when idle.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use tutti_control::{DialError, Ending, Event, Keepalive, WatchId};
use tutti_sys::poll::sleep;
use tutti_sys::rank::WorldRank;
use tutti_transport::connect::address::AddressTable;
use tutti_transport::connect::connection::Connection;
use tutti_transport::connect::connection_manager::{ADMITTED, purpose};
use tutti_transport::connect::detector_queue::Role;
use tutti_transport::connect::framed::Framed;
use tutti_transport::connect::handshake::{Credentials, is_outage, was_refused};
use tutti_transport::connect::handshake_poller::{self, HandshakePoller, Token};
use tutti_transport::connect::rail::Rail;

use super::message::{Insight, Message, OnWatch};

/// How long a dial waits for the other host. A new dial soon finds that an outage is over, where TCP would not.
const DIALLING: Duration = Duration::from_secs(1);
/// For the same reason a connection for messages is given up this soon, if the other host does not answer.
const UNANSWERED: Duration = Duration::from_secs(2);
/// How long a connection for messages stays open with nothing said.
const IDLE: Duration = Duration::from_secs(2);
/// How long a stopped process gets to take a call, or to close its end.
const ABANDONED: Duration = Duration::from_secs(30);
/// Room for many sets of the largest job's ranks.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// What the connections have brought.
pub enum Input {
    Event(Event),
    Message(WorldRank, Message),
}

impl Input {
    /// Those are of no concern to the program's threads.
    pub fn is_charges(&self) -> bool {
        matches!(self, Self::Message(_, Message::Insight(Insight::Charges { .. })))
    }
}

/// How this rank calls others: on the first rail, at the first endpoint.
pub struct Dialer {
    pub world_rank: WorldRank,
    pub credentials: Credentials,
    pub rail: Rail,
    pub table: Arc<AddressTable>,
    /// How long a host may be silent.
    pub timeout: Duration,
}

/// A connection for messages.
struct Messenger {
    framed: Framed,
    peer: WorldRank,
    used: Instant,
    /// This end has been shut. The other may not know yet, so it is still read.
    is_closing: bool,
}

impl Messenger {
    fn expiry(&self) -> Instant {
        self.used + if self.is_closing || self.framed.has_unsent() { ABANDONED } else { IDLE }
    }
}

/// A call that has not been answered, and the messages that wait for it.
struct Dial {
    token: Token,
    expiry: Instant,
    has_reached_host: bool,
    queue: Vec<Message>,
}

impl Dial {
    /// Whether the node is not to hear of its failure.
    fn is_for_insight(&self) -> bool {
        !self.queue.is_empty() && self.queue.iter().all(|message| matches!(message, Message::Insight(_)))
    }
}

pub struct Connections {
    dialer: Dialer,
    handshake_poller: HandshakePoller<(WorldRank, Role)>,
    dials: HashMap<(WorldRank, Role), Dial>,
    messengers: Vec<Messenger>,
    watches: BTreeMap<WatchId, (WorldRank, Framed)>,
    watches_made: WatchId,
    inputs: Vec<Input>,
}

fn dial_error(error: &io::Error) -> DialError {
    match error {
        _ if was_refused(error) => DialError::Refused,
        _ if is_outage(error) => DialError::Unanswered,
        _ => DialError::Inconclusive,
    }
}

impl Connections {
    pub fn new(dialer: Dialer) -> io::Result<Self> {
        Ok(Self {
            dialer,
            handshake_poller: HandshakePoller::new()?,
            dials: HashMap::new(),
            messengers: Vec::new(),
            watches: BTreeMap::new(),
            watches_made: 0,
            inputs: Vec::new(),
        })
    }

    fn report(&mut self, event: Event) {
        self.inputs.push(Input::Event(event));
    }

    /// Takes over a connection with `peer`, whichever of the two has made it.
    pub fn adopt(&mut self, peer: WorldRank, role: Role, connection: Connection) {
        if peer.index() >= self.dialer.table.hosts().len() {
            return;
        }
        let event = match role {
            Role::Messages => {
                connection.give_up_after(UNANSWERED);
                let framed = Framed::new(connection);
                self.messengers.push(Messenger { framed, peer, used: Instant::now(), is_closing: false });
                Event::Reached(peer)
            }
            Role::Watch => {
                let Keepalive { interval, limit } = Keepalive::new(self.dialer.timeout);
                connection.keep_alive(interval);
                connection.give_up_after(limit);
                self.watches_made += 1;
                self.watches.insert(self.watches_made, (peer, Framed::new(connection)));
                Event::WatchOpened(self.watches_made, peer)
            }
        };
        self.report(event);
    }

    /// Calls `peer`, unless a call for that role is under way.
    pub fn dial(&mut self, peer: WorldRank, role: Role) {
        if let Err(error) = self.try_dial(peer, role) {
            self.report_failure(peer, role, dial_error(&error));
        }
    }

    fn try_dial(&mut self, peer: WorldRank, role: Role) -> io::Result<()> {
        if self.dials.contains_key(&(peer, role)) {
            return Ok(());
        }
        let Dialer { world_rank, credentials, rail, table, .. } = &self.dialer;
        let purpose = purpose(*world_rank, peer, role as u32);
        let socket = rail.dial(table.address(peer, 0, 0))?;
        let token = self.handshake_poller.call(socket, *credentials, purpose, (peer, role))?;
        let dial = Dial { token, expiry: Instant::now() + DIALLING, has_reached_host: false, queue: Vec::new() };
        self.dials.insert((peer, role), dial);
        Ok(())
    }

    fn report_failure(&mut self, peer: WorldRank, role: Role, error: DialError) {
        self.report(if role == Role::Watch {
            Event::WatchFailed(peer, error)
        } else {
            Event::Undelivered(peer, error)
        });
    }

    /// Sends a message, if it can.
    pub fn send(&mut self, peer: WorldRank, mut message: Message) {
        let Some(at) = self.messengers.iter().rposition(|it| it.peer == peer && !it.is_closing) else {
            match message {
                Message::Insight(_) => _ = self.try_dial(peer, Role::Messages),
                _ => self.dial(peer, Role::Messages),
            }
            if let Some(dial) = self.dials.get_mut(&(peer, Role::Messages)) {
                dial.queue.push(message);
            }
            return;
        };
        if let Message::Insight(Insight::Charges { sent, .. }) = &mut message {
            *sent = tutti_sys::clock::now();
        }
        let messenger = &mut self.messengers[at];
        messenger.used = Instant::now();
        messenger.framed.queue(&message);
        // If the connection has ended, reading finds that out.
        let _ = messenger.framed.flush();
    }

    /// Hands `message` to the kernel, or else resets the watch.
    pub fn send_on_watch(&mut self, id: WatchId, message: &OnWatch) {
        let Some((_, watch)) = self.watches.get_mut(&id) else { return };
        watch.queue(message);
        let ending = match watch.flush() {
            Ok(true) => return,
            Err(error) if is_outage(&error) => Ending::TimedOut,
            _ => Ending::Reset,
        };
        // A goodbye may have come before. But the write has taken the kernel's error, so the end now looks orderly.
        self.read_watch(id);
        self.end_watch(id, ending);
    }

    pub fn send_on_all_watches(&mut self, message: &OnWatch) {
        for id in Vec::from_iter(self.watches.keys().copied()) {
            self.send_on_watch(id, message);
        }
    }

    /// Reads all that has come on a watch. Returns how it has ended, if it has.
    fn read_watch(&mut self, id: WatchId) -> Option<Ending> {
        loop {
            let (peer, watch) = self.watches.get_mut(&id)?;
            match watch.receive(MAX_MESSAGE_BYTES) {
                Ok(None) => return None,
                Ok(Some(OnWatch::Control(message))) => self.report(Event::WatchReceived(id, message)),
                Ok(Some(OnWatch::LastWord(report))) => {
                    self.inputs.push(Input::Message(*peer, Message::Tell(report, None)))
                }
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Some(Ending::Closed),
                Err(error) if is_outage(&error) => return Some(Ending::TimedOut),
                Err(_) => return Some(Ending::Reset),
            }
        }
    }

    fn end_watch(&mut self, id: WatchId, ending: Ending) {
        if let Some((_, watch)) = self.watches.remove(&id) {
            // This makes closing it a reset. An orderly close would prove that this rank has died.
            let _ = watch.connection.socket.set_linger(Some(Duration::ZERO));
            self.report(Event::WatchEnded(id, ending));
        }
    }

    /// Whether any message of the node's has yet to reach the kernel.
    pub fn holds_news(&self) -> bool {
        self.dials.values().flat_map(|dial| &dial.queue).any(|message| matches!(message, Message::Control(_)))
            || self.messengers.iter().any(|messenger| messenger.framed.has_unsent())
    }

    /// Closes the watches in order, even those that have unread data.
    pub fn close(self) {
        for (_, watch) in self.watches.values() {
            let _ = watch.connection.socket.shutdown(Shutdown::Write);
        }
    }

    /// Sleeps until there is something to do, `other` is readable, or `limit` has come. Returns what has come.
    pub fn wait(&mut self, other: BorrowedFd<'_>, limit: Option<Instant>) -> Vec<Input> {
        let expiries = self.messengers.iter().map(Messenger::expiry).chain(self.dials.values().map(|dial| dial.expiry));
        let limit = expiries.chain(limit).chain((!self.inputs.is_empty()).then(Instant::now)).min();
        let streams = self
            .watches
            .values()
            .map(|(_, watch)| watch)
            .chain(self.messengers.iter().map(|messenger| &messenger.framed));
        let others = [other, self.handshake_poller.as_fd()].map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
        let mut watched = Vec::from_iter(streams.map(Framed::poll_fd).chain(others));
        // After a failure nothing is ready, and the next sleep tries again.
        let _ = sleep(&mut watched, limit);
        let is_ready = Vec::from_iter(watched.iter().map(|it| !it.revents().is_empty()));
        let (watches, rest) = is_ready.split_at(self.watches.len());

        for (id, _) in Vec::from_iter(self.watches.keys().copied().zip(watches).filter(|&(_, &is_ready)| is_ready)) {
            if let Some(ending) = self.read_watch(id) {
                self.end_watch(id, ending);
            }
        }
        self.serve_messengers(rest);
        if rest.last() == Some(&true) {
            self.complete_dials();
        }
        self.expire_dials();
        std::mem::take(&mut self.inputs)
    }

    fn serve_messengers(&mut self, is_ready: &[bool]) {
        let now = Instant::now();
        let mut is_ready = is_ready.iter();
        self.messengers.retain_mut(|messenger| {
            if is_ready.next() == Some(&true) {
                let _ = messenger.framed.flush();
                while let Some(received) = messenger.framed.receive(MAX_MESSAGE_BYTES).transpose() {
                    let Ok(message) = received else { return false };
                    // A survey asks every host once, so its connections must not pile up.
                    let is_spent = matches!(message, Message::Insight(Insight::Reports { .. }));
                    messenger.used = now;
                    if is_spent && !messenger.framed.has_unsent() {
                        messenger.is_closing = true;
                        let _ = messenger.framed.connection.socket.shutdown(Shutdown::Write);
                    }
                    self.inputs.push(Input::Message(messenger.peer, message));
                }
            }
            now < messenger.expiry()
                || (!std::mem::replace(&mut messenger.is_closing, true)
                    && messenger.framed.connection.socket.shutdown(Shutdown::Write).is_ok())
        });
    }

    fn complete_dials(&mut self) {
        for event in self.handshake_poller.pump() {
            let handshake_poller::Event::Answered((peer, role), answer) = event else { continue };
            let Some(dial) = self.dials.remove(&(peer, role)) else { continue };
            match answer {
                Ok((ADMITTED, connection)) => {
                    self.adopt(peer, role, connection);
                    for message in dial.queue {
                        self.send(peer, message);
                    }
                }
                _ if dial.is_for_insight() => {}
                Ok(_) => self.report_failure(peer, role, DialError::Refused),
                Err(error) => self.report_failure(peer, role, dial_error(&error)),
            }
        }
    }

    fn expire_dials(&mut self) {
        let now = Instant::now();
        for ((peer, role), mut dial) in Vec::from_iter(self.dials.extract_if(|_, dial| dial.expiry <= now)) {
            if !dial.has_reached_host && self.handshake_poller.has_reached_host(dial.token) {
                dial.has_reached_host = true;
                dial.expiry = now + ABANDONED;
                self.dials.insert((peer, role), dial);
                self.report(Event::Reached(peer));
                continue;
            }
            self.handshake_poller.cancel(dial.token);
            if !dial.is_for_insight() {
                let error = if dial.has_reached_host { DialError::Inconclusive } else { DialError::Unanswered };
                self.report_failure(peer, role, error);
            }
        }
    }
}
