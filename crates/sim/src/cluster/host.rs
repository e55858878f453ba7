//! A host as `tutti topo --json` describes it.

use std::path::Path;

use serde::Deserialize;

use super::Blueprint;
use crate::error::{ensure, error};
use crate::{Gpu, Network, Result, text};

#[derive(Deserialize)]
struct Topology {
    version: u32,
    gpus: Vec<Device>,
    nics: Vec<Nic>,
    /// Only a report of a real machine has cores. One made from NCCL's XML has none.
    cores: Option<Vec<serde::de::IgnoredAny>>,
}

#[derive(Deserialize)]
struct Device {
    name: Option<String>,
    capability: Option<u32>,
    c2c_mbyte: Option<u64>,
    links: Vec<Link>,
}

#[derive(Deserialize)]
struct Link {
    to: String,
    count: u32,
}

#[derive(Deserialize)]
struct Nic {
    mbit: Option<u32>,
    ports: Vec<Port>,
}

#[derive(Deserialize)]
struct Port {
    name: String,
    kind: Option<String>,
    mbit: Option<u32>,
}

impl Device {
    fn model(&self) -> Option<Gpu> {
        match (&self.name, self.capability) {
            // Models of one capability differ too much for it to overrule a name.
            (Some(name), _) => Gpu::in_name(name),
            (_, Some(80)) => Some(Gpu::A100),
            (_, Some(90)) if self.c2c_mbyte.is_some() => Some(Gpu::Gh200),
            (_, Some(90)) => Some(Gpu::H100),
            (_, Some(100)) if self.c2c_mbyte.is_some() => Some(Gpu::Gb200),
            (_, Some(100)) => Some(Gpu::B200),
            (_, Some(103)) if self.c2c_mbyte.is_some() => Some(Gpu::Gb300),
            _ => None,
        }
    }
}

impl Nic {
    /// The rate and the ports of each adapter. A virtual machine lists several adapters under one device. Then their
    /// rates add up to the device's, which they do not where one port is both an interface and an RDMA device.
    fn adapters(&self) -> Vec<(Option<u32>, &[Port])> {
        let sum = self.ports.iter().map(|port| port.mbit.map(u64::from)).sum::<Option<u64>>();
        if self.ports.len() > 1 && sum.is_some() && sum == self.mbit.map(u64::from) {
            return self.ports.chunks(1).map(|port| (port[0].mbit, port)).collect();
        }
        vec![(self.mbit, &self.ports)]
    }
}

impl Port {
    /// A report does not tell InfiniBand from RoCE.
    fn network(&self) -> Option<Network> {
        let named =
            [("efa", Network::Efa), ("rdmap", Network::Efa), ("cxi", Network::Slingshot), ("hsn", Network::Slingshot)];
        named.into_iter().find(|(prefix, _)| self.name.starts_with(prefix)).map(|(_, network)| network)
    }
}

impl Blueprint {
    /// One host like that in a file of `tutti topo --json`: its GPUs, their NVLinks, and its fastest NICs. What the
    /// file does not know is as in the GPU's usual host. `gpu` overrules the model.
    ///
    /// # Errors
    ///
    /// If the file is not such a report, or the model of its GPUs is not known.
    pub fn of_host(path: &Path, gpu: Option<Gpu>) -> Result<Self> {
        let (file, text) = text::read(path)?;
        let Topology { version, gpus, nics, cores } = text::json(&file, &text, "a report of `tutti topo --json`")?;
        ensure!(version == 1, "{file}: version {version} is not known; this Tutti reads version 1");
        // Clouds' XML files list only what NCCL cannot find out by itself.
        ensure!(
            gpu.is_some() || !gpus.is_empty() || cores.is_none_or(|cores| !cores.is_empty()),
            "{file}: the file it was made from does not list the GPUs; name their model with --gpu or `gpu`"
        );
        let gpu = gpu.or(gpus.first().map_or(Some(Gpu::None), Device::model));
        let gpu =
            gpu.ok_or_else(|| error!("{file}: the model of the GPUs is not known; name it with --gpu or `gpu`"))?;
        let mut host = Self::of(gpu);
        if let Some(first) = gpus.first().filter(|_| gpu != Gpu::None) {
            host.gpus_per_node = gpus.len() as u32;
            let links: f64 = first.links.iter().filter(|link| link.to != "cpu").map(|link| f64::from(link.count)).sum();
            if links > 0.0 {
                host.nvlink_gbyte = links * if gpu.is_blackwell() { 50.0 } else { 25.0 };
            }
        }
        let adapters: Vec<_> = nics.iter().flat_map(Nic::adapters).collect();
        let fastest = adapters.iter().map(|&(mbit, _)| mbit).max().flatten();
        let used: Vec<_> = adapters.iter().filter(|&&(mbit, _)| mbit == fastest).collect();
        host.nics_per_node = (!used.is_empty()).then_some(used.len() as u32);
        host.nic_gbit = fastest.map_or(host.nic_gbit, |mbit| f64::from(mbit) / 1000.0);
        let ports = || used.iter().flat_map(|&&(_, ports)| ports);
        let has_only_sockets =
            ports().next().is_some() && ports().all(|port| port.kind.as_ref().is_some_and(|it| it != "rdma"));
        host.network =
            ports().find_map(Port::network).unwrap_or(if has_only_sockets { Network::Tcp } else { host.network });
        Ok(host)
    }
}
