//! The part of a machine that a process may use.

use serde::Serialize;

use crate::{Error, Gpu, IdSet, NumaNode, Result, Topology};

/// How many of each thing there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Counts {
    /// Sockets.
    pub packages: usize,
    /// Nodes other than the memory of GPUs.
    pub numa_nodes: usize,
    /// Caches of the third level.
    pub l3_caches: usize,
    /// Cores.
    pub cores: usize,
    /// Hardware threads.
    pub threads: usize,
}

impl Topology {
    pub(crate) fn node_ids(&self) -> IdSet {
        self.numa_nodes.iter().map(|node| node.id).collect()
    }

    /// The node that a caller asked for.
    pub(crate) fn named_node(&self, id: u32) -> Result<&NumaNode> {
        let missing = || Error::Input(format!("there is no NUMA node {id}; this machine has {}", self.node_ids()));
        self.node(id).ok_or_else(missing)
    }

    /// The GPU whose memory this node is.
    pub fn owner(&self, node: &NumaNode) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.memory_node == Some(node.id))
    }

    /// The whole machine.
    pub fn counts(&self) -> Counts {
        self.counts_within(&self.cpus, &self.node_ids())
    }

    /// What the process may use. As in hwloc, a package or cache with no usable CPU still counts if it has a usable
    /// node's memory.
    pub fn usable(&self) -> Counts {
        self.counts_within(&self.allowed.cpus, &self.allowed.numa_nodes)
    }

    fn counts_within(&self, cpus: &IdSet, nodes: &IdSet) -> Counts {
        let nodes = || self.numa_nodes.iter().filter(|node| nodes.contains(node.id) && self.owner(node).is_none());
        let counts = |group: &IdSet| group.meets(cpus) || nodes().any(|node| node.cpus.is_within(group));
        Counts {
            packages: self.packages.iter().filter(|package| counts(&package.cpus)).count(),
            numa_nodes: nodes().count(),
            l3_caches: self.l3_caches().filter(|cache| counts(&cache.cpus)).count(),
            cores: self.cores.iter().filter(|core| core.cpus.meets(cpus)).count(),
            threads: cpus.len(),
        }
    }

    /// Whether all CPUs and devices are equally near, so that a device's node need not be known.
    pub(crate) fn is_uniform(&self) -> bool {
        let mut sides = self.numa_nodes.iter().filter(|node| !node.cpus.is_empty() || node.memory_bytes.is_none());
        // A kernel or sandbox without NUMA shows no nodes, whatever the hardware has.
        if self.numa_nodes.is_empty() { self.packages.len() <= 1 } else { sides.nth(1).is_none() }
    }

    /// The CPUs beside `gpu`, whether or not the process may use them.
    pub fn cpus_beside(&self, gpu: &Gpu) -> Result<&IdSet> {
        let known = gpu.numa_node.and_then(|id| self.node(id)).map(|node| &node.cpus);
        let cpus = known.or(self.is_uniform().then_some(&self.cpus)).filter(|cpus| !cpus.is_empty());
        cpus.ok_or_else(|| {
            let why = match gpu.numa_node {
                Some(node) => format!("its NUMA node {node} has none that are known"),
                None => "the machine does not say which NUMA node it is on; a `topology_file` can".into(),
            };
            Error::System(format!("cannot tell which CPUs are beside GPU {}: {why}", gpu.bus_id))
        })
    }

    /// The nodes that have any of `cpus`.
    pub fn nodes_of(&self, cpus: &IdSet) -> IdSet {
        self.numa_nodes.iter().filter(|node| node.cpus.meets(cpus)).map(|node| node.id).collect()
    }
}
