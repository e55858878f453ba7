//! Where GPUs, CPUs and memory are, and putting threads and memory beside them.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use tutti_topology::{Detector, Gpu, GpuName, memory};

use crate::{Result, Settings};

/// This machine's NUMA nodes and GPUs, as they were when it was made. What the machine does not say is `None`.
///
/// It needs no communicator. Only the methods that say so start CUDA, and only [`GpuSite::register`] makes a context.
///
/// ```no_run
/// use tutti_ccl::{GpuName, Topology};
///
/// let machine = Topology::detect()?;
/// let gpu = machine.gpu(GpuName::Current)?;
/// println!("{} is beside CPUs {:?}", gpu.bus_id(), gpu.bind_thread()?);
/// if let Some(node) = gpu.memory_node().or(gpu.numa_node()) {
///     let mut staging = machine.allocate(node, 1 << 20)?;
///     gpu.register(&mut staging)?;
/// }
/// # Ok::<(), tutti_ccl::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Topology(Arc<Detector>);

impl Topology {
    /// Reads the machine, by the environment's `topology_file` and `sysroot` settings.
    pub fn detect() -> Result<Self> {
        Self::from_settings(&Settings::load()?)
    }

    /// Reads the machine, by those of `settings`.
    pub fn from_settings(settings: &Settings) -> Result<Self> {
        Ok(Self(tutti_core::detect_topology(&settings.0)?.into()))
    }

    /// Such as `x86_64`, `aarch64` or `ppc64`.
    pub fn architecture(&self) -> Option<&str> {
        self.0.machine.architecture.as_deref()
    }

    /// The ids of the NUMA nodes, those without CPUs too. They may have gaps.
    pub fn numa_nodes(&self) -> Vec<u32> {
        self.0.machine.numa_nodes.iter().map(|node| node.id).collect()
    }

    /// The CPUs that cpusets and affinity leave to the process.
    pub fn cpus(&self) -> Vec<u32> {
        self.0.machine.allowed.cpus.iter().collect()
    }

    /// Those of [`Self::cpus`] that are on `node`.
    pub fn cpus_on(&self, node: u32) -> Result<Vec<u32>> {
        Ok(self.0.cpus_on(node)?.iter().collect())
    }

    fn sites<'a>(&self, gpus: impl IntoIterator<Item = &'a Gpu>) -> Vec<GpuSite> {
        gpus.into_iter().map(|gpu| GpuSite(self.0.clone(), gpu.clone())).collect()
    }

    /// The GPU with a bus id, such as `"0000:3b:00.0"`, or an ordinal, or [`GpuName::Current`]. The last two start
    /// CUDA.
    pub fn gpu<'a>(&self, name: impl Into<GpuName<'a>>) -> Result<GpuSite> {
        Ok(GpuSite(self.0.clone(), self.0.gpu(name.into())?.clone()))
    }

    /// All GPUs, by bus id.
    pub fn gpus(&self) -> Vec<GpuSite> {
        self.sites(&self.0.machine.gpus)
    }

    /// Those of [`Self::gpus`] that are known to be attached to `node`.
    pub fn gpus_on(&self, node: u32) -> Result<Vec<GpuSite>> {
        Ok(self.sites(self.0.gpus_on(node)?))
    }

    /// The GPUs that CUDA shows this process, by ordinal. It starts CUDA.
    pub fn visible_gpus(&self) -> Result<Vec<GpuSite>> {
        Ok(self.sites(self.0.visible_gpus()?))
    }

    /// Allocates zeroed memory on `node` and no other.
    pub fn allocate(&self, node: u32, bytes: usize) -> Result<NodeMemory> {
        Ok(NodeMemory(memory::NodeMemory::new(&self.0.machine, node, bytes)?))
    }

    /// All that is known, as `tutti topo --json` has it, but for `kind` and what CUDA adds.
    pub fn to_json(&self) -> String {
        self.0.machine.to_json().to_string()
    }
}

/// Where a GPU is.
#[derive(Clone)]
pub struct GpuSite(Arc<Detector>, Gpu);

impl GpuSite {
    /// Its PCI address, such as `0000:3b:00.0`, which is the same in every process.
    pub fn bus_id(&self) -> String {
        self.1.bus_id.into()
    }

    /// CUDA's number for it, unless it is hidden from this process. It starts CUDA.
    pub fn ordinal(&self) -> Result<Option<usize>> {
        Ok(self.0.ordinal(&self.1)?)
    }

    /// The node of the CPUs that it is attached to.
    pub fn numa_node(&self) -> Option<u32> {
        self.1.numa_node
    }

    /// The node that its own memory is, on machines such as Grace Hopper where it is one.
    pub fn memory_node(&self) -> Option<u32> {
        self.1.memory_node
    }

    /// Those of [`Topology::cpus`] that are beside it. It fails if the machine has several nodes and does not say.
    pub fn cpus(&self) -> Result<Vec<u32>> {
        Ok(self.0.cpus_beside(&self.1)?.iter().collect())
    }

    /// Binds the calling thread to the CPUs beside it, and returns them.
    ///
    /// A mask that was set from outside is never widened: if it has none of those CPUs, this fails and changes nothing.
    /// A thread that was bound here may be bound again, beside another GPU.
    pub fn bind_thread(&self) -> Result<Vec<u32>> {
        Ok(self.0.bind_beside(&self.1)?.iter().collect())
    }

    /// Page-locks `memory` for all GPUs until it is dropped, in this one's primary context.
    pub fn register(&self, memory: &mut NodeMemory) -> Result<()> {
        Ok(self.0.register(&mut memory.0, &self.1)?)
    }
}

impl fmt::Debug for GpuSite {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Gpu { numa_node, memory_node, .. } = &self.1;
        let mut fields = out.debug_struct("GpuSite");
        fields.field("bus_id", &self.bus_id()).field("numa_node", numa_node).field("memory_node", memory_node).finish()
    }
}

/// Bytes on one NUMA node, which start on a page boundary. Dropping them unregisters and frees them.
#[derive(Debug)]
pub struct NodeMemory(memory::NodeMemory);

impl Deref for NodeMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.as_slice()
    }
}

impl DerefMut for NodeMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.as_mut_slice()
    }
}
