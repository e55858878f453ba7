//! One communicator's connections to its members on other hosts.

use std::net::SocketAddr;
use std::sync::Arc;

use tutti_plan::Rank;
use tutti_sys::error::{Context, Result};
use tutti_sys::thread::unpoisoned;

use crate::connect::switchboard::{Inbox, Line};
use crate::network::Network;
use crate::ofi::Station;
use crate::rank_map::Seating;

/// Once it is closed or dropped, new connections to the communicator are refused.
pub struct Peers {
    pub network: Arc<Network>,
    pub inbox: Arc<Inbox>,
    /// This rank's number in the communicator.
    pub rank: Rank,
    pub seating: Seating,
    endpoint: usize,
}

impl Peers {
    /// Lets peers connect to the communicator `tag` at `endpoint`. They may do so before this rank knows who they are.
    pub fn accept(network: Arc<Network>, tag: u64, endpoint: usize) -> Self {
        let inbox = Arc::new(Inbox::new(tag));
        unpoisoned(network.listeners.endpoints[endpoint].inboxes.lock()).insert(tag, Arc::downgrade(&inbox));
        if let Some(fabric) = &network.fabric {
            fabric.stations[endpoint].lock().admit(inbox.clone());
        }
        Self { network, inbox, rank: 0, seating: Seating::default(), endpoint }
    }

    /// How many rails its links have.
    pub fn rails(&self) -> usize {
        self.network.fabric.as_ref().map_or(self.network.listeners.rails.len(), |fabric| fabric.rails)
    }

    /// The provider and the NICs, if its links go through libfabric.
    pub fn fabric_name(&self) -> Option<&str> {
        Some(&self.network.fabric.as_ref()?.name)
    }

    /// Whether a link that was given a caller's buffer may use it until these are closed.
    pub fn may_hold_buffers(&self) -> bool {
        self.network.fabric.is_some()
    }

    pub(crate) fn station(&self) -> Option<&Arc<Station>> {
        Some(&self.network.fabric.as_ref()?.stations[self.endpoint])
    }

    /// The rank in the job of `rank`.
    pub fn place(&self, rank: Rank) -> Rank {
        self.seating.place(rank)
    }

    /// A label for the host of `rank`. Ranks with equal labels share memory.
    pub fn host(&self, rank: Rank) -> u32 {
        self.network.table.hosts()[self.place(rank) as usize]
    }

    pub fn address(&self, peer: Rank, rail: usize) -> SocketAddr {
        self.network.table.address(self.place(peer), self.endpoint, rail)
    }

    /// Sees to it that the socket of `line` comes to the inbox.
    pub(crate) fn connect(&self, line: Line) {
        let listeners = &self.network.listeners;
        let rail = line.rail as usize;
        let dial = || listeners.rails[rail].dial(self.address(line.peer, rail));
        listeners.switchboard.connect(&self.inbox, line, listeners.key, self.rank, dial);
    }

    /// A thread that is about to sleep calls this before its last poll of the links.
    pub fn before_last_poll(&self) {
        if let Some(station) = self.station() {
            station.expect_sleeper();
        }
    }

    /// It calls this after that poll. It fails if a peer cannot connect, since this process has run out of descriptors.
    pub fn after_last_poll(&self) -> Result<()> {
        if self.network.listeners.switchboard.is_jammed() {
            return Err(rustix::io::Errno::MFILE).to("accept a connection from another host");
        }
        if let Some(station) = self.station() {
            station.hand_over();
        }
        Ok(())
    }

    /// Readies the network for the loss of a rank, which the communicator's failure may mean.
    pub fn expect_losses(&self) {
        if let Some(station) = self.station() {
            station.lock().wire.reinforce();
        }
    }

    /// Refuses new connections. No link touches a caller's buffer afterwards.
    pub fn close(&self) {
        self.network.listeners.switchboard.close(&self.inbox);
        if let Some(station) = self.station() {
            station.lock().close(self.inbox.tag);
        }
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        self.close();
        unpoisoned(self.network.listeners.endpoints[self.endpoint].inboxes.lock()).remove(&self.inbox.tag);
    }
}
