//! One stream of bytes each way, striped across the rails.
//!
//! Byte `n` travels on rail `n / STRIPE % rails`. Both ends go through the stripes in order, and the kernel's buffers
//! keep all rails busy meanwhile, so nothing needs numbering or reordering.

use std::io;
use std::mem::MaybeUninit;
use std::net::Shutdown;

use socket2::Socket;
use tutti_sys::poll::Interest;

use super::resumption::Resumption;
use crate::connect::connection::{Connection, would_block};
use crate::connect::handshake::{is_outage, was_dropped};

/// Well under a socket's smallest buffer, and large enough that a system call costs little beside the copy.
const STRIPE: u64 = 64 << 10;

/// The connections of one link, which never block.
pub struct Stream {
    connections: Vec<Connection>,
    rails: usize,
    /// The rail that lacks a connection, if any does. Nothing moves meanwhile.
    missing: Option<usize>,
    /// One for each rail, once any has been reset.
    resumptions: Vec<Resumption>,
    /// One of them has taken encrypted bytes that the kernel has not.
    has_unsent: bool,
    written: u64,
    read: u64,
    /// What the last attempts would have blocked on.
    pub blocked: Interest,
}

impl Stream {
    /// One that has no connection yet.
    pub fn new(rails: usize) -> Self {
        Self {
            connections: Vec::new(),
            rails,
            missing: Some(0),
            resumptions: Vec::new(),
            has_unsent: false,
            written: 0,
            read: 0,
            blocked: Interest::empty(),
        }
    }

    /// The rail of byte `position`, and how many bytes from there on share it.
    fn stripe(&self, position: u64) -> (usize, usize) {
        match self.rails as u64 {
            1 => (0, usize::MAX),
            rails => ((position / STRIPE % rails) as usize, (STRIPE - position % STRIPE) as usize),
        }
    }

    /// How many of the bytes before `position` travel on `rail`.
    fn share(&self, position: u64, rail: usize) -> u64 {
        let round = STRIPE * self.rails as u64;
        position / round * STRIPE + (position % round).saturating_sub(rail as u64 * STRIPE).min(STRIPE)
    }

    /// The rail that needs a connection, and how many it has had.
    #[inline]
    pub fn missing(&self) -> Option<(usize, u32)> {
        self.missing.map(|rail| (rail, self.generation(rail)))
    }

    pub fn generation(&self, rail: usize) -> u32 {
        self.resumptions.get(rail).map_or(0, |resumption| resumption.generation)
    }

    /// Whether it has had a connection on every rail.
    pub fn was_connected(&self) -> bool {
        self.connections.len() == self.rails
    }

    /// Gives that rail its connection.
    pub fn connect(&mut self, mut connection: Connection) -> io::Result<()> {
        let rail = self.missing.take().expect("a rail lacks one");
        if !self.was_connected() {
            self.connections.push(connection);
            self.missing = (!self.was_connected()).then_some(rail + 1);
            return Ok(());
        }
        // A new connection has room for this.
        let result = connection.write(&self.share(self.written, rail).to_le_bytes(), &[]);
        self.connections[rail] = connection;
        self.outcome(rail, result, Interest::OUT).map(drop)
    }

    /// Turns the result of an attempt on `rail` into zero bytes, if it can be made again later.
    #[inline]
    fn outcome(&mut self, rail: usize, result: io::Result<usize>, event: Interest) -> io::Result<usize> {
        match result {
            Err(error) if would_block(&error) => self.blocked |= event,
            Err(error) if was_dropped(&error) || is_outage(&error) => self.lose(rail)?,
            other => return other,
        }
        Ok(0)
    }

    /// Gives up the connection of `rail`, and keeps what has come on it.
    #[cold]
    pub fn lose(&mut self, rail: usize) -> io::Result<()> {
        self.missing = Some(rail);
        self.resumptions.resize_with(self.rails, Resumption::default);
        let read = self.share(self.read, rail);
        self.resumptions[rail].salvage(&mut self.connections[rail], read)
    }

    /// Takes as much of `first` and then `second` as it can.
    pub fn write(&mut self, first: &[u8], second: &[u8]) -> io::Result<usize> {
        if !self.flush()? {
            return Ok(0);
        }
        let (rail, room) = self.stripe(self.written);
        let first = &first[..first.len().min(room)];
        let second = &second[..second.len().min(room - first.len())];
        let result = self.connections[rail].write(first, second);
        self.has_unsent = self.connections[rail].has_unsent();
        self.outcome(rail, result, Interest::OUT).inspect(|&bytes| self.written += bytes as u64)
    }

    /// Says whether the kernel has all that was taken, after handing it what it accepts.
    #[inline]
    pub fn flush(&mut self) -> io::Result<bool> {
        if self.has_unsent && self.missing.is_none() {
            let rail = self.connections.iter().position(Connection::has_unsent).unwrap_or(0);
            let result = self.connections[rail].flush();
            self.has_unsent = result.is_err();
            self.outcome(rail, result.map(|()| 0), Interest::OUT)?;
        }
        Ok(!self.has_unsent && self.missing.is_none())
    }

    /// Reads what has come into `room`, which is not empty.
    pub fn read(&mut self, room: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        let (rail, most) = self.stripe(self.read);
        let len = room.len().min(most);
        let result = match self.missing {
            Some(_) => return Ok(0),
            None if self.resumptions.is_empty() => self.connections[rail].read(&mut room[..len]),
            None => {
                let read = self.share(self.read, rail);
                self.resumptions[rail].read(&mut self.connections[rail], read, &mut room[..len])
            }
        };
        if matches!(result, Ok(0)) {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"));
        }
        self.outcome(rail, result, Interest::IN).inspect(|&bytes| self.read += bytes as u64)
    }

    /// The sockets to sleep on, and for what.
    pub fn awaited(&self) -> impl Iterator<Item = (&Socket, Interest)> {
        self.connections.iter().enumerate().filter(|_| self.missing.is_none()).filter_map(|(rail, connection)| {
            let mut events = Interest::empty();
            events.set(Interest::IN, self.stripe(self.read).0 == rail);
            let is_next = if self.has_unsent { connection.has_unsent() } else { self.stripe(self.written).0 == rail };
            events.set(Interest::OUT, is_next);
            Some((&connection.socket, events & self.blocked)).filter(|(_, events)| !events.is_empty())
        })
    }

    /// Whether what was written has reached the peer's host, or never will. Closing a socket to which the peer still
    /// writes would reset it, and lose whatever had not left.
    pub fn is_acknowledged(&mut self) -> bool {
        self.flush().is_err() || self.missing.is_some() || self.connections.iter().all(Connection::is_acknowledged)
    }

    pub fn close(&self) {
        // A child between `fork` and `exec` may have a copy, which would keep the peer from seeing the end.
        self.connections.iter().for_each(|connection| _ = connection.socket.shutdown(Shutdown::Write));
    }
}
