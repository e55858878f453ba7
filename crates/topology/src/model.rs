//! A machine as plain data. The names of the fields are the keys of `tutti topo --json`.

use serde::{Deserialize, Serialize};

use crate::{BusId, IdSet};

/// One machine. Every set of CPUs in it has only those that are online, whether or not this process may use them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Topology {
    /// `x86_64`, `aarch64`, `ppc64`, or whatever else the kernel calls it.
    pub architecture: Option<String>,
    /// What the first CPU calls itself.
    pub cpu_model: Option<String>,
    /// The hardware threads.
    pub cpus: IdSet,
    /// The process's share of the machine.
    pub allowed: Allowed,
    /// In the order of their lowest CPUs.
    pub packages: Vec<Package>,
    /// In the order of their ids, which may have gaps.
    pub numa_nodes: Vec<NumaNode>,
    /// In the order of their lowest CPUs.
    pub caches: Vec<Cache>,
    /// In the order of their lowest CPUs.
    pub cores: Vec<Core>,
    /// In the order of their bus ids.
    pub pci: Vec<Function>,
    /// In the order of their bus ids.
    pub gpus: Vec<Gpu>,
    /// In the order of their bus ids.
    pub nics: Vec<Nic>,
    /// What was there but could not be used, such as a library that failed to start.
    pub warnings: Vec<String>,
}

/// What cpusets, affinity and quotas leave to a process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Allowed {
    /// Where it may run.
    pub cpus: IdSet,
    /// Where it may have memory, which need not be where it runs.
    pub numa_nodes: IdSet,
    /// How many CPUs' worth of time it gets, if there is a limit.
    pub cpu_quota: Option<f64>,
}

/// A socket.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Package {
    /// The firmware's number for it.
    pub id: Option<u32>,
    /// Its hardware threads.
    pub cpus: IdSet,
}

/// Memory, and the CPUs that are nearest to it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NumaNode {
    /// The kernel's number for it.
    pub id: u32,
    /// None for a GPU's or an expander's memory, or if a file does not say.
    pub cpus: IdSet,
    /// All of its memory.
    pub memory_bytes: Option<u64>,
    /// To each node in the order of [`Topology::numa_nodes`]; 10 is local.
    pub distances: Option<Vec<u32>>,
}

/// A cache, and the CPUs that share it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cache {
    /// 1 is nearest to the core.
    pub level: u32,
    /// `data`, `instruction` or `unified`.
    pub kind: Option<String>,
    /// Its size.
    pub bytes: Option<u64>,
    /// The size of a line.
    pub line_bytes: Option<u32>,
    /// Who shares it.
    pub cpus: IdSet,
}

/// A core and its hardware threads.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Core {
    /// Its hardware threads.
    pub cpus: IdSet,
    /// How fast it is beside the machine's fastest, which has 1024.
    pub capacity: Option<u32>,
}

/// A PCI function: a device, or a port of a switch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Function {
    /// Its address.
    pub bus_id: BusId,
    /// The class, subclass and interface, a byte each.
    pub class: Option<u32>,
    /// Who made it.
    pub vendor: Option<u32>,
    /// The vendor's number for the product.
    pub device: Option<u32>,
    /// Where it is attached.
    pub numa_node: Option<u32>,
    /// The bridge above it.
    pub parent: Option<BusId>,
    /// The upstream port of the nearest switch above it.
    pub switch: Option<BusId>,
    /// The most that its link does, in GT/s for each lane.
    pub gigatransfers: Option<f64>,
    /// The width of its link.
    pub lanes: Option<u32>,
}

/// A GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    /// Its address, which is the same in every process.
    pub bus_id: BusId,
    /// The node of the CPUs that it is attached to.
    pub numa_node: Option<u32>,
    /// The node that its own memory is, on machines where that is coherent with the CPUs'.
    pub memory_node: Option<u32>,
    /// Its product name.
    pub name: Option<String>,
    /// As `nvidia-smi -L` prints it.
    pub uuid: Option<String>,
    /// CUDA's number for it in the process that asked, if one did.
    pub ordinal: Option<usize>,
    /// Its compute capability, such as 90 for 9.0.
    pub capability: Option<u32>,
    /// Its links other than PCI.
    #[serde(default)]
    pub links: Vec<Link>,
    /// The bandwidth of its coherent link to the CPU, in MB/s.
    pub c2c_mbyte: Option<u64>,
}

/// Parallel links from a GPU to one thing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    /// Whose technology they are.
    pub kind: LinkKind,
    /// What they lead to.
    pub to: LinkEnd,
    /// Which one, if that is known.
    pub target: Option<BusId>,
    /// How many there are.
    pub count: u32,
}

/// A technology that joins GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkKind {
    /// NVIDIA's.
    Nvlink,
    /// AMD's.
    Xgmi,
}

/// What is at the other end of a GPU's link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkEnd {
    /// Another GPU.
    Gpu,
    /// A switch, which reaches all GPUs that are on any.
    Switch,
    /// A CPU.
    Cpu,
}

/// A network device: one PCI function, or one device on another bus.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Nic {
    /// Its address, if it is on PCI.
    pub bus_id: Option<BusId>,
    /// Where it is attached.
    pub numa_node: Option<u32>,
    /// The names by which programs use it, those for RDMA first. Several may mean one wire.
    pub ports: Vec<Port>,
}

/// A name by which programs use a NIC.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Port {
    /// Such as `eth0` or `mlx5_0`.
    pub name: String,
    /// NCCL's files do not say.
    pub kind: Option<PortKind>,
    /// Its speed in Mbit/s.
    pub mbit: Option<u32>,
    /// Whether its link is up.
    pub is_up: Option<bool>,
}

/// How a port is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PortKind {
    /// By verbs or libfabric: InfiniBand, RoCE, EFA or Slingshot.
    Rdma,
    /// By sockets.
    Interface,
    /// By sockets, through a bond, bridge or VLAN that is stacked on the NIC.
    Stacked,
}

pub(crate) const NVIDIA: u32 = 0x10de;

impl Function {
    pub(crate) fn new(bus_id: BusId) -> Self {
        let (class, vendor, device, numa_node, parent, switch, gigatransfers, lanes) = Default::default();
        Self { bus_id, class, vendor, device, numa_node, parent, switch, gigatransfers, lanes }
    }

    /// Whether it computes. A server's management controller is a display device too, and does not.
    pub(crate) fn is_gpu(&self) -> bool {
        const AMD: u32 = 0x1002;
        const INTEL: u32 = 0x8086;
        match self.class.map_or(0, |class| class >> 8) {
            0x0302 => true,
            0x0300..=0x03ff => matches!(self.vendor, None | Some(NVIDIA | AMD | INTEL)),
            0x1200 => self.vendor == Some(AMD),
            _ => false,
        }
    }

    pub(crate) fn is_nic(&self) -> bool {
        matches!(self.class.map_or(0, |class| class >> 8), 0x0200..=0x02ff | 0x0c06)
    }

    /// What its link carries each way, in GB/s, after the line code and before packet headers.
    pub fn gbytes(&self) -> Option<f64> {
        let rate = self.gigatransfers?;
        Some(rate * if rate < 8.0 { 0.8 } else { 128.0 / 130.0 } * f64::from(self.lanes?) / 8.0)
    }
}

/// The rate in `16 GT/s`, `16.0 GT/s PCIe` and the like.
pub(crate) fn gigatransfers(text: &str) -> Option<f64> {
    let text = text.trim();
    let number = &text[..text.find(|it: char| !it.is_ascii_digit() && it != '.').unwrap_or(text.len())];
    number.parse().ok().filter(|&rate| rate > 0.0 && rate < 1e4)
}

impl Gpu {
    pub(crate) fn new(bus_id: BusId, numa_node: Option<u32>) -> Self {
        let (memory_node, name, uuid, ordinal, capability, links, c2c_mbyte) = Default::default();
        Self { bus_id, numa_node, memory_node, name, uuid, ordinal, capability, links, c2c_mbyte }
    }
}

impl Nic {
    /// Its first port's name, or else its address.
    pub fn name(&self) -> String {
        self.ports.first().map(|port| port.name.clone()).or(self.bus_id.map(String::from)).unwrap_or("nic".into())
    }

    /// Its speed in Mbit/s: that of all its ports of one kind, apart from those that are down.
    pub fn mbit(&self) -> Option<u32> {
        [None, Some(PortKind::Rdma), Some(PortKind::Interface)].into_iter().find_map(|kind| {
            let ports = self.ports.iter().filter(|port| port.kind == kind && port.is_up != Some(false));
            ports.filter_map(|port| port.mbit).reduce(u32::saturating_add)
        })
    }
}

impl Topology {
    /// The node with this id.
    pub fn node(&self, id: u32) -> Option<&NumaNode> {
        self.numa_nodes.iter().find(|node| node.id == id)
    }

    /// The function at this address.
    pub fn function(&self, bus_id: BusId) -> Option<&Function> {
        self.pci.get(self.pci.binary_search_by_key(&bus_id, |function| function.bus_id).ok()?)
    }

    /// The GPU at this address.
    pub fn gpu(&self, bus_id: BusId) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.bus_id == bus_id)
    }

    /// The L3 caches.
    pub fn l3_caches(&self) -> impl Iterator<Item = &Cache> {
        self.caches.iter().filter(|cache| cache.level == 3)
    }

    /// The entry for the GPU at this address, which is made if there is none.
    pub(crate) fn enter_gpu(&mut self, bus_id: BusId) -> &mut Gpu {
        let numa_node = self.function(bus_id).and_then(|function| function.numa_node);
        let at = self.gpus.binary_search_by_key(&bus_id, |gpu| gpu.bus_id).unwrap_or_else(|at| {
            self.gpus.insert(at, Gpu::new(bus_id, numa_node));
            at
        });
        &mut self.gpus[at]
    }

    /// The entry for the NIC at this address, which is made if there is none.
    pub(crate) fn enter_nic(&mut self, bus_id: BusId) -> &mut Nic {
        let numa_node = self.function(bus_id).and_then(|function| function.numa_node);
        let at = self.nics.binary_search_by_key(&Some(bus_id), |nic| nic.bus_id).unwrap_or_else(|at| {
            self.nics.insert(at, Nic { bus_id: Some(bus_id), numa_node, ports: Vec::new() });
            at
        });
        &mut self.nics[at]
    }

    /// Gives every function whose class says so an entry as a GPU or a NIC.
    pub(crate) fn classify(&mut self) {
        for at in 0..self.pci.len() {
            match &self.pci[at] {
                function if function.is_gpu() => _ = self.enter_gpu(function.bus_id),
                function if function.is_nic() => _ = self.enter_nic(function.bus_id),
                _ => {}
            }
        }
    }
}
