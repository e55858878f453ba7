//! Hosts, and the switches and cables between them.
//!
//! A host's NICs are ganged into *rails*: one for each GPU, or for each NIC if those are fewer. One rail of one host is
//! a *port*, called `nic` in names. Ports and then switches are the *vertices* of the fabric.
//!
//! Where NVLink joins several hosts, as in an NVL72 rack, that NVLink domain counts as one host here.

mod blueprint;
mod faults;
mod file;
mod host;
mod pools;
mod router;
mod simai;

use std::path::{Path, PathBuf};

pub use blueprint::{Blueprint, Shape};
pub(crate) use router::{Climb, MEDIA, Medium, Router, Use};

use crate::sets::Sets;
use crate::text::{self, named};
use crate::{Axis, Gpu, Network, Parallelism, Result};

pub(crate) const MAX_GPUS: u32 = 1 << 20;
const MAX_PER_NODE: u32 = 1024;
const MAX_CABLES: u32 = 1 << 23;
/// Bytes a microsecond in a GB/s, and in a Gbit/s.
pub(crate) const GBYTE: f64 = 1000.0;
const GBIT: f64 = 125.0;

named! {
    /// How a fabric uses its equally short paths.
    Routing, "routing" {
        /// Every flow is sprayed over all of them, in proportion to what they can carry.
        Adaptive = "adaptive",
        /// Each connection keeps to the one that its ends hash to, so connections can collide.
        Hashed = "hashed",
    }
}

/// A full-duplex link between two vertices, in bytes a microsecond each way.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Cable {
    ends: [u32; 2],
    rate: f64,
    delay_us: f64,
}

/// GPUs and all that connects them.
#[derive(Clone, Debug, PartialEq)]
pub struct Cluster {
    /// What its file calls it.
    pub name: Option<String>,
    /// Where it is not as its description suggests.
    pub notes: Vec<String>,
    blueprint: Option<Blueprint>,
    /// The kind of GPU.
    pub gpu: Gpu,
    /// The kind of fabric.
    pub network: Network,
    /// How the fabric picks among paths.
    pub routing: Routing,
    /// Whether NCCL may cross NVLink to send from the NIC on the receiver's rail.
    pub pxn: bool,
    /// Whether the fabric's switches can reduce.
    pub collnet: bool,
    nodes: u32,
    per_node: u32,
    /// Whether a host's GPUs are linked to each other without an NVSwitch.
    is_mesh: bool,
    pub(crate) rails: u32,
    /// The number of NICs in a port. `port_rate` is the rate of a port that is not degraded.
    pub(crate) ganged: u32,
    pub(crate) port_rate: f64,
    /// For each GPU.
    nvlink: Vec<f64>,
    /// The same, or empty where the constants have all of a hop's time.
    nvlink_delays_us: Vec<f64>,
    switches: Vec<String>,
    cables: Vec<Cable>,
    /// GPUs that compute slower, and by what factor.
    pub(crate) slow: Vec<(u32, f64)>,
    /// Whether a GPU is slow, or a link degraded.
    pub(crate) has_faults: bool,
}

impl Cluster {
    /// Reads a cluster file in TOML, or one of SimAI's topology files, which start with a number.
    ///
    /// # Errors
    ///
    /// With the file, the line and the cause.
    pub fn read(path: &Path) -> Result<Self> {
        let (file, text) = text::read(path)?;
        Self::parse(&file, &text)
    }

    /// As [`Self::read`], for a text that errors call `file`.
    ///
    /// # Errors
    ///
    /// With the file, the line and the cause.
    pub fn parse(file: &str, text: &str) -> Result<Self> {
        match text::lines(text).next() {
            Some((_, words)) if words[0].starts_with(|first: char| first.is_ascii_digit()) => simai::parse(file, text),
            _ => file::parse(file, text),
        }
    }

    /// The files that [`Self::read`] opens: the given one, and the report of a host that it may name.
    pub fn files(path: &Path) -> Vec<PathBuf> {
        // A pipe can be read only once.
        let text = path.is_file().then(|| text::read(path).ok()).flatten();
        let topo = text.and_then(|(_, text)| file::topo(&text)).map(|topo| path.with_file_name(topo));
        topo.into_iter().chain([path.to_path_buf()]).collect()
    }

    /// The cluster of another blueprint, with this one's name, routing, PXN and CollNet. Faults are not kept.
    ///
    /// # Errors
    ///
    /// If a number is out of range.
    pub fn rebuilt(&self, blueprint: &Blueprint) -> Result<Self> {
        let Self { routing, pxn, collnet, .. } = *self;
        Ok(Self { name: self.name.clone(), routing, pxn, collnet, ..blueprint.build()? })
    }

    /// A note if groups of one kind are small enough for an NVLink domain, but some of them lie in two.
    pub fn straddling(&self, parallelism: Parallelism, axis: Axis) -> Option<String> {
        let groups = parallelism.groups(axis, 0..parallelism.world());
        let is_split = |group: &&Vec<u32>| self.host(group[0]) != self.host(group[group.len() - 1]);
        let split = groups.iter().filter(is_split).count();
        let all = groups.len();
        let (places, advice) = if self.per_node > self.gpus_per_node() {
            ("racks", "; --nvlink-nodes sets the hosts that the job has in a rack")
        } else {
            ("hosts", "")
        };
        (0 < split && split < all).then(|| {
            format!(
                "{split} of the {all} {axis} groups straddle two {places} of {} GPUs, so their calls cross the fabric{advice}",
                self.per_node
            )
        })
    }

    /// The same for each kind of group that makes calls in every layer.
    pub fn straddling_in_step(&self, parallelism: Parallelism) -> Vec<String> {
        let is_apart = parallelism.size(Axis::ExpertTensor) != parallelism.size(Axis::Tensor);
        let axes =
            [Axis::Tensor, Axis::Context, Axis::Expert].into_iter().chain(is_apart.then_some(Axis::ExpertTensor));
        axes.filter_map(|axis| self.straddling(parallelism, axis)).collect()
    }

    /// What it was built from, unless that is one of SimAI's files.
    pub fn blueprint(&self) -> Option<&Blueprint> {
        self.blueprint.as_ref()
    }

    /// How many hosts there are.
    pub fn nodes(&self) -> u32 {
        self.blueprint().map_or(self.nodes, |plan| plan.nodes)
    }

    /// How many GPUs each has.
    pub fn gpus_per_node(&self) -> u32 {
        self.blueprint().map_or(self.per_node, |plan| plan.gpus_per_node)
    }

    /// How many GPUs NVLink joins: those of a host, or of a rack.
    pub fn gpus_per_domain(&self) -> u32 {
        self.per_node
    }

    /// The same cluster without NVLink between hosts, which Tutti does not use. Faults are not kept.
    ///
    /// # Errors
    ///
    /// If its fabric is then too large.
    pub fn with_separate_hosts(self) -> Result<Self> {
        let Some(plan) = self.blueprint().filter(|plan| plan.hosts_per_domain() > 1) else { return Ok(self) };
        let mut separate = self.rebuilt(&Blueprint { nvlink_nodes: Some(1), ..plan.clone() })?;
        separate.notes.push("Tutti does not use NVLink between hosts, so their data crosses the fabric".into());
        Ok(separate)
    }

    /// How many GPUs there are. They are numbered host by host.
    pub fn gpus(&self) -> u32 {
        self.nodes() * self.gpus_per_node()
    }

    /// The GPUs, and the empty places of the last NVLink domain.
    fn places(&self) -> u32 {
        self.nodes * self.per_node
    }

    /// Whether the NVSwitches can reduce and multicast.
    pub(crate) fn has_nvls(&self) -> bool {
        self.gpu.has_nvls() && !self.is_mesh
    }

    /// The share of its NVLinks over which a GPU reaches the others of `together` in its host.
    pub(crate) fn reach(&self, together: u32) -> f64 {
        // A GH200 has links for three others, also in a host that has fewer.
        let others = if self.gpu == Gpu::Gh200 { 3 } else { self.per_node - 1 };
        if self.is_mesh && together > 1 { (f64::from(together - 1) / f64::from(others)).min(1.0) } else { 1.0 }
    }

    /// Whether flows can collide above the leaves, as far as the routing and the blueprint tell.
    pub fn may_congest(&self) -> bool {
        let is_thin = |plan: &Blueprint| plan.oversubscription.max(plan.core_oversubscription) > 1.0;
        self.routing == Routing::Hashed || self.blueprint().is_some_and(is_thin)
    }

    /// The NVLink rate of a GPU that is not degraded.
    pub(crate) fn nvlink_rate(&self) -> f64 {
        self.nvlink.iter().take(64).copied().fold(0.0, f64::max)
    }

    pub(crate) fn host(&self, gpu: u32) -> u32 {
        gpu / self.per_node
    }

    pub(crate) fn rail(&self, gpu: u32) -> u32 {
        gpu % self.per_node * self.rails / self.per_node
    }

    fn ports(&self) -> u32 {
        self.nodes * self.rails
    }

    fn vertices(&self) -> usize {
        self.ports() as usize + self.switches.len()
    }

    fn vertex_name(&self, vertex: u32) -> String {
        vertex.checked_sub(self.ports()).map_or_else(|| format!("nic{vertex}"), |it| self.switches[it as usize].clone())
    }

    /// Two ports that no switches join. Ports do not forward, so two planes are two fabrics, of which one is enough.
    fn gap(&self, is_needed: impl Fn(u32) -> bool) -> Option<[u32; 2]> {
        let mut sets = Sets::new(self.vertices());
        let ports = self.ports();
        self.cables.iter().filter(|cable| cable.ends[0] >= ports).for_each(|cable| sets.join(cable.ends));
        let mut planes = vec![Vec::new(); ports as usize];
        for cable in self.cables.iter().filter(|cable| cable.ends[0] < ports) {
            planes[cable.ends[0] as usize].push(sets.leader(cable.ends[1]));
        }
        // Ports are compared with one of each way to be attached, of which real fabrics have a few.
        let mut kinds = Vec::<u32>::new();
        for port in (0..ports).filter(|&port| self.nodes > 1 && is_needed(port)) {
            let of = |port: u32| &planes[port as usize];
            if let Some(&other) = kinds.iter().find(|&&other| !of(port).iter().any(|plane| of(other).contains(plane))) {
                return Some([other, port]);
            }
            if kinds.len() < 64 && kinds.iter().all(|&other| of(other) != of(port)) {
                kinds.push(port);
            }
        }
        None
    }
}
