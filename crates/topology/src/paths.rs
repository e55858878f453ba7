//! How far devices are from each other and from CPUs.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::{BusId, Gpu, IdSet, LinkEnd, LinkKind, Nic, Topology};

/// No machine nests switches this deep; a damaged description might for ever.
const MAX_SWITCHES: usize = 32;

/// The worst hop of the best path between two devices, best first. It prints as NCCL's name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PathKind {
    /// The device itself.
    Same,
    /// NVLink, directly or through a switch.
    Nvlink,
    /// AMD's links, directly.
    Xgmi,
    /// Either of those, through one other GPU.
    Relayed,
    /// One PCI switch.
    Switch,
    /// Several PCI switches.
    Switches,
    /// The GPU's coherent link to its CPU, and PCI from there.
    Coherent,
    /// The host bridge of one NUMA node.
    HostBridge,
    /// The links between NUMA nodes.
    Nodes,
}

impl PathKind {
    /// NCCL's name for it, and what that means.
    pub fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Same => ("LOC", "the device itself"),
            Self::Nvlink => ("NVL", "NVLink, directly or through a switch"),
            Self::Xgmi => ("XGMI", "AMD's links between GPUs"),
            Self::Relayed => ("NVB", "links between GPUs, through one other GPU"),
            Self::Switch => ("PIX", "one PCI switch"),
            Self::Switches => ("PXB", "several PCI switches"),
            Self::Coherent => ("P2C", "the coherent link to the CPU, then PCI"),
            Self::HostBridge => ("PHB", "the host bridge of one NUMA node"),
            Self::Nodes => ("SYS", "the links between NUMA nodes"),
        }
    }
}

impl fmt::Display for PathKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.words().0)
    }
}

impl Serialize for PathKind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A device's address and node.
type Site = (Option<BusId>, Option<u32>);

impl Topology {
    /// The switches above a function, nearest first.
    pub fn switches_above(&self, bus_id: BusId) -> impl Iterator<Item = BusId> {
        let above = |bus_id: &BusId| self.function(*bus_id)?.switch;
        std::iter::successors(above(&bus_id), above).take(MAX_SWITCHES)
    }

    /// What the narrowest link between a function and the host carries, in GB/s.
    pub fn pci_gbyte(&self, bus_id: BusId) -> Option<f64> {
        let links = self.switches_above(bus_id).chain([bus_id]).filter_map(|bus_id| self.function(bus_id)?.gbytes());
        links.reduce(f64::min)
    }

    /// Unknown if the path leaves PCI and either end's node is.
    fn pci_path(&self, one: Site, other: Site) -> Option<PathKind> {
        let [ours, theirs] =
            [one.0, other.0].map(|at| Vec::from_iter(at.iter().flat_map(|&at| self.switches_above(at))));
        match (one.1, other.1) {
            _ if !ours.is_empty() && ours.first() == theirs.first() => Some(PathKind::Switch),
            _ if !ours.is_empty() && ours.last() == theirs.last() => Some(PathKind::Switches),
            (Some(one), Some(other)) => Some(if one == other { PathKind::HostBridge } else { PathKind::Nodes }),
            _ => self.is_uniform().then_some(PathKind::HostBridge),
        }
    }

    /// The path between two GPUs.
    pub fn gpu_path(&self, one: &Gpu, other: &Gpu) -> Option<PathKind> {
        let is_switched = |gpu: &Gpu| gpu.links.iter().any(|link| link.to == LinkEnd::Switch);
        let direct =
            |from: &Gpu, to: BusId| from.links.iter().find(|link| link.target == Some(to)).map(|link| link.kind);
        let relays = || one.links.iter().filter(|link| link.to == LinkEnd::Gpu).filter_map(|link| link.target);
        match direct(one, other.bus_id).or(direct(other, one.bus_id)) {
            _ if one.bus_id == other.bus_id => Some(PathKind::Same),
            Some(LinkKind::Xgmi) => Some(PathKind::Xgmi),
            Some(LinkKind::Nvlink) => Some(PathKind::Nvlink),
            None if is_switched(one) && is_switched(other) => Some(PathKind::Nvlink),
            None if relays().any(|relay| direct(other, relay).is_some()) => Some(PathKind::Relayed),
            None => self.pci_path((Some(one.bus_id), one.numa_node), (Some(other.bus_id), other.numa_node)),
        }
    }

    /// The path from a GPU to a NIC.
    pub fn nic_path(&self, gpu: &Gpu, nic: &Nic) -> Option<PathKind> {
        match self.pci_path((Some(gpu.bus_id), gpu.numa_node), (nic.bus_id, nic.numa_node)) {
            Some(PathKind::HostBridge) if gpu.c2c_mbyte.is_some() => Some(PathKind::Coherent),
            path => path,
        }
    }

    /// The firmware's figure, or else the usual 10 within a node and 20 between two.
    fn distance(&self, from: u32, to: u32) -> u32 {
        let at = self.numa_nodes.iter().position(|node| node.id == to);
        let told = || self.node(from)?.distances.as_ref()?.get(at?).copied();
        told().unwrap_or(if from == to { 10 } else { 20 })
    }

    /// The NICs that have a port or a bus id called `name`. A bond has several.
    pub fn nics_named(&self, name: &str) -> impl Iterator<Item = &Nic> {
        let bus_id = BusId::read(name);
        self.nics.iter().filter(move |nic| {
            bus_id.is_some() && nic.bus_id == bus_id || nic.ports.iter().any(|port| port.name == name)
        })
    }

    /// Which of `names` is nearest to `gpu` or, without that, to `cpus`. Equally near ones are taken in `turn`.
    pub fn nearest_nic(&self, names: &[&str], gpu: Option<BusId>, cpus: &IdSet, turn: usize) -> Option<usize> {
        let gpu = gpu.and_then(|gpu| self.gpu(gpu));
        let homes = gpu.and_then(|gpu| gpu.numa_node).map_or_else(|| self.nodes_of(cpus), |node| vec![node].into());
        let remoteness = |nic: &Nic| {
            let within_pci = gpu.and_then(|gpu| self.nic_path(gpu, nic)).filter(|&path| path < PathKind::Coherent);
            // A NIC whose node is unknown may be local, so it comes before those that are known not to be.
            let distance = nic.numa_node.and_then(|to| homes.iter().map(|from| self.distance(from, to)).min());
            (within_pci.unwrap_or(PathKind::Nodes), distance.map_or(21, |distance| distance.saturating_mul(2)))
        };
        let scores: Vec<_> = names.iter().map(|name| self.nics_named(name).map(remoteness).min()).collect();
        let best = scores.iter().flatten().min()?;
        let ties: Vec<_> = (0..names.len()).filter(|&at| scores[at].as_ref() == Some(best)).collect();
        Some(ties[turn % ties.len()])
    }
}
