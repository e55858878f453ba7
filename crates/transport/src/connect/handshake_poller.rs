//! Runs any number of handshakes at once, so that a silent or slow connection holds up no other.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::Socket;
use tutti_sys::fork::keep_from_children;
use tutti_sys::limits::descriptor_limit;
use tutti_sys::poll::{Interest, Poller};
use tutti_sys::unix_socket::is_same_user;

use super::connection::Connection;
use super::handshake::{Credentials, Handshake, Key, Outcome, Purpose, is_wrong_key};

/// How long a caller has to prove itself.
const TIME_LIMIT: Duration = Duration::from_secs(20);
/// Past this many unproven callers the oldest is dropped, so that strangers cannot use up the descriptors.
fn most_unproven() -> usize {
    (descriptor_limit() / 4).min(256) as usize
}

/// What has come of a listener or a call that was registered with the label `T`.
pub enum Event<T> {
    /// A caller with the key waits for its answer.
    Called(T, Purpose, Handshake),
    /// A listener with the key has given its verdict, or the call has failed.
    Answered(T, io::Result<(u8, Connection)>),
    /// A listener could not take a connection.
    Jammed(io::Error),
    /// A caller from this address had another key.
    Refused(SocketAddr),
}

/// Names a listener or a call.
pub type Token = u64;

/// Listeners, and the handshakes under way. Its descriptor is readable when [`Self::pump`] has something to do.
pub struct HandshakePoller<T> {
    poller: Poller,
    tokens: Token,
    listeners: BTreeMap<Token, (Arc<Socket>, Key, T)>,
    most_unproven: usize,
    /// Oldest first.
    unproven: BTreeMap<Token, (Handshake, T, Instant)>,
    calls: BTreeMap<Token, (Handshake, T)>,
}

impl<T> AsFd for HandshakePoller<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl<T: Clone> HandshakePoller<T> {
    pub fn new() -> io::Result<Self> {
        let (listeners, unproven, calls) = Default::default();
        Ok(Self { poller: Poller::new()?, tokens: 0, listeners, most_unproven: most_unproven(), unproven, calls })
    }

    fn watch(&mut self, socket: &Socket) -> io::Result<Token> {
        self.tokens += 1;
        self.poller.add(socket, self.tokens, Interest::IN)?;
        Ok(self.tokens)
    }

    pub fn listen(&mut self, listener: Arc<Socket>, key: Key, label: T) -> io::Result<Token> {
        let token = self.watch(&listener)?;
        self.listeners.insert(token, (listener, key, label));
        Ok(token)
    }

    pub fn call(&mut self, socket: Socket, credentials: Credentials, purpose: Purpose, label: T) -> io::Result<Token> {
        let token = self.watch(&socket)?;
        self.calls.insert(token, (Handshake::call(socket, credentials, purpose)?, label));
        Ok(token)
    }

    /// Whether the host of a call that is under way has answered, though perhaps not its process.
    pub fn has_reached_host(&self, token: Token) -> bool {
        self.calls.get(&token).is_some_and(|(handshake, _)| handshake.socket.peer_addr().is_ok())
    }

    /// Forgets a listener or a call.
    pub fn cancel(&mut self, token: Token) {
        self.listeners.remove(&token).inspect(|(listener, ..)| self.poller.remove(listener));
        self.calls.remove(&token).inspect(|(handshake, _)| self.poller.remove(&handshake.socket));
    }

    /// Closes the connections whose callers have not proved themselves.
    pub fn drop_unproven(&mut self) {
        for (handshake, ..) in std::mem::take(&mut self.unproven).into_values() {
            self.poller.remove(&handshake.socket);
        }
    }

    /// When `pump` should run even if the descriptor stays quiet.
    pub fn next_expiry(&self) -> Option<Instant> {
        self.unproven.first_key_value().map(|(_, (.., since))| *since + TIME_LIMIT)
    }

    /// Does what can be done without waiting.
    pub fn pump(&mut self) -> Vec<Event<T>> {
        let events = self.poller.wait(Some(Duration::ZERO)).filter_map(|token| self.serve(token)).collect();
        while self.unproven.len() > self.most_unproven
            || self.next_expiry().is_some_and(|expiry| expiry <= Instant::now())
        {
            self.unproven.pop_first().inspect(|(_, (handshake, ..))| self.poller.remove(&handshake.socket));
        }
        events
    }

    fn serve(&mut self, token: Token) -> Option<Event<T>> {
        if let Some((listener, key, label)) = self.listeners.get(&token).cloned() {
            let socket = match listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
                Ok((socket, from)) if !from.is_unix() || is_same_user(&socket) => socket,
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    return Some(Event::Jammed(error));
                }
                _ => return None,
            };
            keep_from_children(&socket);
            // A connection that fails here is closed, which is all that its other end needs to know.
            let handshake = Handshake::challenge(socket, key).ok()?;
            let token = self.watch(&handshake.socket).ok()?;
            self.unproven.insert(token, (handshake, label, Instant::now()));
            return None;
        }
        if let Some((handshake, ..)) = self.unproven.get_mut(&token) {
            let from = handshake.socket.peer_addr().ok().and_then(|from| from.as_socket());
            let outcome = handshake.advance().transpose()?;
            let (handshake, label, _) = self.unproven.remove(&token)?;
            self.poller.remove(&handshake.socket);
            return match outcome {
                Ok(Outcome::Called(purpose)) => Some(Event::Called(label, purpose, handshake)),
                Err(error) if is_wrong_key(&error) => from.map(Event::Refused),
                _ => None,
            };
        }
        let outcome = self.calls.get_mut(&token)?.0.advance().transpose()?;
        let (handshake, label) = self.calls.remove(&token)?;
        self.poller.remove(&handshake.socket);
        match outcome {
            Ok(Outcome::Answered(verdict)) => Some(Event::Answered(label, handshake.finish().map(|it| (verdict, it)))),
            Ok(Outcome::Called(_)) => None,
            Err(error) => Some(Event::Answered(label, Err(error))),
        }
    }
}
