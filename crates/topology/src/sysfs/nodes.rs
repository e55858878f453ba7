//! NUMA nodes.

use super::Dir;
use crate::{IdSet, NumaNode};

const DIRECTORY: &str = "sys/devices/system/node";

pub fn online(root: &Dir) -> IdSet {
    let dir = root.join(DIRECTORY);
    dir.list("online").unwrap_or_else(|| dir.numbered("node"))
}

fn of(root: &Dir, node: u32) -> Dir {
    root.join(format!("{DIRECTORY}/node{node}"))
}

/// The node's CPUs, among which may be some that are offline.
pub fn cpus(root: &Dir, node: u32) -> IdSet {
    of(root, node).set("cpulist", "cpumap").unwrap_or_default()
}

pub fn read(root: &Dir, online_cpus: &IdSet) -> Vec<NumaNode> {
    let ids = online(root);
    let node = |id| {
        let dir = of(root, id);
        let distances =
            || -> Option<Vec<u32>> { dir.text("distance")?.split_whitespace().map(|word| word.parse().ok()).collect() };
        // They go by position, so a row of another length cannot be matched to the nodes.
        let distances = distances().filter(|row| row.len() == ids.len());
        NumaNode { id, cpus: cpus(root, id).and(online_cpus), memory_bytes: memory_bytes(&dir), distances }
    };
    ids.iter().map(node).collect()
}

fn memory_bytes(node: &Dir) -> Option<u64> {
    let text = node.head("meminfo", 256)?;
    text.split_once("MemTotal:")?.1.split_whitespace().next()?.parse::<u64>().ok()?.checked_mul(1024)
}
