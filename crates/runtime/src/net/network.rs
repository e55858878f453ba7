//! A rank's presence on the network, which all communicators split from one job share.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use socket2::Socket;
use tutti_plan::Rank;
use tutti_sys::error::{Context, Error, ErrorKind, Result};
use tutti_sys::poll::readable;
use tutti_sys::thread::unpoisoned;

use super::address::{Address, AddressTable};
use super::fabric::Fabric;
use super::gate::{Event, Gate, Token};
use super::grapevine::{Dialer, Doorbell, Grapevine};
use super::handshake::{Key, REDIALS, was_dropped};
use super::rail::{self, Rail};
use super::reach::Reach;
use super::switchboard::{Endpoint, Inbox, Switchboard, purpose};
use crate::process::Process;
use crate::roster::Member;

/// A listener on each rail for each endpoint.
pub struct Listeners {
    pub switchboard: Arc<Switchboard>,
    pub key: Key,
    pub rails: Vec<Rail>,
    pub endpoints: Vec<Arc<Endpoint>>,
    sockets: Vec<(Token, Arc<Socket>)>,
    /// By endpoint, then rail.
    pub addresses: Vec<Address>,
}

impl Listeners {
    pub fn open(switchboard: Arc<Switchboard>, key: Key, rails: Vec<Rail>, endpoints: usize) -> Result<Self> {
        let doorbell = Arc::new(Doorbell::new()?);
        let endpoint = |_| Arc::new(Endpoint { inboxes: Mutex::default(), grapevine: doorbell.clone() });
        let endpoints = (0..endpoints).map(endpoint).collect();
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
    /// First, so that it has said goodbye before callers find nobody listening.
    pub grapevine: Grapevine,
    pub listeners: Arc<Listeners>,
    pub table: Arc<AddressTable>,
    /// If it is present it carries all links, and TCP only the grapevine.
    pub fabric: Option<Fabric>,
}

impl Network {
    /// For the rank at `place` in the process `own`. It first watches `ward`, and lets a host be silent for `timeout`.
    pub fn new(
        listeners: Arc<Listeners>,
        table: AddressTable,
        (place, ward): (Rank, Rank),
        own: Arc<Process>,
        timeout: Duration,
    ) -> Result<Self> {
        let table = Arc::new(table);
        let dialer =
            Dialer { place, key: listeners.key, rail: listeners.rails[0].clone(), table: table.clone(), timeout };
        let grapevine = Grapevine::start(dialer, ward, listeners.endpoints[0].grapevine.clone(), own)?;
        Ok(Self { grapevine, listeners, table, fabric: None })
    }

    /// Lets peers connect to the communicator `tag` from now on, at `endpoint`, and ask about `own`'s board.
    pub fn admit(self: Arc<Self>, tag: u64, endpoint: usize, own: Member) -> Reach {
        let inbox = Arc::new(Inbox::new(tag));
        unpoisoned(self.listeners.endpoints[endpoint].inboxes.lock()).insert(tag, Arc::downgrade(&inbox));
        self.fabric.iter().for_each(|fabric| fabric.stations[endpoint].lock().admit(inbox.clone()));
        self.grapevine.with(|known| known.enter(tag, own));
        Reach::new(self, inbox, endpoint)
    }

    /// Ends the threads that answer for this rank, with a goodbye if it `is_leaving`.
    pub fn close(&self, is_leaving: bool) {
        self.grapevine.close(is_leaving);
        self.fabric.iter().for_each(Fabric::close);
    }

    /// Makes sure that there are descriptors for the links of a tree or a butterfly, and for questions about a fault.
    fn check_descriptors(&self) -> Result<()> {
        let wanted = self.listeners.rails.len() * 2 * (self.table.hosts().len().ilog2() as usize + 1) + 6;
        let copies: io::Result<Vec<_>> = (0..wanted).map(|_| self.listeners.sockets[0].1.try_clone()).collect();
        copies.map(drop).to(&format!("open the {wanted} more descriptors that links to other hosts will need"))
    }

    /// Makes sure that `rank` can reach `peer` on every rail, since links are opened only later, and that its death
    /// would be noticed.
    pub fn probe(&self, rank: Rank, peer: Rank, deadline: Instant) -> Result<()> {
        self.check_descriptors()?;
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
        let unwatched = || {
            let message =
                format!("rank {rank} cannot keep a connection to rank {peer}; check `ulimit -n` on both hosts");
            Error::blaming(peer, ErrorKind::PeerLost, message)
        };
        self.grapevine.await_watch(deadline).then_some(()).ok_or_else(unwatched)
    }
}
