//! One communicator's connections to its members on other hosts.

use std::net::SocketAddr;
use std::sync::Arc;
use tutti_sys::rank::WorldRank;

use tutti_plan::Rank;
use tutti_sys::error::{Context, Result};
use tutti_sys::thread::unpoisoned;

use crate::connect::connection_manager::{AcceptedConnections, ConnectionId};
use crate::network::Network;
use crate::ofi::Worker;
use tutti_sys::rank::RankMap;

/// Once it is closed or dropped, new connections to the communicator are refused.
pub struct Peers {
    pub network: Arc<Network>,
    pub accepted: Arc<AcceptedConnections>,
    /// This rank's number in the communicator.
    pub rank: Rank,
    pub rank_map: RankMap,
    endpoint: usize,
}

impl Peers {
    /// Lets peers connect to the communicator `context_id` at `endpoint`. They may do so before this rank knows who
    /// they are.
    pub fn accept(network: Arc<Network>, context_id: u64, endpoint: usize) -> Self {
        let accepted = Arc::new(AcceptedConnections::new(context_id));
        unpoisoned(network.listeners.endpoints[endpoint].communicators.lock())
            .insert(context_id, Arc::downgrade(&accepted));
        if let Some(fabric) = &network.fabric {
            fabric.workers[endpoint].lock().admit(accepted.clone());
        }
        Self { network, accepted, rank: 0, rank_map: RankMap::default(), endpoint }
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

    pub(crate) fn worker(&self) -> Option<&Arc<Worker>> {
        Some(&self.network.fabric.as_ref()?.workers[self.endpoint])
    }

    /// The rank in the job of `rank`.
    pub fn world_rank(&self, rank: Rank) -> WorldRank {
        self.rank_map.world_rank(rank)
    }

    /// A label for the host of `rank`. Ranks with equal labels share memory.
    pub fn host(&self, rank: Rank) -> u32 {
        self.network.table.hosts()[self.world_rank(rank).index()]
    }

    pub fn address(&self, peer: Rank, rail: usize) -> SocketAddr {
        self.network.table.address(self.world_rank(peer), self.endpoint, rail)
    }

    /// Sees to it that the socket of `connection` comes to `accepted`.
    pub(crate) fn connect(&self, connection: ConnectionId) {
        let listeners = &self.network.listeners;
        let rail = connection.rail as usize;
        let dial = || listeners.rails[rail].dial(self.address(connection.peer, rail));
        listeners.connection_manager.connect(&self.accepted, connection, listeners.credentials, self.rank, dial);
    }

    /// Whether any peer has ever replaced a connection that was reset.
    pub fn has_replacements(&self) -> bool {
        self.accepted.has_replacements()
    }

    /// A thread that is about to sleep calls this before its last poll of the links.
    pub fn before_last_poll(&self) {
        if let Some(worker) = self.worker() {
            worker.expect_sleeper();
        }
    }

    /// It calls this after that poll. It fails if a peer cannot connect, since this process has run out of descriptors.
    pub fn after_last_poll(&self) -> Result<()> {
        if self.network.listeners.connection_manager.is_jammed() {
            return Err(rustix::io::Errno::MFILE).to("accept a connection from another host");
        }
        if let Some(worker) = self.worker() {
            worker.hand_over();
        }
        Ok(())
    }

    /// Readies the network for the loss of a rank, which the communicator's failure may mean.
    pub fn expect_losses(&self) {
        if let Some(worker) = self.worker() {
            worker.lock().packet_io.reinforce();
        }
    }

    /// Refuses new connections. No link touches a caller's buffer afterwards.
    pub fn close(&self) {
        self.network.listeners.connection_manager.close(&self.accepted);
        if let Some(worker) = self.worker() {
            worker.lock().close(self.accepted.context_id);
        }
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        self.close();
        unpoisoned(self.network.listeners.endpoints[self.endpoint].communicators.lock())
            .remove(&self.accepted.context_id);
    }
}
