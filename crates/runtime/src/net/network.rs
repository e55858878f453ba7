//! A rank's presence on the network, which all communicators split from one job share.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use socket2::Socket;
use tutti_plan::Rank;

use super::address::{Address, AddressTable};
use super::gate::{Event, Gate, Token};
use super::handshake::{Key, REDIALS, was_dropped};
use super::rail::{self, Rail};
use super::switchboard::{Endpoint, Inbox, Line, Switchboard, purpose};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::process::socket::readable;
use crate::process::unpoisoned;

/// A listener on each rail for each endpoint.
pub struct Listeners {
    pub switchboard: Arc<Switchboard>,
    key: Key,
    pub rails: Vec<Rail>,
    endpoints: Vec<Arc<Endpoint>>,
    sockets: Vec<(Token, Arc<Socket>)>,
    /// By endpoint, then rail.
    pub addresses: Vec<Address>,
}

impl Listeners {
    pub fn open(switchboard: Arc<Switchboard>, key: Key, rails: Vec<Rail>, endpoints: usize) -> Result<Self> {
        let endpoints = (0..endpoints).map(|_| Arc::default()).collect();
        let mut this = Self { switchboard, key, rails, endpoints, sockets: Vec::new(), addresses: Vec::new() };
        for (endpoint, rail) in
            this.endpoints.iter().flat_map(|endpoint| this.rails.iter().map(move |rail| (endpoint, rail)))
        {
            let (socket, address) = rail::listen(SocketAddr::new(rail.ip, 0)).to(&format!("listen on {}", rail.ip))?;
            let socket = Arc::new(socket);
            this.sockets.push((this.switchboard.listen(socket.clone(), key, endpoint).to("watch a socket")?, socket));
            this.addresses.push(address.into());
        }
        Ok(this)
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        for (token, socket) in &self.sockets {
            self.switchboard.cancel(*token);
            // A forked child may have a copy.
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

/// This rank's listeners, and where everybody else's are.
pub struct Network {
    pub listeners: Listeners,
    pub table: AddressTable,
}

impl Network {
    /// Lets peers connect to the communicator `tag` from now on, at `endpoint`.
    pub fn admit(self: Arc<Self>, tag: u64, endpoint: usize) -> Reach {
        let inbox = Arc::new(Inbox::new(tag));
        unpoisoned(self.listeners.endpoints[endpoint].lock()).insert(tag, Arc::downgrade(&inbox));
        Reach { network: self, inbox, endpoint, places: Box::default() }
    }

    /// Makes sure that `rank` can reach `peer` on every rail, since links are opened only later.
    pub fn probe(&self, rank: Rank, peer: Rank, deadline: Instant) -> Result<()> {
        for (at, rail) in self.listeners.rails.iter().enumerate() {
            let address = self.table.address(peer, 0, at);
            // Any verdict will do: it takes the key to give one.
            let attempt = || -> io::Result<()> {
                let mut gate = Gate::new()?;
                gate.call(rail.dial(address)?, self.listeners.key, purpose(0, rank, peer, 0, 0), ())?;
                while !readable([&gate], deadline)?.is_empty() {
                    if let Some(Event::Answered((), answer)) = gate.pump().pop() {
                        return answer.map(drop);
                    }
                }
                Err(io::ErrorKind::TimedOut.into())
            };
            let outcome = (0..REDIALS).map(|_| attempt()).find(|outcome| !outcome.as_ref().is_err_and(was_dropped));
            outcome.unwrap_or_else(attempt).map_err(|error| {
                let message = format!(
                    "rank {rank} at {} cannot reach rank {peer} at {address}: {error}; \
                     TUTTI_INTERFACES must name networks that all hosts share, in the same order",
                    rail.ip
                );
                Error::blaming(peer, ErrorKind::PeerLost, message)
            })?;
        }
        Ok(())
    }
}

/// How one communicator reaches its members on other hosts. Dropping it turns their calls away.
pub struct Reach {
    pub network: Arc<Network>,
    pub inbox: Arc<Inbox>,
    pub endpoint: usize,
    /// Each member's rank in the job; empty if that is its rank here.
    pub places: Box<[Rank]>,
}

impl Reach {
    pub fn rails(&self) -> usize {
        self.network.listeners.rails.len()
    }

    pub fn place(&self, rank: Rank) -> Rank {
        self.places.get(rank as usize).copied().unwrap_or(rank)
    }

    pub fn address(&self, peer: Rank, rail: usize) -> SocketAddr {
        self.network.table.address(self.place(peer), self.endpoint, rail)
    }

    /// Sees to it that the socket of `line` comes to the inbox.
    pub fn connect(&self, own_rank: Rank, line: Line) {
        let (listeners, rail) = (&self.network.listeners, line.rail as usize);
        let dial = || listeners.rails[rail].dial(self.address(line.peer, rail));
        listeners.switchboard.connect(&self.inbox, line, listeners.key, own_rank, dial);
    }

    pub fn close(&self) {
        self.network.listeners.switchboard.close(&self.inbox);
    }
}

impl Drop for Reach {
    fn drop(&mut self) {
        self.close();
        unpoisoned(self.network.listeners.endpoints[self.endpoint].lock()).remove(&self.inbox.tag);
    }
}
