//! A machine that is read once, and that starts CUDA only for a question that needs it.

use std::sync::OnceLock;

use crate::memory::NodeMemory;
use crate::nvidia::current_gpu;
use crate::{BusId, Error, Gpu, IdSet, Result, Source, Topology, affinity};

/// One of the ways to name a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuName<'a> {
    /// The calling thread's device, which is CUDA's first if it has chosen none.
    Current,
    /// CUDA's number for it in this process, which `CUDA_VISIBLE_DEVICES` changes.
    Ordinal(usize),
    /// Its PCI address, as sysfs, `nvidia-smi` or `lspci` spells it.
    BusId(&'a str),
}

impl From<usize> for GpuName<'_> {
    fn from(ordinal: usize) -> Self {
        Self::Ordinal(ordinal)
    }
}

impl<'a> From<&'a str> for GpuName<'a> {
    fn from(bus_id: &'a str) -> Self {
        Self::BusId(bus_id)
    }
}

impl<'a> From<&'a String> for GpuName<'a> {
    fn from(bus_id: &'a String) -> Self {
        Self::BusId(bus_id)
    }
}

/// What the Rust and Python APIs ask. A process that has started CUDA cannot use it after a fork, hence the delay.
#[derive(Debug)]
pub struct Detector {
    /// All that is known without CUDA.
    pub machine: Topology,
    numbered: OnceLock<Result<Topology>>,
}

impl Detector {
    /// Reads the machine.
    pub fn new(source: &Source) -> Result<Self> {
        Ok(Self { machine: source.detect()?, numbered: OnceLock::new() })
    }

    fn numbered(&self) -> Result<&Topology> {
        let ask = || {
            let mut machine = self.machine.clone();
            machine.ask_cuda().map(|()| machine)
        };
        self.numbered.get_or_init(ask).as_ref().map_err(Error::clone)
    }

    /// The GPUs that CUDA shows this process, by ordinal.
    pub fn visible_gpus(&self) -> Result<Vec<&Gpu>> {
        let mut gpus: Vec<_> = self.numbered()?.gpus.iter().filter(|gpu| gpu.ordinal.is_some()).collect();
        gpus.sort_by_key(|gpu| gpu.ordinal);
        Ok(gpus)
    }

    /// The GPU of that name.
    pub fn gpu(&self, name: GpuName<'_>) -> Result<&Gpu> {
        let ordinal = match name {
            GpuName::BusId(text) => return self.gpu_at(text.parse()?),
            GpuName::Ordinal(ordinal) => ordinal,
            GpuName::Current => self.numbered().and_then(|_| current_gpu())?,
        };
        let visible = self.visible_gpus()?;
        let found = visible.iter().find(|gpu| gpu.ordinal == Some(ordinal)).copied();
        found.ok_or_else(|| Error::Input(format!("there is no GPU {ordinal}: this process sees {}", visible.len())))
    }

    fn gpu_at(&self, bus_id: BusId) -> Result<&Gpu> {
        // A sandbox may show a GPU to CUDA alone.
        self.machine.gpu(bus_id).or_else(|| self.numbered().ok()?.gpu(bus_id)).ok_or_else(|| {
            let known = Vec::from_iter(self.machine.gpus.iter().map(|gpu| gpu.bus_id.to_string())).join(", ");
            Error::Input(format!(
                "there is no GPU {bus_id}; this machine has {}",
                if known.is_empty() { "none" } else { &known }
            ))
        })
    }

    /// CUDA's number for `gpu`, unless it is hidden from this process.
    pub fn ordinal(&self, gpu: &Gpu) -> Result<Option<usize>> {
        Ok(self.numbered()?.gpu(gpu.bus_id).and_then(|gpu| gpu.ordinal))
    }

    /// The GPUs that are known to be attached to `node`.
    pub fn gpus_on(&self, node: u32) -> Result<Vec<&Gpu>> {
        self.machine.named_node(node)?;
        Ok(self.machine.gpus.iter().filter(|gpu| gpu.numa_node == Some(node)).collect())
    }

    /// The CPUs of `node` that the process may use.
    pub fn cpus_on(&self, node: u32) -> Result<IdSet> {
        Ok(self.machine.named_node(node)?.cpus.and(&self.machine.allowed.cpus))
    }

    /// The CPUs beside `gpu` that the process may use.
    pub fn cpus_beside(&self, gpu: &Gpu) -> Result<IdSet> {
        Ok(self.machine.cpus_beside(gpu)?.and(&self.machine.allowed.cpus))
    }

    /// Binds the calling thread beside `gpu`, within the mask that it was given, and returns its CPUs.
    pub fn bind_beside(&self, gpu: &Gpu) -> Result<IdSet> {
        affinity::narrow(self.machine.cpus_beside(gpu)?, &format!("the node of GPU {}", gpu.bus_id))
    }

    /// Page-locks `memory` for all GPUs, in the context of `gpu`.
    pub fn register(&self, memory: &mut NodeMemory, gpu: &Gpu) -> Result<()> {
        let hidden = || Error::Input(format!("CUDA does not show this process GPU {}", gpu.bus_id));
        memory.register(self.ordinal(gpu)?.ok_or_else(hidden)?)
    }
}
