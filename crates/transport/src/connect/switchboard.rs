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

use socket2::Socket;
use tutti_plan::Rank;
use tutti_sys::thread::unpoisoned;

use super::doorbell::Doorbell;
use super::gate::{Event, Gate, Token};
use super::handshake::{Handshake, Key, Purpose};

/// The verdicts on a call.
const ADMITTED: u8 = 0;
const CROSSED: u8 = 1;
/// The rank is not, or no longer, in that communicator.
const ABSENT: u8 = 2;

/// In place of a channel, for a call that belongs to no communicator.
pub const GRAPEVINE: u32 = u32::MAX;

/// One socket of a link.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Line {
    pub peer: Rank,
    pub channel: u32,
    pub rail: u32,
}

enum State {
    Calling(Token),
    Ready(io::Result<Socket>),
    Taken,
}

/// A communicator's connections, on their way from the control thread to its engine.
pub struct Inbox {
    pub tag: u64,
    lines: Mutex<Option<HashMap<Line, State>>>,
    /// Something has arrived since [`Self::callers`] was last asked.
    news: AtomicBool,
}

/// Those who share one set of a rank's listeners.
pub struct Endpoint {
    /// The communicators, by tag.
    pub inboxes: Mutex<HashMap<u64, Weak<Inbox>>>,
    pub grapevine: Arc<Doorbell>,
}

#[derive(Clone)]
enum Label {
    Listener(Weak<Endpoint>),
    Call(Weak<Inbox>, Line),
}

pub fn purpose(tag: u64, from: Rank, to: Rank, channel: u32, rail: u32) -> Purpose {
    let words = [tag as u32, (tag >> 32) as u32, from, to, channel, rail].map(u32::to_le_bytes);
    std::array::from_fn(|at| words[at / 4][at % 4])
}

impl Inbox {
    pub fn new(tag: u64) -> Self {
        Self { tag, lines: Mutex::new(Some(HashMap::new())), news: AtomicBool::new(false) }
    }

    fn lines(&self) -> MutexGuard<'_, Option<HashMap<Line, State>>> {
        unpoisoned(self.lines.lock())
    }

    /// The socket of `line`, or why there will be none, once that is known.
    pub fn take(&self, line: Line) -> Option<io::Result<Socket>> {
        let mut lines = self.lines();
        let state = lines.as_mut()?.get_mut(&line).filter(|state| matches!(state, State::Ready(_)))?;
        let State::Ready(socket) = std::mem::replace(state, State::Taken) else { return None };
        // So that the line can be tried again.
        Some(socket.inspect_err(|_| _ = lines.as_mut().map(|lines| lines.remove(&line))))
    }

    /// Notes that `peer` has opened a link that needs no socket.
    pub fn note_caller(&self, peer: Rank, channel: u32) {
        if let Some(lines) = self.lines().as_mut() {
            lines.insert(Line { peer, channel, rail: 0 }, State::Taken);
            self.news.store(true, Ordering::Release);
        }
    }

    pub fn has_news(&self) -> bool {
        self.news.load(Ordering::Acquire)
    }

    /// The peers that have connected on `channel`, if any connection has arrived since this was last asked.
    pub fn callers(&self, channel: usize) -> Vec<Rank> {
        if !(self.has_news() && self.news.swap(false, Ordering::Acquire)) {
            return Vec::new();
        }
        self.lines()
            .iter()
            .flatten()
            .filter(|(line, _)| line.channel as usize == channel)
            .map(|(line, _)| line.peer)
            .collect()
    }

    fn answer(&self, line: Line, own_rank: Rank, handshake: Handshake) {
        let mut lines = self.lines();
        let verdict = match lines.as_ref().map(|lines| lines.get(&line)) {
            None => ABSENT,
            Some(None) => ADMITTED,
            Some(Some(State::Calling(_))) if line.peer < own_rank => ADMITTED,
            Some(Some(_)) => CROSSED,
        };
        let socket = handshake.answer(verdict);
        if let (ADMITTED, Some(lines)) = (verdict, lines.as_mut()) {
            lines.insert(line, State::Ready(socket));
            self.news.store(true, Ordering::Release);
        }
    }

    fn settle(&self, line: Line, answer: io::Result<(u8, Socket)>) {
        let socket = match answer {
            Ok((ADMITTED, socket)) => Ok(socket),
            // The peer's own call is on its way.
            Ok((CROSSED, _)) => return,
            Ok(_) => Err(io::Error::other("it has failed or left the communicator")),
            Err(error) => Err(error),
        };
        if let Some(state @ State::Calling(_)) = self.lines().as_mut().and_then(|lines| lines.get_mut(&line)) {
            *state = State::Ready(socket);
        }
    }
}

/// A process's listeners and handshakes. Its lock is taken before any inbox's.
pub struct Switchboard {
    gate: Mutex<Gate<Label>>,
    is_jammed: AtomicBool,
}

impl Switchboard {
    /// `watch` is given the descriptor that is readable whenever [`Self::serve`] should run.
    pub fn new(watch: impl FnOnce(std::os::fd::BorrowedFd<'_>) -> io::Result<()>) -> io::Result<Self> {
        let gate = Gate::new()?;
        watch(gate.as_fd())?;
        Ok(Self { gate: Mutex::new(gate), is_jammed: AtomicBool::new(false) })
    }

    fn gate(&self) -> MutexGuard<'_, Gate<Label>> {
        unpoisoned(self.gate.lock())
    }

    /// Whether a caller is waiting because this process has no descriptor to answer it with.
    pub fn is_jammed(&self) -> bool {
        self.is_jammed.load(Ordering::Relaxed)
    }

    pub fn listen(&self, listener: Arc<Socket>, key: Key, endpoint: &Arc<Endpoint>) -> io::Result<Token> {
        self.gate().listen(listener, key, Label::Listener(Arc::downgrade(endpoint)))
    }

    pub fn cancel(&self, token: Token) {
        self.gate().cancel(token);
    }

    /// Calls the peer on `line`, unless it has called first.
    pub fn connect(
        &self,
        inbox: &Arc<Inbox>,
        line: Line,
        key: Key,
        own_rank: Rank,
        dial: impl FnOnce() -> io::Result<Socket>,
    ) {
        let mut gate = self.gate();
        if let Some(lines) = inbox.lines().as_mut() {
            lines.entry(line).or_insert_with(|| {
                let purpose = purpose(inbox.tag, own_rank, line.peer, line.channel, line.rail);
                let call =
                    dial().and_then(|socket| gate.call(socket, key, purpose, Label::Call(Arc::downgrade(inbox), line)));
                call.map_or_else(|error| State::Ready(Err(error)), State::Calling)
            });
        }
    }

    /// Drops the connections that no engine has taken, and turns later callers away.
    pub fn close(&self, inbox: &Inbox) {
        let mut gate = self.gate();
        for state in inbox.lines().take().into_iter().flat_map(HashMap::into_values) {
            if let State::Calling(token) = state {
                gate.cancel(token);
            }
        }
    }

    /// Moves the handshakes on. Calls `notify` if an inbox may have changed, and says when to be called again at the latest.
    pub fn serve(&self, notify: impl FnOnce()) -> Option<Instant> {
        let mut gate = self.gate();
        let (events, expiry) = (gate.pump(), gate.next_expiry());
        drop(gate);
        let changed = !events.is_empty();
        self.is_jammed.store(events.iter().any(|event| matches!(event, Event::Jammed(_))), Ordering::Relaxed);
        for event in events {
            match event {
                Event::Called(Label::Listener(endpoint), purpose, handshake) => {
                    let [low, high, peer, own_rank, channel, rail] =
                        std::array::from_fn(|at| u32::from_le_bytes(purpose.as_chunks().0[at]));
                    let tag = u64::from(low) | u64::from(high) << 32;
                    let Some(endpoint) = endpoint.upgrade() else { continue };
                    let inbox = unpoisoned(endpoint.inboxes.lock()).get(&tag).and_then(Weak::upgrade);
                    match inbox {
                        _ if channel == GRAPEVINE => {
                            _ = handshake.answer(ADMITTED).map(|socket| endpoint.grapevine.admit(peer, socket))
                        }
                        Some(inbox) => inbox.answer(Line { peer, channel, rail }, own_rank, handshake),
                        None => _ = handshake.answer(ABSENT),
                    }
                }
                Event::Answered(Label::Call(inbox, line), answer) => {
                    _ = inbox.upgrade().map(|inbox| inbox.settle(line, answer))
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
