//! How a communicator reaches its members on other hosts, and hears of their health.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tutti_plan::Rank;
use tutti_sys::error::{Error, ErrorKind, Result};
use tutti_transport::network::Network;
use tutti_transport::peers::Peers;
use tutti_transport::rank_map::{RankMap, WorldRank};
use tutti_transport::shm::member::Member;
use tutti_transport::shm::process::Process;

use crate::health::failure_detector::{Contact, Dialer, FailureDetector};
use crate::health::snapshot::StatusSnapshot;

/// What all communicators of a job that spans hosts share.
pub struct Job {
    /// First, so that it has said goodbye before callers find nobody listening.
    pub failure_detector: FailureDetector,
    pub network: Arc<Network>,
}

impl Job {
    /// For `rank` of the job, in the process `own`. It first watches `monitored_peer`, and lets a host be silent for
    /// `timeout`.
    pub fn start(
        network: Network,
        rank: WorldRank,
        monitored_peer: WorldRank,
        own: Arc<Process>,
        timeout: Duration,
    ) -> Result<Self> {
        let listeners = &network.listeners;
        let rail = listeners.rails[0].clone();
        let dialer = Dialer { world_rank: rank, key: listeners.key, rail, table: network.table.clone(), timeout };
        let failure_detector =
            FailureDetector::start(dialer, monitored_peer, listeners.endpoints[0].failure_detector.clone(), own)?;
        Ok(Self { failure_detector, network: Arc::new(network) })
    }

    /// Makes sure that `rank` can reach `peer`, and that its death would be noticed.
    pub fn probe(&self, rank: WorldRank, peer: WorldRank, deadline: Instant) -> Result<()> {
        self.network.probe(rank, peer, deadline)?;
        if self.failure_detector.await_watch(deadline) {
            return Ok(());
        }
        let message = format!("rank {rank} cannot keep a connection to rank {peer}; check `ulimit -n` on both hosts");
        Err(Error::blaming(peer.0, ErrorKind::PeerLost, message))
    }

    /// Ends the threads that answer for this rank, with a goodbye if it `is_leaving`.
    pub fn close(&self, is_leaving: bool) {
        self.failure_detector.close(is_leaving);
        self.network.close();
    }
}

/// One communicator's part of a [`Job`]. It must be dropped while the rank's status block is still its own.
pub struct RemoteMembers {
    pub job: Arc<Job>,
    pub peers: Peers,
}

impl RemoteMembers {
    /// Lets peers connect to the communicator `context_id` from now on, at `endpoint`, and ask about `own`'s status
    /// block.
    pub fn accept(job: Arc<Job>, context_id: u64, endpoint: usize, own: Member) -> Box<Self> {
        let peers = Peers::accept(job.network.clone(), context_id, endpoint);
        job.failure_detector.with(|known| known.enter(context_id, own));
        Box::new(Self { job, peers })
    }

    /// The same, now that the members are known, of which this is `rank`.
    pub fn with_members(mut self: Box<Self>, rank: Rank, rank_map: RankMap) -> Box<Self> {
        self.job.failure_detector.with(|known| known.set_members(self.context_id(), rank_map.clone()));
        self.peers.rank = rank;
        self.peers.rank_map = rank_map;
        self
    }

    fn context_id(&self) -> u64 {
        self.peers.accepted.context_id
    }

    /// Sends `peer` this rank's status and asks for its own, unless that has been tried lately and since the moment
    /// `changed` of [`tutti_sys::clock::now`]. The answer wakes this rank.
    pub fn ask(&self, peer: Rank, changed: u64) {
        self.job.failure_detector.with(|known| known.ask(self.context_id(), self.peers.world_rank(peer), changed));
    }

    /// The dealings with `peer`, and then what is known of it.
    pub fn heard(&self, peer: Rank) -> (Contact, Option<StatusSnapshot>) {
        let world_rank = self.peers.world_rank(peer);
        self.job
            .failure_detector
            .with(|known| (known.contact(self.context_id(), world_rank), known.snapshot(self.context_id(), world_rank)))
    }

    /// The members of which anything has been heard, those with bad news first.
    pub fn all_heard(&self) -> Vec<(Rank, StatusSnapshot)> {
        self.job.failure_detector.with(|known| {
            let snapshot = |world_rank| {
                Some((self.peers.rank_map.rank(world_rank)?, known.snapshot(self.context_id(), world_rank)?))
            };
            known.known(self.context_id()).into_iter().filter_map(snapshot).collect()
        })
    }

    /// Tells all members that this rank has given up, as its status block says.
    pub fn revoke(&self) {
        self.peers.expect_losses();
        self.job.failure_detector.with(|known| known.raise(self.context_id()));
    }

    /// Stops answering for this rank's status block, and says goodbye if it is in no other communicator. That must be
    /// done when the program lets go, since its process may end before the progress thread does too.
    pub fn leave(&self) {
        let was_last = self.job.failure_detector.with(|known| {
            known.leave(self.context_id());
            known.is_retired()
        });
        if was_last {
            self.job.close(true);
        }
    }

    /// Records that a shrink has left `ranks` out.
    pub fn cast_out(&self, ranks: impl Iterator<Item = Rank>) {
        self.job.failure_detector.with(|known| known.excluded.extend(ranks.map(|rank| self.peers.world_rank(rank))));
    }
}

impl Drop for RemoteMembers {
    fn drop(&mut self) {
        self.peers.close();
        self.leave();
    }
}
