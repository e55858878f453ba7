//! Makes the connections of a process's communicators, on the control thread, so that neither end's program has to be
//! in a call.
//!
//! Whichever rank first needs a link calls the other. If the calls cross, the lower rank's is kept.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};
use tutti_sys::rank::WorldRank;

use socket2::Socket;
use tutti_plan::Rank;
use tutti_sys::thread::unpoisoned;

use super::connection::Connection;
use super::detector_queue::{DetectorQueue, Role};
use super::handshake::{Credentials, Handshake, Key, Purpose};
use super::handshake_poller::{Event, HandshakePoller, Token};

/// The verdicts on a call.
pub const ADMITTED: u8 = 0;
const CROSSED: u8 = 1;
/// The rank is not, or no longer, in that communicator or in the job.
const ABSENT: u8 = 2;

/// One socket of a link.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ConnectionId {
    pub peer: Rank,
    pub channel: u32,
    pub rail: u32,
    /// How many times it has been reset.
    pub generation: u32,
}

enum State {
    Calling(Token),
    Ready(io::Result<Connection>),
    Taken,
}

/// A communicator's connections, on their way from the control thread to its engine.
pub struct AcceptedConnections {
    pub context_id: u64,
    states: Mutex<Option<HashMap<ConnectionId, State>>>,
    /// Something has arrived since [`Self::callers`] was last asked.
    news: AtomicBool,
    /// Some peer has replaced a connection that was reset.
    has_replacements: AtomicBool,
}

/// Those who share one set of a rank's listeners.
pub struct Endpoint {
    /// The communicators, by context id.
    pub communicators: Mutex<HashMap<u64, Weak<AcceptedConnections>>>,
    pub failure_detector: Arc<DetectorQueue>,
}

#[derive(Clone)]
enum Label {
    Listener(Weak<Endpoint>),
    Call(Weak<AcceptedConnections>, ConnectionId),
}

/// For a call that is not for a link, from one rank of the job to another.
pub fn purpose(from: WorldRank, to: WorldRank, channel: u32) -> Purpose {
    link_purpose(0, from.0, ConnectionId { peer: to.0, channel, rail: 0, generation: 0 })
}

fn link_purpose(
    context_id: u64,
    from: Rank,
    ConnectionId { peer, channel, rail, generation }: ConnectionId,
) -> Purpose {
    let words =
        [context_id as u32, (context_id >> 32) as u32, from, peer, channel, rail, generation].map(u32::to_le_bytes);
    std::array::from_fn(|at| words[at / 4][at % 4])
}

impl AcceptedConnections {
    pub fn new(context_id: u64) -> Self {
        Self {
            context_id,
            states: Mutex::new(Some(HashMap::new())),
            news: AtomicBool::new(false),
            has_replacements: AtomicBool::new(false),
        }
    }

    fn states(&self) -> MutexGuard<'_, Option<HashMap<ConnectionId, State>>> {
        unpoisoned(self.states.lock())
    }

    /// Whether either end has begun to make `connection`.
    pub fn has(&self, connection: ConnectionId) -> bool {
        self.states().as_ref().is_some_and(|states| states.contains_key(&connection))
    }

    /// The socket of `connection`, or why there will be none, once that is known.
    pub fn take(&self, connection: ConnectionId) -> Option<io::Result<Connection>> {
        let mut states = self.states();
        let state = states.as_mut()?.get_mut(&connection).filter(|state| matches!(state, State::Ready(_)))?;
        let State::Ready(socket) = std::mem::replace(state, State::Taken) else { return None };
        // So that the connection can be tried again.
        Some(socket.inspect_err(|_| _ = states.as_mut().map(|states| states.remove(&connection))))
    }

    /// Notes that `peer` has opened a link that needs no socket.
    pub fn note_caller(&self, peer: Rank, channel: u32) {
        if let Some(states) = self.states().as_mut() {
            states.insert(ConnectionId { peer, channel, rail: 0, generation: 0 }, State::Taken);
            self.news.store(true, Ordering::Release);
        }
    }

    pub fn has_replacements(&self) -> bool {
        self.has_replacements.load(Ordering::Acquire)
    }

    pub fn has_news(&self) -> bool {
        self.news.load(Ordering::Acquire)
    }

    /// The peers that have connected on `channel`, if any connection has arrived since this was last asked.
    pub fn callers(&self, channel: usize) -> Vec<Rank> {
        if !(self.has_news() && self.news.swap(false, Ordering::Acquire)) {
            return Vec::new();
        }
        self.states()
            .iter()
            .flatten()
            .filter(|(connection, _)| connection.channel as usize == channel)
            .map(|(connection, _)| connection.peer)
            .collect()
    }

    fn answer(&self, connection: ConnectionId, own_rank: Rank, handshake: Handshake) {
        let mut states = self.states();
        let verdict = match states.as_ref().map(|states| states.get(&connection)) {
            None => ABSENT,
            Some(None) => ADMITTED,
            Some(Some(State::Calling(_))) if connection.peer < own_rank => ADMITTED,
            Some(Some(_)) => CROSSED,
        };
        let socket = handshake.answer(verdict);
        if let (ADMITTED, Some(states)) = (verdict, states.as_mut()) {
            states.insert(connection, State::Ready(socket));
            self.has_replacements.fetch_or(connection.generation > 0, Ordering::Release);
            self.news.store(true, Ordering::Release);
        }
    }

    fn settle(&self, connection: ConnectionId, answer: io::Result<(u8, Connection)>) {
        let socket = match answer {
            Ok((ADMITTED, socket)) => Ok(socket),
            // The peer's own call is on its way.
            Ok((CROSSED, _)) => return,
            Ok(_) => Err(io::Error::other("it has failed or left the communicator")),
            Err(error) => Err(error),
        };
        if let Some(state @ State::Calling(_)) = self.states().as_mut().and_then(|states| states.get_mut(&connection)) {
            *state = State::Ready(socket);
        }
    }
}

/// A process's listeners and handshakes. Its lock is taken before that of any communicator's accepted connections.
pub struct ConnectionManager {
    handshake_poller: Mutex<HandshakePoller<Label>>,
    is_jammed: AtomicBool,
}

impl ConnectionManager {
    /// `watch` is given the descriptor that is readable whenever [`Self::serve`] should run.
    pub fn new(watch: impl FnOnce(std::os::fd::BorrowedFd<'_>) -> io::Result<()>) -> io::Result<Self> {
        let handshake_poller = HandshakePoller::new()?;
        watch(handshake_poller.as_fd())?;
        Ok(Self { handshake_poller: Mutex::new(handshake_poller), is_jammed: AtomicBool::new(false) })
    }

    fn handshake_poller(&self) -> MutexGuard<'_, HandshakePoller<Label>> {
        unpoisoned(self.handshake_poller.lock())
    }

    /// Whether a caller is waiting because this process has no descriptor to answer it with.
    pub fn is_jammed(&self) -> bool {
        self.is_jammed.load(Ordering::Relaxed)
    }

    pub fn listen(&self, listener: Arc<Socket>, key: Key, endpoint: &Arc<Endpoint>) -> io::Result<Token> {
        self.handshake_poller().listen(listener, key, Label::Listener(Arc::downgrade(endpoint)))
    }

    pub fn cancel(&self, token: Token) {
        self.handshake_poller().cancel(token);
    }

    /// Calls the peer on `connection`, unless it has called first.
    pub fn connect(
        &self,
        accepted: &Arc<AcceptedConnections>,
        connection: ConnectionId,
        credentials: Credentials,
        own_rank: Rank,
        dial: impl FnOnce() -> io::Result<Socket>,
    ) {
        let mut handshake_poller = self.handshake_poller();
        if let Some(states) = accepted.states().as_mut() {
            states.entry(connection).or_insert_with(|| {
                let purpose = link_purpose(accepted.context_id, own_rank, connection);
                let call = dial().and_then(|socket| {
                    handshake_poller.call(
                        socket,
                        credentials,
                        purpose,
                        Label::Call(Arc::downgrade(accepted), connection),
                    )
                });
                call.map_or_else(|error| State::Ready(Err(error)), State::Calling)
            });
        }
    }

    /// Drops the connections that no engine has taken, and turns later callers away.
    pub fn close(&self, accepted: &AcceptedConnections) {
        let mut handshake_poller = self.handshake_poller();
        for state in accepted.states().take().into_iter().flat_map(HashMap::into_values) {
            if let State::Calling(token) = state {
                handshake_poller.cancel(token);
            }
        }
    }

    /// Moves the handshakes on. Calls `notify` if a communicator's accepted connections may have changed, and says when
    /// to be called again at the latest.
    pub fn serve(&self, notify: impl FnOnce()) -> Option<Instant> {
        let mut handshake_poller = self.handshake_poller();
        let events = handshake_poller.pump();
        let expiry = handshake_poller.next_expiry();
        drop(handshake_poller);
        let changed = !events.is_empty();
        self.is_jammed.store(events.iter().any(|event| matches!(event, Event::Jammed(_))), Ordering::Relaxed);
        for event in events {
            match event {
                Event::Called(Label::Listener(endpoint), purpose, handshake) => {
                    let [low, high, peer, own_rank, channel, rail, generation] =
                        std::array::from_fn(|at| u32::from_le_bytes(purpose.as_chunks().0[at]));
                    let context_id = u64::from(low) | u64::from(high) << 32;
                    let Some(endpoint) = endpoint.upgrade() else { continue };
                    let accepted = unpoisoned(endpoint.communicators.lock()).get(&context_id).and_then(Weak::upgrade);
                    match accepted {
                        _ if let Some(role) = Role::of_channel(channel) => {
                            let queue = &endpoint.failure_detector;
                            if let Ok(connection) = handshake.answer(if queue.is_closed() { ABSENT } else { ADMITTED })
                            {
                                queue.admit(WorldRank(peer), role, connection);
                            }
                        }
                        Some(accepted) => {
                            accepted.answer(ConnectionId { peer, channel, rail, generation }, own_rank, handshake)
                        }
                        None => _ = handshake.answer(ABSENT),
                    }
                }
                Event::Answered(Label::Call(accepted, connection), answer) => {
                    _ = accepted.upgrade().map(|accepted| accepted.settle(connection, answer))
                }
                // The connection stays queued, so do not spin on it.
                Event::Jammed(_) => std::thread::sleep(Duration::from_millis(10)),
                _ => {}
            }
        }
        changed.then(notify);
        expiry
    }
}
