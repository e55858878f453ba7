//! How a communicator reaches its members on other hosts, and hears of their health.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tutti_plan::Rank;
use tutti_sys::clock::Stopwatch;
use tutti_sys::error::{Error, ErrorKind, Result};
use tutti_sys::rank::{RankMap, WorldRank};
use tutti_transport::network::Network;
use tutti_transport::peers::Peers;
use tutti_transport::shm::directory::Directory;
use tutti_transport::shm::member::Member;
use tutti_transport::shm::notifier::Notifier;
use tutti_transport::shm::process::Process;

use crate::health::ballot_box::BallotBox;
use crate::health::call_kind::WaitingCall;
use crate::health::failure_detector::{Contact, DetectorState, Dialer, FailureDetector};
use crate::health::snapshot::StatusSnapshot;
use crate::health::whereabouts::Whereabouts;

/// What all communicators of a job that spans hosts share.
pub struct Job {
    /// First, so that it has said goodbye before callers find nobody listening.
    pub failure_detector: FailureDetector,
    pub network: Arc<Network>,
    /// How long a host may be out of reach.
    pub silence_limit: Duration,
}

/// How long a rank that refuses connections gets to be explained, once other members are known to have left. Those who
/// saw it go have then probably gone too.
const REFUSING_AT_THE_END: Duration = Duration::from_secs(1);

impl Job {
    /// For `rank` of the job, in the process `own`. It lets a host be silent for `silence_limit`.
    pub fn start(network: Network, rank: WorldRank, own: Arc<Process>, silence_limit: Duration) -> Result<Self> {
        let listeners = &network.listeners;
        let dialer = Dialer {
            world_rank: rank,
            credentials: listeners.credentials,
            rail: listeners.rails[0].clone(),
            table: network.table.clone(),
            timeout: silence_limit,
        };
        let failure_detector = FailureDetector::start(dialer, listeners.endpoints[0].failure_detector.clone(), own)?;
        Ok(Self { failure_detector, network: Arc::new(network), silence_limit })
    }

    /// Waits until the death of `rank`, which is this one, would be noticed. It gives up early if that `is_moot`.
    pub fn await_watches(
        &self,
        rank: WorldRank,
        notifier: &Notifier,
        time_limit: Duration,
        is_moot: impl Fn() -> bool,
    ) -> Result<()> {
        let mut stopwatch = Stopwatch::start();
        loop {
            let sleeper = notifier.prepare([]);
            let Some(peer) = self.failure_detector.with(|known| known.unwatched()) else { return Ok(()) };
            if stopwatch.elapsed() >= time_limit || is_moot() {
                let address = self.network.table.address(peer, 0, 0);
                let message = format!(
                    "rank {rank} cannot keep a connection to rank {peer} at {address}; \
                     all ranks must be able to reach each other, and need descriptors to spare"
                );
                return Err(Error::blaming(peer.0, ErrorKind::PeerLost, message));
            }
            sleeper.sleep(Stopwatch::LONGEST_SLEEP);
        }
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
    pub fn accept(job: Arc<Job>, context_id: u64, epoch: u32, endpoint: usize, own: Member) -> Box<Self> {
        let peers = Peers::accept(job.network.clone(), context_id, endpoint);
        job.failure_detector.with(|known| known.enter(context_id, epoch, own));
        Box::new(Self { job, peers })
    }

    /// The same, now that the members are known, of which those on this host are in `shm`.
    pub fn with_members(mut self: Box<Self>, shm: &Directory, rank_map: RankMap) -> Box<Self> {
        let rank = shm.own().rank;
        self.job
            .failure_detector
            .with(|known| known.set_members(self.context_id(), rank, rank_map.clone(), BallotBox::new(shm)));
        self.peers.rank = rank;
        self.peers.rank_map = rank_map;
        self
    }

    fn context_id(&self) -> u64 {
        self.peers.accepted.context_id
    }

    /// Sends `peer` this rank's status and asks for its own, unless that has been tried lately. The answer wakes this
    /// rank.
    pub fn ask(&self, peer: Rank) {
        self.with_detector(|known| known.ask(self.context_id(), self.peers.world_rank(peer)));
    }

    /// Says that this rank was waiting for `peer` during `span`.
    pub fn charge(&self, peer: Rank, call: WaitingCall, span: Range<u64>) {
        self.with_detector(|known| known.charge(self.context_id(), self.peers.world_rank(peer), call, span));
    }

    /// As [`Whereabouts::ask`] does on one host.
    pub fn ask_whereabouts(&self, peer: Rank, is_logged: bool) -> Option<Whereabouts> {
        self.with_detector(|known| known.ask_whereabouts(self.context_id(), self.peers.world_rank(peer), is_logged))
    }

    /// Asks `peer` for the reports of its host. The answer wakes this rank.
    pub fn ask_for_reports(&self, peer: Rank, survey: u64, with_stacks: bool) {
        let peer = self.peers.world_rank(peer);
        self.with_detector(|known| known.ask_for_reports(self.context_id(), peer, survey, with_stacks));
    }

    pub fn with_detector<T>(&self, act: impl FnOnce(&mut DetectorState) -> T) -> T {
        self.job.failure_detector.with(act)
    }

    /// Whether `peer` has refused connections for `time_limit`, or so that no word of it is to be expected.
    pub fn has_vanished(&self, peer: Rank, time_limit: Duration) -> bool {
        self.with_detector(|known| {
            let Some(refusing) = known.refusing_for(self.peers.world_rank(peer)) else { return false };
            refusing >= time_limit || (refusing >= REFUSING_AT_THE_END && known.knows_of_leaver(&self.peers.rank_map))
        })
    }

    /// The dealings with `peer`, and then what is known of it.
    pub fn heard(&self, peer: Rank) -> (Contact, Option<StatusSnapshot>) {
        let world_rank = self.peers.world_rank(peer);
        self.with_detector(|known| {
            (known.contact(self.context_id(), world_rank), known.snapshot(self.context_id(), world_rank))
        })
    }

    /// The members of which anything has been heard, those with bad news first.
    pub fn all_heard(&self) -> Vec<(Rank, StatusSnapshot)> {
        self.with_detector(|known| {
            let world_ranks = known.known(self.context_id());
            let snapshot = |world_rank| {
                Some((self.peers.rank_map.rank(world_rank)?, known.snapshot(self.context_id(), world_rank)?))
            };
            world_ranks.into_iter().filter_map(snapshot).collect()
        })
    }

    /// Tells all members that this rank has given up, as its status block says.
    pub fn revoke(&self) {
        self.peers.expect_losses();
        self.with_detector(|known| known.revoke(self.context_id()));
    }

    /// Stops answering for this rank's status block, and says goodbye if it is in no other communicator. That must be
    /// done when the program lets go, since its process may end before the progress thread does too.
    pub fn leave(&self) {
        let was_last = self.with_detector(|known| {
            known.leave(self.context_id());
            known.is_retired()
        });
        if was_last {
            self.job.close(true);
        }
    }
}

impl Drop for RemoteMembers {
    fn drop(&mut self) {
        self.peers.close();
        self.leave();
    }
}
