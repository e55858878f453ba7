//! One rank's connection to the start-up tree, on which it sends a part and waits for the answer, round by round.

use std::cell::{Cell, RefCell};
use std::io;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tutti_control::meeting::{Answer, Arrival, GRACE, Message, Parent};
use tutti_plan::Rank;
use tutti_settings::Settings;
use tutti_sys::clock::Stopwatch;
use tutti_sys::error::{Error, ErrorKind, Report, Result};
use tutti_sys::hash::digest;
use tutti_sys::poll::{readable, sleep};
use tutti_transport::connect::connection::Connection;
use tutti_transport::connect::framed::Framed;

use super::messages::{Hello, PeerInfo, encode};
use super::tree::{MAX_MESSAGE_BYTES, framed};

/// One rank's side of the bootstrap.
pub struct Session<'s> {
    pub rank: Rank,
    pub size: u32,
    pub settings: &'s Settings,
    framed: RefCell<Framed>,
    parent: Cell<Parent>,
    /// The parent, if that is a relay in this process.
    relay_thread: Option<JoinHandle<()>>,
}

pub fn garbled() -> Error {
    Error::new(ErrorKind::System, "the meeting's root sent a table that does not fit the job")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|_| garbled())
}

impl<'s> Session<'s> {
    pub fn new(
        rank: Rank,
        size: u32,
        settings: &'s Settings,
        connection: Connection,
        parent: Parent,
        relay_thread: Option<JoinHandle<()>>,
    ) -> Self {
        Self { rank, size, settings, framed: RefCell::new(framed(connection)), parent: Cell::new(parent), relay_thread }
    }

    /// Within half the timeout, so that the root hears why a probe has failed before it gives up on this rank.
    pub fn probing_limit(&self, time_limit: Duration) -> Duration {
        time_limit.min(self.settings.start_limit() / 2)
    }

    /// Whether the start-up has failed elsewhere. Nothing else comes between a rank's rounds.
    pub fn is_moot(&self) -> bool {
        readable([&*self.framed.borrow()], Instant::now()).is_ok_and(|ready| !ready.is_empty())
    }

    /// The first round.
    pub fn arrive(&self, shared_config: Vec<(String, String)>, peer_info: Result<PeerInfo>) -> Result<Answer> {
        let settings = self.settings;
        let terms = digest(encode(&shared_config));
        let hello = Hello { shared_config, peer_info: peer_info.map_err(|error| self.own_fault(&error)) };
        self.exchange(&Message::Arrivals(vec![Arrival {
            rank: self.rank,
            size: self.size,
            terms,
            is_faulty: hello.peer_info.is_err(),
            timeout: settings.start_limit(),
            first_warning: settings.first_warning().filter(|_| settings.start_limit() >= Settings::NO_TIMEOUT),
            part: encode(&hello),
            via: None,
        }]))
    }

    /// A later round: sends this rank's part or its error, and returns the answer.
    pub fn take_turn(&self, part: Result<impl Serialize>) -> Result<Answer> {
        self.exchange(&match part {
            Ok(part) => Message::Parts(vec![(self.rank, encode(&part))]),
            Err(error) => Message::Failed(self.own_fault(&error)),
        })
    }

    /// The same for an answer that is common to all ranks.
    pub fn ask<T: DeserializeOwned>(&self, part: Result<impl Serialize>) -> Result<T> {
        decode(&self.take_turn(part)?.common)
    }

    fn own_fault(&self, error: &Error) -> Report {
        let rank = self.rank;
        match error.report() {
            Report { kind, rank: None, message } => {
                Report { kind, rank: Some(rank), message: format!("rank {rank}: {message}") }
            }
            blaming => blaming,
        }
    }

    fn exchange(&self, message: &Message) -> Result<Answer> {
        let mut framed = self.framed.borrow_mut();
        framed.queue(message);
        let lost = |error: io::Error| self.parent.get().lost(self.rank, Some(&error.to_string()));
        let mut stopwatch = Stopwatch::start();
        loop {
            // If the parent has answered and gone, the answer says more than the failure to send.
            let _ = framed.flush();
            match framed.receive(MAX_MESSAGE_BYTES).map_err(lost)? {
                Some(Message::Adopted { by, .. }) => self.parent.set(by),
                Some(Message::Answer(answer)) => return Ok(answer),
                Some(Message::Failed(cause)) => return Err(cause.into()),
                Some(_) => return Err(garbled()),
                None => {
                    let wake = stopwatch.next_wake(self.settings.start_limit() + GRACE);
                    let wake = wake.ok_or_else(|| self.parent.get().lost(self.rank, None))?;
                    sleep(&mut [framed.poll_fd()], Some(wake)).map_err(lost)?;
                }
            }
        }
    }
}

impl Drop for Session<'_> {
    /// A process must not end before its relay has answered everybody.
    fn drop(&mut self) {
        let _ = self.framed.get_mut().connection.socket.shutdown(std::net::Shutdown::Both);
        self.relay_thread.take().map(JoinHandle::join);
    }
}
