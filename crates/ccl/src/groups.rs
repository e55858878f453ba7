//! Which ranks of a training job work together, and how a group's calls would run on GPUs. Nothing here communicates.
//!
//! ```
//! use tutti_ccl::groups::{Axis, Gpu, Library, Operation, Parallelism, Placement};
//!
//! // 64 ranks with tensor groups of 4, 2 pipeline stages and no experts.
//! let ranks: Vec<u32> = Parallelism::new(64, 4, 2, 1)?.group(Axis::Data, 5).collect();
//! assert_eq!(ranks, [1, 5, 9, 13, 17, 21, 25, 29]);
//!
//! let placement = Placement::new(Gpu::H100, 8, &ranks)?;
//! assert_eq!(placement.channels()?.rings[1], [5, 1, 13, 9, 21, 17, 29, 25]);
//! assert_eq!(placement.choice(Library::Nccl, Operation::Allreduce, 1024)?.protocol, "ll");
//! # Ok::<(), tutti_ccl::groups::Error>(())
//! ```

pub use tutti_sim::{Axis, Channels, Choice, Error, Gpu, Library, Operation, Parallelism, TreeNode};
use tutti_sim::{Blueprint, Cluster, Options, Simulator, Team};

/// A group on a GPU's usual hosts, which have a NIC for each GPU. Ranks fill the hosts in order.
#[derive(Clone, Debug)]
pub struct Placement {
    cluster: Cluster,
    ranks: Vec<u32>,
}

impl Placement {
    /// # Errors
    ///
    /// If there is no rank, one is named twice, or the hosts would have over 2^20 GPUs.
    pub fn new(gpu: Gpu, gpus_per_host: u32, ranks: &[u32]) -> Result<Self, Error> {
        let nodes = ranks.iter().max().map_or(0, |last| last / gpus_per_host.max(1)).saturating_add(1);
        let cluster = Blueprint { nodes, gpus_per_node: gpus_per_host, ..Blueprint::of(gpu) }.build()?;
        let placement = Self { cluster, ranks: ranks.into() };
        placement.ask(Library::Tutti, |_| ()).map(|()| placement)
    }

    /// The group's rings, trees and NVLS channels.
    ///
    /// # Errors
    ///
    /// If the fabric is too large to route.
    pub fn channels(&self) -> Result<Channels, Error> {
        self.ask(Library::Nccl, |team| team.channels())
    }

    /// The algorithm, protocol, channels and threads that a library's cost model gives a call. `bytes` is the size of
    /// the larger buffer.
    ///
    /// # Errors
    ///
    /// If the library cannot run on these hosts, or the size is over a pebibyte.
    pub fn choice(&self, library: Library, operation: Operation, bytes: u64) -> Result<Choice, Error> {
        self.ask(library, |team| team.choose(operation, bytes))?
    }

    fn ask<T>(&self, library: Library, question: impl FnOnce(&Team) -> T) -> Result<T, Error> {
        let simulator = Simulator::new(&self.cluster, Options { library, ..Options::default() })?;
        simulator.team(vec![self.ranks.clone()]).map(|team| question(&team))
    }
}
