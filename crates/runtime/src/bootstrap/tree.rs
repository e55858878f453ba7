//! Gives a node of the [start-up tree](tutti_control::meeting) its sockets and its clock.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use socket2::{Socket, Type};
use tutti_control::meeting::{Action, Door, Event, GRACE, LinkId, Machine, Message};
use tutti_sys::clock::Stopwatch;
use tutti_sys::error::{Context, Error, ErrorKind, Result};
use tutti_sys::limits::descriptor_remedy;
use tutti_sys::poll::sleep;
use tutti_sys::unix_socket;
use tutti_transport::connect::connection::Connection;
use tutti_transport::connect::framed::Framed;
use tutti_transport::connect::handshake::{Credentials, is_outage, was_dropped};
use tutti_transport::connect::handshake_poller::{self, HandshakePoller, Token};
use tutti_transport::connect::rail;

/// The longest message. Those near the root hold something of every rank.
pub const MAX_MESSAGE_BYTES: usize = 2 << 30;
/// How long the host of another relay gets to answer, before the root is asked instead.
const DIALLING: Duration = Duration::from_secs(2);
/// The pause before a call is made again.
const PAUSE: Duration = Duration::from_millis(10);
/// How long a node goes on without a descriptor to spare. It may be about to close some.
const JAMMED: Duration = Duration::from_secs(1);
/// How long a connection outlasts an outage at most. The nodes and ranks have time limits of their own.
const LONGEST_OUTAGE: Duration = Duration::from_secs(900);

/// Readies a connection for the start-up, in which lost data must be sent again soon after an outage.
pub fn framed(connection: Connection) -> Framed {
    connection.give_up_after(LONGEST_OUTAGE);
    connection.retransmit_every_second();
    Framed::new(connection)
}

/// The two ends of a TCP connection.
#[derive(Clone, Copy)]
pub struct Route {
    pub own: IpAddr,
    pub other: IpAddr,
}

impl Route {
    pub fn of(connection: &Connection) -> Option<Self> {
        let [own, other] = [connection.socket.local_addr(), connection.socket.peer_addr()]
            .map(|address| Some(address.ok()?.as_socket()?.ip().to_canonical()));
        Some(Self { own: own?, other: other? })
    }
}

/// A call to a parent.
struct Dial {
    began: Instant,
    door: Door,
    is_root: bool,
    /// Absent during a pause.
    token: Option<Token>,
    /// When to look at it again.
    due: Instant,
}

/// One node's sockets.
pub struct Driver {
    credentials: Credentials,
    /// Where a relay has reached the root.
    pub root_door: Option<Door>,
    handshake_poller: HandshakePoller<()>,
    listeners: Vec<(Token, Arc<Socket>)>,
    links: BTreeMap<LinkId, Framed>,
    links_made: LinkId,
    /// Those that are closed once all has been sent.
    closing: Vec<LinkId>,
    dial: Option<Dial>,
    events: Vec<Event>,
    stopwatch: Stopwatch,
    jammed_since: Option<Duration>,
    /// Of each TCP connection that it has accepted.
    pub routes: HashMap<LinkId, Route>,
    /// The last caller that had another key.
    pub refused: Option<SocketAddr>,
}

impl Driver {
    pub fn new(credentials: Credentials) -> Result<Self> {
        Ok(Self {
            credentials,
            root_door: None,
            handshake_poller: HandshakePoller::new().to("create an event queue")?,
            listeners: Vec::new(),
            links: BTreeMap::new(),
            links_made: 0,
            closing: Vec::new(),
            dial: None,
            events: Vec::new(),
            stopwatch: Stopwatch::start(),
            jammed_since: None,
            routes: HashMap::new(),
            refused: None,
        })
    }

    pub fn now(&mut self) -> Duration {
        self.stopwatch.elapsed()
    }

    pub fn listen(&mut self, listener: Arc<Socket>) -> Result<()> {
        let token = self.handshake_poller.listen(listener.clone(), self.credentials.key, ()).to("watch a socket")?;
        self.listeners.push((token, listener));
        Ok(())
    }

    pub fn add(&mut self, connection: Connection) -> LinkId {
        self.links_made += 1;
        self.links.insert(self.links_made, framed(connection));
        self.links_made
    }

    /// Takes a connection from a rank or a relay.
    pub fn accept(&mut self, connection: Connection) {
        let route = Route::of(&connection);
        let link = self.add(connection);
        self.routes.extend(route.map(|route| (link, route)));
        self.events.push(Event::Accepted(link));
        self.jammed_since = None;
    }

    /// Carries out the machine's actions, sleeps until something happens or `wake` has come, and gives the machine that.
    /// Returns the next `wake`.
    pub fn step(&mut self, machine: &mut impl Machine, wake: Option<Duration>) -> Result<Option<Duration>> {
        self.act(machine);
        let pause = if self.events.is_empty() { Stopwatch::LONGEST_SLEEP } else { Duration::ZERO };
        let now = self.now();
        self.wait(Instant::now() + wake.map_or(pause, |wake| wake.saturating_sub(now).min(pause)))?;
        let now = self.now();
        for event in std::mem::take(&mut self.events) {
            machine.handle(event, now);
        }
        Ok(machine.tick(now))
    }

    /// Delivers the last messages of a machine that has ended, for at most `time_limit`.
    pub fn finish(mut self, machine: &mut impl Machine, time_limit: Duration) {
        let has_failed = self.act(machine);
        let time_limit = self.now() + if has_failed { GRACE } else { time_limit };
        // After a failure the others may still write, and closing on a message that is unread would reset the connection.
        while self.links.values().any(|link| has_failed || link.has_unsent())
            && let Some(wake) = self.stopwatch.next_wake(time_limit)
        {
            if has_failed {
                let flushed = self.links.values().filter(|link| !link.has_unsent());
                flushed.for_each(|link| _ = link.connection.socket.shutdown(Shutdown::Write));
            }
            let _ = self.wait(wake);
            self.events.clear();
        }
    }

    /// Says whether the machine has told anybody of a failure.
    fn act(&mut self, machine: &mut impl Machine) -> bool {
        let mut has_failed = false;
        while let Some(action) = machine.poll() {
            match action {
                Action::Send(link, message) => {
                    has_failed |= matches!(message, Message::Failed(_));
                    if let Some(link) = self.links.get_mut(&link) {
                        link.queue(&message);
                        // If the connection has ended, reading finds that out, and first what was said on it.
                        let _ = link.flush();
                    }
                }
                Action::Close(link) => self.closing.push(link),
                Action::Dial(door) => {
                    let is_root = door.is_none();
                    let door = door.or(self.root_door.clone()).expect("a relay knows where the root is");
                    self.dial = Some(Dial { began: Instant::now(), door, is_root, token: None, due: Instant::now() });
                }
                Action::StopListening => self.stop_listening(),
            }
        }
        for link in self
            .closing
            .extract_if(.., |link| !self.links.get(link).is_some_and(Framed::has_unsent))
            .collect::<Vec<_>>()
        {
            self.links.remove(&link);
        }
        has_failed
    }

    /// Closes each listener that nobody else holds, and the connections whose callers have not proved themselves.
    fn stop_listening(&mut self) {
        for (token, listener) in self.listeners.drain(..) {
            self.handshake_poller.cancel(token);
            if let Some(listener) = Arc::into_inner(listener) {
                // A forked child may have a copy.
                let _ = listener.shutdown(Shutdown::Both);
            }
        }
        self.handshake_poller.drop_unproven();
    }

    fn wait(&mut self, limit: Instant) -> Result<()> {
        let limit = self.dial.as_ref().map_or(limit, |dial| dial.due.min(limit));
        let handshakes = PollFd::from_borrowed_fd(self.handshake_poller.as_fd(), PollFlags::IN);
        let mut watched = Vec::from_iter(self.links.values().map(Framed::poll_fd).chain([handshakes]));
        sleep(&mut watched, Some(limit)).to("wait for ranks")?;
        let ready = self.links.keys().zip(&watched).filter(|(_, watched)| !watched.revents().is_empty());
        for link in Vec::from_iter(ready.map(|(&link, _)| link)) {
            self.read(link);
        }
        for event in self.handshake_poller.pump() {
            match event {
                handshake_poller::Event::Called((), _, handshake) => _ = handshake.answer(0).map(|it| self.accept(it)),
                handshake_poller::Event::Answered((), answer) => self.end_dial(answer.map(|(_, it)| it)),
                handshake_poller::Event::Refused(from) => self.refused = Some(from),
                handshake_poller::Event::Jammed(error) => self.endure_jam(&error)?,
            }
        }
        self.continue_dial();
        Ok(())
    }

    fn read(&mut self, id: LinkId) {
        let Some(link) = self.links.get_mut(&id) else { return };
        let _ = link.flush();
        while let Some(received) = link.receive(MAX_MESSAGE_BYTES).transpose() {
            match received {
                Ok(message) => self.events.push(Event::Received(id, message)),
                Err(error) => {
                    self.links.remove(&id);
                    return self.events.push(Event::Closed(id, error.to_string()));
                }
            }
        }
    }

    fn endure_jam(&mut self, error: &io::Error) -> Result<()> {
        let now = self.now();
        if now - *self.jammed_since.get_or_insert(now) >= JAMMED {
            let message =
                format!("the meeting needs a descriptor for each rank on its host: {error}{}", descriptor_remedy());
            return Err(Error::new(ErrorKind::System, message));
        }
        // The connection stays queued, so do not spin on it.
        std::thread::sleep(PAUSE);
        Ok(())
    }

    /// Makes the call when its pause is over, and gives it up if its host does not answer.
    fn continue_dial(&mut self) {
        let Some(dial) = self.dial.as_mut().filter(|dial| dial.due <= Instant::now()) else { return };
        dial.due = Instant::now() + DIALLING;
        // The kernel answers for a relay that is stopped. The root takes its place, so that this rank is not missed.
        let is_worth_waiting = dial.is_root || dial.began.elapsed() < 2 * DIALLING;
        let outcome = match dial.token {
            Some(token) if is_worth_waiting && self.handshake_poller.has_reached_host(token) => Ok(token),
            Some(token) => {
                self.handshake_poller.cancel(token);
                Err(io::ErrorKind::TimedOut.into())
            }
            None => {
                open(&dial.door).and_then(|socket| self.handshake_poller.call(socket, self.credentials, [0; _], ()))
            }
        };
        match outcome {
            Ok(token) => dial.token = Some(token),
            Err(error) => self.end_dial(Err(error)),
        }
    }

    fn end_dial(&mut self, outcome: io::Result<Connection>) {
        let Some(dial) = self.dial.take() else { return };
        match outcome {
            Err(error) if was_dropped(&error) || (dial.is_root && is_outage(&error)) => {
                self.dial = Some(Dial { token: None, due: Instant::now() + PAUSE, ..dial });
            }
            outcome => {
                let link = outcome.map(|connection| self.add(connection)).map_err(|error| error.to_string());
                self.events.push(Event::Dialled(link));
            }
        }
    }
}

/// Starts to connect to a door, which is an IP address and a port, or the name of a Unix socket.
fn open(Door { is_tcp, address }: &Door) -> io::Result<Socket> {
    if *is_tcp {
        return rail::dial(address.parse().map_err(io::Error::other)?);
    }
    unix_socket::connect(address, Type::STREAM)?.ok_or(io::ErrorKind::ConnectionRefused.into())
}
