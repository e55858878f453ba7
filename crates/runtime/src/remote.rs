//! How a communicator reaches its members on other hosts, and hears of their health.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tutti_plan::Rank;
use tutti_sys::error::{Error, ErrorKind, Result};
use tutti_transport::network::Network;
use tutti_transport::peers::Peers;
use tutti_transport::rank_map::Seating;
use tutti_transport::shm::member::Member;
use tutti_transport::shm::process::Process;

use crate::health::grapevine::{Contact, Dialer, Grapevine};
use crate::health::sketch::Sketch;

/// What all communicators of a job that spans hosts share.
pub struct Job {
    /// First, so that it has said goodbye before callers find nobody listening.
    pub grapevine: Grapevine,
    pub network: Arc<Network>,
}

impl Job {
    /// For `rank` of the job, in the process `own`. It first watches `ward`, and lets a host be silent for `timeout`.
    pub fn start(network: Network, rank: Rank, ward: Rank, own: Arc<Process>, timeout: Duration) -> Result<Self> {
        let listeners = &network.listeners;
        let rail = listeners.rails[0].clone();
        let dialer = Dialer { place: rank, key: listeners.key, rail, table: network.table.clone(), timeout };
        let grapevine = Grapevine::start(dialer, ward, listeners.endpoints[0].grapevine.clone(), own)?;
        Ok(Self { grapevine, network: Arc::new(network) })
    }

    /// Makes sure that `rank` can reach `peer`, and that its death would be noticed.
    pub fn probe(&self, rank: Rank, peer: Rank, deadline: Instant) -> Result<()> {
        self.network.probe(rank, peer, deadline)?;
        if self.grapevine.await_watch(deadline) {
            return Ok(());
        }
        let message = format!("rank {rank} cannot keep a connection to rank {peer}; check `ulimit -n` on both hosts");
        Err(Error::blaming(peer, ErrorKind::PeerLost, message))
    }

    /// Ends the threads that answer for this rank, with a goodbye if it `is_leaving`.
    pub fn close(&self, is_leaving: bool) {
        self.grapevine.close(is_leaving);
        self.network.close();
    }
}

/// One communicator's part of a [`Job`]. It must be dropped while the rank's board is still its own.
pub struct Reach {
    pub job: Arc<Job>,
    pub peers: Peers,
}

impl Reach {
    /// Lets peers connect to the communicator `tag` from now on, at `endpoint`, and ask about `own`'s board.
    pub fn accept(job: Arc<Job>, tag: u64, endpoint: usize, own: Member) -> Box<Self> {
        let peers = Peers::accept(job.network.clone(), tag, endpoint);
        job.grapevine.with(|known| known.enter(tag, own));
        Box::new(Self { job, peers })
    }

    /// The same, now that the members are known, of which this is `rank`.
    pub fn with_members(mut self: Box<Self>, rank: Rank, seating: Seating) -> Box<Self> {
        self.job.grapevine.with(|known| known.seat(self.tag(), seating.clone()));
        self.peers.rank = rank;
        self.peers.seating = seating;
        self
    }

    fn tag(&self) -> u64 {
        self.peers.inbox.tag
    }

    /// Sends `peer` this rank's status and asks for its own, unless that has been tried lately and since the moment
    /// `changed` of [`tutti_sys::clock::now`]. The answer wakes this rank.
    pub fn ask(&self, peer: Rank, changed: u64) {
        self.job.grapevine.with(|known| known.ask(self.tag(), self.peers.place(peer), changed));
    }

    /// The dealings with `peer`, and then what is known of it.
    pub fn heard(&self, peer: Rank) -> (Contact, Option<Sketch>) {
        let place = self.peers.place(peer);
        self.job.grapevine.with(|known| (known.contact(self.tag(), place), known.sketch(self.tag(), place)))
    }

    /// The members of which anything has been heard, those with bad news first.
    pub fn all_heard(&self) -> Vec<(Rank, Sketch)> {
        self.job.grapevine.with(|known| {
            let sketch = |place| Some((self.peers.seating.rank(place)?, known.sketch(self.tag(), place)?));
            known.known(self.tag()).into_iter().filter_map(sketch).collect()
        })
    }

    /// Tells all members that this rank has given up, as its board says.
    pub fn raise_alarm(&self) {
        self.peers.expect_losses();
        self.job.grapevine.with(|known| known.raise(self.tag()));
    }

    /// Stops answering for this rank's board, and says goodbye if it is in no other communicator. That must be done
    /// when the program lets go, since its process may end before the progress thread does too.
    pub fn leave(&self) {
        let was_last = self.job.grapevine.with(|known| {
            known.leave(self.tag());
            known.is_retired()
        });
        if was_last {
            self.job.close(true);
        }
    }

    /// Records that a shrink has left `ranks` out.
    pub fn cast_out(&self, ranks: impl Iterator<Item = Rank>) {
        self.job.grapevine.with(|known| known.outcasts.extend(ranks.map(|rank| self.peers.place(rank))));
    }
}

impl Drop for Reach {
    fn drop(&mut self) {
        self.peers.close();
        self.leave();
    }
}
