//! What NVML and CUDA add to sysfs.

use tutti_cuda::{Current, Device, NvlinkEnd, Nvml, Site};

use crate::{BusId, Error, Gpu, Link, LinkEnd, LinkKind, Result, Topology};

/// A machine without NVML is usual, and one on which it fails gets a warning.
pub fn ask_nvml(machine: &mut Topology) {
    let Some(nvml) = Nvml::load() else { return };
    for answer in nvml.and_then(Nvml::gpus).unwrap_or_else(|cause| vec![Err(cause)]) {
        match answer.map_err(Error::from).and_then(|told| Ok((told.bus_id.parse()?, told))) {
            Ok((bus_id, told)) => {
                let memory_node = machine.as_memory_node(told.memory_node);
                let gpu = machine.enter_gpu(bus_id);
                gpu.name = told.name.or(gpu.name.take());
                gpu.uuid = told.uuid.or(gpu.uuid.take());
                gpu.capability = told.capability;
                gpu.c2c_mbyte = told.c2c_mbyte;
                gpu.memory_node = memory_node.or(gpu.memory_node);
                told.nvlinks.iter().for_each(|(end, target)| gpu.add_nvlink(*end, target.as_deref()));
            }
            Err(cause) => machine.warnings.push(format!("NVLinks may be missing: {cause}")),
        }
    }
}

impl Gpu {
    fn add_nvlink(&mut self, end: NvlinkEnd, target: Option<&str>) {
        let to = match end {
            NvlinkEnd::Gpu => LinkEnd::Gpu,
            NvlinkEnd::Cpu => LinkEnd::Cpu,
            NvlinkEnd::Switch => LinkEnd::Switch,
        };
        let target = target.and_then(BusId::read).filter(|&target| target != self.bus_id);
        match self.links.iter_mut().find(|link| (link.to, link.target) == (to, target)) {
            Some(link) => link.count += 1,
            None => self.links.push(Link { kind: LinkKind::Nvlink, to, target, count: 1 }),
        }
    }
}

impl Topology {
    /// A node with CPUs is no GPU's own memory, whatever a driver's default says.
    fn as_memory_node(&self, node: Option<u32>) -> Option<u32> {
        node.filter(|&id| self.node(id).is_none_or(|node| node.cpus.is_empty()))
    }

    /// Starts CUDA, without making a context, and numbers the GPUs as this process's CUDA does.
    pub fn ask_cuda(&mut self) -> Result<()> {
        for ordinal in 0..Device::count()? {
            let site = Site::of(ordinal)?;
            let memory_node = self.as_memory_node(site.memory_node);
            let gpu = self.enter_gpu(site.bus_id.parse()?);
            gpu.ordinal.get_or_insert(ordinal);
            gpu.capability = Some(site.capability);
            gpu.memory_node = memory_node.or(gpu.memory_node);
        }
        Ok(())
    }
}

/// The ordinal of the calling thread's GPU, which is 0 if it has chosen none, as in CUDA's runtime.
pub fn current_gpu() -> Result<usize> {
    Ok(Current::get()?.ordinal().unwrap_or(0))
}

/// The calling thread's GPU if it has chosen one. It neither loads nor starts CUDA.
pub fn gpu_in_use() -> Option<BusId> {
    let ordinal = Site::is_driver_loaded().then(Current::get)?.ok()?.ordinal()?;
    BusId::read(&Site::of(ordinal).ok()?.bus_id)
}
