//! The cluster file.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{Blueprint, Cluster, Routing, Shape};
use crate::error::error;
use crate::{Error, Gpu, Network, Result, text, units};

/// A number, or text with a unit.
type Number = toml::Value;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: u32,
    name: Option<String>,
    nodes: Number,
    host: Host,
    #[serde(default)]
    fabric: Fabric,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Host {
    topo: Option<PathBuf>,
    gpu: Option<Gpu>,
    gpus_per_node: Option<Number>,
    nvlink_nodes: Option<Number>,
    nvlink_gbyte: Option<Number>,
    pci_gbyte: Option<Number>,
    nics_per_node: Option<Number>,
    nic_gbit: Option<Number>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Fabric {
    kind: Option<Network>,
    shape: Option<Shape>,
    leaf_ports: Option<Number>,
    pod_leaves: Option<Number>,
    oversubscription: Option<Number>,
    core_oversubscription: Option<Number>,
    routing: Option<Routing>,
    pxn: Option<bool>,
    collnet: Option<bool>,
}

fn read<T>(key: &str, value: Option<Number>, parse: fn(&str) -> Result<T>) -> Result<Option<T>> {
    let text = value.map(|value| value.as_str().map_or_else(|| value.to_string(), String::from));
    text.map(|text| parse(&text).map_err(|cause| error!("{key}: {cause}"))).transpose()
}

/// The report of a host that a cluster file names.
pub(super) fn topo(text: &str) -> Option<PathBuf> {
    toml::from_str::<File>(text).ok()?.host.topo
}

pub(super) fn parse(file: &str, text: &str) -> Result<Cluster> {
    let File { name, nodes, host, fabric, .. } = text::versioned_toml(file, text, 1)?;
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
    let count = |key, value| read(key, value, units::count).map_err(|cause| blame(key, cause));
    let real = |key, value, parse| read::<f64>(key, value, parse).map_err(|cause| blame(key, cause));
    let blueprint = Blueprint {
        gpu: usual.gpu,
        nodes: count("nodes", Some(nodes))?.unwrap_or(usual.nodes),
        gpus_per_node: count("gpus_per_node", host.gpus_per_node)?.unwrap_or(usual.gpus_per_node),
        nvlink_nodes: count("nvlink_nodes", host.nvlink_nodes)?,
        nvlink_gbyte: real("nvlink_gbyte", host.nvlink_gbyte, units::gbyte)?.unwrap_or(usual.nvlink_gbyte),
        pci_gbyte: real("pci_gbyte", host.pci_gbyte, units::gbyte)?.unwrap_or(usual.pci_gbyte),
        network: fabric.kind.unwrap_or(usual.network),
        nics_per_node: count("nics_per_node", host.nics_per_node)?.or(usual.nics_per_node),
        nic_gbit: real("nic_gbit", host.nic_gbit, units::gbit)?.unwrap_or(usual.nic_gbit),
        shape: fabric.shape.unwrap_or(usual.shape),
        leaf_ports: count("leaf_ports", fabric.leaf_ports)?.unwrap_or(usual.leaf_ports),
        pod_leaves: count("pod_leaves", fabric.pod_leaves)?.unwrap_or(usual.pod_leaves),
        oversubscription: real("oversubscription", fabric.oversubscription, units::ratio)?
            .unwrap_or(usual.oversubscription),
        core_oversubscription: real("core_oversubscription", fabric.core_oversubscription, units::ratio)?
            .unwrap_or(usual.core_oversubscription),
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
