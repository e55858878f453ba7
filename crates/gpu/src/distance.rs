//! How far apart two GPUs of a host are, and whether they may then use each other's memory.

use std::sync::{Arc, Mutex};

use tutti_runtime::{Result, Settings, locality};
use tutti_settings::PeerDistance;
use tutti_topology::{BusId, Gpu, PathKind, Topology};

use crate::unpoisoned;

/// The host's topology, cached for each pair of `sysroot` and `topology_file`. NVML also knows the links of GPUs that
/// CUDA hides.
pub fn machine(settings: &Settings) -> Result<Arc<Topology>> {
    type Description = [Option<String>; 2];
    static KNOWN: Mutex<Vec<(Description, Arc<Topology>)>> = Mutex::new(Vec::new());
    let description = [settings.sysroot.clone(), settings.topology_file.clone()];
    let mut known = unpoisoned(KNOWN.lock());
    if let Some((_, machine)) = known.iter().find(|it| it.0 == description) {
        return Ok(machine.clone());
    }
    let machine = Arc::new(locality::detect(settings)?.machine);
    known.push((description, machine.clone()));
    Ok(machine)
}

/// The path that one GPU's loads and stores take to another. One that is not known counts as the longest.
pub fn path(machine: &Topology, one: BusId, other: BusId) -> PathKind {
    let Some((one, other)) = machine.gpu(one).zip(machine.gpu(other)) else { return PathKind::Nodes };
    let over_pci = |gpu: &Gpu| {
        let mut gpu = gpu.clone();
        gpu.links.clear();
        gpu
    };
    let path = match machine.gpu_path(one, other) {
        // No kernel forwards data for others.
        Some(PathKind::Relayed) => machine.gpu_path(&over_pci(one), &over_pci(other)),
        path => path,
    };
    path.unwrap_or(PathKind::Nodes)
}

/// The longest path that a communicator with `gpus` GPUs on this host may use.
///
/// NCCL's guide warns that peer access through a host bridge can be very slow, or hang under an IOMMU.
pub fn limit(setting: PeerDistance, gpus: usize, is_amd: bool) -> PathKind {
    match setting {
        PeerDistance::Auto if is_amd && gpus <= 2 => PathKind::Nodes,
        PeerDistance::Loc => PathKind::Same,
        PeerDistance::Nvl => PathKind::Nvlink,
        PeerDistance::Pix => PathKind::Switch,
        PeerDistance::Auto | PeerDistance::Pxb => PathKind::Switches,
        PeerDistance::Phb => PathKind::HostBridge,
        PeerDistance::Sys => PathKind::Nodes,
    }
}

pub fn has_amd_processor() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ecx.to_le_bytes() == *b"cAMD";
    #[cfg(not(target_arch = "x86_64"))]
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn by_default_only_a_pair_under_an_amd_processor_crosses_a_host_bridge() {
        let crosses = |gpus, is_amd| limit(PeerDistance::Auto, gpus, is_amd) >= PathKind::HostBridge;
        assert_eq!([crosses(2, true), crosses(3, true), crosses(2, false)], [true, false, false]);
        assert_eq!(limit(PeerDistance::Auto, 8, false), PathKind::Switches);
    }
}
