//! A group on GPUs: its channels, and what its calls get.

use tutti_sim::{Blueprint, Cluster, Options, Simulator};

use super::{Collective, GpuModel, Library, Protocol, narrow, refusal, widen};
use crate::{Result, invalid};

/// A group on a GPU's usual hosts, which have a NIC for each GPU. The job's ranks fill the hosts in order.
#[derive(Clone)]
pub struct Placement {
    cluster: Cluster,
    ranks: Vec<u32>,
}

/// The distinct ways in which NCCL's algorithms link a group. The channels of a call take them in turn.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Channels {
    /// Each ring's ranks, in the order that data passes them.
    pub rings: Vec<Vec<usize>>,
    /// For each ring, the two trees of a double binary tree.
    pub trees: Vec<Vec<TreeNode>>,
    /// The *heads*, one on each host, for which NVSwitches reduce a share of the buffer. On several hosts each share has
    /// two trees of them. Empty if the switches cannot reduce.
    pub nvls: Vec<Vec<TreeNode>>,
}

/// One rank of a tree.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TreeNode {
    /// The rank in the job.
    pub rank: usize,
    /// Whom it sends its running result to, unless it is the root.
    pub parent: Option<usize>,
    /// Whose it receives.
    pub children: Vec<usize>,
}

/// How a call would run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Choice {
    /// As `tutti sim` prints it, such as `nvls_tree`. A later release may choose otherwise.
    pub algorithm: String,
    /// Between the kernels.
    pub protocol: Protocol,
    /// How many thread blocks each GPU runs.
    pub channels: usize,
    /// How many threads each block has.
    pub threads: usize,
}

impl Placement {
    /// `ranks` are the group's ranks in the job, ascending.
    ///
    /// # Errors
    ///
    /// If there is no rank, they do not ascend, or the hosts would have over 2^20 GPUs.
    pub fn new(gpu: GpuModel, gpus_per_node: usize, ranks: &[usize]) -> Result<Self> {
        let Some(&last) = ranks.last().filter(|_| ranks.is_sorted_by(|one, next| one < next)) else {
            return Err(invalid(format_args!("a group needs at least one rank, and its ranks must ascend")));
        };
        let last = narrow(last)?;
        let gpus_per_node = narrow(gpus_per_node)?;
        let nodes = (last / gpus_per_node.max(1)).saturating_add(1);
        let cluster = Blueprint { nodes, gpus_per_node, ..Blueprint::of(gpu.inner()) }.build().map_err(refusal)?;
        Ok(Self { cluster, ranks: ranks.iter().map(|&rank| rank as u32).collect() })
    }

    /// The group's rings, trees and NVLS channels.
    pub fn channels(&self) -> Channels {
        let node = |node: tutti_sim::TreeNode| TreeNode {
            rank: node.rank as usize,
            parent: node.parent.map(|parent| parent as usize),
            children: widen(node.children),
        };
        let tutti_sim::Channels { rings, trees, nvls, .. } = tutti_sim::Channels::new(&self.cluster, &self.ranks);
        let [trees, nvls] =
            [trees, nvls].map(|all| all.into_iter().map(|tree| tree.into_iter().map(node).collect()).collect());
        Channels { rings: rings.into_iter().map(widen).collect(), trees, nvls }
    }

    /// What a library's cost model gives a call on 32-bit elements. `bytes` is the size of its larger buffer.
    ///
    /// # Errors
    ///
    /// If the library cannot run on these hosts, or the size is over a pebibyte.
    pub fn choice(&self, library: Library, collective: Collective, bytes: usize) -> Result<Choice> {
        let options = Options { library: library.inner(), ..Options::default() };
        let simulator = Simulator::new(&self.cluster, options).map_err(refusal)?;
        let team = simulator.team(vec![self.ranks.clone()]).map_err(refusal)?;
        let choice = team.choose(collective.inner(), bytes as u64).map_err(refusal)?;
        let channels = choice.channels as usize;
        let threads = choice.threads as usize;
        Ok(Choice { algorithm: choice.algorithm, protocol: Protocol::of(choice.protocol), channels, threads })
    }
}

impl std::fmt::Debug for Placement {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Placement").field("cluster", &self.cluster.to_string()).field("ranks", &self.ranks).finish()
    }
}
