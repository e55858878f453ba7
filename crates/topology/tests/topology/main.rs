//! Discovery and placement, on recorded machines, made-up ones and this one.

mod binding;
mod files;
mod here;
mod recorded;
mod sysfs;

use std::path::Path;

use tutti_test_support::skip;
use tutti_topology::{IdSet, Source, Topology};

fn ids(list: &str) -> IdSet {
    IdSet::from_list(list).unwrap()
}

fn source(root: &Path) -> Source {
    Source::new(Some(root), None::<&str>)
}

fn detect(root: &Path) -> Topology {
    source(root).detect().unwrap()
}

/// The paths from one GPU to every NIC.
fn to_nics(machine: &Topology, gpu: usize) -> String {
    let path = |nic| machine.nic_path(&machine.gpus[gpu], nic).map_or("?".into(), |path| path.to_string());
    Vec::from_iter(machine.nics.iter().map(path)).join(" ")
}

fn to_gpus(machine: &Topology, gpu: usize) -> String {
    let path = |other| machine.gpu_path(&machine.gpus[gpu], other).map_or("?".into(), |path| path.to_string());
    Vec::from_iter(machine.gpus.iter().map(path)).join(" ")
}
