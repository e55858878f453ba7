//! The messages of the bootstrap. Each rank sends, and the root answers all alike or with the first error:
//!
//! 1. a [`Hello`], for a [`Table`], and then, if ranks met over TCP, what [`super::rails`] needs;
//! 2. if the job is networked, its listeners' addresses, for everybody's, and then what it has on a fabric, likewise;
//! 3. if all have one, that it is ready there, and then whether its neighbour answered, for the likeliest fault;
//! 4. its [`Capabilities`], for the first of each kind.
//!
//! Ranks that share a running job take only the first and the last round.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use tutti_plan::Rank;
use tutti_sys::error::Report;
use tutti_sys::rank::WorldRank;
use tutti_topology::Locality;
use tutti_transport::service::Password;

use crate::locality::Localities;

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain values encode")
}

/// What a rank says first.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    /// The names and values of what all ranks must agree on.
    pub shared_config: Vec<(String, String)>,
    pub peer_info: Result<PeerInfo, Report>,
}

/// Where to find a rank's status block.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ShmHandle {
    /// The id of its process's context.
    pub process_context: u64,
    /// What that process wants to hear before it hands out its memory.
    pub password: Password,
    pub status_block: u32,
    pub id: u32,
}

/// A rank and its surroundings.
#[derive(Serialize, Deserialize)]
pub struct PeerInfo {
    pub shm_handle: ShmHandle,
    /// Equal for ranks that run under one kernel, and so compete for its CPUs.
    pub machine: u64,
    /// Equal for ranks that can reach each other's Unix sockets.
    pub site: u64,
    /// Equal for ranks that can, and may, map each other's memory.
    pub host: u64,
    pub cpus: Vec<u16>,
    /// The control group that limits its time most, and to how many CPUs' worth.
    pub quota: Option<(u64, f64)>,
    pub locality: Locality,
    /// The id of a running job across hosts that the new communicator may share, and the rank's number there.
    pub member_of: Option<(u64, WorldRank)>,
}

/// How many CPUs how many ranks have, on the machine where they have fewest.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Oversubscription {
    pub cpus: u32,
    pub ranks: u32,
}

impl Oversubscription {
    /// The CPUs of that many ranks on one host, with the machine's other ranks taken to be at work too.
    pub fn cpus_of(self, ranks: u32) -> u32 {
        (self.cpus * ranks).div_ceil(self.ranks)
    }
}

/// The job as one rank needs to know it.
#[derive(Serialize, Deserialize)]
pub struct Table {
    /// A label for each rank, counted from zero in order of appearance.
    pub hosts: Vec<u32>,
    /// The ranks on this rank's host, in order. Only they are sent this, apart from the rest.
    #[serde(skip)]
    pub intra_node: Vec<(Rank, ShmHandle)>,
    pub localities: Localities,
    pub oversubscription: Oversubscription,
    /// Random, and the same for all ranks.
    pub context_id: u64,
    /// The address at which most ranks reached the root over TCP. Absent if all are on one site, whatever they pretend.
    pub root_ip: Option<IpAddr>,
    /// Each rank's number in the running job, if the communicator spans hosts and all ranks can share that job.
    pub world_ranks: Option<Vec<WorldRank>>,
}

impl Table {
    /// How many ranks before `rank` are on its host and its NUMA node, and so have the same NICs nearest.
    pub fn turn(&self, rank: Rank) -> usize {
        let node = |rank| self.localities.of(rank).node;
        self.intra_node.iter().filter(|&&(intra_node, _)| intra_node < rank && node(intra_node) == node(rank)).count()
    }
}

/// What a rank says last.
#[derive(Serialize, Deserialize)]
pub struct Capabilities {
    /// What keeps it from single copy, if anything.
    pub obstacle: Option<String>,
    /// From rank 0, the tuning table and the schedule files.
    pub tuning: Option<crate::tables::Text>,
}
