//! Builds a cluster from a few numbers.
//!
//! Ports hang from *leaves*. The leaves of a *pod* all link to the same *spines*, and with several pods, spine `j` of
//! each links to the `j`th group of *cores*.

use std::fmt;

use super::{Cable, Cluster, GBIT, GBYTE, MAX_CABLES, MAX_GPUS, MAX_PER_NODE, Routing};
use crate::error::ensure;
use crate::text::named;
use crate::{Gpu, Network, Result};

/// A cable and the switch after it.
const DELAY_US: f64 = 0.5;

named! {
    /// How hosts are attached to leaves.
    Shape, "shape" {
        /// Each rail has leaves of its own, so GPUs with the same place in their hosts are one hop apart.
        Rail = "rail",
        /// All NICs of a host are on one leaf.
        FatTree = "fat_tree",
        /// A fat tree in which each NIC has two cables of half the rate, to twin leaves under the same spines.
        DualTor = "dual_tor",
        /// Rails with twin leaves, where each twin has spines of its own.
        DualPlane = "dual_plane",
    }
}

/// The numbers that describe a regular cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct Blueprint {
    /// The kind of GPU.
    pub gpu: Gpu,
    /// How many hosts.
    pub nodes: u32,
    /// The GPUs of a host.
    pub gpus_per_node: u32,
    /// The hosts that NVLink joins; [`Self::hosts_per_domain`] has the default.
    pub nvlink_nodes: Option<u32>,
    /// GB/s each way between a GPU and the others of its host.
    pub nvlink_gbyte: f64,
    /// GB/s each way between a GPU and its NICs.
    pub pci_gbyte: f64,
    /// The kind of fabric.
    pub network: Network,
    /// The NICs of a host; one for each GPU unless given.
    pub nics_per_node: Option<u32>,
    /// The rate of each.
    pub nic_gbit: f64,
    /// How hosts are attached.
    pub shape: Shape,
    /// The most ports on a leaf.
    pub leaf_ports: u32,
    /// The most leaves under the same spines, counting twins as one.
    pub pod_leaves: u32,
    /// A leaf's rate down over its rate up.
    pub oversubscription: f64,
    /// The same for a spine, where there are cores.
    pub core_oversubscription: f64,
}

impl Blueprint {
    /// One of the GPU's usual hosts, on a rail-optimised fabric with full bisection.
    pub fn of(gpu: Gpu) -> Self {
        let sheet = gpu.datasheet();
        Self {
            gpu,
            nodes: 1,
            gpus_per_node: sheet.per_node,
            nvlink_nodes: None,
            nvlink_gbyte: sheet.nvlink_gbyte,
            pci_gbyte: sheet.pci_gbyte,
            network: sheet.network,
            nics_per_node: None,
            nic_gbit: sheet.nic_gbit,
            shape: Shape::Rail,
            leaf_ports: 64,
            pod_leaves: 64,
            oversubscription: 1.0,
            core_oversubscription: 1.0,
        }
    }

    /// The NICs of a host.
    pub fn nics(&self) -> u32 {
        self.nics_per_node.unwrap_or(if self.gpu == Gpu::None { 1 } else { self.gpus_per_node })
    }

    /// The hosts of an NVLink domain. By default a job takes equal parts of racks that it fills at least half, as
    /// schedulers place it: 32 hosts of GB200 are two domains of 16.
    pub fn hosts_per_domain(&self) -> u32 {
        let nodes = self.nodes.max(1);
        let most = (self.gpu.datasheet().per_rack / self.gpus_per_node.max(1)).clamp(1, nodes);
        let even = (most.div_ceil(2)..=most).rfind(|&hosts| nodes.is_multiple_of(hosts));
        self.nvlink_nodes.or(even).unwrap_or(nodes.div_ceil(nodes.div_ceil(most))).min(nodes)
    }

    /// The key, in a cluster file, of the first number that is out of range, and what is wrong with it.
    pub(super) fn fault(&self) -> Option<(&'static str, String)> {
        let most = f64::from(MAX_PER_NODE);
        let numbers = [
            ("gpus_per_node", self.gpus_per_node.into(), 1.0, most),
            ("nodes", self.nodes.into(), 1.0, (MAX_GPUS / self.gpus_per_node.max(1)).into()),
            (
                "nvlink_nodes",
                self.nvlink_nodes.unwrap_or(1).into(),
                1.0,
                (most / f64::from(self.gpus_per_node)).floor(),
            ),
            ("nvlink_gbyte", self.nvlink_gbyte, 0.001, 1e6),
            ("pci_gbyte", self.pci_gbyte, 0.001, 1e6),
            ("nics_per_node", self.nics().into(), 1.0, most),
            ("nic_gbit", self.nic_gbit, 0.001, 1e6),
            ("leaf_ports", self.leaf_ports.into(), 1.0, most),
            ("pod_leaves", self.pod_leaves.into(), 1.0, most),
            ("oversubscription", self.oversubscription, 0.25, most),
            ("core_oversubscription", self.core_oversubscription, 0.25, most),
        ];
        let (key, value, low, high) =
            numbers.into_iter().find(|(_, value, low, high)| !(low..=high).contains(&value))?;
        Some((key, format!("{key} must be from {low} to {high}, not {value}")))
    }

    /// Lays the cables.
    ///
    /// # Errors
    ///
    /// If a number is out of range.
    pub fn build(&self) -> Result<Cluster> {
        if let Some((_, cause)) = self.fault() {
            return Err(crate::Error(cause));
        }
        let joined = self.hosts_per_domain();
        let nodes = self.nodes.div_ceil(joined);
        let per_node = self.gpus_per_node * joined;
        let nics = self.nics() * joined;
        // On the host every link is striped over all NICs.
        let rails = if self.gpu == Gpu::None { 1 } else { nics.min(per_node) };
        let port_rate = self.nic_gbit * GBIT * f64::from(nics) / f64::from(rails);
        let mut cluster = Cluster {
            name: None,
            notes: Vec::new(),
            blueprint: Some(self.clone()),
            gpu: self.gpu,
            network: self.network,
            routing: Routing::Adaptive,
            pxn: true,
            collnet: false,
            nodes,
            per_node,
            is_mesh: self.gpu == Gpu::Gh200,
            rails,
            ganged: nics / rails,
            port_rate: port_rate.min(self.pci_gbyte * GBYTE),
            nvlink: vec![self.nvlink_gbyte * GBYTE; (nodes * per_node) as usize],
            nvlink_delays_us: Vec::new(),
            switches: Vec::new(),
            cables: Vec::new(),
            slow: Vec::new(),
            has_faults: false,
        };
        let mut builder = Builder { cluster: &mut cluster, counts: [0; 3] };
        if nodes > 1 {
            builder.wire(self)?;
        }
        let [_, spines, cores] = builder.counts;
        if nodes > 1 && port_rate > cluster.port_rate {
            let pci = self.pci_gbyte;
            let offered = port_rate / GBYTE;
            cluster.notes.push(format!("PCIe lets through {pci} of a rail's {offered} GB/s; pci_gbyte sets that"));
        }
        if spines == 0 && self.oversubscription != 1.0 {
            cluster
                .notes
                .push("oversubscription has no effect, because the hosts need no spine; see leaf_ports".into());
        }
        if spines > 0 && self.oversubscription != 1.0 && self.shape == Shape::Rail && nodes <= self.leaf_ports {
            let note = "each rail's hosts fit under one leaf, so oversubscription slows only traffic between rails";
            cluster.notes.push(format!("{note}; see leaf_ports"));
        }
        if cores == 0 && self.core_oversubscription != 1.0 {
            cluster
                .notes
                .push("core_oversubscription has no effect, because the leaves fit one pod; see pod_leaves".into());
        }
        Ok(cluster)
    }
}

/// One line, such as `4 x 8 h100, 8 x 400 Gbit/s infiniband, rail, adaptive routing`.
impl fmt::Display for Cluster {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = &self.name {
            write!(out, "{name}: ")?;
        }
        let ranks = if self.gpu == Gpu::None { "ranks" } else { self.gpu.name() };
        write!(out, "{} x {} {ranks}", self.nodes(), self.gpus_per_node())?;
        if self.per_node > self.gpus_per_node() {
            write!(out, ", NVLink joins {}", self.per_node)?;
        }
        if self.nodes == 1 {
            return Ok(());
        }
        match &self.blueprint {
            Some(plan) => {
                write!(out, ", {} x {} Gbit/s {}, {}", plan.nics(), plan.nic_gbit, self.network, plan.shape)?;
                for (tier, ratio) in [("leaves", plan.oversubscription), ("spines", plan.core_oversubscription)] {
                    if ratio != 1.0 {
                        write!(out, ", {tier} {ratio}:1")?;
                    }
                }
            }
            None => write!(out, ", {}", self.network)?,
        }
        write!(out, ", {} routing", self.routing)
    }
}

struct Builder<'a> {
    cluster: &'a mut Cluster,
    /// The leaves, spines and cores so far.
    counts: [u32; 3],
}

impl Builder<'_> {
    fn switches(&mut self, tier: usize, count: u32) -> Vec<u32> {
        let add = |_| {
            self.cluster.switches.push(format!("{}{}", ["leaf", "spine", "core"][tier], self.counts[tier]));
            self.counts[tier] += 1;
            self.cluster.vertices() as u32 - 1
        };
        (0..count).map(add).collect()
    }

    /// Links each of `lower` to each of `upper`, sharing out `rate`.
    fn mesh(&mut self, lower: &[u32], upper: &[u32], rate: f64) -> Result<()> {
        let cables = &mut self.cluster.cables;
        let rate = rate / upper.len() as f64;
        ensure!(
            cables.len() + lower.len() * upper.len() <= MAX_CABLES as usize,
            "the fabric has over {MAX_CABLES} cables"
        );
        for &low in lower {
            cables.extend(upper.iter().map(|&high| Cable { ends: [low, high], rate, delay_us: DELAY_US }));
        }
        Ok(())
    }

    fn wire(&mut self, plan: &Blueprint) -> Result<()> {
        let Cluster { nodes, rails, port_rate, .. } = *self.cluster;
        let twins = if matches!(plan.shape, Shape::DualTor | Shape::DualPlane) { 2 } else { 1 };
        let by_rail = matches!(plan.shape, Shape::Rail | Shape::DualPlane);
        let (segment, apart) = if by_rail { (plan.leaf_ports, rails) } else { ((plan.leaf_ports / rails).max(1), 1) };
        let mut leaves = Vec::new();
        for first in (0..nodes).step_by(segment as usize) {
            for rail in 0..apart {
                let ports = (first * rails + rail..nodes.min(first + segment) * rails).step_by(apart as usize);
                leaves.push(self.switches(0, twins));
                self.mesh(&ports.collect::<Vec<_>>(), &leaves[leaves.len() - 1], port_rate)?;
            }
        }
        if leaves.len() == 1 {
            return Ok(());
        }
        let attached = f64::from(segment.min(nodes) * rails / apart);
        let up = attached * port_rate / f64::from(twins) / plan.oversubscription;
        let width = (attached / plan.oversubscription).ceil() as u32;
        let planes = if plan.shape == Shape::DualPlane { vec![0..1, 1..2] } else { vec![0..twins as usize; 1] };
        for plane in planes {
            let mut pods = Vec::new();
            for pod in leaves.chunks(plan.pod_leaves as usize) {
                pods.push(self.switches(1, width));
                let members: Vec<_> = pod.iter().flat_map(|twins| &twins[plane.clone()]).copied().collect();
                self.mesh(&members, &pods[pods.len() - 1], up)?;
            }
            let across = f64::from(plan.pod_leaves) / plan.core_oversubscription;
            for spine in (0..width as usize).filter(|_| pods.len() > 1) {
                let cores = self.switches(2, across.ceil() as u32);
                let spines = pods.iter().map(|pod| pod[spine]);
                self.mesh(&spines.collect::<Vec<_>>(), &cores, up / f64::from(width) * plane.len() as f64 * across)?;
            }
        }
        Ok(())
    }
}
