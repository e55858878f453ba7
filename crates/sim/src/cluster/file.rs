//! The cluster file.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{Blueprint, Cluster, Routing, Shape};
use crate::error::error;
use crate::{Error, Gpu, Network, Result, text};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: u32,
    name: Option<String>,
    nodes: u32,
    host: Host,
    #[serde(default)]
    fabric: Fabric,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Host {
    topo: Option<PathBuf>,
    gpu: Option<Gpu>,
    gpus_per_node: Option<u32>,
    nvlink_gbyte: Option<f64>,
    pci_gbyte: Option<f64>,
    nics_per_node: Option<u32>,
    nic_gbit: Option<f64>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Fabric {
    kind: Option<Network>,
    shape: Option<Shape>,
    leaf_ports: Option<u32>,
    pod_leaves: Option<u32>,
    oversubscription: Option<f64>,
    core_oversubscription: Option<f64>,
    routing: Option<Routing>,
    pxn: Option<bool>,
    collnet: Option<bool>,
}

pub(super) fn parse(file: &str, text: &str) -> Result<Cluster> {
    let File { name, nodes, host, fabric, .. } = text::versioned_toml(file, text)?;
    let blame = |key: &str, cause: Error| {
        let is_key = |word: &str| word.split('=').next().and_then(|path| path.rsplit('.').next()) == Some(key);
        cause.at(file, text::lines(text).find(|(_, words)| is_key(words[0])).map_or(1, |(line, _)| line))
    };
    let usual = match (host.topo, host.gpu) {
        (Some(topo), gpu) => {
            Blueprint::of_host(&Path::new(file).with_file_name(topo), gpu).map_err(|cause| blame("topo", cause))?
        }
        (None, Some(gpu)) => Blueprint::of(gpu),
        (None, None) => return Err(blame("[host]", error!("[host] needs `gpu` or `topo`"))),
    };
    let blueprint = Blueprint {
        gpu: usual.gpu,
        nodes,
        gpus_per_node: host.gpus_per_node.unwrap_or(usual.gpus_per_node),
        nvlink_gbyte: host.nvlink_gbyte.unwrap_or(usual.nvlink_gbyte),
        pci_gbyte: host.pci_gbyte.unwrap_or(usual.pci_gbyte),
        network: fabric.kind.unwrap_or(usual.network),
        nics_per_node: host.nics_per_node.or(usual.nics_per_node),
        nic_gbit: host.nic_gbit.unwrap_or(usual.nic_gbit),
        shape: fabric.shape.unwrap_or(usual.shape),
        leaf_ports: fabric.leaf_ports.unwrap_or(usual.leaf_ports),
        pod_leaves: fabric.pod_leaves.unwrap_or(usual.pod_leaves),
        oversubscription: fabric.oversubscription.unwrap_or(usual.oversubscription),
        core_oversubscription: fabric.core_oversubscription.unwrap_or(usual.core_oversubscription),
    };
    if let Some((key, cause)) = blueprint.fault() {
        return Err(blame(key, Error(cause)));
    }
    let cluster = blueprint.build().map_err(|cause| blame("nodes", cause))?;
    Ok(Cluster {
        name,
        routing: fabric.routing.unwrap_or(cluster.routing),
        pxn: fabric.pxn.unwrap_or(cluster.pxn),
        collnet: fabric.collnet.unwrap_or(cluster.collnet),
        ..cluster
    })
}
